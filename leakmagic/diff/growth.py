"""What grows, and how."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

from leakmagic.diff.trend import (
    Points,
    Trend,
)
from leakmagic.measure.gauges import Gauge
from leakmagic.measure.holders import Holder


class Place(enum.Enum):
    HOLDER = enum.auto()
    ORPHANS = enum.auto()
    GARBAGE = enum.auto()
    NATIVE = enum.auto()
    RESOURCE = enum.auto()


@dataclass(frozen=True)
class Growth:
    place: Place
    trend: Trend
    points: Points
    """Bytes by run, or the count of a resource."""
    by_device: dict[str, float] = field(default_factory=dict)
    """Bytes per run while it grew."""
    count: float = 0.0
    """Entries, objects or resources per run."""
    nodes: float = 0.0
    period: int = 1
    """The runs that it takes to be sure of seeing it grow."""
    holder: Holder | None = None
    resource: str = ""
    gauge: Gauge | None = None
    """For native memory that malloc does not count."""
    opaque: float = 0.0
    kinds: frozenset[str] = frozenset()
    """Of orphans: the classes and functions that multiply."""
    is_swept: bool = False
    """We take it to be emptied now and then, though we may not have seen that."""
    limit: int | None = None
    """The entries at which it must stop, if we could read that."""

    @property
    def bytes_per_run(self) -> float:
        return sum(self.by_device.values())


@dataclass(frozen=True)
class Assessment:
    growths: list[Growth]
    """All that is not plainly steady."""
    native_sensitivity: float | None
    """The least native growth per run that would have shown; None with too few runs."""
    ignored: list[Growth] = field(default_factory=list)

    def ignoring(self, is_ignored: Callable[[Growth], bool]) -> "Assessment":
        kept = [growth for growth in self.growths if not is_ignored(growth)]
        ignored = [growth for growth in self.growths if is_ignored(growth) and growth.trend is Trend.GROWING]
        return Assessment(kept, self.native_sensitivity, self.ignored + ignored)

    def having(self, *trends: Trend) -> list[Growth]:
        return [growth for growth in self.growths if growth.trend in trends and growth.place is not Place.GARBAGE]

    @property
    def cycle(self) -> Growth | None:
        return next((growth for growth in self.growths if growth.place is Place.GARBAGE), None)

    @property
    def is_settled(self) -> bool:
        return not self.having(Trend.GROWING, Trend.STIRRED, Trend.DOUBTFUL)

    def unexplained(self, *trends: Trend) -> set[Place]:
        """Growth that a holder which we have not found yet might account for."""
        return {growth.place for growth in self.having(*trends)} & {Place.ORPHANS, Place.NATIVE}
