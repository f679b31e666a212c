"""Running functions, and their variables.

Before Python 3.13, `frame.f_locals` copies a function's variables into the dict that `locals()` gives the function.
That would keep them alive, and change a dict that the user may have kept. So we read each variable where it lies.
"""

import ctypes
import inspect
import sys
from collections.abc import Iterator, Sequence
from threading import get_ident
from types import CellType, CodeType, FrameType
from typing import Any

from leakmagic.runtime.collector import collector_paused
from leakmagic.runtime.interpreter import referents
from leakmagic.runtime.origin import is_our_code, is_plumbing_module
from leakmagic.runtime.own_thread import job_thread

_WORD = ctypes.sizeof(ctypes.c_void_p)
_UNBOUND = object()


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def module_name(frame: FrameType) -> str:
    name = dict.get(frame.f_globals, "__name__")
    return name if type(name) is str else ""


def has_plumbing(stack: Sequence[FrameType]) -> bool:
    """Return whether one of these frames is the kernel's or the test runner's."""
    return any(is_plumbing_module(module_name(frame)) for frame in stack)


def _stack(frame: FrameType | None) -> list[FrameType]:
    """Return the frames from this one outwards, without ours: one that held itself would never be freed."""
    stack = []
    while frame is not None:
        if not is_our_code(frame.f_code):
            stack.append(frame)
        frame = frame.f_back
    return stack


def top_frames() -> dict[int, FrameType]:
    """Return each thread's innermost frame. A collection in the middle of that can deadlock Python (gh-106883)."""
    with collector_paused():
        return sys._current_frames()


def own_stack() -> list[FrameType]:
    """Return the frames of this thread or, on a thread of our own, of the one that is waiting for it."""
    thread = job_thread()
    return _stack(sys._getframe(1) if thread == get_ident() else top_frames()[thread])


def running_offsets() -> dict[CodeType, int]:
    """Return the instruction that each function on this thread is at, in its outermost call."""
    return {frame.f_code: frame.f_lasti for frame in own_stack()}


def running_stacks() -> Iterator[tuple[int, list[FrameType]]]:
    """Yield each thread's identifier and its frames."""
    tops = top_frames()
    while tops:
        yield next(reversed(tops)), _stack(tops.popitem()[1])


if sys.version_info >= (3, 13):

    def _variable(frame: FrameType, name: str) -> Any:
        return frame.f_locals.get(name, _UNBOUND)

elif sys.version_info >= (3, 12):
    _get_variable = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object)(
        ("PyFrame_GetVar", ctypes.pythonapi)
    )

    def _variable(frame: FrameType, name: str) -> Any:
        try:
            return _get_variable(frame, name)
        except NameError:
            return _UNBOUND

else:

    class _FrameHead(ctypes.Structure):
        """What comes before the variables in Python 3.11's `_PyInterpreterFrame`."""

        _fields_ = [("pointers", ctypes.c_void_p * 8), ("stacktop", ctypes.c_int), ("flags", ctypes.c_char * 2)]

    def _variable(frame: FrameType, name: str) -> Any:
        code, slots = frame.f_code, ctypes.POINTER(ctypes.py_object)
        names, cells = code.co_varnames, code.co_cellvars + code.co_freevars
        if sys.version_info >= (3, 11):
            # A view of the frame's pointer to its data, which moves when another thread returns. Indexing is one step.
            variables = slots.from_address(id(frame) + object.__basicsize__ + _WORD)
            names += tuple(cell for cell in cells if cell not in names)
            index = ctypes.sizeof(_FrameHead) // _WORD + names.index(name)
        else:
            variables = ctypes.cast(id(frame) + FrameType.__basicsize__ - _WORD, slots)
            index = len(names) + cells.index(name) if name in cells else names.index(name)
        try:
            value = variables[index]
        except ValueError:
            return _UNBOUND
        return next(iter(referents(value)), _UNBOUND) if name in cells and type(value) is CellType else value


def local_variables(frame: FrameType) -> dict[str, Any]:
    """Return a function's variables, without those that are unbound. A module or a class body has none."""
    code = frame.f_code
    names = code.co_varnames + code.co_cellvars + code.co_freevars if is_function(frame) else ()
    return {name: value for name in names if (value := _variable(frame, name)) is not _UNBOUND}


class Locals:
    """The variables of a function while one thread is running it. It holds none of them."""

    def __init__(self, code: CodeType, thread: int) -> None:
        self._code, self._thread = code, thread

    def get(self, name: str) -> Any:
        """Return the variable in the function's outermost call, or None if it is not running."""
        frame, found = sys._getframe(1) if self._thread == get_ident() else top_frames().get(self._thread), None
        while frame is not None:
            if frame.f_code is self._code:
                found = frame
            frame = frame.f_back
        value = _UNBOUND if found is None else _variable(found, name)
        return None if value is _UNBOUND else value
