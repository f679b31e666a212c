"""What holds the most memory, by retained size."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from leakmagic.analysis.graph import Integers, nearest, positions
from leakmagic.explain.drawing import Drawing
from leakmagic.heap.kinds import Family
from leakmagic.heap.labels import SHOWN_BYTES, one_line
from leakmagic.heap.names import Names
from leakmagic.heap.roots import Tier
from leakmagic.heap.snapshot import Snapshot
from leakmagic.report import Box, Holding, Inventory
from leakmagic.units import spell_by_device, spell_bytes

_MOST_ROWS = 12
_MOST_NAMES = 4
_NOTABLE = 10_000
# A library's code and tables are not the user's to free. Only this much data is worth a row.
_NOTABLE_IN_LIBRARY = 4_000_000


@dataclass
class _Share:
    """What just these names hold."""

    names: Sequence[str]
    by_device: Counter[str] = field(default_factory=Counter)
    largest: int = 0
    """A node."""


def inventory(names: Names, releases: Mapping[str, str], resident: int) -> Inventory:
    """`releases` has, for each of the user's names, the statement that lets go of it."""
    snapshot = names.snapshot
    rows = [share for share in _users_shares(snapshot) if share.by_device.total() >= _NOTABLE]
    rows += (share for share in _libraries_shares(snapshot) if share.by_device.total() >= _NOTABLE_IN_LIBRARY)
    rows.sort(key=lambda share: -share.by_device.total())

    drawing, holdings, name_boxes = Drawing(names), [], dict[str, int]()
    for share in rows[:_MOST_ROWS]:
        amount, size, largest = (
            spell_by_device(share.by_device),
            int(snapshot.nodes["size"][share.largest]),
            share.largest,
        )
        box, detail = Box("object", amount), f"{amount}, in small objects"
        if size >= SHOWN_BYTES:
            while snapshot.family(largest) is Family.STORAGE and snapshot.nodes["parent"][largest] >= 0:
                largest = int(snapshot.nodes["parent"][largest])
            path, part = names.route(largest).path, names.describe(largest, size)
            box = Box(part.kind, amount, (f"largest: {one_line(part)}",))
            detail = f"{amount}; the largest part is {one_line(part)}" + (f", at {path.spell()}" if path.steps else "")
        holdings.append(
            Holding(_listed(share.names), detail, _release([releases.get(name, "") for name in share.names]))
        )
        total = drawing.add(box)
        for name in share.names[:_MOST_NAMES]:
            if name not in name_boxes:
                name_boxes[name] = drawing.add(Box("name", name))
            drawing.connect(name_boxes[name], total, "")

    notes = ["Each row counts what only those names hold, together. Cycles go at the next gc.collect()."]
    if len(rows) > _MOST_ROWS:
        rest = sum(share.by_device.total() for share in rows[_MOST_ROWS:])
        notes.append(f"{len(rows) - _MOST_ROWS} smaller holders have {spell_bytes(rest)} more.")
    counted = sum((share.by_device for share in rows), Counter[str]())
    title = f"Names hold {spell_by_device(counted)}; the process has {spell_bytes(resident)} resident"
    return Inventory(title, tuple(holdings), drawing.whole(), tuple(notes))


def _users_shares(snapshot: Snapshot) -> Iterator[_Share]:
    """Each node goes with its topmost dominator, and that with all the names that reach it."""
    span = snapshot.spans[Tier.USER]
    nodes = np.arange(span.start, span.stop)
    dominators = snapshot.dominators(nodes)
    tops = nearest(dominators, dominators < 0)
    roots = [root for root in (*snapshot.roots.values(), *snapshot.aliases) if root.tier is Tier.USER]
    starts = positions(nodes, np.array([snapshot.find(id(root.value)) or 0 for root in roots], np.int64))
    masks: dict[int, int] = defaultdict(int)
    for number, start in enumerate(starts.tolist()):
        masks[start] |= 1 << number
    masks.pop(-1, None)
    sources, targets = (tops[ends] for ends in snapshot.edges_among(nodes))
    edges = defaultdict(list)
    for source, target in np.unique(np.stack([sources, targets], 1)[sources != targets], axis=0).tolist():
        edges[source].append(target)
    pending = deque(masks)
    while pending:
        source = pending.popleft()
        for target in edges[source]:
            if masks[source] & ~masks[target]:
                masks[target] |= masks[source]
                pending.append(target)

    groups = {mask: group for group, mask in enumerate(dict.fromkeys(masks.values()), 1)}
    by_top = np.zeros(len(nodes), np.int64)
    by_top[list(masks)] = [groups[mask] for mask in masks.values()]
    holders = {
        group: [root.name for number, root in enumerate(roots) if mask >> number & 1] for mask, group in groups.items()
    }
    return _shares(snapshot, nodes, by_top[tops], holders)


def _libraries_shares(snapshot: Snapshot) -> Iterator[_Share]:
    parents = snapshot.nodes["parent"][: snapshot.spans[Tier.USER].start]
    data = np.flatnonzero(snapshot.are(slice(len(parents)), Family.STORAGE, Family.ARRAY, Family.BUFFER))
    holders = {node: [root.name] for node, root in snapshot.roots.items()}
    return _shares(snapshot, data, nearest(parents, parents < 0)[data], holders)


def _shares(
    snapshot: Snapshot, nodes: Integers, groups: Integers, holders: Mapping[int, list[str]]
) -> Iterator[_Share]:
    sizes, kinds = snapshot.nodes["size"][nodes], snapshot.nodes["kind"][nodes]
    devices = np.array([info.device for info in snapshot.reader.types])
    order = groups.argsort(kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        if len(rows) and sizes[rows].sum() >= _NOTABLE and holders.get(int(groups[rows[0]])):
            by_device = Counter[str]()
            for kind, size in enumerate(np.bincount(kinds[rows], sizes[rows]).tolist()):
                by_device[str(devices[kind])] += int(size)
            yield _Share(holders[int(groups[rows[0]])], +by_device, int(nodes[rows[sizes[rows].argmax()]]))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _release(statements: list[str]) -> str:
    statements = list(dict.fromkeys(filter(None, statements)))
    names = [statement.removeprefix("del ") for statement in statements if statement.startswith("del ")]
    others = [statement for statement in statements if not statement.startswith("del ")]
    return "\n".join([f"del {', '.join(names)}"] * bool(names) + others)
