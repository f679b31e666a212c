"""What we ask of CPython where the plain way would do harm."""

import gc
import io
import sys
from operator import itemgetter
from types import FrameType, ModuleType
from typing import Any

from leakmagic.heap.classes import attributes


def _referents_sparing_modules(*objects: Any) -> list[Any]:
    return gc.get_referents(*[(attributes(obj),) if type(obj) is ModuleType else obj for obj in objects])


# In these releases `_asyncio` lists freed objects among its referents. Taking them corrupts the heap (gh-122695).
referents = _referents_sparing_modules if (3, 12) <= sys.version_info < (3, 12, 6) else gc.get_referents


def _references_when_held_once() -> int:
    holder = [object()]
    for child in referents(holder):
        return sys.getrefcount(child)
    raise AssertionError


HELD_ONCE = _references_when_held_once()
"""The reference count of an object that has one holder, while a loop over a list of ours is at it."""


def stream_length(base: type[io.BytesIO] | type[io.StringIO], stream: Any) -> int:
    """Only a seek tells it without a copy. We go there and back in one C call, which no thread or signal can split."""
    ends: list[int] = []
    there = zip(map(base.tell, [stream]), map(ends.append, map(base.seek, [stream], [0], [io.SEEK_END])), strict=True)
    try:
        next(map(base.seek, [stream], map(itemgetter(0), there)))
    except ValueError:  # it is closed
        return 0
    return ends[0]


def local_variables(frame: FrameType) -> list[tuple[str, Any]]:
    """Of a frame that has returned. Before 3.13, asking leaves it a copy of them, which `frame.clear` cannot free."""
    filled = {id(child) for child in referents(frame) if type(child) is dict and child}
    copy = frame.f_locals
    variables = list(copy.items())
    if type(copy) is dict and id(copy) not in filled:  # else it is from `locals()` or a debugger, and not ours
        copy.clear()
    return variables
