"""Reads a record for growth, holder by holder and counter by counter."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median

from leakmagic.diff.growth import Assessment, Growth, Place
from leakmagic.diff.ignore import matches
from leakmagic.diff.native import NATIVE_LEAST, gauge_growth, native_growth
from leakmagic.diff.trend import (
    ENOUGH_POINTS,
    NATIVE_DRIFT,
    Points,
    Trend,
    highs,
    period,
    slope,
    trend,
    while_rising,
)
from leakmagic.heap.links import Via
from leakmagic.heap.route import Tier
from leakmagic.measure.holders import Holder, Sample
from leakmagic.measure.recorder import Record

CYCLE_BYTES = 32_000
# The kernel and libraries take this much now and then, for caches of their own.
_KERNEL_STEP = 8_000
_SMALLEST_OBJECT = 16


def assess(record: Record, native_is_exact: bool, distributed: bool, ignore: Sequence[str] = ()) -> Assessment:
    if not record.surveys:
        return Assessment([], None)
    growths = [_holder_growth(holder, record) for holder in record.holders if not holder.is_plumbing]
    growths.append(_orphan_growth(record))
    growths += [_resource_growth(name, points) for name, points in record.resources.items()]
    growths += _garbage(record.garbage)

    # Until a holder is found, what it gains in strings or arrays looks like native growth.
    found_at = [growth.points[0][0] for growth in growths if growth.holder and growth.bytes_per_run > NATIVE_LEAST]
    since = max(record.surveys[0], record.native_since, *found_at)
    native, sensitivity = native_growth(record, since, native_is_exact, distributed)
    growths += [native, *(gauge_growth(record, gauge, since) for gauge in record.gauges)]
    assessment = Assessment([growth for growth in growths if growth.trend is not Trend.STEADY], sensitivity)
    return assessment.ignoring(lambda one: bool(ignore and one.holder and matches(ignore, one.holder.route.spell())))


def _series(samples: Sequence[Sample], value: Callable[[Sample], int]) -> list[tuple[int, int]]:
    return [(sample.run, value(sample)) for sample in samples]


def _measured(place: Place, found: Trend, samples: Sequence[Sample], counts: Points, **facts: object) -> Growth:
    points = _series(samples, lambda sample: sample.total)
    if found is Trend.LEVELLED:
        samples, counts = samples[: len(while_rising(points))], while_rising(counts)
    devices = sorted({device for sample in samples for device in sample.by_device})
    rates = {device: slope([(sample.run, sample.by_device[device]) for sample in samples]) for device in devices}
    by_device = {device: rate for device, rate in rates.items() if rate > 0}
    nodes = slope(_series(samples, lambda sample: sample.nodes))
    opaque = slope(_series(samples, lambda sample: sample.opaque))
    return Growth(place, found, points, by_device, slope(counts), nodes, opaque=opaque, **facts)  # type: ignore[arg-type]


def _holder_growth(holder: Holder, record: Record) -> Growth:
    samples = holder.samples
    lengths = _series(samples, lambda sample: sample.length)
    was_there = holder.first_length is not None
    if holder.first_length is not None and samples[0].length:
        lengths.insert(0, (0, holder.first_length))
    largest = _series(samples, lambda sample: sample.largest_entry)
    by_length, by_entry = trend(lengths, could_be_chance=not was_there), trend(largest)

    if holder.replays and not samples[-1].new_entries:  # its source is older than the check, and so has an end
        return Growth(Place.HOLDER, Trend.STEADY, [])
    is_within_limit = holder.limit is not None and lengths[-1][1] <= holder.limit
    if is_within_limit and len(highs(lengths)) > 1 and by_entry is not Trend.GROWING:
        return _measured(Place.HOLDER, Trend.LEVELLED, samples, lengths, holder=holder, limit=holder.limit)
    if by_length is Trend.STEADY and by_entry is not Trend.GROWING and _fills_its_slots(samples, record):
        filled = _series(samples, lambda sample: sample.new_entries)
        limit = samples[-1].length or None
        return _measured(Place.HOLDER, Trend.LEVELLED, samples, filled, holder=holder, limit=limit)
    # pandas and sqlite3, for two, track objects in such lists, and sweep them only every few hundred entries.
    is_kept_by_c = any(step.via is Via.UNNAMED for step in holder.route.steps[-1:])
    if by_length is Trend.GROWING and is_kept_by_c and samples[-1].dead_references > samples[-1].new_entries / 2:
        return _measured(Place.HOLDER, Trend.LEVELLED, samples, lengths, holder=holder, is_swept=True)
    sizes = [sample.total for sample in samples]
    is_notable = max(sizes) - min(sizes) > _KERNEL_STEP
    trends = [Trend.GROWING, Trend.DOUBTFUL]
    # Libraries fill small caches once. One such step is not worth more runs.
    if is_notable or holder.route.root.tier is Tier.USER or len(samples) < 3 or len(highs(lengths)) > 1:
        trends.append(Trend.STIRRED)
    for found in trends + [Trend.LEVELLED] * is_notable:
        if by_length is found:
            return _measured(
                Place.HOLDER, found, samples, lengths, holder=holder, period=period(lengths[-len(samples) :])
            )
        if by_entry is found:
            return _measured(Place.HOLDER, found, samples, [], holder=holder, period=period(largest))
    return Growth(Place.HOLDER, Trend.STEADY, [])


def _fills_its_slots(samples: Sequence[Sample], record: Record) -> bool:
    """New entries in a container of fixed length are growth only if the process grows: old ones may be leaving."""
    if trend(_series(samples, lambda sample: sample.new_entries)) not in (Trend.GROWING, Trend.LEVELLED):
        return False
    gained = samples[-1].by_device["cpu"] - samples[0].by_device["cpu"]
    return record.native[-1] - record.native[-len(samples)] > max(gained / 2, NATIVE_DRIFT * len(samples))


def _orphan_growth(record: Record) -> Growth:
    """Other threads' objects come and go here too, so it takes a steady climb of one kind of object."""
    start = record.runs.index(record.orphans_since)
    samples, by_kind = record.orphans[start:], record.orphan_counts[start:]
    counts = _series(samples, lambda sample: sample.objects)
    risen = [kind for kind, count in by_kind[-1].items() if count > by_kind[0][kind]]
    kinds = {kind: [(one.run, row[kind]) for one, row in zip(samples, by_kind, strict=True)] for kind in risen}
    trends = {kind: trend(points) for kind, points in kinds.items()}
    growing = {kind: period(kinds[kind]) for kind in risen if trends[kind] is Trend.GROWING and slope(kinds[kind]) > 0}
    sizes = _series(samples, lambda sample: sample.total)
    is_proven = len(samples) >= ENOUGH_POINTS or Trend.GROWING in (trend(counts), trend(sizes))
    if growing and is_proven and slope(sizes) > _SMALLEST_OBJECT * sum(slope(kinds[kind]) for kind in growing):
        return _measured(
            Place.ORPHANS, Trend.GROWING, samples, counts, period=min(growing.values()), kinds=frozenset(growing)
        )
    # The kernel leaves a few small objects now and then. One such step is not worth more runs.
    is_notable = samples[-1].total - samples[0].total > _KERNEL_STEP
    stirred = [kind for kind in risen if not trends[kind].is_settled and (is_notable or len(highs(kinds[kind])) > 1)]
    is_steady = len(samples) > 1 and not stirred
    return _measured(Place.ORPHANS, Trend.STEADY if is_steady else Trend.STIRRED, samples, counts)


def _resource_growth(name: str, points: Points) -> Growth:
    found = trend(points, could_be_chance=False)
    counts = while_rising(points) if found is Trend.LEVELLED else points
    return Growth(Place.RESOURCE, found, points, count=slope(counts), period=period(points), resource=name)


def _garbage(samples: Sequence[Sample]) -> Iterator[Growth]:
    points = _series(samples, lambda sample: sample.total)
    if points and median(size for _, size in points) >= CYCLE_BYTES:
        devices = sorted({device for sample in samples for device in sample.by_device})
        by_device = {device: float(median(sample.by_device[device] for sample in samples)) for device in devices}
        yield Growth(Place.GARBAGE, Trend.LEVELLED, points, by_device, median(sample.objects for sample in samples))
