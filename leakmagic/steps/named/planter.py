"""Watches a place before Python 3.12, where a trace function slows all code down.

We plant a hook in a copy of the step's code. A trace or profile function looks out for code that comes later, and
counts the steps of code that cannot be exchanged: what is running already, and what a compiler has seen.
"""

import builtins
import ctypes
import gc
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from leakmagic.libraries import hidden_from_compilers
from leakmagic.runtime.faults import Faults
from leakmagic.runtime.origin import is_our_code
from leakmagic.runtime.signals import signals_deferred
from leakmagic.runtime.tracing import as_hook, can_hook_threads, is_another_tools, set_profile, set_trace
from leakmagic.steps.constant import Constant
from leakmagic.steps.named.bytecode import with_test
from leakmagic.steps.named.place import Key, StepStart, key
from leakmagic.steps.named.watcher import Watcher, module_of

_retain, _release = (
    ctypes.PYFUNCTYPE(None, ctypes.py_object)((name, ctypes.pythonapi)) for name in ("Py_IncRef", "Py_DecRef")
)


class _Slot(NamedTuple):
    """The trace function's place, or the profile function's."""

    get: Callable[[], Any]
    set: Callable[[Any], None]
    get_for_new_threads: Callable[[], Any]
    set_for_new_threads: Callable[[Any], None]


_TRACE = _Slot(sys.gettrace, set_trace, threading.gettrace, threading.settrace)
_PROFILE = _Slot(sys.getprofile, set_profile, threading.getprofile, threading.setprofile)


class _Hook(Constant):
    """The constant whose truth the planted code tests."""

    on_test: Callable[[FrameType], None] | None = None
    on_compile: Callable[[], None] | None = None

    def __bool__(self) -> bool:
        if on_test := self.on_test:
            on_test(sys._getframe(1))
        return False

    def __iter__(self) -> Any:
        if on_compile := self.on_compile:
            on_compile()
        return iter(())

    def __reduce__(self) -> tuple[Any, ...]:
        return frozenset, ()


def _all_functions() -> list[FunctionType]:
    """Each refers to the builtins. A list of all objects would hold tuples that other threads are still building."""
    return [referrer for referrer in gc.get_referrers(vars(builtins)) if type(referrer) is FunctionType]


def _is_compiled(code: CodeType) -> bool:
    """A compiler refers weakly to the code that its work depends on, and would start again if that were exchanged."""
    return weakref.getweakrefcount(code) > 0


def _set_constant(parent: CodeType, index: int, code: CodeType) -> None:
    """Replace a constant in place, as the parent may be running. The functions that it defines then get this code."""
    old = parent.co_consts[index]
    _retain(code)
    ctypes.c_void_p.from_address(id(parent.co_consts) + tuple.__basicsize__ + index * tuple.__itemsize__).value = id(
        code
    )
    _release(old)


def _qualname(parent: CodeType, index: int) -> str:
    """Python 3.10 has it in the next constant."""
    code, after = parent.co_consts[index], parent.co_consts[index + 1 : index + 2]
    return str(getattr(code, "co_qualname", after[0] if after and type(after[0]) is str else code.co_name))


def _is_starting(frame: FrameType) -> bool:
    """A generator or a coroutine also has a call event each time it resumes."""
    if sys.version_info < (3, 11):
        return frame.f_lasti < 0
    return frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2] == b"\x97\0"  # RESUME 0


class Planter(Watcher):
    """Plants hooks, and takes them out again."""

    def __init__(self, place: StepStart, on_step: Callable[[], None], faults: Faults) -> None:
        super().__init__(place, on_step, faults)
        self._hook = _Hook()
        self._copies: dict[int, CodeType] = {}  # by the original's address
        self._originals: dict[int, CodeType] = {}  # by the copy's address
        self._parents: list[tuple[CodeType, int]] = []
        self._functions: weakref.WeakSet[FunctionType] = weakref.WeakSet()
        self._slot: _Slot | None = None
        self._callback: Any = None
        self._slot_hook: Any = None
        """What our trace or profile function is set to. It leads to the callback."""
        self._is_looking = self._must_look = False
        self._dismissed: set[Key] = set()
        self._lines: dict[int, tuple[CodeType, frozenset[int]]] = {}  # by address, code whose line we trace
        self._traced: set[tuple[int, int]] = set()  # the threads and addresses of its running frames

    def start(self) -> None:
        self._is_on, self._hook.on_compile = True, self._on_compile
        self._hide()
        meant = self._place.function()
        for function in _all_functions():
            code, module = function.__code__, dict.get(function.__globals__, "__name__")
            self._plant_inside(code, module)
            if self._place.is_in(code, getattr(code, "co_qualname", function.__qualname__), module):
                self._plant(function)
        if meant:
            self._plant(meant)
        self._look()
        if self._slot is None and not self._copies:
            raise RuntimeError("it is not defined yet, and other tools both trace and profile")
        self.resume()

    def stop(self) -> None:
        self._is_on = self._is_looking = False
        self._hook.on_test = self._hook.on_compile = None
        self._leave()
        originals, self._originals = self._originals, {}
        parents, self._parents = self._parents, []
        for parent, index in parents:
            _set_constant(parent, index, originals[id(parent.co_consts[index])])
        for function in [*self._functions, *(_all_functions() if parents else ())]:
            if id(function.__code__) in originals and not _is_compiled(function.__code__):
                function.__code__ = originals[id(function.__code__)]
        self._copies.clear()

    def prepared(self, code: CodeType) -> CodeType:
        return self._copy(code) if self._place.line and self._place.is_in(code, "", None) else code

    def resume(self) -> None:
        """Take up this thread's running frames."""
        if self._is_looking:
            self._look()
        self._traced -= {traced for traced in self._traced.copy() if traced[0] == threading.get_ident()}
        frame: FrameType | None = sys._getframe()
        while frame is not None and self._is_looking:
            self._plant_inside(frame.f_code, module_of(frame))
            if self._place.line and id(frame.f_code) not in self._originals and self._has_place(frame):
                self._trace_lines(frame)
            frame = frame.f_back

    def on_traced(self, frame: FrameType, event: str) -> None:
        if self._slot is _TRACE and self._is_looking:
            self._on_event(frame, event, None)

    def _hide(self) -> None:
        self._hook.on_test = hidden_from_compilers(self._on_test)
        hidden_from_compilers(_Hook.__bool__)
        was_ours = self._slot is not None and self._is_mine(self._slot.get())
        self._leave()
        self._callback, self._slot_hook = hidden_from_compilers(self._on_event), None
        if was_ours:
            self._look()

    def _copy(self, code: CodeType) -> CodeType:
        self._known.add(key(code))
        if id(code) in self._originals or _is_compiled(code) or is_our_code(code):
            return code
        if id(code) not in self._copies:
            copy = with_test(code, self._place.offsets(code), self._hook, on_jumps=bool(self._place.line))
            self._originals[id(copy)], self._copies[id(code)] = code, copy
        return self._copies[id(code)]

    def _plant(self, function: FunctionType) -> None:
        copy = self._copy(function.__code__)
        if copy is not function.__code__:
            function.__code__ = copy
            self._functions.add(function)

    def _plant_inside(self, parent: CodeType, module: object) -> None:
        for index, code in enumerate(parent.co_consts):
            if type(code) is CodeType and id(code) not in self._originals:
                self._plant_inside(code, module)
                if self._place.is_in(code, _qualname(parent, index), module) and (copy := self._copy(code)) is not code:
                    self._parents.append((parent, index))
                    _set_constant(parent, index, copy)

    def _look(self) -> None:
        """Only a trace function sees lines. A profile function is less in the way of debuggers."""
        self._is_looking = True
        slots = (_TRACE, _PROFILE) if self._place.line else (_PROFILE, _TRACE)
        self._slot = self._slot or next((slot for slot in slots if slot.get() is None), None)
        if self._slot is not None:
            self._slot_hook = self._slot_hook or as_hook(self._on_event, hidden_from_compilers, self._slot is _PROFILE)
            if self._slot.get_for_new_threads() is None and can_hook_threads():
                self._slot.set_for_new_threads(self._slot_hook)
            if self._slot.get() is None:
                self._slot.set(self._slot_hook)

    def _leave(self) -> None:
        """On this thread. Each of the others does so at its next event."""
        if self._slot is not None:
            if self._is_mine(self._slot.get_for_new_threads()):
                self._slot.set_for_new_threads(None)
            if self._is_mine(self._slot.get()):
                self._slot.set(None)
        if not self._is_looking:
            self._dismissed.clear()
            frame: FrameType | None = sys._getframe()
            while frame is not None:
                if self._is_mine(frame.f_trace):
                    frame.f_trace = None
                frame = frame.f_back

    def _is_mine(self, callback: object) -> bool:
        if callback is None or is_another_tools(callback):
            return False
        function = getattr(callback, "source", callback)
        return callback in (self._callback, self._slot_hook) or getattr(function, "__self__", None) is self

    def _trace_lines(self, frame: FrameType) -> None:
        if id(frame.f_code) not in self._lines:
            self._lines[id(frame.f_code)] = frame.f_code, self._place.offsets(frame.f_code)
        self._traced.add((threading.get_ident(), id(frame)))
        if self._slot is not _TRACE:
            raise RuntimeError("its line is running already, and a debugger or coverage has the trace function")
        if self._is_mine(sys.gettrace()):
            frame.f_trace = self._callback

    def _on_compile(self) -> None:
        """The compiled code will not test the hook."""
        self._must_look = True
        self._look()

    def _rely_on_hook(self) -> None:
        if not self._must_look and not self._traced:
            self._is_looking = False
            self._leave()

    @signals_deferred
    def _on_test(self, frame: FrameType) -> None:
        try:
            self._hide_in_time()
            if id(frame.f_code) not in self._originals:  # a compiler, working out the constant
                self._on_compile()
                return
            if self._is_looking and self._place.counts(frame):
                self._rely_on_hook()
            self._step(frame)
        except Exception as error:
            self._fail(error)

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        try:
            if not self._is_looking:
                self._leave()
            elif event == "call":
                code = frame.f_code
                if (code.co_filename, code.co_firstlineno, code.co_name) not in self._dismissed:
                    self._on_call(frame)
            elif event == "line":
                if id(frame.f_code) in self._lines and frame.f_lasti in self._lines[id(frame.f_code)][1]:
                    self._step(frame)
            elif event == "return" and self._traced:
                self._traced.discard((threading.get_ident(), id(frame)))
        except Exception as error:
            self._fail(error)

    @signals_deferred
    def _on_call(self, frame: FrameType) -> None:
        self._hide_in_time()
        code, module, planted = frame.f_code, module_of(frame), len(self._parents)
        if id(code) in self._originals:
            if self._place.line:
                self._rely_on_hook()
            return
        self._plant_inside(code, module)
        # Another module's function may only share the step's name.
        if len(self._parents) > planted and (self._place.line or module == "__main__"):
            self._rely_on_hook()
        elif not self._has_place(frame):
            if code.co_name != "<module>" and not self._place.may_come_to_be_in(code):
                self._dismissed.add(key(code))
        elif self._place.line:
            self._trace_lines(frame)
        elif _is_starting(frame):
            if function := self._place.function():
                self._plant(function)
            self._step(frame)
