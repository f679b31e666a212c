"""Explains memory that no name reaches: garbage, rings that the collector cannot free, and lost references."""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from leakmagic.explain.components import components
from leakmagic.explain.exhibit import Exhibit
from leakmagic.explain.labels import short_name
from leakmagic.explain.loose import exhibit_loose
from leakmagic.explain.rings import exhibit_ring, shortest_ring
from leakmagic.heap.interpreter import referents
from leakmagic.heap.reader import Family
from leakmagic.heap.route import Route
from leakmagic.measure.recorder import GARBAGE
from leakmagic.measure.scale import Scale
from leakmagic.run.subject import Subject

_MOST_OF_IT = 0.7
_FEWEST = 3


@dataclass
class _Clump:
    """Components that look alike, and that none of the other objects holds."""

    examples: list[list[Any]] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)
    kinds: Counter[str] = field(default_factory=Counter)
    """The classes of all that they reach."""


def exhibit_unnamed(
    scale: Scale, subject: Subject, owner: int, kinds: frozenset[str] | None = None, late_routes: Sequence[Route] = ()
) -> Exhibit:
    """Of the heaviest sort of object among those that `scale` has credited to `owner`, and that have one of `kinds`."""
    clumps = _clumps(scale, [obj for obj in scale.kept if scale.owners[id(obj)] == owner and id(obj) in scale.sizes])
    if kinds is not None:
        # A leak leaves one each run, or one long chain. The rest is other threads' work in progress.
        clumps = [
            clump for clump in clumps if any(count >= _FEWEST for kind, count in clump.kinds.items() if kind in kinds)
        ]
        clumps = [clump for clump in clumps if len(clump.examples) > 1] or clumps
    if not clumps:
        return Exhibit("unknown")
    clump = max(clumps, key=lambda clump: sum(clump.weights))
    component = clump.examples[clump.weights.index(max(clump.weights))]
    # The collector would have freed a ring that it can see, so something outside holds such a one.
    may_be_ring = owner == GARBAGE or scale.reader.select(component, Family.NODE, Family.TENSOR, Family.ARRAY)
    if may_be_ring and (ring := shortest_ring(scale.reader, component)):
        exhibit = exhibit_ring(scale, subject, ring)
    else:
        exhibit = exhibit_loose(scale, subject, _held_from_outside(component), late_routes)
    share = sum(clump.weights) / sum(sum(other.weights) for other in clumps)
    if share < _MOST_OF_IT:
        exhibit.remarks.append(f"objects like this are {share:.0%} of the memory; the rest is in others with no name")
    return exhibit


def _held_from_outside(component: list[Any]) -> Any:
    explained = Counter(map(id, referents(*component)))
    return max(component, key=lambda obj: sys.getrefcount(obj) - explained[id(obj)])


def _clumps(scale: Scale, objects: list[Any]) -> list[_Clump]:
    reader = scale.reader
    positions = {id(obj): position for position, obj in enumerate(objects)}
    edges = [
        [positions[id(child)] for child in reader.all_held(obj) + reader.storages(obj) if id(child) in positions]
        for obj in objects
    ]
    component = components(edges)
    held = {
        component[child] for parent, row in enumerate(edges) for child in row if component[child] != component[parent]
    }
    sources: dict[int, list[int]] = defaultdict(list)
    for position, number in enumerate(component):
        if number not in held:
            sources[number].append(position)

    clumps: dict[frozenset[str], _Clump] = defaultdict(_Clump)
    seen: set[int] = set()
    for source in sources.values():
        reached = source[:]
        seen.update(source)
        for position in reached:
            fresh = set(edges[position]) - seen
            seen |= fresh
            reached += fresh
        clump = clumps[frozenset(short_name(reader, objects[position]) for position in source)]
        clump.examples.append([objects[position] for position in source])
        clump.kinds.update(reader.sort_of(objects[position]) for position in reached)
        clump.weights.append(sum(scale.sizes[id(objects[position])] for position in reached))
    return list(clumps.values())
