"""The process's own memory by the system's count, without the files that it maps."""

import ctypes
import os
import re
import sys
from functools import cache
from typing import Any

from psutil import Process

_STATUS, _STATUS_BUFFER = b"/proc/self/status", ctypes.c_char * (1 << 14)
_SIZE_LINE = re.compile(rb"\n((?:Vm|Rss)\w+):\s*(\d+) kB")
_RUSAGE_INFO_V0 = 0


class _Rusage(ctypes.Structure):
    """`rusage_info_v0` of macOS's <sys/resource.h>."""

    _fields_ = [
        ("uuid", ctypes.c_uint8 * 16),
        ("earlier", ctypes.c_uint64 * 7),
        ("phys_footprint", ctypes.c_uint64),
        ("later", ctypes.c_uint64 * 2),
    ]


def sizes() -> dict[str, int]:
    """Linux's counts, such as VmRSS and RssFile, in bytes. Elsewhere there are none.

    It keeps the GIL. Python's own calls let go of it seven times, and a busy run then has it for 5 ms each time.
    """
    if sys.platform != "linux":
        return {}
    status = _STATUS_BUFFER()
    if (file := system().open(_STATUS, os.O_RDONLY | os.O_CLOEXEC)) >= 0:
        system().read(file, status, ctypes.c_size_t(len(status)))
        system().close(file)
    return {name.decode(): int(size) * 1024 for name, size in _SIZE_LINE.findall(status.value)}


def is_committed() -> bool:
    """Return whether a page counts once it is allocated, and not once it is used."""
    return sys.platform == "win32"


def private_bytes() -> int | None:
    """Return the process's own bytes, or None if the system does not tell mapped files apart."""
    if is_committed():
        return int(Process().memory_info().vms)  # there, psutil's name for private bytes
    if sys.platform == "darwin":
        return physical_footprint(system())
    if "RssAnon" in (counts := sizes()):
        return counts["RssAnon"] + counts["RssShmem"]
    memory: Any = Process().memory_info()  # before Linux 4.5
    return int(memory.rss - memory.shared) if getattr(memory, "shared", 0) else None


@cache
def system() -> Any:
    return ctypes.PyDLL(None)


def physical_footprint(library: Any, pid: int = 0) -> int | None:
    """Anonymous pages, compressed or not, and what the GPU's driver maps."""
    usage = _Rusage()
    has_failed = library.proc_pid_rusage(pid or os.getpid(), _RUSAGE_INFO_V0, ctypes.byref(usage))
    return None if has_failed else usage.phys_footprint
