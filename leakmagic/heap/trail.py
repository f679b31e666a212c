"""Paths that can be followed again between snapshots, so that we need not hold what they lead to."""

from collections import defaultdict
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import compress
from types import CellType
from typing import Any

from leakmagic.heap.links import Step, follow
from leakmagic.heap.names import Names
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import Root
from leakmagic.runtime.interpreter import referents


class Trail:
    """A root and the steps from it. It keeps the root's scope alive or, if the root has none, its value."""

    def __init__(self, reader: Reader, root: Root, steps: Sequence[Step]) -> None:
        """Remember the path. `steps` are those of `links.bare_links`."""
        self._reader, self._name, self.steps = reader, root.variable or root.name, steps
        self._is_bound = root.scope is not None
        self._scope = root.scope if self._is_bound else root.value

    def objects(self) -> list[Any]:
        """Return the root's value, and where each step leads now. From where the path ends, they are None."""
        objects = [self._scope]
        if self._is_bound:
            objects = (
                referents(self._scope) or [None] if type(self._scope) is CellType else [self._scope.get(self._name)]
            )
        for step in self.steps:
            objects.append(None if objects[-1] is None else follow(self._reader, objects[-1], step))
        return objects


class Branches:
    """Finds some nodes of a snapshot again, without holding them: along their common path, and then by address."""

    def __init__(self, names: Names, nodes: Sequence[int]) -> None:
        """`nodes` must lie below one root."""
        snapshot, self._reader = names.snapshot, names.snapshot.reader
        parents, below, unmerged = snapshot.nodes["parent"], set(nodes), sorted(-node for node in set(nodes))
        while len(unmerged) > 1:  # a parent comes before its children, so the last node is never the common one
            if (parent := int(parents[-heappop(unmerged)])) not in below:
                below.add(parent)
                heappush(unmerged, -parent)
        common = snapshot.lineage(-unmerged[0])
        below.remove(common[-1])
        self._trail = Trail(self._reader, snapshot.roots[common[0]], names.bare_steps(common))
        self._addresses = snapshot.addresses[common].tolist()
        self._wanted, self._below = (set(snapshot.addresses[list(some)].tolist()) for some in (nodes, below))
        kinds = [self._reader.kind(snapshot.objects[node]) for node in set(parents[list(below)].tolist())]
        self._has_hidden = any(kind.rule.hidden for kind in kinds)
        kinds += (self._reader.kind(snapshot.objects[node]) for node in common)
        self.reads_libraries = any(kind.adapter for kind in kinds)
        """The way leads through a library's object, such as a tensor, so go it inside `Reader.reading`."""

    def _fork(self) -> Any:
        """Return the end of the common path. What has moved within its holder is found there by its address."""
        objects = self._trail.objects()
        if id(objects[-1]) == self._addresses[-1]:
            return objects[-1]
        holder = objects[0]
        for step, address in zip(self._trail.steps, self._addresses[1:], strict=True):
            child = None if holder is None else follow(self._reader, holder, step)
            if id(child) != address:
                child = next((other for other in referents(holder) if id(other) == address), child)
            holder = child
        return holder

    def objects(self) -> list[Any] | None:
        """Return those that are still there, or None if their common path leads elsewhere now."""
        found = level = [self._fork()]
        if id(level[0]) != self._addresses[-1]:
            return None
        if not self._below:
            return found
        left = self._below.copy()
        while left and level:
            children = referents(*level)
            if self._has_hidden:
                rules = ((self._reader.kind(holder).rule, holder) for holder in level)
                children += (child for rule, holder in rules if rule.hidden for child in rule.hidden(holder))
            by_address = dict(zip(map(id, children), children, strict=True))
            reached = left.intersection(by_address)
            left -= reached
            level = list(map(by_address.__getitem__, reached))
            found += level
        return list(compress(found, map(self._wanted.__contains__, map(id, found))))


def branches_to(names: Names, nodes: Sequence[int]) -> list[Branches]:
    """Return the ways back to these nodes, one for each root."""
    parents, root_of, by_root = names.snapshot.nodes["parent"], dict[int, int](), defaultdict(list)
    for node in nodes:
        path = [node]
        while path[-1] not in root_of and parents[path[-1]] >= 0:
            path.append(int(parents[path[-1]]))
        root_of.update(dict.fromkeys(path, root_of.get(path[-1], path[-1])))
        by_root[root_of[node]].append(node)
    return [Branches(names, below) for below in by_root.values()]
