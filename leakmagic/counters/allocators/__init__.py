"""The mallocs that count what they have handed out, one file for each, and which of them is in use."""

import ctypes
import os
from contextlib import suppress
from functools import cache
from typing import Any

from leakmagic.counters.allocators.allocator import Allocator
from leakmagic.counters.allocators.darwin import Darwin
from leakmagic.counters.allocators.glibc import Glibc, OldGlibc
from leakmagic.counters.allocators.jemalloc import Jemalloc
from leakmagic.counters.allocators.tcmalloc import Tcmalloc

# tcmalloc has a `mallinfo` too, so those that replace the system's come first.
_KINDS = (Jemalloc, Tcmalloc, Darwin, Glibc, OldGlibc)


@cache
def current() -> Allocator | None:
    """Return the malloc in use, or None if it keeps no count that we can read, as with mimalloc, musl and Windows."""
    return find(ctypes.PyDLL(None)) if os.name == "posix" else None


def find(library: Any) -> Allocator | None:
    """A counter may be there though another allocator serves `malloc`, so each is tried on a block."""
    for kind in _KINDS:
        with suppress(AttributeError, LookupError):  # no such function, or it was built without statistics
            if (allocator := kind(library)).counts_malloc():
                return allocator
    return None
