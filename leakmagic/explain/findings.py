"""One cause of growth, written up."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from leakmagic.diff.growth import Growth, Place
from leakmagic.diff.trend import Trend
from leakmagic.explain.advice import Case, advise
from leakmagic.explain.exhibit import Exhibit
from leakmagic.explain.source import Site, cell_line, deeper_spot, source_line, users_spot
from leakmagic.heap.handle import Handle
from leakmagic.report import Arrow, Box, CellLine, Finding, Graph, Series, SourceLine
from leakmagic.run.subject import Subject
from leakmagic.units import plural, spell_bytes

_MOST_OTHERS = 3


@dataclass(frozen=True)
class Cause:
    exhibit: Exhibit
    growths: Sequence[Growth]
    """The leading one first."""
    site: Site | None
    built_at: Site | None
    other_holders: Sequence[str]


class Explained(NamedTuple):
    finding: Finding
    growths: Sequence[Growth]
    handles: Sequence[Handle]
    """To the objects on its path."""
    is_traced: bool
    """It has its line, and its operator if it can have one."""


def bytes_by_device(growths: Iterable[Growth]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for growth in growths:
        total.update(growth.by_device)
    return {device: round(size) for device, size in total.items()} or {"cpu": 0}


def finding_of(cause: Cause, subject: Subject, warmups: int) -> Finding:
    exhibit, growth = cause.exhibit, cause.growths[0]
    in_cell, deeper = cell_line(subject, cause.site), source_line(subject, deeper_spot(cause.site))
    resources = [one for one in cause.growths if one.place is Place.RESOURCE]
    names = tuple(one.resource for one in resources)
    case = Case(exhibit, growth.place is Place.GARBAGE, growth.nodes > 0, growth.count, names)
    kind, summary, advice = advise(case, next((line.code for line in (deeper, in_cell) if line), ""))
    if growth.trend is Trend.LEVELLED and growth.place is not Place.GARBAGE:
        summary, advice = _bounded(exhibit, growth)

    remarks = list(exhibit.remarks)
    if others := [other for other in cause.other_holders if other.partition(" → ")[0] != exhibit.holder]:
        more = f" and {len(others) - _MOST_OTHERS} more" if len(others) > _MOST_OTHERS else ""
        remarks.append(f"growing with it: {', '.join(others[:_MOST_OTHERS])}{more}")
    by_device = bytes_by_device(cause.growths)
    size = sum(by_device.values())
    taken = ", ".join(plural(one.count, one.resource) for one in resources)
    built = users_spot(cause.built_at) if cause.built_at and growth.nodes > 0 else None
    return Finding(
        kind=kind,
        summary=summary,
        path=exhibit.path,
        bytes_per_run=size,
        bytes_by_device=by_device,
        advice=advice,
        cell_line=in_cell,
        source_line=deeper,
        _holder=exhibit.holder if exhibit.manner in ("entries", "larger", "chain") else "",
        _resources=taken,
        _built_by=None if cause.site and built == users_spot(cause.site) else source_line(subject, built),
        _remarks=tuple(remarks),
        _chain=tuple(exhibit.chain),
        _graph=exhibit.graph
        if exhibit.graph.boxes
        else _line_graph(exhibit, in_cell, deeper, taken or spell_bytes(size)),
        _series=tuple(_series(one, exhibit.holder, warmups) for one in (growth, *resources[growth in resources :])),
    )


def _bounded(exhibit: Exhibit, growth: Growth) -> tuple[str, str]:
    name = (
        exhibit.holder or exhibit.place or (f"the number of {growth.resource}s" if growth.resource else "native memory")
    )
    if growth.is_swept:
        return f"{name} gathers dead weak references", "nothing: extension libraries sweep such lists in batches"
    if growth.limit is None:
        return f"{name} grew for a while, then stopped or fell back", "nothing, unless that level is too high"
    full = spell_bytes(growth.bytes_per_run / growth.count * growth.limit) if growth.count > 0 else ""
    size = f", about {full}" if full else ""
    return f"{name} fills up to its limit of {plural(growth.limit, 'entry')}{size}", "nothing, unless that is too much"


def _series(growth: Growth, holder: str, warmups: int) -> Series:
    executions = tuple(warmups + run for run, _ in growth.points)
    if growth.place is Place.RESOURCE:
        return Series(f"{growth.resource}s", "resources", executions, tuple(value for _, value in growth.points))
    start = growth.points[0][1] if growth.place is Place.NATIVE else 0
    name = {Place.NATIVE: "native", Place.GARBAGE: "garbage"}.get(growth.place, holder or "objects with no name")
    return Series(
        growth.gauge.name if growth.gauge else name,
        "bytes",
        executions,
        tuple(value - start for _, value in growth.points),
    )


def _line_graph(exhibit: Exhibit, in_cell: CellLine | None, deeper: SourceLine | None, amount: str) -> Graph:
    """With no objects to draw, show the calls that lead to the loss."""
    boxes = [Box("line", f"line {in_cell.line}", (in_cell.code,)) if in_cell else Box("line", "line not found")]
    if deeper:
        boxes.append(Box("line", f"{deeper.file}, line {deeper.line}", (deeper.code,)))
    if exhibit.operator:
        boxes.append(Box("operator", exhibit.operator))
    title = {"native": "native memory", "resource": "the operating system"}.get(exhibit.manner, "holder not found")
    boxes.append(Box("native", exhibit.place or title, (f"{amount} per run",)))
    last = len(boxes) - 1
    arrows = [Arrow(end - 1, end, "never freed" if end == last else "calls", end == last) for end in range(1, last + 1)]
    return Graph(tuple(boxes), tuple(arrows), len(boxes))
