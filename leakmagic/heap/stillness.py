"""The guard that every snapshot passes: other threads, their backward passes and other snapshots stand still."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from threading import get_ident
from typing import Any

from leakmagic.heap.kinds import Adapter
from leakmagic.runtime.clock import monotonic, sleep
from leakmagic.runtime.frames import module_name, running_stacks
from leakmagic.runtime.other_threads import others_waiting
from leakmagic.runtime.own_thread import job_thread
from leakmagic.runtime.undoing import undone_by

_POLL_SECONDS, _PATIENCE_SECONDS = 0.002, 5.0
_looking: dict[None, object] = {}
"""A token of the snapshot that is being taken, if one is."""


class BusyError(RuntimeError):
    """Another thread is doing something during which the heap cannot be read. The message says what."""


def is_in_backward_elsewhere(adapters: Sequence[Adapter], held_back: Collection[int] = ()) -> bool:
    """Return whether a thread other than the job's, and than those `held_back`, is in a backward pass."""
    still = {job_thread(), get_ident(), *held_back}
    codes = [frame.f_code for thread, stack in running_stacks() if thread not in still for frame in stack]
    return any(adapter.frees_graphs(code) for adapter in adapters for code in codes)


def is_cell_running_elsewhere() -> bool:
    """Return whether IPython is running a cell on another thread. A widget's callback may have a thread of its own."""
    frames = (frame for thread, stack in running_stacks() if thread != job_thread() for frame in stack)
    return any(frame.f_code.co_name == "run_code" and module_name(frame).startswith("IPython.") for frame in frames)


@contextmanager
def heap_still(adapters: Sequence[Adapter], waits: bool) -> Iterator[None]:
    """Stop other threads for the block. If a backward pass is under way, raise BusyError, unless it ends in time."""
    token = object()

    def leave() -> None:
        if _looking.get(None) is token:
            _looking.clear()

    with undone_by(leave), ExitStack() as stack:
        if _looking.setdefault(None, token) is not token:
            raise BusyError("leakmagic is taking a snapshot on another thread")
        waiting = [stack.enter_context(adapter.passes_held_back()) for adapter in adapters]
        deadline = monotonic() + (_PATIENCE_SECONDS if waits else 0)
        while is_in_backward_elsewhere(adapters, set().union(*waiting)):
            if monotonic() >= deadline:
                raise BusyError("another thread is running backward()")
            sleep(_POLL_SECONDS)
        stack.enter_context(others_waiting(partial(_hidden, adapters)))
        yield


def _hidden(adapters: Sequence[Adapter], function: Callable[..., Any]) -> Callable[..., Any]:
    return reduce(lambda hidden, adapter: adapter.hidden_from_compiler(hidden), adapters, function)
