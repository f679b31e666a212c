"""One walk from the roots: the heap as flat arrays."""

import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import compress, count, filterfalse, repeat
from operator import is_
from types import CoroutineType, FrameType, FunctionType, GeneratorType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, TypeVar

import numpy as np

from leakmagic.detect.census import NAMESPACE, RootInfo
from leakmagic.detect.history import Totals
from leakmagic.heap import walk
from leakmagic.heap.graph import Integers, dominators, positions
from leakmagic.heap.kinds import Family
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import Root, Tier, context_roots, frame_roots, module_roots, modules
from leakmagic.heap.stillness import heap_still
from leakmagic.runtime.classes import class_name
from leakmagic.runtime.faults import pinning_nothing
from leakmagic.runtime.interpreter import OLDEST, item_at, referents, struct_words, tracked
from leakmagic.runtime.origin import is_our_code, is_users_class
from leakmagic.runtime.pause import while_paused
from leakmagic.runtime.undoing import undone_by

T = TypeVar("T")
BYTES_PER_NODE = 64
_SHARED_BUFFER = 1024
# Smaller arrays are filled too soon to pass for growth.
_LARGE_BUFFER = 1 << 19
_UNLIMITED_KEYS = 2**31 - 1
# Autograd nodes are not among Python's blocks. Past this many more, a thread must be outrunning the walk.
_SPARE_NODES = 20_000_000
_USERS = (Tier.USER, Tier.FRAME, Tier.REBOUND)
_NEVER_HOLDERS = (Tier.PLUMBING, Tier.UNCOLLECTED)
_IN_CLASS_TABLES = frozenset(map(id, (WrapperDescriptorType, MethodDescriptorType, weakref.ref)))
_NOBODY = object()


class Snapshot:
    """The heap at one moment. It holds the objects, so that they can be named, only until `Heap.look` returns."""

    def __init__(self, reader: Reader, objects: Sequence[Any]) -> None:
        self.reader, self.objects = reader, objects
        self.roots: dict[int, Root] = {}
        """By node."""
        self.aliases: list[Root] = []
        """Roots whose values had been reached already."""
        self.unentered: list[Any] = []
        """Live objects that the walk has passed over. What only they hold is among the uncollected, yet no garbage."""
        self.spans: dict[Tier, range] = {}
        """Each tier's nodes."""
        self.nodes: Any = None
        """For each its parent, signature, kind, length and size. A parent comes before its children."""
        self.addresses: Any = None
        self.sources: Any = None
        self.targets: Any = None
        """The other edges: from nodes, to addresses."""
        self.borrowed: dict[int, int] = {}
        """For each storage that is made from an array, that array. No edge shows that it keeps it alive."""
        self.users_kinds: list[int] = []
        self.remembered: dict[object, list[Integers]] = {}
        """The nodes of regions, which several stages ask for."""
        self.totals: Totals

    def edges_into(self, nodes: Integers) -> tuple[Integers, Integers]:
        """Every edge that leads to one of these nodes: its source node, and its target's position in `nodes`."""
        parents = self.nodes["parent"][nodes]
        addresses = self.addresses[nodes]
        order = addresses.argsort()
        found = order[np.minimum(addresses[order].searchsorted(self.targets), len(nodes) - 1)] if len(nodes) else order
        hits = np.flatnonzero(addresses[found] == self.targets[: len(found)])
        children = np.flatnonzero(parents >= 0)
        return np.concatenate([parents[children], self.sources[hits]]), np.concatenate([children, found[hits]])

    def has_finalizers(self) -> bool:
        """Return whether the user has objects with finalizers, through which garbage can keep what is reachable."""
        return any(self.reader.types[kind].has_finalizer for kind in self.users_kinds)

    def find(self, address: int) -> int | None:
        order, ordered = self._by_address
        at = int(ordered.searchsorted(np.uint64(address)))
        return int(order[at]) if at < len(order) and int(ordered[at]) == address else None

    def find_all(self, addresses: Iterable[int]) -> Integers:
        """-1 for each that is no node's."""
        order, ordered = self._by_address
        return np.append(order, -1)[positions(ordered.view(np.int64), np.fromiter(addresses, np.int64))]

    @cached_property
    def _by_address(self) -> tuple[Integers, Any]:
        order = self.addresses.argsort()
        return order, self.addresses[order]

    def dominators(self, nodes: Integers) -> Integers:
        """Return each one's dominator, by position in the sorted `nodes`; -1 if it is held from outside them too."""
        sources, targets = self.edges_into(nodes)
        named = np.flatnonzero(np.isin(self.addresses[nodes], [id(root.value) for root in self.aliases]))
        sources, targets = np.append(positions(nodes, sources), np.full(len(named), -1)), np.append(targets, named)
        return dominators(positions(nodes, self.nodes["parent"][nodes]), sources, targets)

    def lineage(self, node: int) -> list[int]:
        """Return the nodes from a root to this one."""
        line, parents = [node], self.nodes["parent"]
        while (parent := int(parents[line[-1]])) >= 0:
            line.append(parent)
        return line[::-1]

    def family(self, node: int) -> Family:
        return self.reader.families[int(self.nodes["kind"][node])]

    def are(self, nodes: Any, *families: Family) -> Any:
        return np.array([family in families for family in self.reader.families])[self.nodes["kind"][nodes]]

    @cached_property
    def _large(self) -> Integers:
        return np.flatnonzero(self.nodes["size"] >= _SHARED_BUFFER)

    def host_buffers(self, family: Family, least: int) -> dict[int, tuple[int, int, bool]]:
        """Return the buffers of at least that size, by node; see `Adapter.host_buffer`."""
        large = self._large[self.nodes["size"][self._large] >= least]
        found = {}
        for node in large[self.are(large, family)].tolist():
            adapter = self.reader.kind(self.objects[node]).adapter
            if adapter and (buffer := adapter.host_buffer(self.objects[node])):
                found[node] = buffer
        return found

    def large_buffers(self) -> set[tuple[int, int]]:
        """Addresses and sizes."""
        found = (self.host_buffers(family, _LARGE_BUFFER) for family in (Family.ARRAY, Family.STORAGE))
        return {(address, size) for buffers in found for address, size, _ in buffers.values()}


class Heap:
    """Takes the snapshots of one check, whose signatures can be compared."""

    def __init__(self, reader: Reader, ranked: Callable[[Root], Root] = lambda root: root) -> None:
        """`ranked` may put a root in another tier."""
        self.reader, self.ranked = reader, ranked
        self.walker = walk.Walker()
        self._signatures: dict[tuple[Tier, str, int], int] = {}
        self._roots: dict[int, RootInfo] = {}
        self.old_sorts: set[str] = set()
        """Of the objects that C code held at the first snapshot."""

    def look(
        self,
        find_roots: Callable[[], Iterable[Root]],
        use: Callable[[Snapshot], T],
        *,
        room: int,
        tiers: Sequence[Tier] = tuple(Tier),
        barriers: Iterable[object] = (),
        garbage: Sequence[object] = (),
        wanted: object = _NOBODY,
        since: list[object] | None = None,
        waits: bool = True,
    ) -> T:
        """Take a snapshot and `use` it. Raises OverflowError if it would take more than `room` bytes.

        It raises BusyError if another thread is in a backward pass: at once, or after some seconds if it `waits`.

        The roots of the whole process are added to those found. The walk enters none of `barriers`.
        It expects that garbage has just been collected. If not, give `since`: a list that was made when the collector
        was paused for us. What is newer is our own.
        """
        limit = min(room // BYTES_PER_NODE, 3 * sys.getallocatedblocks() + _SPARE_NODES)
        if not limit:
            raise OverflowError("no room")

        def look() -> T:
            with (
                self.reader.reading(),
                heap_still(self.reader.adapters, waits),
                undone_by(self.walker.end),
            ):
                snapshot = Snapshot(self.reader, self.walker.begin(self.reader.rule, wanted, limit))
                try:
                    _Walk(self, snapshot, since).run(find_roots(), tiers, barriers, garbage)
                    return use(snapshot)
                finally:
                    snapshot.roots, snapshot.aliases, snapshot.unentered = {}, [], []

        return pinning_nothing(lambda: while_paused(look))

    def signature(self, root: Root) -> int:
        group = NAMESPACE if root.is_namespace else self.reader.kind(root.value).rule.group
        key = root.tier, root.name, group
        if key not in self._signatures:
            room = _UNLIMITED_KEYS if root.is_namespace else walk.KEY_ROOM
            signature = self._signatures[key] = self.walker.add_root(group, room)
            is_ours, is_plumbing = root.tier in (Tier.OURS, Tier.GARBAGE), root.tier in _NEVER_HOLDERS
            is_unnamed, is_rebound = root.tier is Tier.UNNAMED, root.tier is Tier.REBOUND
            self._roots[signature] = RootInfo(
                root.name, root.tier in _USERS, is_unnamed, is_plumbing, is_ours, is_rebound, root.code is not None
            )
        return self._signatures[key]

    def array(self, which: int) -> Any:
        content, used = self.walker.array(which)
        return np.frombuffer(content, walk.DTYPES[which], used // walk.DTYPES[which].itemsize)

    def totals(self, kinds: Any, objects: int) -> Totals:
        table = self.array(walk.SIGNATURES).view(np.uint8).copy().view(walk.DTYPES[walk.SIGNATURES])
        return Totals(self.array(walk.TOTALS), table, self._roots, self.reader.types, kinds, objects)


class _Walk:
    """Leads the walker through the tiers."""

    def __init__(self, heap: Heap, snapshot: Snapshot, since: list[object] | None) -> None:
        self._since = since
        self._held: list[Any] = []
        self._unheld: list[Any] = []
        self._heap, self._walker, self._snapshot, self._reader = heap, heap.walker, snapshot, heap.reader
        self._claimed: dict[Tier, list[Root]] = defaultdict(list)
        self._classes: list[walk.Start] = []

    def run(
        self, own: Iterable[Root], tiers: Sequence[Tier], barriers: Iterable[object], garbage: Sequence[object]
    ) -> None:
        mark, imported = self._walker.mark, modules()
        for obj in (*barriers, *imported.values(), self._snapshot.objects, self._walker, garbage):
            mark(obj, True)
        waiting: dict[Tier, list[Root]] = defaultdict(list)
        for root in map(self._heap.ranked, (*own, *module_roots(imported), *frame_roots(), *context_roots())):
            if not root.is_barrier:
                waiting[root.tier].append(root)
            elif not mark(root.value, True):
                self._claimed[root.tier].append(root)

        visible, objects = np.zeros((0, 3), np.int64), 0
        for done, tier in enumerate(tiers):
            before, first = self._heap.array(walk.KINDS).copy(), len(self._snapshot.objects)
            if tier is Tier.OURS:
                waiting[tier] += self._unavoidable(garbage)
            elif tier is Tier.GARBAGE:
                waiting[tier] += (Root("garbage", tier, obj) for obj in garbage)
            elif tier is Tier.UNNAMED:
                held = [Root(self._likeness(obj), tier, obj) for obj in self._held_from_c()]
                # A new object seems to be held from C if its holder is frozen, so the old sorts go first.
                old = self._heap.old_sorts = self._heap.old_sorts or self._sorts_of(held)
                self._spread(tier, [root for root in held if root.name in old], has_libraries=True)
                waiting[tier] += (root for root in held if root.name not in old)
            elif tier is Tier.UNCOLLECTED and self._since is not None:
                waiting[tier].append(Root("garbage", tier, self._walker.unmarked(self._unheld)))
                put_off = [root.value for roots in self._claimed.values() for root in roots]
                self._snapshot.unentered = self._walker.unmarked(self._held) + put_off
            self._spread(tier, waiting.pop(tier, []), has_libraries=Tier.LIBRARY in tiers[: done + 1])
            self._snapshot.spans[tier] = range(first, len(self._snapshot.objects))
            if tier not in (Tier.OURS, Tier.GARBAGE):
                added = _padded(self._heap.array(walk.KINDS), len(self._reader.types)) - _padded(
                    before, len(self._reader.types)
                )
                if tier in _USERS:
                    self._snapshot.users_kinds += np.flatnonzero(added[:, 0]).tolist()
                objects += int(added[:, 0].sum())
                if tier not in _NEVER_HOLDERS:
                    visible = _padded(visible, len(added)) + added

        snapshot, array = self._snapshot, self._heap.array
        snapshot.nodes, snapshot.sources, snapshot.targets = array(walk.NODES), array(walk.SOURCES), array(walk.TARGETS)
        snapshot.addresses = array(walk.OBJECTS).astype(np.uint64, copy=False)
        snapshot.totals = self._heap.totals(visible, objects)
        _count_shared_buffers_once(snapshot)
        if uncollected := snapshot.spans.get(Tier.UNCOLLECTED):
            snapshot.nodes["size"][uncollected.start] = 0  # their root is a list of our own

    def _spread(self, tier: Tier, roots: list[Root], has_libraries: bool) -> None:
        snapshot, mark = self._snapshot, self._walker.mark
        claimed = self._claimed.pop(tier, [])
        entered = tier if tier <= Tier.OURS else Tier.SHELL  # plumbing and our own stay out of the last tiers
        for root in roots:
            if root.value is None or mark(root.value, True):
                if tier < Tier.OURS:
                    snapshot.aliases.append(root)
            elif (later := self._reader.kind(root.value).rule.tier) > max(entered, Tier.SHELL):
                self._put_off(root.value, Tier(later))
            else:
                claimed.append(root)
        snapshot.roots.update(enumerate(claimed, len(snapshot.objects)))
        starts = [(root.value, -1, self._heap.signature(root)) for root in claimed]
        put_off: list[walk.Start] = []
        while starts:
            deferred, starts = self._walker.spread(starts, entered), []
            for start in deferred:
                if (later := self._reader.kind(start[0]).rule.tier) > Tier.LIBRARY:
                    self._put_off(start[0], Tier(later))
                elif is_users_class(start[0]):
                    starts.append(start)
                else:
                    put_off.append(start)
        for cls, _, _ in put_off:  # the libraries get their turn to name them
            mark(cls, False)
        self._classes += put_off
        if has_libraries:
            starts, self._classes = [start for start in self._classes if not mark(start[0], True)], []
            for obj, _, _ in self._walker.spread(starts, max(entered, Tier.LIBRARY)):
                self._put_off(obj, Tier(self._reader.kind(obj).rule.tier))

    def _put_off(self, obj: object, tier: Tier) -> None:
        self._claimed[tier].append(Root(tier.name.lower(), tier, obj))

    def _unavoidable(self, garbage: Sequence[object]) -> list[Root]:
        checks = [adapter.is_unavoidable_garbage for adapter in self._reader.adapters]
        return [Root("ours", Tier.OURS, obj) for obj in garbage if any(check(obj) for check in checks)]

    def _unreached(self) -> list[Any]:
        found = tracked(self._walker.unmarked, OLDEST)
        if self._since is not None:
            self._walker.mark(self._since, False)
            young = tracked(self._walker.unmarked, 0)
            del young[next(compress(count(), map(is_, young, repeat(self._since))), 0) :]
            found += tracked(self._walker.unmarked, 1) + young
        return found

    def _sorts_of(self, held: list[Root]) -> set[str]:
        """Leave out the gradients of the others: a gradient is among them only because something has read it."""
        tensors = [root.value for root in held if self._reader.family(root.value) is Family.TENSOR]
        gradients = {id(dict(self._reader.parts(tensor)).get("grad")) for tensor in tensors}
        return {root.name for root in held if id(root.value) not in gradients}

    def _held_from_c(self) -> list[Any]:
        """The unreached objects whose reference counts exceed what the others explain."""
        unreached = self._unreached()
        unreached.append([])  # for its count, which has our own references alone
        references, holders, opened = [], unreached, set[int]()
        while holders:
            children = referents(*holders)
            references.append(np.fromiter(map(id, children), np.uint64, len(children)))
            # No tuple is listed, and only one that is tracked can hold what is.
            tuples = filter(gc.is_tracked, compress(children, map(is_, map(type, children), repeat(tuple))))
            holders = [holder for holder in tuples if id(holder) not in opened and not opened.add(id(holder))]  # type: ignore[func-returns-value]
        del children, tuples
        known, addresses = (
            np.sort(np.concatenate(references)),
            np.fromiter(map(id, unreached), np.uint64, len(unreached)),
        )
        counts = np.fromiter(map(sys.getrefcount, unreached), np.int64, len(unreached))
        is_held = counts - counts[-1] > known.searchsorted(addresses, "right") - known.searchsorted(addresses)
        held = [obj for obj in compress(unreached, is_held.tolist()) if not _is_no_holder(obj)]
        if self._since is not None:
            self._held = list(compress(unreached, is_held.tolist()))
            self._unheld = list(compress(unreached[:-1], (~is_held).tolist()))
        streams = np.flatnonzero(np.isin(self._heap.array(walk.NODES)["kind"], list(self._reader.text_streams)))
        # Up to 3.11 a stream has lists of what was written.
        buffers = {word for node in streams.tolist() for word in struct_words(self._snapshot.objects[node])}
        held = [obj for obj in held if id(obj) not in buffers]
        for adapter in self._reader.adapters:
            held = list(filterfalse(adapter.is_incidental, held))
        return held

    def _likeness(self, obj: Any) -> str:
        """A name that objects from one cause share. Without it, one leaked dict would hide among thousands."""
        if type(obj) is FunctionType:
            return f"function {obj.__code__.co_name}"
        if (type(obj) is dict or type(obj) is list) and not obj:
            return f"empty {class_name(type(obj))}"
        if type(obj) is dict:
            return f"dict of {class_name(type(next(iter(obj.values()), None)))}"
        if type(obj) is list:
            return f"list of {class_name(type(item_at(obj, 0)))}"
        return class_name(type(obj))


def _is_no_holder(obj: Any) -> bool:
    """A built-in class's methods and subclasses, a weak reference, or running code of ours."""
    if type(obj) is dict:
        # In early releases of 3.13 an instance shows the collector its attributes in place of its dict.
        is_an_instances = bool(obj) and not referents(obj)
        first = type(next(iter(obj.values()), None))
        return is_an_instances or id(first) in _IN_CLASS_TABLES
    if type(obj) is weakref.ref:
        return True
    if type(obj) is FrameType:
        return is_our_code(obj.f_code)
    code = obj.gi_code if type(obj) is GeneratorType else obj.cr_code if type(obj) is CoroutineType else None
    return code is not None and is_our_code(code)


def _padded(rows: Any, length: int) -> Any:
    return np.concatenate([rows, np.zeros((length - len(rows), 3), np.int64)])


def _count_shared_buffers_once(snapshot: Snapshot) -> None:
    """A tensor that is made from an array has no bytes of its own."""
    storages = snapshot.host_buffers(Family.STORAGE, _SHARED_BUFFER)
    if borrowers := {node: buffer for node, buffer in storages.items() if not buffer[2]}:
        arrays = snapshot.host_buffers(Family.ARRAY, _SHARED_BUFFER)
        owned = np.array(sorted([(0, 0, -1), *((start, length, node) for node, (start, length, _) in arrays.items())]))
        for node, (address, size, _) in borrowers.items():
            start, length, owner = owned[owned[:, 0].searchsorted(address, "right") - 1]
            if address < start + length:
                row, snapshot.borrowed[node] = snapshot.nodes[node], int(owner)
                snapshot.nodes["size"][node] -= size
                snapshot.totals.by_signature[row["signature"], 1] -= size
                snapshot.totals.by_type[row["kind"], 1] -= size
