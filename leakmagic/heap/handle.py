"""A way back to an object, and a view around it, that do not keep it alive. torch would notice a weak reference."""

import gc
from collections.abc import Sequence
from typing import NamedTuple

MOST_NEIGHBOURS = 50


class Handle(NamedTuple):
    name: str
    trail: tuple[tuple[int, int], ...]
    """Addresses of objects and their classes. The first is tracked by the collector, and each holds the next."""

    def then(self, name: str, obj: object) -> "Handle":
        return Handle(name, (*self.trail, (id(obj), id(type(obj)))))


class Neighbour(NamedTuple):
    text: str
    handle: Handle


class View(NamedTuple):
    """One level around an object."""

    description: str
    referrers: list[Neighbour]
    contents: list[Neighbour]
    """Both have one more than `MOST_NEIGHBOURS` if there are more."""


def handles_along(stops: Sequence[tuple[str, object]], origin: object = None) -> list[Handle]:
    """For references and objects in a row, which `origin` holds."""
    handle = Handle("", ()).then("", origin) if gc.is_tracked(origin) else Handle("", ())
    handles = []
    for reference, obj in stops:
        if handle.trail[-1:] != ((id(obj), id(type(obj))),):
            handle = handle.then(handle.name, obj)
        is_suffix = reference.startswith((".", "[")) or not handle.name
        handle = handle._replace(name=handle.name + (reference if is_suffix else f" → {reference}"))
        handles.append(handle)
    return handles
