"""glibc's malloc: `mallinfo2` from 2.33, and `mallinfo` before."""

import ctypes
import mmap
from typing import Any, NamedTuple

from leakmagic.counters.allocators.allocator import Allocator
from leakmagic.counters.files import read_text
from leakmagic.runtime.faults import pass_on_if_the_jobs

_FIELDS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")
# The per-thread cache has 64 bins, 16 bytes apart, of 7 chunks each, or 16 in recent releases.
_CACHE_FILLERS = [size for size in range(24, 1033, 16) for _ in range(16)]
_OVERSIZED = [size + 64 for size in _CACHE_FILLERS]
_WRAP = 1 << 32
_OTHER_MAPPINGS = 1 << 28


class _Mallinfo2(ctypes.Structure):
    """What `mallinfo2` returns."""

    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS]


class _Mallinfo(ctypes.Structure):
    """What `mallinfo` returns. They are declared as ints, and hold the low bits of each count."""

    _fields_ = [(name, ctypes.c_uint) for name in _FIELDS]


class Counts(NamedTuple):
    """Bytes at one moment."""

    footprint: int
    free: int
    """Of the footprint."""
    mapped: int = 0
    """The whole process's private writable mappings."""


class Glibc(Allocator):
    """Reads `mallinfo2`, which sums all arenas."""

    has_size_classes = False
    trial_bytes = 64 << 20  # freeing 32 MiB or less would raise its threshold for mmap

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        library.realloc.restype, library.realloc.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_size_t]
        self._info = self._bind()

    def _bind(self) -> Any:
        self._library.mallinfo2.restype = _Mallinfo2
        return self._library.mallinfo2

    def _counts(self) -> Counts:
        info = self._info()
        footprint = info.arena + info.hblkhd
        return Counts(footprint, info.arena - info.uordblks)

    def in_use(self) -> int:
        counts = self._counts()
        return counts.footprint - counts.free

    def footprint(self) -> int:
        return self._counts().footprint

    def settled_in_use(self) -> int:
        """Freed chunks that it caches count as in use. With the cache full, that error is the same each time."""
        library = self._library
        # malloc may round a request up into the next bin. Shrinking a larger block is exact.
        for block in list(map(library.realloc, map(library.malloc, _OVERSIZED), _CACHE_FILLERS)):
            library.free(block)
        return self.in_use()


class OldGlibc(Glibc):
    """Reads `mallinfo`, whose counts wrap at 4 GiB. Differences are right, and levels may lack a multiple of that."""

    _last: Counts | None = None

    def _bind(self) -> Any:
        self._library.mallinfo.restype = _Mallinfo
        return self._library.mallinfo

    def _counts(self) -> Counts:
        wrapped = super()._counts()._replace(mapped=_mapped_bytes())
        self._last = counts = unwrapped(self._last or wrapped, wrapped)
        return counts


def unwrapped(last: Counts, wrapped: Counts) -> Counts:
    """Each count moved by the least that fits its low bits, unless the mappings moved with it by whole wraps more."""
    taken, freed = _nearest(wrapped.footprint - last.footprint), _nearest(wrapped.free - last.free)
    beyond = wrapped.mapped - last.mapped - taken
    if taken and abs(_nearest(beyond)) < _OTHER_MAPPINGS:
        taken += beyond - _nearest(beyond)
    return Counts(last.footprint + taken, last.free + freed, wrapped.mapped)


def _nearest(change: int) -> int:
    return (change + _WRAP // 2) % _WRAP - _WRAP // 2


def _mapped_bytes() -> int:
    try:
        return int(read_text("/proc/self/statm").split()[5]) * mmap.PAGESIZE
    except OSError as error:
        pass_on_if_the_jobs(error)
        return 0
