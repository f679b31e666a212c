"""What the engine and the features share about one check or one followed job."""

from dataclasses import dataclass, field

from leakmagic.report import RunUnit
from leakmagic.runtime.clock import Clock
from leakmagic.runtime.faults import Faults
from leakmagic.steps.target import Target


@dataclass
class Session:
    """The code under test, and how often it has run. The driver keeps it up to date."""

    target: Target
    clock: Clock
    unit: RunUnit
    warmups: int
    executions: int = 0
    faults: Faults = field(default_factory=Faults)
    temporary_bytes: int = 0
    """The most memory that a run was seen to take and give back."""

    @property
    def run(self) -> int:
        """The number of the latest run, counted from the end of the warm-up."""
        return self.executions - self.warmups
