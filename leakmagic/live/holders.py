"""`%leakwhy`: what holds the kernel's memory now."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import psutil
from IPython.core.interactiveshell import InteractiveShell

from leakmagic.explain.labels import NOTABLE_BYTES, one_line
from leakmagic.explain.sketch import Sketch
from leakmagic.heap.reader import Family, Reader, array_address, array_field, reading
from leakmagic.heap.route import Tier
from leakmagic.live.graph import HeapGraph, trail
from leakmagic.live.namespace import Start, fences, starts
from leakmagic.report import Box, Holding, Inventory
from leakmagic.run.cell import cell_names
from leakmagic.units import spell_by_device, spell_bytes

_MOST_ROWS = 12
_MOST_NAMES = 4
_NOTABLE = 10_000
# A library's code and tables are not the user's to free. Only this much data is worth a row.
_NOTABLE_IN_LIBRARY = 4_000_000
_DATA = (Family.STORAGE, Family.ARRAY, Family.BUFFER)


@dataclass
class _Share:
    """What just these places hold."""

    by_device: Counter[str] = field(default_factory=Counter)
    largest: tuple[int, int] = (0, 0)
    """Bytes, and vertex."""


def largest_holders(shell: InteractiveShell) -> Inventory:
    resident = psutil.Process().memory_info().rss
    with reading() as reader:
        return _inventory(shell, reader, resident)


def _inventory(shell: InteractiveShell, reader: Reader, resident: int) -> Inventory:
    places = list(starts(shell, reader))
    graph = HeapGraph(reader, [place.root for place in places], fences(shell))
    in_libraries = graph.flood(
        v for v, place in zip(graph.starts, places, strict=True) if place.root.tier is not Tier.USER
    )
    shares = _shares(graph, places, in_libraries)
    rows = [
        (holders, share)
        for holders, share in shares.items()
        if share.by_device.total() >= (_NOTABLE if places[holders[0]].release else _NOTABLE_IN_LIBRARY)
    ]
    rows.sort(key=lambda row: -row[1].by_device.total())

    sketch, holdings = Sketch(reader, cell_names(shell)), []
    name_boxes: dict[int, int] = {}
    for holders, share in rows[:_MOST_ROWS]:
        first, (size, largest) = places[holders[0]], share.largest
        amount = spell_by_device(share.by_device)
        box, detail = Box("object", amount), f"{amount}, in small objects"
        if size >= NOTABLE_BYTES:
            parents = graph.flood([graph.starts[holders[0]]], until=largest) if first.release else in_libraries
            route, objects = graph.route(first.root, trail(parents, largest))
            part = sketch.describe(objects[-1], size)
            box = Box(part.kind, amount, (f"largest: {one_line(part)}",))
            detail = f"{amount}; the largest part is {one_line(part)}" + (
                f", at {route.spell()}" if route.steps else ""
            )
        group = [places[number] for number in holders]
        holdings.append(Holding(_names([place.root.name for place in group]), detail, _release(group)))
        total = sketch.add(box)
        for number in holders[:_MOST_NAMES]:
            if number not in name_boxes:
                name_boxes[number] = sketch.add(Box("name", places[number].root.name))
            sketch.connect(name_boxes[number], total, "")

    notes = ["Each row counts what only those names hold, together. Cycles go at the next gc.collect()."]
    if len(rows) > _MOST_ROWS:
        rest = sum(share.by_device.total() for _, share in rows[_MOST_ROWS:])
        notes.append(f"{len(rows) - _MOST_ROWS} smaller holders have {spell_bytes(rest)} more.")
    counted = sum((share.by_device for _, share in rows), Counter[str]())
    title = f"Names hold {spell_by_device(counted)}; the process has {spell_bytes(resident)} resident"
    return Inventory(title, tuple(holdings), sketch.whole(), tuple(notes))


def _shares(graph: HeapGraph, places: Sequence[Start], in_libraries: dict[int, int]) -> dict[tuple[int, ...], _Share]:
    """By the numbers of the places that reach them. What a library reaches is its own, whoever else does."""
    masks = _reach(graph, [(n, v) for n, v in enumerate(graph.starts) if places[n].release], in_libraries)
    numbers = {vertex: number for number, vertex in enumerate(graph.starts) if not places[number].release}
    for vertex, parent in in_libraries.items():
        numbers[vertex] = numbers[parent]
        if graph.reader.family(graph.objects[vertex]) in _DATA:
            masks[vertex] = -1 - numbers[vertex]
    by_mask: dict[int, _Share] = defaultdict(_Share)
    buffers: set[tuple[str, int]] = set()
    for vertex, mask in masks.items():
        device, size = _size(graph, vertex, buffers)
        share = by_mask[mask]
        share.by_device[device] += size
        share.largest = max(share.largest, (size, vertex))
    return {(-1 - mask,) if mask < 0 else tuple(_bits(mask)): share for mask, share in by_mask.items()}


def _reach(graph: HeapGraph, numbered: Sequence[tuple[int, int]], excluded: dict[int, int]) -> dict[int, int]:
    """For each vertex, a bit for each start that reaches it."""
    masks: dict[int, int] = defaultdict(int)
    for number, vertex in numbered:
        if vertex not in excluded:
            masks[vertex] |= 1 << number
    pending, is_pending = deque(masks), set(masks)
    while pending:
        vertex = pending.popleft()
        is_pending.remove(vertex)
        for child in graph.children(vertex):
            if child not in excluded and masks[vertex] & ~masks[child]:
                masks[child] |= masks[vertex]
                if child not in is_pending:
                    is_pending.add(child)
                    pending.append(child)
    return masks


def _size(graph: HeapGraph, vertex: int, buffers: set[tuple[str, int]]) -> tuple[str, int]:
    """An array and a tensor can share one buffer, which counts once."""
    reader, obj = graph.reader, graph.objects[vertex]
    if reader.torch and reader.family(obj) is Family.STORAGE:
        device, address, size = reader.torch.storage_facts(obj)
    elif reader.family(obj) is Family.ARRAY and array_field(obj, "base") is None:
        device, address, size = "cpu", array_address(obj), reader.size(obj)
    else:
        return "cpu", reader.size(obj) + graph.atom_bytes[vertex]
    is_first = (device, address) not in buffers
    buffers.add((device, address))
    return device, size if is_first else 0


def _bits(mask: int) -> Iterator[int]:
    return (number for number in range(mask.bit_length()) if mask >> number & 1)


def _names(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _release(places: list[Start]) -> str:
    statements = list(dict.fromkeys(place.release for place in places))
    names = [statement.removeprefix("del ") for statement in statements if statement.startswith("del ")]
    others = [statement for statement in statements if not statement.startswith("del ")]
    return "\n".join([f"del {', '.join(names)}"] * bool(names) + others)
