"""jemalloc, where it is preloaded or is the system's malloc."""

import ctypes
from typing import Any

from leakmagic.counters.allocators.allocator import Allocator

_CACHED = b"stats.arenas.4096.tcache_bytes"  # 4096 is MALLCTL_ARENAS_ALL


class Jemalloc(Allocator):
    """Reads `mallctl`'s statistics, from jemalloc 5."""

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        library.mallctl.argtypes = [ctypes.c_char_p, *[ctypes.c_void_p] * 3, ctypes.c_size_t]

    def in_use(self) -> int:
        """What the threads' caches hold counts as allocated."""
        allocated, cached = self._statistics(b"stats.allocated", _CACHED)
        return allocated - cached

    def footprint(self) -> int:
        return self._statistics(b"stats.resident")[0]

    def _statistics(self, *names: bytes) -> list[int]:
        """Return fresh statistics. They stand still until the epoch is written to."""
        epoch = ctypes.c_uint64(1)
        self._library.mallctl(b"epoch", None, None, ctypes.byref(epoch), ctypes.sizeof(epoch))
        return list(map(self._read, names))

    def _read(self, name: bytes) -> int:
        value, size = ctypes.c_size_t(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_size_t))
        if self._library.mallctl(name, ctypes.byref(value), ctypes.byref(size), None, 0):
            raise LookupError(name)
        return value.value
