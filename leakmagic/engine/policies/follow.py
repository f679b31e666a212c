"""The policy of following a job. It never stops the job, and gives each kind of work a share of the job's time."""

import math
from collections.abc import Sequence

from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.notable import matters_in_a_job
from leakmagic.detect.trend import Shape
from leakmagic.engine.policies.expectation import Expectation

ANNOUNCED_STEPS = 64
"""Native caches fill for 40 steps, so a leak is announced only from here."""
QUIET_SPACING, _RISING_SPACING = 8, 3
"""Each routine snapshot comes this many times later than the last; sooner while something of the user's has risen."""
_LEAKING_ROUTINE_RUNS = 256
"""Snapshots take longer as a leak grows, so after this many steps of one they follow the time budget alone."""
_SNAPSHOT_SHARE, _SPARE_SNAPSHOTS = 0.015, 10
"""The share of the job's time for snapshots that are called for. A short job gets some before it has the time."""
_ROUTINE_SHARE = 0.005
"""The share for snapshots that nothing calls for."""
TASK_SHARE, _SPARE_SECONDS = 0.004, 0.2
"""The share for each small task: the counters, the containers' lengths and the live report. Each starts with credit."""
_FREE_TRIES, _MOST_TRIES = 2, 6
"""Attempts to find a line: those that are made whatever they cost, and all."""
_LEAD, TRACED_WINDOW = 2, 8
"""Tracing starts so many steps before a periodic store is due, and lasts for so many."""


class Budget:
    """A share of the time that passes, and some seconds to begin with."""

    def __init__(self, now: float, share: float = TASK_SHARE, spare: float = _SPARE_SECONDS) -> None:
        self._share = share
        self.opens_at = now - spare / share

    def charge(self, seconds: float) -> None:
        self.opens_at += seconds / self._share


class FollowPolicy:
    """Decides after which steps to read the counters, to take a snapshot and to trace."""

    def __init__(self, now: float) -> None:
        self.counting, self.gauging, self.publishing = Budget(now), Budget(now), Budget(now)
        self.expectation = Expectation()
        self.is_leaking = False
        self.trace_run = math.inf
        """The step from which a snapshot should set probes for tracing."""
        self._snapshots, self._spare = Budget(now, _SNAPSHOT_SHARE, 0), _SPARE_SNAPSHOTS
        self._cost, self._least_cost = 0.0, math.inf
        self._routine_run, self._routine_at, self._last_run = 0, 0.0, 0
        self._doubt_run, self._doubt_gap = math.inf, 2
        self._tries: list[tuple[Growth, int]] = []
        """The growths that were traced, each with the step at which it was."""

    def next_run(self, run: int) -> float:
        """Return the next step after this one at which a snapshot may be due."""
        return min((due for due in (self._planned_run, self.trace_run) if due > run), default=math.inf)

    def takes_snapshot(self, run: int, now: float, is_called_for: bool = False) -> bool:
        if self._is_routine(run) or (run >= self.trace_run and len(self._tries) < _FREE_TRIES):
            return True
        is_due = run >= min(self._planned_run, self.trace_run) or now >= self._routine_at
        is_wanted = is_due or is_called_for or self.expectation.is_unmet
        return is_wanted and (self._spare > 0 or now >= self._snapshots.opens_at)

    def note_snapshot(self, run: int, now: float, seconds: float, unread: Sequence[Growth] = ()) -> None:
        """`unread` are the growths that only another snapshot can tell more of."""
        if not self._is_routine(run):
            self._snapshots.charge(max(0.0, seconds - self._least_cost) if self._spare > 0 else seconds)
            self._spare -= 1
        self._cost, self._least_cost, self._last_run = seconds, min(self._least_cost, seconds), run
        self._routine_at = now + seconds / _ROUTINE_SHARE
        spacing = _RISING_SPACING if any(map(may_go_on, unread)) else QUIET_SPACING
        following = max(limits.USUAL_RUNS, run * spacing)
        stands_for_routine = run == 0 or run >= max(limits.USUAL_RUNS, self._routine_run / 2)
        self._routine_run = following if stands_for_routine else min(following, self._routine_run)
        if any(map(_is_worth_settling, unread)):
            self._doubt_run, self._doubt_gap = run + self._doubt_gap, _RISING_SPACING * self._doubt_gap
        else:
            self._doubt_run, self._doubt_gap = math.inf, 2

    def when_to_trace(self, growth: Growth, next_rise: int | None, run: int) -> float:
        """Return the step to trace it from: ever later, if it was tried in vain. What has no probe is traced once."""
        tries = [tried_at for known, tried_at in self._tries if known.is_like(growth)]
        if len(tries) >= (1 if growth.place in (Place.UNNAMED, Place.GARBAGE) else _MOST_TRIES):
            return math.inf
        if next_rise and next_rise - _LEAD > max(tries, default=0):
            return next_rise - _LEAD
        return 2 * tries[-1] + _LEAD if tries else run

    def note_tracing(self, growths: Sequence[Growth], run: int) -> None:
        self._tries += ((growth, run) for growth in growths)

    @property
    def _next_routine(self) -> float:
        return math.inf if self.is_leaking and self._last_run >= _LEAKING_ROUTINE_RUNS else self._routine_run

    @property
    def _planned_run(self) -> float:
        return min(self._next_routine, self._doubt_run)

    def _is_routine(self, run: int) -> bool:
        """Routine snapshots are few, so they need no budget until a leak has made the heap much larger."""
        return run >= self._next_routine and self._cost <= 2 * self._least_cost


def may_go_on(growth: Growth) -> bool:
    """Return whether a holder of the user's is not yet sure, and has just risen by more than a number's size."""
    is_open = growth.trend.rises > 0 and not growth.trend.is_settled and growth.shape is not Shape.GROWING
    return growth.is_users and is_open and growth.points[-1][1] - growth.points[-2][1] > limits.BLOCK_BYTES


def _is_worth_settling(growth: Growth) -> bool:
    is_notable = matters_in_a_job(growth) or (growth.is_users and growth.height > limits.NOTABLE_BYTES)
    return growth.shape is Shape.DOUBTFUL and is_notable
