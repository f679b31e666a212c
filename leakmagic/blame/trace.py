"""Runs the code once more, line by line, and notes the line on which each watched value changes."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, Protocol

from leakmagic.blame.backward import BackwardThreads
from leakmagic.blame.source import Site, Spot
from leakmagic.libraries import hidden_from_compilers
from leakmagic.runtime.faults import Faults
from leakmagic.runtime.frames import Running, own_stack, variables_along
from leakmagic.runtime.origin import is_library, is_our_code

# What we may spend at each level of detail, before we go to the next.
_SECONDS_PER_LEVEL = 2.0
EVERY_FRAME, USERS_FRAMES, TOP_FRAME, NO_FRAME = range(4)
_TraceFunction = Callable[[FrameType, str, object], Any]


class Probe(Protocol):
    """Reads a value after each line, and is told where it changed."""

    def read(self) -> Any: ...

    def note(self, site: Site, before: Any, after: Any) -> None: ...


@dataclass
class Visit:
    """A line that ran."""

    site: Site
    count: int = 0
    last: int = 0
    """Higher for a line that ran later."""


def _callback(function: _TraceFunction) -> _TraceFunction:
    """After each event Python 3.10 writes back a copy of the frame's variables, undoing other threads' writes."""
    if sys.version_info >= (3, 11):
        return function

    def with_a_fresh_copy(frame: FrameType, event: str, argument: object) -> Any:
        result = function(frame, event, argument)
        _ = frame.f_locals
        return result

    return with_a_fresh_copy


class Tracer:
    """Traces one run. If it fails, the run goes on untraced."""

    detail = "the storing line"

    def __init__(
        self,
        is_top: Callable[[FrameType], bool],
        faults: Faults,
        probes: Sequence[Probe] = (),
        users_probes: Sequence[Probe] = (),
        *,
        top_only: bool = False,
        lists_visits: bool = False,
    ) -> None:
        """`users_probes` are not read inside libraries."""
        self.visits: dict[tuple[int, int, int], Visit] = {}
        """By code address, line, and line of the top frame."""
        self.top_codes: dict[int, CodeType] = {}
        self._is_top, self._faults = is_top, faults
        self._probes = list(probes)
        self._all_probes = [*probes, *users_probes]
        self._values: list[Any] = []
        self._level = TOP_FRAME if top_only else EVERY_FRAME
        self._lists_visits = lists_visits
        self._spent, self._seconds_per_level = 0.0, _SECONDS_PER_LEVEL
        self._needs_top = True
        self._clock = 0
        self._lines: dict[int, int] = {}  # by frame address, the line that is running
        self._top: Spot | None = None
        self._on_events: list[_TraceFunction] = []  # by level
        self._previous: Any = None
        self._backward: BackwardThreads | None = None
        self._joined: dict[int, tuple[Any, bool]] = {}  # by frame address, how it was traced before
        self.saw_every_line = True
        """Of the top frame."""

    def __enter__(self) -> None:
        on_call, *self._on_events = (
            hidden_from_compilers(_callback(function))
            for function in (self._on_call, self._on_library_event, self._on_users_event, self._on_top_event)
        )
        self._previous = sys.gettrace()
        for frame, _ in reversed(self._running()):
            if callback := Tracer._on_call(self, frame, "call", None):  # as no event of a subclass's
                self._joined[id(frame)] = frame.f_trace, frame.f_trace_lines
                frame.f_trace, frame.f_trace_lines = callback, True
        self._backward = BackwardThreads(on_call) if self._level < TOP_FRAME else None
        sys.settrace(on_call)

    def _running(self) -> list[Running]:
        """If a run is an iteration, the cell is running already: the frames up to its own."""
        stack = own_stack()
        return stack[: max((at + 1 for at, one in enumerate(stack) if self._is_top(one.frame)), default=0)]

    def __exit__(self, *error: object) -> None:
        sys.settrace(self._previous)
        running = self._running()
        for frame, _ in running:
            if frame.f_trace in self._on_events:
                frame.f_trace, frame.f_trace_lines = self._joined.get(id(frame), (None, True))
        variables_along(running)
        self.saw_every_line = self._level <= TOP_FRAME
        self._level = NO_FRAME
        self._previous, self._joined = None, {}
        # After an interrupt, the frames of its traceback still have our callbacks. The probes hold the user's objects.
        self._probes, self._all_probes, self._values, self._on_events = [], [], [], []
        if self._backward:
            self._backward.close()

    def _level_of(self, frame: FrameType) -> int:
        """The coarsest level at which this frame is traced."""
        if self._is_top(frame):
            return TOP_FRAME
        if self._level >= TOP_FRAME:
            return EVERY_FRAME
        return EVERY_FRAME if is_library(frame.f_code.co_filename) else USERS_FRAMES

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        try:
            if self._backward:
                self._backward.see_call(frame)
            return None if is_our_code(frame.f_code) else self._start_frame(frame)
        except Exception as error:
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        """Near the recursion limit we fail before the cell does, and so may this."""
        self._level = NO_FRAME
        with suppress(RecursionError):
            self._faults.note(self.detail, error)

    def _start_frame(self, frame: FrameType) -> Any:
        level = self._level_of(frame)
        if level == TOP_FRAME and not self._values:
            self._values = [self._read(probe) for probe in self._all_probes]
        if level < self._level or (self._needs_top and self._top is None and level != TOP_FRAME):
            return None
        caller = frame.f_back
        if level != TOP_FRAME and caller is not None:
            self._check(caller, caller.f_lineno, self._probes if level == EVERY_FRAME else self._all_probes)
        # A module that has only been called is on no line. Python 3.10 says that it is on the first.
        is_unbegun = frame.f_lasti < 0 and frame.f_code.co_name == "<module>"
        line = self._lines[id(frame)] = 0 if is_unbegun else frame.f_lineno
        if level == TOP_FRAME:
            self._top = Spot(frame.f_code, line)
            self.top_codes[id(frame.f_code)] = frame.f_code
        return self._on_events[level]

    def _on_top_event(self, frame: FrameType, event: str, argument: object) -> None:
        self._on_event(frame, event, TOP_FRAME, self._all_probes)

    def _on_users_event(self, frame: FrameType, event: str, argument: object) -> None:
        self._on_event(frame, event, USERS_FRAMES, self._all_probes)

    def _on_library_event(self, frame: FrameType, event: str, argument: object) -> None:
        self._on_event(frame, event, EVERY_FRAME, self._probes)

    def _on_event(self, frame: FrameType, event: str, level: int, probes: list[Probe]) -> None:
        if event == "return":  # a generator's frame outlives it, and so does one in a traceback
            frame.f_trace, frame.f_trace_lines = None, True
            self._joined.pop(id(frame), None)
        elif level < self._level:
            frame.f_trace_lines = False
        if level < self._level:
            return
        try:
            self._on_line(frame, event, level, probes)
        except Exception as error:
            self._give_up(error)

    def _on_line(self, frame: FrameType, event: str, level: int, probes: list[Probe]) -> None:
        started = time.perf_counter()
        line = frame.f_lineno or 0
        self._check(frame, self._lines.get(id(frame), line), probes)
        if event == "return":
            self._lines.pop(id(frame), None)
        elif event == "line":
            self._lines[id(frame)] = line
            if level == TOP_FRAME:
                self._top = Spot(frame.f_code, line)
            if self._lists_visits:
                self._visit(frame, line)
        self._spend(time.perf_counter() - started)

    def _spend(self, seconds: float) -> None:
        self._spent += seconds
        if self._spent > self._seconds_per_level:
            self._level, self._spent = self._level + 1, 0.0

    def _check(self, frame: FrameType, line: int, probes: list[Probe]) -> None:
        for index, probe in enumerate(probes):
            value = self._read(probe)
            if value != self._values[index]:
                before, self._values[index] = self._values[index], value
                if before is not None and value is not None:
                    self._note_change(probe, self._site(frame, line), before, value)

    def _note_change(self, probe: Probe, site: Site, before: Any, after: Any) -> None:
        probe.note(site, before, after)

    @staticmethod
    def _read(probe: Probe) -> Any:
        try:
            return probe.read()
        except Exception:  # an object can be half built at any line, and our error would land in the cell
            return None

    def _visit(self, frame: FrameType, line: int) -> None:
        key = (id(frame.f_code), line, self._top.line if self._top else 0)
        visit = self.visits.get(key)
        if visit is None:
            visit = self.visits[key] = Visit(self._site(frame, line))
        self._clock += 1
        visit.count += 1
        visit.last = self._clock

    def _site(self, innermost: FrameType, line: int) -> Site:
        calls: list[Spot] = []
        frame: FrameType | None = innermost
        while frame is not None and not self._is_top(frame):
            if not is_our_code(frame.f_code):
                calls.append(Spot(frame.f_code, (line if frame is innermost else frame.f_lineno) or 0))
            frame = frame.f_back
        if frame is None:  # a task that ran while the cell awaited: the event loop's frames are not its callers
            while calls and is_library(calls[-1].code.co_filename):
                calls.pop()
        return Site(self._top, tuple(reversed(calls)))
