"""From what grows to the verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median

from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Limit, Place
from leakmagic.detect.sparse import sparse_trend
from leakmagic.detect.trend import Points, Shape, Trend, rate_between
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

    def gone(self, earlier: Sequence[Growth]) -> list[Growth]:
        """Those that have given their memory back, unless there is a leak anyway. One that levels off has not."""
        kept = [*self.having(Shape.PLATEAU, Shape.DOUBTFUL), *self.ignored]
        return [] if self.having(Shape.GROWING) else [one for one in earlier if not any(map(one.is_like, kept))]

    def doubting(self, growths: Sequence[Growth]) -> "Assessment":
        """With these, which were seen earlier, as unsettled."""
        doubts = [replace(one, trend=one.trend._replace(shape=Shape.DOUBTFUL, is_settled=False)) for one in growths]
        others = [one for one in self.growths if not any(map(one.is_like, growths))]
        return Assessment([*doubts, *others], self.ignored)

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


def with_block_size(growth: Growth, size: int) -> Growth:
    """Of Python's small blocks, which were charged as numbers. A size of 0 was not measured."""
    if not size:
        return growth
    points = [(run, value * size // limits.BLOCK_BYTES) for run, value in growth.points]
    return replace(growth, points=points, by_device={"cpu": growth.count * size})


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


def uncollected_growth(waiting: Points, by_device: dict[str, int]) -> list[Growth]:
    """`waiting` is the garbage at each snapshot. Collections come between them, so its rises are the least it made."""
    rates = [rate_between(*pair) for pair in pairwise(waiting)]
    large = [one for one in rates if one >= limits.CYCLE_BYTES]
    rise = waiting[-1][1] - min(size for _, size in waiting)
    piles_up = rise >= limits.PILED_GARBAGE and sparse_trend(waiting).shape is Shape.GROWING
    if not (len(large) > 1 or piles_up) or not by_device:
        return []
    per_run = median(large) if len(large) > 1 else rates[-1]
    shares = {device: per_run * size / sum(by_device.values()) for device, size in by_device.items()}
    return [Growth(Place.GARBAGE, Trend(Shape.PLATEAU), waiting, shares)]


def is_suspect(growth: Growth) -> bool:
    """In a long job: whether it is worth a name and a gauge, since it may come to be reported."""
    is_counted = growth.manner == "entries" and growth.root is not None
    is_users = growth.root is not None and growth.root.is_users
    is_large = growth.height >= limits.RISE_BYTES and growth.shape is not Shape.FLAT
    return is_worth_telling(growth) or (is_counted and (is_users or is_large))


def may_go_on(growth: Growth) -> bool:
    """In a long job: whether it rose up to the last snapshot, by more than a number does, and is not yet sure."""
    is_open = not growth.trend.is_settled and growth.shape is not Shape.GROWING
    return is_open and growth.points[-1][1] - growth.points[-2][1] > limits.BLOCK_BYTES


def is_worth_settling(growth: Growth) -> bool:
    """In a long job: whether it is in doubt, and matters enough for another snapshot."""
    is_users = growth.root is not None and growth.root.is_users
    is_notable = is_worth_telling(growth) or (is_users and growth.height > limits.NOTABLE_BYTES)
    return growth.shape is Shape.DOUBTFUL and is_notable


def is_worth_telling(growth: Growth) -> bool:
    """In a long job, where much else happens now and then."""
    is_users = growth.root is not None and growth.root.is_users
    if growth.source and growth.source.is_childs:  # workers start anew all the time
        is_large = growth.shape is not Shape.FLAT and growth.height >= limits.RESIDENT_TOTAL
        is_lasting = growth.points[-1][0] - growth.points[0][0] >= limits.DOUBT_RUNS
        return growth.limit is not None or (is_lasting and (is_large or growth.shape is Shape.GROWING))
    if growth.shape is Shape.GROWING:
        return is_users or growth.place is Place.RESOURCE or growth.height > limits.NOTABLE_BYTES
    if growth.place is Place.RESOURCE:  # pools start, and logs are opened
        return growth.trend.rises >= limits.FEWEST_RUNS and growth.height > limits.MOST_APART
    if growth.shape is Shape.FLAT or (growth.source and growth.source.kind == "resident" and growth.trend.rises < 2):
        return False  # pages become resident when they are first used
    is_repeated = growth.trend.rises > 1 or growth.shape is Shape.SAWTOOTH
    least = limits.NOTABLE_BYTES if is_users and is_repeated else limits.IRREGULAR_BYTES
    return growth.place is Place.GARBAGE or (is_users and growth.limit is not None) or growth.height > least
