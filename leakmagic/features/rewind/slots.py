"""Ways back to an attribute, an entry or a variable, which keep nothing alive and run none of the user's code."""

import enum
import sys
import weakref
from collections.abc import Callable, Iterator
from itertools import islice
from types import CellType, FunctionType
from typing import Any, NamedTuple

from leakmagic.runtime.classes import attributes, class_name, is_a
from leakmagic.runtime.interpreter import item_at, referents


class Special(enum.Enum):
    """The steps of a route that are neither a string key nor a position."""

    GLOBALS = enum.auto()
    CLOSURE = enum.auto()
    CONTENTS = enum.auto()  # of a closure's cell
    GRADIENT = enum.auto()  # only ever the last


Key = str | int | Special
"""A number is a position, also among a dict's values: any other key could be the user's object."""
Route = tuple[Key, ...]
ABSENT: Any = Special


class SlotOwner:
    """Where routes start: an object's attributes, a function's variables, or the names of the code under test."""

    def __init__(self, name: str, find: Callable[[], object]) -> None:
        self.name, self.find = name, find
        """`find` gives None once the object is gone."""

    @classmethod
    def of(cls, obj: object) -> "SlotOwner":
        return cls(class_name(type(obj)), weakref.ref(obj))


class Slot(NamedTuple):
    """A place that holds a value."""

    owner: SlotOwner
    route: Route

    def then(self, key: Key) -> "Slot":
        return Slot(self.owner, (*self.route, key))

    @property
    def name(self) -> str:
        """Such as `BatchNorm1d.running_mean`."""
        last = [key for key in self.route if type(key) is str][-1:]
        return ".".join(filter(None, [self.owner.name, *last]))

    def holder(self) -> Any:
        found = self.owner.find()
        for key in self.route[:-1]:
            found = _child(found, key)
        return found

    def get(self) -> Any:
        """Return the value, or `ABSENT`."""
        return _child(self.holder(), self.route[-1])

    def set(self, value: object) -> bool:
        """Replace the value that is there, and return whether that could be done."""
        holder, key = self.holder(), self.route[-1]
        if _child(holder, key) is ABSENT:
            return False
        if type(holder) is CellType:
            holder.cell_contents = value
        elif type(key) is str:
            dict.__setitem__(holder if is_a(holder, dict) else attributes(holder), key, value)
        elif type(key) is int and is_a(holder, list):
            list.__setitem__(holder, key, value)
        else:
            return False
        return True

    def is_shared(self) -> bool:
        """Return whether anything else holds the value. The caller must not hold it."""
        return _references(self) > _UNSHARED


def _child(holder: Any, key: Key) -> Any:
    if holder is None or holder is ABSENT:
        return ABSENT
    if type(key) is str:
        return dict.get(holder if is_a(holder, dict) else attributes(holder), key, ABSENT)
    if type(key) is int:
        if is_a(holder, dict):
            return next(islice(dict.values(holder), key, None), ABSENT)
        base: Any = list if is_a(holder, list) else tuple if is_a(holder, tuple) else None
        if base is None or key >= base.__len__(holder):
            return ABSENT
        return item_at(holder, key) if type(holder) is base else base.__getitem__(holder, key)
    if key is Special.CONTENTS:
        return next(iter(referents(holder)), ABSENT)
    if type(holder) is FunctionType:
        return holder.__globals__ if key is Special.GLOBALS else holder.__closure__
    return ABSENT


def entries_of(container: Any) -> Iterator[tuple[Key, Any]]:
    """Yield the keys and values of a dict, a list or a tuple. Anything else has none."""
    if is_a(container, dict):
        for position, (key, value) in enumerate(list(dict.items(container))):
            yield key if type(key) is str else position, value
    elif is_a(container, list) or is_a(container, tuple):
        length = (list if is_a(container, list) else tuple).__len__(container)
        yield from ((position, _child(container, position)) for position in range(length))


def _references(slot: Slot) -> int:
    return sys.getrefcount(slot.get())


def _count_for_one_holder() -> int:
    table = {"value": object()}
    return _references(Slot(SlotOwner("", lambda: table), ("value",)))


_UNSHARED = _count_for_one_holder()
