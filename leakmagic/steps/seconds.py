"""Seconds as the steps of a job that has no others."""

import _thread
import ctypes
from collections.abc import Callable
from itertools import pairwise
from types import FunctionType, MethodType

from leakmagic.libraries import hidden_from_compilers
from leakmagic.runtime.frames import is_function, module_name, own_stack, running_stacks
from leakmagic.runtime.origin import is_library, is_plumbing_module
from leakmagic.runtime.signals import signals_deferred
from leakmagic.runtime.tracing import is_another_tools

_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_IS_TRUE = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p)


class _MainThread:
    """Runs calls between two instructions of the main thread, as signal handlers are run, but with no signal.

    A pending call is a C function and its argument. `PyObject_IsTrue` leads to `__bool__`, and lets an interrupt out.
    """

    def __init__(self) -> None:
        self.calls: list[Callable[[], None]] = []
        self.is_busy = self._is_pending = False

    def post(self, call: Callable[[], None]) -> None:
        """One pending call at a time: Python 3.11 loops for ever if it traces inside one while another waits."""
        self.calls.append(call)
        if not self._is_pending:
            type(self).__bool__ = hidden_from_compilers(_MainThread._run)  # type: ignore[attr-defined]
            self._is_pending = True
            if _add_pending_call(_IS_TRUE, id(self)):  # the queue is full
                self._is_pending = False

    def withdraw(self, call: Callable[[], None]) -> bool:
        """Cancel a call. Return False if it has been run."""
        try:
            self.calls.remove(call)
        except ValueError:
            return False
        return True

    def _run(self) -> bool:
        try:
            self.is_busy = True
            for call in self.calls[:]:
                if self.withdraw(call):
                    call()
        finally:
            self.is_busy = self._is_pending = False
        return False


_MAIN_THREAD = _MainThread()  # it must outlive every call that is pending


class Seconds:
    """Calls `on_second` on the main thread, whose lines can then be traced. If that is waiting, a thread of ours does.

    Its argument says whether this is a safe moment for more than counting.
    """

    def __init__(self, on_second: Callable[[bool], None], interval: float = 1.0) -> None:
        self._on_second, self._interval = on_second, interval
        self._running = _thread.allocate_lock()

    def start(self) -> None:
        """`threading` does not list the thread, so a job that joins all that it lists still ends."""
        self._running.acquire()
        _thread.start_new_thread(self._count, ())

    def stop(self) -> None:
        _MAIN_THREAD.withdraw(self._on_main_thread)
        if self._running.locked():
            self._running.release()

    def _count(self) -> None:
        while not self._running.acquire(timeout=self._interval):
            if _MAIN_THREAD.withdraw(self._on_main_thread):
                self._on_second(not _is_importing())
            if _is_debugged():  # a step of the debugger's would land in our call
                self._on_second(not _is_importing())
            elif not _MAIN_THREAD.is_busy and not _is_importing():
                _MAIN_THREAD.post(self._on_main_thread)

    @signals_deferred
    def _on_main_thread(self) -> None:
        """The kernel's messaging may be in the middle of a message."""
        stack = own_stack()
        self._on_second(not (stack and is_plumbing_module(module_name(stack[0]))) and not _is_importing())


def _is_debugged() -> bool:
    hooks = (frame.f_trace for _, stack in running_stacks() for frame in stack)
    return any(type(hook) in (FunctionType, MethodType) and is_another_tools(hook) for hook in hooks)


def _is_importing() -> bool:
    """Return whether a library is being imported. That is no work of the job's, and it is not yet fit to ask."""
    return any(
        not is_function(frame) and is_library(frame.f_code.co_filename) and "importlib" in module_name(caller)
        for _, stack in running_stacks()
        for frame, caller in pairwise(stack)
    )
