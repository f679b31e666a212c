"""A way back to an object, and a view around it, that do not keep it alive. torch would notice a weak reference."""

from collections.abc import Sequence
from typing import NamedTuple

MOST_NEIGHBOURS = 50


class Handle(NamedTuple):
    """A name, and a way to the object that it stands for."""

    name: str
    trail: tuple[tuple[int, int], ...]
    """Addresses of objects and their classes. The first is a node of a snapshot, and each leads to the next."""

    def then(self, name: str, obj: object) -> "Handle":
        return Handle(name, (*self.trail, (id(obj), id(type(obj)))))


class Neighbour(NamedTuple):
    """An object next to the one that is shown."""

    text: str
    handle: Handle


class View(NamedTuple):
    """One level around an object."""

    description: str
    referrers: list[Neighbour]
    contents: list[Neighbour]
    """Both have one more than `MOST_NEIGHBOURS` if there are more."""
    retained: str = ""
    """What would be freed with it."""


def handles_along(stops: Sequence[tuple[str, object]]) -> list[Handle]:
    """For references and objects in a row."""
    handle, handles = Handle("", ()), []
    for reference, obj in stops:
        is_suffix = reference.startswith((".", "[")) or not handle.name
        handle = handle.then(handle.name + (reference if is_suffix else f" → {reference}"), obj)
        handles.append(handle)
    return handles
