"""What malloc has handed out, by glibc's own count."""

import ctypes
import os
from functools import cache
from typing import Any

import psutil

from leakmagic import adapters

_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
# glibc's per-thread cache has 64 bins, 16 bytes apart, of 7 chunks each, or 16 in recent releases.
_CACHE_FILLERS = [size for size in range(24, 1033, 16) for _ in range(16)]
_OVERSIZED = [size + 64 for size in _CACHE_FILLERS]


class _Mallinfo2(ctypes.Structure):
    """What glibc's `mallinfo2` returns."""

    _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO_FIELDS.split()]


@cache
def _glibc() -> Any:
    """None unless it has mallinfo2, as from 2.33, and is the allocator in use: jemalloc may be preloaded."""
    library = ctypes.PyDLL(None) if os.name == "posix" else None
    if library is None or not hasattr(library, "mallinfo2"):
        return None
    library.mallinfo2.restype = _Mallinfo2
    library.malloc.restype, library.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    library.realloc.restype, library.realloc.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_size_t]
    library.free.restype, library.free.argtypes = None, [ctypes.c_void_p]
    size = 64 << 20  # never touched, so it costs no memory
    before, block = _in_use(library), library.malloc(size)
    is_counted = _in_use(library) - before > size // 2
    library.free(block)
    return library if is_counted else None


def _in_use(glibc: Any) -> int:
    info = glibc.mallinfo2()
    return int(info.uordblks + info.hblkhd)


def is_exact() -> bool:
    return _glibc() is not None


def rough_bytes() -> int:
    """With the pools of libraries that count their own. Where malloc will not say, it is the resident set."""
    if glibc := _glibc():
        return _in_use(glibc) + sum(adapter.native_bytes() for adapter in adapters.loaded())
    return int(psutil.Process().memory_info().rss)


def exact_bytes() -> int:
    """Freed chunks that malloc caches count as in use. With the cache full, that error is the same each time."""
    if glibc := _glibc():
        # malloc may round a request up into the next bin. Shrinking a larger block is exact.
        for block in list(map(glibc.realloc, map(glibc.malloc, _OVERSIZED), _CACHE_FILLERS)):
            glibc.free(block)
    return rough_bytes()


def footprint() -> int:
    """What malloc has taken from the system. Only if `is_exact`."""
    info = _glibc().mallinfo2()
    return int(info.arena + info.hblkhd)
