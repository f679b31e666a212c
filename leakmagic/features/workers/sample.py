"""A sample of the objects in long containers. Reading an object writes its count, so a forked child copies its page."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from leakmagic.heap import walk
from leakmagic.heap.kinds import Family
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import Tier
from leakmagic.runtime.interpreter import referents
from leakmagic.runtime.origin import is_users_class

_LONG, _NESTED = 512, 3
"""So many entries are taken of a long container, and of each container in those."""
_MOST_PASSED, _MOST_TAKEN, _MOST_CONTAINERS = 3_000, 8_000, 8
_PAGE = 4096
_CLOSED = (Family.MODULE, Family.FUNCTION, Family.FRAME, Family.NODE, Family.TENSOR, Family.STORAGE)


class Sample(NamedTuple):
    """Of one container. It holds no object."""

    container: int
    """Its address."""
    entries: int
    addresses: list[int]
    weights: list[float]
    """The bytes that each address stands for."""


def samples(reader: Reader, starts: Iterable[object], seen: set[int]) -> list[Sample]:
    """Sample the longest containers near `starts`. Skip the objects in `seen`, and add those that are passed."""
    queue, long = deque(starts), []
    for _ in range(_MOST_PASSED):
        if queue and id(obj := queue.popleft()) not in seen:
            seen.add(id(obj))
            if reader.is_container(obj) and reader.length(obj) >= _LONG:
                long.append(obj)
            else:
                queue += _held(reader, obj, _LONG)[0][:_LONG]
    long.sort(key=reader.length, reverse=True)
    taken = ((obj, list(_weighed(reader, obj, seen))) for obj in long[:_MOST_CONTAINERS])
    return [
        Sample(id(obj), reader.length(obj), [at for at, _ in pairs], [size for _, size in pairs])
        for obj, pairs in taken
    ]


def _weighed(reader: Reader, container: object, seen: set[int]) -> Iterator[tuple[int, float]]:
    entries, share = _held(reader, container, _LONG)
    queue = deque((entry, share) for entry in entries)
    for _ in range(_MOST_TAKEN):
        if not queue:
            return
        obj, share = queue.popleft()
        kind = reader.kind(obj)
        if id(obj) not in seen and kind.layout.family is not Family.CLASS:
            seen.add(id(obj))
            # Data that lies apart from its header is read without being written to.
            is_apart = kind.layout.family is Family.ARRAY
            yield id(obj), share * (kind.rule.size if is_apart else min(_PAGE, walk.measure(kind.rule, obj)[1]))
            entries, factor = _held(reader, obj, _NESTED)
            queue += ((entry, share * factor) for entry in entries)


def _held(reader: Reader, obj: Any, most: int) -> tuple[list[Any], float]:
    """Some of what it refers to, and how many each stands for."""
    kind = reader.kind(obj)
    is_class = kind.layout.family is Family.CLASS
    if kind.layout.family in _CLOSED or (not is_users_class(obj) if is_class else kind.rule.tier != Tier.USER):
        return [], 1
    if not reader.is_container(obj):
        return referents(obj) + [part for _, part in reader.parts(obj)], 1
    entries = reader.entries(obj)
    if len(entries) < 4 * most and most < _LONG:  # a record, whose fields differ
        return entries, 1
    step = max(1, len(entries) // most)
    keys = list(dict.keys(obj))[::step] if kind.layout.family is Family.DICT and step > 1 else []
    return entries[::step] + keys, step
