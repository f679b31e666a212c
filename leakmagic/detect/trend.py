"""What a series of measurements is doing. Growth must persist: a step is not a slope."""

import enum
from collections.abc import Sequence
from itertools import pairwise
from statistics import mean, median
from typing import NamedTuple

from leakmagic.detect import thresholds as limits

Points = Sequence[tuple[int, int]]
"""Runs and values, in order. The runs need not be evenly spaced."""


class Shape(enum.IntEnum):
    """The course of a series, from the least telling to the most."""

    FLAT = 0  # or up and down, with no sign of growth
    SAWTOOTH = 1
    PLATEAU = 2
    DOUBTFUL = 3  # it rises, but not in a way that we would vouch for
    GROWING = 4


class Trend(NamedTuple):
    """A shape, and its rhythm."""

    shape: Shape = Shape.FLAT
    is_settled: bool = True
    """More runs are not likely to change the shape."""
    period: int = 1
    """Typical runs from one rise to the next, or for a sawtooth from one fall to the next; 0 if it was not seen."""
    wait: int = 1
    """The most runs that passed before a rise."""
    rises: int = 0


UNSETTLED = Trend(is_settled=False)


def slope(points: Points) -> float:
    """Growth per run. A median over long spans, so that a step does not distort it."""
    if len(points) < 2:
        return 0.0
    span = max(1, len(points) // 3)
    return median(rate_between(early, late) for early, late in zip(points, points[span:], strict=False))


def rate(points: Points, found: Trend) -> float:
    """Growth per run while it grew. What comes at a period is averaged from one rise to another."""
    if found.shape is Shape.SAWTOOTH:
        return median([step for early, late in pairwise(points) if (step := rate_between(early, late)) > 0] or [0])
    tops = highs(points)
    if found.wait > 1 and len(tops) > 1:
        placed = [top for top in tops if points[top][0] - points[top - 1][0] == 1]
        tops = placed if len(placed) > max(1, len(tops) // 2) else tops
        return rate_between(points[tops[0]], points[tops[-1]])
    if found.rises < 2:
        return rate_between(points[0], points[-1]) if len(points) > 1 else 0.0
    return slope(points[: tops[-1] + 1] if tops and found.shape is Shape.PLATEAU else points)


def height(points: Points) -> int:
    return max(value for _, value in points) - min(value for _, value in points)


def trend(points: Points) -> Trend:
    """For exact figures."""
    if not any(late > early for (_, early), (_, late) in pairwise(points)):
        return Trend(is_settled=len(points) > 1)
    fall = deepest_fall(points)
    return _unsteady_trend(points, fall) if is_unsteady(points, fall) else _rising_trend(points)


def is_unsteady(points: Points, fall: int) -> bool:
    return fall > limits.NOISE_SHARE * (max(value for _, value in points) - points[0][1])


def may_be_random(points: Points) -> bool:
    """Whether it has fallen, and has set only a few records since its lowest point."""
    lowest = min(range(len(points)), key=lambda at: points[at][1])
    return deepest_fall(points) > 0 and len(highs(points[lowest:])) <= limits.SURE_RISES


def _rising_trend(points: Points) -> Trend:
    tops = highs(points)
    first, *gaps = (
        points[late][0] - points[early][0] if late - early > 1 else 1 for early, late in pairwise([0, *tops])
    )
    wait = max(gaps if len(tops) > 2 else [first, *gaps])
    found = Trend(Shape.DOUBTFUL, False, _period(points, tops) if max(gaps, default=1) > 1 else 1, wait, len(tops))
    quiet = points[-1][0] - points[tops[-1]][0]
    if quiet > 2 * wait + 1:
        was_steady = wait == 1 and points[tops[-1]][0] - points[0][0] >= limits.SURE_RISES
        needed = limits.SHORT_QUIET if was_steady else max(limits.LONG_QUIET, 3 * wait)
        return found._replace(shape=Shape.PLATEAU, is_settled=quiet >= needed)
    is_stalling = quiet > 1 and max(gaps, default=1) == 1
    if len(tops) < 2 or is_stalling:
        return found
    if len(tops) < limits.SURE_RISES:
        steps = [(points[top - 1], points[top]) for top in tops]
        if found.period > 1:
            is_growing = quiet <= wait and are_even([late[1] - early[1] for early, late in steps], limits.EVEN)
        else:
            is_growing = len(tops) >= min(3, len(points) - 1) and are_even(
                [rate_between(*step) for step in steps], limits.EVEN
            )
    else:
        *_, middle, late = rates_by_third(points)
        is_growing = wait > 1 or late >= limits.SLOWING * middle
    return found._replace(shape=Shape.GROWING) if is_growing else found


def _period(points: Points, tops: list[int]) -> int:
    """A rise is placed exactly only if the run before it was measured too."""
    is_exact = {top: points[top][0] - points[top - 1][0] == 1 for top in tops}
    pairs = [pair for pair in pairwise(tops) if all(map(is_exact.get, pair))] or list(pairwise(tops))
    return max(2, round(mean(points[late][0] - points[early][0] for early, late in pairs)))


def _unsteady_trend(points: Points, fall: int) -> Trend:
    """When values go up and down, only a rising floor is growth."""
    drops = {at: points[at - 1][1] - points[at][1] for at in range(1, len(points))}
    falls = [at for at, drop in drops.items() if drop > limits.NOISE_SHARE * max(drops.values())]
    before, since = points[: falls[-1]], points[falls[-1] :]
    span, latest = points[-1][0] - points[0][0], trend(since)
    is_past_its_peak = not highs(before) or since[-1][1] > max(value for _, value in before)
    if (
        latest.shape is Shape.GROWING
        and latest.wait == 1
        and since[-1][0] - since[0][0] >= span / 2
        and is_past_its_peak
    ):
        return latest
    if len(points) < limits.ENOUGH_POINTS or span < limits.UNSTEADY_RUNS:
        return UNSETTLED
    early, middle, late = (min(value for _, value in part) for part in _thirds(points))
    if early < middle < late and late - early > fall / 2:
        is_clear = late - early > fall * max(1, limits.FALL_POINTS / len(points))
        return Trend(Shape.GROWING if is_clear else Shape.DOUBTFUL, False, rises=len(highs(points)))
    if _longest_climb(points) < limits.SAWTOOTH_RUNS:
        return Trend()
    has_stopped = latest.shape is Shape.FLAT and since[-1][0] - since[0][0] >= limits.SHORT_QUIET
    period = round(median([points[late][0] - points[early][0] for early, late in pairwise(falls)] or [0]))
    return Trend(Shape.SAWTOOTH, len(falls) > 1 or has_stopped, period, max(1, period))


def counter_trend(points: Points, floor: float, drift: float) -> Trend:
    """For an allocator's counter, whose growth counts only from `floor` a run. From `drift` it is worth more runs."""
    if len(points) < 3:
        return UNSETTLED
    rates, is_short = rates_by_third(points), len(points) < limits.ENOUGH_POINTS
    if rates[-1] < floor:
        if rates[-1] >= drift or (is_short and max(rates) >= floor):
            return UNSETTLED
        had_grown = slope(points[: len(points) // 2 + 1]) >= 2 * max(floor, drift)
        return Trend(Shape.PLATEAU, rises=len(points)) if had_grown else Trend()
    if min(rates) < floor or points[-1][1] - points[0][1] < 2 * deepest_fall(points):
        return UNSETTLED
    if is_short:
        is_growing = are_even([rate_between(early, late) for early, late in pairwise(points)], limits.EVEN_COUNTER)
    elif slope(points) < floor:
        return UNSETTLED
    else:
        is_growing = rates[-1] >= limits.SLOWING * rates[-2]
    return Trend(Shape.GROWING if is_growing else Shape.DOUBTFUL, False, rises=len(points))


def rate_between(early: tuple[int, int], late: tuple[int, int]) -> float:
    return (late[1] - early[1]) / (late[0] - early[0])


def _cuts(points: Points) -> list[int]:
    first, span = points[0][0], points[-1][0] - points[0][0]
    return sorted({min(range(len(points)), key=lambda at: abs(points[at][0] - first - span * k / 3)) for k in range(4)})


def rates_by_third(points: Points) -> list[float]:
    return [rate_between(points[early], points[late]) for early, late in pairwise(_cuts(points))]


def _thirds(points: Points) -> list[Points]:
    third = len(points) // 3
    return [points[:third], points[third:-third], points[-third:]]


def are_even(rates: Sequence[float], share: float) -> bool:
    return min(rates) >= share * max(rates)


def highs(points: Points) -> list[int]:
    """The positions that set a new high."""
    found, highest = [], points[0][1]
    for at, (_, value) in enumerate(points):
        if value > highest:
            found.append(at)
            highest = value
    return found


def deepest_fall(points: Points) -> int:
    fall, highest = 0, points[0][1]
    for _, value in points:
        highest = max(highest, value)
        fall = max(fall, highest - value)
    return fall


def _longest_climb(points: Points) -> int:
    """In runs."""
    longest, start = 0, points[0][0]
    for (_, early), (run, late) in pairwise(points):
        start = start if late > early else run
        longest = max(longest, run - start)
    return longest
