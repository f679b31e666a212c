"""What we ask of CPython where the plain way would do harm."""

import ctypes
import gc
import io
import sys
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, compress, repeat
from operator import is_not, itemgetter
from types import BuiltinFunctionType, ModuleType
from typing import Any

from leakmagic.runtime.classes import attributes, class_flags, class_sizes, members

OLDEST = 2
HAS_MANAGED_DICT = 1 << 4
_untrack, _track = (
    ctypes.PYFUNCTYPE(None, ctypes.py_object)((f"PyObject_GC_{name}", ctypes.pythonapi))
    for name in ("UnTrack", "Track")
)
_list_item, _tuple_item = (
    ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_ssize_t)((f"Py{name}_GetItem", ctypes.pythonapi))
    for name in ("List", "Tuple")
)
_type_modified = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
# It keeps strings alive, so that the count of blocks drifts.
clear_type_cache = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


def _referents_sparing_modules(*objects: Any) -> list[Any]:
    return gc.get_referents(*[(attributes(obj),) if type(obj) is ModuleType else obj for obj in objects])


# In these releases `_asyncio` lists freed objects among its referents. Taking them corrupts the heap (gh-122695).
referents = _referents_sparing_modules if (3, 12) <= sys.version_info < (3, 12, 6) else gc.get_referents


def items(sequence: list[Any] | tuple[Any, ...]) -> list[Any]:
    """C code may keep a list with empty slots, as the XML parser does. Reading one in the usual way would crash."""
    return referents(sequence)[::-1]


def item_at(sequence: list[Any] | tuple[Any, ...], index: int) -> Any:
    """Return one item safely, as `items` does: None for an empty slot."""
    index += len(sequence) if index < 0 else 0
    address_at = _list_item if type(sequence) is list else _tuple_item
    return sequence[index] if address_at(ctypes.py_object(sequence), index) else None


def word_at(obj: object, offset: int) -> int | None:
    return ctypes.c_void_p.from_address(id(obj) + offset).value


def _managed_dict_offset() -> int:
    """Return where an instance points to its dict. From 3.11 that is in one of the words before it."""
    instance, word = type("Instance", (), {})(), ctypes.sizeof(ctypes.c_void_p)
    offsets = range(-word, -4 * word, -word) if class_flags(type(instance)) & HAS_MANAGED_DICT else ()
    return next((offset for offset in offsets if id(vars(instance)) == word_at(instance, offset)), 0)


_MANAGED_DICT_OFFSET = _managed_dict_offset()


def dict_offset(cls: type) -> int:
    """Where its instances point to their dicts, or 0. Asking one for its dict would make it."""
    if class_flags(cls) & HAS_MANAGED_DICT:
        return _MANAGED_DICT_OFFSET
    return max(0, int(members(type)["__dictoffset__"].__get__(cls)))


def stream_length(base: type[io.BytesIO] | type[io.StringIO], stream: Any) -> int:
    """Only a seek tells it without a copy. We go there and back in one C call, which no thread or signal can split."""
    ends: list[int] = []
    there = zip(map(base.tell, [stream]), map(ends.append, map(base.seek, [stream], [0], [io.SEEK_END])), strict=True)
    try:
        next(map(base.seek, [stream], map(itemgetter(0), there)))
    except ValueError:  # it is closed
        return 0
    return ends[0]


def struct_words(obj: object) -> list[int]:
    """Return the words of an object's C struct, which may point to objects that the collector is not shown."""
    word = ctypes.sizeof(ctypes.c_void_p)
    return memoryview(ctypes.string_at(id(obj), class_sizes(type(obj))[0] // word * word)).cast("P").tolist()


def tracked(pick: Callable[[list[Any]], list[Any]], generation: int) -> list[Any]:
    """What `pick` takes of one of the collector's generations, oldest first. Frozen objects are in none.

    A thread that is building a tuple fails if we hold it while that thread runs. So the collector's list is made and
    dropped inside one C call, and if `pick` is Python code, it is given no tuples.
    """
    if type(pick) is BuiltinFunctionType:
        return next(map(pick, map(gc.get_objects, [generation])))
    box: list[list[Any]] = []
    kept: list[Any] = []
    wanted = map(is_not, map(type, chain.from_iterable(box)), repeat(tuple))
    take = map(kept.extend, [compress(chain.from_iterable(box), wanted)])
    deque(chain(map(box.append, map(gc.get_objects, [generation])), take, map(list.clear, box)), maxlen=0)
    return pick(kept)


def unfreeze_each(objects: Sequence[object]) -> None:
    """Tracking an object anew makes it young. Nothing may come between the two calls, so they too are one C call."""
    wrapped = list(map(ctypes.py_object, objects))
    deque(zip(map(_untrack, wrapped), map(_track, wrapped), strict=True), maxlen=0)


def replace_member(cls: type, name: str, value: object) -> None:
    """Set an attribute of a class that is written in C."""
    referents(members(cls))[0][name] = value
    _type_modified(cls)
