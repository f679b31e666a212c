"""A way back to an object, and a view around it, that do not keep it alive."""

import enum
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from leakmagic.heap.paths import join_path
from leakmagic.heap.reader import Reader
from leakmagic.runtime.classes import takes_weak_references

PAGE = 12


@dataclass(frozen=True, eq=False)  # to compare weak references is to compare their objects
class Stop:
    """A name or a reference, and the object that it led to."""

    text: str
    address: int
    class_address: int
    weak: Callable[[], object] | None
    """Only this tells an object from a later one at its address."""

    def fits(self, obj: object) -> bool:
        if self.weak is not None:
            return self.weak() is obj
        return id(obj) == self.address and id(type(obj)) == self.class_address


class Handle(NamedTuple):
    """A path. With no stops, it stands for the user's variables."""

    stops: tuple[Stop, ...] = ()

    @property
    def name(self) -> str:
        first, *rest = [stop.text for stop in self.stops] or ["All variables"]
        return join_path([first, *(text if text.startswith((".", "[")) else f" → {text or '…'}" for text in rest)])

    def then(self, reader: Reader, text: str, obj: object) -> "Handle":
        # Libraries notice a weak reference: torch will not swap such a tensor, nor numpy resize such an array.
        is_safe = takes_weak_references(type(obj)) and reader.kind(obj).adapter is None
        return Handle((*self.stops, Stop(text, id(obj), id(type(obj)), weakref.ref(obj) if is_safe else None)))


def handles_along(reader: Reader, stops: Sequence[tuple[str, object]]) -> list[Handle]:
    """For references and objects in a row."""
    handles = [Handle()]
    for text, obj in stops:
        handles.append(handles[-1].then(reader, text, obj))
    return handles[1:]


class Order(enum.Enum):
    """Of an object's contents."""

    RETAINED = "Retained size"
    POSITION = "Position"
    TYPE = "Type"


class Query(NamedTuple):
    """Which of an object's neighbours to show."""

    order: Order = Order.RETAINED
    text: str = ""
    """Only the contents that have this in their reference or their type."""
    referrers: int = 0
    contents: int = 0
    """The positions at which the two pages start."""


class Neighbour(NamedTuple):
    """An object next to the one that is shown."""

    reference: str
    description: str
    handle: Handle
    retained: int | None = None
    """The bytes that would be freed with it, if they were measured."""


class Page(NamedTuple):
    """A stretch of a list."""

    rows: Sequence[Neighbour] = ()
    start: int = 0
    total: int = 0


class View(NamedTuple):
    """One level around an object."""

    name: str
    description: str
    """Empty if the object was not found."""
    notes: Sequence[str]
    referrers: Page = Page()
    contents: Page = Page()
    """For an object that was not found, those that the user may want instead."""
