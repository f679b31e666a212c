"""How many runs a check takes, and which of them are surveyed and sampled."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from leakmagic.diff.growth import Assessment, Place
from leakmagic.diff.trend import ENOUGH_POINTS, Trend
from leakmagic.measure.headroom import Shortage

DEFAULT_WARMUP = 2
FEWEST_RUNS = 3
USUAL_RUNS = 5
MOST_RUNS = 58  # 60 executions, with the usual warm-up
PATIENCE_SECONDS = 10
# Ranks must stay in step, so none may decide for itself to run on.
DISTRIBUTED_RUNS = 10
# Runs that confirm native growth after old garbage was freed.
CONFIRMING_RUNS = 4
_SLOW_SECONDS = 1
_LATER_SURVEYS = (5, 15, 45)
_ALWAYS_SAMPLED = 64


@dataclass(frozen=True)
class Plan:
    runs: int | None = None
    warmup: int = DEFAULT_WARMUP
    watches: Sequence[tuple[str, Callable[[], object]]] = ()
    ignore: Sequence[str] = ()
    may_end_early: bool = False
    """The runs are a loop's iterations."""

    def __post_init__(self) -> None:
        if type(self.warmup) is not int or not (self.runs is None or type(self.runs) is int):
            raise TypeError("the numbers of runs and warm-ups must be whole numbers")
        if self.runs is not None and self.runs < FEWEST_RUNS:
            raise ValueError(f"it takes at least {FEWEST_RUNS} runs to tell growth from a step, not {self.runs}")
        if self.warmup < 0:
            raise ValueError(f"the number of warm-ups cannot be negative, as {self.warmup} is")


class Schedule:
    """Runs are counted from the end of the warm-up."""

    def __init__(self, fixed_runs: int | None) -> None:
        self.fixed_runs = fixed_runs
        self._started = time.monotonic()
        self._fewest = USUAL_RUNS
        self._surveyed = 0
        self._sampled = 0
        self._searched_for: set[Place] = set()

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def remaining(self, run: int) -> int:
        return (self.fixed_runs or MOST_RUNS) - run

    def insist_on(self, run: int) -> None:
        self._fewest = max(self._fewest, run)

    def wants_measuring(self, run: int, assessment: Assessment, traces: int) -> bool:
        """After `run` runs, given that it would take `traces` more to find the lines of what grows so far."""
        if self.fixed_runs:
            return not self._surveyed or self.remaining(run) > min(traces, max(1, self.fixed_runs // 3))
        if run < self._fewest:
            return self.remaining(run) > traces
        if any(growth.place is Place.NATIVE for growth in assessment.having(Trend.GROWING)):
            traces += CONFIRMING_RUNS
        if assessment.is_settled or self.remaining(run) <= traces:
            return False
        is_undecided = bool(assessment.having(Trend.DOUBTFUL)) and run < self._surveyed + ENOUGH_POINTS - 1
        return self._elapsed < PATIENCE_SECONDS or is_undecided

    def takes_survey(self, run: int, assessment: Assessment, shortage: Shortage | None) -> bool:
        """A survey costs as much as a few collections. A late one sees what is stored only now and then."""
        if not self._surveyed:
            usual = max(1, min(3, self.fixed_runs - 4)) if self.fixed_runs else 3
            is_due = run >= usual or shortage is not None or (not self.fixed_runs and self._elapsed > _SLOW_SECONDS)
        elif self.fixed_runs and self.fixed_runs >= 10 and run == self.fixed_runs // 2:
            is_due = True
        else:
            trends = (Trend.GROWING, Trend.DOUBTFUL, Trend.STIRRED) if run in _LATER_SURVEYS else (Trend.GROWING,)
            is_due = bool(assessment.unexplained(*trends) - self._searched_for) and self.remaining(run) >= 3
        if is_due:
            self._searched_for |= assessment.unexplained(Trend.GROWING)
            self._surveyed = run
            self.insist_on(run + 2)
        return is_due

    def takes_sample(self, run: int) -> bool:
        """A sample costs as much as has been retained, so a long check takes them ever more rarely."""
        is_due = run <= _ALWAYS_SAMPLED or run >= self._sampled * 1.05 or run == self._surveyed
        if is_due:
            self._sampled = run
        return is_due
