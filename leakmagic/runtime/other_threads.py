"""Makes the job's other threads wait while a snapshot holds their objects.

Otherwise what they delete would be freed late, and on our thread, and their arrays could not be resized. Each thread
stops at its next line or call. One that is in C code goes on until it comes back.
"""

import _thread
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from leakmagic.runtime.clock import monotonic, sleep
from leakmagic.runtime.frames import has_plumbing, module_name, own_stack, running_stacks
from leakmagic.runtime.origin import is_library
from leakmagic.runtime.own_thread import job_thread
from leakmagic.runtime.pause import with_timers_stopped
from leakmagic.runtime.signals import signals_deferred
from leakmagic.runtime.tracing import Hide, free_monitoring_tool, hook_idle_slots, leave_slots
from leakmagic.runtime.undoing import undone_by

_LONGEST_WAIT_SECONDS = 5.0
"""After that the threads go on. One may hold a lock that we need, or have a peer that expects to hear from it."""
_SETTLING_SECONDS = 0.001
_barriers: dict[_thread.LockType, tuple[float, tuple[int, int]]] = {}
"""The lock that the snapshot under way holds, the time at which the threads go on all the same, and our threads."""


@contextmanager
def others_waiting(hide: Hide) -> Iterator[None]:
    """Stop the other threads for the block."""
    ours, undo = (get_ident(), job_thread()), ExitStack()
    stacks = [stack for thread, stack in running_stacks() if thread not in ours and _is_the_jobs(stack)]
    # Not the frames: one that we hold would keep its variables when it returns.
    codes = {id(frame.f_code): frame.f_code for stack in stacks for frame in stack}
    del stacks
    with undone_by(undo.close):
        if codes:
            barrier = _thread.allocate_lock()
            undo.enter_context(barrier)
            undo.callback(_barriers.clear)
            _barriers[barrier] = monotonic() + _LONGEST_WAIT_SECONDS, ours
            if sys.version_info >= (3, 12):
                _monitor(codes.values(), hide(_on_event), undo)
            else:
                hook_idle_slots(_wait_and_leave, hide)
            sleep(_SETTLING_SECONDS)  # those in the middle of a line finish it before we hold anything
        yield


def _is_the_jobs(stack: list[FrameType]) -> bool:
    has_users_code = not all(is_library(frame.f_code.co_filename) for frame in stack)
    return has_users_code or (bool(stack) and not has_plumbing(stack))


def _monitor(running: Iterable[CodeType], callback: Any, undo: ExitStack) -> None:
    monitoring: Any = vars(sys)["monitoring"]
    if (tool := free_monitoring_tool()) is None:
        return
    events = monitoring.events
    monitoring.use_tool_id(tool, "leakmagic")
    undo.callback(monitoring.free_tool_id, tool)
    for event in (events.PY_START, events.PY_RESUME, events.LINE):
        undo.callback(monitoring.register_callback, tool, event, None)
        monitoring.register_callback(tool, event, callback)
    undo.callback(monitoring.set_events, tool, 0)
    monitoring.set_events(tool, events.PY_START | events.PY_RESUME)
    for code in running:
        undo.callback(monitoring.set_local_events, tool, code, 0)
        monitoring.set_local_events(tool, code, events.LINE)


def _barriers_ahead() -> list[tuple[_thread.LockType, float]]:
    entries, now = _barriers.copy().items(), monotonic()
    return [(barrier, deadline) for barrier, (deadline, ours) in entries if now < deadline and get_ident() not in ours]


def _wait() -> bool:
    """Wait until the snapshot is over, and return True. A thread that imports has locks, so it goes on for now."""
    while pending := _barriers_ahead():  # another snapshot may follow at once
        if any(module_name(frame).startswith("importlib._bootstrap") for frame in own_stack()):
            return False
        _pass(*pending[0])
    return True


@signals_deferred
def _pass(barrier: _thread.LockType, deadline: float) -> None:
    if with_timers_stopped(lambda: barrier.acquire(timeout=max(0.0, deadline - monotonic()))):
        barrier.release()


def _on_event(*event: object) -> None:
    _wait()


def _wait_and_leave(*event: object) -> None:
    if _wait():
        leave_slots(_wait_and_leave)
