"""Explains memory that no walk reaches, from its counter and from what tracing showed."""

from collections.abc import Iterator
from dataclasses import replace

from leakmagic.blame.lines import Blamed
from leakmagic.blame.remainders import Traced
from leakmagic.blame.source import Site, Spot, place, source_line, users_spot
from leakmagic.detect.growth import Growth, Place
from leakmagic.explain.causes import Cause
from leakmagic.explain.facts import Facts
from leakmagic.report import THIS_CELL, Arrow, Box, CellLine, Graph, SourceLine
from leakmagic.steps.target import Target
from leakmagic.units import plural, spell_bytes

_LEAST_PINNED, _PINNED_FACTOR = 32_000, 10
"""The advice says that objects pin native memory from so many bytes per run, and so many times their own size."""


def describe_counter(growth: Growth, blamed: Blamed, run_noun: str) -> Facts:
    """Return the facts of a growth that only a counter shows."""
    assert growth.source
    traced = blamed.traced
    facts = Facts("lost" if traced.lost else "native", stored=traced.lost, source=growth.source.kind)
    facts.place = "" if growth.source.kind == "malloc" else growth.source.name
    unit = growth.bytes_per_run / growth.count if growth.count else 1
    facts.remarks += (f"line {line} takes {spell_bytes(unit * size)} of it" for line, size in blamed.other_lines)
    if growth.source.kind == "blocks":
        each = f" of {traced.block_bytes} B" if traced.block_bytes else ""
        guess = "" if each else ", charged as numbers: they may be larger"
        facts.remarks.append(f"{plural(growth.count, 'block')}{each} per {run_noun}{guess}")
    return facts


def traced_with(cause: Cause) -> Traced:
    """Return what tracing showed of the cause or, if that has a holder, of the largest holderless growth in it."""
    hidden = [other for other in cause.joined if not other.holder and other.growth.place is not Place.RESOURCE]
    first = max(hidden, key=lambda other: other.growth.bytes_per_run, default=cause) if cause.holder else cause
    counted = first.blamed.site if first.growth.place is Place.NATIVE else None
    return replace(first.blamed.traced, allocated=first.blamed.traced.allocated or counted)


def note_traced(facts: Facts, traced: Traced, site: Site | None, unseen: float, seen: float) -> None:
    """Add what tracing showed to `facts`. The holder's objects show `seen` bytes per run, and hide `unseen`."""
    facts.culprits, facts.library = traced.culprits, facts.library or traced.library
    if unseen >= max(_LEAST_PINNED, _PINNED_FACTOR * seen):
        facts.native_bytes, facts.is_cut_out = round(unseen), _allocated_elsewhere(traced, site) is not None


def _allocated_elsewhere(traced: Traced, site: Site | None) -> Spot | None:
    """Return the line that allocates the memory, if that is not the line that stores it.

    A counter gives only the top line, which then says nothing of the lines below it.
    """
    if not (traced.allocated and site):
        return None
    made, stored = users_spot(traced.allocated), users_spot(site) if traced.allocated.calls else site.top
    return made if made and stored and place(made) != place(stored) else None


def trace_remarks(target: Target, traced: Traced, site: Site | None) -> Iterator[str]:
    """Yield remarks on the lines that are involved, other than the one that is blamed."""
    if made := _allocated_elsewhere(traced, site):
        yield f"it is allocated by {_spelled(target, made)}"
    yield from (f"its reference count also rose on {_spelled(target, spot)}" for spot in traced.others)


def _spelled(target: Target, spot: Spot) -> str:
    line = source_line(target, spot)
    assert line
    file = "" if line.file == THIS_CELL else f"{line.file}, "
    return f"{file}line {line.line}:  {line.code}"


def line_graph(facts: Facts, in_cell: CellLine | None, deeper: SourceLine | None, traced: Traced, rate: str) -> Graph:
    """Return a diagram of the calls that lead to the loss, for a finding with no objects to draw."""
    boxes = line_boxes(in_cell, deeper)
    if not in_cell:
        boxes.insert(0, Box("line", "line not found"))
    # The text has the frames between these.
    telling = [frame for at, frame in enumerate(traced.stack) if not at or frame.function in traced.culprits]
    boxes += (Box("operator", frame.function, (frame.library,) if frame.library else ()) for frame in reversed(telling))
    titles = {"native": "native memory", "resource": "the operating system", "lost": facts.stored}
    boxes.append(Box("native", facts.place or titles.get(facts.manner, "holder not found"), (rate,)))
    return call_graph(boxes, "never released" if traced.taken else "never freed")


def line_boxes(in_cell: CellLine | None, deeper: SourceLine | None) -> list[Box]:
    boxes = [Box("line", f"line {in_cell.line}", (in_cell.code,))] if in_cell else []
    if deeper:
        boxes.append(Box("line", f"{deeper.file}, line {deeper.line}", (deeper.code,)))
    return boxes


def call_graph(boxes: list[Box], growth: str) -> Graph:
    """Return a diagram in which each box calls the next. The last is what grows, and `growth` labels its arrow."""
    last = len(boxes) - 1
    arrows = [Arrow(end - 1, end, growth if end == last else "calls", end == last) for end in range(1, last + 1)]
    return Graph(tuple(boxes), tuple(arrows), len(boxes))
