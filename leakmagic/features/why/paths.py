"""Every independent path that keeps an object, or the memory under it, alive."""

from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from leakmagic.explain.drawing import Drawing
from leakmagic.features.why.ownership import (
    DATA,
    NOTABLE,
    Freed,
    Ownership,
    Statements,
    is_of_error,
    prerequisites,
    short_route,
)
from leakmagic.heap.graph import Adjacency, Integers, positions, search, trail
from leakmagic.heap.kinds import Family
from leakmagic.heap.labels import SHOWN_BYTES, one_line
from leakmagic.heap.names import Names, Route
from leakmagic.heap.reach import reachable
from leakmagic.heap.roots import Root, Tier
from leakmagic.report import Box, Holding, Inventory
from leakmagic.units import plural, spell_bytes

_MOST_PATHS = 20
_NO_STATEMENT = {
    Tier.FRAME: "a running function holds it",
    Tier.LIBRARY: "a module holds it",
    Tier.SHELL: "the kernel holds it",
    Tier.UNNAMED: "C code holds it, perhaps for one of these",
}


class _Way(NamedTuple):
    """A root, and the nodes from it to a goal."""

    root: Root
    nodes: list[int]


def inventory(names: Names, statements: Statements, expression: str, target: object) -> Inventory:
    """Return the paths to `target`, which the user typed as `expression`, each with its statement."""
    snapshot, node = names.snapshot, names.snapshot.find(id(target))
    ownership, box = Ownership(names, statements, node), names.describe_object(target)
    # A tensor's memory stays for as long as any tensor shares it.
    own = [goal for goal in (node, *names.sharers(target)) if goal is not None]
    heap = _HoldingEdges(ownership, own)
    under = heap.under()
    places = positions(ownership.nodes, under)
    sizes = ownership.sizes(places[places >= 0])
    parts = under[_are_notable(ownership, under, places, sizes)]
    ways = list(heap.ways(parts))
    has_garbage = any(size and ownership.is_nameless(group) for group, size in enumerate(sizes))
    ways = [way for way in ways if way.root.tier is not Tier.UNCOLLECTED or has_garbage]

    drawing, rows, steps = Drawing(names), dict[str, Holding](), list[Freed]()
    end, unlisted = drawing.add_object(-1 if node is None else node, box), list[Root]()
    for root, way in ways:
        if len(rows) == _MOST_PATHS:
            unlisted.append(root)
            continue
        route = short_route(names, root, way)
        if (path := route.path.spell()) in rows:  # a frame has each variable twice, once its traceback was shown
            continue
        is_direct, is_shared = route.nodes[-1] == node, way[-1] in own
        held = sum(size for size, mask in zip(sizes, ownership.masks, strict=True) if mask & ownership.bit(root))
        part = f"holds {spell_bytes(held) if held >= NOTABLE else 'a part'} of it"
        clauses = [] if is_direct else ["shares its storage" if is_shared else part]
        freed = ownership.let_go(ownership.bit(root))
        rows[path] = Holding(path, "; ".join(clauses + _effect(ownership, root, freed, steps, sizes)), freed.statements)
        steps.append(freed)
        last = _draw(drawing, names, root, route, node)
        if not is_direct:
            drawing.connect(last, end, "same storage" if is_shared else "part of", grows=True)

    holdings = list(rows.values())
    count = plural(len(holdings), "path")
    if unlisted:
        count += " or more"
        freed = ownership.let_go(reduce(or_, map(ownership.bit, unlisted)))
        detail = "; ".join(_effect(ownership, unlisted[0], freed, steps, sizes)) if freed.statements else ""
        holdings.append(Holding(f"and {plural(len(unlisted), 'more path')}", detail, freed.statements))
    note = "It is freed only when all of these let go."
    if len(holdings) > 1:
        note += " Run the statements from the top."
    if not ways:
        note = "No name leads to it. It is a temporary value, or C code holds it."
    total = int(snapshot.nodes["size"][np.union1d(parts, under[places >= 0])].sum())
    weight = f", with {spell_bytes(total)} under it" if total >= NOTABLE and box.kind != "tensor" else ""
    title = f"{expression} ({one_line(names.describe(node) if weight and node is not None else box)}{weight})"
    return Inventory(f"{title} is kept alive by {count}", tuple(holdings), drawing.whole(), (note,))


def _are_notable(ownership: Ownership, under: Integers, places: Integers, sizes: list[int]) -> Any:
    """Return for each node whether it is worth a path. A shared function, dtype or setting is not."""
    snapshot = ownership.snapshot
    is_large = np.append(np.array(sizes, np.int64)[ownership.groups], 0)[places] >= NOTABLE
    is_large_data = snapshot.are(under, *DATA) & (snapshot.nodes["size"][under] >= NOTABLE)
    return is_large | is_large_data | (snapshot.are(under, Family.STORAGE) & (places >= 0))


def _effect(ownership: Ownership, root: Root, freed: Freed, earlier: list[Freed], sizes: list[int]) -> list[str]:
    """Return clauses that say what a row's statement frees, or why it has none."""
    if root.tier in _NO_STATEMENT and not freed.released:
        return [_NO_STATEMENT[root.tier]]
    if not freed.released:
        row = next(number for number, step in enumerate(earlier, 1) if step.released & ownership.bit(root))
        return [f"goes with row {row}"]
    size = sum(sizes[group] for group in freed.groups)
    if not size:
        return ["frees none of it yet"]
    amount = spell_bytes(size) if size >= SHOWN_BYTES else f"only {spell_bytes(size)}"
    return [f"frees {amount} of it{prerequisites(freed, earlier)}", *ownership.doubts(freed, sizes)]


def _draw(drawing: Drawing, names: Names, root: Root, route: Route, target: int | None) -> int:
    """Draw a route, and return the position of its last box."""
    last = drawing.add(Box("name", root.name))
    segments = route.path.segments()
    for text, taken in segments[1:] if root.is_namespace else segments:
        step, reached = text.removeprefix(" → ") if taken else "", route.nodes[taken]
        last = drawing.add_object(reached, names.describe(reached), last, step, grows=reached == target)
    return last


class _HoldingEdges:
    """The edges along which one object can be held, or hold something."""

    def __init__(self, ownership: Ownership, own: list[int]) -> None:
        """Collect the edges. `own` has the object's node, and the nodes of its storages."""
        self._snapshot = snapshot = ownership.snapshot
        self._own, self._count, first = own, len(snapshot.nodes), snapshot.spans[Tier.USER].start
        self._starts = ownership.starts
        sources, targets = ownership.edges_into(np.arange(self._count))
        # Every function leads to its module, and many objects to a library's class. Those have names of their own.
        is_closed = np.zeros(self._count, bool)
        is_closed[[node for node, root in snapshot.roots.items() if root.is_barrier and node < first]] = True
        is_closed[:first] |= snapshot.are(slice(first), Family.CLASS)
        is_closed[own] = False
        is_open = ~is_closed[targets] | (snapshot.nodes["parent"][targets] == sources)
        self._sources, self._targets = sources[is_open], targets[is_open]

    def under(self) -> Integers:
        """Return the nodes that the object leads to.

        A class is not its instance's memory, nor is a weight the memory of a graph that uses it.
        """
        snapshot, sources, targets = self._snapshot, self._sources, self._targets
        is_own = ~snapshot.are(targets, Family.CLASS, Family.MODULE, Family.NODE) | np.isin(targets, self._own)
        parents = np.where(
            snapshot.are(slice(None), Family.CLASS, Family.MODULE, Family.NODE), -1, snapshot.nodes["parent"]
        )
        return np.flatnonzero(reachable(parents, sources[is_own], targets[is_own], self._own))

    def ways(self, parts: Integers) -> Iterator[_Way]:
        """Yield a shortest way from each name to the object or a part of it, and one through each other referrer."""
        referrers = Adjacency(self._count, self._targets, self._sources)
        onward: dict[int, int] = {}
        for goal in self._own:
            onward = search(referrers, [goal], onward) | onward
        direct = list(self._shortest(onward, onward))
        yield from direct
        yield from self._through_other_referrers(referrers, onward, direct)
        # The way to a part goes on to its data, so that it shows which.
        is_data = self._snapshot.are(parts, *DATA) & (self._snapshot.nodes["size"][parts] >= NOTABLE)
        for goals in (parts[is_data], parts[~is_data]):
            found = search(referrers, goals.tolist(), onward)
            new = {node: after for node, after in found.items() if node not in onward}
            yield from self._shortest(new, found)
            onward |= new

    def _shortest(self, among: dict[int, int], onward: dict[int, int]) -> Iterator[_Way]:
        """Yield the way from each root that is in `among`. `onward` gives each node's next on the way to a goal."""
        found = [_Way(root, trail(onward, node)[::-1]) for root, node in self._starts if node in among]
        of_error = {node for root, node in self._starts if is_of_error(root)}
        through_libraries: set[int] = set()
        for root, way in sorted(found, key=lambda way: (way.root.tier, len(way.nodes))):
            if is_of_error(root) and not of_error.isdisjoint(way[1:]):
                continue  # one frame leads to another
            if root.tier > Tier.FRAME:
                if not through_libraries.isdisjoint(way):  # many modules import the same registry
                    continue
                through_libraries.update(way[:-1])
            yield _Way(root, way)

    def _through_other_referrers(
        self, referrers: Adjacency, onward: dict[int, int], known: list[_Way]
    ) -> Iterator[_Way]:
        """Yield a way through each referrer of the object that the `known` ways do not pass."""
        covered = {node for way in known for node in way.nodes[-2:]} | set(self._own)
        on_a_way = np.zeros(self._count, bool)
        on_a_way[list(onward)] = True
        is_useful = on_a_way[self._targets]
        forward = Adjacency(self._count, self._sources[is_useful], self._targets[is_useful])
        for tiers in ([Tier.USER, Tier.FRAME], [Tier.LIBRARY, Tier.SHELL]):
            by_node = {node: root for root, node in self._starts[::-1] if root.tier in tiers}
            before = search(forward, reversed(by_node), self._own)
            for goal in self._own:
                for referrer in referrers[goal]:
                    if referrer in before and referrer not in covered:
                        covered.add(referrer)
                        way = [*trail(before, referrer), goal]
                        yield _Way(by_node[way[0]], way)
