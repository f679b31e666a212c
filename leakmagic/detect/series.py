"""Arithmetic on a series of measurements."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

Point = tuple[int, int]
"""A run, and the value after it."""
Points = Sequence[Point]
"""In order. The runs need not be evenly spaced."""


def span_of(points: Points) -> int:
    return points[-1][0] - points[0][0]


def rise_of(points: Points) -> int:
    return points[-1][1] - points[0][1]


def height(points: Points) -> int:
    return max(value for _, value in points) - min(value for _, value in points)


def rate_between(early: Point, late: Point) -> float:
    return (late[1] - early[1]) / (late[0] - early[0])


def slope(points: Points) -> float:
    """Return the growth per run. It is a median over long stretches, so that one step does not distort it."""
    if len(points) < 2:
        return 0.0
    stretches = zip(points, points[max(1, len(points) // 3) :], strict=False)
    rates = sorted((rate_between(early, late), late[0] - early[0]) for early, late in stretches)
    passed = list(accumulate(runs for _, runs in rates))
    return next(rate for (rate, _), runs in zip(rates, passed, strict=True) if 2 * runs >= passed[-1])


def highs(points: Points) -> list[int]:
    """Return the positions of the points that set a new high."""
    found, highest = [], points[0][1]
    for index, (_, value) in enumerate(points):
        if value > highest:
            found.append(index)
            highest = value
    return found


def deepest_fall(points: Points) -> int:
    fall, highest = 0, points[0][1]
    for _, value in points:
        highest = max(highest, value)
        fall = max(fall, highest - value)
    return fall


def lowest_by_part(points: Points, parts: int) -> Points:
    """Cut the runs into equal parts, and return the lowest point of each part that has more than one."""
    first, runs = points[0][0], span_of(points) + 1
    by_part: dict[int, list[Point]] = defaultdict(list)
    for point in points:
        by_part[(point[0] - first) * parts // runs].append(point)
    return [min(part, key=lambda point: point[1]) for part in by_part.values() if len(part) > 1]
