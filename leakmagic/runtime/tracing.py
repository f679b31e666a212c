"""Sets our trace and profile functions so that the traced code behaves as it does without them."""

import _ctypes
import ctypes
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import accumulate, chain, filterfalse, repeat, takewhile
from operator import eq
from types import FrameType, FunctionType, MethodType
from typing import Any

from leakmagic.runtime.collector import collector_paused
from leakmagic.runtime.origin import is_our_code

TraceFunction = Callable[[FrameType, str, Any], Any]
Hide = Callable[[Callable[..., Any]], Callable[..., Any]]
"""Returns a function in a form that compilers leave alone."""
_EVENTS = ("call", "exception", "line", "return", "c_call", "c_exception", "c_return", "opcode")
_POINTER = ctypes.c_void_p


def _api(name: str, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(_POINTER, *arguments)((name, ctypes.pythonapi))


_set_trace, _set_profile = (_api(f"PyEval_Set{name}", _POINTER, ctypes.py_object) for name in ("Trace", "Profile"))
_SET_SLICE = ctypes.cast(ctypes.pythonapi.PySequence_SetSlice, _POINTER)


class _Relay:
    """Passes events to a function on Python 3.10, which would otherwise copy the frame's variables at each one.

    The copy keeps them alive, is the dict of `locals()`, and is written back over other threads' changes. Python makes
    none for a hook in C. `PySequence_SetSlice` has a hook's signature, lets exceptions out, and leads to `__setitem__`.
    """

    def __init__(self, function: TraceFunction, is_profile: bool) -> None:
        self.function, self._is_profile = function, is_profile

    def _take_event(self, where: slice, argument: object = None) -> None:
        frame = _ctypes.PyObj_FromPtr(where.start)
        event = _EVENTS[where.stop & 7]
        if self._is_profile:
            self.function(frame, event, argument)
        elif (function := self.function if event == "call" else frame.f_trace) is not None:
            result = function(frame, event, argument)
            if result is not None:
                frame.f_trace = result

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        """Take an event from Python's own hook, which a new thread starts with, and take that hook's place."""
        (_set_profile if self._is_profile else _set_trace)(_SET_SLICE, self)
        return self.function(frame, event, argument)


def as_hook(function: TraceFunction, hide: Hide, is_profile: bool = False) -> TraceFunction:
    """Return what to give to `set_trace`, `set_profile` or `threading` for one of our functions."""
    if sys.version_info >= (3, 11):
        return hide(function)
    hide(_Relay.__call__)
    _Relay.__setitem__ = _Relay.__delitem__ = hide(_Relay._take_event)
    return _Relay(hide(function), is_profile)


def set_trace(hook: TraceFunction | None) -> None:
    if type(hook) is _Relay:
        _set_trace(_SET_SLICE, hook)
    else:
        sys.settrace(hook)


def set_profile(hook: TraceFunction | None) -> None:
    if type(hook) is _Relay:
        _set_profile(_SET_SLICE, hook)
    else:
        sys.setprofile(hook)


def is_another_tools(hook: object) -> bool:
    """Return whether a trace or profile function belongs to the job: to a debugger, say, or to coverage."""
    function = hook.__func__ if type(hook) is MethodType else hook
    is_ours = type(hook) is _Relay or (type(function) is FunctionType and is_our_code(function.__code__))
    return hook is not None and not is_ours


def call_in_thread(function: Any, frame: FrameType, what: int, argument: int | None) -> int:
    function(frame, "line", None)
    return 0


_in_thread = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.py_object, ctypes.c_int, _POINTER)(call_in_thread)


def trace_all_threads(function: TraceFunction | None) -> None:
    """Set the trace function of every other thread. It must replace itself, with `set_trace`, when called."""
    if sys.version_info >= (3, 12):
        own = sys.gettrace()
        sys._settraceallthreads(function)  # type: ignore[attr-defined]
        sys.settrace(own)
        return
    # What 3.12 does. No thread may end on the way, so it is one C call, in which the collector must not run.
    first = map(_api("PyInterpreterState_ThreadHead", _POINTER), [_api("PyInterpreterState_Get")()])
    states = takewhile(bool, accumulate(chain(first, repeat(None)), _api("PyThreadState_Next", _POINTER, _POINTER)))
    others = filterfalse(partial(eq, _api("PyThreadState_Get")()), states)
    hook = (ctypes.cast(_in_thread, _POINTER), id(function)) if function else (None, None)
    set_for = _api("_PyEval_SetTrace", _POINTER, _POINTER, _POINTER)
    with collector_paused():
        deque(map(set_for, others, *map(repeat, hook)), maxlen=0)
