"""Which names hold each object, and what is freed as they let go, one after another."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from itertools import takewhile
from operator import or_
from typing import NamedTuple

import numpy as np

from leakmagic.heap.graph import Adjacency, Integers, positions, search, trail
from leakmagic.heap.kinds import Family
from leakmagic.heap.links import Step, Via
from leakmagic.heap.names import Names, Route
from leakmagic.heap.reach import on_cycles, reached_by
from leakmagic.heap.roots import Root, Tier
from leakmagic.units import spell_bytes

# What a library or a running function reaches is its own, whoever else does: no `del` would free it. The tiers that
# hold nothing for long are walked so that their objects do not seem to be held by C code.
PASSING = (Tier.CALLED, Tier.PLUMBING, Tier.OURS)
TIERS = (Tier.LIBRARY, Tier.FRAME, Tier.SHELL, Tier.USER, *PASSING, Tier.UNNAMED, Tier.UNCOLLECTED, Tier.GARBAGE)
NOTABLE = 10_000
DATA = (Family.STORAGE, Family.ARRAY, Family.BUFFER)
GARBAGE, _FOREIGN, _HIDDEN_CYCLE = 1, 2, 4
"""The first bits of a mask. Each of the others stands for a statement."""
_DOUBTS = {
    _FOREIGN: "C code or a library holds it too",
    _HIDDEN_CYCLE: "it is held by a cycle through C code, which the collector may not see",
}
_UNNAMED_BITS = GARBAGE | _FOREIGN | _HIDDEN_CYCLE


class Releases(NamedTuple):
    """How to let go, in one namespace."""

    by_name: Mapping[str, str]
    """The statements for each of the user's roots. Those with the same statements go together."""
    collect: str
    cleared: Collection[int] = ()
    """The addresses of libraries' objects whose references to those roots the statements drop."""


class Freed(NamedTuple):
    """The result of one step."""

    statements: str
    groups: list[int]
    released: int
    """The holders that let go in this step."""
    needs: int
    """With those of earlier steps that held the same memory."""


def is_of_error(root: Root) -> bool:
    """Whether it is the last error, or one of that error's frames."""
    return root.tier is Tier.USER and root.is_barrier


class Shares:
    """The nodes that no library keeps, in groups: each has those with the same holders."""

    def __init__(self, names: Names, releases: Releases, asked: int | None = None) -> None:
        """`asked` is a node that the question holds, so that it looks as if C code did."""
        self._names, self._releases = names, releases
        self.snapshot = snapshot = names.snapshot
        self._is_passing = np.zeros(len(snapshot.nodes), bool)
        for tier in PASSING:
            self._is_passing[snapshot.spans[tier].start : snapshot.spans[tier].stop] = True
        first = snapshot.spans[Tier.USER].start
        self.nodes = nodes = first + np.flatnonzero(~self._is_passing[first:])
        self.starts = [
            (root, node)
            for node, root in snapshot.roots.items()
            if root.tier not in PASSING and (node != asked or root.tier <= Tier.FRAME)
        ]
        """The roots, with their nodes."""
        self.starts += [
            (root, node)
            for root in snapshot.aliases
            if root.tier in (Tier.USER, Tier.FRAME) and (node := snapshot.find(id(root.value))) is not None
        ]
        self._bits = {text: 8 << n for n, text in enumerate(dict.fromkeys(releases.by_name.values()))}

        sources, targets = self.edges_into(nodes)
        sources, parents = positions(nodes, sources), positions(nodes, snapshot.nodes["parent"][nodes])
        foreign = np.append(targets[sources < 0], nodes.searchsorted(names.mistaken_for_garbage()))
        masks: dict[int, int] = defaultdict(int, dict.fromkeys(foreign.tolist(), _FOREIGN))
        places = positions(nodes, np.array([node for _, node in self.starts], np.int64))
        for (root, _), place in zip(self.starts, places.tolist(), strict=True):
            if place >= 0:
                masks[place] |= self.bit(root)
        sources, targets = sources[sources >= 0], targets[sources >= 0]
        cyclic, hidden = on_cycles(parents, sources, targets, snapshot.are(nodes, Family.NODE, Family.ARRAY))
        for place in hidden.tolist():
            masks[place] |= _HIDDEN_CYCLE
        self.groups, self.masks = reached_by(parents, sources, targets, masks)
        """Each node's group, and each group's holders."""
        # An error is on a cycle with its cell's result, which the walk does not enter.
        of_error = places[[is_of_error(root) for root, _ in self.starts]]
        self._cyclic = set(self.groups[np.append(cyclic, of_error)].tolist())
        self._edges, self._places = (sources, targets), places.tolist()
        self._released = 0

    def bit(self, root: Root) -> int:
        if root.tier is Tier.USER:
            return self._bits[self._releases.by_name[root.name]]
        return {Tier.UNCOLLECTED: GARBAGE, Tier.UNNAMED: _FOREIGN}.get(root.tier, 0)

    def names(self, mask: int) -> list[str]:
        return [name for name, text in self._releases.by_name.items() if self._bits[text] & mask]

    def edges_into(self, nodes: Integers) -> tuple[Integers, Integers]:
        """As the snapshot's, but only those that last, and with the two sorts that it leaves out."""
        snapshot, span = self.snapshot, self.snapshot.spans[Tier.USER]
        sources, targets = snapshot.edges_into(nodes)
        borrowed = np.array(list(snapshot.borrowed.items()), np.int64).reshape(-1, 2).T
        holders, held = np.concatenate([np.stack(self._names.instances(span)), borrowed], axis=1)
        held = positions(nodes, held)
        sources, targets = np.append(sources, holders[held >= 0]), np.append(targets, held[held >= 0])
        is_cleared = np.isin(snapshot.addresses[sources], np.array(list(self._releases.cleared), np.uint64))
        lasts = ~self._is_passing[sources] & ~(is_cleared & (nodes[targets] >= span.start))
        return sources[lasts], targets[lasts]

    def route(self, node: int, mask: int) -> Route:
        """The walk's, if that is from one of these holders. Or from the first of them that leads there."""
        if mask and not self.bit(self.snapshot.roots[self.snapshot.lineage(node)[0]]) & mask:
            sources, targets = self._edges
            onward = search(Adjacency(len(self.nodes), targets, sources), [int(self.nodes.searchsorted(node))])
            for (root, _), place in zip(self.starts, self._places, strict=True):
                if place in onward and self.bit(root) & mask:
                    return short_route(self._names, root, self.nodes[trail(onward, place)[::-1]].tolist())
        return self._names.route(node)

    def sizes(self, counted: Integers | slice = slice(None)) -> list[int]:
        """Each group's bytes, among the nodes at these positions."""
        sizes = self.snapshot.nodes["size"][self.nodes[counted]]
        return list(map(int, np.bincount(self.groups[counted], sizes, len(self.masks))))

    def remaining(self, group: int) -> int:
        """The holders that have yet to let go of it. Garbage counts only where nothing else holds it."""
        mask = self.masks[group]
        return (mask if mask == GARBAGE else mask & ~_UNNAMED_BITS) & ~self._released

    def is_nameless(self, group: int) -> bool:
        return not self.masks[group] & ~_UNNAMED_BITS

    def let_go(self, mask: int) -> Freed:
        """After all the earlier steps."""
        mask &= ~(self._released | _FOREIGN | _HIDDEN_CYCLE)
        groups = [group for group in range(len(self.masks)) if (left := self.remaining(group)) and not left & ~mask]
        self._released |= mask
        needs = reduce(or_, (self.masks[group] for group in groups), mask)
        if needs & _FOREIGN or not self._cyclic.isdisjoint(groups):  # C code may hide a cycle
            needs |= GARBAGE
        statements = [text for text, bit in self._bits.items() if bit & mask]
        deleted = [text.removeprefix("del ") for text in statements if text.startswith("del ")]
        lines = [f"del {', '.join(deleted)}"] * bool(deleted) + [
            one for one in statements if not one.startswith("del ")
        ]
        return Freed("\n".join(lines + [self._releases.collect] * (needs & GARBAGE)), groups, mask, needs)

    def doubts(self, freed: Freed, sizes: list[int]) -> list[str]:
        """Clauses on what may stay in spite of the statements."""
        amounts = Counter[str]()
        for group in freed.groups:
            amounts.update({reason: sizes[group] for bit, reason in _DOUBTS.items() if self.masks[group] & bit})
        least = max(1, min(NOTABLE, sum(sizes[group] for group in freed.groups) // 2))
        return [f"{spell_bytes(size)} may stay, as {reason}" for reason, size in amounts.items() if size >= least]


def prerequisites(freed: Freed, earlier: list[Freed]) -> str:
    """A clause that names the earlier rows on which this one depends; empty if there is none."""
    rows = [str(number) for number, one in enumerate(earlier, 1) if one.released & freed.needs & ~GARBAGE]
    return f" after row{'s' * (len(rows) > 1)} {', '.join(rows)}" if rows else ""


def short_route(names: Names, root: Root, way: Sequence[int]) -> Route:
    """Of a stretch of autograd nodes, the first and the last say enough. A tensor stands for its storage."""
    nodes = [way[0], *takewhile(lambda node: names.snapshot.family(node) is not Family.STORAGE, way[1:])]
    in_graph = [names.snapshot.family(node) is Family.NODE for node in nodes]
    nodes = [node for at, node in enumerate(nodes) if not (0 < at < len(nodes) - 1 and all(in_graph[at - 1 : at + 2]))]
    route = names.route_from(root, nodes)
    steps = list(route.path.steps)
    for at, pair in enumerate(zip(route.nodes, route.nodes[1:], strict=False)):
        if all(names.snapshot.family(node) is Family.NODE for node in pair):
            steps[at] = Step(Via.UNNAMED, (names.name(pair[1]), 0))
    return route._replace(path=route.path._replace(steps=tuple(steps)))
