"""Running functions, and their variables."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from leakmagic.runtime.interpreter import local_variables
from leakmagic.runtime.origin import is_our_code
from leakmagic.runtime.own_thread import waiting_thread


class Running(NamedTuple):
    """A frame that is not ours."""

    frame: FrameType
    is_in_our_callback: bool
    """Python may have called us for it, as a trace or profile function."""

    @property
    def is_function(self) -> bool:
        return bool(self.frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def _stack(frame: FrameType | None) -> list[Running]:
    """Return the frames from this one outwards, without ours: one that held itself would never be freed."""
    stack: list[Running] = []
    ours: CodeType | None = None
    while frame is not None:
        if is_our_code(frame.f_code):
            ours = frame.f_code
        else:
            stack.append(Running(frame, ours is not None and _may_be_a_callback(ours)))
            ours = None
        frame = frame.f_back
    return stack


def _may_be_a_callback(code: CodeType) -> bool:
    return code.co_argcount >= 3 or bool(code.co_flags & inspect.CO_VARARGS)


def _job_frame() -> FrameType:
    """Return the innermost frame of the thread that the caller works for."""
    thread = waiting_thread()
    return sys._current_frames()[thread] if thread else sys._getframe(1)


def own_stack() -> list[Running]:
    """Return the frames of this thread or, on a thread of our own, of the one that is waiting for it."""
    return _stack(_job_frame().f_back)


def running_offsets() -> dict[CodeType, int]:
    """The instruction that each function on this thread is at, in its outermost call."""
    return {running.frame.f_code: running.frame.f_lasti for running in own_stack()}


def running_stacks() -> Iterator[tuple[int, list[Running]]]:
    """Yield each thread's identifier and its frames."""
    tops = sys._current_frames()
    while tops:
        yield next(reversed(tops)), _stack(tops.popitem()[1])


def variables_along(stack: Sequence[Running]) -> list[list[tuple[str, Any]]]:
    """Return each function's variables. Before 3.13 this also drops the copies of them that tracing has left."""
    found: list[list[tuple[str, Any]]] = [[]]
    for running in stack:
        is_observed = running.is_in_our_callback or running.frame.f_trace is not None
        is_observed = is_observed or any(value is running.frame for _, value in found[-1])
        found.append(local_variables(running.frame, is_observed) if running.is_function else [])
    return found[1:]


class Locals:
    """The variables of a function while the thread that asks is running it. It holds none of them."""

    def __init__(self, code: CodeType) -> None:
        self._code = code

    def get(self, name: str) -> Any:
        """Return the variable in the function's outermost call, or None if it is not running."""
        frame, found = _job_frame(), None
        while (caller := frame.f_back) is not None:
            if caller.f_code is self._code:
                found = caller, frame.f_code
            frame = caller
        if found is None:
            return None
        frame, callee = found
        may_be_traced = bool(waiting_thread()) or sys.gettrace() is not None or sys.getprofile() is not None
        is_hooked = is_our_code(callee) or may_be_traced
        is_observed = frame.f_trace is not None or (is_hooked and _may_be_a_callback(callee))
        return dict(local_variables(frame, is_observed)).get(name)


def module_name(frame: FrameType) -> str:
    name = dict.get(frame.f_globals, "__name__")
    return name if type(name) is str else ""
