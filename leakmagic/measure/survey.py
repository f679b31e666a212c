"""One breadth-first walk from the roots, to find where the heap differs from the census."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import CellType
from typing import Any

import numpy as np

from leakmagic.heap.batch import (
    CHUNK,
    HIDES_REFERENCES,
    Batch,
    Integers,
    Objects,
    addresses_of,
    first_of_each,
    object_array,
    referents_of,
)
from leakmagic.heap.classes import attributes, class_module, mro
from leakmagic.heap.links import ENTRY_VIAS, Step, Via, links
from leakmagic.heap.origin import is_users_class
from leakmagic.heap.reader import Family, Kind, Reader
from leakmagic.heap.route import Root, Route, Tier
from leakmagic.measure.census import Census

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
        self._parents = np.full(len(census), _NO_PARENT, np.int32 if len(census) < 2**30 else np.int64)
        self._seen = np.zeros(len(census), bool)
        self._new_positions: dict[int, int] = {}
        self._new: list[tuple[Any, int]] = []
        self._roots: dict[int, Root] = {}
        self._starts: dict[Tier, list[int]] = defaultdict(list)
        self._plumbing: list[int] = []
        self._library_classes: list[int] | None = None
        self._hidden: dict[int, list[Any]] = {}  # by position, what the collector cannot see it hold
        self._plumbing_classes: dict[int, bool] = {}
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
        self._note_hidden(position, obj)
        return position

    def _visit_new(self, obj: object, parent: int) -> int | None:
        if id(obj) in self._new_positions:
            return None
        position = self._new_positions[id(obj)] = len(self._census) + len(self._new)
        self._new.append((obj, parent))
        self._note_hidden(position, obj)
        return position

    def _note_hidden(self, position: int, obj: object) -> None:
        if hidden := self._reader.unseen(obj):
            self._hidden[position] = hidden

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

    def _spread(self, starts: list[int], postponed: list[int] | None, into_plumbing: bool = False) -> None:
        level = np.array(starts, np.int64)
        for _ in range(DEEPEST_HOLDER):
            following = []
            for start in range(0, len(level), CHUNK):
                old, new = self._expand(level[start : start + CHUNK], into_plumbing)
                following.append(old)
                if postponed is None:
                    following.append(np.array(new, np.int64))
                else:
                    postponed += new
            if not following:
                return
            level = np.concatenate(following)

    def _expand(self, positions: Integers, into_plumbing: bool) -> tuple[Integers, list[int]]:
        """Visit the children of these objects. Returns the old and the new ones to expand in turn."""
        children, parents = self._children(positions)
        nearest, is_there = self._census.nearest(addresses_of(children))
        unseen = np.flatnonzero(~(is_there & self._seen[nearest]))
        batch, parents = Batch(children[unseen]), parents[unseen]
        found = self._census.find(batch, nearest[unseen])

        is_new = found < 0
        new = self._enter_new(batch.objects[is_new].tolist(), parents[is_new].tolist())
        is_first = np.zeros(len(found), bool)
        is_first[first_of_each(found)] = True
        is_first &= ~is_new
        batch.keep(is_first)
        old = found[is_first]
        self._seen[old], self._parents[old], self._objects[old] = True, parents[is_first], batch.objects

        expand = np.zeros(len(old), bool)
        for kind, group in batch.by_class(self._reader):
            if kind.length:
                self._grown += old[group[batch.lengths(kind, group) > self._census.lengths_at(old[group])]].tolist()
            expand[group] = self._to_expand(kind, batch.objects[group], old[group], into_plumbing)
        return old[expand], new

    def _enter_new(self, children: list[Any], parents: list[int]) -> list[int]:
        new = []
        for child, parent in zip(children, parents, strict=True):
            if self._reader.kind(child).is_ours:
                continue
            if parent < len(self._census) or parent in self._roots:
                self._entrances.append((parent, child))
            if id(type(child)) not in _FIXED_SIZE and (position := self._visit_new(child, parent)) is not None:
                new.append(position)
        return new

    def _to_expand(self, kind: Kind, objects: Objects, positions: Integers, into_plumbing: bool) -> Any:
        """For old objects of one class: one answer for all, or one for each."""
        if kind.is_ours or not (kind.header or kind.family is Family.ARRAY):
            return False
        if not into_plumbing and self._is_plumbing(type(objects[0])):
            self._plumbing += positions.tolist()
            return False
        if kind.family is Family.CLASS and not into_plumbing:
            return [self._expands_class(*pair) for pair in zip(objects, positions.tolist(), strict=True)]
        if kind.family in HIDES_REFERENCES:
            self._hidden.update(zip(positions.tolist(), map(self._reader.unseen, objects), strict=True))
        return True

    def _expands_class(self, cls: type, position: int) -> bool:
        if class_module(cls).startswith(_PLUMBING) and self._is_plumbing(cls):
            self._plumbing.append(position)
        elif self._library_classes is not None and not is_users_class(cls):
            self._library_classes.append(position)
        else:
            return True
        return False

    def _is_plumbing(self, cls: type) -> bool:
        if id(cls) not in self._plumbing_classes:
            modules = [class_module(base) for base in mro(cls)]
            found = any(name.startswith(_PLUMBING) and not name.startswith(_USERS_WIDGETS) for name in modules)
            self._plumbing_classes[id(cls)] = found
        return self._plumbing_classes[id(cls)]

    def _children(self, positions: Integers) -> tuple[Objects, Integers]:
        if positions.max() < len(self._census):
            objects = self._objects[positions]
        else:
            objects = object_array((self._at(position)[0] for position in positions.tolist()), len(positions))
        children, holders = referents_of(objects)
        hiding = self._hidden.keys() & positions.tolist() if self._hidden else ()
        hidden = [(child, position) for position in sorted(hiding) for child in self._hidden.pop(position)]
        return (
            np.concatenate((children, object_array((child for child, _ in hidden), len(hidden)))),
            np.concatenate((positions[holders], np.array([position for _, position in hidden], np.int64))),
        )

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
