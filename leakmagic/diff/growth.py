"""Reads a record for growth, holder by holder and counter by counter."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from leakmagic.diff.ignore import matches
from leakmagic.diff.trend import (
    ENOUGH_POINTS,
    NATIVE_DRIFT,
    RESIDENT_TOTAL,
    Points,
    Trend,
    highs,
    native_trend,
    period,
    resident_trend,
    slope,
    trend,
)
from leakmagic.heap.links import Via
from leakmagic.heap.route import Tier
from leakmagic.measure.gauges import Gauge
from leakmagic.measure.holders import Holder, Sample
from leakmagic.measure.recorder import Record

CYCLE_BYTES = 32_000
# Unexplained native growth counts once it adds up to this, by malloc's counter or by the resident set.
_NATIVE_TOTAL = {True: 64_000, False: RESIDENT_TOTAL}
_NATIVE_LEAST = 100
# One traced run cannot place less native growth than this on a line.
_LINE_NOISE = 20_000
_KERNEL_STEP = 8_000
_DEVICE_BLOCK = 512
# The flight recorder keeps the last 2,000 collectives.
_DISTRIBUTED_DRIFT = 4_000
# The sizes of Python objects and autograd nodes are partly estimates.
_ESTIMATE_ERROR = 0.5


class Place(enum.Enum):
    HOLDER = enum.auto()
    ORPHANS = enum.auto()
    GARBAGE = enum.auto()
    NATIVE = enum.auto()
    RESOURCE = enum.auto()


@dataclass(frozen=True)
class Growth:
    place: Place
    trend: Trend
    points: Points
    """Bytes by run, or the count of a resource."""
    by_device: dict[str, float] = field(default_factory=dict)
    """Bytes per run while it grew."""
    count: float = 0.0
    """Entries, objects or resources per run."""
    nodes: float = 0.0
    period: int = 1
    """The runs that it takes to be sure of seeing it grow."""
    holder: Holder | None = None
    resource: str = ""
    gauge: Gauge | None = None
    """For native memory that malloc does not count."""
    opaque: float = 0.0
    kinds: frozenset[str] = frozenset()
    """Of orphans: the classes and functions that multiply."""
    is_swept: bool = False
    """We take it to be emptied now and then, though we may not have seen that."""
    limit: int | None = None
    """The entries at which it must stop, if we could read that."""

    @property
    def bytes_per_run(self) -> float:
        return sum(self.by_device.values())


@dataclass(frozen=True)
class Assessment:
    growths: list[Growth]
    """All that is not plainly steady."""
    native_sensitivity: float | None
    """The least native growth per run that would have shown; None with too few runs."""
    ignored: list[Growth] = field(default_factory=list)

    def ignoring(self, is_ignored: Callable[[Growth], bool]) -> "Assessment":
        kept = [growth for growth in self.growths if not is_ignored(growth)]
        ignored = [growth for growth in self.growths if is_ignored(growth) and growth.trend is Trend.GROWING]
        return Assessment(kept, self.native_sensitivity, self.ignored + ignored)

    def having(self, *trends: Trend) -> list[Growth]:
        return [growth for growth in self.growths if growth.trend in trends and growth.place is not Place.GARBAGE]

    @property
    def cycle(self) -> Growth | None:
        return next((growth for growth in self.growths if growth.place is Place.GARBAGE), None)

    @property
    def is_settled(self) -> bool:
        return not self.having(Trend.GROWING, Trend.STIRRED, Trend.DOUBTFUL)

    def unexplained(self, *trends: Trend) -> set[Place]:
        """Growth that a holder which we have not found yet might account for."""
        return {growth.place for growth in self.having(*trends)} & {Place.ORPHANS, Place.NATIVE}


def assess(record: Record, native_is_exact: bool, distributed: bool, ignore: Sequence[str] = ()) -> Assessment:
    if not record.surveys:
        return Assessment([], None)
    growths = [_holder_growth(holder, record) for holder in record.holders if not holder.is_plumbing]
    growths.append(_orphan_growth(record))
    growths += [_resource_growth(name, points) for name, points in record.resources.items()]
    growths += _garbage(record.garbage)

    # Until a holder is found, what it gains in strings or arrays looks like native growth.
    found_at = [growth.points[0][0] for growth in growths if growth.holder and growth.bytes_per_run > _NATIVE_LEAST]
    since = max(record.surveys[0], record.native_since, *found_at)
    native, sensitivity = _native_growth(record, since, native_is_exact, distributed)
    growths += [native, *(_gauge_growth(record, gauge, since) for gauge in record.gauges)]
    assessment = Assessment([growth for growth in growths if growth.trend is not Trend.STEADY], sensitivity)
    return assessment.ignoring(lambda one: bool(ignore and one.holder and matches(ignore, one.holder.route.spell())))


def _gauge_growth(record: Record, gauge: Gauge, since: int) -> Growth:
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
        found = native_trend(points, floor) if len(points) >= 3 else Trend.STEADY
    else:
        # What malloc or Python took may become resident too.
        counted = [list(zip(record.runs, values, strict=True)) for values in (record.native, record.retained)]
        found = resident_trend(points, 0 if gauge.kind == "child" else 1.5 * sum(abs(slope(one)) for one in counted))
    period = 3 if gauge.kind == "resident" else 1
    return Growth(Place.NATIVE, found, points, {gauge.device: slope(points)}, period=period, gauge=gauge)


def _native_growth(record: Record, since: int, is_exact: bool, distributed: bool) -> tuple[Growth, float | None]:
    rows = [row for row in zip(record.runs, record.native, record.retained, strict=True) if row[0] >= since]
    floor = max(_NATIVE_TOTAL[is_exact] / max(1, rows[-1][0] - rows[0][0]), _NATIVE_LEAST)
    floor += _DISTRIBUTED_DRIFT if distributed else 0
    explained = slope([(run, kept) for run, _, kept in rows])
    points = [(run, native - kept) for run, native, kept in rows]
    found = Trend.STEADY
    # When retained objects go, the remainder rises though the process does not.
    if rows[-1][1] > rows[0][1]:
        found = native_trend(points, max(floor, _ESTIMATE_ERROR * abs(explained)))
    rate = slope(_while_rising(points) if found is Trend.LEVELLED else points[len(points) // 3 :])
    sensitivity = min(floor, NATIVE_DRIFT) if found.is_settled and is_exact else floor
    growth = Growth(Place.NATIVE, found, points, {"cpu": rate}, period=1 if rate >= _LINE_NOISE else 5)
    return growth, sensitivity if len(rows) >= 3 else None


def _series(samples: Sequence[Sample], value: Callable[[Sample], int]) -> list[tuple[int, int]]:
    return [(sample.run, value(sample)) for sample in samples]


def _while_rising(points: Points) -> Points:
    return points[: 1 + max(range(len(points)), key=lambda index: points[index][1])]


def _measured(place: Place, found: Trend, samples: Sequence[Sample], counts: Points, **facts: object) -> Growth:
    points = _series(samples, lambda sample: sample.total)
    if found is Trend.LEVELLED:
        samples, counts = samples[: len(_while_rising(points))], _while_rising(counts)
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
    is_proven = len(samples) >= ENOUGH_POINTS or trend(counts) is Trend.GROWING
    if growing and is_proven and slope(_series(samples, lambda sample: sample.total)) > 0:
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
    counts = _while_rising(points) if found is Trend.LEVELLED else points
    return Growth(Place.RESOURCE, found, points, count=slope(counts), period=period(points), resource=name)


def _garbage(samples: Sequence[Sample]) -> Iterator[Growth]:
    points = _series(samples, lambda sample: sample.total)
    if points and median(size for _, size in points) >= CYCLE_BYTES:
        devices = sorted({device for sample in samples for device in sample.by_device})
        by_device = {device: float(median(sample.by_device[device] for sample in samples)) for device in devices}
        yield Growth(Place.GARBAGE, Trend.LEVELLED, points, by_device, median(sample.objects for sample in samples))
