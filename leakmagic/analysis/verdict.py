"""From what grows to the verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from leakmagic.analysis import thresholds as limits
from leakmagic.analysis.growth import Growth, Limit, Place
from leakmagic.analysis.trend import Points, Shape, Trend
from leakmagic.report import Verdict


@dataclass(frozen=True)
class Assessment:
    """All that is not plainly flat."""

    growths: Sequence[Growth] = ()
    ignored: Sequence[Growth] = ()

    def ignoring(self, is_ignored: Callable[[Growth], bool]) -> "Assessment":
        left_out = list(filter(is_ignored, self.growths))
        listed = [growth for growth in left_out if growth.shape is Shape.GROWING]
        return Assessment([growth for growth in self.growths if growth not in left_out], [*self.ignored, *listed])

    def having(self, *shapes: Shape) -> list[Growth]:
        return [growth for growth in self.growths if growth.shape in shapes and growth.place is not Place.GARBAGE]

    @property
    def cycle(self) -> Growth | None:
        return next((growth for growth in self.growths if growth.place is Place.GARBAGE), None)

    @property
    def is_settled(self) -> bool:
        return all(growth.trend.is_settled for growth in self.growths)

    def judge(self) -> tuple[Verdict, list[Growth]]:
        """The verdict, and the growth that it rests on."""
        if growing := self.having(Shape.GROWING):
            return "leak", growing
        if doubtful := self.having(Shape.DOUBTFUL):
            return "inconclusive", doubtful
        if self.cycle:
            return "cycle", [self.cycle]
        limited = self.having(Shape.PLATEAU, Shape.SAWTOOTH)
        return ("bounded" if limited else "clean"), limited

    @property
    def to_explain(self) -> list[Growth]:
        return [*self.judge()[1], *self.ignored]


def limited(growth: Growth, limit: Limit, free: int) -> Growth:
    """With a limit that is enforced. One that the memory will not last for is none."""
    if limit.reason == "weak":  # if what it refers to grows, that is the finding
        return replace(growth, trend=Trend(), limit=limit)
    if limit.reason == "entries" and growth.count > 0:
        entries_per_run = growth.count if growth.manner == "entries" else 1 / growth.trend.period
        limit = limit._replace(size=round(growth.bytes_per_run / entries_per_run * limit.entries))
    if limit.size - growth.points[-1][1] > free:
        return replace(growth, limit=limit._replace(is_beyond_memory=True))
    return replace(growth, trend=growth.trend._replace(shape=Shape.PLATEAU, is_settled=True), limit=limit)


def garbage_growth(freed: Points, by_device: dict[str, int], objects: int) -> list[Growth]:
    """`freed` is a generous estimate of each run's garbage, and the others are one run's, as it was weighed."""
    large = sum(size >= limits.CYCLE_BYTES for _, size in freed)
    # The first run's is frozen, if the run before made it.
    share = min(1.0, large / max(1, len(freed) - 1))
    if large < min(2, len(freed)) or share * sum(by_device.values()) < limits.CYCLE_BYTES:
        return []
    points = [(run, sum(by_device.values()) * (size >= limits.CYCLE_BYTES)) for run, size in freed]
    rates = {device: share * size for device, size in by_device.items()}
    found = Trend(Shape.PLATEAU, period=round(1 / share), wait=round(1 / share))
    return [Growth(Place.GARBAGE, found, points, rates, share * objects)]
