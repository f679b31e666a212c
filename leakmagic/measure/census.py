"""The heap before the measured runs: addresses, classes and lengths in arrays, with no references."""

import gc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress, filterfalse, repeat
from operator import is_not
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leakmagic.heap.batch import CHUNK, HIDES_REFERENCES, Batch, Integers, addresses_of, first_of_each, object_array
from leakmagic.heap.reader import Family, Reader, array_field

OLDEST = 2
_RETIRED = -1
_LARGE_LENGTH = 1 << 17
_CLASS_BITS = 2**31 - 1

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


class Census:
    def __init__(self, reader: Reader, others_are_frozen: bool) -> None:
        self.large_buffers: list[tuple[int, int]] = []
        """Addresses and sizes."""
        columns: tuple[list[Any], ...] = ([], [], [])
        for batch, lengths in _everything(reader, others_are_frozen):
            self.large_buffers += _large_buffers(reader, batch.objects[lengths >= _LARGE_LENGTH].tolist())
            for column, values in zip(columns, (batch.addresses, _short(batch.classes), lengths), strict=True):
                column.append(values)
        self.large_buffers = sorted(set(self.large_buffers))
        first = first_of_each(np.concatenate(columns[0]))
        self._addresses, self._classes, self._lengths = (_drained(column)[first] for column in columns)
        self.first_new_node = reader.torch.next_node_number() if reader.torch else 0

    def __len__(self) -> int:
        return len(self._addresses)

    def nearest(self, wanted: Integers) -> tuple[Integers, NDArray[np.bool_]]:
        """For each address a position, and whether the census has just that address there."""
        positions = np.minimum(np.searchsorted(self._addresses, wanted), len(self) - 1)
        return positions, self._addresses[positions] == wanted

    def find(self, batch: Batch, positions: Integers) -> Integers:
        """Each object's position in the census, or -1 for one made since. `positions` are from `nearest`."""
        is_old = (self._addresses[positions] == batch.addresses) & (self._classes[positions] == _short(batch.classes))
        return np.where(is_old, positions, -1)

    def find_objects(self, objects: Sequence[object]) -> Integers:
        batch = Batch.of(objects)
        return self.find(batch, self.nearest(batch.addresses)[0])

    def lengths_at(self, positions: Integers) -> Integers:
        return np.asarray(self._lengths[positions])

    def length_of(self, obj: object) -> int | None:
        """The length that this object had, or None for one made since."""
        position = self._addresses.searchsorted(id(obj))
        is_there = position < len(self._addresses) and self._addresses[position] == id(obj)
        if is_there and self._classes[position] == id(type(obj)) >> 4 & _CLASS_BITS:
            return int(self._lengths[position])
        return None

    def retire(self, reused: Sequence[int]) -> None:
        """New objects have these addresses, so whatever had them at the census is dead."""
        positions, is_there = self.nearest(np.array(reused, np.int64))
        self._classes[positions[is_there]] = _RETIRED


def _short(classes: Integers) -> NDArray[np.int32]:
    """Enough of their addresses to tell classes apart."""
    return (classes >> 4 & _CLASS_BITS).astype(np.int32)


def _drained(column: list[Any]) -> Any:
    whole = np.concatenate(column)
    column.clear()
    return whole


def _everything(reader: Reader, others_are_frozen: bool) -> Iterator[tuple[Batch, Integers]]:
    """The tracked objects and all that they hold, some more than once, with their lengths."""
    pending = survivors()
    expanded = set(map(id, pending)) if others_are_frozen else set()
    while chunk := pending[-CHUNK:]:
        del pending[-CHUNK:]
        batch, lengths, hidden = Batch.of(chunk), np.zeros(len(chunk), np.int64), []
        for kind, group in batch.by_class(reader):
            lengths[group] = batch.lengths(kind, group)
            for obj in batch.objects[group] if kind.family in HIDES_REFERENCES else ():
                # A storage's wrapper lasts as long as the storage, so having it here tells old storages from new.
                hidden += reader.unseen(obj) + (
                    reader.storages(obj) if reader.torch and reader.torch.storages_last else []
                )
        yield batch, lengths

        found = gc.get_referents(*chunk) + hidden
        children = object_array(found, len(found))
        batch = Batch(children[first_of_each(addresses_of(children))])
        lengths, is_leaf = np.zeros(len(batch.objects), np.int64), np.zeros(len(batch.objects), bool)
        for kind, group in batch.by_class(reader):
            if not kind.header and kind.family is not Family.ARRAY:
                lengths[group], is_leaf[group] = batch.lengths(kind, group), True
                continue
            branches = batch.objects[group].tolist()
            if not others_are_frozen and type(branches[0]) is not tuple and kind.family is not Family.STORAGE:
                branches = list(filterfalse(gc.is_tracked, branches))
            pending += [obj for obj in branches if id(obj) not in expanded]
            expanded.update(map(id, branches))
        batch.keep(is_leaf)
        yield batch, lengths[is_leaf]


def _large_buffers(reader: Reader, objects: list[Any]) -> list[tuple[int, int]]:
    arrays = [one for one in reader.select(objects, Family.ARRAY) if array_field(one, "base") is None]
    buffers = {(array_field(one, "__array_interface__")["data"][0], array_field(one, "nbytes")) for one in arrays}
    if reader.torch:
        facts = [reader.torch.storage_facts(storage) for obj in objects for storage in reader.storages(obj)]
        buffers |= {(address, size) for device, address, size in facts if device == "cpu"}
    return sorted(buffers)
