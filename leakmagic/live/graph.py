"""All that some names reach, as a graph over numbers. It holds the objects, so drop it before returning."""

import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from IPython.core.error import UsageError

from leakmagic.explain.retained import named_edges
from leakmagic.heap.classes import attributes
from leakmagic.heap.interpreter import HELD_ONCE, referents
from leakmagic.heap.links import LONGEST_LINK, Step, Via
from leakmagic.heap.origin import is_users_class
from leakmagic.heap.reader import Family, Reader
from leakmagic.heap.route import Root, Route
from leakmagic.measure.headroom import table_shortage
from leakmagic.units import spell_bytes

_ATOMS = frozenset(map(id, (str, bytes, int, float, bool, complex, type(None))))
_LARGE_ATOM = 4096
_BYTES_PER_BLOCK = 200


class HeapGraph:
    def __init__(self, reader: Reader, roots: Sequence[Root], fences: Iterable[object], wanted: object = None) -> None:
        """`wanted` gets a vertex even if it is a number or a short string, as no other does."""
        if shortage := table_shortage(_BYTES_PER_BLOCK):
            needed = spell_bytes(shortage.needed)
            raise UsageError(f"looking at this heap could take {needed}, which is more than is free")
        self.reader = reader
        self.objects: list[Any] = []
        self.positions: dict[int, int] = {}
        self.atom_bytes = array("q")
        """By vertex, the bytes of the small atoms that only it holds."""
        self._targets, self._ends = array("q"), array("q", [0])
        self._wanted = wanted
        # Every function leads to its module, and every object to its class. Those have names of their own.
        tables = [attributes(root.obj) for root in roots if reader.family(root.obj) is Family.MODULE]
        self._module_tables = set(map(id, tables))
        self._fences = set(map(id, fences)) | self._module_tables
        self.starts = [self._vertex(root.obj) for root in roots]
        for obj in self.objects:
            self._expand(obj)

    def _vertex(self, obj: object) -> int:
        position = self.positions.setdefault(id(obj), len(self.objects))
        if position == len(self.objects):
            self.objects.append(obj)
        return position

    def _expand(self, obj: Any) -> None:
        reader, atoms = self.reader, 0
        family = reader.family(obj)
        is_module = family is Family.MODULE and id(attributes(obj)) in self._module_tables
        if is_module:
            children = list(attributes(obj).values())
        elif id(obj) in self._fences or reader.kind(obj).is_ours:
            children = []
        else:
            children = referents(obj) if family is Family.CLASS else reader.all_held(obj) + reader.storages(obj)
        for child in children:
            if id(type(child)) in _ATOMS:
                size = sys.getsizeof(child)
                if size < _LARGE_ATOM and (child is not self._wanted or child is None):
                    atoms += size if sys.getrefcount(child) <= HELD_ONCE else 0
                    continue
            elif self._has_its_own_name(child, is_module):
                continue
            self._targets.append(self._vertex(child))
        self._ends.append(len(self._targets))
        self.atom_bytes.append(atoms)

    def _has_its_own_name(self, obj: Any, is_in_module: bool) -> bool:
        family = self.reader.family(obj)
        is_library_class = family is Family.CLASS and not is_in_module and not is_users_class(obj)
        return id(obj) in self._fences or family is Family.MODULE or is_library_class

    def children(self, vertex: int) -> Sequence[int]:
        return self._targets[self._ends[vertex] : self._ends[vertex + 1]]

    def edges(self) -> Iterator[tuple[int, int]]:
        return ((vertex, child) for vertex in range(len(self.objects)) for child in self.children(vertex))

    def flood(self, starts: Iterable[int], avoiding: Iterable[int] = (), until: int = -1) -> dict[int, int]:
        """Each vertex that `starts` reach, with the one before it on a shortest way; a start has itself."""
        parents = {start: start for start in starts}
        order, closed = list(parents), set(avoiding)
        for vertex in order:
            if vertex == until:
                break
            for child in () if vertex in closed else self.children(vertex):
                if child not in parents:
                    parents[child] = vertex
                    order.append(child)
        return parents

    def route(self, root: Root, vertices: Sequence[int]) -> tuple[Route, list[Any]]:
        """The names of the references along `vertices`, and the object that the route has reached after each."""
        objects = [self.objects[v] for v in vertices if self.reader.family(self.objects[v]) is not Family.STORAGE]
        # Of a stretch of autograd nodes, the first and the last say enough.
        is_node = [self.reader.family(obj) is Family.NODE for obj in objects]
        objects = [
            obj for n, obj in enumerate(objects) if not (0 < n < len(objects) - 1 and all(is_node[n - 1 : n + 2]))
        ]
        steps, reached, position = [], objects[:1] or [root.obj], 0
        while position < len(objects) - 1:
            ahead = {id(obj): n for n, obj in enumerate(objects[position + 1 :][:LONGEST_LINK], position + 1)}
            options = [
                (step.via is not Via.UNNAMED, ahead[id(child)], step)
                for step, child in named_edges(self.reader, objects[position])
                if id(child) in ahead
            ]
            fallback = (False, position + 1, Step(Via.MEMBER))
            _, position, step = max(options, key=lambda option: option[:2], default=fallback)
            if all(self.reader.family(obj) is Family.NODE for obj in (reached[-1], objects[position])):
                step = Step(Via.UNNAMED, (self.reader.kind(objects[position]).name, 0))
            steps.append(step)
            reached.append(objects[position])
        return Route(root, tuple(steps)), reached


def trail(parents: dict[int, int], vertex: int) -> list[int]:
    """From a start to `vertex`."""
    vertices = [vertex]
    while parents[vertices[-1]] != vertices[-1]:
        vertices.append(parents[vertices[-1]])
    return vertices[::-1]
