"""Chooses the series of child processes' memory that shows what they keep. The usual trend test judges it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Place, Source
from leakmagic.detect.ledger import counter_growth
from leakmagic.detect.noise import Noise
from leakmagic.detect.series import Points, span_of
from leakmagic.detect.trend import Shape, Trend


class Readings(NamedTuple):
    """The memory of some processes together, at each of `runs`."""

    runs: Sequence[int]
    own: Sequence[int]
    """The bytes in this process's heaps."""
    unique: Sequence[int]
    mapped: Sequence[int]
    """Their anonymous bytes: those that no other process has, and all."""


class Team(NamedTuple):
    """What kind of processes they are."""

    size: int
    is_loader: bool

    @property
    def noise(self) -> Noise:
        total, drift = (
            (limits.DRIFT_BYTES, limits.WORKER_PER_RUN)
            if self.is_loader
            else (limits.LARGE_BYTES, limits.RESIDENT_PER_RUN)
        )
        return Noise(total, per_run=0, drift=drift, step=limits.LARGE_BYTES, doubt=limits.FEWEST_RUNS * drift)

    @property
    def starting_runs(self) -> int:
        """The runs in which each process has worked once. Most take much memory as they start."""
        return self.size if self.is_loader else self.size - 1


def kept_growth(source: Source, readings: Readings, team: Team, copied: Points, error: float) -> Growth:
    """Return the growth in what the processes take and keep.

    `copied` is what they had copied of this process's objects, at some runs and give or take `error`.
    A page that this process writes to is left to a forked child that is alone, and looks just like a copy.
    """
    unique = growth_of(source, list(zip(readings.runs, readings.unique, strict=True)), team)
    mapped = growth_of(source, list(zip(readings.runs, readings.mapped, strict=True)), team)
    if unique.trend == Trend():
        return mapped
    start, end = unique.points[0][0], unique.points[-1][0]
    not_kept = copied[-1][1] - next((size for run, size in copied[::-1] if run <= start), 0) if copied else 0
    if team.size == 1:
        not_kept += max(0, int(np.diff(np.interp([start, end], readings.runs, readings.own))[0]))
    little = limits.SMALL_SHARE * unique.height
    if not_kept + error <= little:
        return unique
    if mapped.shape < Shape.DOUBTFUL <= unique.shape and not_kept <= little:
        return unique.with_shape(Shape.DOUBTFUL, False)
    return mapped


def growth_of(source: Source, points: Points, team: Team) -> Growth:
    """Return the growth in one series. Processes work ahead of our readings, so a pause or a step says nothing."""
    if len(points) < 2:
        return Growth(Place.NATIVE, source=source)
    # A batch that is in the making comes and goes.
    spikes = [
        middle
        for early, middle, late in zip(points, points[1:], points[2:], strict=False)
        if middle[1] > late[1] >= early[1]
    ]
    points = [point for point in points if point not in spikes]
    started = [point for point in points if point[0] >= points[0][0] + team.starting_runs]
    growth = counter_growth(
        source, started if len(started) > limits.SURE_RISES else points, team.noise, is_followed=True
    )
    is_steps = growth.trend.rises < min(limits.FEWEST_RUNS, len(points) - 1)
    if growth.shape is Shape.PLATEAU and (
        is_steps or growth.height < limits.LARGE_BYTES or span_of(points) < limits.COARSE_RUNS
    ):
        return replace(growth, trend=Trend())
    if growth.shape is Shape.DOUBTFUL and is_steps:
        return growth.with_shape(Shape.FLAT, False)
    return replace(growth, trend=growth.trend._replace(period=1), is_out_of_step=team.is_loader)
