"""One level around an object: what holds it, what it holds, and what would be freed with each."""

import gc
from collections.abc import Callable, Iterator, Sequence
from types import CellType
from typing import Any, TypeVar

import numpy as np
import objgraph

from leakmagic.features.inspector.locating import Located, locate, located_at, references, spelled
from leakmagic.features.inspector.pages import PAGE, Neighbour, Order, Page, Query, View
from leakmagic.heap import walk
from leakmagic.heap.graph import Integers, nearest, positions, totals_below
from leakmagic.heap.handle import Handle
from leakmagic.heap.kinds import Adapter, Family, Mode
from leakmagic.heap.labels import CellNames, one_line, short_name
from leakmagic.heap.links import NAMED_VIAS, OWN_DICT, Step, Via
from leakmagic.heap.names import Names, spell_root
from leakmagic.heap.paths import MODULE_TABLES, join_path, spell_step
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import Root, Tier, variables
from leakmagic.heap.snapshot import Heap, Snapshot
from leakmagic.heap.stillness import BusyError, is_cell_running_elsewhere
from leakmagic.runtime.classes import attributes
from leakmagic.runtime.faults import Faults
from leakmagic.units import spell_bytes

T = TypeVar("T")
_PLAIN_STEPS = {OWN_DICT, *(Step(Via.ATTRIBUTE, name) for name in ("__class__", "__globals__", "__builtins__"))}
_TIERS = [tier for tier in Tier if tier not in (Tier.OURS, Tier.GARBAGE)]
_NAMES = (Tier.USER, Tier.FRAME, Tier.HISTORY, Tier.SHOWN)
_MOST_TYPES = 4
_FIRST_PAGES = Query()


class Inspector:
    """Looks at the live heap. Each look takes a new snapshot, so nothing is kept alive in between."""

    def __init__(
        self,
        cell_names: CellNames,
        namespace: dict[str, Any],
        adapters: Callable[[], Sequence[Adapter]],
        room: Callable[[], int],
    ) -> None:
        self._cell_names, self._namespace, self._adapters, self._room = cell_names, namespace, adapters, room

    def look(self, handle: Handle, query: Query = _FIRST_PAGES) -> View:
        """Return the view around a handle's object."""
        if is_cell_running_elsewhere():
            return _busy(handle, "a cell is running")
        gc.collect()  # objgraph would, while we read
        try:
            return Heap(Reader(self._adapters, Faults())).look(
                lambda: variables(self._namespace, in_shell=True),
                lambda snapshot: _view(Names(snapshot, self._cell_names), handle, query),
                room=self._room(),
                tiers=_TIERS,
                barriers=[self._namespace],
                waits=False,
            )
        except OverflowError:
            return View(handle.name, "", ["Looking at this heap would take more memory than is free."])
        except BusyError as error:
            return _busy(handle, str(error))


def _busy(handle: Handle, reason: str) -> View:
    return View(
        handle.name, "", [f"Nothing was looked at, since the kernel is busy: {reason}. Press Refresh after that."]
    )


def _view(names: Names, handle: Handle, query: Query) -> View:
    snapshot = names.snapshot
    if not handle.stops:
        entries = [(spell_root(root), root.value) for root in _names(snapshot) if _is_a_variable(names, root)]
        retained = _Retained(snapshot, [value for _, value in entries])
        contents = _contents(names, handle, entries, retained, query)
        return View(handle.name, "what each name keeps", [], contents=contents)
    place, has_moved, successor = locate(names, handle)
    if place is None:
        return _missing(names, handle, successor)
    entries = list(_entries(names, place.obj))
    retained = _Retained(snapshot, [*(child for _, child in entries), place.obj])
    notes = []
    if has_moved and handle.name != place.handle.name:
        notes.append(f"It is no longer at {handle.name}.")
    if (node := snapshot.find(id(place.obj))) is not None:
        nodes = retained.under(node)
        types = ", ".join(f"{count:,} {name}" for name, count in names.type_counts(nodes, _MOST_TYPES))
        keeps = f"It alone keeps {spell_bytes(retained.sizes[-1])} alive"
        notes.append(f"{keeps}: {types}." if types else f"{keeps}.")
    return View(
        place.handle.name,
        _describe(names, place.obj),
        notes,
        _referrers(names, place, query.referrers),
        _contents(names, place.handle, entries, retained, query),
    )


def _missing(names: Names, handle: Handle, successor: Located | None) -> View:
    """Return the view for an object that is no longer where its handle leads."""
    stop, snapshot = handle.stops[-1], names.snapshot
    others = [successor] if successor else []
    node = snapshot.find(stop.address)
    if stop.weak is not None:
        notes = ["The object that was here has been freed."]
    elif node is not None and stop.fits(snapshot.objects[node]):
        others.append(located_at(names, node))
        notes = [
            "The object that was here is no longer here.",
            f"{others[-1].handle.name} has its address and type: it is that object, or a new one made in its place.",
        ]
    else:
        notes = ["The object that was here is no longer here, and no other holder of it was found."]
    if successor:
        notes.append(f"{successor.handle.name} now leads to another object.")
    rows = [Neighbour(other.handle.name, _describe(names, other.obj), other.handle) for other in others]
    return View(handle.name, "", notes, contents=Page(rows, 0, len(rows)))


def _describe(names: Names, obj: object) -> str:
    return one_line(names.describe_object(obj))


def _names(snapshot: Snapshot) -> list[Root]:
    """Return the roots that the user knows by name."""
    return [root for root in (*snapshot.roots.values(), *snapshot.aliases) if root.tier in _NAMES]


def _is_a_variable(names: Names, root: Root) -> bool:
    is_pythons = root.name.startswith("__") or names.snapshot.reader.family(root.value) is Family.MODULE
    return root.tier in (Tier.USER, Tier.HISTORY) and not is_pythons


def _stretch(items: Sequence[T], start: int) -> tuple[Sequence[T], int]:
    """Return a page of the items, and where it starts. The list may have shrunk since the page was chosen."""
    start = max(0, min(start, (len(items) - 1) // PAGE * PAGE))
    return items[start : start + PAGE], start


class _Retained:
    """What would be freed with each of some objects."""

    def __init__(self, snapshot: Snapshot, objects: Sequence[object]) -> None:
        nodes, parents = snapshot.find_all(map(id, objects)), snapshot.nodes["parent"]
        is_asked = np.zeros(len(parents), bool)
        is_asked[nodes[nodes >= 0]] = True
        # What a node dominates is below it in the walk's tree.
        self._nodes = np.flatnonzero(nearest(parents, is_asked) >= 0)
        self._dominators = snapshot.dominators(self._nodes)
        totals = totals_below(self._dominators, snapshot.nodes["size"][self._nodes])
        self.sizes: list[int] = np.append(totals, -1)[positions(self._nodes, nodes)].tolist()
        """-1 for an object that is no node."""

    def under(self, node: int) -> Integers:
        """Return the nodes that would be freed with this one."""
        return self._nodes[nearest(self._dominators, self._nodes == node) >= 0]


def _entries(names: Names, obj: Any) -> Iterator[tuple[str, Any]]:
    """Yield what the object holds, each with its reference, leaving out Python's own workings."""
    reader = names.snapshot.reader
    keys = dict.keys(obj) if reader.family(obj) is Family.DICT else ()
    plain_keys = {id(key) for key in keys if type(key) is str or type(key) is int}
    own = attributes(obj)
    seen, named = {id(own)}, set[Step]()
    for step, child in references(names, obj):
        if step.via is Via.UNNAMED:
            is_hidden = id(child) in seen or type(child) is CellType
        elif step.via is Via.ATTRIBUTE:
            is_table = step in MODULE_TABLES and reader.family(child) is Family.DICT
            is_hidden = is_table or step in _PLAIN_STEPS or (step in named and id(child) in seen)
            is_hidden |= reader.family(child) is Family.STORAGE and reader.family(obj) is Family.TENSOR
            named.add(step)
        else:
            is_hidden = step.via is Via.MEMBER and id(child) in plain_keys
        seen.add(id(child))
        if not is_hidden and (child is not None or step.via in (Via.KEY, Via.INDEX)):
            yield spelled(step), child


def _contents(names: Names, handle: Handle, entries: list[tuple[str, Any]], retained: _Retained, query: Query) -> Page:
    """Return the page of entries that the query asks for."""
    reader, wanted = names.snapshot.reader, query.text.strip().casefold()
    order: Sequence[int] = range(len(entries))
    if wanted:
        order = [at for at in order if wanted in f"{entries[at][0]} {short_name(reader, entries[at][1])}".casefold()]
    if query.order is not Order.POSITION:
        order = sorted(order, key=retained.sizes.__getitem__, reverse=True)
    if query.order is Order.TYPE:
        order = sorted(order, key=lambda at: reader.kind(entries[at][1]).name.casefold())
    shown, start = _stretch(order, query.contents)
    rows = []
    for at in shown:
        (text, child), size = entries[at], retained.sizes[at]
        rule = reader.kind(child).rule
        unlisted = walk.measure(rule, child)[1] if rule.mode < Mode.LEAF else None  # a number or a short string
        rows.append(
            Neighbour(text, _describe(names, child), handle.then(reader, text, child), size if size >= 0 else unlisted)
        )
    return Page(rows, start, len(order))


def _referrers(names: Names, place: Located, start: int) -> Page:
    """Return a page of the object's holders: variables first, then the holder on its own path, then the rest."""
    snapshot, obj = names.snapshot, place.obj
    holders: list[Root | Located | int] = [root for root in _names(snapshot) if root.value is obj]
    nodes = _holding_nodes(snapshot, obj)
    if place.holder is not None:
        # The path's own holder is known even where the collector and the walk record none, as for a number in a dict.
        holders.append(Located(place.holder, Handle(place.handle.stops[:-1])))
        own, parents = snapshot.find(id(place.holder)), np.append(snapshot.nodes["parent"], np.int64(-1))
        near = nodes[(nodes == own) | (parents[nodes] == own) | (parents[parents[nodes]] == own)]
        nodes = nodes[~np.isin(nodes, [node for node in near.tolist() if _owner(names, node, obj) == own])]
    holders += nodes.tolist()
    shown, start = _stretch(holders, start)
    return Page([_referrer(names, holder, obj) for holder in shown], start, len(holders))


def _holding_nodes(snapshot: Snapshot, obj: Any) -> Integers:
    """Return the nodes that refer to an object.

    objgraph also finds those that hold numbers and short strings, and the snapshot also has autograd's.
    """
    addresses, node = list[int](), snapshot.find(id(obj))
    objgraph.find_backref_chain(obj, lambda referrer: addresses.append(id(referrer)), max_depth=1)
    nodes = snapshot.find_all(addresses[1:])
    return np.union1d(nodes[nodes >= 0], snapshot.edges_into(np.array([node] if node is not None else [], int))[0])


def _step(names: Names, holder: Any, obj: Any) -> Step | None:
    return next((step for step, child in references(names, holder) if child is obj), None)


def _owner(names: Names, holder: int, obj: Any) -> int:
    """Return the node to name for a holder. An instance's dict or a closure's cell means nothing without its owner."""
    snapshot = names.snapshot
    if snapshot.family(holder) is Family.DICT or type(snapshot.objects[holder]) is CellType:
        for node in snapshot.lineage(holder)[-3:-1]:
            if not snapshot.reader.is_container(snapshot.objects[node]):
                step = _step(names, snapshot.objects[node], obj)
                if step is not None and step.via in NAMED_VIAS:
                    return node
    return holder


def _referrer(names: Names, holder: Root | Located | int, obj: Any) -> Neighbour:
    if isinstance(holder, Root):
        return Neighbour(
            spell_root(holder), "a variable", Handle().then(names.snapshot.reader, spell_root(holder), obj)
        )
    place = holder if isinstance(holder, Located) else located_at(names, _owner(names, holder, obj))
    step = _step(names, place.obj, obj)
    reference = join_path([place.handle.name, spell_step(step) if step else ""])
    return Neighbour(reference, f"in {_describe(names, place.obj)}", place.handle)
