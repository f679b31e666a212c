"""The trend test for exact figures, such as a list's length. `noise` has the test for counters.

Growth must persist: one step is not a slope. The points may lie at any distance from each other. A rise is known only
to lie between two points, so it is *placed* only if they are one run apart.
"""

import enum
import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import mean, median
from typing import NamedTuple

from leakmagic.detect import thresholds as limits
from leakmagic.detect.series import Points, deepest_fall, highs, lowest_by_part, rate_between, slope, span_of


class Shape(enum.IntEnum):
    """What a series does, from the least telling to the most."""

    FLAT = 0  # or up and down, with no sign of growth
    SAWTOOTH = 1
    PLATEAU = 2
    DOUBTFUL = 3  # it rises, but not yet in a way that proves growth
    GROWING = 4


class Trend(NamedTuple):
    """The shape of a series, and its rhythm."""

    shape: Shape = Shape.FLAT
    is_settled: bool = True
    """More runs are not likely to change the shape."""
    period: int = 1
    """Typical runs from one rise to the next, or for a sawtooth from one fall to the next; 0 if that was not seen."""
    wait: int = 1
    """The most runs that passed before a rise."""
    rises: int = 0


UNSETTLED = Trend(is_settled=False)


def count_trend(points: Points, is_followed: bool = False) -> Trend:
    """Return the trend of exact figures.

    A check that repeats runs the same code each time, so any rise is suspect. A followed job also imports, evaluates
    and saves now and then, so there a trend needs one more rise, and a short pause does not end it.
    """
    if not _has_risen(points):
        return Trend(is_settled=len(points) > 1)
    return _unsteady_trend(points, is_followed) if _is_unsteady(points) else _rising_trend(points, is_followed)


def growth_rate(points: Points, trend: Trend) -> float:
    """Return the growth per run, for the time in which the series grew."""
    if trend.shape is Shape.SAWTOOTH:
        return median([rate for pair in pairwise(points) if (rate := rate_between(*pair)) > 0] or [0])
    tops = highs(points)
    if trend.rises < 2 or len(tops) < 2:
        return rate_between(points[0], points[-1]) if len(points) > 1 else 0.0
    if trend.shape is not Shape.PLATEAU and (falls := large_falls(points)):
        if 2 * span_of(since := points[falls[-1] :]) >= span_of(points):
            return growth_rate(since, trend)
        if len(falls) >= limits.FEWEST_RUNS and _has_climbed(points):  # a sawtooth grows as its troughs do
            return rate_between(points[falls[0]], points[falls[-1]])
        if _is_unsteady(points):
            return slope(points)
    if trend.shape is Shape.GROWING and _has_slowed(points) and (end := steady_end(points)):
        return rate_between(end[0], end[-1])
    if trend.wait > 1:  # what comes at a period is averaged from one rise to another
        placed = [top for top in tops if _is_placed(points, top)]
        if len(placed) > 1 and 2 * (points[placed[-1]][0] - points[placed[0]][0]) > span_of(points):
            tops = placed
        return rate_between(points[tops[0]], points[tops[-1]])
    # Growth that starts late may have begun at any time before its first rise.
    return slope(points[tops[0] if tops[0] > 1 else 0 : tops[-1] + 1])


def are_even(rates: Sequence[float], share: float = limits.EVEN) -> bool:
    """Return whether all are rises, and the least is at least `share` of the greatest."""
    return min(rates) > 0 and min(rates) >= share * max(rates)


def is_slowing(points: Points, allowance: float = 0) -> bool:
    """Return whether the series rises ever more slowly, even given `allowance` more. A new, steady pace is not that."""
    return _has_slowed(points, allowance) and not steady_end(points)


def steady_end(points: Points) -> Points:
    """Return the latest highs, if they have come at an even pace for longer than those of a cache that fills do."""
    tops = [points[top] for top in highs(points)]
    end, slowest, fastest = tops[-2:-1], math.inf, 0.0  # a job's last reading may come before its step has ended
    for top in reversed(tops[:-2]):
        rate = rate_between(top, end[-1])
        slowest, fastest = min(slowest, rate), max(fastest, rate)
        if not are_even([slowest, fastest]):
            break
        end.append(top)
    end.reverse()
    if len(end) < limits.ENOUGH_POINTS or span_of(end) < limits.SMALL_SHARE * span_of(points):
        return []
    has_stopped = points[-1][0] - tops[-1][0] >= max(map(span_of, pairwise(end)))
    return [] if has_stopped else end


def _has_slowed(points: Points, allowance: float = 0) -> bool:
    """Return whether the last third rose much more slowly than the third before it, even given `allowance` more."""
    first, span = points[0][0], span_of(points)
    cuts = sorted({min(points, key=lambda point: abs(point[0] - first - span * third / 3)) for third in range(4)})
    if len(cuts) < 3:
        return False
    start, middle, end = cuts[-3:]
    return rate_between(middle, (end[0], end[1] + round(allowance))) < limits.SLOWING * rate_between(start, middle)


def _has_risen(points: Points) -> bool:
    return any(late > early for (_, early), (_, late) in pairwise(points))


def _is_unsteady(points: Points) -> bool:
    return deepest_fall(points) > limits.SMALL_SHARE * (max(value for _, value in points) - points[0][1])


def large_falls(points: Points) -> list[int]:
    """Return the positions of the points that follow a large fall."""
    drops = {index: points[index - 1][1] - points[index][1] for index in range(1, len(points))}
    least = limits.SMALL_SHARE * max([0, *drops.values()])
    return [index for index, drop in drops.items() if drop > least]


def _is_placed(points: Points, index: int) -> bool:
    return points[index][0] - points[index - 1][0] == 1


def _rising_trend(points: Points, is_followed: bool) -> Trend:
    """Judge a series whose falls are too small to matter."""
    tops = highs(points)
    pauses = [points[late][0] - points[early][0] for early, late in pairwise(tops) if late - early > 1]
    wait = max(pauses, default=1)
    if len(tops) < limits.FEWEST_RUNS and tops[0] > 1 and not is_followed:  # the first rise may show the period too
        wait = max(wait, points[tops[0]][0] - points[0][0])
    trend = Trend(Shape.DOUBTFUL, False, _period(points, tops) if pauses else 1, wait, len(tops))

    last_rise = points[tops[-1]][0]
    quiet, climb = points[-1][0] - last_rise, last_rise - points[tops[0] - 1][0]
    too_long = 2 * wait + 1  # two rises in a row have failed to come
    if is_followed:
        # Its snapshots lie far apart, so the rises may have come as seldom as once in the shortest stretch.
        too_long = max(too_long, 2 * min(points[top][0] - points[top - 1][0] for top in tops) + 1)
        allowed = max(too_long, limits.LONG_QUIET, limits.PAUSE_SHARE * climb)
    else:
        allowed = too_long if pauses and len(tops) >= limits.SURE_RISES else wait
    if quiet <= allowed and _persists(points, tops, bool(pauses), is_followed):
        return trend._replace(shape=Shape.GROWING)
    if is_followed and (quiet > too_long or (quiet and len(tops) == 1)):
        return trend._replace(shape=Shape.PLATEAU, is_settled=True)
    if quiet > too_long:
        was_steady = wait == 1 and climb >= limits.SURE_RISES
        needed = limits.SHORT_QUIET if was_steady else max(limits.LONG_QUIET, 3 * wait)
        return trend._replace(shape=Shape.PLATEAU, is_settled=quiet >= needed)
    return trend


def _persists(points: Points, tops: Sequence[int], has_paused: bool, is_followed: bool) -> bool:
    """Return whether the rises are too many, or too even, to be chance."""
    extra = 1 if is_followed else 0
    steps = [(points[top - 1], points[top]) for top in tops]
    sizes = [late[1] - early[1] for early, late in steps]
    if len(tops) >= limits.SURE_RISES + extra:
        # What comes irregularly may be two stores short by chance.
        return not is_slowing(points[tops[0] - 1 : tops[-1] + 1], 2 * min(sizes) if has_paused else 0)
    if len(tops) < 2 + extra:
        return False
    if has_paused and are_even(sizes):
        return True
    is_enough = len(tops) >= limits.FEWEST_RUNS or len(tops) == len(points) - 1
    return is_enough and are_even([rate_between(*step) for step in steps[-limits.FEWEST_RUNS :]])


def _period(points: Points, events: Sequence[int]) -> int:
    """Return the typical runs between these rises or falls, or 0 if the points lie too far apart to tell."""

    def gaps(is_usable: Sequence[bool]) -> list[int]:
        pairs = zip(pairwise(events), is_usable, strict=True)
        return [points[late][0] - points[early][0] for (early, late), usable in pairs if usable]

    exact = gaps([_is_placed(points, early) and _is_placed(points, late) for early, late in pairwise(events)])
    rough = gaps([_is_near(points, early, late) for early, late in pairwise(events)])
    return round(mean(exact or rough or [0]))


def _is_near(points: Points, early: int, late: int) -> bool:
    """Return whether two events are known to within half of the runs between them."""
    unknown = max(points[index][0] - points[index - 1][0] for index in (early, late))
    return 2 * unknown <= points[late][0] - points[early][0]


def _unsteady_trend(points: Points, is_followed: bool) -> Trend:
    """Judge a series that goes up and down. It grows if it has left its falls behind, or if its floor rises."""
    fall, falls = deepest_fall(points), large_falls(points)
    before, since = points[: falls[-1]], points[falls[-1] :]
    latest = count_trend(since, is_followed)
    # The top of a fall that is not placed was not seen, and may have been as high again.
    margin = fall if _is_placed(points, falls[-1]) else 2 * fall
    has_left_falls = not _has_risen(before) or since[-1][1] - max(value for _, value in before) > margin
    # Nor does one early fall count, such as that of memory from before the job's first step.
    is_early = (
        len(falls) == 1 and latest.shape is Shape.GROWING and span_of(before) < limits.SMALL_SHARE * span_of(since)
    )
    is_steady = latest.shape is Shape.GROWING and latest.wait == 1 and 2 * span_of(since) >= span_of(points)
    if (has_left_falls or is_early) and (is_steady or (is_followed and latest.shape >= Shape.DOUBTFUL)):
        return latest
    if span_of(points) < limits.UNSTEADY_RUNS:
        return UNSETTLED

    floor_shape = _floor_shape(points, falls[0], fall)
    if floor_shape is not None and floor_shape >= Shape.DOUBTFUL:
        return Trend(floor_shape, False, rises=len(highs(points)))
    if not _has_climbed(points):
        return UNSETTLED if floor_shape is None else Trend()
    has_stopped = latest.shape is Shape.FLAT and span_of(since) >= limits.SHORT_QUIET
    period = _period(points, falls)
    return Trend(Shape.SAWTOOTH, len(falls) > 1 or has_stopped or is_followed, period, max(1, period))


def _floor_shape(points: Points, first_fall: int, fall: int) -> Shape | None:
    """Return the shape of the lowest values, or None if there are too few points to show them."""
    climb, earliest = points[:first_fall], points[0][0] + span_of(points) / 3
    # A buffer that is filled, and then trimmed by many entries at once, starts far below its floor.
    is_trimmed = _has_climbed(climb) and fall > limits.FEWEST_RUNS * rate_between(climb[0], climb[-1])
    has_new_highs = any(top > first_fall if is_trimmed else points[top][0] > earliest for top in highs(points))
    if is_trimmed:
        points = points[first_fall:]
    thirds = lowest_by_part(points, 3)
    if len(points) < limits.ENOUGH_POINTS or len(thirds) < 3:
        return None
    if not has_new_highs:
        return Shape.FLAT
    finer = lowest_by_part(points, limits.ENOUGH_POINTS)
    if len(finer) == limits.ENOUGH_POINTS and are_even(
        [rate_between(*pair) for pair in pairwise(finer)], limits.SLOWING
    ):
        return Shape.GROWING
    early, middle, late = (value for _, value in thirds)
    if not (early < middle < late and late - early > fall / 2):
        return Shape.FLAT
    # Few points seldom show how far random values can fall.
    is_clear = late - early > fall * max(1, limits.FALL_POINTS / len(points))
    return Shape.GROWING if is_clear else Shape.DOUBTFUL


def _has_climbed(points: Points) -> bool:
    """Return whether the series once rose for longer, or more evenly, than random values do."""
    start, rates = points[0][0], list[float]()
    for early, late in pairwise(points):
        if late[1] < early[1]:
            start, rates = late[0], []
        elif late[1] > early[1]:
            rates.append(rate_between(early, late))
            is_even = len(rates) >= limits.FEWEST_RUNS and are_even(rates[-limits.FEWEST_RUNS :])
            if late[0] - start >= limits.SHORT_QUIET and (is_even or len(rates) >= limits.SHORT_QUIET):
                return True
    return False
