"""One breadth-first walk from the roots, to find where the heap differs from the census."""

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from types import CellType
from typing import Any

import numpy as np

from leakmagic.heap.classes import attributes, class_module, mro
from leakmagic.heap.links import ENTRY_VIAS, Step, Via, links
from leakmagic.heap.origin import is_users_class
from leakmagic.heap.reader import Family, Reader
from leakmagic.heap.route import Root, Route, Tier
from leakmagic.measure.census import CHUNK, Census, Integers, addresses, by_class, lengths, object_array

DEEPEST_HOLDER = 500
_PLUMBING = ("ipykernel.", "jupyter_client.", "IPython.core.history", "prompt_toolkit.", "_pytest.")
_USERS_WIDGETS = "ipykernel.comm"
_FIXED_SIZE = frozenset(map(id, (int, float, bool, complex, type(None))))
_NO_PARENT = -1
# This many sibling holders become one, such as `particles[*].trail`.
_SIBLINGS = 3
# A named reference can pass through this many objects: a function's closure tuple, a cell, the value.
_LONGEST_LINK = 3


def find_holders(reader: Reader, census: Census, roots: Sequence[Root]) -> list[Route]:
    """Routes to the old objects that grew, and to the new objects that old ones hold."""
    survey = _Survey(reader, census, roots)
    survey.walk()
    return _fold_siblings(survey.routes())


class _Survey:
    """Objects are known by their position in the census. New ones are given positions after those."""

    def __init__(self, reader: Reader, census: Census, roots: Sequence[Root]) -> None:
        self._reader, self._census = reader, census
        self._objects = np.empty(len(census), object)
        self._parents = np.full(len(census), _NO_PARENT, np.int64)
        self._seen = np.zeros(len(census), bool)
        self._new_positions: dict[int, int] = {}
        self._new: list[tuple[Any, int]] = []
        self._roots: dict[int, Root] = {}
        self._starts: dict[Tier, list[int]] = defaultdict(list)
        self._plumbing: list[int] = []
        self._library_classes: list[int] | None = None
        self._grown: list[int] = []
        self._entrances: list[tuple[int, Any]] = []  # an old object's position, and a new object that it holds
        self._links: dict[int, dict[int, Step]] = {}
        self._routes: dict[int, Route] = {}
        for root in sorted(roots, key=lambda root: root.tier):
            self._add_root(root)

    def _add_root(self, root: Root) -> None:
        if (position := self._visit_one(root.obj, _NO_PARENT)) is None:
            return
        self._roots[position] = root
        self._starts[root.tier].append(position)
        # Every function points at its module's dict. That must not be a short cut into the library.
        if self._reader.family(root.obj) is Family.MODULE:
            table = self._visit_one(attributes(root.obj), position)
            if table is not None and root.name.partition(".")[0] != "leakmagic":
                self._starts[root.tier].append(table)
        elif self._reader.length(root.obj) > (self._census.length_of(root.obj) or 0):
            self._grown.append(position)

    def _visit_one(self, obj: object, parent: int) -> int | None:
        position = int(self._census.find_objects([obj])[0])
        if position < 0:
            return self._visit_new(obj, parent)
        if self._seen[position]:
            return None
        self._seen[position], self._parents[position], self._objects[position] = True, parent, obj
        return position

    def _visit_new(self, obj: object, parent: int) -> int | None:
        if id(obj) in self._new_positions:
            return None
        position = self._new_positions[id(obj)] = len(self._census) + len(self._new)
        self._new.append((obj, parent))
        return position

    def _at(self, position: int) -> tuple[Any, int]:
        if position < len(self._census):
            return self._objects[position], int(self._parents[position])
        return self._new[position - len(self._census)]

    def walk(self) -> None:
        # New objects come last: a route through them may not lead the same way after the next run.
        postponed: list[int] = []
        self._library_classes = []
        self._spread(self._starts[Tier.USER], postponed)
        # Any object leads to its class, and so into the depths of a library, which has shorter names for them.
        classes, self._library_classes = self._library_classes, None
        for starts in (self._starts[Tier.LIBRARY], classes, self._starts[Tier.SHELL]):
            self._spread(starts, postponed)
        self._spread(postponed, None)
        for position in self._plumbing:
            self._roots[position] = Root("kernel", self._at(position)[0], Tier.PLUMBING)
        self._spread(self._plumbing[:], [], into_plumbing=True)

    def _spread(self, level: list[int], postponed: list[int] | None, into_plumbing: bool = False) -> None:
        for _ in range(DEEPEST_HOLDER):
            following: list[int] = []
            for start in range(0, len(level), CHUNK):
                old, new = self._expand(np.array(level[start : start + CHUNK], np.int64), into_plumbing)
                following += old
                (following if postponed is None else postponed).extend(new)
            if not (level := following):
                return

    def _expand(self, positions: Integers, into_plumbing: bool) -> tuple[list[int], list[int]]:
        """Visit the children of these objects. Returns the old and the new ones to expand in turn."""
        children, parents = self._children(positions)
        objects, classes = object_array(children), addresses(map(type, children), len(children))
        found = self._census.find(addresses(children, len(children)), classes)

        new = []
        for index in np.flatnonzero(found < 0).tolist():
            child, parent = children[index], int(parents[index])
            if self._reader.kind(child).is_ours:
                continue
            if parent < len(self._census) or parent in self._roots:
                self._entrances.append((parent, child))
            if id(type(child)) not in _FIXED_SIZE and (position := self._visit_new(child, parent)) is not None:
                new.append(position)

        unseen = np.flatnonzero((found >= 0) & ~self._seen[found])
        old, first = np.unique(found[unseen], return_index=True)
        order = np.argsort(first)
        old, picked = old[order], unseen[first[order]]
        objects, classes = objects[picked], classes[picked]
        self._seen[old], self._parents[old], self._objects[old] = True, parents[picked], objects
        self._grown += old[lengths(self._reader, objects, classes) > self._census.lengths_at(old)].tolist()

        expand = np.ones(len(old), bool)
        for group in by_class(classes):
            example = objects[group[0]]
            if self._reader.kind(example).is_ours:
                expand[group] = False
            elif not into_plumbing and _is_plumbing(type(example)):
                self._plumbing += old[group].tolist()
                expand[group] = False
            elif self._library_classes is not None and self._reader.family(example) is Family.CLASS:
                foreign = [index for index in group.tolist() if not is_users_class(objects[index])]
                self._library_classes += old[foreign].tolist()
                expand[foreign] = False
            elif id(type(example)) in _FIXED_SIZE or type(example) is str:
                expand[group] = False
        return old[expand].tolist(), new

    def _children(self, positions: Integers) -> tuple[list[Any], Integers]:
        if positions.max() < len(self._census):
            objects = self._objects[positions].tolist()
        else:
            objects = [self._at(position)[0] for position in positions.tolist()]
        held = list(map(gc.get_referents, objects))
        special = {id(obj) for obj in self._reader.select(objects, Family.ARRAY, Family.TENSOR)}
        if special:
            for obj, children in zip(objects, held, strict=True):
                if id(obj) in special:
                    children += self._reader.unseen(obj)
        return list(chain.from_iterable(held)), np.repeat(positions, np.fromiter(map(len, held), np.int64, len(held)))

    def routes(self) -> Iterator[Route]:
        yield from (self._route(position) for position in self._grown)
        whole: set[int] = set()
        for parent, child in self._entrances:
            if parent in whole:
                continue
            if self._has_entries(parent):
                whole.add(parent)
                yield self._route(parent)
            elif id(type(child)) not in _FIXED_SIZE:
                yield self._route_to_child(parent, child)

    def _has_entries(self, position: int) -> bool:
        """A container is one holder, but each variable or attribute in a namespace is its own."""
        if not self._reader.is_container(self._at(position)[0]):
            return False
        steps = self._route(position).steps
        return bool(steps) and not _is_namespace(steps[-1])

    def _route(self, position: int) -> Route:
        unknown = []
        while position not in self._routes and position not in self._roots:
            unknown.append(position)
            position = self._at(position)[1]
        route = self._routes.get(position) or Route(self._roots[position])
        for position in reversed(unknown):
            child, parent = self._at(position)
            route = self._routes[position] = self._route_to_child(parent, child)
        return route

    def _route_to_child(self, parent: int, child: object) -> Route:
        """Prefer an ancestor's name for the child, such as an attribute, to an entry in the ancestor's dict."""
        best = None
        ancestor = parent
        for distance in range(_LONGEST_LINK):
            if distance == 0 or not self._reader.is_container(self._at(ancestor)[0]):
                step = self._steps_from(ancestor).get(id(child))
                if step is not None and (best is None or step.via in (Via.ATTRIBUTE, Via.CLOSURE)):
                    best = (ancestor, step)
            if ancestor in self._roots or not _can_be_looked_through(self._at(ancestor)[0]):
                break
            ancestor = self._at(ancestor)[1]
        # Another thread may have dropped the reference since the walk. That route then leads nowhere.
        ancestor, step = best or (parent, Step(Via.MEMBER, id(child)))
        if step.via is Via.UNNAMED and self._census.length_of(child) is not None:
            step = Step(Via.UNNAMED, (step.key[0], id(child)))  # ranks shift, as in a cache
        return self._route(ancestor).then(step)

    def _steps_from(self, position: int) -> dict[int, Step]:
        if position not in self._links:
            steps = self._links[position] = {}
            for step, child in links(self._reader, self._at(position)[0]):
                steps.setdefault(id(child), step)
        return self._links[position]


def _can_be_looked_through(obj: object) -> bool:
    return type(obj) is dict or type(obj) is tuple or type(obj) is CellType


def _is_namespace(step: Step) -> bool:
    return step in (Step(Via.ATTRIBUTE, "__dict__"), Step(Via.ATTRIBUTE, "__globals__"))


def _is_plumbing(cls: type) -> bool:
    modules = [class_module(base) for base in mro(cls)]
    return any(module.startswith(_PLUMBING) and not module.startswith(_USERS_WIDGETS) for module in modules)


def _fold_siblings(routes: Iterator[Route]) -> list[Route]:
    families: dict[Route, dict[Route, None]] = defaultdict(dict)
    for route in routes:
        steps = tuple(Step(Via.EACH) if step.via in ENTRY_VIAS else step for step in route.steps[1:])
        families[Route(route.root, route.steps[:1] + steps)][route] = None
    folded: list[Route] = []
    for siblings in families.values():
        if len(siblings) < _SIBLINGS:
            folded += siblings
        else:
            columns = zip(*(route.steps for route in siblings), strict=True)
            steps = tuple(column[0] if len(set(column)) == 1 else Step(Via.EACH) for column in columns)
            folded.append(Route(next(iter(siblings)).root, steps))
    return folded
