"""The bytes of Python's small objects, which malloc does not count."""

import ctypes
import re
import sys

from leakmagic.counters import malloc, private

USUAL_BYTES = 48
"""The size that a small object is taken to have, where its true size is not known."""
_FEW = 100
"""A change by fewer objects than this is estimated, since to read their sizes takes longer than most lines do."""
_IN_USE, _LONGEST_TABLE = re.compile(rb"# bytes in allocated blocks *= *([\d,]+)"), 1 << 13


def object_count() -> int:
    """Return the number of Python's small objects, or 0 if `malloc.rough_bytes` includes their memory."""
    return sys.getallocatedblocks() if malloc.is_exact() else 0


class SmallObjects:
    """Reads their bytes. It is for one thread at a time."""

    def __init__(self) -> None:
        self._count = self._bytes = 0

    def bytes_of(self, count: int) -> int:
        """Return their bytes, given what `object_count` has just returned."""
        if abs(count - self._count) >= _FEW:
            self._count, self._bytes = count, _allocated_bytes() or USUAL_BYTES * count
        return self._bytes + USUAL_BYTES * (count - self._count)


def _allocated_bytes() -> int | None:
    """Return the total of the table that `sys._debugmallocstats` prints, if Python exports its C function."""
    if not hasattr(ctypes.pythonapi, "_PyObject_DebugMallocStats"):
        return None
    libc, table = private.system(), ctypes.create_string_buffer(_LONGEST_TABLE)
    libc.fmemopen.restype = ctypes.c_void_p
    if not (stream := ctypes.c_void_p(libc.fmemopen(table, ctypes.c_size_t(len(table)), b"w"))):
        return None
    ctypes.pythonapi._PyObject_DebugMallocStats(stream)
    libc.fclose(stream)
    found = _IN_USE.search(table.value)
    return int(found[1].replace(b",", b"")) if found else None
