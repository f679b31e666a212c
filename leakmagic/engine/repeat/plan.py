"""What the user asked of a check that repeats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from leakmagic.detect.thresholds import FEWEST_RUNS
from leakmagic.engine.feature import Feature
from leakmagic.engine.session import DEFAULT_WARMUP


@dataclass(frozen=True)
class Plan:
    """Raises TypeError or ValueError for numbers of runs that cannot work."""

    runs: int | None = None
    warmup: int = DEFAULT_WARMUP
    watches: Sequence[tuple[str, Callable[[], object]]] = ()
    ignore: Sequence[str] = ()
    is_loop: bool = False
    """The runs are a loop's iterations."""
    features: Sequence[Feature] = ()

    def __post_init__(self) -> None:
        if type(self.warmup) is not int or not (self.runs is None or type(self.runs) is int):
            raise TypeError("the numbers of runs and warm-ups must be whole numbers")
        if self.runs is not None and self.runs < FEWEST_RUNS:
            raise ValueError(f"it takes at least {FEWEST_RUNS} runs to tell growth from a step, not {self.runs}")
        if self.warmup < 0:
            raise ValueError(f"the number of warm-ups cannot be negative, as {self.warmup} is")
        for feature in self.features:
            if self.runs is not None and self.warmup + self.runs < (least := FEWEST_RUNS + feature.fewest_runs):
                raise ValueError(
                    f"{feature.stage} takes {feature.fewest_runs} executions, so give {least} runs and warm-ups in all"
                )
