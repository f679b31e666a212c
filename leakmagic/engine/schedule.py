"""How many runs a check takes, and after which of them it takes a snapshot."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.trend import Shape, are_even, rate_between
from leakmagic.detect.verdict import Assessment
from leakmagic.engine.feature import Feature

# A check of fewer runs than this has two snapshots before its traced run, and one after.
_SHORT = 8


@dataclass(frozen=True)
class Plan:
    """What the user asked for."""

    runs: int | None = None
    warmup: int = limits.DEFAULT_WARMUP
    watches: Sequence[tuple[str, Callable[[], object]]] = ()
    ignore: Sequence[str] = ()
    may_end_early: bool = False
    """The runs are a loop's iterations."""
    features: Sequence[Feature] = ()

    def __post_init__(self) -> None:
        if type(self.warmup) is not int or not (self.runs is None or type(self.runs) is int):
            raise TypeError("the numbers of runs and warm-ups must be whole numbers")
        if self.runs is not None and self.runs < limits.FEWEST_RUNS:
            raise ValueError(f"it takes at least {limits.FEWEST_RUNS} runs to tell growth from a step, not {self.runs}")
        if self.warmup < 0:
            raise ValueError(f"the number of warm-ups cannot be negative, as {self.warmup} is")
        needed = sum(feature.fewest_runs for feature in self.features)
        if self.runs is not None and self.warmup + self.runs < limits.FEWEST_RUNS + needed:
            least = limits.FEWEST_RUNS + needed
            raise ValueError(f"the peak takes {needed} executions, so give {least} runs and warm-ups in all")


def _is_steady(growth: Growth) -> bool:
    """If not, what happens between two snapshots matters. A counter is read after each run anyway."""
    is_even = growth.shape is Shape.GROWING and growth.trend.wait == 1
    return is_even or growth.trend.is_settled or growth.source is not None


def _is_firm(growth: Growth) -> bool:
    """Whether it grows, and would still be seen to after the traced runs. What comes at a period must have repeated."""
    points, figures = growth.points, growth.figures
    if figures and growth.manner != "larger":
        points = figures.points(figures.entries if growth.manner == "entries" else figures.objects)
    # A period shows between sparse snapshots only as an uneven rate.
    rates = [rate_between(*pair) for pair in pairwise(points)] or [0]
    is_each_run = growth.trend.wait == 1 and are_even(rates, limits.EVEN_COUNTER)
    return growth.shape is Shape.GROWING and (is_each_run or growth.trend.rises >= limits.SURE_RISES)


def _is_small(growths: Sequence[Growth]) -> bool:
    takes_resources = any(growth.place is Place.RESOURCE for growth in growths)
    return not takes_resources and sum(growth.bytes_per_run for growth in growths) < limits.MINOR_BYTES


def _is_minor(assessment: Assessment) -> bool:
    """Whether all that is unsettled is minor growth. Doubt about the verdict is not, however small its cause."""
    unsettled = [growth for growth in assessment.growths if not growth.trend.is_settled]
    is_decided = any(map(_is_firm, unsettled)) or not assessment.having(Shape.GROWING, Shape.DOUBTFUL)
    return is_decided and _is_small(unsettled) and all(one.shape is not Shape.FLAT for one in unsettled)


def _is_sure_leak(assessment: Assessment) -> bool:
    """Native growth alone may be a cache that fills over dozens of runs. A minor leak must not hide a larger one."""
    rising = assessment.having(Shape.GROWING, Shape.DOUBTFUL)
    firm = [growth for growth in rising if _is_firm(growth) and growth.place is not Place.NATIVE]
    return bool(firm) and _is_small(firm) == _is_small(rising)


class Schedule:
    """Runs are counted from the end of the warm-up."""

    def __init__(self, fixed_runs: int | None, is_loop: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self.fixed_runs, self._clock = fixed_runs, clock
        self.is_open_loop = is_loop and not fixed_runs
        """We choose how many of its iterations to take."""
        self._most_runs = fixed_runs or limits.MOST_RUNS
        self._started = clock()
        self._next = fixed_runs - max(1, fixed_runs // 3) if fixed_runs and fixed_runs < _SHORT else 2
        self._snapshots = 0
        self._elapsed = self._running = 0.0
        self._training_runs: int | None = None
        self._was_in_doubt = False
        """Doubt has taken the training runs that tracing would have had."""
        self.stopped_for: Literal["minor growth", "training"] | None = None
        """Why it takes no more runs, where it otherwise would."""

    def note_training(self, warmups: int) -> None:
        """The runs step an optimizer."""
        if not (self.fixed_runs or self.is_open_loop or self._training_runs):
            self._training_runs = max(limits.TRAINING_EXECUTIONS - warmups, limits.USUAL_RUNS + 1)

    def note_run(self, seconds: float) -> None:
        """The clock is read only here, so that all decisions between two runs agree."""
        self._running += seconds
        self._elapsed = self._clock() - self._started

    @staticmethod
    def _has_steady_growth(assessment: Assessment) -> bool:
        return any(growth.trend.wait == 1 for growth in assessment.having(Shape.GROWING))

    def runs_to_trace(self, run: int) -> float:
        """A loop goes on as long as tracing takes: the iterations that it was given rest on an estimated period."""
        last = self._training_runs if self._training_runs and not self._was_in_doubt else self._most_runs
        return math.inf if self.is_open_loop else last - run

    def may_trace(self, run: int) -> bool:
        return self.runs_to_trace(run) > 0

    def _remaining(self, run: int, assessment: Assessment) -> int:
        if not self.is_open_loop:
            return self._most_runs - run
        unsettled = [growth for growth in assessment.growths if not growth.trend.is_settled]
        if not self._has_steady_growth(assessment):
            wait = max((growth.trend.wait for growth in unsettled), default=0)
            return min(limits.MOST_ITERATIONS, max(limits.QUIET_ITERATIONS, (limits.PERIODS_WANTED + 1) * wait)) - run
        return limits.MOST_RUNS - run

    def wants_measuring(self, run: int, assessment: Assessment, traces: int) -> bool:
        """After `run` runs, given that it would take `traces` more to find the lines of what grows so far."""
        remaining, self.stopped_for = self._remaining(run, assessment), None
        if self.fixed_runs:
            return remaining > min(traces, max(1, self.fixed_runs // 3))
        if run < limits.USUAL_RUNS:
            return True
        is_doubtful = bool(assessment.having(Shape.DOUBTFUL))
        if remaining <= (min(traces, 1) if is_doubtful else min(traces, (run + remaining) // 3)):
            return False
        is_patient = self._elapsed < (
            limits.LOOP_PATIENCE_SECONDS
            if self.is_open_loop and not self._has_steady_growth(assessment)
            else limits.PATIENCE_SECONDS
        )
        if assessment.is_settled:
            return self.is_open_loop and is_patient and self._running < limits.QUIET_SECONDS
        is_wanted = is_patient or (is_doubtful and run < limits.DOUBT_RUNS)
        return is_wanted and (self.is_open_loop or self._is_worth_repeating(run, assessment, traces))

    def _is_worth_repeating(self, run: int, assessment: Assessment, traces: int) -> bool:
        """Each run has the code's side effects."""
        is_overdue = self._training_runs is not None and run + max(traces, 1) >= self._training_runs
        if _is_minor(assessment):
            self.stopped_for = "minor growth"
        elif is_overdue and _is_sure_leak(assessment):
            self.stopped_for = "training"
        else:
            self._was_in_doubt |= is_overdue
        return not self.stopped_for

    def takes_snapshot(self, run: int, assessment: Assessment, is_event: bool) -> bool:
        """Each costs about one full collection. `is_event` says that the counters have changed their pace."""
        doublings = math.log2(2 * run)
        is_in_doubt = not all(map(_is_steady, assessment.growths)) and not (
            self.fixed_runs and self.fixed_runs < _SHORT
        )
        return (
            run >= self._next
            or (is_event and self._snapshots < limits.SNAPSHOTS_ON_EVENTS * doublings)
            or (is_in_doubt and run > limits.USUAL_RUNS and self._snapshots < limits.SNAPSHOTS_IN_DOUBT * doublings)
        )

    def note_snapshot(self, run: int) -> None:
        self._snapshots += 1
        if run >= self._next:
            self._next = max(limits.USUAL_RUNS, run + 1, math.ceil(run * limits.SNAPSHOT_SPACING))
