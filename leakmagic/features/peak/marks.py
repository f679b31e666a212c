"""High-water marks of the host's memory. Each tells how far it rose within each interval of a run."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Protocol

from leakmagic.counters import allocators, malloc, private
from leakmagic.counters.sampler import Sampler
from leakmagic.features.peak import pymalloc
from leakmagic.features.peak.levels import Ascent, Reading
from leakmagic.features.peak.thresholds import PEAK_NOISE

_SAMPLE_SECONDS = 0.001
_CLEAR_REFS, _RESET_PEAK = "/proc/self/clear_refs", b"5"
_BEGIN, _END = 7_777_771, 7_777_773
"""Mappings of these sizes stand for the ends of an interval in a capture."""
_ARENA = 1 << 20
_NEVER_MS = 1 << 30
"""For memray's own readings, whose thread would pass for one of the user's that works."""
_LARGEST_CAPTURE = 40 << 20
"""A larger one would take too long to read."""


class Mark(Protocol):
    """Call `begin` and `end` in turn, and `close` whatever happens.

    Both give the host's level. The mark's own work is not between the two: it leaves more than a quick line does.
    """

    def begin(self) -> int: ...

    def end(self, read: Callable[[], int]) -> int: ...

    def rest(self) -> None:
        """Until the next `begin`. A thread of ours would pass for one of the user's that works during a snapshot."""

    def rises(self) -> list[int] | None:
        """Above each interval's start. None if it cannot tell."""

    def close(self) -> None:
        """From any thread or process."""


def host_level() -> int:
    """Where malloc keeps no count, the system's includes Python's objects."""
    return malloc.rough_bytes() + (pymalloc.in_use() if malloc.is_exact() else 0)


def _reset_resident_peak() -> None:
    with open(_CLEAR_REFS, "wb", buffering=0) as file:
        file.write(_RESET_PEAK)


def _resident() -> tuple[int, int]:
    """Now, and at its highest. Both are without mapped files."""
    sizes = private.sizes()
    return sizes["VmRSS"] - sizes["RssFile"], sizes["VmHWM"] - sizes["RssFile"]


class SampledMark:
    """By the allocators' counts, read from a thread, and between two readings by Linux's VmHWM.

    VmHWM alone would also count the holes that a long call leaves in the heap: 60% more, in a backward pass.
    It is reset only between intervals, since a whole peak can pass between the thread's reading it and a reset.
    """

    def __init__(self) -> None:
        self.has_kernels = False
        with suppress(OSError):
            _reset_resident_peak()
            self.has_kernels = {"VmHWM", "RssFile"} <= private.sizes().keys()
        self._rises: list[int] = []
        self._ascent: Ascent | None = None
        self._level, self._unfilled, self._lock = 0, 0, threading.Lock()
        self._is_wanted = threading.Event()
        self._sampler = Sampler(_SAMPLE_SECONDS)
        self._sampler.start(self._sample, self._is_overdue if self.has_kernels else None)

    def _read(self) -> Reading:
        if not self.has_kernels:
            return Reading(host_level())
        # The run goes on meanwhile. What it unmaps would pass for a hole, and hide a later rise.
        (before, highest), level, (after, _) = _resident(), host_level(), _resident()
        return Reading(level, min(before, after), highest)

    def _is_overdue(self) -> bool:
        self._is_wanted.wait()
        with self._lock:
            return bool(self._ascent and self._ascent.is_overdue(_resident()[1]))

    def _sample(self) -> None:
        self._is_wanted.wait()
        with self._lock:
            if self._ascent:
                self._ascent.add(self._read())

    def _trim(self) -> None:
        if self.has_kernels and (allocator := allocators.current()):
            allocator.trim()

    def begin(self) -> int:
        """What malloc holds free is resident already, so using it again would not move the kernel's mark."""
        self._trim()
        if self.has_kernels:
            _reset_resident_peak()
        self._is_wanted.set()
        ascent = Ascent(self._read(), self._unfilled)
        self._level = host_level()
        self._ascent = ascent
        return self._level

    def end(self, read: Callable[[], int]) -> int:
        with self._lock:
            ascent, self._ascent = self._ascent, None
        level = read()
        if ascent:
            ascent.add(last := self._read())
            self._rises.append(ascent.start + ascent.rise - self._level)
            self._unfilled = ascent.unfilled
            if ascent.unfilled > PEAK_NOISE:
                self._trim()  # now, before a snapshot leaves holes of its own
                self._unfilled = ascent.unfilled_after(max(0, last.resident - self._read().resident))
        return level

    def rest(self) -> None:
        self._is_wanted.clear()

    def rises(self) -> list[int]:
        return self._rises

    def close(self) -> None:
        self._is_wanted.set()
        self._sampler.stop()


class MemrayMark:
    """By a capture of each allocation. Raises ImportError, or RuntimeError if memray is at work already."""

    def __init__(self) -> None:
        import memray

        self._memray, self._pid = memray, os.getpid()
        with ExitStack() as stack:
            self._capture = Path(stack.enter_context(tempfile.TemporaryDirectory()), "capture")
            self._tracking = stack.enter_context(ExitStack())
            destination: Any = memray.FileDestination(self._capture, compress_on_exit=False)
            self._tracking.enter_context(memray.Tracker(destination=destination, memory_interval_ms=_NEVER_MS))
            # memray's profile function keeps pointers to this stack's frames. If we run in a trace function, it never
            # learns that they have ended, and crashes. We need no stacks, and without the function it reads none.
            sys.setprofile(None)
            self._open = stack.pop_all()

    def begin(self) -> int:
        pymalloc.map_briefly(_BEGIN)  # with the GIL, or what a thread takes before the reading would count twice
        return host_level()

    def end(self, read: Callable[[], int]) -> int:
        pymalloc.map_briefly(_END)
        level = read()
        if self._capture.exists() and self._capture.stat().st_size > _LARGEST_CAPTURE:
            self.close()
        return level

    def rest(self) -> None:
        """memray's thread sleeps already."""

    def rises(self) -> list[int] | None:
        """Of mappings, only the arenas of Python's objects count: the rest may be files, or mere reservations.

        One arena of each interval does not, since the last may be all but empty.
        """
        self._tracking.close()
        if not self._capture.exists():
            return None
        kinds = self._memray.AllocatorType
        frees, mapping, sizes = {int(kinds.FREE), int(kinds.MUNMAP)}, int(kinds.MMAP), dict[int, int]()
        rises, level, high, has_arena = [], 0, 0, False
        with self._memray.FileReader(self._capture) as reader:
            for record in reader.get_allocation_records():
                if (kind := record.allocator) in frees:
                    level -= sizes.pop(record.address, 0)
                elif kind == mapping and record.size == _ARENA and not has_arena:
                    has_arena = True
                elif kind != mapping or record.size == _ARENA:
                    sizes[record.address] = record.size
                    level += record.size
                    high = max(high, level)
                elif record.size == _BEGIN:
                    level, high, has_arena = 0, 0, False
                elif record.size == _END:
                    rises.append(high)
        return rises

    def close(self) -> None:
        if os.getpid() == self._pid:  # a forked child would delete its parent's capture
            self._open.close()
