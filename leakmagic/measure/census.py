"""The heap before the measured runs: addresses, classes and lengths in arrays, with no references."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress, filterfalse, repeat
from operator import is_, is_not, not_
from typing import Any

import numpy as np
import numpy.ma  # np.unique would import it in mid-census, and leave objects that look new
from numpy.typing import NDArray

from leakmagic.heap.reader import Family, Reader, array_field

Integers = NDArray[np.int64]
Objects = NDArray[np.object_]
CHUNK = 1 << 16
OLDEST = 2
_RETIRED = 0
_LARGE_LENGTH = 1 << 17
_LEAF_CLASSES = frozenset(map(id, (str, bytes, int, float, bool, type(None))))

# A thread that is building a tuple fails if we hold a reference to it while that thread runs. So
# the collector's list is made and dropped inside one C call, where no other thread gets a turn.


def _collectors_list(generation: int | None) -> Iterator[Any]:
    return chain.from_iterable(map(gc.get_objects, [generation]))


def youngest_addresses() -> list[int]:
    """Of the objects made since the last collection."""
    return list(map(id, _collectors_list(0)))


def _tracked(generation: int | None, wanted: Callable[[list[Any]], Iterator[bool]]) -> list[Any]:
    everything: list[Any] = []
    kept: list[Any] = []
    fill = map(everything.extend, [_collectors_list(generation)])
    pick = map(kept.extend, [compress(everything, wanted(everything))])
    try:
        deque(chain(fill, pick, map(list.clear, [everything])), maxlen=0)
    finally:
        everything.clear()
    return kept


def survivors() -> list[Any]:
    """What is not frozen and outlived the last full collection, less the tuples: finished ones are found as referents.

    That leaves out what we have made since, such as this very list, which would then be a cycle that holds the heap.
    """
    return _tracked(OLDEST, lambda objects: map(is_not, map(type, objects), repeat(tuple)))


def tracked_at(address: int) -> list[Any]:
    return _tracked(None, lambda objects: map(address.__eq__, map(id, objects)))


def addresses(objects: Iterable[object], count: int) -> Integers:
    return np.fromiter(map(id, objects), np.int64, count)


def object_array(objects: Sequence[object]) -> Objects:
    return np.fromiter(objects, object, len(objects))


def by_class(classes: Integers) -> list[Integers]:
    """The positions of each distinct value."""
    order = np.argsort(classes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(classes[order])) + 1) if len(order) else []


def lengths(reader: Reader, objects: Objects, classes: Integers) -> Integers:
    found = np.zeros(len(objects), np.int64)
    for group in by_class(classes):
        if length := reader.kind(objects[group[0]]).length:
            found[group] = np.fromiter(map(length, objects[group]), np.int64, len(group))
    return found


class Census:
    def __init__(self, reader: Reader, others_are_frozen: bool) -> None:
        objects = _everything(reader, others_are_frozen)
        self._addresses, first = np.unique(addresses(objects, len(objects)), return_index=True)
        distinct = object_array(objects)[first]
        del objects
        self._classes = addresses(map(type, distinct), len(distinct))
        self._lengths = lengths(reader, distinct, self._classes)
        self.large_buffers = _large_buffers(reader, distinct[self._lengths >= _LARGE_LENGTH].tolist())
        """Addresses and sizes."""
        self.first_new_node = reader.torch.next_node_number() if reader.torch else 0

    def __len__(self) -> int:
        return len(self._addresses)

    def _nearest(self, wanted: Integers) -> Integers:
        return np.minimum(np.searchsorted(self._addresses, wanted), len(self) - 1)

    def find(self, wanted: Integers, classes: Integers) -> Integers:
        """Each object's position in the census, or -1 for one made since."""
        nearest = self._nearest(wanted)
        return np.where((self._addresses[nearest] == wanted) & (self._classes[nearest] == classes), nearest, -1)

    def find_objects(self, objects: Sequence[object]) -> Integers:
        return self.find(addresses(objects, len(objects)), addresses(map(type, objects), len(objects)))

    def lengths_at(self, positions: Integers) -> Integers:
        return self._lengths[positions]

    def length_of(self, obj: object) -> int | None:
        """The length that this object had, or None for one made since."""
        position = self._addresses.searchsorted(id(obj))
        if position < len(self) and self._addresses[position] == id(obj) and self._classes[position] == id(type(obj)):
            return int(self._lengths[position])
        return None

    def retire(self, reused: Sequence[int]) -> None:
        """New objects have these addresses, so whatever had them at the census is dead."""
        wanted = np.array(reused, np.int64)
        nearest = self._nearest(wanted)
        self._classes[nearest[self._addresses[nearest] == wanted]] = _RETIRED


def _everything(reader: Reader, others_are_frozen: bool) -> list[Any]:
    """The tracked objects and all that they hold, some more than once."""
    objects = survivors()
    expanded = set(map(id, objects)) if others_are_frozen else set()
    done = 0
    pending = objects[:]
    while chunk := pending[done : done + CHUNK]:
        done += len(chunk)
        children = gc.get_referents(*chunk)
        if not others_are_frozen:
            tuples = compress(children, map(is_, map(type, children), repeat(tuple)))
            children = [*filterfalse(gc.is_tracked, children), *tuples]
        for obj in reader.select(chunk, Family.ARRAY, Family.TENSOR):
            children += reader.unseen(obj)
        children = list(dict(zip(map(id, children), children, strict=True)).values())
        objects += children
        branches = compress(children, map(not_, map(_LEAF_CLASSES.__contains__, map(id, map(type, children)))))
        fresh = {id(child): child for child in branches if id(child) not in expanded}
        expanded.update(fresh)
        pending += fresh.values()
    # A storage's wrapper lasts as long as the storage, so having it here tells old storages from new.
    for tensor in reader.select(objects, Family.TENSOR):
        objects += reader.storages(tensor)
    return objects


def _large_buffers(reader: Reader, objects: list[Any]) -> list[tuple[int, int]]:
    arrays = [one for one in reader.select(objects, Family.ARRAY) if array_field(one, "base") is None]
    buffers = {(array_field(one, "__array_interface__")["data"][0], array_field(one, "nbytes")) for one in arrays}
    if reader.torch:
        facts = [reader.torch.storage_facts(storage) for obj in objects for storage in reader.storages(obj)]
        buffers |= {(address, size) for device, address, size in facts if device == "cpu"}
    return sorted(buffers)
