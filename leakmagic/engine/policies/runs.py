"""What the policies of the repeating driver share: the questions that it asks, and when a snapshot is due."""

import math
from abc import ABC, abstractmethod

from leakmagic.detect import thresholds as limits
from leakmagic.detect.assessment import Assessment
from leakmagic.detect.growth import Growth
from leakmagic.detect.trend import Shape
from leakmagic.runtime.clock import Clock

SPACING = 1.5
"""Each snapshot comes this many times later than the last, so that their cost in all is linear in the runs."""
PATIENCE_SECONDS, DOUBT_RUNS = 10, 16
"""After this time a check stops. If it is in doubt, it takes these runs however slow they are."""
_IN_DOUBT, _ON_EVENTS = 6, 16
"""The most snapshots for each doubling of the runs: while a series is in doubt, and when the counters change pace."""


class RunPolicy(ABC):
    """Runs are counted from the end of the warm-up."""

    planned_runs: int | None = None
    """How many runs there will be, if that is fixed."""
    may_end_early = False
    """The runs can end before the policy wants them to, so growth is explained as soon as it shows."""
    stopped_early = False
    """It takes no more runs only because the growth is minor."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._started = clock, clock.now()
        self._next_snapshot, self._snapshots = 2, 0
        self._elapsed = self._running = 0.0

    @abstractmethod
    def wants_measuring(self, run: int, assessment: Assessment, traces: int) -> bool:
        """Return whether to measure another run, given that finding the lines so far would take `traces` more."""

    @abstractmethod
    def runs_to_trace(self, run: int) -> float:
        """Return how many more runs tracing may take."""

    def note_run(self, seconds: float) -> None:
        """The clock is read only here, so that all decisions between two runs agree."""
        self._running += seconds
        self._elapsed = self._clock.now() - self._started

    def takes_snapshot(self, run: int, assessment: Assessment, is_event: bool) -> bool:
        """Return whether one is due. `is_event` says that the counters have changed their pace."""
        doublings = math.log2(2 * run)
        if run >= self._next_snapshot or (is_event and self._snapshots < _ON_EVENTS * doublings):
            return True
        return (
            self._looks_into_doubt(run)
            and not all(map(_is_steady, assessment.growths))
            and self._snapshots < _IN_DOUBT * doublings
        )

    def note_snapshot(self, run: int) -> None:
        self._snapshots += 1
        if run >= self._next_snapshot:
            self._next_snapshot = max(limits.USUAL_RUNS, run + 1, math.ceil(run * SPACING))

    def _looks_into_doubt(self, run: int) -> bool:
        return run > limits.USUAL_RUNS

    def _is_patient(self, run: int, assessment: Assessment, seconds: float = PATIENCE_SECONDS) -> bool:
        return self._elapsed < seconds or (bool(assessment.having(Shape.DOUBTFUL)) and run < DOUBT_RUNS)


def leaves_room_to_trace(run: int, most_runs: int, assessment: Assessment, traces: int) -> bool:
    """Return whether another measured run does. Tracing gets a third of the runs at most, and just one under doubt."""
    return most_runs - run > min(traces, 1 if assessment.having(Shape.DOUBTFUL) else most_runs // 3)


def _is_steady(growth: Growth) -> bool:
    """If not, what happens between two snapshots matters. A counter is read after each run anyway."""
    is_even = growth.shape is Shape.GROWING and growth.trend.wait == 1
    return is_even or growth.trend.is_settled or growth.source is not None
