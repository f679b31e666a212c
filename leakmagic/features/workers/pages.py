"""Finds child processes, and reads how much memory they have to themselves."""

import mmap
import os
import re
import sys
from collections.abc import Sequence
from io import FileIO

import psutil
from psutil import Process

from leakmagic.counters import private
from leakmagic.counters.files import read_text
from leakmagic.features.workers.owners import pid_of
from leakmagic.runtime.classes import attributes
from leakmagic.runtime.faults import Tolerating, pass_on_if_the_jobs

_MAPPING = re.compile(r"Private_Dirty: +(\d+) kB\n(?:.*\n)?Anonymous: +([1-9]\d*)")
_PAGE_ENTRY, _EXCLUSIVE_BIT = 8, 56


def children() -> dict[int, str]:
    """Return the names of all descendants, by pid. It reads the whole process table."""
    found = {}
    for child in Process().children(recursive=True):
        with Tolerating(psutil.Error):  # it has ended, or is not ours to read
            found[child.pid] = child.name()
    return found


def started_children() -> set[int]:
    """Return the children of `multiprocessing`, cheaply. `active_children` would reap the ones that have ended."""
    known = attributes(sys.modules.get("multiprocessing.process")).get("_children", ())
    return set(filter(None, map(pid_of, list(known))))


def child_memory(pid: int) -> tuple[int, int] | None:
    """Return the anonymous bytes that it alone maps, and all that it maps, without shared memory or files.

    The first also rises as a forked child copies pages. The second misses what goes into the free heap it inherited.
    """
    with Tolerating(OSError):
        if sizes := [(int(a), int(b)) for a, b in _MAPPING.findall(read_text(f"/proc/{pid}/smaps"))]:
            return 1024 * sum(map(min, sizes)), 1024 * sum(anonymous for _, anonymous in sizes)
    with Tolerating(psutil.Error):
        if size := _private_bytes(pid):
            return size, size
    return None


def _private_bytes(pid: int) -> int:
    """Not psutil's unique set size, which needs root on macOS."""
    if psutil.MACOS:
        return private.physical_footprint(private.system(), pid) or 0
    info = Process(pid).memory_info()
    return int(info.vms if psutil.WINDOWS else info.rss - getattr(info, "shared", 0))  # there, vms is the commit charge


def are_copied(pid: int, addresses: Sequence[int]) -> list[bool]:
    """Return for each address whether a forked child has that page to itself. Where Linux does not tell, none is."""
    try:
        with FileIO(f"/proc/{pid}/pagemap") as pages:
            entries = [os.pread(pages.fileno(), _PAGE_ENTRY, at // mmap.PAGESIZE * _PAGE_ENTRY) for at in addresses]
    except OSError as error:
        pass_on_if_the_jobs(error)
        return [False] * len(addresses)
    return [bool(int.from_bytes(entry, sys.byteorder) >> _EXCLUSIVE_BIT & 1) for entry in entries]
