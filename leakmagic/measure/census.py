"""The heap before the measured runs: addresses, classes and lengths in arrays, with no references."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, TypeVar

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
from leakmagic.heap.reader import Family, Reader, array_address, array_field
from leakmagic.heap.tracked import survivors, youngest_of

# Past any holder that a survey can reach. Another thread may be making a chain as fast as we follow it.
_DEEPEST = 2000
LARGE_LENGTH = 1 << 17
# A record is one number: a key, then a tag for the class, then the length or this sign that it is in another table.
_LENGTH_BITS = 6
_LONG = (1 << _LENGTH_BITS) - 1
# One wrapper that passes for old hides the next: a leaf's node, then the leaf's gradient, then its storage.
_SECOND_LOOKS = 3

Seen = TypeVar("Seen")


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
            buffers |= _large_buffers(reader, batch.objects[lengths >= LARGE_LENGTH].tolist())
        self.large_buffers = tuple(_outermost(buffers))
        """Addresses and sizes. A list, made again at each survey, would be counted among the cell's."""
        everything = np.concatenate(records)
        del records
        everything.sort()
        self._records = everything[starts_a_run(everything)]
        order = np.concatenate(long_keys).argsort()
        self._long_keys, self._long_lengths = np.concatenate(long_keys)[order], np.concatenate(long_lengths)[order]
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
        return np.concatenate([np.zeros(0, bool), *(is_new for _, _, is_new in self.compare(objects))])

    def compare(self, objects: Sequence[object]) -> Iterator[tuple[Batch, Integers, Mask]]:
        """The objects in batches, each with their positions and with which of them were made since."""
        for batch in map(Batch, in_chunks(objects)):
            positions = self.look_up(batch.keys)[0]
            yield batch, positions, ~self.has(batch, positions)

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

    def keep_buffers_of(self, reader: Reader, alive: list[Any]) -> None:
        """The other large buffers have gone, and new ones may have their addresses."""
        self.large_buffers = tuple(sorted(_large_buffers(reader, alive).intersection(self.large_buffers)))

    def has_buffer_at(self, address: int) -> bool:
        before = bisect_right(self.large_buffers, address, key=itemgetter(0))
        return before > 0 and address < sum(self.large_buffers[before - 1])

    def retire(self, reused: Sequence[int]) -> None:
        """New objects have these addresses, so whatever had them at the census is dead."""
        positions, is_there = self.look_up(key_at(np.array(reused, np.int64)))
        self._records[positions[is_there]] &= KEY_MASK

    def without_impostors(self, reader: Reader, look: Callable[[], Seen]) -> Seen:
        """The result of a look at the heap, taken again if something that it made itself passed for old.

        torch makes the wrapper of a storage, a gradient, a saved tensor or a node when we first ask for it. That is
        after the collection at which reused addresses are retired.
        """
        for _ in range(_SECOND_LOOKS if reader.torch else 0):
            seen = look()
            wrappers = youngest_of(reader.wraps_torch)
            if self.lacks(wrappers).all():
                return seen
            self.retire(list(map(id, wrappers)))
            del seen, wrappers  # their references would hide what is held only once
        return look()


def _tag(class_key: Any) -> Any:
    """For one class or an array of them. Two classes in 2,048 share a tag, and none has a retired record's zero."""
    return (class_key >> SPARE_BITS + 4 << 1 | 1) << _LENGTH_BITS & ~KEY_MASK


def _everything(reader: Reader) -> Iterator[tuple[Batch, Integers]]:
    """The tracked objects and all that they hold, some more than once, with their lengths."""
    chunks, pending = list(in_chunks(survivors())), list[Any]()
    listed = np.concatenate(list(map(keys_of, chunks)))
    listed.sort()
    unlisted = KeySet()  # tuples, untracked containers, and what the program has frozen
    depth = 0
    while chunks or (pending and depth < _DEEPEST):
        if not chunks:
            chunks, pending, depth = list(in_chunks(pending)), [], depth + 1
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
    buffers = {(array_address(one), array_field(one, "nbytes")) for one in arrays}
    if reader.torch:
        facts = [reader.torch.storage_facts(storage) for obj in objects for storage in reader.storages(obj)]
        buffers |= {(address, size) for device, address, size in facts if device == "cpu"}
    return buffers
