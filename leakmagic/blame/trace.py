"""The line tracer. It follows one thread line by line, and tells its listeners what happens."""

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from leakmagic.blame.backward import BackwardThreads
from leakmagic.blame.source import Site, Spot
from leakmagic.libraries import hidden_from_compilers
from leakmagic.runtime.clock import Clock
from leakmagic.runtime.faults import Faults
from leakmagic.runtime.frames import own_stack, running_stacks
from leakmagic.runtime.origin import is_library, is_our_code
from leakmagic.runtime.sharing import SharedHook, can_share
from leakmagic.runtime.signals import signals_deferred
from leakmagic.runtime.tracing import TraceFunction, as_hook, is_another_tools, set_trace

EVERY_FRAME, USERS_FRAMES, TOP_FRAME, NO_FRAME = range(4)
"""Levels of detail, the finest first. The top frame is that of the cell or the step.

A frame's own level is the coarsest at which it is still traced, so a library's is `EVERY_FRAME`.
"""
_SECONDS_PER_LEVEL = 2.0
_SECONDS_PER_CALL = 2e-6  # about what it costs to be told of one
_OTHER_TOOL = "a debugger or another tool was tracing the code"


class Listener:
    """Is told what a tracer sees. Each method does nothing, so a listener overrides only those that it needs."""

    def on_enter(self, tracer: "Tracer") -> None:
        """Prepare. The trace function is about to be set."""

    def on_begin(self, tracer: "Tracer") -> None:
        """Take first readings. The traced code is about to run."""

    def on_call(self, tracer: "Tracer", frame: FrameType) -> bool:
        """Note a call of any code but ours, whether it is traced or not. Return False to leave it untraced."""
        return True

    def on_line_end(self, tracer: "Tracer", frame: FrameType, line: int, level: int) -> None:
        """Note that a line has ended, or has got as far as calling a function. `level` is then that function's."""

    def on_event(self, tracer: "Tracer", frame: FrameType, event: str, argument: object, level: int) -> None:
        """Note a "line", "return" or "exception" event of a traced frame. It comes after `on_line_end`."""

    def on_any_event(self, frame: FrameType, event: str) -> None:
        """Act as the trace function that the tracer has replaced. An error here is not caught."""

    def on_stop(self, tracer: "Tracer") -> None:
        """Let go of the user's objects. This may be called twice, and on any thread."""

    def on_leave(self) -> None:
        """Finish, on the traced thread. Its earlier trace function is back."""


class Tracer:
    """Traces the thread that enters it, in less detail as its time runs out. If it fails, the code goes on untraced.

    It either traces a whole run, as a context manager, or joins a thread in the middle of its work (`is_mid_run`).
    Then it does not wait for a top frame, and leaves by itself once it cannot afford the user's frames.

    A thread has one trace function. The tracer shares it with coverage, and gives it up to any other tool.
    """

    def __init__(
        self,
        is_top: Callable[[FrameType], bool],
        faults: Faults,
        clock: Clock,
        listeners: Sequence[Listener] = (),
        *,
        level: int = EVERY_FRAME,
        is_mid_run: bool = False,
        seconds_per_level: float = _SECONDS_PER_LEVEL,
        detail: str = "the storing line",
    ) -> None:
        """Start at `level`, and spend `seconds_per_level` on each. `detail` is what the report loses if this fails."""
        self.is_top, self.is_mid_run = is_top, is_mid_run
        self.top: Spot | None = None
        """The line that the top frame is on."""
        self.top_codes: dict[int, CodeType] = {}
        """The code of each top frame so far, by address."""
        self.thread: int | None = None
        self.is_on = False
        self.has_given_up = False
        """It ran out of time or failed, and so missed lines of the top frame."""
        self.has_failed = False
        self._faults, self._clock, self._detail = faults, clock, detail
        self._listeners = list(listeners)
        self._level, self._coarsest = level, USERS_FRAMES if is_mid_run else TOP_FRAME
        self._spent, self._seconds_per_level = 0.0, seconds_per_level
        self._lines: dict[int, int] = {}  # by frame address, the line that is running
        self._joined: dict[int, tuple[Any, bool]] = {}  # by frame address, how it was traced before
        self._callbacks: list[TraceFunction] = []  # by level
        self._shared: SharedHook | None = None
        self._previous: Any = None
        self._backward: BackwardThreads | None = None

    def __enter__(self) -> None:
        self.thread = threading.get_ident()
        if can_share():
            self._shared = SharedHook(self._on_call, hidden_from_compilers)
        elif is_another_tools(sys.gettrace()):
            self._yield_to_other_tool()
            return
        self._callbacks = list(
            map(hidden_from_compilers, (self._on_library_event, self._on_users_event, self._on_top_event))
        )
        self._previous, self.is_on = sys.gettrace(), True
        for listener in self._listeners:
            listener.on_enter(self)
        if self.is_mid_run:
            self._begin()
        for frame in reversed(self._running()):
            if callback := self._callback_for(frame):
                self._joined[id(frame)] = frame.f_trace, frame.f_trace_lines
                if self._shared:
                    self._shared.by_frame[id(frame)] = callback
                else:
                    frame.f_trace, frame.f_trace_lines = callback, True
        if self._level < TOP_FRAME:
            self._backward = BackwardThreads(hidden_from_compilers(self._on_call))
        if self._shared:
            self._shared.start()
        else:
            set_trace(as_hook(self._on_call, hidden_from_compilers))

    def __exit__(self, *error: object) -> None:
        if not self.is_on:
            return
        if self._shared:
            self._shared.stop()
        elif is_another_tools(sys.gettrace()):
            self._yield_to_other_tool()
        else:
            set_trace(self._previous)
        # After an interrupt, the frames of its traceback still have our callbacks, and so would keep the listeners.
        listeners, self._listeners = self._listeners, []
        self.is_on, self._level = False, NO_FRAME
        try:
            self._release(own_stack())
            self._previous, self._joined, self._callbacks = None, {}, []
            if self._backward:
                self._backward.close()
        finally:
            for listener in listeners:
                listener.on_stop(self)
                listener.on_leave()

    def stop(self) -> None:
        """Stop tracing, from any thread. Only the traced thread can remove its trace function, at its next event."""
        self._level = NO_FRAME
        if threading.get_ident() == self.thread:
            self.__exit__()
        for listener in self._listeners:
            listener.on_stop(self)

    def release_frames(self) -> None:
        """Take our callbacks off a stopped thread's frames, since it may wait for long before its next event."""
        for _, stack in running_stacks():
            self._release(stack)

    def give_up(self) -> None:
        """Trace no more lines."""
        self._level, self.has_given_up = NO_FRAME, True

    def _yield_to_other_tool(self) -> None:
        self.give_up()
        self._faults.obstacles[self._detail] = _OTHER_TOOL

    def refund(self, seconds: float) -> None:
        """Take time off the tracer's budget, for a listener that has a budget of its own."""
        self._spent -= seconds

    @property
    def has_joined_frames(self) -> bool:
        """Whether it traces frames that were running before it was entered."""
        return bool(self._joined)

    def site(self, innermost: FrameType, line: int) -> Site:
        """Return the call stack of a frame that is on `line`."""
        calls: list[Spot] = []
        frame: FrameType | None = innermost
        while frame is not None and not self.is_top(frame):
            if not is_our_code(frame.f_code):
                calls.append(Spot(frame.f_code, (line if frame is innermost else frame.f_lineno) or 0))
            frame = frame.f_back
        if frame is None:  # a task that ran while the cell awaited: the event loop's frames are not its callers
            while calls and is_library(calls[-1].code.co_filename):
                calls.pop()
        return Site(self.top, tuple(reversed(calls)))

    def _running(self) -> list[FrameType]:
        """Return the frames to join: those up to the top frame, which is running already if a run is an iteration."""
        stack = own_stack()
        depths = [depth for depth, frame in enumerate(stack, 1) if self.is_top(frame)]
        if depths:
            return stack[: depths[-1]]
        return stack if self.is_mid_run else []  # another thread has no cell above it

    def _release(self, stack: Sequence[FrameType]) -> None:
        for frame in stack:
            if any(frame.f_trace is callback for callback in self._callbacks):
                frame.f_trace, frame.f_trace_lines = self._joined.get(id(frame), (None, True))

    def _begin(self) -> None:
        for listener in self._listeners:
            listener.on_begin(self)

    # Calls

    @signals_deferred
    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if not self.is_on:  # the job has put back the trace function that it found
            if threading.get_ident() == self.thread and not is_another_tools(sys.gettrace()):
                set_trace(None)
            return None
        if not self.is_mid_run:
            return self._callback_for(frame)
        self._spend(_SECONDS_PER_CALL)
        callback = self._callback_for(frame)
        self._pass_on(frame, event)
        return callback if self.is_on else None

    def _callback_for(self, frame: FrameType) -> TraceFunction | None:
        try:
            if self._backward:
                self._backward.see_call(frame)
            return None if is_our_code(frame.f_code) else self._start_frame(frame)
        except Exception as error:
            self._fail(error)
            return None

    def _start_frame(self, frame: FrameType) -> TraceFunction | None:
        for listener in self._listeners:
            if not listener.on_call(self, frame):
                return None
        level = self._level_of(frame)
        if level < self._level:
            return None
        if self.top is None and not self.is_mid_run:
            if level != TOP_FRAME:
                return None
            self._begin()
        if level != TOP_FRAME and (caller := frame.f_back) is not None:
            started = self._clock.busy()
            for listener in self._listeners:
                listener.on_line_end(self, caller, caller.f_lineno, level)
            self._spend(self._clock.busy() - started)
        # A module that has only been called is on no line. Python 3.10 says that it is on the first.
        is_unbegun = frame.f_lasti < 0 and frame.f_code.co_name == "<module>"
        line = self._lines[id(frame)] = 0 if is_unbegun else frame.f_lineno
        if level == TOP_FRAME:
            self.top = Spot(frame.f_code, line)
            self.top_codes[id(frame.f_code)] = frame.f_code
        return self._callbacks[level]

    def _level_of(self, frame: FrameType) -> int:
        if self.is_top(frame):
            return TOP_FRAME
        if self._level >= TOP_FRAME:  # it is not traced, whoever wrote it
            return EVERY_FRAME
        return EVERY_FRAME if is_library(frame.f_code.co_filename) else USERS_FRAMES

    # Lines. Each level has its own callback, so that a frame's level is worked out only once.

    def _on_top_event(self, frame: FrameType, event: str, argument: object) -> None:
        self._on_event(frame, event, argument, TOP_FRAME)

    def _on_users_event(self, frame: FrameType, event: str, argument: object) -> None:
        self._on_event(frame, event, argument, USERS_FRAMES)

    def _on_library_event(self, frame: FrameType, event: str, argument: object) -> None:
        self._on_event(frame, event, argument, EVERY_FRAME)

    @signals_deferred
    def _on_event(self, frame: FrameType, event: str, argument: object, level: int) -> None:
        if event == "return" or level < self._level:  # a generator's frame outlives it, and so does one in a traceback
            before = self._joined.pop(id(frame), (None, True))
            if not self._shared:
                frame.f_trace, frame.f_trace_lines = before
        if level >= self._level:
            try:
                self._on_line(frame, event, argument, level)
            except Exception as error:
                self._fail(error)
        if self.is_mid_run:
            self._pass_on(frame, event)

    def _on_line(self, frame: FrameType, event: str, argument: object, level: int) -> None:
        started, address, line = self._clock.busy(), id(frame), frame.f_lineno or 0
        ended = self._lines.get(address, line)
        for listener in self._listeners:
            listener.on_line_end(self, frame, ended, level)
        if event == "return":
            self._lines.pop(address, None)
        elif event == "line":
            self._lines[address] = line
            if level == TOP_FRAME:
                self.top = Spot(frame.f_code, line)
        for listener in self._listeners:
            listener.on_event(self, frame, event, argument, level)
        self._spend(self._clock.busy() - started)

    def _pass_on(self, frame: FrameType, event: str) -> None:
        for listener in self._listeners:
            listener.on_any_event(frame, event)
        if self._level == NO_FRAME:
            self.stop()

    def _spend(self, seconds: float) -> None:
        self._spent += seconds
        if self._spent > self._seconds_per_level:
            self._spent = 0.0
            if self._level < self._coarsest:
                self._level += 1
            elif self._level < NO_FRAME:
                self.give_up()

    def _fail(self, error: Exception) -> None:
        """Give up after an error of ours. Near the recursion limit we fail before the cell does, and so may this."""
        self._level, self.has_given_up, self.has_failed = NO_FRAME, True, True
        with suppress(RecursionError):
            self._faults.note(self._detail, error)
