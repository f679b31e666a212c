"""High-water marks of the host's memory. Each tells how far it rose within each interval of a run."""

import mmap
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

from leakmagic.analysis.peak import resident_rises
from leakmagic.counters import allocators, private

_CLEAR_REFS, _RESET_PEAK = "/proc/self/clear_refs", b"5"
_BEGIN, _END = 7_777_771, 7_777_773
"""Mappings of these sizes stand for the ends of an interval in a capture."""
_ARENA = 1 << 20
_LARGEST_CAPTURE = 40 << 20
"""A larger one would take too long to read."""


class Mark:
    """The lack of one, which sees no rise. Call `begin` and `end` in turn, and `close` whatever happens."""

    def begin(self) -> None:
        """An interval starts."""

    def end(self) -> None:
        """It ends."""

    def rises(self, changes: Sequence[int]) -> list[int] | None:
        """Above each interval's start, given each one's change by the allocators' counts. None if it cannot tell."""
        return None

    def close(self) -> None:
        """From any thread or process."""


class KernelMark(Mark):
    """Linux's VmHWM, which it resets. Raises OSError where that cannot be done."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._highs: list[int] = []
        self._reset()
        if not {"VmHWM", "RssFile"} <= private.sizes().keys():
            raise OSError("this kernel does not tell its peak")

    @staticmethod
    def _reset() -> None:
        with open(_CLEAR_REFS, "wb", buffering=0) as file:
            file.write(_RESET_PEAK)

    def begin(self) -> None:
        """What malloc holds free is resident already, so using it again would not move the mark."""
        if allocator := allocators.current():
            allocator.trim()
        self._reset()
        sizes = private.sizes()
        self._starts.append(sizes["VmRSS"] - sizes["RssFile"])

    def end(self) -> None:
        sizes = private.sizes()
        self._highs.append(sizes["VmHWM"] - sizes["RssFile"])

    def rises(self, changes: Sequence[int]) -> list[int]:
        self.begin()
        return resident_rises(list(pairwise(self._starts)), self._highs, changes)


class MemrayMark(Mark):
    """By a capture of each allocation. Raises ImportError, or RuntimeError if memray is at work already."""

    def __init__(self) -> None:
        import memray

        self._memray, self._pid = memray, os.getpid()
        with ExitStack() as stack:
            self._capture = Path(stack.enter_context(tempfile.TemporaryDirectory()), "capture")
            self._tracking = stack.enter_context(ExitStack())
            destination: Any = memray.FileDestination(self._capture, compress_on_exit=False)
            self._tracking.enter_context(memray.Tracker(destination=destination))
            self._open = stack.pop_all()

    def begin(self) -> None:
        mmap.mmap(-1, _BEGIN).close()

    def end(self) -> None:
        mmap.mmap(-1, _END).close()
        if self._capture.exists() and self._capture.stat().st_size > _LARGEST_CAPTURE:
            self.close()

    def rises(self, changes: Sequence[int]) -> list[int] | None:
        """Of mappings, only the arenas of Python's objects count: the rest may be files, or mere reservations."""
        self._tracking.close()
        if not self._capture.exists():
            return None
        kinds = self._memray.AllocatorType
        frees, mapping, sizes = {int(kinds.FREE), int(kinds.MUNMAP)}, int(kinds.MMAP), dict[int, int]()
        rises, level, high = [], 0, 0
        with self._memray.FileReader(self._capture) as reader:
            for record in reader.get_allocation_records():
                if (kind := record.allocator) in frees:
                    level -= sizes.pop(record.address, 0)
                elif kind != mapping or record.size == _ARENA:
                    sizes[record.address] = record.size
                    level += record.size
                    high = max(high, level)
                elif record.size == _BEGIN:
                    level = high = 0
                elif record.size == _END:
                    rises.append(high)
        return rises if len(rises) == len(changes) else None

    def close(self) -> None:
        if os.getpid() == self._pid:  # a forked child would delete its parent's capture
            self._open.close()
