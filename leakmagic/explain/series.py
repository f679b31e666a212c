"""A check's measurements as the series and the table that a report shows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from leakmagic.detect.assessment import Assessment
from leakmagic.detect.census import BYTES, COUNT, TypeInfo
from leakmagic.detect.evidence import Evidence
from leakmagic.detect.growth import Place, Source
from leakmagic.detect.history import History
from leakmagic.detect.series import Points
from leakmagic.detect.trend import Shape, count_trend, growth_rate
from leakmagic.report import Series, TypeChange

_CHARTED_TYPES = 3
_LISTED_TYPES = 200


class TypeTable:
    """Counts and bytes by class at each snapshot, less those at the first. Classes are named as objgraph names them."""

    def __init__(self, history: History) -> None:
        self.runs, self.types = list(history.by_type), history.latest.types
        rows = np.zeros((len(self.runs), len(self.types), 3), np.int64)
        for row, totals in zip(rows, history.by_type.values(), strict=True):
            row[: len(totals)] = totals
        self._rows = rows - rows[0]

    def total(self, column: int, is_wanted: Callable[[TypeInfo], bool]) -> list[int]:
        """Return the sum of a column over the wanted classes, at each snapshot."""
        return list(self._rows[:, list(map(is_wanted, self.types)), column].sum(axis=1).tolist())

    def changes(self) -> list[TypeChange]:
        """Return the classes whose instances grow in number or size, the largest growth first."""
        by_name: dict[str, Any] = defaultdict(int)
        for number in np.flatnonzero(self._rows[-1, :, BYTES] > 0).tolist():
            by_name[self.types[number].name] += self._rows[:, number]
        changes = []
        for name, rows in by_name.items():
            counts, sizes = (list(zip(self.runs, rows[:, column].tolist(), strict=True)) for column in (COUNT, BYTES))
            if (
                (found := count_trend(sizes)).rises >= min(2, len(sizes) - 1)
                and growth_rate(sizes, found) > 0
                and found.shape is not Shape.FLAT
            ):
                changes.append(
                    TypeChange(name, round(growth_rate(counts, found), 2), round(growth_rate(sizes, found), 1))
                )
        return sorted(changes, key=lambda change: -change.bytes_per_run)[:_LISTED_TYPES]


def _remainders(evidence: Evidence) -> Mapping[Source, Points]:
    """Return what no object explains of each counter. A followed job's chart has all the heaps in one line instead."""
    if evidence.is_followed or not (observations := evidence.observations):
        return {}
    own = {source: remainder.points for source, remainder in observations.balance.remainders.items()}
    return own | {growth.source: growth.points for growth in observations.elsewhere if growth.source}


def charted_series(table: TypeTable, evidence: Evidence, assessment: Assessment, warmups: int) -> Iterator[Series]:
    """Yield the lines of a report's charts. Bytes and objects are counted from the end of the warm-up."""

    def series(name: str, group: Any, points: Points) -> Series:
        return Series(name, group, tuple(warmups + run for run, _ in points), tuple(value for _, value in points))

    def of_types(name: str, group: str, is_wanted: Callable[[TypeInfo], bool]) -> Series:
        return series(
            name,
            group,
            list(zip(table.runs, table.total(BYTES if group == "bytes" else COUNT, is_wanted), strict=True)),
        )

    yield of_types("Python objects", "bytes", lambda info: not info.is_storage)
    for device in sorted({info.device for info in table.types if info.is_storage}):
        tensors = of_types(f"tensors on {device}", "bytes", lambda info: info.is_storage and info.device == device)  # noqa: B023
        if any(tensors.values):
            yield tensors
    moving = {growth.source for growth in assessment.growths}
    for source, points in _remainders(evidence).items():
        if source.kind in ("malloc", "device") or source in moving:
            name = "other native" if source.kind == "malloc" else source.name
            unit = next(
                (
                    growth.bytes_per_run / growth.count
                    for growth in assessment.growths
                    if growth.source == source and growth.count
                ),
                1,
            )
            yield series(name, "bytes", [(run, max(0, round(unit * (value - points[0][1])))) for run, value in points])
    if assessment.cycle:
        yield series("garbage of each run", "bytes", assessment.cycle.points)

    counted = [
        of_types("autograd nodes", "objects", lambda info: info.is_node),
        of_types("closures", "objects", lambda info: info.is_function),
    ]
    yield from (line for line in counted if line.values[-1] > 0)
    charted = {info.name for info in table.types if info.is_node or info.is_function or info.is_storage}
    multiplying = [change.name for change in table.changes() if change.count_per_run > 0]
    for name in [name for name in multiplying if name not in charted][:_CHARTED_TYPES]:
        yield of_types(name, "objects", lambda info: info.name == name)  # noqa: B023
    for growth in assessment.growths:
        if growth.place is Place.RESOURCE and growth.source:
            yield series(f"{growth.source.name}s", "resources", growth.points)
