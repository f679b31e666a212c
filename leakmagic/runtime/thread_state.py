"""What we change in CPython's state of a thread: whether it is observed, and how deep its calls are."""

import ctypes
import sys
from collections.abc import Callable
from threading import getprofile
from types import CodeType
from typing import Any, TypeVar

T = TypeVar("T")
_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_INT, _SEARCHED = ctypes.sizeof(ctypes.c_int), 24
_DEEPER = 1 if sys.version_info < (3, 11) else -1
"""What a call adds to the count. From Python 3.11 it counts the calls that remain."""
_LARGEST_INT = 2**31 - 1
_SPARE_DEPTH = 200
"""The calls that our work may nest, however near the job is to its recursion limit."""


class OldThreadState(ctypes.Structure):
    """The start of `PyThreadState` in Python 3.10 and 3.11, which have no functions for these fields."""

    _fields_ = [
        ("links", ctypes.c_void_p * (4 if sys.version_info < (3, 11) else 3)),
        ("counts", ctypes.c_int * (3 if sys.version_info < (3, 11) else 5)),
        ("tracing", ctypes.c_int),
        ("tracing_what", ctypes.c_int * (0 if sys.version_info < (3, 11) else 1)),
        ("cframe", ctypes.c_void_p),
        ("profile_function", ctypes.c_void_p),
        ("trace_function", ctypes.c_void_p),
    ]


def _ints(depth: int) -> list[int]:
    return _ints(depth - 1) if depth else (ctypes.c_int * _SEARCHED).from_address(_state())[:]


def _depth_offset() -> int | None:
    """Return where the count of calls lies, by seeing which number follows them."""
    moves = [(deep - flat, deeper - flat) for flat, deep, deeper in zip(_ints(0), _ints(3), _ints(8), strict=True)]
    return _INT * moves.index((3 * _DEEPER, 8 * _DEEPER)) if (3 * _DEEPER, 8 * _DEEPER) in moves else None


_DEPTH_OFFSET = _depth_offset()


def hook_in_c(tool: object) -> int | None:
    """Return the C function through which this thread calls its tracer or its profiler. It lies two words earlier."""
    words = (ctypes.c_void_p * _SEARCHED).from_address(_state())[:]
    return words[words.index(id(tool)) - 2] if id(tool) in words else None


def _depth_count() -> ctypes.c_int:
    return ctypes.c_int() if _DEPTH_OFFSET is None else ctypes.c_int.from_address(_state() + _DEPTH_OFFSET)


def with_spare_depth(work: Callable[[], T]) -> T:
    count = _depth_count()
    spare = _DEEPER * min(_SPARE_DEPTH, _LARGEST_INT - max(0, count.value))
    count.value -= spare
    try:
        return work()
    finally:
        count.value += spare


def execute_as_outermost(code: CodeType, namespace: dict[str, Any]) -> None:
    """Execute `code` with the frames below it left out of the recursion depth, as `python` executes a script."""
    count = _depth_count()
    inside: dict[str, Any] = {"count": count}
    exec("value = count.value", inside)
    correction = (0 if _DEEPER > 0 else sys.getrecursionlimit()) + _DEEPER - inside["value"]
    count.value += correction
    try:
        exec(code, namespace)
    finally:
        count.value -= correction


if sys.version_info >= (3, 11):
    _suspend, _resume = (
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{name}Tracing", ctypes.pythonapi))
        for name in ("Enter", "Leave")
    )

    def _as_in_a_trace_function(work: Callable[[], T]) -> T:
        state, suspended = _state(), list[None]()
        try:
            suspended += map(_suspend, [state])  # one step, which no signal can split
            return work()
        finally:
            if suspended:
                _resume(state)

else:

    def _as_in_a_trace_function(work: Callable[[], T]) -> T:
        state = OldThreadState.from_address(_state())
        before = state.tracing
        try:
            state.tracing = before + 1
            return work()
        finally:
            state.tracing = before


def unobserved(work: Callable[[], T]) -> T:
    """Call `work` where no debugger, profiler or coverage tool sees it. It must not start memray.

    memray may note a thread's frames at any time, and crashes unless it is told when they end. So it sees all.
    """
    hook = getprofile()
    is_memrays = hook is not None and "memray" in str(getattr(hook, "__module__", ""))
    return work() if is_memrays else _as_in_a_trace_function(work)
