"""A variable that carries a model from run to run in copies, as with `model = train(model)`."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from leakmagic.features.rewind.slots import Route, Slot, SlotOwner, entries_of
from leakmagic.runtime.classes import attributes


class Lineage:
    """Once the model is gone, the one that has taken its place in the variable stands for it."""

    def __init__(self, variable: Slot, model: object, owner_of: Callable[[object], SlotOwner]) -> None:
        self._variable = variable
        self._parts = [(route, id(type(part)), owner_of(part)) for route, part in _parts(model)]

    def follow(self) -> None:
        """Call after a run. A model that something else holds too is one of the user's results, and is left alone."""
        if self._parts[0][2].find() is not None or self._variable.is_shared():
            return
        heirs = list(_parts(self._variable.get()))
        if [(route, id(type(heir))) for route, heir in heirs] == [part[:2] for part in self._parts]:
            for (_, heir), (_, _, owner) in zip(heirs, self._parts, strict=True):
                if owner.find() is None:
                    owner.find = weakref.ref(heir)


def _parts(model: Any) -> Iterator[tuple[Route, Any]]:
    """Yield the model and each module in it, once."""
    found: list[tuple[Route, Any]] = [((), model)]
    seen = {id(model), id(None)}
    for route, module in found:
        yield route, module
        for key, part in entries_of(attributes(module).get("_modules")):
            if id(part) not in seen:
                seen.add(id(part))
                found.append(((*route, key), part))
