"""What we ask of a malloc."""

import ctypes
from abc import ABC, abstractmethod
from typing import Any


class Allocator(ABC):
    """Reads the counts of one malloc, through the library that has its functions."""

    has_size_classes = True
    """It rounds a large block up by a share of its size, and not by a few bytes."""
    trial_bytes = 8 << 20

    def __init__(self, library: Any) -> None:
        self._library = library
        library.malloc.restype, library.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
        library.free.restype, library.free.argtypes = None, [ctypes.c_void_p]

    @abstractmethod
    def in_use(self) -> int:
        """What it has handed out."""

    @abstractmethod
    def footprint(self) -> int:
        """What it has taken from the system."""

    def settled_in_use(self) -> int:
        """Without the noise of its caches, at some cost."""
        return self.in_use()

    def counts_malloc(self) -> bool:
        before, block = self.in_use(), self._library.malloc(self.trial_bytes)  # never touched, so it costs no memory
        try:
            return self.in_use() - before > self.trial_bytes // 2
        finally:
            self._library.free(block)
