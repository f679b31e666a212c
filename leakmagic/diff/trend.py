"""What a series of measurements is doing. Growth must persist: a step is not a slope."""

import enum
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

Points = Sequence[tuple[int, int]]
"""Runs and values, in order."""

# Fewer values than this can rise by chance, so they must also rise evenly.
ENOUGH_POINTS = 8
# Healthy libraries drift by up to this in a native counter over their first dozen runs.
NATIVE_DRIFT = 3_000
_RESIDENT_DRIFT = 500_000
RESIDENT_TOTAL = 32_000_000
# Growth whose rate falls below this share of its earlier rate may be a cache that is nearly full.
_SLOWING = 0.4


class Trend(enum.Enum):
    STEADY = enum.auto()
    LEVELLED = enum.auto()  # it grew for a while, then stopped or fell back
    GROWING = enum.auto()
    STIRRED = enum.auto()  # worth more runs, but no sign of growth if there are none
    DOUBTFUL = enum.auto()  # it rises, but not in a way that we would vouch for

    @property
    def is_settled(self) -> bool:
        return self in (Trend.STEADY, Trend.LEVELLED)


def slope(points: Points) -> float:
    """Growth per run. A median over long spans, so that neither a step nor a period distorts it."""
    if len(points) < 2:
        return 0.0
    span = max(1, len(points) // 3)
    return median(_rate(early, late) for early, late in zip(points, points[span:], strict=False))


def period(points: Points) -> int:
    """The most runs that passed from one new high to the next."""
    runs = [points[0][0], *highs(points)]
    return max((late - early for early, late in pairwise(runs)), default=1)


def trend(points: Points, could_be_chance: bool = True) -> Trend:
    """For exact counts. Values that each run makes afresh can rise by chance; an old list's length cannot."""
    if len(points) < 2:
        return Trend.STIRRED
    peaks = highs(points)
    rise = max(value for _, value in points) - points[0][1]
    fall = _deepest_fall(points)
    if fall > rise / 4:
        return _unsteady_trend(points, fall)
    if not peaks:
        return Trend.STEADY
    if points[-1][0] - peaks[-1] > 2 * period(points) + 1:
        return Trend.LEVELLED if len(peaks) >= 3 else Trend.STEADY
    if len(peaks) < min(3, max(2, len(points) - 1)):
        return Trend.STIRRED
    if could_be_chance and len(points) < ENOUGH_POINTS:
        return Trend.GROWING if _is_even(points, 0.75) else Trend.DOUBTFUL
    rates = _rates_by_third(points)
    is_slowing = len(peaks) >= ENOUGH_POINTS and rates[-1] < _SLOWING * rates[-2]
    return Trend.DOUBTFUL if is_slowing else Trend.GROWING


def _unsteady_trend(points: Points, fall: int) -> Trend:
    """When values go up and down, only a rising floor is growth."""
    if len(points) < ENOUGH_POINTS + 4:
        return Trend.STIRRED
    third = len(points) // 3
    early, middle, late = (min(v for _, v in part) for part in (points[:third], points[third:-third], points[-third:]))
    if early < middle < late and late - early > fall / 2:
        return Trend.GROWING if late - early > fall else Trend.DOUBTFUL
    climbs = "".join("+" if after > before else " " for (_, before), (_, after) in pairwise(points))
    return Trend.LEVELLED if "+" * 6 in climbs else Trend.STEADY


def native_trend(points: Points, floor: float, drift: float = NATIVE_DRIFT) -> Trend:
    """For an allocator's counter, whose growth counts only at `floor` bytes per run or more."""
    if len(points) < 3:
        return Trend.STIRRED
    rates = _rates_by_third(points)
    if rates[-1] < floor:
        if rates[-1] >= drift or (len(points) < ENOUGH_POINTS and max(rates) >= floor):
            return Trend.STIRRED
        return Trend.LEVELLED if slope(points[: len(points) // 2 + 1]) >= max(floor, drift) * 2 else Trend.STEADY
    if min(rates) < floor or points[-1][1] - points[0][1] < 2 * _deepest_fall(points):
        return Trend.STIRRED
    if len(points) < ENOUGH_POINTS:
        return Trend.GROWING if _is_even(points, 0.9) else Trend.DOUBTFUL
    if slope(points) < floor:
        return Trend.STIRRED
    return Trend.GROWING if rates[-1] >= _SLOWING * rates[-2] else Trend.DOUBTFUL


def resident_trend(points: Points, least: float) -> Trend:
    """For a resident set, which moves in steps of megabytes on healthy code. Less than `least` a run never counts."""
    least = max(least, _RESIDENT_DRIFT)
    if len(points) < 2 or points[-1][1] - points[0][1] < least * (points[-1][0] - points[0][0]):
        return Trend.STEADY
    found = native_trend(points, max(least, RESIDENT_TOTAL / (points[-1][0] - points[0][0])), least)
    if found is Trend.STIRRED and len(points) > 2 and min(_rates_by_third(points)) >= 2 * least:
        return Trend.DOUBTFUL
    return Trend.STEADY if found is Trend.LEVELLED else found


def _rate(early: tuple[int, int], late: tuple[int, int]) -> float:
    return (late[1] - early[1]) / (late[0] - early[0])


def _rates_by_third(points: Points) -> list[float]:
    first, last = points[0][0], points[-1][0]
    cuts = {min(points, key=lambda point: abs(point[0] - first - (last - first) * k / 3)) for k in range(4)}
    return [_rate(early, late) for early, late in pairwise(sorted(cuts))]


def _is_even(points: Points, share: float) -> bool:
    rates = [_rate(early, late) for early, late in pairwise(points)]
    return min(rates) >= share * max(rates)


def highs(points: Points) -> list[int]:
    """The runs that set a new high."""
    runs, highest = [], points[0][1]
    for run, value in points:
        if value > highest:
            runs.append(run)
            highest = value
    return runs


def _deepest_fall(points: Points) -> int:
    fall, highest = 0, points[0][1]
    for _, value in points:
        highest = max(highest, value)
        fall = max(fall, highest - value)
    return fall


def while_rising(points: Points) -> Points:
    return points[: 1 + max(range(len(points)), key=lambda index: points[index][1], default=0)]
