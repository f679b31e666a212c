"""The heap before the measured runs: addresses, classes and lengths in arrays, with no references."""

import gc
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress, repeat
from operator import is_not, itemgetter
from typing import Any

import numpy as np

from leakmagic.heap.batch import (
    HIDES_REFERENCES,
    KEY_MASK,
    SPARE_BITS,
    Batch,
    Integers,
    KeySet,
    Mask,
    distinct,
    in_chunks,
    key_at,
    keys_of,
    look_up,
    starts_a_run,
)
from leakmagic.heap.interpreter import referents
from leakmagic.heap.reader import Family, Reader, array_field

OLDEST = 2
_LARGE_LENGTH = 1 << 17
# A record is one number: a key, then a tag for the class, then the length or this sign that it is in another table.
_LENGTH_BITS = 6
_LONG = (1 << _LENGTH_BITS) - 1

# A thread that is building a tuple fails if we hold a reference to it while that thread runs. So
# the collector's list is made and dropped inside one C call, where no other thread gets a turn.


def youngest_addresses() -> list[int]:
    """Of the objects made since the last collection."""
    return list(map(id, chain.from_iterable(map(gc.get_objects, [0]))))


def _tracked(generation: int | None, wanted: Callable[[Iterator[Any]], Iterator[bool]]) -> list[Any]:
    box: list[list[Any]] = []
    kept: list[Any] = []
    fill = map(box.append, map(gc.get_objects, [generation]))
    pick = map(kept.extend, [compress(chain.from_iterable(box), wanted(chain.from_iterable(box)))])
    try:
        deque(chain(fill, pick, map(list.clear, box)), maxlen=0)
    finally:
        deque(map(list.clear, box), maxlen=0)
    return kept


def survivors() -> list[Any]:
    """What is not frozen and outlived the last full collection, less the tuples: finished ones are found as referents.

    That leaves out what we have made since, such as this very list, which would then be a cycle that holds the heap.
    """
    return _tracked(OLDEST, lambda objects: map(is_not, map(type, objects), repeat(tuple)))


def tracked_at(address: int) -> list[Any]:
    return _tracked(None, lambda objects: map(address.__eq__, map(id, objects)))


class Census:
    """It takes 8 bytes an object, and 16 more for a long one."""

    def __init__(self, reader: Reader) -> None:
        buffers: set[tuple[int, int]] = set()
        records, long_keys, long_lengths = [], [], []
        for batch, lengths in _everything(reader):
            records.append(batch.keys | _tag(batch.classes) | np.minimum(lengths, _LONG))
            is_long = lengths >= _LONG
            long_keys.append(batch.keys[is_long])
            long_lengths.append(lengths[is_long])
            buffers |= _large_buffers(reader, batch.objects[lengths >= _LARGE_LENGTH].tolist())
        self.large_buffers = list(_outermost(buffers))
        """Addresses and sizes."""
        everything = np.concatenate(records)
        del records
        everything.sort()
        self._records = everything[starts_a_run(everything)]
        self._long_keys, firsts = np.unique(np.concatenate(long_keys), return_index=True)
        self._long_lengths = np.concatenate(long_lengths)[firsts]
        self.first_new_node = reader.torch.next_node_number() if reader.torch else 0

    def __len__(self) -> int:
        return len(self._records)

    def look_up(self, keys: Integers) -> tuple[Integers, Mask]:
        """For each key a position, and whether the census has just that address there."""
        return look_up(self._records, keys)

    def has(self, batch: Batch, positions: Integers) -> Mask:
        """Which of these objects are old. `positions` are from `look_up`."""
        return np.asarray(self._records[positions] & ~_LONG == batch.keys | _tag(batch.classes))

    def lacks(self, objects: Sequence[object]) -> Mask:
        """Which of these objects were made since."""
        found = [self.has(batch, self.look_up(batch.keys)[0]) for batch in map(Batch, in_chunks(objects))]
        return ~np.concatenate([np.zeros(0, bool), *found])

    def position_of(self, obj: object) -> int | None:
        """None for an object made since."""
        key = key_at(id(obj))
        position = int(self._records.searchsorted(key))
        is_there = position < len(self) and self._records.item(position) & ~_LONG == key | _tag(key_at(id(type(obj))))
        return position if is_there else None

    def lengths_at(self, positions: Integers) -> Integers:
        records: Integers = self._records[positions]
        lengths = records & _LONG
        is_long = lengths == _LONG
        lengths[is_long] = self._long_lengths[self._long_keys.searchsorted(records[is_long] & KEY_MASK)]
        return lengths

    def length_of(self, obj: object) -> int | None:
        """The length that this object had, or None for one made since."""
        if (position := self.position_of(obj)) is None:
            return None
        length: int = self._records.item(position) & _LONG
        return length if length < _LONG else self._long_lengths.item(self._long_keys.searchsorted(key_at(id(obj))))

    def has_buffer_at(self, address: int) -> bool:
        before = bisect_right(self.large_buffers, address, key=itemgetter(0))
        return before > 0 and address < sum(self.large_buffers[before - 1])

    def retire(self, reused: Sequence[int]) -> None:
        """New objects have these addresses, so whatever had them at the census is dead."""
        positions, is_there = self.look_up(key_at(np.array(reused, np.int64)))
        self._records[positions[is_there]] &= KEY_MASK


def _tag(class_key: Any) -> Any:
    """For one class or an array of them. Two classes in 2,048 share a tag, and none has a retired record's zero."""
    return (class_key >> SPARE_BITS + 4 << 1 | 1) << _LENGTH_BITS & ~KEY_MASK


def _everything(reader: Reader) -> Iterator[tuple[Batch, Integers]]:
    """The tracked objects and all that they hold, some more than once, with their lengths."""
    chunks, pending = list(in_chunks(survivors())), list[Any]()
    listed = np.concatenate(list(map(keys_of, chunks)))
    listed.sort()
    unlisted = KeySet()  # tuples, untracked containers, and what the program has frozen
    while chunks or pending:
        if not chunks:
            chunks, pending = list(in_chunks(pending)), []
        chunk = chunks.pop()
        batch, lengths, hidden = Batch(chunk), np.zeros(len(chunk), np.int64), []
        for kind, group in batch.by_class(reader):
            if kind.length:
                lengths[group] = batch.lengths(kind, group)
            for obj in batch.objects[group] if kind.family in HIDES_REFERENCES else ():
                hidden += reader.unseen(obj)
                # A storage's wrapper lasts as long as the storage, so having it here tells old storages from new.
                hidden += reader.storages(obj) if reader.torch and reader.torch.storages_last else []
        yield batch, lengths

        for children in chain(in_chunks(referents(*chunk.flat)), in_chunks(hidden)):
            keys, places = distinct(keys_of(children))
            is_unlisted = ~look_up(listed, keys)[1]
            batch = Batch(children[places[is_unlisted]], keys[is_unlisted])
            lengths, is_leaf = np.zeros(len(batch.keys), np.int64), np.zeros(len(batch.keys), bool)
            for kind, group in batch.by_class(reader):
                is_leaf[group] = not kind.holds_others
                if kind.length and not kind.holds_others:
                    lengths[group] = batch.lengths(kind, group)
            pending += batch.objects[~is_leaf][unlisted.add(batch.keys[~is_leaf])].tolist()
            batch.keep(is_leaf)
            yield batch, lengths[is_leaf]


def _outermost(buffers: set[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """In order. A tensor's buffer can be a part of an array's."""
    end = 0
    for address, size in sorted(buffers, key=lambda buffer: (buffer[0], -buffer[1])):
        if address >= end:
            end = address + size
            yield address, size


def _large_buffers(reader: Reader, objects: list[Any]) -> set[tuple[int, int]]:
    arrays = [one for one in reader.select(objects, Family.ARRAY) if array_field(one, "base") is None]
    buffers = {(array_field(one, "__array_interface__")["data"][0], array_field(one, "nbytes")) for one in arrays}
    if reader.torch:
        facts = [reader.torch.storage_facts(storage) for obj in objects for storage in reader.storages(obj)]
        buffers |= {(address, size) for device, address, size in facts if device == "cpu"}
    return buffers
