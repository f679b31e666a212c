"""Counters of the whole process: the native heap, descriptors and threads."""

import ctypes
import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from leakmagic.heap.classes import attributes

_STATUS = Path("/proc/self/status")
_SIZE_LINE = re.compile(r"^(\w+):\s*(\d+) kB$", re.MULTILINE)
_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
# glibc's per-thread cache has 64 bins, 16 bytes apart, of 7 chunks each, or 16 in recent releases.
_CACHE_FILLERS = [size for size in range(24, 1033, 16) for _ in range(16)]
_OVERSIZED = [size + 64 for size in _CACHE_FILLERS]


class _Mallinfo2(ctypes.Structure):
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


def native_is_exact() -> bool:
    return _glibc() is not None


def rough_native_bytes() -> int:
    """What malloc has handed out or, where it will not say, the resident set."""
    return _in_use(glibc) + _arrow_bytes() if (glibc := _glibc()) else psutil.Process().memory_info().rss


def _arrow_bytes() -> int:
    """Arrow, which pandas uses, has an allocator of its own and counts it exactly."""
    arrow = attributes(sys.modules.get("pyarrow"))
    if "default_memory_pool" not in arrow:
        return 0
    pool = arrow["default_memory_pool"]()
    return 0 if pool.backend_name == "system" else int(pool.bytes_allocated())


def malloc_footprint() -> int:
    """What malloc has taken from the system. Only if `native_is_exact`."""
    info = _glibc().mallinfo2()
    return int(info.arena + info.hblkhd)


def native_bytes() -> int:
    """Freed chunks that malloc caches count as in use. With the cache full, that error is the same each time."""
    if glibc := _glibc():
        # malloc may round a request up into the next bin. Shrinking a larger block is exact.
        for block in list(map(glibc.realloc, map(glibc.malloc, _OVERSIZED), _CACHE_FILLERS)):
            glibc.free(block)
    return rough_native_bytes()


def resident_sizes() -> dict[str, int]:
    """Linux's counts, such as VmRSS and RssFile, in bytes. Elsewhere there are none."""
    status = _STATUS.read_text(errors="replace") if _STATUS.exists() else ""
    return {name: int(size) * 1024 for name, size in _SIZE_LINE.findall(status)}


def descriptors() -> int:
    process = psutil.Process()
    return int(getattr(process, "num_fds" if os.name == "posix" else "num_handles")())


def threads() -> int:
    return psutil.Process().num_threads()


RESOURCES = {"descriptor": descriptors, "thread": threads}
