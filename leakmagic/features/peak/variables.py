"""What the user's variables alone keep alive."""

from collections import Counter, defaultdict
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from leakmagic.heap.graph import Integers, positions
from leakmagic.heap.kinds import Family
from leakmagic.heap.reach import reached_by
from leakmagic.heap.roots import Tier
from leakmagic.heap.snapshot import Snapshot

_USERS = (Tier.USER, Tier.REBOUND, Tier.FRAME)
_MOST_TOGETHER = 4
_OTHERS = 1


class Variable(NamedTuple):
    """A global, or a local of a function."""

    name: str
    code: CodeType | None = None
    is_rebound: bool = False
    """Each run assigns it before it reads it."""


Shares = dict[frozenset[Variable], Counter[str]]
"""The bytes by device that just these variables hold."""


def shares(snapshot: Snapshot, sizes: Any) -> Shares:
    """Return the bytes that each small set of the user's variables alone keeps alive.

    Plain objects of one signature share one fate here. That is quick, and can only understate.
    """
    nodes, table = snapshot.nodes, snapshot.totals.table
    apart = np.flatnonzero(snapshot.are(slice(None), Family.TENSOR, Family.STORAGE, Family.NODE, Family.ARRAY))
    vertices, count = nodes["signature"].astype(np.int64), len(table) + len(apart)
    vertices[apart] = np.arange(len(table), count)
    roots = [root for root in (*snapshot.roots.values(), *snapshot.aliases) if root.tier is not Tier.SHELL]
    ends = np.concatenate([snapshot.targets, np.array([id(root.value) for root in roots], np.uint64)])
    reached = _vertices_at(snapshot, vertices, ends)

    variables: dict[Variable, int] = {}
    starts: dict[int, int] = defaultdict(int)
    for root, vertex in zip(roots, reached[len(snapshot.targets) :].tolist(), strict=True):
        variable = Variable(root.variable or root.name, root.code, root.tier is Tier.REBOUND)
        is_users = root.tier in _USERS and (root.code is not None or root.scope is not None)
        starts[vertex] |= variables.setdefault(variable, 2 << len(variables)) if is_users else _OTHERS
    starts.pop(-1, None)

    parents = nodes["parent"]
    near = np.flatnonzero((parents >= 0) & ((vertices >= len(table)) | (vertices[parents] >= len(table))))
    borrowed = vertices[np.array(list(snapshot.borrowed.items()), np.int64).reshape(-1, 2)]
    tails = np.concatenate([table["parent"], vertices[parents[near]], vertices[snapshot.sources], borrowed[:, 0]])
    heads = np.concatenate([table["target"], vertices[near], reached[: len(snapshot.targets)], borrowed[:, 1]])
    edges = np.unique((tails * count + heads)[(tails >= 0) & (heads >= 0)])
    groups, masks = reached_by(np.full(count, -1), edges // count, edges % count, starts)

    weights, found = np.bincount(vertices, sizes, count), defaultdict[int, Counter[str]](Counter)
    devices = ["cpu"] * len(table) + [snapshot.reader.types[kind].device for kind in nodes["kind"][apart].tolist()]
    for vertex in np.flatnonzero(weights).tolist():
        found[masks[groups[vertex]]][devices[vertex]] += int(weights[vertex])
    return {
        frozenset(variable for variable, bit in variables.items() if bit & mask): by_device
        for mask, by_device in found.items()
        if not mask & _OTHERS and 0 < mask.bit_count() <= _MOST_TOGETHER
    }


def _vertices_at(snapshot: Snapshot, vertices: Integers, addresses: Any) -> Integers:
    """Return the vertex at each address, or -1 if it is no node's. The nodes are many, so the addresses are sorted."""
    wanted, inverse = np.unique(addresses.view(np.int64), return_inverse=True)
    indices, found = positions(wanted, snapshot.addresses.view(np.int64)), np.full(len(wanted), -1)
    found[indices[indices >= 0]] = vertices[indices >= 0]
    return found[inverse]
