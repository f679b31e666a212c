"""Something that grows, and how."""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from leakmagic.detect.history import RootInfo
from leakmagic.detect.sparse import sparse_rate, sparse_trend
from leakmagic.detect.thresholds import FEWEST_RUNS
from leakmagic.detect.trend import Points, Shape, Trend, height, rate, trend

Manner = Literal["entries", "structure", "larger"]
"""A holder gains entries, or reaches more objects in some other way, or the same objects are larger."""


class Place(enum.Enum):
    """Where growth shows."""

    NAMED = enum.auto()  # under a holder that has a path
    UNNAMED = enum.auto()  # in ever more objects that C code holds
    GARBAGE = enum.auto()
    NATIVE = enum.auto()  # in the ledger's remainder
    RESOURCE = enum.auto()


class Source(NamedTuple):
    """A counter of the process."""

    kind: Literal["malloc", "blocks", "resident", "device", "child", "copies", "resource"]
    name: str
    device: str = "cpu"

    @property
    def is_childs(self) -> bool:
        """Whether it counts in other processes: what they keep, or what they copy of this one."""
        return self.kind in ("child", "copies")


class Figures(NamedTuple):
    """One or more holders at each snapshot, less what they had at the first."""

    runs: Sequence[int]
    entries: Any
    objects: Any
    nodes: Any
    by_device: dict[str, Any]
    is_sparse: bool = False

    def points(self, values: Any) -> Points:
        return list(zip(self.runs, values.tolist(), strict=True))

    def plus(self, other: "Figures") -> "Figures":
        devices = {*self.by_device, *other.by_device}
        by_device = {name: self.by_device.get(name, 0) + other.by_device.get(name, 0) for name in sorted(devices)}
        sums = self.entries + other.entries, self.objects + other.objects, self.nodes + other.nodes
        return Figures(self.runs, *sums, by_device, self.is_sparse)


class Limit(NamedTuple):
    """Why growth must stop."""

    reason: Literal["entries", "slots", "swept", "moved", "weak", "copied"]
    entries: int = 0
    size: int = 0
    """The bytes at that many entries."""
    is_beyond_memory: bool = False


@dataclass(frozen=True, eq=False)
class Growth:
    """One series that is not plainly flat."""

    place: Place
    trend: Trend
    points: Points
    """Bytes by run, or the count of a resource."""
    by_device: dict[str, float] = field(default_factory=dict)
    """Bytes per run while it grew."""
    count: float = 0.0
    """Entries, objects or resources per run."""
    nodes: float = 0.0
    source: Source | None = None
    anchors: tuple[int, ...] = ()
    """The holders' signatures."""
    root: RootInfo | None = None
    manner: Manner = "larger"
    figures: Figures | None = None
    gained: int | None = None
    """The signature whose new objects the holder keeps directly; of several, the one that gained most."""
    is_recursive: bool = False
    limit: Limit | None = None
    is_out_of_step: bool = False
    """It comes from processes that work ahead, so no line of this one can be blamed."""

    @property
    def shape(self) -> Shape:
        return self.trend.shape

    @property
    def bytes_per_run(self) -> float:
        return sum(self.by_device.values())

    @property
    def height(self) -> int:
        return height(self.points)

    def is_like(self, other: "Growth") -> bool:
        """Whether both are one series, as seen after different runs."""
        shares_holder = not set(self.anchors).isdisjoint(other.anchors) or not (self.anchors or other.anchors)
        return (self.place, self.source) == (other.place, other.source) and shares_holder


def measured(figures: Figures) -> dict[str, Any]:
    """The fields of a `Growth` that follow from its figures. The most telling series decides."""
    trend_of, rate_of = (sparse_trend, sparse_rate) if figures.is_sparse else (trend, rate)
    sizes = figures.points(sum(figures.by_device.values()))
    series: dict[Manner, Points] = {
        "entries": figures.points(figures.entries),
        "structure": figures.points(figures.objects),
        "larger": sizes,
    }
    trends = {manner: trend_of(points) for manner, points in series.items()}
    manner = max(trends, key=lambda manner: (trends[manner].shape, not trends[manner].is_settled))
    # Sizes vary where counts do not. But one step in a length must not hide objects that keep coming.
    keeps_coming = trends["entries"].rises == 1 and manner == "structure" and trends[manner].rises >= FEWEST_RUNS
    if trends["entries"].shape and trends[manner].shape < Shape.GROWING and not keeps_coming:
        manner = "entries"
    found = trends[manner]
    rates = {device: rate_of(figures.points(values), found) for device, values in figures.by_device.items()}
    count = rate_of(series[manner], found) if manner != "larger" else 0.0
    if found.shape is Shape.GROWING and found.period <= 1 and 0 < count < 1 / 2:  # the snapshots were too far apart
        found = found._replace(period=round(1 / count), wait=2 * round(1 / count))
    if manner != "entries" and trends["entries"].rises:  # only a run in which it gains entries shows the line
        found = found._replace(
            period=max(found.period, trends["entries"].period), wait=max(found.wait, trends["entries"].wait)
        )
    return {
        "trend": found,
        "points": sizes,
        "by_device": dict(+Counter(rates)),
        "count": count,
        "nodes": rate_of(figures.points(figures.nodes), found),
        "manner": manner,
        "figures": figures,
    }
