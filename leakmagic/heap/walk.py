"""The walk of the heap: its contract, and the version in plain Python. `_walk.c` must give the same arrays.

A walk is breadth-first, and makes each object that it reaches a node, once. Small numbers and strings under no name
of their own are not nodes: their bytes go to the first node that holds them.

An edge has a label: 0 for an index, a field's position, or a string key's hash. A node's signature is its parent's,
extended by that label and by its class. If the path already has that very step, the signature folds back to it, so a
chain or a tree has few. The step to an instance's own dict never folds: it does not say which attribute comes next.
A signature keeps its number from one walk to the next.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from leakmagic.detect.census import KEY_BIT, OWN_DICT
from leakmagic.heap.kinds import Mode, WalkRule
from leakmagic.runtime.interpreter import referents, word_at

SMALL_ATOM, FIELD_LABELS, TUPLE_LABELS, KEY_ROOM, DEEPEST = 256, 32, 8, 128, 64
NODES, SOURCES, TARGETS, TOTALS, KINDS, OBJECTS, SIGNATURES = 0, 1, 2, 3, 4, 5, 7
_NODE = [("parent", "i4"), ("signature", "i4"), ("kind", "i4"), ("length", "i4"), ("size", "i8")]
_SIGNATURE = [("parent", "i4"), ("label", "u4"), ("group", "i4"), ("target", "i4"), ("room", "i4"), ("depth", "i4")]
DTYPES: dict[int, Any] = {
    NODES: np.dtype(_NODE),
    SOURCES: np.dtype("i4"),  # with TARGETS, which are addresses: the edges that lead to what was already reached
    TARGETS: np.dtype("u8"),
    TOTALS: np.dtype(("i8", 3)),  # by signature: nodes, bytes and lengths
    KINDS: np.dtype(("i8", 3)),  # the same by kind, for all objects
    OBJECTS: np.dtype(np.uintp),  # the nodes' addresses
    SIGNATURES: np.dtype(_SIGNATURE),
}
_PARENT, _LABEL, _GROUP, _TARGET, _ROOM, _DEPTH = range(6)
_LENGTHS: dict[int, Callable[[Any], int]] = {
    Mode.TEXT: len,
    Mode.BYTES: len,
    Mode.LIST: list.__len__,
    Mode.TUPLE: tuple.__len__,
    Mode.SET: lambda members: (set if set.__subclasscheck__(type(members)) else frozenset).__len__(members),
    Mode.DICT: dict.__len__,
}

Start = tuple[Any, int, int]
"""An object, its parent node or -1, and its signature."""


def measure(rule: WalkRule, obj: Any) -> tuple[int, int, int]:
    """Return the object's count, bytes and length."""
    asks = rule.mode >= Mode.LEAF and rule.measure is not None
    length = _LENGTHS[rule.mode](obj) if rule.mode in _LENGTHS else 0
    if rule.mode == Mode.INT:
        if -5 <= obj <= 256:  # never allocated
            return 0, 0, 0
        asks = not -(2**63) <= obj < 2**63
    elif rule.mode == Mode.TEXT:
        asks = length > SMALL_ATOM
    size = rule.size + (length and max(rule.unit * length, rule.least))
    if asks and rule.measure:
        length, size = rule.measure(obj)
    return 1, (size + 15) & ~15 if rule.mode < Mode.LEAF else size, length


def _children(rule: WalkRule, obj: Any) -> Iterator[tuple[Any, int]]:
    for key, value in list(dict.items(obj)) if rule.mode == Mode.DICT else ():
        yield key, 0
        yield value, hash(key) & 0xFFFFFFFF | KEY_BIT if type(key) is str else 0
    shown = referents(obj) if rule.mode > Mode.LEAF and type(obj) is not dict else []
    has_fields = rule.mode == Mode.FIELDS or (rule.mode == Mode.TUPLE and tuple.__len__(obj) <= TUPLE_LABELS)
    own_dict = word_at(obj, rule.dict_at) if rule.dict_at and shown else None
    for at, child in enumerate(shown):
        yield child, OWN_DICT if id(child) == own_dict else at + 1 if has_fields and at < FIELD_LABELS else 0
    for at, child in enumerate(rule.hidden(obj) if rule.hidden else ()):
        yield child, FIELD_LABELS + 1 + at if rule.mode == Mode.FIELDS and at < FIELD_LABELS else 0


class PythonWalker:
    """Takes the walks of one check, and numbers their signatures."""

    def __init__(self) -> None:
        self._objects: list[Any] = []
        self._wanted: object
        self._signatures: list[list[int]] = []
        self._index: dict[tuple[int, int, int], int] = {}
        self.end()

    def begin(self, classify: Callable[[type], WalkRule], wanted: object, limit: int) -> Sequence[Any]:
        """Start a walk, and return the nodes' objects, which last until `end`.

        `wanted` becomes a node however small it is. More than `limit` nodes are an error.
        """
        self.end()
        self._marked.update(map(id, [*vars(self).values(), vars(self), *self._signatures]))  # none is the user's
        self._classify, self._wanted, self._limit = classify, wanted, limit
        return self._objects

    def end(self) -> None:
        self._objects.clear()
        self._wanted = []
        self._marked: set[int] = set()
        self._rules: dict[int, tuple[WalkRule, type]] = {}
        self._nodes: list[list[int]] = []
        self._edges: tuple[list[int], list[int]] = [], []
        self._totals: dict[int, dict[int, list[int]]] = {
            which: defaultdict(lambda: [0, 0, 0]) for which in (TOTALS, KINDS)
        }

    def add_root(self, group: int, room: int) -> int:
        """Return a new signature, which keeps `room` keys apart."""
        self._signatures.append([-1, 0, group, len(self._signatures), room, 0])
        return len(self._signatures) - 1

    def mark(self, obj: object, to: bool) -> bool:
        """Set an object's mark, and return whether it was marked. The walk enters no marked object, except a start."""
        was = id(obj) in self._marked
        (self._marked.add if to else self._marked.discard)(id(obj))
        return was

    def unmarked(self, objects: list[Any]) -> list[Any]:
        """Return the objects that have no mark.

        Tuples are left out: a thread that is building one fails if another holds it.
        """
        return [obj for obj in objects if id(obj) not in self._marked and type(obj) is not tuple]

    def spread(self, starts: list[Start], tier: int) -> list[Start]:
        """Walk all that `starts` reach. What belongs to a later tier is marked, and handed back."""
        node, deferred = len(self._nodes), list[Start]()
        for obj, parent, signature in starts:
            self._add_node(obj, parent, signature)
        while node < len(self._nodes):
            obj = self._objects[node]
            for child, label in list(_children(self._rule(obj), obj)):
                if child is not None:
                    self._visit(node, child, label, tier, deferred)
            node += 1
        return deferred

    def array(self, which: int) -> tuple[bytearray, int]:
        """Return a buffer, and how many of its bytes are used. Drop any view of it before the walk goes on."""
        rows: list[Any]
        if which in self._totals:
            totals = self._totals[which]
            rows = [totals.get(position, [0, 0, 0]) for position in range(max(totals, default=-1) + 1)]
        elif which in (NODES, SIGNATURES):
            rows = list(map(tuple, self._nodes if which == NODES else self._signatures))
        elif which == OBJECTS:
            rows = list(map(id, self._objects))
        else:
            rows = self._edges[which - SOURCES]
        content = bytearray(np.array(rows, DTYPES[which].base).tobytes())
        return content, len(content)

    def _rule(self, obj: object) -> WalkRule:
        if id(type(obj)) not in self._rules:
            self._rules[id(type(obj))] = self._classify(type(obj)), type(obj)
        return self._rules[id(type(obj))][0]

    def _count(self, which: int, position: int, count: int, size: int, length: int) -> None:
        total = self._totals[which][position]
        total[:] = total[0] + count, total[1] + size, total[2] + length

    def _add_node(self, obj: object, parent: int, signature: int) -> None:
        if len(self._nodes) >= self._limit:
            raise OverflowError("too many objects")
        rule = self._rule(obj)
        count, size, length = measure(rule, obj)
        self._count(KINDS, rule.number, count, size, length)
        self._count(TOTALS, signature, 1, size, length)
        self._nodes.append([parent, signature, rule.number, min(length, 2**31 - 1), size])
        self._objects.append(obj)

    def _visit(self, node: int, child: object, label: int, tier: int, deferred: list[Start]) -> None:
        rule, holder = self._rule(child), self._nodes[node]
        count, size, length = measure(rule, child) if rule.mode < Mode.LEAF else (0, 0, 0)
        is_small = rule.mode < Mode.LEAF and size <= SMALL_ATOM and child is not self._wanted
        if self.mark(child, True):
            if not is_small and (child is not type(self._objects[node]) or child is self._wanted):
                self._add_edge(node, child)
        elif is_small and (not label or rule.mode < Mode.TEXT):
            holder[4] += size
            self._count(KINDS, rule.number, count, size, length)
            self._count(TOTALS, holder[1], 0, size, 0)
        elif rule.tier > tier:
            deferred.append((child, node, self._extend(holder[1], label, rule.group)))
            self._add_edge(node, child)
        else:
            self._add_node(child, node, self._extend(holder[1], label, rule.group))

    def _add_edge(self, node: int, child: object) -> None:
        self._edges[0].append(node)
        self._edges[1].append(id(child))

    def _extend(self, parent: int, label: int, group: int) -> int:
        rows = self._signatures
        if (parent, label, group) not in self._index:
            if label & KEY_BIT:
                if not rows[parent][_ROOM]:
                    return self._extend(parent, 0, group)
                rows[parent][_ROOM] -= 1
            step, target = (label, group, rows[parent][_GROUP]), parent
            while (above := rows[target][_PARENT]) >= 0:
                if label != OWN_DICT and (rows[target][_LABEL], rows[target][_GROUP], rows[above][_GROUP]) == step:
                    break
                target = above
            else:
                target = len(rows) if rows[parent][_DEPTH] < DEEPEST else parent
            rows.append([parent, label, group, target, KEY_ROOM, rows[parent][_DEPTH] + 1])
            self._index[parent, label, group] = target
        return self._index[parent, label, group]


try:
    from leakmagic.heap._walk import Walker as _Compiled

    Walker: type[PythonWalker] = _Compiled
except ImportError:  # it was installed without a compiler
    Walker = PythonWalker
