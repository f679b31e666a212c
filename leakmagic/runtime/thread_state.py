"""Two counts in CPython's state of a thread: whether it is being observed, and how deep its calls are."""

import ctypes
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

T = TypeVar("T")
_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_INT, _SEARCHED_INTS = ctypes.sizeof(ctypes.c_int), 24
_DEEPER = 1 if sys.version_info < (3, 11) else -1
"""What a call adds to the count. From Python 3.11 it counts the calls that remain."""


def _ints(depth: int) -> list[int]:
    return _ints(depth - 1) if depth else (ctypes.c_int * _SEARCHED_INTS).from_address(_state())[:]


def _depth_offset() -> int | None:
    """Return where the count of calls lies, by seeing which number follows them."""
    moves = [(deep - flat, deeper - flat) for flat, deep, deeper in zip(_ints(0), _ints(3), _ints(8), strict=True)]
    return _INT * moves.index((3 * _DEEPER, 8 * _DEEPER)) if (3 * _DEEPER, 8 * _DEEPER) in moves else None


_DEPTH_OFFSET = _depth_offset()


def execute_as_outermost(code: CodeType, namespace: dict[str, Any]) -> None:
    """Execute `code` with the frames below it left out of the recursion depth, as `python` executes a script."""
    count = ctypes.c_int() if _DEPTH_OFFSET is None else ctypes.c_int.from_address(_state() + _DEPTH_OFFSET)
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

    def unobserved(work: Callable[[], T]) -> T:
        """Call `work` where no debugger, profiler or coverage tool sees it, as Python calls a trace function."""
        state, suspended = _state(), list[None]()
        try:
            suspended += map(_suspend, [state])  # one step, which no signal can split
            return work()
        finally:
            if suspended:
                _resume(state)

else:

    def unobserved(work: Callable[[], T]) -> T:
        """Python 3.10 has no functions for that. Its flag is the third number after the count of calls."""
        if _DEPTH_OFFSET is None:
            return work()
        tracing = ctypes.c_int.from_address(_state() + _DEPTH_OFFSET + 3 * _INT)
        before = tracing.value
        try:
            tracing.value = before + 1
            return work()
        finally:
            tracing.value = before
