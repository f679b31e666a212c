"""All that a verdict rests on, as plain values. `recording` saves it, and `verdict.decide` judges it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from leakmagic.detect.census import Census
from leakmagic.detect.garbage import Garbage, garbage_growths
from leakmagic.detect.growth import Growth, GrowthKey, Limit, Source
from leakmagic.detect.ledger import Balance, Ledger, balance
from leakmagic.detect.series import Points
from leakmagic.detect.signatures import Changes


@dataclass(frozen=True)
class Observations:
    """The snapshots and the counters, up to the latest snapshot."""

    census: Census
    ledger: Ledger
    garbage: Garbage = field(default_factory=Garbage)
    is_followed: bool = False
    traced_after: int | None = None
    """The last run before a check began to trace. The ledger ends there, since tracing moves the counters."""
    elsewhere: Sequence[Growth] = ()
    """What features have measured outside this process."""
    returned: Sequence[Growth] = ()
    """What grew in the variables of functions that have returned since, as it last was."""

    @cached_property
    def _changes(self) -> Changes:
        return Changes(self.census, self.is_followed)

    @cached_property
    def _untraced_changes(self) -> Changes:
        return self._changes if self.traced_after is None else Changes(self.census.until(self.traced_after))

    @cached_property
    def holders(self) -> Sequence[Growth]:
        """The growth that the snapshots show."""
        return self._changes.growths()

    @cached_property
    def untraced_holders(self) -> Sequence[Growth]:
        """The same, as it was before tracing began."""
        return self.holders if self.traced_after is None else self._untraced_changes.growths()

    @cached_property
    def balance(self) -> Balance:
        """The growth that only the counters show."""
        return balance(self.ledger, self._untraced_changes.accounted(), self.is_followed)

    @cached_property
    def unheld(self) -> Sequence[Growth]:
        """All growth that has no holder in this process."""
        return [*self.balance.growths, *self.elsewhere, *garbage_growths(self.garbage, self.is_followed)]


class Ending(NamedTuple):
    """What kept the driver from seeing more."""

    is_cut_short: bool = False
    """By an error or an interrupt, or by the end of a loop."""
    is_out_of_memory: bool = False
    """Another run might have exhausted the memory."""
    late_rise: int = 0
    """The bytes by which a followed job's counters rose unexpectedly after its last snapshot."""
    rose_between_steps: bool = False
    """Memory climbed after the last training step, as in a final evaluation."""


@dataclass(frozen=True)
class Evidence:
    """The observations, and what the live process has told of the growth in them."""

    is_followed: bool = False
    observations: Observations | None = None
    """None before the first snapshot."""
    seconds_per_run: float = 0.0
    lengths: Mapping[int, Points] = field(default_factory=dict)
    """By a container's signature, its length between a followed job's snapshots. See `gauge.with_lengths`."""
    levels: Mapping[int, Points] = field(default_factory=dict)
    """By the signature of a sawtooth that has no length to read, the counters, which fall with it."""
    limits: Sequence[tuple[GrowthKey, Limit]] = ()
    free_bytes: Mapping[str, int] = field(default_factory=dict)
    """By device."""
    claimed: Mapping[Source, float] = field(default_factory=dict)
    """The share of a counter's growth that a feature knows the cause of. That becomes a growth with no counter."""
    block_bytes: int = 0
    """The size of the small blocks that Python has lost, if tracing has shown it."""
    ignored: Sequence[GrowthKey] = ()
    """The holders whose paths the user has asked to ignore."""
    ignored_causes: Sequence[GrowthKey] = ()
    """All growths of the findings that the user has asked to ignore. These are known only once they are explained."""
    ending: Ending = field(default_factory=Ending)

    @property
    def measured_runs(self) -> int:
        return self.observations.census.runs[-1] if self.observations else 0
