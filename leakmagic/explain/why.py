"""Every independent path that keeps an object alive."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from leakmagic.analysis.graph import Adjacency, search, trail
from leakmagic.explain.drawing import Drawing
from leakmagic.heap.kinds import Family
from leakmagic.heap.labels import one_line
from leakmagic.heap.links import Step, Via
from leakmagic.heap.names import Names, Route
from leakmagic.heap.roots import Root, Tier
from leakmagic.report import Box, Holding, Inventory
from leakmagic.units import plural

_MOST_PATHS = 20


def inventory(names: Names, releases: Mapping[str, str], expression: str, target: object) -> Inventory:
    """`releases` has, for each of the user's names, the statement that lets go of it."""
    snapshot = names.snapshot
    node, box = snapshot.find(id(target)), names.describe_object(target)
    # A tensor's memory stays for as long as any tensor shares it.
    goals = [goal for goal in (node, *names.sharers(target)) if goal is not None]
    ways = list(islice(_ways(names, goals), _MOST_PATHS + 1))

    drawing, holdings = Drawing(names), []
    end = drawing.add_object(-1 if node is None else node, box)
    for root, way in ways[:_MOST_PATHS]:
        route = _route(names, root, way)
        is_shared = route.nodes[-1] != node
        holdings.append(
            Holding(route.path.spell(), "shares its storage" if is_shared else "", releases.get(root.name, ""))
        )
        last = drawing.add(Box("name", root.name))
        for text, taken in route.path.segments()[root.is_namespace :]:
            step, reached = text.removeprefix(" → ") if taken else "", route.nodes[taken]
            last = drawing.add_object(reached, names.describe(reached), last, step, grows=reached == node)
        if is_shared:
            drawing.connect(last, end, "same storage", grows=True)

    count = plural(len(holdings), "path") + (" or more" if len(ways) > _MOST_PATHS else "")
    note = "It is freed only when all of these let go."
    if not ways:
        note = "No name leads to it. It is a temporary value, or C code holds it."
    return Inventory(
        f"{expression} ({one_line(box)}) is kept alive by {count}", tuple(holdings), drawing.whole(), (note,)
    )


def _route(names: Names, root: Root, way: Sequence[int]) -> Route:
    """Of a stretch of autograd nodes, the first and the last say enough."""
    nodes = [node for at, node in enumerate(way) if not at or names.snapshot.family(node) is not Family.STORAGE]
    in_graph = [names.snapshot.family(node) is Family.NODE for node in nodes]
    nodes = [node for at, node in enumerate(nodes) if not (0 < at < len(nodes) - 1 and all(in_graph[at - 1 : at + 2]))]
    route = names.route_from(root, nodes)
    steps = list(route.path.steps)
    for at, pair in enumerate(zip(route.nodes, route.nodes[1:], strict=False)):
        if all(names.snapshot.family(node) is Family.NODE for node in pair):
            steps[at] = Step(Via.UNNAMED, (names.name(pair[1]), 0))
    return route._replace(path=route.path._replace(steps=tuple(steps)))


def _ways(names: Names, goals: Sequence[int]) -> Iterator[tuple[Root, list[int]]]:
    """A shortest way from each name that leads there, then one through each referrer that those left out."""
    snapshot, count = names.snapshot, len(names.snapshot.nodes)
    starts = [(root, node) for node, root in snapshot.roots.items()]
    starts += [
        (root, node)
        for root in snapshot.aliases
        if root.tier is not Tier.SHELL and (node := snapshot.find(id(root.value))) is not None
    ]
    sources, targets = snapshot.edges_into(np.arange(count))
    # Every function leads to its module, and many objects to a library's class. Those have names of their own.
    is_closed = np.zeros(count, bool)
    is_closed[[node for node, root in snapshot.roots.items() if root.is_barrier]] = True
    is_closed[: snapshot.spans[Tier.USER].start] |= snapshot.are(slice(snapshot.spans[Tier.USER].start), Family.CLASS)
    is_closed[list(goals)] = False
    is_open = ~is_closed[targets] | (snapshot.nodes["parent"][targets] == sources)
    referrers = Adjacency(count, targets[is_open], sources[is_open])

    onward: dict[int, int] = {}
    for goal in goals:
        onward = search(referrers, [goal], onward) | onward
    found = [
        (root, trail(onward, node)[::-1])
        for root, node in starts
        if node in onward and not (root.is_barrier and node in goals)
    ]
    through_libraries: set[int] = set()
    covered: set[int] = set()
    for root, way in sorted(found, key=lambda one: (one[0].tier, len(one[1]))):
        if root.tier > Tier.FRAME:
            if not through_libraries.isdisjoint(way):  # many modules import the same registry
                continue
            through_libraries.update(way[:-1])
        covered.update(way[-2:])
        yield root, way

    on_a_way = np.zeros(count, bool)
    on_a_way[list(onward)] = True
    is_open &= on_a_way[targets]
    forward = Adjacency(count, sources[is_open], targets[is_open])
    for tiers in ([Tier.USER, Tier.FRAME], [Tier.LIBRARY, Tier.SHELL]):
        by_node = {node: root for root, node in starts[::-1] if root.tier in tiers}
        before = search(forward, reversed(by_node), goals)
        for goal in goals:
            for referrer in referrers[goal]:
                if referrer in before and referrer not in covered and referrer not in goals:
                    covered.add(referrer)
                    way = [*trail(before, referrer), goal]
                    yield by_node[way[0]], way
