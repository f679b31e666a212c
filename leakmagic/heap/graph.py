"""Trees and graphs over numbers. Nothing here recurses, since a heap can be a million objects deep."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.ma  # `np.unique` would import it between two runs, and the heap would grow
from numpy.typing import NDArray

Integers = NDArray[np.signedinteger[Any]]


def positions(ordered: Integers, values: Integers) -> Integers:
    """Return the position of each value in a sorted array, or -1 where it is not there."""
    found = ordered.searchsorted(values)
    return np.where(np.append(ordered, -2)[found] == values, found, -1)


def nearest(parents: Integers, is_marked: Any) -> Integers:
    """Return for each vertex of a forest itself or its nearest ancestor that is marked, or else -1."""
    found = np.where(is_marked, np.arange(len(parents), dtype=parents.dtype), parents)
    pending = np.flatnonzero(~is_marked & (found >= 0))
    while len(pending := pending[~is_marked[found[pending]]]):
        found[pending] = found[found[pending]]
        pending = pending[found[pending] >= 0]
    return found


def owners(parents: Integers, groups: Sequence[Sequence[int]]) -> Integers:
    """Return for each vertex of a shallow forest the group of its nearest ancestor that is in one, or else -1."""
    numbers = np.full(len(parents) + 1, -1, np.int8)
    for number, vertices in enumerate(groups):
        numbers[list(vertices)] = number
    pending = np.flatnonzero(numbers[:-1] < 0)
    above = parents[pending]
    while (found := numbers.take(above)).max(initial=-1) >= 0:
        numbers[pending[found >= 0]] = found[found >= 0]
        pending, above = pending[found < 0], above[found < 0]
    return numbers[:-1]


def totals_below(parents: Integers, values: Any) -> Integers:
    """Return for each vertex of a forest the sum over it and all below it. Each pass doubles the depth summed."""
    totals, jumps = values.astype(np.float64), parents.copy()
    pending = np.flatnonzero(jumps >= 0)
    while len(pending):
        totals += np.bincount(jumps[pending], totals[pending], len(totals))
        jumps[pending] = jumps[jumps[pending]]
        pending = pending[jumps[pending] >= 0]
    return np.asarray(totals, np.int64)


class Adjacency(Sequence[list[int]]):
    """For each vertex, where its edges lead."""

    def __init__(self, count: int, sources: Integers, targets: Integers) -> None:
        self._targets = targets[sources.argsort(kind="stable")]
        self._ends = np.concatenate([[0], np.bincount(sources, minlength=count).cumsum()])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, vertex: Any) -> Any:
        return self._targets[self._ends.item(vertex) : self._ends.item(vertex + 1)].tolist()


def search(
    edges: Sequence[Sequence[int]] | Mapping[int, Sequence[int]], starts: Iterable[int], avoiding: Collection[int] = ()
) -> dict[int, int]:
    """Return each vertex that `starts` reach, with the one before it on a shortest way. A start has itself."""
    before = {start: start for start in starts}
    order = list(before)
    for vertex in order:
        for child in () if vertex in avoiding else edges[vertex]:
            if child not in before:
                before[child] = vertex
                order.append(child)
    return before


def trail(before: dict[int, int], vertex: int) -> list[int]:
    """Return the way from a start of `search` to `vertex`."""
    vertices = [vertex]
    while before[vertices[-1]] != vertices[-1]:
        vertices.append(before[vertices[-1]])
    return vertices[::-1]


def dominators(parents: Integers, sources: Integers, targets: Integers) -> Integers:
    """Return for each vertex the nearest through which all paths to it lead, or -1 if there is none.

    `parents` is a spanning forest. The other edges may come from outside it, which is -1 too.
    """
    is_other = parents[targets] != sources
    sources, targets = sources[is_other], targets[is_other]
    # Only what lies on the way to such an edge needs the search. In most heaps that is a small part.
    touched = np.bincount(np.concatenate([sources[sources >= 0], targets]), minlength=len(parents))
    core = np.flatnonzero(totals_below(parents, touched))
    number = np.zeros(len(parents) + 1, np.int64)  # the outside is 0, and index -1
    number[core] = np.arange(1, len(core) + 1)
    tails, heads = number[np.concatenate([parents[core], sources])], number[np.concatenate([core, targets])]
    count = len(core) + 1
    found = parents.copy()
    found[core] = np.append(-1, core)[
        _lengauer_tarjan(Adjacency(count, tails, heads), Adjacency(count, heads, tails))[1:]
    ]
    return found


def _lengauer_tarjan(forward: Adjacency, backward: Adjacency) -> list[int]:
    """Return the immediate dominators from vertex 0, which must reach all the others."""
    count = len(forward)
    semi, parent, order = [-1] * count, [0] * count, list[int]()
    stack = [(0, 0)]
    while stack:
        vertex, above = stack.pop()
        if semi[vertex] < 0:
            semi[vertex], parent[vertex] = len(order), above
            order.append(vertex)
            stack += [(child, vertex) for child in forward[vertex] if semi[child] < 0]
    ancestor, best, dominator = [-1] * count, list(range(count)), [0] * count
    buckets: dict[int, list[int]] = {}

    def lowest(vertex: int) -> int:
        path = [vertex]
        while ancestor[path[-1]] >= 0 and ancestor[ancestor[path[-1]]] >= 0:
            path.append(ancestor[path[-1]])
        for step in path[-2::-1]:
            if semi[best[ancestor[step]]] < semi[best[step]]:
                best[step] = best[ancestor[step]]
            ancestor[step] = ancestor[ancestor[step]]
        return best[vertex]

    for vertex in order[:0:-1]:
        semi[vertex] = min(semi[vertex], *(semi[lowest(predecessor)] for predecessor in backward[vertex]))
        buckets.setdefault(order[semi[vertex]], []).append(vertex)
        ancestor[vertex] = parent[vertex]
        for waiting in buckets.pop(parent[vertex], ()):
            dominator[waiting] = low if semi[low := lowest(waiting)] < semi[waiting] else parent[vertex]
    for vertex in order[1:]:
        if dominator[vertex] != order[semi[vertex]]:
            dominator[vertex] = dominator[dominator[vertex]]
    return dominator


def components(edges: Sequence[Sequence[int]]) -> list[int]:
    """Return for each vertex a number that it shares with just those on a ring with it (Tarjan's algorithm)."""
    order, low, component = [-1] * len(edges), [0] * len(edges), [-1] * len(edges)
    unassigned: list[int] = []
    clock = 0
    for start in range(len(edges)):
        path = [(start, iter(edges[start]))] if order[start] < 0 else []
        while path:
            vertex, children = path[-1]
            if order[vertex] < 0:
                order[vertex] = low[vertex] = clock = clock + 1
                unassigned.append(vertex)
            for child in children:
                if order[child] < 0:
                    path.append((child, iter(edges[child])))
                    break
                if component[child] < 0:
                    low[vertex] = min(low[vertex], order[child])
            else:
                path.pop()
                if path:
                    low[path[-1][0]] = min(low[path[-1][0]], low[vertex])
                while low[vertex] == order[vertex] and component[vertex] < 0:
                    component[unassigned.pop()] = vertex
    return component
