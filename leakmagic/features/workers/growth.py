"""What the memory of child processes is doing. They work ahead of our readings, and most take much as they start."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from leakmagic.detect import thresholds as limits
from leakmagic.detect.trend import UNSETTLED, Points, Shape, Trend, are_even, deepest_fall, rate_between


class Readings(NamedTuple):
    """Of some processes together, at each of `runs`."""

    runs: Sequence[int]
    own: Sequence[int]
    """The bytes in this process's heaps."""
    unique: Sequence[int]
    mapped: Sequence[int]
    """Their anonymous bytes: those that no other process has, and all."""


class Standard(NamedTuple):
    """What growth must reach."""

    total: int
    drift: int
    """Per run. From here it is worth more runs."""
    turn: int
    """The runs in which each process has worked once. Until then some may still be starting."""


class Rise(NamedTuple):
    """A trend, with the stretch on which it rests."""

    trend: Trend = Trend()
    stretch: Points = ((0, 0), (1, 0))

    @property
    def rate(self) -> float:
        return rate_between(self.stretch[0], self.stretch[-1])

    @property
    def size(self) -> int:
        return self.stretch[-1][1] - self.stretch[0][1]


def kept(readings: Readings, standard: Standard, copied: Points, error: float, is_alone: bool) -> tuple[Rise, Points]:
    """What they take and keep, and its series.

    `copied` is what they had copied of this process's objects, at some runs and give or take `error`.
    A page that this process writes to is left to a forked child that `is_alone`, and looks just like a copy.
    """
    unique, mapped = (list(zip(readings.runs, one, strict=True)) for one in (readings.unique, readings.mapped))
    found = rise(unique, standard)
    if found.trend == Trend():
        return rise(mapped, standard), mapped
    (start, _), (end, _) = found.stretch[0], found.stretch[-1]
    others = copied[-1][1] - next((size for run, size in copied[::-1] if run <= start), 0) if copied else 0
    if is_alone:
        others += max(0, int(np.diff(np.interp([start, end], readings.runs, readings.own))[0]))
    if others + error <= limits.NOISE_SHARE * found.size:
        return found, unique
    surely = rise(mapped, standard)
    if surely.trend.shape < Shape.DOUBTFUL <= found.trend.shape and others <= limits.NOISE_SHARE * found.size:
        return found._replace(trend=found.trend._replace(shape=Shape.DOUBTFUL)), unique
    return surely, mapped


def rise(points: Points, standard: Standard) -> Rise:
    """It grows if its floor has risen evenly, up to the end."""
    if len(points) < 2:
        return Rise()
    started = [point for point in points if point[0] >= points[0][0] + standard.turn]
    if stopped := _stopped(started):
        return stopped if started[-1][1] - started[0][1] >= limits.RESIDENT_TOTAL else Rise()
    is_young = len(started) <= limits.SURE_RISES
    floors = _floors(points if is_young else started)
    steady = _steady_end(floors, limits.EVEN_COUNTER if is_young else limits.SLOWING)
    if len(steady) <= limits.SURE_RISES and not is_young:  # one worker of several rises only when its turn comes
        by_turns = _steady_end(_floors(points, standard.turn), limits.SLOWING)
        steady = max(steady, by_turns, key=len)
    found = Rise(Trend(Shape.GROWING, False, rises=len(steady) - 1), steady)
    if len(steady) > min(limits.SURE_RISES, max(limits.FEWEST_RUNS, len(points) - 1)) and found.size >= standard.total:
        return found
    later = Rise(UNSETTLED, floors[-1 - limits.SURE_RISES :])
    rises = sum(rate_between(*pair) >= standard.drift / 2 for pair in pairwise(later.stretch))
    if later.rate >= standard.drift and rises >= min(2, len(later.stretch) - 1):
        is_even = len(steady) >= len(later.stretch) > 2
        is_climb = rises >= limits.FEWEST_RUNS and deepest_fall(later.stretch) < limits.NOISE_SHARE * later.size
        is_doubtful = is_even or (is_climb and not is_young)
        return later._replace(trend=Trend(Shape.DOUBTFUL, False, rises=rises)) if is_doubtful else later
    return Rise()


def _stopped(points: Points) -> Rise | None:
    """A long, even climb that has stood still since, as a cache or a buffer does once it is full."""
    if len(points) <= limits.ENOUGH_POINTS:
        return None
    level = points[-1][1]
    band = (level - points[0][1]) * limits.WORKER_STILL
    top = min(
        len(points) - 1, max((at + 1 for at, point in enumerate(points) if abs(point[1] - level) > band), default=0)
    )
    steady = _steady_end(_floors(points[:top]), limits.SLOWING) if top else points[:1]
    climb, quiet = steady[-1][0] - steady[0][0], points[-1][0] - points[top][0]
    if len(steady) <= limits.FEWEST_RUNS or quiet < max(limits.SHORT_QUIET, limits.PLATEAU_SHARE * climb):
        return None
    return Rise(Trend(Shape.PLATEAU, rises=len(steady) - 1), steady) if climb >= limits.DOUBT_RUNS else None


def _floors(points: Points, turn: int = 0) -> Points:
    """The lowest point of each part, since a batch that is in the making comes and goes. A part may be whole turns."""
    parts = min(len(points), limits.WORKER_PARTS)
    cuts = [len(points) * part // parts for part in range(parts + 1)]
    if 0 < turn <= len(points):
        size = turn * max(1, len(points) // parts // turn)
        cuts = list(range(len(points) % size, len(points) + 1, size))[-1 - parts :]
    return [min(points[start:end], key=lambda point: point[1]) for start, end in pairwise(cuts)]


def _steady_end(points: Points, share: float) -> Points:
    rates = [rate_between(*pair) for pair in pairwise(points)]
    starts = (at for at in range(len(rates)) if min(rates[at:]) > 0 and are_even(rates[at:], share))
    return points[next(starts, len(rates)) :]
