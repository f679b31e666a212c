"""The bytes of Python's small objects, which malloc does not count."""

import ctypes
import re
import sys
from functools import cache
from typing import Any

from leakmagic.detect.thresholds import BLOCK_BYTES

_IN_USE = re.compile(rb"# bytes in allocated blocks *= *([\d,]+)")
_LONGEST_TABLE = 1 << 14
_FREE_TUPLES, _FREE_OTHERS, _WIDEST_TUPLE = 2000, 100, 8
"""How many CPython keeps at most, of each width and of each other type. Wider tuples are rare, and dear to make."""


class _ArenaAllocator(ctypes.Structure):
    """`PyObjectArenaAllocator`."""

    _fields_ = [
        ("ctx", ctypes.c_void_p),
        ("alloc", ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)),
        ("free", ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)),
    ]


def map_briefly(size: int) -> None:
    """As Python maps an arena. memray sees that, unlike a call through ctypes, and unlike `mmap` it keeps the GIL."""
    allocator = _ArenaAllocator()
    ctypes.pythonapi.PyObject_GetArenaAllocator(ctypes.byref(allocator))
    if address := allocator.alloc(allocator.ctx, size):
        allocator.free(allocator.ctx, address, size)


@cache
def _table() -> tuple[Any, Any, ctypes.c_void_p] | None:
    """The C library, a buffer, and a stream that writes to it; None if Python does not export its statistics."""
    if not hasattr(ctypes.pythonapi, "_PyObject_DebugMallocStats"):
        return None
    library, buffer = ctypes.PyDLL(None), ctypes.create_string_buffer(_LONGEST_TABLE)
    library.fmemopen.restype = ctypes.c_void_p
    stream = library.fmemopen(buffer, ctypes.c_size_t(_LONGEST_TABLE), b"w")
    return (library, buffer, ctypes.c_void_p(stream)) if stream else None


def fill_free_lists() -> None:
    """An object on a free list counts as in use, so to take one shows only if the lists are full at both readings."""
    _ = [[n + 0.5, {"": n}] for n in range(_FREE_OTHERS)]
    for width in range(1, _WIDEST_TUPLE + 1):
        list(zip(*[bytes(_FREE_TUPLES)] * width, strict=True))


def in_use() -> int:
    """By the table that `sys._debugmallocstats` prints. Without one, by the number of blocks. POSIX only."""
    if table := _table():
        library, buffer, stream = table
        library.rewind(stream)
        ctypes.pythonapi._PyObject_DebugMallocStats(stream)
        library.fflush(stream)
        if found := _IN_USE.search(buffer):
            return int(found[1].replace(b",", b""))
    return BLOCK_BYTES * sys.getallocatedblocks()
