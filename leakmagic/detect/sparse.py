"""Trends of a series whose points lie far apart, and unevenly. A rise is known only to lie between two of them."""

from itertools import pairwise

from leakmagic.detect import thresholds as limits
from leakmagic.detect.trend import (
    Points,
    Shape,
    Trend,
    are_even,
    deepest_fall,
    highs,
    is_unsteady,
    rate,
    rate_between,
    rates_by_third,
)


def sparse_trend(points: Points) -> Trend:
    """Its period is 0 if it was seen to pause, and else 1."""
    if not any(late > early for (_, early), (_, late) in pairwise(points)):
        return Trend()
    fall = deepest_fall(points)
    return _unsteady_trend(points, fall) if is_unsteady(points, fall) else _rising_trend(points)


def sparse_rate(points: Points, found: Trend) -> float:
    """Growth per run while it grew. It may have begun at any time before its first rise, so that is left out."""
    tops = highs(points)
    if found.shape is Shape.SAWTOOTH or not tops:
        return rate(points, found)
    start = tops[0] if len(tops) > 2 or (len(tops) == 2 and tops[0] > 1) else tops[0] - 1
    return rate_between(points[start], points[tops[-1]])


def _rising_trend(points: Points) -> Trend:
    tops = highs(points)
    steps = [(points[top - 1], points[top]) for top in tops]
    pauses = [points[late][0] - points[early][0] for early, late in pairwise(tops) if late - early > 1]
    # If it rose in every interval, the shortest of them bounds its period.
    wait = max(pauses, default=min(late[0] - early[0] for early, late in steps))
    quiet = points[-1][0] - points[tops[-1]][0]
    found = Trend(Shape.DOUBTFUL, False, 0 if pauses else 1, wait if pauses else 1, len(tops))
    climb = points[tops[-1]][0] - points[tops[0]][0]
    if quiet > max(2 * wait + 1, limits.PLATEAU_SHARE * climb) or (quiet and len(tops) == 1):
        return found._replace(shape=Shape.PLATEAU, is_settled=True)
    if len(tops) < limits.FEWEST_RUNS:
        return found
    if len(tops) > limits.SURE_RISES:
        *_, middle, late = rates_by_third(points[tops[0] : tops[-1] + 1])
        is_growing = late >= limits.SLOWING * middle
    else:  # a batch of random size sets so many records now and then, but not evenly
        last = steps[-limits.FEWEST_RUNS :]
        is_growing = are_even([rate_between(*step) for step in last], limits.EVEN) or (
            bool(pauses) and are_even([late[1] - early[1] for early, late in steps], limits.EVEN_COUNTER)
        )
    return found._replace(shape=Shape.GROWING) if is_growing else found


def _unsteady_trend(points: Points, fall: int) -> Trend:
    """It grows only once it has left all its falls far below."""
    drops = {at: points[at - 1][1] - points[at][1] for at in range(1, len(points))}
    last_fall = max(at for at, drop in drops.items() if drop > limits.NOISE_SHARE * max(drops.values()))
    before, since = points[:last_fall], points[last_fall:]
    latest, record = sparse_trend(since), max(value for _, value in before)
    if latest.shape >= Shape.DOUBTFUL and (since[-1][1] - record > 2 * fall or not highs(before)):
        return latest
    rates = [rate_between(*pair) for pair in pairwise(points)]
    climbs = (rates[at : at + limits.FEWEST_RUNS] for at in range(len(rates) - limits.FEWEST_RUNS + 1))
    has_climbed = any(min(climb) > 0 and are_even(climb, limits.EVEN) for climb in climbs)
    return Trend(Shape.SAWTOOTH, period=0) if has_climbed else Trend()
