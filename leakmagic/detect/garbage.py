"""Whether the runs leave enough garbage in reference cycles to report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.series import Points, rate_between
from leakmagic.detect.trend import Shape, Trend, count_trend


@dataclass(frozen=True)
class Garbage:
    """Memory that only the cyclic collector frees."""

    points: Points = ()
    """A generous estimate of each run's garbage. In a followed job, all that was waiting at each snapshot."""
    by_device: Mapping[str, int] = field(default_factory=dict)
    objects: int = 0
    """The bytes and the objects of one such lot, as a snapshot weighed it."""


def garbage_growths(garbage: Garbage, is_followed: bool) -> list[Growth]:
    """Return the garbage as a growth, if there is enough of it."""
    if not garbage.by_device:
        return []
    return _while_following(garbage) if is_followed else _after_each_run(garbage)


def _after_each_run(garbage: Garbage) -> list[Growth]:
    weight, runs = sum(garbage.by_device.values()), len(garbage.points)
    large = sum(size >= limits.CYCLE_BYTES for _, size in garbage.points)
    share = min(1.0, large / max(1, runs - 1))  # the first run's garbage is frozen, if the run before made it
    if large < min(2, runs) or share * weight < limits.CYCLE_BYTES:
        return []
    points = [(run, weight if size >= limits.CYCLE_BYTES else 0) for run, size in garbage.points]
    rates = {device: share * size for device, size in garbage.by_device.items()}
    trend = Trend(Shape.PLATEAU, period=round(1 / share), wait=round(1 / share))
    return [Growth(Place.GARBAGE, trend, points, rates, share * garbage.objects)]


def _while_following(garbage: Garbage) -> list[Growth]:
    """The job's collections come between the snapshots, so a rise is the least that it made."""
    waiting, weight = garbage.points, sum(garbage.by_device.values())
    rates = [rate_between(*pair) for pair in pairwise(waiting)]
    large = [rate for rate in rates if rate >= limits.CYCLE_BYTES]
    rise = waiting[-1][1] - min(size for _, size in waiting)
    piles_up = rise >= limits.LARGE_BYTES and count_trend(waiting, is_followed=True).shape is Shape.GROWING
    if not weight or not (len(large) > 1 or piles_up):
        return []
    per_run = median(large) if len(large) > 1 else rates[-1]
    shares = {device: per_run * size / weight for device, size in garbage.by_device.items()}
    return [Growth(Place.GARBAGE, Trend(Shape.PLATEAU), waiting, shares)]
