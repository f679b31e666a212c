"""The part of a snapshot that one holder answers for."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from leakmagic.heap.graph import Adjacency, Integers, nearest, owners, positions, search, totals_below
from leakmagic.heap.kinds import Family
from leakmagic.heap.roots import Tier
from leakmagic.heap.snapshot import Snapshot


class Region:
    """Some nodes, numbered by their positions here, with what hangs below each in the walk's tree."""

    def __init__(self, snapshot: Snapshot, nodes: Integers, anchors: Sequence[int] = ()) -> None:
        self.snapshot, self.nodes = snapshot, nodes
        self.rows = snapshot.nodes[nodes]
        self.parents = positions(nodes, self.rows["parent"])
        self.is_member = np.isin(self.rows["signature"], anchors) if anchors else self.parents < 0
        """The holders themselves."""

    @property
    def members(self) -> Integers:
        """The holders themselves, as nodes of the snapshot."""
        return self.nodes[self.is_member]

    def position(self, node: int) -> int:
        return int(self.nodes.searchsorted(node))

    def are(self, *families: Family) -> Integers:
        return np.asarray(self.snapshot.are(self.nodes, *families))

    @cached_property
    def weights(self) -> Integers:
        return totals_below(self.parents, self.rows["size"])

    @cached_property
    def objects(self) -> Integers:
        return totals_below(self.parents, ~self.are(Family.STORAGE))

    @cached_property
    def graph_nodes(self) -> Integers:
        return totals_below(self.parents, self.are(Family.NODE))

    @cached_property
    def children(self) -> Adjacency:
        below = np.flatnonzero(self.parents >= 0)
        return Adjacency(len(self.nodes), self.parents[below], below)

    @cached_property
    def incoming(self) -> tuple[Integers, Integers]:
        """The edges into the region, as `Snapshot.edges_into` gives them."""
        return self.snapshot.edges_into(self.nodes)

    @cached_property
    def inner_edges(self) -> tuple[Integers, Integers]:
        """The sources and the targets of the edges within the region."""
        sources = positions(self.nodes, self.incoming[0])
        return sources[sources >= 0], self.incoming[1][sources >= 0]

    @cached_property
    def edges(self) -> Adjacency:
        """All the edges within the region, and not only the tree's."""
        return Adjacency(len(self.nodes), *self.inner_edges)

    def from_node(self, node: int) -> "Region":
        """Return what one node reaches in the region, as a tree from there."""
        before = search(self.edges, [self.position(node)])
        reached = np.array(sorted(before))
        region = Region(self.snapshot, self.nodes[reached])
        region.parents = positions(
            reached, np.array([before[at] if before[at] != at else -1 for at in reached.tolist()])
        )
        return region

    def bytes_by_device(self) -> Counter[str]:
        by_device = Counter[str]()
        for kind, size in enumerate(np.bincount(self.rows["kind"], self.rows["size"]).tolist()):
            by_device[self.snapshot.reader.types[kind].device] += int(size)
        return +by_device

    def member_weights(self) -> Integers:
        """Return the bytes under each holder that are under no nearer holder."""
        holders = nearest(self.parents, self.is_member)
        return np.bincount(holders[holders >= 0], self.rows["size"][holders >= 0], len(holders))[self.is_member].astype(
            np.int64
        )


def tier_region(snapshot: Snapshot, tier: Tier) -> Region:
    """Return a tier's nodes, without the list in which we hand the walk what is uncollected."""
    span = snapshot.spans[tier]
    start = span.start + 1 if tier is Tier.UNCOLLECTED else span.start
    return Region(snapshot, np.arange(start, span.stop))


def regions(snapshot: Snapshot, holders: Sequence[Sequence[int]]) -> list[Region]:
    """Return for each list of anchors the nodes whose signatures lie under those, and under no nearer anchor."""
    if not holders:
        return []
    key = tuple(map(tuple, holders))
    if key not in snapshot.remembered:
        snapshot.remembered[key] = _owned(snapshot, holders)
    return [Region(snapshot, nodes, anchors) for nodes, anchors in zip(snapshot.remembered[key], holders, strict=True)]


def _owned(snapshot: Snapshot, holders: Sequence[Sequence[int]]) -> list[Integers]:
    numbers = owners(snapshot.totals.table["parent"], holders).take(snapshot.nodes["signature"])
    owned = np.flatnonzero(numbers >= 0)
    return [owned[numbers[owned] == number] for number in range(len(holders))]
