"""The trend test for counters, which healthy code moves too. It removes the noise, and judges what is left as exact."""

from itertools import pairwise
from statistics import median
from typing import NamedTuple

from leakmagic.detect import thresholds as limits
from leakmagic.detect.series import Points, deepest_fall, lowest_by_part, rate_between, rise_of, span_of
from leakmagic.detect.trend import (
    UNSETTLED,
    Shape,
    Trend,
    are_even,
    count_trend,
    growth_rate,
    is_slowing,
    large_falls,
    steady_end,
)


class Noise(NamedTuple):
    """How far a counter can move without a leak, in the counter's own unit."""

    total: float
    """Less than this in all is never called growth."""
    per_run: float
    """Nor is less than this in each run."""
    drift: float
    """A rise of this much in each run is worth more runs, even while it is under `total`."""
    step: float
    """A rise that is not steady is reported from this size."""
    doubt: float | None = None
    """A steady rise that is under `total` leaves doubt from this size. For a counter that shows a leak late."""


def counter_trend(points: Points, noise: Noise, is_followed: bool = False) -> Trend:
    """Return the trend of a counter's readings. See `count_trend` for `is_followed`."""
    if len(points) < (2 if is_followed else 3):
        return UNSETTLED
    moves = beyond_noise(points, noise, is_followed)
    trend, rise = count_trend(moves, is_followed), moves[-1][1] - min(value for _, value in moves)
    is_drifting = _late_rate(points) >= max(noise.drift, noise.per_run)
    quiet = Trend(is_settled=not is_drifting)
    if trend.shape <= Shape.SAWTOOTH:  # an allocator that gives memory back is healthy
        return quiet
    if rise < max(noise.doubt or noise.total, span_of(points) * noise.per_run):
        return quiet

    is_periodic = _is_periodic(moves, trend, noise) and not is_followed
    if not is_periodic:
        trend = trend._replace(period=0 if is_followed else 1, wait=1)
    if rise < noise.total:
        return _unsure(trend) if is_drifting and trend.shape >= Shape.DOUBTFUL and trend.rises > 1 else quiet
    if is_followed:
        trend = _trend_of_a_job(moves, trend)
    elif trend.shape is Shape.GROWING and not _is_convincing(points, noise, trend, is_periodic):
        trend = _unsure(trend)
    if trend.shape is not Shape.GROWING and rise < wander(points):
        return quiet
    if is_followed or trend.shape is Shape.GROWING:
        return trend

    has_stopped = _has_stopped(points, moves, noise) and not (is_periodic and trend.shape > Shape.PLATEAU)
    if rise < noise.step and not _has_climbed(moves, noise):
        return quiet if has_stopped else UNSETTLED
    if has_stopped:
        return trend._replace(shape=Shape.PLATEAU, is_settled=not is_drifting)
    return trend._replace(shape=Shape.DOUBTFUL, is_settled=False)


def counter_rate(points: Points, noise: Noise, trend: Trend, is_followed: bool = False) -> float:
    """Return the growth per run, for the time in which the counter grew."""
    if len(points) < 2:
        return 0.0
    moves = beyond_noise(points, noise, is_followed)
    if trend.wait > 1 or trend.shape is Shape.PLATEAU:
        return growth_rate(moves, trend)
    return growth_rate(points[len(points) // 3 :], trend)  # caches fill first


def wander(points: Points) -> int:
    """Return how far a series that keeps falling back may rise by chance, as a pool of freed pages does."""
    return limits.WANDER * deepest_fall(points) if len(large_falls(points)) > 1 else 0


def beyond_noise(points: Points, noise: Noise, is_followed: bool) -> Points:
    """Return the series from 0, with only the moves that noise cannot explain."""
    total = noise.doubt or noise.total
    per_run = least_rate(points, noise)
    least = total if is_followed else total / limits.ENOUGH_POINTS
    moves, (start, level), pace = [(points[0][0], 0)], points[0], 0.0
    for run, value in points[1:]:
        runs, change = run - start, value - level
        needed = max(least, runs * per_run)
        if abs(change) >= needed:
            moves.append((run, moves[-1][1] + change))
            start, level, pace = run, value, change / runs
        elif not 0 < pace * runs < 2 * needed:  # else it is too soon to say that the rise has ended
            moves.append((run, moves[-1][1]))
    return moves


def least_rate(points: Points, noise: Noise) -> float:
    """Return the least rise per run that is more than noise, over as many runs as these."""
    return max(noise.per_run, (noise.doubt or noise.total) / span_of(points))


def _last_third(points: Points) -> Points:
    return points[-1 - max(1, len(points) // 3) :]


def _late_rate(points: Points) -> float:
    return rate_between(_last_third(points)[0], points[-1])


def _has_stopped(points: Points, moves: Points, noise: Noise) -> bool:
    """Return whether the counter has rested for long enough, or has only crept of late."""
    third = _last_third(points)
    is_still = (
        span_of(third) >= limits.SHORT_QUIET and not wander(third) and _late_rate(points) < least_rate(points, noise)
    )
    return is_still or _runs_since_rise(moves) >= limits.SHORT_QUIET


def _unsure(trend: Trend) -> Trend:
    return trend._replace(shape=min(trend.shape, Shape.DOUBTFUL))


def _rates(points: Points) -> list[float]:
    return [rate_between(*pair) for pair in pairwise(points)]


def _is_periodic(moves: Points, trend: Trend, noise: Noise) -> bool:
    """Return whether large steps that stay, with runs between them, make up most of the rise."""
    steps = [late - early for (_, early), (_, late) in pairwise(moves) if late - early >= noise.total]
    return trend.period > 1 and len(steps) > 1 and sum(steps) > rise_of(moves) / 2 and wander(moves) < min(steps)


def _is_convincing(points: Points, noise: Noise, trend: Trend, is_periodic: bool) -> bool:
    """Return whether a rise that would do for exact figures will do for a counter. Caches fill ever more slowly."""
    if trend.rises < limits.FEWEST_RUNS and len(points) > limits.FEWEST_RUNS:
        return False
    if is_periodic:
        return True
    if len(points) < limits.ENOUGH_POINTS:
        return are_even(_rates(points), limits.EVEN_COUNTER)
    least, chance = least_rate(points, noise), wander(points)
    if steady_end(points):
        return _late_rate(points) >= least
    if len(floors := lowest_by_part(points, limits.ENOUGH_POINTS)) == limits.ENOUGH_POINTS:
        points = floors  # temporary memory comes and goes above them
    later = points[len(points) // 3 :]
    is_beyond_chance = rise_of(later) > max(chance, deepest_fall(later)) or are_even(_rates(later), limits.SLOWING)
    return is_beyond_chance and _late_rate(points) >= least and not is_slowing(points)


def _trend_of_a_job(moves: Points, trend: Trend) -> Trend:
    """Return a plateau for a rise that has ended or nearly so, as that of a cache for each shape of input does."""
    if trend.rises < limits.FEWEST_RUNS:
        return trend
    plateau = trend._replace(shape=Shape.PLATEAU, is_settled=True)
    is_even = are_even(_rates(moves)[-limits.FEWEST_RUNS :], limits.EVEN_COUNTER)
    climb = rise_of(moves) - max(late - early for (_, early), (_, late) in pairwise(moves))  # one step is no cache
    if not is_even and _later_half(moves) < min(limits.DRIFT_BYTES, limits.SMALL_SHARE * climb):
        return plateau
    if trend.shape is Shape.GROWING and not is_slowing(moves):
        return trend
    has_stopped = _runs_since_rise(moves) > max(limits.SHORT_QUIET, limits.PAUSE_SHARE * span_of(moves))
    return plateau if has_stopped else _unsure(trend)


def _later_half(points: Points) -> float:
    """Return the rise in the later half of the runs."""
    halfway = points[0][0] + span_of(points) / 2
    early, late = next(pair for pair in pairwise(points) if pair[1][0] >= halfway)
    return points[-1][1] - early[1] - rate_between(early, late) * (halfway - early[0])


def _runs_since_rise(moves: Points) -> int:
    """Return the runs since the series last rose at anything like its usual pace. A creep does not count."""
    rises = {late[0]: rate_between(early, late) for early, late in pairwise(moves) if late[1] > early[1]}
    least = limits.SMALL_SHARE * median(rises.values())
    return moves[-1][0] - max(run for run, rate in rises.items() if rate >= least)


def _has_climbed(moves: Points, noise: Noise) -> bool:
    """Return whether many rises made up the rise, and at a pace that healthy libraries do not drift at."""
    steps = sorted((late[1] - early[1], late[0] - early[0]) for early, late in pairwise(moves) if late[1] > early[1])
    size, runs = (sum(step[column] for step in steps[: 1 - limits.FEWEST_RUNS]) for column in (0, 1))
    return size >= max(noise.total, noise.drift * runs)
