"""What the nodes of a snapshot are called and what they are, as plain values. Naming is costly, so it is done late."""

import sys
import weakref
from collections.abc import Iterator, Sequence
from itertools import pairwise
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

import numpy as np
import objgraph

from leakmagic.heap import labels, walk
from leakmagic.heap.graph import Integers
from leakmagic.heap.handle import Handle, handles_along
from leakmagic.heap.kinds import Family, Trait
from leakmagic.heap.links import LONGEST_LINK, NAMED_VIAS, OWN_DICT, Step, Via, bare_links, links
from leakmagic.heap.packages import package_of, with_version
from leakmagic.heap.paths import Path, excerpt
from leakmagic.heap.roots import Root, Tier
from leakmagic.heap.snapshot import Snapshot
from leakmagic.report import Box
from leakmagic.runtime.classes import attributes, class_module, class_name, mro
from leakmagic.runtime.interpreter import referents, struct_words
from leakmagic.runtime.origin import is_library, is_users_class, is_users_module

# Of a longer path, only the ends can be shown.
_NAMED_AT_EACH_END = 60
_SKIPPED = Step(Via.UNNAMED, ("…", 0))
LAST_ENTRIES = 4
"""So many of the latest entries or tensors stand for all that a holder keeps."""
_MOST_STRUCTS = 200
_TABLES = frozenset(map(id, (dict, tuple, CellType)))


class Route(NamedTuple):
    """A path, with the node that it has reached after each step."""

    path: Path
    nodes: list[int]
    is_users: bool = True

    def stops(self) -> list[tuple[str, int]]:
        """Return the root's name and each reference, with the node that it leads to."""
        return [(text.removeprefix(" → "), self.nodes[taken]) for text, taken in self.path.segments()]


class Entry(NamedTuple):
    """An entry of a container. A small one is no node."""

    step: Step
    node: int | None
    name: str = ""
    size: int = 0


def type_counts(objects: Sequence[object], most: int) -> list[tuple[str, int]]:
    """Return objgraph's table of the commonest classes.

    It asks each class for its name, which a metaclass could answer, so classes with a metaclass are left out.
    """
    return list(objgraph.most_common_types(most, objects, filter=lambda obj: type(type(obj)) is type))


def spell_root(root: Root) -> str:
    is_spellable = root.scope is None or root.code or root.name.isidentifier()
    return root.name if is_spellable else f"globals()[{excerpt(root.name)!r}]"


class Names:
    """Reads the objects of one snapshot for those who only have its numbers."""

    def __init__(self, snapshot: Snapshot, cell_names: labels.CellNames) -> None:
        self.snapshot, self._cell_names = snapshot, cell_names
        self._reader, self._objects = snapshot.reader, snapshot.objects

    def name(self, node: int) -> str:
        return labels.short_name(self._reader, self._objects[node])

    def describe(self, node: int, size: int = 0) -> Box:
        return labels.describe(self._reader, self._cell_names, self._objects[node], size)

    def describe_object(self, obj: object) -> Box:
        """Return a box for any object, node or not. Its size includes all its data, whoever else shares that."""
        size = walk.measure(self._reader.kind(obj).rule, obj)[1]
        if storages := self.sharers(obj):
            storages += np.flatnonzero(np.isin(self.snapshot.nodes["parent"], storages)).tolist()
            size = sum(self.data_bytes(node) for node in storages if self.snapshot.family(node) is Family.STORAGE)
        return labels.describe(self._reader, self._cell_names, obj, size)

    def sharers(self, obj: object) -> list[int]:
        """Return the storages through which others can keep a tensor's memory."""
        adapter = self._reader.kind(obj).adapter
        found = (self.snapshot.find(id(storage)) for storage in (adapter.sharers(obj) if adapter else ()))
        return [node for node in found if node is not None]

    def entry_noun(self, node: int) -> str:
        return labels.entry_noun(self._reader, self._objects[node])

    def classes(self, nodes: Sequence[int]) -> frozenset[str]:
        """Return the nodes' classes and their bases, as `module.name`."""
        bases = (cls for node in nodes for cls in mro(type(self._objects[node])))
        return frozenset(f"{class_module(cls)}.{class_name(cls)}" for cls in bases)

    def modules(self, nodes: Sequence[int]) -> frozenset[str]:
        """Return the modules that define the nodes: a function's own, and those of any other's class and bases."""
        objects = [self._objects[node] for node in nodes]
        of_functions = (obj.__module__ for obj in objects if type(obj) is FunctionType)
        of_classes = (class_module(cls) for obj in objects for cls in mro(type(obj)))
        return frozenset(name for name in (*of_functions, *of_classes) if type(name) is str)

    def traits(self, node: int) -> set[Trait]:
        return self._reader.traits(self._objects[node])

    def has_opaque(self, nodes: Integers, least: int = 1) -> bool:
        """Return whether some of the nodes may own memory that we cannot weigh.

        The last instance of each class that has `least` instances is asked.
        """
        kinds = self.snapshot.nodes["kind"][nodes[::-1]]
        _, lasts, counts = np.unique(kinds, return_index=True, return_counts=True)
        examples = nodes[::-1][lasts[counts >= least]].tolist()
        examples += nodes[self.snapshot.are(nodes, Family.TENSOR)][-LAST_ENTRIES:].tolist()
        # An array that is made from a tensor makes the tensor's own storage look foreign.
        parents = self.snapshot.nodes["parent"]
        examples = [
            node
            for node in examples
            if parents[node] < 0
            or self.snapshot.family(parents[node]) is not Family.ARRAY
            or self.snapshot.family(node) is not Family.TENSOR
        ]
        return any(Trait.OPAQUE in self.traits(node) for node in examples)

    def find_untraversed_c_owner(self, node: int, among: Integers) -> int | None:
        """Return an extension's object whose C struct points to this node without showing that to the collector."""
        wanted = self._objects[node]
        for other in among[self.snapshot.are(among, Family.OTHER)][:_MOST_STRUCTS].tolist():
            obj = self._objects[other]
            is_suspect = other != node and Trait.OPAQUE in self.traits(other)
            if is_suspect and id(wanted) in struct_words(obj) and id(wanted) not in map(id, referents(obj)):
                return int(other)
        return None

    def library(self, node: int) -> str:
        """Return the installed library that the node's class is from, with its version."""
        package = package_of(type(self._objects[node]))
        return package and with_version(package)

    def data_bytes(self, storage: int) -> int:
        return int(self.snapshot.nodes["size"][storage]) - self._reader.kind(self._objects[storage]).layout.extra

    def element_bytes(self, node: int) -> int:
        adapter = self._reader.kind(self._objects[node]).adapter
        return adapter.element_bytes(self._objects[node]) if adapter else 0

    def shape(self, node: int) -> tuple[int, ...]:
        adapter = self._reader.kind(self._objects[node]).adapter
        return adapter.shape(self._objects[node]) if adapter else ()

    def spell(self, node: int) -> str:
        """Return a tensor's or an array's dtype and shape."""
        adapter = self._reader.kind(self._objects[node]).adapter
        return adapter.spell(self._objects[node]) if adapter else ""

    def node_number(self, node: int) -> int | None:
        adapter = self._reader.kind(self._objects[node]).adapter
        return adapter.node_number(self._objects[node]) if adapter else None

    def type_counts(self, nodes: Integers, most: int) -> list[tuple[str, int]]:
        return type_counts([self._objects[node] for node in nodes.tolist()], most)

    def weak_targets(self, nodes: Integers) -> list[int]:
        """Return the addresses that these weak references lead to."""
        return [id(weakref.ref.__call__(self._objects[node])) for node in nodes.tolist()]

    def code(self, node: int) -> CodeType | None:
        """Return the code of a function, a method or a frame."""
        obj, family = self._objects[node], self.snapshot.family(node)
        function = obj.__func__ if family is Family.METHOD else obj
        return obj.f_code if family is Family.FRAME else function.__code__ if type(function) is FunctionType else None

    def is_users(self, node: int) -> bool:
        """Return whether the user wrote the node's code or its class."""
        code = self.code(node)
        return not is_library(code.co_filename) if code else is_users_class(type(self._objects[node]))

    def is_users_class(self, cls: int) -> bool:
        return is_users_class(self._objects[cls])

    def is_built_in(self, node: int) -> bool:
        return class_module(type(self._objects[node])) in ("builtins", "collections")

    def class_files(self, node: int) -> tuple[str, ...]:
        modules = (sys.modules.get(class_module(cls)) for cls in mro(type(self._objects[node])))
        return tuple(name for module in modules if type(name := attributes(module).get("__file__")) is str)

    def has_attribute(self, node: int, name: str) -> bool:
        return name in attributes(self._objects[node])

    def handles(self, stops: Sequence[tuple[str, int]]) -> list[Handle]:
        """Return a handle for each stop.

        A handle must start at a root, so the way from C code is put first if need be.
        """
        lead = list(stops[:1])
        if stops and stops[0][1] in self.snapshot.spans.get(Tier.UNNAMED, ()):
            lead = self.route(stops[0][1]).stops()
        objects = [(text, self._objects[node]) for text, node in (*lead, *stops[1:])]
        return handles_along(self._reader, objects)[len(lead) - 1 :]

    def steps_to(self, node: int, others: Sequence[int]) -> dict[int, Step]:
        """Return the best name by which a node refers to each of the others, for those that have one."""
        wanted, steps = {id(self._objects[other]): other for other in others}, {}
        for step, child in links(self._reader, self._objects[node]):
            if (other := wanted.pop(id(child), None)) is not None:
                steps[other] = step
                if not wanted:
                    break
        return steps

    def is_seen_through(self, node: int, step: Step | None) -> bool:
        """Return whether source code names what the node holds and not the node, as with an instance's dict."""
        return step in (OWN_DICT, Step(Via.ATTRIBUTE, "__closure__")) or type(self._objects[node]) is CellType

    def steps_along(self, nodes: Sequence[int]) -> Iterator[tuple[Step, int]]:
        """Yield the steps along nodes of which each holds the next, with the node that each step reaches.

        An attribute's name is preferred to an entry in an instance's dict.
        """
        at = 0
        while at < len(nodes) - 1:
            if _NAMED_AT_EACH_END <= at < len(nodes) - 2 * _NAMED_AT_EACH_END:
                at = len(nodes) - _NAMED_AT_EACH_END
                yield _SKIPPED, nodes[at]
            ahead = nodes[at + 1 : at + 1 + LONGEST_LINK]
            passes = [id(type(self._objects[later])) in _TABLES for later in ahead]
            is_plain = self._reader.is_container(self._objects[nodes[at]]) and not attributes(self._objects[nodes[at]])
            ahead = ahead[: 1 if is_plain else [*passes, False].index(False) + 1]
            steps = self.steps_to(nodes[at], ahead)
            named = [n for n, later in enumerate(ahead) if later in steps and steps[later].via in NAMED_VIAS]
            jump = max(named, default=0)
            # Another thread may have dropped the reference since the walk.
            yield steps.get(ahead[jump], Step(Via.MEMBER)), ahead[jump]
            at += jump + 1

    def route(self, node: int) -> Route:
        """Return the route by which the walk reached the node."""
        nodes = self.snapshot.lineage(node)
        root = self.snapshot.roots[nodes[0]]
        if root.tier > Tier.FRAME:  # a name that the cell gives to a library's object is the better known
            names = {id(alias.value): alias for alias in self.snapshot.aliases if alias.tier is Tier.REBOUND}
            for at in reversed(range(len(nodes))):
                if id(self._objects[nodes[at]]) in names:
                    return self.route_from(names[id(self._objects[nodes[at]])], nodes[at:])
        return self.route_from(root, nodes)

    def root_name(self, root: Root) -> str:
        """Return the text with which a path from this root starts."""
        if root.tier is Tier.UNNAMED:
            return f"(unnamed {labels.short_name(self._reader, root.value)})"
        return spell_root(root)

    def route_from(self, root: Root, nodes: Sequence[int]) -> Route:
        pairs = list(self.steps_along(nodes))
        steps = [step for step, _ in pairs]
        if root.is_namespace and steps and steps[0].via is Via.KEY:
            steps[0] = Step(Via.ATTRIBUTE, str(steps[0].key))
        name = self.root_name(root)
        is_users = root.tier in (Tier.USER, Tier.FRAME, Tier.REBOUND, Tier.SHOWN) or (
            root.is_namespace and is_users_module(name)
        )
        # A library's function, such as `fit`, may be all that holds the user's own object.
        is_users |= root.code is not None and any(is_users_class(type(self._objects[node])) for node in nodes[-3:])
        return Route(Path(name, tuple(steps)), [nodes[0], *(node for _, node in pairs)], is_users)

    def as_written(self, route: Route, path: Path) -> Path:
        """Return the path as the code that can change it spells it: `history` for `train() → local 'history'`."""
        inner = [at for at, step in enumerate(path.steps) if step.via in (Via.LOCAL, Via.CLOSURE)]
        if inner:
            return Path(path.steps[inner[-1]].key, path.steps[inner[-1] + 1 :])
        root = self.snapshot.roots.get(route.nodes[0])
        return path._replace(root=root.variable) if root and root.code else path

    def open_dicts(self, node: int) -> bool:
        """Give the objects on the node's path their `__dict__`, as naming will.

        Return whether that changes signatures.
        """
        objects = [self._objects[ancestor] for ancestor in self.snapshot.lineage(node)[-_NAMED_AT_EACH_END:]]
        before = [(obj, list(map(id, referents(obj)))) for obj in objects if self._reader.kind(obj).rule.dict_at]
        for obj, _ in before:
            attributes(obj)
        return any(list(map(id, referents(obj))) != held for obj, held in before)

    def bare_steps(self, nodes: Sequence[int]) -> list[Step]:
        """Return one step for each reference along the nodes, for `links.follow`."""
        objects = [self._objects[node] for node in nodes]
        found = (
            next((step for step, child in bare_links(self._reader, holder) if child is held), Step(Via.MEMBER))
            for holder, held in pairwise(objects)
        )
        return list(found)

    def entries(self, container: int, children: Integers) -> Iterator[Entry]:
        """Yield the container's entries that are among `children`, and its last few in any case, the last first."""
        obj, family = self._objects[container], self.snapshot.family(container)
        by_address = dict(zip(self.snapshot.addresses[children].tolist(), children.tolist(), strict=True))
        entries = self._reader.entries(obj)[::-1]
        is_ordered = family in (Family.LIST, Family.TUPLE, Family.DEQUE, Family.ARRAY)
        for back, entry in enumerate(entries + (list(dict.keys(obj))[::-1] if family is Family.DICT else []), 1):
            node = by_address.pop(id(entry), None)
            if node is not None or back <= LAST_ENTRIES:
                step = Step(Via.INDEX, -back) if is_ordered else Step(Via.MEMBER)
                size = 0 if node is not None else walk.measure(self._reader.kind(entry).rule, entry)[1]
                yield Entry(step, node, labels.short_name(self._reader, entry), size)
