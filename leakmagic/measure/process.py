"""Counters of the whole process: the native heap, descriptors and threads."""

import ctypes
import os
from collections.abc import Callable
from functools import cache

import psutil


class _Mallinfo2(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


@cache
def _mallinfo2() -> Callable[[], _Mallinfo2] | None:
    """glibc has it from 2.33."""
    function = getattr(ctypes.PyDLL(None), "mallinfo2", None) if os.name == "posix" else None
    if function is not None:
        function.restype = _Mallinfo2
    return function


def native_is_exact() -> bool:
    return _mallinfo2() is not None


def native_bytes() -> int:
    """What malloc has handed out or, where it will not say, the resident set."""
    if read := _mallinfo2():
        info = read()
        return int(info.uordblks + info.hblkhd)
    return psutil.Process().memory_info().rss


def descriptors() -> int:
    process = psutil.Process()
    return int(getattr(process, "num_fds" if os.name == "posix" else "num_handles")())


def threads() -> int:
    return psutil.Process().num_threads()


RESOURCES = {"descriptor": descriptors, "thread": threads}
