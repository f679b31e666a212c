"""What a snapshot shows of who else can get at a holder, or at the memory of what it keeps."""

import ast
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from leakmagic.features.fixes.outset import Outset, Whereabouts
from leakmagic.features.fixes.plain import is_plain_container, is_plain_data, is_plain_owner
from leakmagic.features.fixes.program import MISSING, class_member, entry
from leakmagic.features.fixes.syntax import AccessPath, UnprovenError, is_attribute
from leakmagic.heap.graph import Integers
from leakmagic.heap.kinds import Family
from leakmagic.heap.roots import Tier
from leakmagic.heap.snapshot import Snapshot
from leakmagic.runtime.classes import attributes, class_name

_NUMBERS = frozenset(map(id, (int, float)))
_OF_VARIABLES = (Tier.USER, Tier.REBOUND, Tier.SHOWN)
# No code of the user's reads through these. `Program` rules out code that names `Out`.
_UNREAD = (Tier.HISTORY, Tier.PLUMBING, Tier.OURS, Tier.GARBAGE, Tier.UNCOLLECTED)
_DATA = (Family.TENSOR, Family.ARRAY, Family.STORAGE)
_MOST_HOLDERS = 2000


class Sharing(NamedTuple):
    """The ways to a holder. Each comes with the number of the path's steps that it skips."""

    variables: list[tuple[str, int]]
    classes: list[tuple[type, int]]
    """Those of the user's objects on the way, whose methods get them as `self`."""


class Aliases:
    """Lists the variables that lead to some objects, and raises `UnprovenError` if anything else leads there."""

    def __init__(self, snapshot: Snapshot, namespace: dict[str, Any], outset: Outset) -> None:
        self._snapshot, self._namespace, self._outset = snapshot, namespace, outset
        self._known: dict[AccessPath, Sharing] = {}
        self._checked = np.zeros(0, np.int64)
        """The containers of the paths that were asked for."""

    def of_path(self, path: AccessPath, then: str | None) -> Sharing:
        """Return the ways to the objects along a path from a global variable. `then` is the step that is written to."""
        if (steps := (*path, then)) not in self._known:
            self._known[steps] = self._along(steps)
        return self._known[steps]

    def _along(self, steps: AccessPath) -> Sharing:
        sharing, name, above = Sharing([], []), steps[0] or "", np.zeros(0, np.int64)
        level: list[Any] = [entry(self._namespace, name)]
        places: list[Whereabouts] = [name]
        for depth, step in enumerate(steps[1:]):
            is_last = depth == len(steps) - 2
            level = [obj for obj in level if obj is not MISSING and id(type(obj)) not in _NUMBERS]
            for obj in level:
                self._check_class(obj, step, is_last)
            nodes, owners = self._nodes(level), level if is_attribute(step) else []
            self._check_referrers(nodes, above)
            sharing.variables.extend((name, depth) for name in (*self._variables(nodes), *self._earlier(places)))
            sharing.classes.extend({id(type(obj)): (type(obj), depth) for obj in owners}.values())
            above = self._with_dicts(nodes, owners)
            self._checked = np.union1d(self._checked, above)
            if not is_last:
                pairs = [(obj, child) for obj in level for child in self._children(obj, step)]
                places = [(id(owner), id(child)) for obj, child in pairs for owner in (obj, attributes(obj))]
                level = [child for _, child in pairs]
        return sharing

    def _earlier(self, places: Iterable[Whereabouts]) -> list[str]:
        """Return the variables that had the objects at these places before the first run."""
        found = [self._outset[place] for place in places if place in self._outset]
        if any(ways.has_others for ways in found):
            raise UnprovenError("another object led to the holder before the first run")
        return [name for ways in found for name in ways.variables]

    def of_memory(self, objects: Sequence[object], holders: Integers) -> list[str]:
        """Return the variables that share the memory of these tensors or arrays, which `holders` keep.

        Autograd nodes may share it too, since they only read.
        """
        snapshot, nodes = self._snapshot, self._nodes(objects)
        while True:
            memory = np.union1d(nodes, self._memory_under(nodes))
            sources = self._referrers(memory)
            sharers = np.union1d(memory, sources[snapshot.are(sources, *_DATA)])
            if len(sharers) == len(nodes):
                break
            nodes = sharers
        others = sources[~snapshot.are(sources, Family.NODE)]
        if not np.isin(others, np.concatenate([nodes, holders, self._checked])).all():
            raise UnprovenError("another object shares the memory")
        return self._variables(nodes)

    def of_tensor(self, tensor: object) -> list[str]:
        """Return the variables that have this very tensor. Only autograd nodes may have it besides."""
        nodes = self._nodes([tensor])
        if not self._snapshot.are(self._referrers(nodes), Family.NODE).all():
            raise UnprovenError("another object has the tensor")
        return self._variables(nodes)

    def check_can_go_unnoticed(self, nodes: Integers) -> None:
        """Raise if to free these nodes would run a finalizer, or empty a weak reference of the user's."""
        snapshot = self._snapshot
        kinds = np.unique(snapshot.nodes["kind"][nodes]).tolist()
        if any(snapshot.reader.types[kind].has_finalizer for kind in kinds):
            raise UnprovenError("some of it has a finalizer")
        # A graph keeps the tensors that it saves alive, though the walk reads it without coming to them.
        weak = np.flatnonzero(snapshot.are(slice(None), Family.WEAKREF))
        for node in weak[self._are_in(weak, _OF_VARIABLES)].tolist():
            if is_plain_data(weakref.ref.__call__(snapshot.objects[node])):
                raise UnprovenError("a weak reference leads to a tensor")
        latest = nodes[snapshot.are(nodes, Family.OTHER, *_DATA)][-_MOST_HOLDERS:]
        self._check_is_not_watched(map(snapshot.objects.__getitem__, latest.tolist()))

    def _check_is_not_watched(self, objects: Iterable[object]) -> None:
        """Raise if the user's code has a weak reference to any of them."""
        nodes = self._snapshot.find_all(id(weak) for obj in objects for weak in weakref.getweakrefs(obj))
        if not self._are_in(nodes[nodes >= 0], _UNREAD).all():
            raise UnprovenError("a weak reference leads to it")

    def _memory_under(self, nodes: Integers) -> Integers:
        """Return the bases and the storages of these nodes."""
        snapshot = self._snapshot
        if not snapshot.are(nodes, *_DATA).all():
            raise UnprovenError("the memory is borrowed from a buffer")
        parts = (snapshot.reader.parts(snapshot.objects[node]) for node in nodes.tolist())
        bases = self._nodes(part for named in parts for name, part in named if name in ("base", "_base"))
        # Old releases of torch make a new storage object each time, so only the edges lead to the snapshot's.
        others = snapshot.find_all(snapshot.targets[np.isin(snapshot.sources, nodes)].tolist())
        held = np.append(np.flatnonzero(np.isin(snapshot.nodes["parent"], nodes)), others[others >= 0])
        lenders = [snapshot.borrowed[node] for node in nodes.tolist() if node in snapshot.borrowed]
        return np.concatenate([bases, held[snapshot.are(held, Family.STORAGE)], np.array(lenders, np.int64)])

    def _check_class(self, obj: Any, step: str | None, is_last: bool) -> None:
        """Raise unless the object runs no code but that which the user wrote for it."""
        cls = type(obj)
        if step and is_attribute(step):
            is_known = is_plain_owner(obj) and entry(attributes(obj), step) is not MISSING
            is_known = is_known and class_member(type(class_member(cls, step)), "__set__") is MISSING
        elif is_last and is_plain_data(obj):
            is_known = all(name != "_base" for name, _ in self._snapshot.reader.parts(obj))
        else:
            is_known = is_plain_container(obj)
        if not is_known:
            raise UnprovenError(f"the holder is in a {class_name(cls)}")

    def _children(self, obj: Any, step: str | None) -> list[Any]:
        if step and (is_attribute(step) or self._snapshot.reader.family(obj) is Family.DICT):
            table, key = (attributes(obj), step) if is_attribute(step) else (obj, ast.literal_eval(step))
            child = entry(table, key)
            if id(type(child)) not in _NUMBERS and list(map(id, dict.values(table))).count(id(child)) > 1:
                raise UnprovenError("its owner has the holder under a second name")
            return [child]
        if self._snapshot.reader.length(obj) > _MOST_HOLDERS:
            raise UnprovenError("there are too many holders to look at")
        return self._snapshot.reader.entries(obj)

    def _with_dicts(self, nodes: Integers, owners: Sequence[object]) -> Integers:
        """Return the nodes, and the `__dict__` of each owner that had one at the snapshot."""
        tables = self._snapshot.find_all(id(attributes(owner)) for owner in owners)
        self._check_referrers(tables := np.unique(tables[tables >= 0]), nodes)
        if self._variables(tables):
            raise UnprovenError("a variable has the owner's __dict__")
        return np.union1d(nodes, tables)

    def _check_referrers(self, nodes: Integers, above: Integers) -> None:
        """Raise if an object that is not among those `above` holds one of the nodes."""
        if not np.isin(self._referrers(nodes), above).all():
            raise UnprovenError("another object leads to the holder")
        self._check_is_not_watched(map(self._snapshot.objects.__getitem__, nodes.tolist()))

    def _nodes(self, objects: Iterable[object]) -> Integers:
        nodes = self._snapshot.find_all(map(id, objects))
        if (nodes < 0).any():
            raise UnprovenError("the snapshot does not have it")
        return np.unique(nodes)

    def _referrers(self, nodes: Integers) -> Integers:
        """Return the objects that hold the nodes, and that the user's code can get at."""
        if not len(nodes):
            return nodes
        snapshot = self._snapshot
        sources, targets = snapshot.edges_into(nodes)
        # The shell keeps copies of its own of a result that a cell has shown.
        is_shown = np.isin(targets, targets[self._are_in(sources, [Tier.HISTORY])])
        is_unread = self._are_in(sources, _UNREAD) | (is_shown & self._are_in(sources, [Tier.SHELL]))
        return np.unique(sources[~is_unread])

    def _are_in(self, nodes: Integers, tiers: Iterable[Tier]) -> Any:
        found = np.zeros(len(nodes), bool)
        for span in filter(None, map(self._snapshot.spans.get, tiers)):
            found |= (nodes >= span.start) & (nodes < span.stop)
        return found

    def _variables(self, nodes: Integers) -> list[str]:
        """Return the global variables that have one of the nodes. Raises if a running function or C code has one."""
        addresses = set(self._snapshot.addresses[nodes].tolist())
        roots = [
            root
            for root in (*self._snapshot.roots.values(), *self._snapshot.aliases)
            if id(root.value) in addresses and root.tier not in _UNREAD
        ]
        if any(root.tier not in _OF_VARIABLES or root.code for root in roots):
            raise UnprovenError("a running function has it")
        return list(dict.fromkeys(root.name for root in roots))
