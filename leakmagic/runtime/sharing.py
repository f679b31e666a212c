"""Shares a thread's one trace function with coverage, under which many test suites run.

Its tracer is written in C, and never asks whether it is the trace function. A debugger may, so we share with none.
"""

import _ctypes
import ctypes
import sys
from typing import Any

from leakmagic.runtime.classes import class_module, class_name
from leakmagic.runtime.thread_state import hook_in_c
from leakmagic.runtime.tracing import EVENTS, SET_SLICE, Hide, TraceFunction, set_trace_in_c

_POINTER = ctypes.c_void_p
_Hook = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, _POINTER, ctypes.c_int, _POINTER)
_NO_ARGUMENT = object()


def can_share() -> bool:
    """Return whether this thread's trace function is one that `SharedHook` works with."""
    cls = type(tracer := sys.gettrace())
    return (class_module(cls), class_name(cls)) == ("coverage", "CTracer") and hook_in_c(tracer) is not None


class SharedHook:
    """Gives each event to the thread's trace function, and then to ours. It is called as a `_Relay` is."""

    def __init__(self, on_call: TraceFunction, hide: Hide) -> None:
        self.by_frame: dict[int, TraceFunction] = {}
        """By a frame's address, what would be its `f_trace`."""
        self._on_call: TraceFunction | None = hide(on_call)
        self._other: Any = sys.gettrace()
        self._address = hook_in_c(self._other) or 0
        self._call_other = _Hook(self._address)
        hide(SharedHook.__call__)
        SharedHook.__setitem__ = SharedHook.__delitem__ = hide(SharedHook._take_event)  # type: ignore[attr-defined, index]

    def start(self) -> None:
        set_trace_in_c(SET_SLICE, self)

    def stop(self) -> None:
        """Give the thread back to the other tool, unless the job has set another trace function since."""
        self._on_call, self.by_frame = None, {}
        if id(sys.gettrace()) == id(self):
            set_trace_in_c(self._address, self._other)

    def _take_event(self, where: slice, argument: object = _NO_ARGUMENT) -> None:
        address, what = where.start, where.stop & 7
        self._call_other(self._other, address, what, None if argument is _NO_ARGUMENT else id(argument))
        event, function = EVENTS[what], self.by_frame.get(address)
        if event == "call" and self._on_call:
            self.by_frame.pop(address, None)
            if function := self._on_call(_ctypes.PyObj_FromPtr(address), event, None):
                self.by_frame[address] = function
        elif function:
            if event == "return":
                del self.by_frame[address]
            function(_ctypes.PyObj_FromPtr(address), event, None if argument is _NO_ARGUMENT else argument)

    def __call__(self, *event: Any) -> Any:
        """The job has put back the trace function that it found. That is the other tool's from now on."""
        return self._other(*event)
