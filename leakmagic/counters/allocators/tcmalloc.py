"""gperftools' tcmalloc, where it is preloaded."""

import ctypes

from leakmagic.counters.allocators.allocator import Allocator


class Tcmalloc(Allocator):
    """Reads its numeric properties."""

    def in_use(self) -> int:
        """Return the bytes handed out, without what its caches hold."""
        return self._read(b"generic.current_allocated_bytes")

    def footprint(self) -> int:
        return self._read(b"generic.heap_size") - self._read(b"tcmalloc.pageheap_unmapped_bytes")

    def _read(self, name: bytes) -> int:
        value = ctypes.c_size_t()
        if not self._library.MallocExtension_GetNumericProperty(name, ctypes.byref(value)):
            raise LookupError(name)
        return value.value
