"""The ledger: what the allocators count, less what the snapshots explain."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Place, Source
from leakmagic.detect.signatures import Explained
from leakmagic.detect.sparse import sparse_rate, sparse_trend
from leakmagic.detect.trend import (
    UNSETTLED,
    Points,
    Shape,
    Trend,
    are_even,
    counter_trend,
    rate,
    rate_between,
    slope,
    trend,
)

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

    def counters(self) -> dict[Source, Points]:
        """Those that are judged."""
        left_out = (GROSS, MALLOC) if self.quality is Quality.NONE else (GROSS,)
        return {source: points for source, points in self.readings.items() if source not in left_out}


class Balance(NamedTuple):
    """The ledger's result."""

    growths: list[Growth]
    remainders: dict[Source, Points]
    sensitivity: dict[Source, float]
    """The least growth per run that would have shown, had the check been free to run on; absent with too few runs."""
    floors: dict[Source, float]
    """The same, in the runs that it has had."""


class _Account(NamedTuple):
    """What the objects explain of one counter, and how far that can be off."""

    explained: Any
    error: float
    """Per run."""
    total: float
    least: float
    drift: float
    unit: int = 1


def balance(ledger: Ledger, explained: Explained) -> Balance:
    result = Balance([], {}, {}, {})
    for source, points in ledger.counters().items():
        if source.kind == "resource":
            result.growths.extend(_resource_growth(source, points))
            continue
        account = _account(source, ledger, explained)
        if is_coarse := source == MALLOC and ledger.quality.is_coarse:
            # A leak fills the pages that a snapshot freed, and the next snapshot takes new ones in its place.
            gross = ledger.readings[GROSS]
            points, account = gross, account._replace(total=account.total + _own_pages(gross, points))
        whole = _remainder(points, explained.runs, account.explained)
        # The first run replaces values that are frozen, and that only the collector could free.
        remainder: Points = [point for point in whole if point[0]]
        remainder = whole if len(remainder) < 3 else remainder
        if len(remainder) < 3:
            continue
        floor = max(account.total / (remainder[-1][0] - remainder[0][0]), account.least)
        counted = [point for point in points if point[0] >= remainder[0][0]]
        found = _remainder_trend(remainder, counted, max(floor, account.error), account)
        if is_coarse:
            found = _coarse_trend(found, remainder, counted, account.error, ledger.quality)
        rise, kept = remainder[-1][1] - remainder[0][1], whole[-1][1] - whole[0][1] - ledger.released.get(source, 0)
        if kept < rise / 2 and ledger.released.get(source):
            found = Trend()
        elif found.shape is Shape.GROWING and not is_coarse and ledger.unseen_falls.get(source, 0) > rise / 2:
            found = found._replace(shape=Shape.DOUBTFUL, is_settled=False)
        result.remainders[source], result.floors[source] = remainder, max(floor, account.error)
        result.sensitivity[source] = max(
            min(floor, max(account.drift, account.total / limits.MOST_RUNS)), account.error
        )
        if is_coarse:
            seen = max(limits.RESIDENT_DRIFT, limits.COARSE_TOTAL / (remainder[-1][0] - remainder[0][0]))
            result.floors[source] = result.sensitivity[source] = max(seen / limits.COARSE_SHOWN, account.error)
        if found != Trend():
            sizes = [(run, account.unit * (value - remainder[0][1])) for run, value in remainder]
            per_run = rate(
                _steps(sizes, account.total * account.unit) if found.wait > 1 else _climb(sizes, found), found
            )
            result.growths.append(
                Growth(Place.NATIVE, found, sizes, {source.device: per_run}, per_run / account.unit, source=source)
            )
    return result


def _climb(sizes: Points, found: Trend) -> Points:
    """The part that shows its pace."""
    if found.shape is Shape.PLATEAU and found.rises > 1:
        top = limits.PLATEAU_REACHED * max(size for _, size in sizes)
        return sizes[: 1 + next(at for at, (_, size) in enumerate(sizes) if size >= top)]
    return sizes[len(sizes) // 3 :] if found.shape >= Shape.DOUBTFUL else sizes


def _own_pages(gross: Points, net: Points) -> float:
    """The most of the rise in `gross` that can be ours."""
    ours = [whole - part for (_, whole), (_, part) in zip(gross, net, strict=True)]
    return limits.OWN_PAGES * max([0, *(late - early for early, late in pairwise(ours))])


def _coarse_trend(found: Trend, remainder: Points, counted: Points, error: float, quality: Quality) -> Trend:
    """A rise in the process's pages that is too small to call a leak is still no ground to call it clean."""
    if found.shape is not Shape.FLAT:
        return found
    if _floor_rises(remainder, error) and _floor_rises(counted, 0):
        return UNSETTLED._replace(shape=Shape.DOUBTFUL)
    return UNSETTLED if quality is Quality.RESIDENT and counted[-1][0] < limits.COARSE_RUNS else found


def _floor_rises(points: Points, error: float) -> bool:
    """The first quarter is left out: in it, our snapshots and the code's temporaries take the pages that they reuse."""
    points = points[len(points) // 4 :]
    part = max(1, len(points) // 3)
    early, middle, late = (min(value for _, value in points[at:][:part]) for at in (0, part, -part))
    least = max(limits.COARSE_TOTAL, (points[-part][0] - points[0][0]) * max(limits.RESIDENT_DRIFT, error))
    return late - early >= least and late - middle >= limits.NOISE_SHARE * least  # or it was one step


def sparse_growths(ledger: Ledger, explained: Explained) -> Iterator[Growth]:
    """The same where the counters were read only with each of a few snapshots."""
    for source, readings in ledger.counters().items():
        points = [point for point in readings if point[0] in explained.runs]
        if source.kind == "resource":
            found = sparse_trend(points)
            if found.shape >= Shape.DOUBTFUL:
                yield Growth(Place.RESOURCE, found, points, count=sparse_rate(points, found), source=source)
        elif len(points) > 1:
            account = _account(source, ledger, explained)
            sizes = _beyond_noise(points, dict(zip(explained.runs, account.explained.tolist(), strict=True)), account)
            if (found := _sparse_remainder_trend(sizes)).shape >= Shape.PLATEAU:
                per_run = sparse_rate(sizes, found)
                found = found._replace(period=0, wait=1)
                yield Growth(
                    Place.NATIVE, found, sizes, {source.device: per_run}, per_run / account.unit, source=source
                )


def _sparse_remainder_trend(sizes: Points) -> Trend:
    """Caches by input shape take ever less, and unevenly, as shapes repeat. The later half of the job shows that."""
    found, (runs, values) = sparse_trend(sizes), zip(*sizes, strict=True)
    if found.shape < Shape.DOUBTFUL or found.rises < limits.FEWEST_RUNS:
        return found
    whole, later = values[-1], values[-1] - np.interp((runs[0] + runs[-1]) / 2, runs, values)
    rates = [rate_between(*pair) for pair in pairwise(sizes[-1 - limits.FEWEST_RUNS :])]
    if later < min(limits.DRIFT_BYTES, limits.NOISE_SHARE * whole) and not are_even(rates, limits.EVEN_COUNTER):
        return found._replace(shape=Shape.PLATEAU, is_settled=True)
    is_going_on = found.rises >= limits.SURE_RISES and later >= max(limits.DRIFT_BYTES, limits.SLOWING * whole)
    return found._replace(shape=Shape.GROWING) if is_going_on else found


def _beyond_noise(points: Points, explained: Mapping[int, float], account: _Account) -> Points:
    """The remainder in bytes, which moves only once it has moved by more than it can be off."""
    (start, counted), pace = points[0], 0.0
    sizes = [(start, 0)]
    for run, value in points[1:]:
        span, known = run - start, explained[run] - explained[start]
        drift = min(span * account.least, limits.DRIFT_BYTES / account.unit)
        noise = max(account.total, drift, span * account.error, limits.ESTIMATE_ERROR * abs(known))
        change = value - counted - known
        # When objects go, the remainder can rise though the process does not.
        if min(change, value - counted) > noise or max(change, value - counted) < -noise:
            sizes.append((run, sizes[-1][1] + round(change) * account.unit))
            start, counted, pace = run, value, change / span
        elif not 0 < pace * span < 2 * noise:  # or it is too soon to tell
            sizes.append((run, sizes[-1][1]))
    return sizes


def _account(source: Source, ledger: Ledger, explained: Explained) -> _Account:
    def per_run(values: Any) -> float:
        return abs(float(values[-1])) / max(1, explained.runs[-1])

    nothing, host = np.zeros(len(explained.runs)), explained.data + explained.estimated
    if source.kind == "blocks":
        error = limits.BLOCKS_PER_OBJECT * per_run(explained.objects)
        return _Account(
            explained.objects, error, limits.BLOCKS_TOTAL, limits.BLOCKS_LEAST, limits.BLOCKS_DRIFT, limits.BLOCK_BYTES
        )
    if source.kind == "device":
        size, blocks = explained.by_device.get(source.device, (nothing, nothing))
        error = limits.DEVICE_BLOCK * per_run(blocks) + limits.ESTIMATE_ERROR * per_run(size)
        return _Account(size, error, 0, limits.DEVICE_BLOCK, limits.DEVICE_BLOCK)
    error = limits.ESTIMATE_ERROR * per_run(explained.estimated) + limits.DATA_ERROR * per_run(explained.data)
    if source.kind == "malloc" and not ledger.quality.is_coarse:
        error += limits.SIZE_CLASS_ERROR * per_run(explained.data) * (ledger.quality is Quality.ROUNDED)
        least = limits.NATIVE_LEAST + limits.DISTRIBUTED_DRIFT * ledger.is_distributed
        return _Account(host, error, limits.NATIVE_TOTAL, least, max(least, limits.NATIVE_DRIFT))
    # Windows and macOS charge a GPU's memory to the process.
    on_devices = sum(max(0, slope(points)) for one, points in ledger.readings.items() if one.kind == "device")
    if source.kind == "malloc":
        error = limits.RESIDENT_FACTOR * (per_run(host) + on_devices)
    elif source.kind == "resident":
        in_malloc = abs(slope(ledger.readings.get(MALLOC, ())))
        host, error = nothing, limits.RESIDENT_FACTOR * (per_run(host) + in_malloc + on_devices)
    return _Account(host, error, limits.RESIDENT_TOTAL, limits.RESIDENT_DRIFT, limits.RESIDENT_DRIFT)


def _remainder(points: Points, runs: Sequence[int], explained: Any) -> Points:
    """Between two snapshots we know what is explained only if it stayed, or if the counter rose evenly."""
    if not points:
        return []
    times, values = np.array(points).T
    is_known = np.isin(times, runs)
    for (start, end), change in zip(pairwise(runs), np.diff(explained), strict=True):
        inside = slice(*times.searchsorted([start, end + 1]))
        steps = np.diff(values[inside]) / np.diff(times[inside])
        is_known[inside] |= not change or (
            (len(steps) > 0 and np.ptp(steps) <= max(abs(steps).max(), abs(change)) / 2)
            or abs(change) < limits.NATIVE_DRIFT
        )
    remainder = values - np.interp(times, runs, explained).astype(np.int64)
    return list(zip(times[is_known].tolist(), remainder[is_known].tolist(), strict=True))


def _remainder_trend(remainder: Points, counted: Points, floor: float, account: _Account) -> Trend:
    span, rise = remainder[-1][0] - remainder[0][0], remainder[-1][1] - remainder[0][1]
    drift = max(account.drift, account.error)
    # When objects go, the remainder can rise though the process does not.
    if counted[-1][1] - counted[0][1] < span * min(floor, drift) / 2 and counted[-1][1] - counted[0][1] < account.total:
        return Trend()
    found = counter_trend(remainder, floor, drift)
    if rise < max(account.total, span * account.error):
        return Trend() if found.shape is Shape.PLATEAU else found
    least = max(account.total, span * account.error / limits.SURE_RISES)
    steps = _steps(remainder, least)
    stepped = trend(steps)
    # It comes at a period if large steps, with runs between them, make up most of it.
    if stepped.shape is Shape.GROWING and stepped.period > 1 and steps[-1][1] > rise / 2:
        return stepped if stepped.rises > 2 else stepped._replace(shape=Shape.DOUBTFUL)
    if found.shape >= Shape.DOUBTFUL or (found.shape is Shape.PLATEAU and stepped.rises != 1):
        return found
    if rise * account.unit < limits.NATIVE_STEP:
        return Trend(is_settled=found.is_settled)
    # It took much, but not steadily. Either it has stopped, or we cannot tell.
    last_rise = next(run for run, value in remainder if remainder[-1][1] - value < rise / 10)
    has_stopped = remainder[-1][0] - last_rise >= limits.SHORT_QUIET
    return Trend(Shape.PLATEAU, found.is_settled) if has_stopped else UNSETTLED._replace(shape=Shape.DOUBTFUL)


def _steps(points: Points, least: float) -> Points:
    """The series with only its large steps."""
    steps = (late - early if abs(late - early) >= least else 0 for (_, early), (_, late) in pairwise(points))
    return list(zip((run for run, _ in points), accumulate(steps, initial=0), strict=True))


def _resource_growth(source: Source, points: Points) -> Iterator[Growth]:
    found = trend(points)
    if found.shape is not Shape.GROWING and found.rises < limits.FEWEST_RUNS:  # a pool has started, or a log was opened
        found = Trend(is_settled=found.is_settled or points[-1][0] >= limits.UNSTEADY_RUNS)
    if found != Trend():
        yield Growth(Place.RESOURCE, found, points, count=rate(points, found), source=source)
