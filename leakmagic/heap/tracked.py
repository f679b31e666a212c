"""The collector's lists of objects, taken without harm to other threads."""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, compress, repeat
from operator import is_not
from typing import Any

OLDEST = 2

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


def youngest_of(is_wanted: Callable[[type], bool]) -> list[Any]:
    """The objects of these classes made since the last collection. Other threads' other objects are never held."""
    classes = list(map(type, chain.from_iterable(map(gc.get_objects, [0]))))
    wanted = {address for address, cls in dict(zip(map(id, classes), classes, strict=True)).items() if is_wanted(cls)}
    return _tracked(0, lambda objects: map(wanted.__contains__, map(id, map(type, objects))))


def tracked_at(address: int) -> list[Any]:
    return _tracked(None, lambda objects: map(address.__eq__, map(id, objects)))
