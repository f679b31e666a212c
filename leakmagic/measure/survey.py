"""One breadth-first walk from the roots, to find where the heap differs from the census."""

import enum
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from leakmagic.heap.batch import (
    CHUNK,
    HIDES_REFERENCES,
    Batch,
    Integers,
    Objects,
    distinct,
    in_chunks,
    keys_of,
    look_up,
    order_of,
    referents_of,
)
from leakmagic.heap.classes import attributes, class_module, mro
from leakmagic.heap.links import ENTRY_VIAS, OWN_DICT, Step, Via
from leakmagic.heap.origin import is_our_module, is_users_class
from leakmagic.heap.reader import Family, Reader
from leakmagic.heap.route import RESULT_NAME, Root, Route, Tier
from leakmagic.measure.census import LARGE_LENGTH, Census
from leakmagic.measure.tree import Router, Tree

DEEPEST_HOLDER = 500
_PLUMBING = (
    "ipykernel.",
    "jupyter_client.",
    "IPython.core.history",
    "IPython.core.displayhook",
    "prompt_toolkit.",
    "_pytest.",
    "coverage.",
)
_USERS_WIDGETS = "ipykernel.comm"
_RESULT_TABLES = ("Out", "_oh")
_FIXED_SIZE = frozenset(map(id, (int, float, bool, complex, type(None))))
# One of these that seems to have grown is a new one, at a dead one's address.
_IMMUTABLE = frozenset(map(id, (str, bytes, tuple, frozenset)))
# This many sibling holders become one, such as `particles[*].trail`.
_SIBLINGS = 3

Held = tuple[int, Any]
"""A number in the tree, and an object that it holds."""
Names = tuple[Root, dict[str, Any]]
"""A namespace, and some of its variables."""


class _Phase(enum.Enum):
    USER = enum.auto()
    # Any object leads to its class, and so into the depths of a library, which has shorter names for them.
    LIBRARY = enum.auto()
    # A route through new objects may not lead the same way after the next run.
    NEW = enum.auto()
    PLUMBING = enum.auto()


def find_holders(reader: Reader, census: Census, roots: Sequence[Root]) -> list[Route]:
    """Routes to the old objects that grew, and to the new objects that old ones hold."""
    survey = _Survey(reader, census)
    survey.walk(roots)
    census.keep_buffers_of(reader, survey.large)
    return _fold_siblings(survey.routes())


class _Survey:
    """The tree is also the queue: it has only the objects that hold others, and those after `_head` are waiting."""

    def __init__(self, reader: Reader, census: Census) -> None:
        self._reader, self._census = reader, census
        self._tree, self._head = Tree(), 0
        self._seen = np.zeros(len(census), bool)
        self._seen_new: set[int] = set()
        self._hidden: list[Any] = []  # what the collector cannot see the waiting objects hold
        self._hiders = array("i")  # and for each, the number of its holder
        self._plumbing_classes: dict[int, bool] = {}
        self._phase = _Phase.USER
        # Put off until their phase.
        self._library_classes: list[Held] = []
        self._loop_variables: list[Names] = []
        self._results: list[Names] = []
        self._new: list[Held] = []
        self._plumbing: list[Any] = []
        self.large: list[Any] = []
        self._grown_roots: list[Root] = []
        self._grown: list[Held] = []
        self._entrances: list[Held] = []  # new objects that old ones hold

    def walk(self, roots: Sequence[Root]) -> None:
        # All roots are claimed first, so that no route passes through one.
        starts: dict[Tier, list[tuple[Root, Any]]] = defaultdict(list)
        for root in sorted(roots, key=lambda root: root.tier):
            if self._claim(root.obj):
                starts[root.tier].append((root, self._claim_table(root)))
        self._spread_from(starts[Tier.USER])
        self._spread_from_names(self._loop_variables)
        self._phase = _Phase.LIBRARY
        self._spread_from(starts[Tier.LIBRARY])
        self._spread(self._library_classes)
        self._spread_from_names(self._results)
        self._spread_from(starts[Tier.SHELL])
        self._phase = _Phase.NEW
        self._spread(self._new)
        self._phase = _Phase.PLUMBING
        self._spread_from(
            starts[Tier.PLUMBING] + [(Root("kernel", obj, Tier.PLUMBING), None) for obj in self._plumbing]
        )

    def _claim(self, obj: object) -> bool:
        """False if the walk has met it before."""
        if (position := self._census.position_of(obj)) is None:
            is_first = id(obj) not in self._seen_new
            self._seen_new.add(id(obj))
        else:
            is_first, self._seen[position] = not self._seen[position], True
        return is_first

    def _claim_table(self, root: Root) -> Any:
        """Every function points at its module's dict. That must not be a short cut into the library."""
        if self._reader.family(root.obj) is not Family.MODULE or not self._claim(table := attributes(root.obj)):
            return None
        return None if is_our_module(root.name) else table

    def _spread_from(self, starts: list[tuple[Root, Any]]) -> None:
        for root, table in starts:
            number = self._tree.add_root(root, self._without_aliases(root))
            self._note_hidden(number)
            if self._reader.length(root.obj) > (self._census.length_of(root.obj) or 0):
                self._grown_roots.append(root)
            if table is not None:
                self._tree.add(table, number)
        self._spread([])

    def _spread_from_names(self, starts: list[Names]) -> None:
        for root, names in starts:
            self._tree.add_root(root, names)
        self._spread([])

    def _without_aliases(self, root: Root) -> Any:
        """Showing an object, or looping over it, gives it a short name. It is kept by the name that it had before."""
        if root.tier is not Tier.USER or type(root.obj) is not dict:
            return root.obj
        rest = root.obj.copy()
        names = [name for name in rest if type(name) is str]
        results = [name for name in names if name in _RESULT_TABLES or RESULT_NAME.fullmatch(name)]
        self._results.append((root, {name: rest.pop(name) for name in results}))
        looped = [
            name for name in root.loop_variables if name in rest and self._census.length_of(rest[name]) is not None
        ]
        self._loop_variables.append((root, {name: rest.pop(name) for name in looped}))
        return rest

    def _note_hidden(self, number: int) -> None:
        hidden = self._reader.unseen(self._tree.objects[number])
        self._hidden += hidden
        self._hiders.extend(repeat(number, len(hidden)))

    def _spread(self, starts: list[Held]) -> None:
        for parent, obj in starts:
            self._note_hidden(self._tree.add(obj, parent))
        for _ in range(DEEPEST_HOLDER):
            level, hidden, hiders = self._take_level()
            if not level:
                return
            for start in level[::CHUNK]:
                for children, holders in referents_of(self._tree.objects[start : min(start + CHUNK, level.stop)]):
                    self._visit(children, holders + start)
            for count, children in enumerate(in_chunks(hidden)):
                self._visit(children, hiders[count * CHUNK :])
        self._take_level()  # too deep

    def _take_level(self) -> tuple[range, list[Any], Integers]:
        level = range(self._head, len(self._tree)), self._hidden, np.array(self._hiders, np.int64)
        self._head, self._hidden, self._hiders = len(self._tree), [], array("i")
        return level

    def _visit(self, children: Objects, parents: Integers) -> None:
        child_keys = keys_of(children)
        keys, places = distinct(child_keys)
        positions, is_there = self._census.look_up(keys)
        unseen = np.flatnonzero(~(is_there & self._seen[positions]))
        places, positions = places[unseen], positions[unseen]
        batch = Batch(children[places], keys[unseen])
        is_old = self._census.has(batch, positions)
        new = []
        if not is_old.all():
            new = np.flatnonzero(look_up(batch.keys[~is_old], child_keys)[1]).tolist()
            batch.keep(is_old)
            places, positions = places[is_old], positions[is_old]
        self._seen[positions] = True
        self._visit_old(batch, positions, parents[places], places)
        for place in new:
            self._visit_new(int(parents[place]), children[place])

    def _visit_old(self, batch: Batch, positions: Integers, parents: Integers, places: Integers) -> None:
        """They are queued by their `places`, and not by address, so that ties between routes always fall alike."""
        lengths = np.zeros(len(positions), np.int64)
        is_queued, hides = np.zeros((2, len(positions)), bool)
        for kind, group in batch.by_class(self._reader):
            if kind.is_ours:
                continue
            if (
                self._phase is not _Phase.PLUMBING
                and kind.holds_others
                and self._is_plumbing(type(batch.objects[group[0]]))
            ):
                self._plumbing += batch.objects[group].tolist()
                continue
            if kind.length:
                lengths[group] = batch.lengths(kind, group)
            if kind.family is Family.CLASS:
                is_queued[group] = list(map(self._enters_class, parents[group].tolist(), batch.objects[group]))
            elif kind.holds_others:
                is_queued[group] = True
            if kind.family in HIDES_REFERENCES:
                hides[group] = True
        self.large += batch.objects[lengths >= LARGE_LENGTH].tolist()
        sized = np.flatnonzero(lengths)
        grown = sized[lengths[sized] > self._census.lengths_at(positions[sized])]
        grown = grown[order_of(places[grown])]
        for parent, child in zip(parents[grown].tolist(), batch.objects[grown], strict=True):
            if id(self._reader.kind(child).base) in _IMMUTABLE:
                self._note_entrance(parent, child)
            else:
                self._grown.append((parent, child))
        queued = np.flatnonzero(is_queued)
        queued = queued[order_of(places[queued])]
        first = len(self._tree)
        self._tree.extend(batch.objects[queued].tolist(), parents[queued])
        for number in np.flatnonzero(hides[queued]).tolist():
            self._note_hidden(first + number)

    def _visit_new(self, parent: int, child: object) -> None:
        if self._reader.kind(child).is_ours:
            return
        # From 3.11 an instance gets its __dict__ when it is first asked for, as by an earlier survey.
        is_own_dict = type(child) is dict and self._is_old(parent) and attributes(self._tree.objects[parent]) is child
        if not is_own_dict or self._census.lacks(self._reader.all_held(child)).any():
            self._note_entrance(parent, child)
        if id(type(child)) in _FIXED_SIZE or id(child) in self._seen_new:
            return
        self._seen_new.add(id(child))
        if self._phase is _Phase.NEW or is_own_dict:
            self._note_hidden(self._tree.add(child, parent))
        else:
            self._new.append((parent, child))

    def _note_entrance(self, parent: int, child: object) -> None:
        if self._is_old(parent):
            self._entrances.append((parent, child))

    def _is_old(self, number: int) -> bool:
        return number in self._tree.roots or id(self._tree.objects[number]) not in self._seen_new

    def _enters_class(self, parent: int, cls: type) -> bool:
        """If not, it is put off."""
        if self._phase is not _Phase.PLUMBING and class_module(cls).startswith(_PLUMBING) and self._is_plumbing(cls):
            self._plumbing.append(cls)
        elif self._phase is _Phase.USER and not is_users_class(cls):
            self._library_classes.append((parent, cls))
        else:
            return True
        return False

    def _is_plumbing(self, cls: type) -> bool:
        if id(cls) not in self._plumbing_classes:
            modules = [class_module(base) for base in mro(cls)]
            found = any(name.startswith(_PLUMBING) and not name.startswith(_USERS_WIDGETS) for name in modules)
            self._plumbing_classes[id(cls)] = found
        return self._plumbing_classes[id(cls)]

    def routes(self) -> Iterator[Route]:
        grown, entrances = (
            [
                (parent, child)
                for parent, child in held
                if not self._reader.is_part_of(self._tree.objects[parent], child)
            ]
            for held in (self._grown, self._entrances)
        )
        router = Router(self._reader, self._census, self._tree, chain(grown, entrances))
        yield from map(Route, self._grown_roots)
        yield from (router.route_to_child(parent, child) for parent, child in grown)
        whole: set[int] = set()
        for parent, child in entrances:
            if parent in whole:
                continue
            # A container is one holder, but each variable or attribute in a namespace is its own.
            if self._reader.is_container(self._tree.objects[parent]) and not _is_namespace(router.route(parent)):
                whole.add(parent)
                yield router.route(parent)
            elif id(type(child)) not in _FIXED_SIZE:
                yield router.route_to_child(parent, child)


def _is_namespace(route: Route) -> bool:
    return not route.steps or route.steps[-1] in (OWN_DICT, Step(Via.ATTRIBUTE, "__globals__"))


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
