"""A way back to an object that does not keep it alive."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from leakmagic.heap.paths import join_path
from leakmagic.heap.reader import Reader
from leakmagic.runtime.classes import takes_weak_references


@dataclass(frozen=True, eq=False)  # to compare weak references is to compare their objects
class Stop:
    """A name or a reference, and the object that it led to."""

    text: str
    address: int
    class_address: int
    weak: Callable[[], object] | None
    """A weak reference, if one is safe. Nothing else tells an object from a later one at its address."""

    def fits(self, obj: object) -> bool:
        """Return whether `obj` may be the object that this stop led to."""
        if self.weak is not None:
            return self.weak() is obj
        return id(obj) == self.address and id(type(obj)) == self.class_address


class Handle(NamedTuple):
    """A path to an object. With no stops, it stands for the user's variables."""

    stops: tuple[Stop, ...] = ()

    @property
    def name(self) -> str:
        first, *rest = [stop.text for stop in self.stops] or ["All variables"]
        return join_path([first, *(text if text.startswith((".", "[")) else f" → {text or '…'}" for text in rest)])

    def then(self, reader: Reader, text: str, obj: object) -> "Handle":
        """Return this handle with one more stop."""
        # Libraries notice a weak reference: torch will not swap such a tensor, nor numpy resize such an array.
        is_safe = takes_weak_references(type(obj)) and reader.kind(obj).adapter is None
        return Handle((*self.stops, Stop(text, id(obj), id(type(obj)), weakref.ref(obj) if is_safe else None)))


def handles_along(reader: Reader, stops: Sequence[tuple[str, object]]) -> list[Handle]:
    """Return a handle to each object in a row of references and objects."""
    handles = [Handle()]
    for text, obj in stops:
        handles.append(handles[-1].then(reader, text, obj))
    return handles[1:]
