"""Growth in the counters of allocators, beyond what the objects that we see explain."""

from leakmagic.diff.growth import Growth, Place
from leakmagic.diff.trend import (
    NATIVE_DRIFT,
    RESIDENT_TOTAL,
    Trend,
    native_trend,
    resident_trend,
    slope,
    while_rising,
)
from leakmagic.measure.gauges import Gauge
from leakmagic.measure.recorder import Record

# Unexplained native growth counts once it adds up to this, by malloc's counter or by the resident set.
_NATIVE_TOTAL = {True: 64_000, False: RESIDENT_TOTAL}
NATIVE_LEAST = 100
# One traced run cannot place less native growth than this on a line.
_LINE_NOISE = 20_000
_DEVICE_BLOCK = 512
# The flight recorder keeps the last 2,000 collectives.
_DISTRIBUTED_DRIFT = 4_000
# The sizes of Python objects and autograd nodes are partly estimates.
_ESTIMATE_ERROR = 0.5


def gauge_growth(record: Record, gauge: Gauge, since: int) -> Growth:
    points = [point for point in record.gauges[gauge] if point[0] >= since]
    if gauge.kind == "device":
        # The allocator rounds each block up, and may leave an unsplit remainder on it.
        tensors = {run: tally.tensor_data[gauge.device] for run, tally in zip(record.runs, record.tallies, strict=True)}
        blocks = slope(
            [(run, tally.storages[gauge.device]) for run, tally in zip(record.runs, record.tallies, strict=True)]
        )
        explained = slope([(run, tensors[run]) for run, _ in points])
        points = [(run, value - tensors[run]) for run, value in points]
        floor = _DEVICE_BLOCK * (1 + max(0, blocks)) + _ESTIMATE_ERROR * abs(explained)
        found = native_trend(points, floor)
    else:
        # What malloc or Python took may become resident too.
        counted = [list(zip(record.runs, values, strict=True)) for values in (record.native, record.retained)]
        found = resident_trend(points, 0 if gauge.kind == "child" else 1.5 * sum(abs(slope(one)) for one in counted))
    period = 3 if gauge.kind == "resident" else 1
    return Growth(Place.NATIVE, found, points, {gauge.device: slope(points)}, period=period, gauge=gauge)


def native_growth(record: Record, since: int, is_exact: bool, distributed: bool) -> tuple[Growth, float | None]:
    rows = [row for row in zip(record.runs, record.native, record.retained, strict=True) if row[0] >= since]
    floor = max(_NATIVE_TOTAL[is_exact] / max(1, rows[-1][0] - rows[0][0]), NATIVE_LEAST)
    floor += _DISTRIBUTED_DRIFT if distributed else 0
    explained = slope([(run, kept) for run, _, kept in rows])
    points = [(run, native - kept) for run, native, kept in rows]
    found = Trend.STEADY
    # When retained objects go, the remainder rises though the process does not.
    if rows[-1][1] > rows[0][1]:
        found = native_trend(points, max(floor, _ESTIMATE_ERROR * abs(explained)))
    rate = slope(while_rising(points) if found is Trend.LEVELLED else points[len(points) // 3 :])
    sensitivity = min(floor, NATIVE_DRIFT) if found.is_settled and is_exact else floor
    growth = Growth(Place.NATIVE, found, points, {"cpu": rate}, period=1 if rate >= _LINE_NOISE else 5)
    return growth, sensitivity if len(rows) >= 3 else None
