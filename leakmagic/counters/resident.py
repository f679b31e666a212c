"""Memory that malloc does not count: `mmap`, a library's own allocator, or all of it if malloc keeps no count."""

import ctypes
import mmap

import numpy as np

from leakmagic.counters import malloc, private


class Resident:
    """Mapped files are left out, since reading a dataset makes them resident. So is filling an array that was there."""

    def __init__(self) -> None:
        self.is_available = malloc.is_exact() and private.private_bytes() is not None
        """As a counter beside malloc's own."""
        self._libc = None if private.is_committed() else ctypes.PyDLL(None)
        self.old_buffers: set[tuple[int, int]] = set()
        """Addresses and sizes."""

    def read(self) -> int:
        filled = sum(map(self._resident_part, self.old_buffers)) if self._libc else 0
        return (private.private_bytes() or 0) - malloc.footprint() - filled

    def _resident_part(self, buffer: tuple[int, int]) -> int:
        assert self._libc
        address, size = buffer
        pages = np.zeros(size // mmap.PAGESIZE + 1, np.uint8)
        start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        # For a buffer that has been unmapped since, this fails and leaves the zeros.
        self._libc.mincore(start, ctypes.c_size_t(size), ctypes.c_void_p(pages.ctypes.data))
        return int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE
