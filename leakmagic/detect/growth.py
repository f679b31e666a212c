"""Something that grows, and how."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from leakmagic.detect import thresholds as limits
from leakmagic.detect.census import RootInfo
from leakmagic.detect.series import Points, height
from leakmagic.detect.trend import Shape, Trend, count_trend, growth_rate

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
    """What one or more holders had at each snapshot, less what they had at the first."""

    runs: Sequence[int]
    entries: np.ndarray
    objects: np.ndarray
    nodes: np.ndarray
    by_device: Mapping[str, np.ndarray]
    is_followed: bool = False

    def points(self, values: np.ndarray) -> Points:
        return list(zip(self.runs, values.tolist(), strict=True))

    def plus(self, other: "Figures") -> "Figures":
        nothing = np.zeros_like(self.objects)
        by_device = {
            name: self.by_device.get(name, nothing) + other.by_device.get(name, nothing)
            for name in sorted({*self.by_device, *other.by_device})
        }
        sums = self.entries + other.entries, self.objects + other.objects, self.nodes + other.nodes
        return Figures(self.runs, *sums, by_device, self.is_followed)


class Limit(NamedTuple):
    """Why growth must stop."""

    reason: Literal["entries", "slots", "swept", "moved", "weak", "copied"]
    entries: int = 0
    size: int = 0
    """The bytes at that many entries."""
    is_beyond_memory: bool = False


class GrowthKey(NamedTuple):
    """What identifies a growth from one snapshot to the next."""

    place: Place
    source: Source | None
    anchors: tuple[int, ...]

    def matches(self, other: "GrowthKey") -> bool:
        shares_holder = not set(self.anchors).isdisjoint(other.anchors) or not (self.anchors or other.anchors)
        return (self.place, self.source) == (other.place, other.source) and shares_holder


@dataclass(frozen=True, eq=False)
class Growth:
    """One series that is not plainly flat."""

    place: Place
    trend: Trend = field(default_factory=Trend)
    points: Points = ()
    """Bytes by run, or the count of a resource."""
    by_device: dict[str, float] = field(default_factory=dict)
    """Bytes per run while it grew."""
    count: float = 0.0
    """Entries, objects or resources per run."""
    nodes: float = 0.0
    """Autograd nodes per run."""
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
    is_ignored: bool = False
    """The user asked to leave it out."""

    @property
    def shape(self) -> Shape:
        return self.trend.shape

    @property
    def bytes_per_run(self) -> float:
        return sum(self.by_device.values())

    @property
    def height(self) -> int:
        return height(self.points)

    @property
    def is_users(self) -> bool:
        """Whether its path starts from one of the user's variables."""
        return self.root is not None and self.root.is_users

    @property
    def is_in_children(self) -> bool:
        return self.source is not None and self.source.is_childs

    @property
    def is_claimed(self) -> bool:
        """Whether it is the part of a counter's growth whose cause a feature knows. It has no counter to trace."""
        return self.place is Place.NATIVE and self.source is None

    @property
    def key(self) -> GrowthKey:
        return GrowthKey(self.place, self.source, self.anchors)

    def is_like(self, other: "Growth") -> bool:
        """Return whether both are one series, as seen after different runs."""
        return self.key.matches(other.key)

    def with_shape(self, shape: Shape, is_settled: bool) -> "Growth":
        return replace(self, trend=self.trend._replace(shape=shape, is_settled=is_settled))


def with_figures(holder: Growth, figures: Figures) -> Growth:
    """Return the holder with the trend and the rates that its figures show."""
    sizes = figures.points(sum(figures.by_device.values(), np.zeros_like(figures.objects)))
    series: dict[Manner, Points] = {
        "entries": figures.points(figures.entries),
        "structure": figures.points(figures.objects),
        "larger": sizes,
    }
    trends = {manner: count_trend(points, figures.is_followed) for manner, points in series.items()}
    manner = _most_telling(trends)
    trend, by_entries = trends[manner], trends["entries"]
    rates = {device: growth_rate(figures.points(values), trend) for device, values in figures.by_device.items()}
    count = growth_rate(series[manner], trend) if manner != "larger" else 0.0
    nodes = growth_rate(figures.points(figures.nodes), trend)
    if trend.shape is Shape.GROWING and trend.period <= 1 and 0 < count < 1 / 2:  # the snapshots were too far apart
        trend = trend._replace(period=round(1 / count), wait=2 * round(1 / count))
    if manner != "entries" and by_entries.rises:  # only a run in which it gains entries shows the line
        trend = trend._replace(period=max(trend.period, by_entries.period), wait=max(trend.wait, by_entries.wait))
    by_device = {device: rate for device, rate in rates.items() if rate > 0}
    return replace(
        holder, trend=trend, points=sizes, by_device=by_device, count=count, nodes=nodes, manner=manner, figures=figures
    )


def _most_telling(trends: Mapping[Manner, Trend]) -> Manner:
    """Return which of a holder's three series decides. Short of sure growth it is the entries, since sizes vary."""
    manner = max(trends, key=lambda manner: (trends[manner].shape, not trends[manner].is_settled))
    if trends[manner].shape is Shape.GROWING or trends["entries"].shape is Shape.FLAT:
        return manner
    # One step in a length must not hide objects that keep coming.
    keeps_coming = manner == "structure" and trends["entries"].rises == 1 and trends[manner].rises >= limits.FEWEST_RUNS
    return manner if keeps_coming else "entries"
