"""What stays reachable once some edges are cut."""

import numpy as np

from leakmagic.analysis.graph import Adjacency, Integers, components, nearest


def origins(count: int, sources: Integers, targets: Integers, starts: Integers) -> Integers:
    """For each vertex, a start that reaches it; -1 if none does."""
    # A vertex with one way in shares the fate of its parent. Most have one, so the search is over the few others.
    parents = np.full(count, -1)
    is_lone = (np.bincount(targets, minlength=count)[targets] == 1) & (sources < targets)
    parents[targets[is_lone]] = sources[is_lone]
    parents[starts] = -1
    heads, is_between = nearest(parents, parents < 0), parents[targets] < 0
    tails = heads[sources[is_between]]
    edges, found = Adjacency(count, tails, targets[is_between]), np.full(count, -1)
    found[starts] = starts
    order = np.intersect1d(starts, tails).tolist()
    for vertex in order:
        for child in edges[vertex]:
            if found.item(child) < 0:
                found[child] = found.item(vertex)
                order.append(child)
    return np.asarray(found[heads])


def rings(count: int, sources: Integers, targets: Integers) -> Integers:
    """For each vertex, a number that it shares with just those on a ring with it; -1 if it is on none."""
    edges = Adjacency(count, sources, targets)
    numbers = np.array(components([edges[vertex] for vertex in range(count)]), np.int64)
    is_ring = np.bincount(numbers[sources][numbers[sources] == numbers[targets]], minlength=count) > 0
    return np.where(is_ring[numbers], numbers, -1)
