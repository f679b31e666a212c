"""What the engine and the features share about one check or one followed job."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from leakmagic.counters.sources import Counters
from leakmagic.report import RunUnit
from leakmagic.runtime.clock import Clock
from leakmagic.runtime.faults import Faults
from leakmagic.steps.target import Target

DEFAULT_WARMUP = 2
"""The first run makes caches and gradients, and the second an optimizer's state."""


@dataclass
class Session:
    """The code under test, and how often it has run. The driver keeps it up to date."""

    target: Target
    clock: Clock
    unit: RunUnit
    warmups: int
    ignore: Sequence[str] = ()
    """Patterns for the paths of growth that the user intends."""
    executions: int = 0
    faults: Faults = field(default_factory=Faults)
    counters: Counters = field(default_factory=Counters)
    temporary_bytes: int = 0
    """The most memory that a run was seen to take and give back."""

    @property
    def is_followed(self) -> bool:
        return self.unit in ("step", "second")

    @property
    def run(self) -> int:
        """The number of the latest run, counted from the end of the warm-up."""
        return self.executions - self.warmups

    @property
    def run_under_way(self) -> int:
        """The same, asked from within the user's code. A followed job's step is counted only when it ends."""
        return self.run + 1 if self.is_followed else self.run
