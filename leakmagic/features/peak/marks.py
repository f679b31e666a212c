"""How far the host's memory rose inside each interval of a run: by memray, by samples, or by both."""

import ctypes
import sys
import tempfile
import threading
import tracemalloc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from os import getpid, stat
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from leakmagic.blame.allocations import import_memray
from leakmagic.counters import malloc
from leakmagic.counters.sampler import Sampler
from leakmagic.features.peak.small_objects import SmallObjects, object_count
from leakmagic.runtime.faults import Tolerating
from leakmagic.runtime.tracing import keeping_profiler

_SAMPLE_SECONDS, _WATCH_SECONDS = 0.001, 0.25
_FULL_CAPTURE, _LARGEST_CAPTURE = 16 << 20, 40 << 20
"""A capture is replaced at the first size if its interval has ended, and cut short at the second if it has not.

Reading takes about a second for each 10 MB.
"""
_NEVER_MS = 1 << 30
"""The period of memray's own readings, whose thread would pass for one of the user's that works."""
_BEGIN, _END = 7_777_771, 7_777_773
"""Mappings of these sizes stand for the ends of an interval in a capture."""
LARGEST_OBJECT = 512
"""Python's own allocator serves blocks up to this size. malloc does not count them."""
_ALIGNMENT, _PAGE, _ARENA = 16, 1 << 12, 1 << 20


class Seen(NamedTuple):
    """What a mark saw of one interval, in bytes."""

    rise: int
    """From the interval's start to its highest point."""
    objects: int | None = None
    """The change in Python's small objects, if the mark sees them."""
    objects_before: int | None = None
    """The same, between the last interval's end and this one's start."""


class Mark(Protocol):
    """A high-water mark of the host's memory. Call `begin` and `end` in turn, and `close` whatever happens."""

    @property
    def is_full(self) -> bool:
        """Whether another mark should take the next interval."""

    def begin(self) -> None: ...

    def end(self) -> None: ...

    def rest(self) -> None:
        """Do nothing until the next `begin`. During a snapshot, a thread of ours would pass for one of the user's."""

    def stop(self) -> None:
        """Stop watching, from any thread. `read` still works."""

    def read(self, object_bytes: int) -> list[Seen | None]:
        """Return an entry for each interval, and None for one that it missed. `object_bytes` is their usual size."""

    def close(self) -> None:
        """Stop, and free everything, from any thread or process."""


class SampledMark:
    """Reads the allocators' counts from a thread. It misses what comes and goes between two readings."""

    is_full = False

    def __init__(
        self,
    ) -> None:
        self._small_objects = SmallObjects()
        self._seen: list[Seen | None] = []
        self._start = self._high = 0
        self._lock, self._is_wanted = threading.Lock(), threading.Event()
        self._sampler = Sampler(_SAMPLE_SECONDS)
        self._sampler.start(self._sample)

    def _level(self) -> int:
        return malloc.rough_bytes() + self._small_objects.bytes_of(object_count())

    def _sample(self) -> None:
        self._is_wanted.wait()
        with self._lock:
            self._high = max(self._high, self._level())

    def begin(self) -> None:
        self._is_wanted.set()
        with self._lock:
            self._start = self._high = self._level()

    def end(self) -> None:
        self._seen.append(Seen(self._high - self._start))

    def rest(self) -> None:
        self._is_wanted.clear()

    def stop(self) -> None:
        self._is_wanted.set()
        self._sampler.stop()

    def read(self, object_bytes: int) -> list[Seen | None]:
        return self._seen

    def close(self) -> None:
        self.stop()


class HigherMark:
    """A capture that leaves out Python's small objects, and samples that have them. The higher of the two counts."""

    def __init__(self, capture: Mark, samples: Mark) -> None:
        self._capture, self._samples = capture, samples

    @property
    def is_full(self) -> bool:
        return self._capture.is_full

    def begin(self) -> None:
        self._samples.begin()
        self._capture.begin()

    def end(self) -> None:
        self._capture.end()
        self._samples.end()

    def rest(self) -> None:
        self._samples.rest()

    def stop(self) -> None:
        self._samples.stop()
        self._capture.stop()

    def read(self, object_bytes: int) -> list[Seen | None]:
        pairs = zip(self._capture.read(object_bytes), self._samples.read(object_bytes), strict=False)
        return [Seen(max(one.rise, other.rise)) if one and other else None for one, other in pairs]

    def close(self) -> None:
        self._samples.close()
        self._capture.close()


class MemrayMark:
    """Has memray capture each allocation. Raises ImportError, or RuntimeError if memray is at work already."""

    def __init__(self, sees_objects: bool) -> None:
        """With `sees_objects` it captures Python's small objects too, which fills a capture far sooner."""
        memray = import_memray()
        self._memray, self._sees_objects, self._pid = memray, sees_objects, getpid()
        self._intervals, self._is_stopped = 0, False
        self._watchdog = Sampler(_WATCH_SECONDS)
        with ExitStack() as stack:
            self._capture = Path(stack.enter_context(tempfile.TemporaryDirectory()), "capture")
            self._tracking = stack.enter_context(ExitStack())
            destination: Any = memray.FileDestination(self._capture, compress_on_exit=False)
            self._tracking.enter_context(
                memray.Tracker(
                    destination=destination, memory_interval_ms=_NEVER_MS, trace_python_allocators=sees_objects
                )
            )
            # memray's profile function keeps pointers to this stack's frames. If we run in a trace function, it never
            # learns that they have ended, and crashes. We need no stacks, and without the function it reads none.
            sys.setprofile(None)
            self._open = stack.pop_all()
        self._watchdog.start(self._cut_short_if_too_large)

    @property
    def is_full(self) -> bool:
        return self._is_stopped or self._size() > (_FULL_CAPTURE if self._sees_objects else _LARGEST_CAPTURE)

    def _size(self) -> int:
        with Tolerating(OSError):  # the run may have emptied the temporary folder
            return stat(self._capture).st_size
        return 0

    def _cut_short_if_too_large(self) -> None:
        """Keep one long interval from filling the disk."""
        if self._size() > _LARGEST_CAPTURE:
            self._stop_tracking()

    def _stop_tracking(self) -> None:
        self._is_stopped = True
        is_hooked = self._sees_objects and tracemalloc.is_tracing()
        with keeping_profiler(), _keeping_allocators() if is_hooked else nullcontext():
            self._tracking.close()

    def begin(self) -> None:
        _map_briefly(_BEGIN)

    def end(self) -> None:
        _map_briefly(_END)
        self._intervals += 1

    def rest(self) -> None:
        """Its threads sleep nearly all the time."""

    def stop(self) -> None:
        if getpid() == self._pid:  # in a forked child, the capture is still the parent's
            self._watchdog.stop()
            self._stop_tracking()

    def read(self, object_bytes: int) -> list[Seen | None]:
        self.stop()
        seen: list[Seen | None] = []
        if self._size():
            with self._memray.FileReader(self._capture) as reader:
                seen += _replay(reader.get_allocation_records(), self._memray.AllocatorType, object_bytes)
        if not (self._sees_objects and malloc.is_exact()):
            seen = [Seen(interval.rise) for interval in seen if interval]
        return seen + [None] * (self._intervals - len(seen))

    def close(self) -> None:
        if getpid() == self._pid:
            self.stop()
            self._open.close()


def _replay(records: Iterator[Any], kinds: Any, object_bytes: int) -> Iterator[Seen]:
    """Add up a capture's records, and yield what each interval did. A free has an address, and no size."""
    object_free, mapping = int(kinds.PYMALLOC_FREE), int(kinds.MMAP)
    frees = {int(kinds.FREE), int(kinds.MUNMAP)}
    object_kinds = {int(kinds.PYMALLOC_MALLOC), int(kinds.PYMALLOC_CALLOC), int(kinds.PYMALLOC_REALLOC)}
    sizes: dict[int, int] = {}  # by address
    # Small objects on one page have one size. To keep each one's address would take more memory than they do.
    object_sizes: dict[int, int] = {}  # by page
    blocks = objects = objects_before = high = 0
    has_arena = False
    for record in records:
        kind, address = record.allocator, record.address
        if kind == object_free and address not in sizes:
            objects -= object_sizes.get(address // _PAGE, object_bytes)
            continue
        if kind == object_free or kind in frees:
            blocks -= sizes.pop(address, 0)
            continue
        size = record.size
        if kind in object_kinds and size <= LARGEST_OBJECT:
            object_sizes[address // _PAGE] = size = size + -size % _ALIGNMENT
            objects += size
        elif kind != mapping or (size == _ARENA and has_arena):  # other mappings may be files, or mere reservations
            sizes[address] = size
            blocks += size
        elif size == _ARENA:  # for objects that the capture does not see. An interval's last one may be all but empty
            has_arena = True
        elif size == _BEGIN:
            objects_before, objects, blocks, high, has_arena = objects, 0, 0, 0, False
        elif size == _END:
            yield Seen(high, objects, objects_before)
            objects = 0
        if blocks + objects > high:
            high = blocks + objects


@contextmanager
def _keeping_allocators() -> Iterator[None]:
    """Keep the hooks of a tracemalloc that the run has started. memray removes them when it removes its own."""
    allocators = [(ctypes.c_void_p * 5)() for _ in range(3)]  # a `PyMemAllocatorEx` for each domain
    for domain, allocator in enumerate(allocators):
        ctypes.pythonapi.PyMem_GetAllocator(domain, allocator)
    try:
        yield
    finally:
        for domain, allocator in enumerate(allocators):
            ctypes.pythonapi.PyMem_SetAllocator(domain, allocator)


class _ArenaAllocator(ctypes.Structure):
    """`PyObjectArenaAllocator`."""

    _fields_ = [
        ("ctx", ctypes.c_void_p),
        ("alloc", ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)),
        ("free", ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)),
    ]


def _map_briefly(size: int) -> None:
    """Leave a marker in the capture, by mapping memory as Python maps an arena.

    memray would not see a call through ctypes. `mmap.mmap` lets go of the GIL, so that what another thread takes
    between the marker and our reading of the counts would count twice.
    """
    allocator = _ArenaAllocator()
    ctypes.pythonapi.PyObject_GetArenaAllocator(ctypes.byref(allocator))
    if address := allocator.alloc(allocator.ctx, size):
        allocator.free(allocator.ctx, address, size)
