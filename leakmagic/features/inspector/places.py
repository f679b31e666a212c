"""Finds a handle's object in a later snapshot. An address alone is no evidence, since a new object can take it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from leakmagic.heap.handle import Handle, Stop, handles_along
from leakmagic.heap.kinds import Family
from leakmagic.heap.links import Link, Step, Via, links
from leakmagic.heap.names import Names, spell_root
from leakmagic.heap.paths import MODULE_TABLES, spell_step
from leakmagic.heap.roots import Tier

# Any other text, such as `[*]` or a class's name, does not say which reference it is.
_NAMED = re.compile(r"\.|\[(?!\*)|(closure|local|saved) ")
_GAP = "…"


class Place(NamedTuple):
    """An object, a path that leads to it now, and the object before it on that path."""

    obj: Any
    handle: Handle
    holder: Any = None


class Whereabouts(NamedTuple):
    """What has become of a handle's object."""

    place: Place | None
    has_moved: bool = False
    successor: Place | None = None
    """If it was not found, what its path leads to now."""


def references(names: Names, obj: Any) -> Iterator[Link]:
    """Its links, with a torch module's parts and a module's variables as source code names them."""
    reader, node = names.snapshot.reader, names.snapshot.find(id(obj))
    is_namespace = node in names.snapshot.roots and names.snapshot.roots[node].is_namespace
    for step, child in links(reader, obj):
        if step in MODULE_TABLES and reader.family(child) is Family.DICT:
            parts = ((entry.key, part) for entry, part in links(reader, child) if entry.via is Via.KEY)
            yield from ((Step(Via.ATTRIBUTE, str(name)), part) for name, part in parts)
        yield Step(Via.ATTRIBUTE, str(step.key)) if is_namespace and step.via is Via.KEY else step, child


def spelled(step: Step) -> str:
    return spell_step(step).removeprefix(" → ")


def place_of(names: Names, node: int) -> Place:
    """By the snapshot's own path."""
    snapshot = names.snapshot
    stops = [(text, snapshot.objects[one]) for text, one in names.route(node).stops()]
    return Place(stops[-1][1], handles_along(snapshot.reader, stops)[-1], stops[-2][1] if stops[1:] else None)


def locate(names: Names, handle: Handle) -> Whereabouts:
    place: Place | None = Place(None, Handle())
    is_same = has_moved = False
    for stop in handle.stops:
        holder, was_same = place, is_same
        place = holder and _follow(names, holder, stop)
        is_same = place is not None and (stop.fits(place.obj) or (was_same and _is_made_on_demand(names, place)))
        if not is_same and stop.weak is not None and (obj := stop.weak()) is not None:
            node, is_same, has_moved = names.snapshot.find(id(obj)), True, True
            nameless = Place(obj, Handle().then(names.snapshot.reader, "(no path)", obj))
            place = nameless if node is None else place_of(names, node)
    return Whereabouts(place, has_moved) if is_same else Whereabouts(None, successor=place)


def _is_made_on_demand(names: Names, place: Place) -> bool:
    """torch makes another wrapper for a node or a saved tensor when we ask again."""
    return Family.NODE in map(names.snapshot.reader.family, (place.obj, place.holder))


def _follow(names: Names, holder: Place, stop: Stop) -> Place | None:
    """To the stop's own object if its reference still leads there; or else to the only one that it leads to."""
    found = list(_targets(names, holder, stop) if holder.handle.stops else _roots(names, stop))
    fitting = [one for one in found if stop.fits(one[1])]
    if not fitting and len({id(obj) for _, obj in found}) != 1:
        return None
    text, obj = (fitting or found)[0]
    return Place(obj, holder.handle.then(names.snapshot.reader, text, obj), holder.obj)


def _roots(names: Names, stop: Stop) -> Iterator[tuple[str, Any]]:
    for root in (*names.snapshot.roots.values(), *names.snapshot.aliases):
        is_nameless = root.tier is Tier.UNNAMED and stop.text.startswith("(unnamed ") and stop.fits(root.value)
        if is_nameless or stop.text == spell_root(root):
            yield stop.text, root.value


def _targets(names: Names, holder: Place, stop: Stop) -> Iterator[tuple[str, Any]]:
    if stop.text == _GAP:  # a stretch of a very long path
        if (node := names.snapshot.find(stop.address)) is not None:
            yield _GAP, names.snapshot.objects[node]
        return
    length, is_named = names.snapshot.reader.length(holder.obj), _NAMED.match(stop.text)
    for step, child in references(names, holder.obj):
        from_end = f"[{step.key - length}]" if step.via is Via.INDEX else None
        if stop.text in (spelled(step), from_end) if is_named else stop.fits(child):
            yield stop.text if is_named else spelled(step), child
            if stop.fits(child):
                return
