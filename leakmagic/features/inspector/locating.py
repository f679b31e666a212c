"""Finds a handle's object in a later snapshot. An address alone is no evidence, since a new object can take it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from leakmagic.heap.handle import Handle, Stop, handles_along
from leakmagic.heap.kinds import Family
from leakmagic.heap.links import Link, Step, Via, links
from leakmagic.heap.names import Names
from leakmagic.heap.paths import MODULE_TABLES, spell_step
from leakmagic.heap.roots import Tier

# Any other text, such as `[*]` or a class's name, does not say which reference it is.
_NAMED = re.compile(r"\.|\[(?!\*)|(closure|local|saved) ")
_GAP = "…"


class Located(NamedTuple):
    """An object, a path that leads to it now, and the object before it on that path."""

    obj: Any
    handle: Handle
    holder: Any = None


class Whereabouts(NamedTuple):
    """What has become of a handle's object."""

    place: Located | None
    has_moved: bool = False
    successor: Located | None = None
    """If the object was not found, what its path leads to now."""


def references(names: Names, obj: Any) -> Iterator[Link]:
    """Yield the object's links, with a torch module's parts and a module's variables as source code names them."""
    reader, node = names.snapshot.reader, names.snapshot.find(id(obj))
    is_namespace = node in names.snapshot.roots and names.snapshot.roots[node].is_namespace
    for step, child in links(reader, obj):
        if step in MODULE_TABLES and reader.family(child) is Family.DICT:
            parts = ((entry.key, part) for entry, part in links(reader, child) if entry.via is Via.KEY)
            yield from ((Step(Via.ATTRIBUTE, str(name)), part) for name, part in parts)
        if is_namespace and step.via is Via.KEY:
            yield Step(Via.ATTRIBUTE, str(step.key)), child
        else:
            yield step, child


def spelled(step: Step) -> str:
    return spell_step(step).removeprefix(" → ")


def located_at(names: Names, node: int) -> Located:
    """Return a node's object, with the snapshot's own path to it."""
    snapshot = names.snapshot
    stops = [(text, snapshot.objects[reached]) for text, reached in names.route(node).stops()]
    return Located(stops[-1][1], handles_along(snapshot.reader, stops)[-1], stops[-2][1] if stops[1:] else None)


def locate(names: Names, handle: Handle) -> Whereabouts:
    """Follow a handle in this snapshot, and return what has become of its object."""
    place: Located | None = Located(None, Handle())
    is_same = has_moved = False
    for stop in handle.stops:
        holder, was_same = place, is_same
        place = holder and _follow(names, holder, stop)
        is_same = place is not None and (stop.fits(place.obj) or (was_same and _is_made_on_demand(names, place)))
        if not is_same and stop.weak is not None and (obj := stop.weak()) is not None:
            node, is_same, has_moved = names.snapshot.find(id(obj)), True, True
            nameless = Located(obj, Handle().then(names.snapshot.reader, "(no path)", obj))
            place = nameless if node is None else located_at(names, node)
    return Whereabouts(place, has_moved) if is_same else Whereabouts(None, successor=place)


def _is_made_on_demand(names: Names, place: Located) -> bool:
    """Return whether it is an autograd node or a saved tensor, for which torch makes a new wrapper each time."""
    return Family.NODE in map(names.snapshot.reader.family, (place.obj, place.holder))


def _follow(names: Names, holder: Located, stop: Stop) -> Located | None:
    """Follow one stop of a handle, to the stop's own object if it is still there, or else to the only one that is."""
    found = list(_targets(names, holder, stop) if holder.handle.stops else _roots(names, stop))
    fitting = [(text, obj) for text, obj in found if stop.fits(obj)]
    if not fitting and len({id(obj) for _, obj in found}) != 1:
        return None
    text, obj = (fitting or found)[0]
    return Located(obj, holder.handle.then(names.snapshot.reader, text, obj), holder.obj)


def _roots(names: Names, stop: Stop) -> Iterator[tuple[str, Any]]:
    """Yield the names and the values of the roots that a handle's first stop may stand for."""
    for root in (*names.snapshot.roots.values(), *names.snapshot.aliases):
        # Many roots that C code holds have the same name.
        if (root.tier is not Tier.UNNAMED or stop.fits(root.value)) and stop.text == names.root_name(root):
            yield stop.text, root.value


def _targets(names: Names, holder: Located, stop: Stop) -> Iterator[tuple[str, Any]]:
    """Yield the references and the objects in `holder` that the stop may stand for."""
    if stop.text == _GAP:  # a stretch of a very long path
        if (node := names.snapshot.find(stop.address)) is not None:
            yield _GAP, names.snapshot.objects[node]
        return
    length, is_named = names.snapshot.reader.length(holder.obj), _NAMED.match(stop.text)
    for step, child in references(names, holder.obj):
        from_end = f"[{step.key - length}]" if step.via is Via.INDEX else None
        is_match = stop.text in (spelled(step), from_end) if is_named else stop.fits(child)
        if is_match:
            yield stop.text if is_named else spelled(step), child
            if stop.fits(child):
                return
