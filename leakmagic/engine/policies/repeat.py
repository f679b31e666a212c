"""The policy of a check that repeats the code. Each run has the code's side effects, so it takes as few as it can."""

from collections.abc import Sequence
from itertools import pairwise

from leakmagic.detect import thresholds as limits
from leakmagic.detect.assessment import Assessment
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.series import rate_between
from leakmagic.detect.trend import Shape, are_even
from leakmagic.engine.policies.runs import RunPolicy, leaves_room_to_trace
from leakmagic.runtime.clock import Clock

MOST_EXECUTIONS = 60
"""Warm-ups included. Native caches fill for 25 runs and more."""


class RepeatPolicy(RunPolicy):
    """Stops after the usual runs if all is quiet, and otherwise runs on to tell a leak from a cache."""

    def __init__(self, clock: Clock, other_runs: int) -> None:
        """`other_runs` are the warm-ups, and any that are reserved for afterwards."""
        super().__init__(clock)
        # However long the warm-up is, there are the usual runs and one to trace.
        self.most_runs = max(MOST_EXECUTIONS - other_runs, limits.USUAL_RUNS + 1)

    def runs_to_trace(self, run: int) -> float:
        return self.most_runs - run

    def wants_measuring(self, run: int, assessment: Assessment, traces: int) -> bool:
        self.stopped_early = False
        if run < limits.USUAL_RUNS:
            return True
        has_room = leaves_room_to_trace(run, self.most_runs, assessment, traces)
        if assessment.is_settled or not has_room or not self._is_patient(run, assessment):
            return False
        self.stopped_early = _is_minor(assessment)
        return not self.stopped_early


class FixedRuns(RunPolicy):
    """The same check, or that of a loop, where the number of runs is given. Tracing gets the last third at most."""

    def __init__(self, clock: Clock, runs: int) -> None:
        super().__init__(clock)
        self.planned_runs = self._runs = runs
        self._traced_runs = max(1, runs // 3)
        self._is_short = runs < limits.ENOUGH_POINTS
        if self._is_short:  # it has two snapshots before its traced runs, and one after
            self._next_snapshot = runs - self._traced_runs

    def runs_to_trace(self, run: int) -> float:
        return self._runs - run

    def wants_measuring(self, run: int, assessment: Assessment, traces: int) -> bool:
        return self._runs - run > min(traces, self._traced_runs)

    def _looks_into_doubt(self, run: int) -> bool:
        return not self._is_short and super()._looks_into_doubt(run)


def _is_firm(growth: Growth) -> bool:
    """Return whether it grows, and would still be seen to after the traced runs."""
    points, figures = growth.points, growth.figures
    if figures and growth.manner != "larger":
        points = figures.points(figures.entries if growth.manner == "entries" else figures.objects)
    # What comes at a period must have repeated. Between snapshots that lie apart, a period shows as an uneven rate.
    rates = [rate_between(*pair) for pair in pairwise(points)]
    is_each_run = growth.trend.wait == 1 and (not rates or are_even(rates, limits.EVEN_COUNTER))
    return growth.shape is Shape.GROWING and (is_each_run or growth.trend.rises >= limits.SURE_RISES)


def _is_small(growths: Sequence[Growth]) -> bool:
    takes_resources = any(growth.place is Place.RESOURCE for growth in growths)
    return not takes_resources and sum(growth.bytes_per_run for growth in growths) < limits.MINOR_BYTES


def _is_minor(assessment: Assessment) -> bool:
    """Return whether all that is unsettled is minor growth. Doubt about the verdict is not, however small its cause."""
    unsettled = [growth for growth in assessment.growths if not growth.trend.is_settled]
    is_decided = any(map(_is_firm, unsettled)) or not assessment.rising
    return is_decided and _is_small(unsettled) and all(growth.shape is not Shape.FLAT for growth in unsettled)
