"""What holds the most memory, and the statements that free it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from leakmagic.explain.drawing import Drawing
from leakmagic.features.why.ownership import (
    DATA,
    GARBAGE,
    NOTABLE,
    Freed,
    Ownership,
    Statements,
    is_of_error,
    prerequisites,
)
from leakmagic.heap.graph import Integers, nearest
from leakmagic.heap.kinds import Family
from leakmagic.heap.labels import SHOWN_BYTES, one_line
from leakmagic.heap.links import OWN_DICT
from leakmagic.heap.names import Names
from leakmagic.heap.paths import MODULE_TABLES, Path
from leakmagic.heap.region import Region
from leakmagic.heap.roots import Tier
from leakmagic.report import Box, Holding, Inventory
from leakmagic.units import plural, spell_by_device, spell_bytes

_MOST_STEPS, _MOST_OTHERS = 12, 4
"""The most rows that are listed with a statement, and without one."""
_MOST_NAMES = 4
"""A row names at most this many holders."""
_DEEPEST_PART = 16
"""A row's largest part is looked for this many references below its holder."""
# A library's code and tables are not the user's to free, and any kernel has some garbage. Only this much data is
# worth a row.
_NOTABLE_UNNAMED = 4_000_000
_NOTHING = Freed("", [], 0, 0)


class _Row(NamedTuple):
    """What one step frees, or what a root keeps that no statement frees."""

    size: int
    freed: Freed
    root: int = -1
    nodes: Integers | None = None


def inventory(names: Names, statements: Statements, resident: int) -> Inventory:
    """Return the largest holders in the snapshot. `resident` is the size of the process."""
    ownership = Ownership(names, statements)
    sizes, rows = ownership.sizes(), list[_Row]()
    steps, others = list(_steps(ownership, sizes)), sorted(_kept_by_others(ownership), key=lambda row: -row.size)
    for row in steps[:_MOST_STEPS] + others[:_MOST_OTHERS]:
        at = len(rows)  # the largest first, but never before a row that it depends on
        while at and rows[at - 1].size < row.size and not rows[at - 1].freed.released & row.freed.needs:
            at -= 1
        rows.insert(at, row)

    drawing, holdings, name_boxes = Drawing(names), [], dict[str, int]()
    for at, row in enumerate(rows):
        region = Region(names.snapshot, _nodes(ownership, [row]))
        amount = spell_by_device(region.bytes_by_device())
        part, size = _largest_part(names, region)
        path, described = ownership.route(part, row.freed.released).path, _describe(names, part, size)
        holders = _holders(ownership, row, path)
        box, detail = Box("object", amount), amount + prerequisites(row.freed, [earlier.freed for earlier in rows[:at]])
        if size >= SHOWN_BYTES:
            box = Box(described.kind, amount, (f"largest: {one_line(described)}",))
            is_placed = path.steps and row.freed.released != GARBAGE and path.spell() not in holders
            detail += f"; the largest part is {one_line(described)}"
            if is_placed:
                detail += f", at {path.spell()}"
        else:
            detail += ", in small objects"
        detail = "; ".join([detail, *ownership.doubts(row.freed, sizes)])
        holdings.append(Holding(_listed(holders), detail, row.freed.statements))
        total = drawing.add(box)
        for name in holders[:_MOST_NAMES]:
            if name not in name_boxes:
                name_boxes[name] = drawing.add(Box("name", name))
            drawing.connect(name_boxes[name], total, "")

    notes = ["Run the statements from the top: each row counts what its own then free."] if steps else []
    if others:
        notes.append("A row with no statement is held by a library, a running function or C code.")
    if rest := steps[_MOST_STEPS:] + others[_MOST_OTHERS:]:
        more = spell_bytes(sum(row.size for row in rest))
        notes.append(f"Not listed: {more} more, in {plural(len(rest), 'smaller holder')}.")
    counted = spell_by_device(Region(names.snapshot, _nodes(ownership, rows + rest)).bytes_by_device())
    title = f"Names hold {counted}; the process has {spell_bytes(resident)} resident"
    return Inventory(title, tuple(holdings), drawing.whole(), tuple(notes))


def _steps(ownership: Ownership, sizes: list[int]) -> Iterator[_Row]:
    """Yield rows, each of which lets go of the most memory that has the same holders left.

    Garbage comes first, since any collection takes it.
    """
    garbage = ownership.let_go(GARBAGE)
    if (size := sum(sizes[group] for group in garbage.groups)) >= _NOTABLE_UNNAMED:
        yield _Row(size, garbage)
    while True:
        left = Counter[int]()
        for group, size in enumerate(sizes):
            left[ownership.remaining(group)] += size
        del left[0]
        if not left or max(left.values()) < NOTABLE:
            return
        freed = ownership.let_go(left.most_common(1)[0][0])
        yield _Row(sum(sizes[group] for group in freed.groups), freed)


def _kept_by_others(ownership: Ownership) -> Iterator[_Row]:
    """Yield a row for each library, running function or C reference that keeps much data."""
    snapshot = ownership.snapshot
    parents, unnamed = snapshot.nodes["parent"], snapshot.spans[Tier.UNNAMED]
    nodes = np.r_[: snapshot.spans[Tier.USER].start, unnamed.start : unnamed.stop]
    data = nodes[snapshot.are(nodes, *DATA)]
    tops = nearest(parents, parents < 0)[data]
    sizes = np.bincount(tops, snapshot.nodes["size"][data])
    for root in np.flatnonzero(sizes >= _NOTABLE_UNNAMED).tolist():
        yield _Row(int(sizes[root]), _NOTHING, root, data[tops == root])


def _nodes(ownership: Ownership, rows: Sequence[_Row]) -> Integers:
    """Return the nodes that these rows account for."""
    freed = ownership.nodes[np.isin(ownership.groups, [group for row in rows for group in row.freed.groups])]
    return np.sort(np.concatenate([freed, *(row.nodes for row in rows if row.nodes is not None)]))


def _largest_part(names: Names, region: Region) -> tuple[int, int]:
    """Return the part of a row to name, and the bytes under it.

    That is the deepest node that has most of what is above it, such as a list of many tensors.
    """
    snapshot, weights = names.snapshot, region.weights
    tops = np.flatnonzero(region.parents < 0)
    at = int(tops[weights[tops].argmax()])
    # A name's own object is no part. Its largest one is named unless it has little, like an item of a long list.
    least = 0.1
    for _ in range(_DEEPEST_PART):
        node, children = int(region.nodes[at]), np.flatnonzero(region.parents == at)
        if not len(children) or snapshot.family(node) in (Family.TENSOR, Family.STORAGE, Family.NODE):
            break
        child = int(children[weights[children].argmax()])
        is_table = any(step == OWN_DICT or step in MODULE_TABLES for step in names.route(node).path.steps[-1:])
        if not is_table and weights[child] <= least * weights[at]:
            break
        at, least = child, 0.5
    node = int(region.nodes[at])
    while snapshot.family(node) is Family.STORAGE and snapshot.nodes["parent"][node] >= 0:
        node = int(snapshot.nodes["parent"][node])
    return node, int(weights[at])


def _describe(names: Names, part: int, size: int) -> Box:
    """Return the part's box. A tensor's says so if its bytes are mostly those of its gradient or its graph."""
    box = names.describe(part, size)
    if box.kind == "tensor" and size > 1.5 * names.element_bytes(part) + SHOWN_BYTES:
        return replace(box, details=(*box.details[:-1], f"{spell_bytes(size)} with what it holds"))
    return box


def _holders(ownership: Ownership, row: _Row, path: Path) -> list[str]:
    """Return the names to list for a row."""
    mask = row.freed.released
    if not mask:
        return [path.root]
    if mask == GARBAGE:
        return ["garbage, which waits for a collection"]
    holders = ownership.names(mask) + ownership.names(row.freed.needs & ~mask)
    # An error has a root for each frame. The variable with the largest part speaks for them all.
    of_error = {root.name for root, _ in ownership.starts if is_of_error(root)}
    error = Path(path.root, path.steps[:1]).spell() if path.root in of_error else "last traceback"
    return list(dict.fromkeys(error if name in of_error else name for name in holders))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
