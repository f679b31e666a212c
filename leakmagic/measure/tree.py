"""The objects that a walk has reached, each with the one that led to it, and the names of those references."""

from array import array
from collections.abc import Iterable
from types import CellType
from typing import Any

import numpy as np

from leakmagic.heap.batch import Integers
from leakmagic.heap.classes import attributes
from leakmagic.heap.links import LONGEST_LINK, Step, Via, links
from leakmagic.heap.reader import Reader
from leakmagic.heap.route import Root, Route
from leakmagic.measure.census import Census

_NO_PARENT = -1


class Tree:
    """Objects are numbered in the order in which they were added. It takes 12 bytes for each."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.parents = array("i")
        self.roots: dict[int, Root] = {}

    def __len__(self) -> int:
        return len(self.objects)

    def add(self, obj: object, parent: int) -> int:
        self.objects.append(obj)
        self.parents.append(parent)
        return len(self) - 1

    def add_root(self, root: Root, obj: object) -> int:
        """`obj` is the root's own, or a copy with some of its names."""
        self.roots[len(self)] = root
        return self.add(obj, _NO_PARENT)

    def extend(self, objects: list[Any], parents: Integers) -> None:
        self.objects += objects
        self.parents.frombytes(parents.astype(np.intc).tobytes())


class Router:
    """Names the ways to `ends`: pairs of a number in the tree, and an object that it holds."""

    def __init__(self, reader: Reader, census: Census, tree: Tree, ends: Iterable[tuple[int, Any]]) -> None:
        self._reader, self._census, self._tree = reader, census, tree
        self._routes = {number: Route(root) for number, root in tree.roots.items()}
        self._links: dict[int, dict[int, Step]] = {}
        # A container on the way may have millions of other entries, whose names we must not keep.
        self._on_a_way: set[int] = set()
        for number, child in ends:
            self._on_a_way.add(id(child))
            while number != _NO_PARENT and id(tree.objects[number]) not in self._on_a_way:
                self._on_a_way.add(id(tree.objects[number]))
                number = tree.parents[number]

    def route(self, number: int) -> Route:
        unknown = []
        while number not in self._routes:
            unknown.append(number)
            number = self._tree.parents[number]
        for number in reversed(unknown):
            self._routes[number] = self.route_to_child(self._tree.parents[number], self._tree.objects[number])
        return self._routes[number]

    def route_to_child(self, parent: int, child: object) -> Route:
        """Prefer an ancestor's name for the child, such as an attribute, to an entry in the ancestor's dict."""
        best = None
        ancestor, tree = parent, self._tree
        for distance in range(LONGEST_LINK):
            if distance == 0 or self._has_fields(tree.objects[ancestor]):
                step = self._steps_from(ancestor).get(id(child))
                if step is not None and (best is None or step.via in (Via.ATTRIBUTE, Via.CLOSURE)):
                    best = (ancestor, step)
            if ancestor in tree.roots or not _can_be_looked_through(tree.objects[ancestor]):
                break
            ancestor = tree.parents[ancestor]
        # Another thread may have dropped the reference since the walk. That route then leads nowhere.
        ancestor, step = best or (parent, Step(Via.MEMBER, id(child)))
        if step.via is Via.UNNAMED and self._census.length_of(child) is not None:
            step = Step(Via.UNNAMED, (step.key[0], id(child)))  # ranks shift, as in a cache
        return self.route(ancestor).then(step)

    def _has_fields(self, obj: object) -> bool:
        return not self._reader.is_container(obj) or bool(attributes(obj))

    def _steps_from(self, number: int) -> dict[int, Step]:
        if number not in self._links:
            steps = self._links[number] = {}
            for step, child in links(self._reader, self._tree.objects[number]):
                if id(child) in self._on_a_way:
                    steps.setdefault(id(child), step)
        return self._links[number]


def _can_be_looked_through(obj: object) -> bool:
    return type(obj) is dict or type(obj) is tuple or type(obj) is CellType
