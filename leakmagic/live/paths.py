"""`%leakwhy EXPR`: every independent path that keeps an object alive."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from leakmagic.explain.labels import one_line
from leakmagic.explain.sketch import Sketch
from leakmagic.heap.classes import class_name
from leakmagic.heap.reader import Family, Reader, reading
from leakmagic.heap.route import Tier, excerpt
from leakmagic.live.graph import HeapGraph, trail
from leakmagic.live.namespace import Start, fences, starts
from leakmagic.report import Box, Holding, Inventory
from leakmagic.run.cell import cell_names
from leakmagic.units import plural

_MOST_PATHS = 20


def why_alive(shell: InteractiveShell, expression: str) -> Inventory:
    try:
        target = shell.ev(expression)
    except Exception as error:
        raise UsageError(f"cannot evaluate {expression}: {class_name(type(error))}: {error}") from None
    if target is None:
        raise UsageError(f"{expression} is None, so there is nothing to look for")
    with reading() as reader:
        return _inventory(shell, reader, excerpt(expression), target)


def _inventory(shell: InteractiveShell, reader: Reader, name: str, target: object) -> Inventory:
    places = list(starts(shell, reader))
    graph = HeapGraph(reader, [place.root for place in places], fences(shell), target)
    # A tensor's memory stays for as long as any tensor shares it.
    goals = [graph.positions[id(obj)] for obj in (target, *reader.storages(target)) if id(obj) in graph.positions]
    ways = list(islice(_ways(graph, places, goals), _MOST_PATHS + 1))

    sketch = Sketch(reader, cell_names(shell))
    box = sketch.describe(target, reader.size_with_data(target))
    end = sketch.add_object(target, box)
    holdings = []
    for place, vertices in ways[:_MOST_PATHS]:
        route, objects = graph.route(place.root, vertices)
        is_shared = objects[-1] is not target
        holdings.append(Holding(route.spell(), "shares its storage" if is_shared else "", place.release))
        last = sketch.add(Box("name", place.root.name))
        for text, taken in route.segments():
            step = text.removeprefix(" → ") if taken else ""
            if reader.family(objects[taken]) is not Family.MODULE:
                last = sketch.add_object(
                    objects[taken], sketch.describe(objects[taken]), last, step, grows=objects[taken] is target
                )
        if is_shared:
            sketch.connect(last, end, "same storage", grows=True)

    count = plural(len(holdings), "path") + (" or more" if len(ways) > _MOST_PATHS else "")
    note = "It is freed only when all of these let go."
    if not ways:
        note = "No name leads to it. It is a temporary value, or a running function or C code holds it."
    return Inventory(f"{name} ({one_line(box)}) is kept alive by {count}", tuple(holdings), sketch.whole(), (note,))


def _ways(graph: HeapGraph, places: Sequence[Start], goals: Sequence[int]) -> Iterator[tuple[Start, list[int]]]:
    """A shortest way from each name that leads there, then one through each referrer that those left out."""
    referrers = defaultdict(list)
    for vertex, child in graph.edges():
        referrers[child].append(vertex)
    onward: dict[int, int] = {}
    for goal in goals:
        order = [goal]
        onward[goal] = goal
        for vertex in order:
            fresh = [one for one in dict.fromkeys(referrers.get(vertex, ())) if one not in onward]
            onward.update(dict.fromkeys(fresh, vertex))
            order += fresh

    found = [
        (place, trail(onward, start)[::-1])
        for place, start in zip(places, graph.starts, strict=True)
        if start in onward
    ]
    through_libraries: set[int] = set()
    covered: set[int] = set()
    for place, way in sorted(found, key=lambda one: (one[0].root.tier, len(one[1]))):
        if place.root.tier is not Tier.USER:
            if not through_libraries.isdisjoint(way):  # many modules import the same registry
                continue
            through_libraries.update(way[:-1])
        covered.update(way[-2:])
        yield place, way

    by_start = dict(zip(graph.starts[::-1], places[::-1], strict=True))
    for tiers in ([Tier.USER], [Tier.LIBRARY, Tier.SHELL]):
        parents = graph.flood((start for start, place in by_start.items() if place.root.tier in tiers), avoiding=goals)
        for goal in goals:
            for referrer in referrers.get(goal, ()):
                if referrer in parents and referrer not in covered and referrer not in goals:
                    covered.add(referrer)
                    way = [*trail(parents, referrer), goal]
                    yield by_start[way[0]], way
