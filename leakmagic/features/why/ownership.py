"""Which names hold each object, and what is freed as they let go, one after another."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from itertools import islice, takewhile
from operator import or_
from typing import NamedTuple

import numpy as np

from leakmagic.heap.graph import Adjacency, Integers, positions, search, trail
from leakmagic.heap.kinds import Family
from leakmagic.heap.links import Step, Via
from leakmagic.heap.names import Names, Route
from leakmagic.heap.reach import on_cycles, reached_by
from leakmagic.heap.roots import Root, Tier
from leakmagic.heap.snapshot import Snapshot
from leakmagic.runtime.interpreter import referents
from leakmagic.units import spell_bytes

# What a library or a running function reaches is its own, whoever else does: no `del` would free it. The tiers that
# hold nothing for long are walked so that their objects do not seem to be held by C code.
PASSING = (Tier.CALLED, Tier.PLUMBING, Tier.OURS)
TIERS = (Tier.LIBRARY, Tier.FRAME, Tier.SHELL, Tier.USER, *PASSING, Tier.UNNAMED, Tier.UNCOLLECTED, Tier.GARBAGE)
NOTABLE = 10_000
"""Fewer bytes than this are not worth a row or a figure."""
DATA = (Family.STORAGE, Family.ARRAY, Family.BUFFER)
GARBAGE, _FOREIGN, _HIDDEN_CYCLE, _FIRST_STATEMENT = 1, 2, 4, 8
"""The first bits of a mask. Each of the others stands for a statement."""
_DOUBTS = {
    _FOREIGN: "C code or a library holds it too",
    _HIDDEN_CYCLE: "it is held by a cycle through C code, which the collector may not see",
}
_UNNAMED_BITS = GARBAGE | _FOREIGN | _HIDDEN_CYCLE


class Statement(NamedTuple):
    """The source that makes one of the user's roots let go."""

    source: str
    is_deletion: bool = False
    """If so, `source` is only the target of a `del`, so that several can share one statement."""


class Statements(NamedTuple):
    """The statements that let go of memory in one namespace."""

    by_name: Mapping[str, Statement]
    """The statement for each of the user's roots. Roots with the same statement go together."""
    collect: str
    """The statement that runs the garbage collector."""
    cleared: Collection[int] = ()
    """The addresses of libraries' objects whose references to those roots the statements drop."""


class Freed(NamedTuple):
    """The result of one step."""

    statements: str
    groups: list[int]
    released: int
    """A mask of the holders that let go in this step."""
    needs: int
    """That mask, with the holders of earlier steps that held the same memory."""


def is_of_error(root: Root) -> bool:
    """Return whether the root is the last error, or one of that error's frames."""
    return root.tier is Tier.USER and root.is_barrier


class Ownership:
    """The nodes that no library keeps, grouped by their holders. A mask stands for a set of holders."""

    def __init__(self, names: Names, statements: Statements, asked: int | None = None) -> None:
        """Group the nodes. `asked` is a node that our own question holds, so that it looks as if C code did."""
        self._names, self._statements = names, statements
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
        self._bits = {
            statement: _FIRST_STATEMENT << number
            for number, statement in enumerate(dict.fromkeys(statements.by_name.values()))
        }

        sources, targets = self.edges_into(nodes)
        sources, parents = positions(nodes, sources), positions(nodes, snapshot.nodes["parent"][nodes])
        foreign = np.append(targets[sources < 0], nodes.searchsorted(_mistaken_for_garbage(snapshot)))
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
        """Return the root's bit in a mask, or 0 if nothing that the user can run makes it let go."""
        if root.tier is Tier.USER:
            return self._bits[self._statements.by_name[root.name]]
        return {Tier.UNCOLLECTED: GARBAGE, Tier.UNNAMED: _FOREIGN}.get(root.tier, 0)

    def names(self, mask: int) -> list[str]:
        """Return the names of the user's roots in a mask."""
        return [name for name, statement in self._statements.by_name.items() if self._bits[statement] & mask]

    def edges_into(self, nodes: Integers) -> tuple[Integers, Integers]:
        """Return the edges into these nodes, as `Snapshot.edges_into` does, but only those that last.

        It adds two sorts that the snapshot leaves out: borrowed references, and those from instances to their classes.
        """
        snapshot, span = self.snapshot, self.snapshot.spans[Tier.USER]
        sources, targets = snapshot.edges_into(nodes)
        borrowed = np.array(list(snapshot.borrowed.items()), np.int64).reshape(-1, 2).T
        holders, held = np.concatenate([np.stack(_instances(snapshot, span)), borrowed], axis=1)
        held = positions(nodes, held)
        sources, targets = np.append(sources, holders[held >= 0]), np.append(targets, held[held >= 0])
        is_cleared = np.isin(snapshot.addresses[sources], np.array(list(self._statements.cleared), np.uint64))
        lasts = ~self._is_passing[sources] & ~(is_cleared & (nodes[targets] >= span.start))
        return sources[lasts], targets[lasts]

    def route(self, node: int, mask: int) -> Route:
        """Return a route to the node from one of the holders in `mask`, or else the walk's own route."""
        if mask and not self.bit(self.snapshot.roots[self.snapshot.lineage(node)[0]]) & mask:
            sources, targets = self._edges
            onward = search(Adjacency(len(self.nodes), targets, sources), [int(self.nodes.searchsorted(node))])
            for (root, _), place in zip(self.starts, self._places, strict=True):
                if place in onward and self.bit(root) & mask:
                    return short_route(self._names, root, self.nodes[trail(onward, place)[::-1]].tolist())
        return self._names.route(node)

    def sizes(self, counted: Integers | slice = slice(None)) -> list[int]:
        """Return each group's bytes, among the nodes at these positions."""
        sizes = self.snapshot.nodes["size"][self.nodes[counted]]
        return list(map(int, np.bincount(self.groups[counted], sizes, len(self.masks))))

    def remaining(self, group: int) -> int:
        """Return the holders that have yet to let go of a group. Garbage counts only where nothing else holds it."""
        mask = self.masks[group]
        return (mask if mask == GARBAGE else mask & ~_UNNAMED_BITS) & ~self._released

    def is_nameless(self, group: int) -> bool:
        return not self.masks[group] & ~_UNNAMED_BITS

    def let_go(self, mask: int) -> Freed:
        """Suppose that these holders let go, after all the earlier steps, and return what that frees."""
        mask &= ~(self._released | _FOREIGN | _HIDDEN_CYCLE)
        groups = [group for group in range(len(self.masks)) if (left := self.remaining(group)) and not left & ~mask]
        self._released |= mask
        needs = reduce(or_, (self.masks[group] for group in groups), mask)
        if needs & _FOREIGN or not self._cyclic.isdisjoint(groups):  # C code may hide a cycle
            needs |= GARBAGE
        lines = _source_lines([statement for statement, bit in self._bits.items() if bit & mask])
        if needs & GARBAGE:
            lines.append(self._statements.collect)
        return Freed("\n".join(lines), groups, mask, needs)

    def doubts(self, freed: Freed, sizes: list[int]) -> list[str]:
        """Return clauses on what may stay in spite of the statements."""
        amounts = Counter[str]()
        for group in freed.groups:
            amounts.update({reason: sizes[group] for bit, reason in _DOUBTS.items() if self.masks[group] & bit})
        least = max(1, min(NOTABLE, sum(sizes[group] for group in freed.groups) // 2))
        return [f"{spell_bytes(size)} may stay, as {reason}" for reason, size in amounts.items() if size >= least]


def _instances(snapshot: Snapshot, span: range) -> tuple[Integers, Integers]:
    """Return the span's nodes whose classes are in it too, and those classes.

    The walk records only the first edge to each class.
    """
    nodes = np.arange(span.start, span.stop)
    classes = snapshot.find_all(map(id, map(type, islice(snapshot.objects, span.start, span.stop))))
    is_inside = (classes >= span.start) & (classes < span.stop)
    return nodes[is_inside], classes[is_inside]


def _mistaken_for_garbage(snapshot: Snapshot) -> list[int]:
    """Return the uncollected nodes that a live object holds."""
    span, found = snapshot.spans[Tier.UNCOLLECTED], list[int]()
    holders, seen = snapshot.unentered, set[int]()
    while holders:
        children = {id(child): child for child in referents(*holders) if id(child) not in seen}
        seen.update(children)
        nodes = snapshot.find_all(children).tolist()
        found += (node for node in nodes if node in span)
        # An uncollected node may lead to more that the walk has left out, and no edge goes on from there.
        holders = [child for child, node in zip(children.values(), nodes, strict=True) if node < 0 or node in span]
    return found


def _source_lines(statements: Sequence[Statement]) -> list[str]:
    """Return the statements as source, with all the deletions in one `del`, which comes first."""
    deleted = [statement.source for statement in statements if statement.is_deletion]
    others = [statement.source for statement in statements if not statement.is_deletion]
    return [f"del {', '.join(deleted)}", *others] if deleted else others


def prerequisites(freed: Freed, earlier: list[Freed]) -> str:
    """Return a clause that names the earlier rows on which this one depends, or "" if there is none."""
    rows = [str(number) for number, step in enumerate(earlier, 1) if step.released & freed.needs & ~GARBAGE]
    if not rows:
        return ""
    return f" after {'rows' if len(rows) > 1 else 'row'} {', '.join(rows)}"


def short_route(names: Names, root: Root, way: Sequence[int]) -> Route:
    """Return a route along `way`, with only the ends of each stretch of autograd nodes.

    A tensor stands for its storage.
    """
    nodes = [way[0], *takewhile(lambda node: names.snapshot.family(node) is not Family.STORAGE, way[1:])]
    in_graph = [names.snapshot.family(node) is Family.NODE for node in nodes]
    nodes = [node for at, node in enumerate(nodes) if not (0 < at < len(nodes) - 1 and all(in_graph[at - 1 : at + 2]))]
    route = names.route_from(root, nodes)
    steps = list(route.path.steps)
    for at, pair in enumerate(zip(route.nodes, route.nodes[1:], strict=False)):
        if all(names.snapshot.family(node) is Family.NODE for node in pair):
            steps[at] = Step(Via.UNNAMED, (names.name(pair[1]), 0))
    return route._replace(path=route.path._replace(steps=tuple(steps)))
