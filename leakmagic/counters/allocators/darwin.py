"""The malloc of macOS."""

import ctypes

from leakmagic.counters.allocators.allocator import Allocator


class _Statistics(ctypes.Structure):
    """`malloc_statistics_t` of <malloc/malloc.h>."""

    _fields_ = [
        ("blocks_in_use", ctypes.c_uint),
        ("size_in_use", ctypes.c_size_t),
        ("max_size_in_use", ctypes.c_size_t),
        ("size_allocated", ctypes.c_size_t),
    ]


class Darwin(Allocator):
    """Reads `malloc_zone_statistics`."""

    def in_use(self) -> int:
        return int(self._statistics().size_in_use)

    def footprint(self) -> int:
        return int(self._statistics().size_allocated)

    def _statistics(self) -> _Statistics:
        statistics = _Statistics()
        self._library.malloc_zone_statistics(None, ctypes.byref(statistics))  # with no zone, it sums them all
        return statistics
