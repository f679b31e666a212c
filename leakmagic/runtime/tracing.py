"""Sets our trace and profile functions so that the traced code behaves as it does without them."""

import _ctypes
import ctypes
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain, compress, filterfalse, repeat, takewhile, tee
from operator import eq, not_
from types import FrameType, FunctionType, MethodType
from typing import Any

from leakmagic.runtime.collector import collector_paused
from leakmagic.runtime.origin import is_our_code
from leakmagic.runtime.thread_state import OldThreadState, hook_in_c

TraceFunction = Callable[[FrameType, str, Any], Any]
Hide = Callable[[Callable[..., Any]], Callable[..., Any]]
"""Returns a function in a form that compilers leave alone."""
EVENTS = ("call", "exception", "line", "return", "c_call", "c_exception", "c_return", "opcode")
_POINTER = ctypes.c_void_p


def _api(name: str, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(_POINTER, *arguments)((name, ctypes.pythonapi))


set_trace_in_c, _set_profile_in_c = (
    _api(f"PyEval_Set{name}", _POINTER, ctypes.py_object) for name in ("Trace", "Profile")
)
SET_SLICE = ctypes.cast(ctypes.pythonapi.PySequence_SetSlice, _POINTER)


class _Relay:
    """Passes events to a function on Python 3.10, which would otherwise copy the frame's variables at each one.

    The copy keeps them alive, is the dict of `locals()`, and is written back over other threads' changes. Python makes
    none for a hook in C. `PySequence_SetSlice` has a hook's signature, lets exceptions out, and leads to `__setitem__`.
    """

    def __init__(self, function: TraceFunction, takes_all: bool, hide: Hide) -> None:
        """With `takes_all`, the function gets every event, as a profile function does."""
        self.source, self._function, self._takes_all = function, hide(function), takes_all
        hide(_Relay.__call__)
        _Relay.__setitem__ = _Relay.__delitem__ = hide(_Relay._take_event)  # type: ignore[attr-defined, index]

    def _take_event(self, where: slice, argument: object = None) -> None:
        frame = _ctypes.PyObj_FromPtr(where.start)
        event = EVENTS[where.stop & 7]
        if self._takes_all:
            self._function(frame, event, argument)
        elif (function := self._function if event == "call" else frame.f_trace) is not None:
            result = function(frame, event, argument)
            if result is not None:
                frame.f_trace = result

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        """Take an event from Python's own hook, which a new thread starts with, and take that hook's place."""
        (_set_profile_in_c if sys.getprofile() is self else set_trace_in_c)(SET_SLICE, self)
        return self._function(frame, event, argument)


def as_hook(function: TraceFunction, hide: Hide, is_profile: bool = False) -> TraceFunction:
    """Return what to give to `set_trace`, `set_profile` or `threading` for one of our functions."""
    return hide(function) if sys.version_info >= (3, 11) else _Relay(function, is_profile, hide)


def set_trace(hook: TraceFunction | None) -> None:
    if type(hook) is _Relay:
        set_trace_in_c(SET_SLICE, hook)
    else:
        sys.settrace(hook)


def set_profile(hook: TraceFunction | None) -> None:
    if type(hook) is _Relay:
        _set_profile_in_c(SET_SLICE, hook)
    else:
        sys.setprofile(hook)


@contextmanager
def keeping_profiler() -> Iterator[None]:
    """Put back this thread's profiler after a block that removes it. `sys.setprofile` cannot, if it is written in C."""
    profiler = sys.getprofile()
    hook = hook_in_c(profiler) if is_another_tools(profiler) else None
    try:
        yield
    finally:
        if hook:
            _set_profile_in_c(hook, profiler)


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
    hook = (ctypes.cast(_in_thread, _POINTER), id(function)) if function else (None, None)
    _set_for_threads("Trace", filterfalse(partial(eq, _api("PyThreadState_Get")()), _thread_states()), *hook)


def _thread_states() -> Iterator[int]:
    first = map(_api("PyInterpreterState_ThreadHead", _POINTER), [_api("PyInterpreterState_Get")()])
    return takewhile(bool, accumulate(chain(first, repeat(None)), _api("PyThreadState_Next", _POINTER, _POINTER)))


def _set_for_threads(slot: str, states: Iterator[int], hook: Any, argument: int | None) -> None:
    """For Python 3.10 and 3.11. No thread may end on the way, so it is one C call, with the collector paused."""
    if not can_hook_threads():
        return
    set_for = _api(f"_PyEval_Set{slot}", _POINTER, _POINTER, _POINTER)
    with collector_paused():
        deque(map(set_for, states, repeat(hook), repeat(argument)), maxlen=0)


def can_hook_threads() -> bool:
    """Return whether other threads can be given a trace or profile function.

    Before Python 3.12 an audit hook runs in the middle of that, and another thread then fails or crashes.
    """
    try:
        return sys.version_info >= (3, 12) or sys.audit(None) is None  # type: ignore[arg-type, func-returns-value]
    except TypeError:  # those releases look at the argument only if there is a hook
        return False


def hook_idle_slots(function: TraceFunction, hide: Hide) -> None:
    """Make `function` the trace and the profile function of each thread that has none. For Python 3.10 and 3.11.

    It gets every event, until it calls `leave_slots`. Threads that are `unobserved` are left out.
    """
    relay = _Relay(function, True, hide)
    for slot, field in (("Trace", OldThreadState.trace_function), ("Profile", OldThreadState.profile_function)):
        states = _without(_without(_thread_states(), OldThreadState.tracing, ctypes.c_int), field, _POINTER)
        _set_for_threads(slot, states, SET_SLICE, id(relay))


def _without(states: Iterator[int], field: Any, kind: Any) -> Iterator[int]:
    """Return the states in which a field is 0, as an iterator that runs no Python code."""
    states, read = tee(states)
    return compress(states, map(not_, map(kind.from_address, map(field.offset.__add__, read))))


def leave_slots(function: TraceFunction) -> None:
    """Undo `hook_idle_slots` for this thread."""
    for hook, leave in ((sys.gettrace(), sys.settrace), (sys.getprofile(), sys.setprofile)):
        if type(hook) is _Relay and hook.source is function:
            leave(None)


def free_monitoring_tool() -> int | None:
    """Return a number of `sys.monitoring` that no tool uses, and that is reserved for none."""
    return next((tool for tool in (4, 3) if vars(sys)["monitoring"].get_tool(tool) is None), None)
