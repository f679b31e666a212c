"""Traces two runs with the tool that sees a heap. What the first allocates and the second does not free is lost."""

import gc
import json
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from random import getstate, setstate
from types import CodeType, FrameType
from typing import Any, NamedTuple

from leakmagic.blame.source import Site, Stack, site_of
from leakmagic.blame.trace import TOP_FRAME, Tracer
from leakmagic.counters.limits import has_room_for_memray
from leakmagic.runtime.clock import Clock
from leakmagic.runtime.faults import Faults
from leakmagic.runtime.tracing import can_hook_threads, keeping_profiler

RUNS = 2
_MARK = 7_777_777
_READING_SECONDS = 120
_DEEPEST = 100
_SAMPLED_BLOCKS = 10_000


class Survivors(NamedTuple):
    """What one stack allocated in a run, and still has a run later."""

    places: Stack
    size: int
    blocks: int = 0
    examples: Sequence[tuple[int, int]] = ()
    """Addresses and sizes. tracemalloc gives no address."""
    frames: Sequence[tuple[str, str]] = ()
    """Native functions and their files, the innermost first."""
    is_mapped: bool = False


class Allocations:
    """Finds what one traced run allocates and the next does not free. Whatever happens, call `close` afterwards."""

    detail = "the line that allocates"

    def __init__(self, is_top: Callable[[FrameType], bool], faults: Faults, clock: Clock) -> None:
        self._is_top, self._faults, self._clock = is_top, faults, clock
        self._tops: list[CodeType] = []
        self._open = ExitStack()
        self.has_run = False
        self.survivors: list[Survivors] = []

    def tracers(self, first: Tracer | None = None) -> Iterator[Tracer]:
        """Yield the two runs' tracers. The first run can serve another purpose too, under the tracer `first`."""
        first, is_on, self.has_run = first or self._tracer(), False, True
        with self._faults.losing(self.detail):
            self._start()
            is_on = True
        if is_on:
            yield first
            self._tops = list(first.top_codes.values())
            with self._faults.losing(self.detail):
                self._end_first_run()
            yield self._tracer()
            with self._faults.losing(self.detail):
                self._finish()
        self.close()

    def site(self, places: Stack) -> Site:
        """Return the call stack that a tool's files and lines stand for."""
        return site_of(places, self._tops)

    def close(self) -> None:
        self._open.close()

    def _tracer(self) -> Tracer:
        return Tracer(self._is_top, self._faults, self._clock, level=TOP_FRAME)

    def _start(self) -> None:
        raise NotImplementedError

    def _end_first_run(self) -> None:
        raise NotImplementedError

    def _finish(self) -> None:
        raise NotImplementedError


class PythonAllocations(Allocations):
    """Traces with tracemalloc, which also sees numpy's data. If the user has started it, it is only read."""

    def _start(self) -> None:
        if not tracemalloc.is_tracing():
            self._open.callback(tracemalloc.stop)
            tracemalloc.start(_DEEPEST)

    def _end_first_run(self) -> None:
        gc.collect()
        self._first = [tracemalloc.take_snapshot()]
        self._open.callback(self._first.clear)

    def _finish(self) -> None:
        gc.collect()
        before, after = self._first[0], tracemalloc.take_snapshot()
        self.close()
        examples = defaultdict(list)
        for trace in after.traces[:: len(after.traces) // _SAMPLED_BLOCKS + 1]:
            examples[trace.traceback].append((0, trace.size))
        self.survivors = [
            Survivors(places(stack.traceback), stack.size_diff, stack.count_diff, examples.get(stack.traceback, ()))
            for stack in after.compare_to(before, "traceback")
            if stack.count_diff > 0 and stack.traceback[-1].filename != tracemalloc.__file__
        ]


def places(traceback: tracemalloc.Traceback | None) -> Stack:
    """Return the files and lines of a traceback, the outermost first."""
    return tuple((frame.filename, frame.lineno) for frame in traceback or ())


def has_memray() -> bool:
    return find_spec("memray") is not None


def import_memray() -> Any:
    """Return the module. What some of its releases import draws from the job's random numbers, so put those back."""
    state = None if "memray" in sys.modules else getstate()
    try:
        return import_module("memray")
    finally:
        if state:
            setstate(state)


def is_profiled() -> bool:
    """Return whether a profiler is running. memray takes every thread's profile function, and so would stop it."""
    return sys.getprofile() is not None or threading.getprofile() is not None


def memrays_obstacle() -> str:
    """Return what the user must do before memray can take stacks, if anything."""
    if is_profiled():
        return "stop the profiler first"
    if not can_hook_threads():
        return "run it without the audit hook, or on Python 3.12 or newer"
    if not has_room_for_memray():
        return "raise this process's `ulimit` on addresses and open files"
    # Inside a trace function, such as a debugger's, memray would not learn that frames end, and would crash.
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    sys.setprofile(None)
    return "" if events else "leave the debugger first"


class NativeAllocations(Allocations):
    """Traces with memray, and has a child process read its capture."""

    detail = "the native stack"

    def _start(self) -> None:
        memray = import_memray()
        self._capture = Path(self._open.enter_context(tempfile.TemporaryDirectory()), "capture")
        self._tracking = self._open.enter_context(ExitStack())
        destination: Any = memray.FileDestination(self._capture, compress_on_exit=False)
        self._tracking.enter_context(memray.Tracker(destination=destination, native_traces=True))

    def _end_first_run(self) -> None:
        mmap.mmap(-1, _MARK).close()

    def _finish(self) -> None:
        gc.collect()
        with keeping_profiler():
            self._tracking.close()
        # With those servers named, memray would download symbols.
        environment = {**os.environ, "DEBUGINFOD_URLS": "", "PYTHONPATH": _folder_of("memray")}
        script = Path(__file__).with_name("capture.py")
        done = subprocess.run(
            [sys.executable, script, self._capture, str(_MARK)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            cwd=self._capture.parent,
            env=environment,
            timeout=_READING_SECONDS,
        )
        self.survivors = [
            Survivors(
                tuple(map(tuple, stack["python"])),
                stack["size"],
                0,
                stack["blocks"],
                stack["native"],
                stack["is_mapped"],
            )
            for stack in json.loads(done.stdout)
        ]


def _folder_of(package: str) -> str:
    return str(Path(sys.modules[package].__path__[0]).parent)
