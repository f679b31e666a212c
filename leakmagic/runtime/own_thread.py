"""Runs our heavier work on a thread of our own, while the job's thread waits.

malloc gives each thread its own arena. On the job's thread, our many small blocks would leave holes that the job's
small blocks then fill, and that would hide its fragmentation. The new thread is also outside the job's torch modes, its
recursion depth and its trace function, and no signal handler runs on it.

Each piece of work gets a new thread, so that the process has none of ours when the job forks or counts its threads.
"""

import _thread
import contextvars
import ctypes
import sys
import threading
from collections.abc import Callable
from os import F_OK, access
from types import BuiltinFunctionType
from typing import Generic, TypeVar

from leakmagic.runtime.clock import sleep
from leakmagic.runtime.collector import collector_paused
from leakmagic.runtime.pause import has_postponed, postpone, while_paused
from leakmagic.runtime.signals import run_deferred_handlers
from leakmagic.runtime.thread_state import unobserved

T = TypeVar("T")
_POLL_SECONDS, _POLLS_TO_BEGIN, _POLLS_TO_END = 0.1, 100, 20_000
_interrupt = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)
_tasks: dict[int, "_Task[object]"] = {}
"""Those that are running, by their thread. Through this table a snapshot sees that they are ours."""


def waiting_thread() -> int | None:
    """Return the identifier of the thread that is waiting for the caller, if that is on a thread of our own."""
    task = _tasks.get(_thread.get_ident())
    return task.waiting_thread if task else None


def job_thread() -> int:
    """Return the identifier of the thread that the caller works for: the one that is waiting for it, or its own."""
    return waiting_thread() or _thread.get_ident()


def in_own_thread(work: Callable[[], T]) -> T:
    """Call `work` on a new thread, and return its result or raise its error. With no thread to be had, just call it.

    The collector is paused meanwhile, so that it runs none of the user's finalizers on our thread.
    """
    # gevent and some debuggers replace the function. What it starts then may be no thread at all.
    if _thread.get_ident() in _tasks or type(_thread.start_new_thread) is not BuiltinFunctionType:
        return while_paused(work)
    return while_paused(_Task(work).result)


class _Task(Generic[T]):
    """One call on another thread."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.waiting_thread = _thread.get_ident()
        self._work, self._context = work, contextvars.copy_context()
        self._running = _thread.allocate_lock()
        """It is released when the work is done."""
        self._running.acquire()
        self._worker: dict[None, int] = {}
        """The thread that has claimed the work."""
        self._native_thread = 0
        self._is_done = False
        self._results: list[T] = []
        self._errors: list[BaseException] = []

    def result(self) -> T:
        """Have the work done, and return its result. The job must not go on while we still hold its objects."""
        with collector_paused():
            try:
                self._start_and_wait()
            except BaseException as error:
                self._wait_through(error)
            if self._claim():
                return self._work()
        if self._errors:
            raise self._errors.pop()
        if not self._results:
            raise RuntimeError("our thread ended before its work did, as it does in a forked child")
        return self._results.pop()

    def _start_and_wait(self) -> None:
        if self._start():
            for _ in range(_POLLS_TO_BEGIN):  # a thread that is short of memory can die before it runs anything
                if self._wait_briefly() or self._worker:
                    self._join()
                    return

    def _wait_through(self, error: BaseException | None) -> None:
        """Go on waiting after a signal handler has raised `error`. Only Stop ends the work."""
        stop: BaseException | None = None
        while error is not None:
            try:
                postpone(error)
                if isinstance(error, KeyboardInterrupt):
                    stop = error
                    if self._claim():
                        break
                    if self._worker[None] in _tasks:
                        _interrupt(self._worker[None], KeyboardInterrupt)
                error = None
                if self._worker:
                    self._join()
                else:
                    self._start_and_wait()
            except BaseException as later:
                error = later
        if stop is not None:
            self._results.clear()
            self._errors.clear()
            try:
                raise stop
            finally:
                del stop  # or this frame and its traceback would hold each other

    def _claim(self) -> bool:
        """Return whether the work is this thread's to do: it goes to the first that asks."""
        return self._worker.setdefault(None, _thread.get_ident()) == _thread.get_ident()

    def _start(self) -> bool:
        try:
            _thread.start_new_thread(self._run, ())
        except (RuntimeError, MemoryError) as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # a signal handler's
                raise
            return False
        return True

    def _run(self) -> None:
        if self._worker or not self._claim():  # a second thread may get the identifier of one that has ended
            return
        thread = _thread.get_ident()
        try:
            self._native_thread = threading.get_native_id()
            _tasks[thread] = self  # type: ignore[assignment]
            self._results.append(self._context.run(unobserved, self._work))
        except BaseException as error:
            self._errors.append(error)
        finally:
            _tasks.pop(thread, None)
            # Before Python 3.13, `threading` would list this thread for good if any code had asked which it is.
            vars(threading).get("_active", {}).pop(thread, None)
            self._is_done = True
            self._running.release()

    def _wait_briefly(self) -> bool:
        """Return whether the work is done."""
        if not self._is_done:
            self._running.acquire(timeout=_POLL_SECONDS)
        if not (self._is_done or has_postponed()):
            run_deferred_handlers()  # so that Stop need not wait
        return self._is_done

    def _join(self) -> None:
        while not self._wait_briefly() and self._worker[None] in sys._current_frames():
            pass
        # Until the system's thread has ended too, it counts as a thread, and still has memory to free.
        for _ in range(_POLLS_TO_END):
            if not access(f"/proc/self/task/{self._native_thread}", F_OK):
                break
            sleep(_POLL_SECONDS / 1000)
