"""Many objects at once, with as few Python calls for each as can be.

An object is known by its key: its address, moved up so that `SPARE_BITS` are free below it. What is packed
there is carried along by a plain sort of numbers, which is several times quicker than `argsort`.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leakmagic.heap.interpreter import referents
from leakmagic.heap.reader import Family, Kind, Reader

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
Objects = NDArray[np.object_]
CHUNK = 1 << 14
SPARE_BITS = 18
KEY_MASK = (1 << 63) - (1 << SPARE_BITS)
HIDES_REFERENCES = (Family.ARRAY, Family.TENSOR)
_SEPARATOR = object()


def key_at(address: Any) -> Any:
    """For one address or an array of them. Addresses have 48 bits, and objects are at least 8 bytes apart."""
    return address << SPARE_BITS - 3 & KEY_MASK


def keys_of(objects: Objects) -> Integers:
    """The array's own bytes are its objects' addresses."""
    return np.asarray(key_at(np.frombuffer(objects.tobytes(), np.uintp).astype(np.int64)))


def object_array(objects: Iterable[object], count: int) -> Objects:
    return np.fromiter(objects, object, count)


def in_chunks(objects: Sequence[object]) -> Iterator[Objects]:
    remaining = iter(objects)
    for start in range(0, len(objects), CHUNK):
        yield object_array(remaining, min(CHUNK, len(objects) - start))


def starts_a_run(ordered: Integers) -> Mask:
    is_first = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    return is_first


def _sort(keys: Integers) -> tuple[Integers, Integers]:
    """A chunk's keys in rising order, and where each was."""
    places = np.arange(len(keys))
    if (keys[:-1] <= keys[1:]).all():  # as with most of a large data set
        return keys, places
    packed = keys | places
    packed.sort()
    return packed & KEY_MASK, packed & ~KEY_MASK


def order_of(places: Integers) -> Integers:
    """`argsort`, for places in a chunk."""
    return _sort(places << SPARE_BITS)[1]


def distinct(keys: Integers) -> tuple[Integers, Integers]:
    """A chunk's different keys in rising order, and where each first is."""
    ordered, places = _sort(keys)
    is_first = starts_a_run(ordered)
    return ordered[is_first], places[is_first]


def look_up(table: Integers, keys: Integers) -> tuple[Integers, Mask]:
    """For each key a position in a sorted table, and whether it is there. The table may use the spare bits."""
    # Objects that were made together lie together, so a chunk often needs only a short part of the table.
    start, end = table.searchsorted([keys.min(), keys.max()]) if len(keys) else (0, 0)
    positions = np.minimum(start + table[start:end].searchsorted(keys), len(table) - 1)
    return positions, table[positions] & KEY_MASK == keys


class KeySet:
    """Takes 8 bytes a member, where a `set` of addresses takes 70 or more."""

    def __init__(self) -> None:
        self._tables: list[Integers] = []  # each sorted, and less than half as long as the one before

    def add(self, keys: Integers) -> Mask:
        """Returns which of these different keys were not members."""
        is_new = np.ones(len(keys), bool)
        for table in self._tables:
            is_new &= ~look_up(table, keys)[1]
        added = keys[is_new]
        while self._tables and len(self._tables[-1]) <= 2 * len(added):
            added = np.concatenate((self._tables.pop(), added))
        if len(added):
            added.sort()
            self._tables.append(added)
        return is_new


class Batch:
    """A chunk of objects, with their keys and their classes' keys."""

    def __init__(self, objects: Objects, keys: Integers | None = None) -> None:
        self.objects = objects
        self.keys = keys_of(objects) if keys is None else keys
        self.classes = keys_of(object_array(map(type, objects.flat), len(objects)))

    def keep(self, wanted: Mask) -> None:
        if not wanted.all():
            self.objects, self.keys, self.classes = self.objects[wanted], self.keys[wanted], self.classes[wanted]

    def by_class(self, reader: Reader) -> Iterator[tuple[Kind, Integers]]:
        """Each class's kind, and where its objects are."""
        classes, places = _sort(self.classes)
        for start, end in pairwise([*np.flatnonzero(starts_a_run(classes)).tolist(), len(places)]):
            yield reader.kind(self.objects[places[start]]), places[start:end]

    def lengths(self, kind: Kind, group: Integers) -> Integers:
        """Of the objects of one class, which has a length."""
        assert kind.length
        objects = self.objects if len(group) == len(self.objects) else self.objects[group]
        return np.fromiter(map(kind.length, objects.flat), np.int64, len(group))


def referents_of(objects: list[Any]) -> Iterator[tuple[Objects, Integers]]:
    """In chunks, what the collector sees them hold, and for each which of them holds it."""
    marked: list[Any] = [(_SEPARATOR,)] * (2 * len(objects))
    marked[::2] = objects
    finished = 0
    for children in in_chunks(referents(*marked)):
        places = np.flatnonzero(np.frombuffer(children.tobytes(), np.uintp) != id(_SEPARATOR))
        yield children[places], finished + places - np.arange(len(places))
        finished += len(children) - len(places)
