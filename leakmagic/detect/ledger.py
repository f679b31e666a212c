"""The ledger: what the allocators count, less what the snapshots explain."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Place, Source
from leakmagic.detect.noise import Noise, counter_rate, counter_trend, least_rate, wander
from leakmagic.detect.series import Points, rise_of, slope, span_of
from leakmagic.detect.trend import UNSETTLED, Shape, Trend, count_trend, growth_rate

MALLOC = Source("malloc", "native")
BLOCKS = Source("blocks", "Python's small blocks")
RESIDENT = Source("resident", "memory outside malloc")
GROSS = Source("resident", "all private memory")
"""Where malloc keeps no count: `MALLOC`, with what our own work has added."""


class Quality(enum.Enum):
    """What `MALLOC` is."""

    EXACT = enum.auto()  # malloc's own count
    ROUNDED = enum.auto()  # the same, in size classes
    COMMITTED = enum.auto()  # the private pages that the process has allocated
    RESIDENT = enum.auto()  # those that it has used
    NONE = enum.auto()  # nothing: the system counts mapped files with them

    @property
    def is_coarse(self) -> bool:
        return self in (Quality.COMMITTED, Quality.RESIDENT)


@dataclass(frozen=True)
class Ledger:
    """The counters' readings, and how far they can be trusted."""

    readings: Mapping[Source, Points]
    released: Mapping[Source, int] = field(default_factory=dict)
    """What went when garbage from before the check was collected at last."""
    quality: Quality = Quality.EXACT
    is_distributed: bool = False
    unseen_falls: Mapping[Source, int] = field(default_factory=dict)
    """What went during our own work, and is left out of the readings with it. Another thread may have freed it."""


class Accounted(NamedTuple):
    """What the objects had gained at each snapshot."""

    runs: Sequence[int]
    data: np.ndarray
    estimated: np.ndarray
    """Host bytes whose size is known, and the rest."""
    objects: np.ndarray
    by_device: Mapping[str, tuple[np.ndarray, np.ndarray]]
    """Bytes and blocks."""


class Remainder(NamedTuple):
    """What no object explains of one counter, in the counter's own unit."""

    points: Points
    noise: Noise

    def least_shown(self, runs: int = 0) -> float:
        """Return the least growth per run that is sure to show, if a check that drifts may go on for `runs`."""
        noise = self.noise
        least = (noise.doubt or noise.total) / span_of(self.points)
        if runs:
            least = min(least, max(noise.drift, noise.total / runs))
        least = max(least, wander(self.points) / span_of(self.points))
        # Noise can take a leak just below its floor. Of pages, as much again may lie in those that a snapshot freed.
        return max(least, noise.per_run) * (1 + limits.ESTIMATE_ERROR) * (2 if noise.doubt else 1)


class Balance(NamedTuple):
    """The ledger's result."""

    growths: Sequence[Growth]
    remainders: Mapping[Source, Remainder]
    """Absent for a counter with too few readings."""


def balance(ledger: Ledger, accounted: Accounted, is_followed: bool = False) -> Balance:
    """Return the growth in each counter that the objects do not explain."""
    growths, remainders = [], {}
    for source, points in ledger.readings.items():
        if source.kind == "resource":
            growths.append(_resource_growth(source, points, is_followed))
        elif source != GROSS and not (source == MALLOC and ledger.quality is Quality.NONE):
            whole = _remainder(source, ledger, accounted, is_followed)
            # A check's first run replaces values that are frozen, and that only the collector could free.
            later = [point for point in whole.points if point[0] or is_followed]
            remainder = whole._replace(points=later) if len(later) >= limits.FEWEST_RUNS else whole
            if len(remainder.points) >= (2 if is_followed else limits.FEWEST_RUNS):
                remainders[source] = remainder
                growth = counter_growth(source, *remainder, is_followed)
                growths.append(growth if is_followed else _trusted(growth, ledger, whole, remainder))
    return Balance([growth for growth in growths if growth.trend != Trend()], remainders)


def counter_growth(source: Source, points: Points, noise: Noise, is_followed: bool) -> Growth:
    """Return the trend and the rate of a counter of memory."""
    trend, unit = counter_trend(points, noise, is_followed), limits.BLOCK_BYTES if source == BLOCKS else 1
    rate = counter_rate(points, noise, trend, is_followed)
    sizes = [(run, unit * (value - points[0][1])) for run, value in points]
    return Growth(Place.NATIVE, trend, sizes, {source.device: unit * rate}, rate, source=source)


def _trusted(growth: Growth, ledger: Ledger, whole: Remainder, judged: Remainder) -> Growth:
    """Return the growth less surely, where the way in which a check reads the counter could have caused it."""
    source = growth.source
    assert source
    rise, released = rise_of(judged.points), ledger.released.get(source, 0)
    if released and rise_of(whole.points) - released < rise / 2:
        return replace(growth, trend=Trend())
    is_coarse = source == MALLOC and ledger.quality.is_coarse
    if is_coarse and growth.shape is Shape.FLAT and (rate := slope(judged.points)) >= least_rate(*judged):
        # The allocator gives back a snapshot's pages when it likes. Such dips make a rise look like a healthy wander.
        growth = replace(growth, by_device={source.device: rate}, count=rate).with_shape(Shape.DOUBTFUL, False)
    counted = dict(ledger.readings[GROSS if is_coarse else source])
    if rise > 0 and counted[judged.points[-1][0]] - counted[judged.points[0][0]] < min(rise, judged.noise.total) / 2:
        growth = replace(growth, trend=Trend())  # when objects go, the remainder can rise though the counter does not
    if is_coarse:
        is_early = ledger.quality is Quality.RESIDENT and judged.points[-1][0] < limits.COARSE_RUNS
        return replace(growth, trend=UNSETTLED) if is_early and growth.shape is Shape.FLAT else growth
    if growth.shape is Shape.GROWING and ledger.unseen_falls.get(source, 0) > rise / 2:
        return growth.with_shape(Shape.DOUBTFUL, False)
    return growth


def _resource_growth(source: Source, points: Points, is_followed: bool) -> Growth:
    trend = count_trend(points, is_followed)
    if trend.shape is not Shape.GROWING and trend.rises < limits.FEWEST_RUNS:  # a pool has started, or a log was opened
        trend = Trend(is_settled=trend.is_settled or points[-1][0] >= limits.UNSTEADY_RUNS)
    return Growth(Place.RESOURCE, trend, points, count=growth_rate(points, trend), source=source)


def _remainder(source: Source, ledger: Ledger, accounted: Accounted, is_followed: bool) -> Remainder:
    points, noise = ledger.readings[source], _noise(source, ledger)
    explained, error = _explained(source, ledger, accounted, is_followed)
    if source == MALLOC and ledger.quality.is_coarse and not is_followed:
        # A leak fills the pages that a snapshot freed, and the next snapshot takes new ones in its place.
        net, points = points, ledger.readings[GROSS]
        ours = [whole - part for (_, whole), (_, part) in zip(points, net, strict=True)]
        largest = max([0, *(late - early for early, late in pairwise(ours))])
        noise = noise._replace(total=noise.total + 2 * largest, doubt=limits.HUGE_PAGE_BYTES)
    runs, least = max(1, accounted.runs[-1]), noise.per_run
    if is_followed:
        points = [point for point in points if point[0] in accounted.runs]  # a long job's history is thinned
        # A small drift adds up in a long job, but not without end.
        least = min(least, limits.DRIFT_BYTES / runs)
    noise = noise._replace(per_run=max(least, _allowance(source, ledger) + float(error[-1]) / runs))
    unexplained = _unexplained(points, accounted.runs, explained)
    if is_followed:
        unexplained = _beyond_error(unexplained, dict(points), dict(zip(accounted.runs, error.tolist(), strict=True)))
    return Remainder(unexplained, noise)


def _noise(source: Source, ledger: Ledger) -> Noise:
    if source.kind == "blocks":
        step = limits.STEP_BYTES / limits.BLOCK_BYTES
        return Noise(limits.BLOCKS_TOTAL, limits.BLOCKS_PER_RUN, limits.BLOCKS_DRIFT, step)
    if source.kind == "device":
        return Noise(limits.DEVICE_BLOCK, limits.DEVICE_BLOCK, limits.DEVICE_BLOCK, limits.STEP_BYTES)
    if source.kind == "malloc" and not ledger.quality.is_coarse:
        per_run = limits.NATIVE_PER_RUN + (limits.DISTRIBUTED_PER_RUN if ledger.is_distributed else 0)
        return Noise(limits.NATIVE_TOTAL, per_run, limits.NATIVE_DRIFT, limits.STEP_BYTES)
    return Noise(limits.LARGE_BYTES, limits.RESIDENT_PER_RUN, limits.RESIDENT_PER_RUN, limits.LARGE_BYTES)


def _explained(
    source: Source, ledger: Ledger, accounted: Accounted, is_followed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return what the objects explain of the counter at each snapshot, and how far each figure can be off."""
    host, nothing = accounted.data + accounted.estimated, np.zeros(len(accounted.runs))
    if source.kind == "blocks":
        return accounted.objects, limits.BLOCKS_PER_OBJECT * abs(accounted.objects)
    if source.kind == "device":
        size, blocks = accounted.by_device.get(source.device, (nothing, nothing))
        return size, limits.DEVICE_BLOCK * abs(blocks) + limits.ESTIMATE_ERROR * abs(size)
    if source.kind == "resident" or ledger.quality.is_coarse:
        return nothing if source.kind == "resident" else host, (1 + limits.ESTIMATE_ERROR) * abs(host)
    # jemalloc has four size classes to each doubling. In a job, buffers come and go between the snapshots.
    is_rough = ledger.quality is Quality.ROUNDED or is_followed
    data_error = limits.ESTIMATE_ERROR if is_rough else limits.DATA_ERROR
    return host, limits.ESTIMATE_ERROR * abs(accounted.estimated) + data_error * abs(accounted.data)


def _allowance(source: Source, ledger: Ledger) -> float:
    """Return how much of other counters' growth per run may show in this count of pages too."""
    if not (source.kind == "resident" or (source.kind == "malloc" and ledger.quality.is_coarse)):
        return 0.0
    # Windows and macOS charge a GPU's memory to the process.
    others = sum(max(0, slope(points)) for other, points in ledger.readings.items() if other.kind == "device")
    if source.kind == "resident":
        others += abs(slope(ledger.readings.get(MALLOC, ())))
    return (1 + limits.ESTIMATE_ERROR) * others


def _unexplained(points: Points, runs: Sequence[int], explained: np.ndarray) -> Points:
    """Return the counter less what is explained, after each run for which that is known."""
    times, values = np.array([point for point in points if point[0] <= runs[-1]], np.int64).reshape(-1, 2).T
    is_known = np.isin(times, runs)
    # Between two snapshots it is known only if it hardly changed, or if the counter rose evenly.
    for (start, end), change in zip(pairwise(runs), np.diff(explained), strict=True):
        inside = slice(*times.searchsorted([start, end + 1]))
        steps = np.diff(values[inside]) / np.diff(times[inside])
        is_even = len(steps) > 0 and np.ptp(steps) <= max(abs(steps).max(), abs(change)) / 2
        is_known[inside] |= is_even or abs(change) < limits.NATIVE_DRIFT
    remainder = values - np.interp(times, runs, explained).astype(np.int64)
    return list(zip(times[is_known].tolist(), (remainder - remainder[:1])[is_known].tolist(), strict=True))


def _beyond_error(remainder: Points, counted: Mapping[int, int], error: Mapping[int, float]) -> Points:
    """Return a job's remainder, moved only once it is further off than the objects' sizes can be since its last move.

    Much comes and goes between a job's snapshots. When objects go, the remainder can rise though the counter does not.
    """
    moved = list(remainder[:1])
    start, level = moved[0] if moved else (0, 0)
    for run, value in remainder[1:]:
        changes, margin = (value - level, counted[run] - counted[start]), abs(error[run] - error[start])
        if min(changes) > margin or max(changes) < -margin:
            moved.append((run, moved[-1][1] + value - level))
            start, level = run, value
        else:
            moved.append((run, moved[-1][1]))
    return moved
