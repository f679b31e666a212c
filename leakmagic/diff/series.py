"""A record as the series and the table that a report shows."""

import re
from collections.abc import Iterable, Iterator

from leakmagic.diff.growth import Assessment, Place
from leakmagic.diff.trend import highs, slope
from leakmagic.measure.recorder import Record
from leakmagic.report import Series, TypeChange

_CHARTED_TYPES = 3
# Autograd nodes and closures are charted together, and not by type.
_HAS_A_LINE = re.compile(r"Backward\d*$|^AccumulateGrad$|^function ")
_LISTED_TYPES = 200


def charted_series(record: Record, assessment: Assessment, warmups: int) -> Iterator[Series]:
    """Bytes and objects are those made since the warm-up that are still alive."""
    if not record.surveys:
        return
    start = record.runs.index(record.surveys[0])  # before that, we saw only a part of them
    tallies, executions = record.tallies[start:], tuple(warmups + run for run in record.runs[start:])

    def series(name: str, group: str, values: Iterable[int]) -> Series:
        return Series(name, group, executions, tuple(values))  # type: ignore[arg-type]

    yield series("Python objects", "bytes", (t.sizes.total() - t.tensor_data.total() for t in tallies))
    for device in sorted({device for tally in tallies for device in tally.tensor_data}):
        yield series(f"tensors on {device}", "bytes", (tally.tensor_data[device] for tally in tallies))
    rest = [native - kept for native, kept in zip(record.native, record.retained, strict=True)][start:]
    yield series("other native", "bytes", (max(0, value - rest[0]) for value in rest))
    moving = {growth.gauge for growth in assessment.growths}
    for gauge, points in record.gauges.items():
        if gauge.kind == "device" or gauge in moving:
            values = tuple(value - points[0][1] for _, value in points)
            yield Series(gauge.name, "bytes", tuple(warmups + run for run, _ in points), values)
    if assessment.cycle:
        runs, sizes = zip(*assessment.cycle.points, strict=True)
        yield Series("garbage of each run", "bytes", tuple(warmups + run for run in runs), sizes)

    for name, counts in (("autograd nodes", [t.nodes for t in tallies]), ("closures", [t.closures for t in tallies])):
        if counts[-1] > counts[0]:
            yield series(name, "objects", counts)
    for change in [one for one in type_changes(record) if not _HAS_A_LINE.search(one.name)][:_CHARTED_TYPES]:
        yield series(change.name, "objects", (tally.counts[change.name] for tally in tallies))
    for growth in assessment.growths:
        if growth.place is Place.RESOURCE:
            runs, counts_by_run = zip(*growth.points, strict=True)
            yield Series(f"{growth.resource}s", "resources", tuple(warmups + run for run in runs), counts_by_run)


def type_changes(record: Record) -> list[TypeChange]:
    """The classes whose instances grow in number or size, the largest growth first."""
    changes = []
    rows = [
        row for row in zip(record.runs, record.tallies, strict=True) if record.surveys and row[0] >= record.surveys[0]
    ]
    for name in rows[-1][1].counts if rows else ():
        counts, sizes = [(run, t.counts[name]) for run, t in rows], [(run, t.sizes[name]) for run, t in rows]
        if len(highs(sizes)) > 1 and slope(sizes) > 0:
            changes.append(TypeChange(name, round(slope(counts), 2), round(slope(sizes), 1)))
    return sorted(changes, key=lambda change: -change.bytes_per_run)[:_LISTED_TYPES]
