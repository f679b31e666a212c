"""One level around an object: what holds it, what it holds, and what would be freed with it."""

import gc
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from types import CellType
from typing import Any

import numpy as np
import objgraph

from leakmagic.analysis.graph import nearest
from leakmagic.faults import Faults
from leakmagic.heap.handle import MOST_NEIGHBOURS, Handle, Neighbour, View
from leakmagic.heap.kinds import Adapter, Family
from leakmagic.heap.labels import CellNames, one_line
from leakmagic.heap.links import OWN_DICT, Step, Via, links
from leakmagic.heap.names import Names
from leakmagic.heap.paths import join_path, label, spell_step
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import Tier, variables
from leakmagic.heap.snapshot import Heap
from leakmagic.units import spell_bytes

_PLAIN_STEPS = [OWN_DICT, *(Step(Via.ATTRIBUTE, name) for name in ("__class__", "__globals__", "__builtins__"))]
_TIERS = [tier for tier in Tier if tier not in (Tier.OURS, Tier.GARBAGE)]
_MOST_TYPES = 4
_GONE = object()


class Inspector:
    """Each look takes a snapshot, so nothing is kept alive in between."""

    def __init__(
        self,
        cell_names: CellNames,
        namespace: dict[str, Any],
        adapters: Callable[[], Sequence[Adapter]],
        room: Callable[[], int],
    ) -> None:
        self._cell_names, self._namespace, self._adapters, self._room = cell_names, namespace, adapters, room

    def look(self, handle: Handle) -> View | None:
        """None if the object is gone, or no longer where it was."""
        gc.collect()  # objgraph would, while we read
        return Heap(Reader(self._adapters, Faults())).look(
            lambda: variables(self._namespace, in_shell=True),
            lambda snapshot: _view(Names(snapshot, self._cell_names), handle),
            room=self._room(),
            tiers=_TIERS,
            barriers=[self._namespace],
        )


def _view(names: Names, handle: Handle) -> View | None:
    obj = _find(names, handle)
    if obj is _GONE:
        return None
    node = names.snapshot.find(id(obj))
    referrers = list(islice(_referrers(names, obj, node), MOST_NEIGHBOURS + 1))
    contents = list(islice(_contents(names, obj, handle), MOST_NEIGHBOURS + 1))
    return View(
        one_line(names.describe_object(obj)), referrers, contents, "" if node is None else _retained(names, node)
    )


def _find(names: Names, handle: Handle) -> Any:
    (address, cls), *rest = handle.trail
    reader, node = names.snapshot.reader, names.snapshot.find(address)
    found = [obj for obj in ([] if node is None else [names.snapshot.objects[node]]) if id(type(obj)) == cls]
    for address, cls in rest:
        children = [child for obj in found for _, child in links(reader, obj)]
        if address not in map(id, children):  # a path leaves out the dicts in which a torch module files its parts
            children = [
                entry for table in children if reader.family(table) is Family.DICT for entry in reader.entries(table)
            ]
        found = [child for child in children if id(child) == address and id(type(child)) == cls][:1]
    return found[0] if found else _GONE


def _contents(names: Names, obj: Any, handle: Handle) -> Iterator[Neighbour]:
    reader, seen = names.snapshot.reader, {id(None)}
    for step, child in links(reader, obj):
        is_hidden = step in _PLAIN_STEPS or type(child) is CellType or reader.family(child) is Family.STORAGE
        if id(child) not in seen and not is_hidden:
            text = f"{label(step) or '→'}  {one_line(names.describe_object(child))}"
            yield Neighbour(text, handle.then(join_path([handle.name, spell_step(step)]), child))
        seen.add(id(child))


def _referrers(names: Names, obj: Any, node: int | None) -> Iterator[Neighbour]:
    """objgraph's, which also hold numbers and short strings, and the snapshot's, which also has autograd's."""
    snapshot, addresses = names.snapshot, list[int]()
    objgraph.find_backref_chain(obj, lambda referrer: addresses.append(id(referrer)), max_depth=1)
    holders = [
        holder for address in addresses[1 : 4 * MOST_NEIGHBOURS] if (holder := snapshot.find(address)) is not None
    ]
    holders += [] if node is None else snapshot.edges_into(np.array([node]))[0][: 4 * MOST_NEIGHBOURS].tolist()
    own = Handle("", ()).then("", obj)
    for root in (*snapshot.roots.values(), *snapshot.aliases):
        if root.value is obj and root.tier in (Tier.USER, Tier.FRAME, Tier.HISTORY, Tier.SHOWN):
            yield Neighbour(f"the name {root.name}", own._replace(name=root.name))
    for holder in dict.fromkeys(holders):
        # An instance's dict or a closure's cell means nothing by itself, so we name its owner.
        lineage = snapshot.lineage(holder)[-3:]
        named = (
            (one, next((step for step, child in links(snapshot.reader, snapshot.objects[one]) if child is obj), None))
            for one in lineage
        )
        owner, step = next(
            (
                (one, step)
                for one, step in named
                if step and (one == holder or step.via in (Via.ATTRIBUTE, Via.CLOSURE))
            ),
            (holder, None),
        )
        start = snapshot.roots.get(owner)
        name = f"module {start.name}" if start and start.is_namespace else one_line(names.describe(owner))
        yield Neighbour(f"{name}  {label(step)}".rstrip(), Handle("", ()).then(name, snapshot.objects[owner]))


def _retained(names: Names, node: int) -> str:
    snapshot = names.snapshot
    parents = snapshot.nodes["parent"]
    below = np.flatnonzero(nearest(parents, np.arange(len(parents)) == node) == node)
    dominators = snapshot.dominators(below)
    retained = below[nearest(dominators, dominators < 0) == 0]
    types = ", ".join(f"{count:,} {name}" for name, count in names.type_counts(retained, _MOST_TYPES))
    return f"It alone keeps {spell_bytes(int(snapshot.nodes['size'][retained].sum()))} alive" + (
        f": {types}." if types else "."
    )
