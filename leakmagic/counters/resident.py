"""Resident memory that malloc does not count: `mmap`, jemalloc, mimalloc. Linux only."""

import ctypes
import mmap
import re
from pathlib import Path

import numpy as np

from leakmagic.counters import malloc

_STATUS = Path("/proc/self/status")
_SIZE_LINE = re.compile(r"^(\w+):\s*(\d+) kB$", re.MULTILINE)


def sizes() -> dict[str, int]:
    """Linux's counts, such as VmRSS and RssFile, in bytes. Elsewhere there are none."""
    status = _STATUS.read_text(errors="replace") if _STATUS.exists() else ""
    return {name: int(size) * 1024 for name, size in _SIZE_LINE.findall(status)}


class Resident:
    """Mapped files are left out, since reading a dataset makes them resident. So is filling an array that was there."""

    def __init__(self) -> None:
        self._libc = ctypes.PyDLL(None) if malloc.is_exact() and sizes() else None
        self.old_buffers: set[tuple[int, int]] = set()
        """Addresses and sizes."""

    @property
    def is_available(self) -> bool:
        return self._libc is not None

    def read(self) -> int:
        counts = sizes()
        anonymous = counts.get("RssAnon", 0) + counts.get("RssShmem", 0)
        return anonymous - malloc.footprint() - sum(map(self._resident_part, self.old_buffers))

    def _resident_part(self, buffer: tuple[int, int]) -> int:
        assert self._libc
        address, size = buffer
        pages = np.zeros(size // mmap.PAGESIZE + 1, np.uint8)
        start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        # For a buffer that has been unmapped since, this fails and leaves the zeros.
        self._libc.mincore(start, ctypes.c_size_t(size), ctypes.c_void_p(pages.ctypes.data))
        return int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE
