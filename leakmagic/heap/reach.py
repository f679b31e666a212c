"""What stays reachable once some edges are cut."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from leakmagic.heap.graph import Adjacency, Integers, components, nearest, positions

_PRUNINGS = 4


def origins(count: int, sources: Integers, targets: Integers, starts: Integers) -> Integers:
    """Return for each vertex a start that reaches it, or -1 if none does."""
    parents = np.full(count, -1)
    parents[targets[sources < targets]] = sources[sources < targets]
    return _origins(parents, sources, targets, starts)


def _origins(parents: Integers, sources: Integers, targets: Integers, starts: Any) -> Integers:
    joints, above, _, tails, heads = _contracted(parents, sources, targets, starts)
    edges, found = Adjacency(len(joints), tails, heads), np.full(len(joints), -1)
    found[above[starts]] = starts
    order = np.intersect1d(above[starts], tails).tolist()
    for joint in order:
        for child in edges[joint]:
            if found.item(child) < 0:
                found[child] = found.item(joint)
                order.append(child)
    return np.asarray(found[above])


def rings(count: int, sources: Integers, targets: Integers) -> Integers:
    """Return for each vertex a number that it shares with just those on a ring with it, or -1 if it is on none."""
    edges = Adjacency(count, sources, targets)
    numbers = np.array(components([edges[vertex] for vertex in range(count)]), np.int64)
    is_ring = np.bincount(numbers[sources][numbers[sources] == numbers[targets]], minlength=count) > 0
    return np.where(is_ring[numbers], numbers, -1)


def reachable(parents: Integers, sources: Integers, targets: Integers, starts: list[int]) -> Any:
    """Return for each vertex whether `starts` reach it.

    `parents` is a forest of some of the edges, which may be repeated.
    """
    return _origins(parents, sources, targets, starts) >= 0


def reached_by(
    parents: Integers, sources: Integers, targets: Integers, starts: Mapping[int, int]
) -> tuple[Integers, list[int]]:
    """Return each vertex's mask by its number, and the masks: the bits of all the `starts` that reach a vertex.

    So a vertex is unreachable once just those are cut. The graph is given as for `reachable`.
    """
    joints, above, _, tails, heads = _contracted(parents, sources, targets, list(starts))
    edges, masks = Adjacency(len(joints), tails, heads), [starts.get(joint, 0) for joint in joints.tolist()]
    is_pending = np.bincount(tails, minlength=len(joints)) > 0
    pending, has_edges, is_queued = deque(np.flatnonzero(is_pending).tolist()), is_pending.tolist(), is_pending.tolist()
    while pending:
        tail = pending.popleft()
        is_queued[tail] = False
        for head in edges[tail]:
            if masks[tail] & ~masks[head]:
                masks[head] |= masks[tail]
                if has_edges[head] and not is_queued[head]:
                    is_queued[head] = True
                    pending.append(head)
    numbers = {mask: number for number, mask in enumerate(dict.fromkeys(masks))}
    return np.array([numbers[mask] for mask in masks], np.int64)[above], list(numbers)


def on_cycles(parents: Integers, sources: Integers, targets: Integers, is_marked: Any) -> tuple[Integers, Integers]:
    """Return at least one vertex of every cycle, and the same for the cycles through a marked vertex."""
    joints, above, ends, tails, heads = _contracted(parents, sources, targets, [])
    # Most edges only share something, and fall away in a few rounds.
    for _ in range(_PRUNINGS):
        is_kept = np.isin(tails, heads) & np.isin(heads, tails)
        ends, tails, heads = ends[is_kept], tails[is_kept], heads[is_kept]
    left = np.union1d(tails, heads)
    near, far = positions(left, tails), positions(left, heads)
    component = np.array(components(Adjacency(len(left), near, far)), np.int64)
    ends = ends[component[near] == component[far]]
    is_joint = joints[above] == np.arange(len(parents))
    return ends, ends[is_marked[nearest(parents, is_joint | is_marked)[ends]]]


def _contracted(
    parents: Integers, sources: Integers, targets: Integers, kept: Any
) -> tuple[Integers, Integers, Integers, Integers, Integers]:
    """Reduce a graph to its joints. Any other vertex has only its parent's edge, and shares its parent's fate.

    Returns the joints; each vertex's nearest joint, by its position among them; and, for the edges into joints, the
    source vertices, the sources' joints and the targets.
    """
    is_other = parents[targets] != sources
    is_joint = parents < 0
    is_joint[targets[is_other]] = is_joint[kept] = True
    joints = np.flatnonzero(is_joint)
    above, inner = positions(joints, nearest(parents, is_joint)), joints[parents[joints] >= 0]
    ends = np.concatenate([parents[inner], sources[is_other]])
    return joints, above, ends, above[ends], above[np.concatenate([inner, targets[is_other]])]
