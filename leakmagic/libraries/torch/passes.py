"""Keeps backward passes from starting while we read graphs.

A pass frees the tensors that a graph has saved, without the GIL. To read one just then crashes the process.
"""

import _thread
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from leakmagic.runtime.undoing import undone_by

_ENGINE = "_execution_engine"


class _Gate:
    """Stands in the place of autograd's engine, which each pass looks up first. Looking it up waits."""

    def __init__(self, torch: Any, engine: object) -> None:
        self.engine, self.lock, self.waiting = engine, _thread.allocate_lock(), set[int]()
        self._pass_number = getattr(torch._C, "_current_graph_task_id", lambda: -1)
        self.is_closed = self.lock.acquire()

    def __get__(self, instance: object, cls: type | None = None) -> object:
        if self._pass_number() == -1:  # a pass that is under way may start others, and must be able to end
            try:
                self.waiting.add(_thread.get_ident())
                with self.lock:
                    pass
            finally:
                self.waiting.discard(_thread.get_ident())
        return self.engine


@contextmanager
def held_back(torch: Any) -> Iterator[Collection[int]]:
    """Make each thread that starts a pass wait until the block has ended. Gives the threads that are waiting."""
    owner = torch.autograd.Variable
    gate = _Gate(torch, vars(owner)[_ENGINE])

    def reopen() -> None:
        if gate.is_closed:
            setattr(owner, _ENGINE, gate.engine)
            gate.is_closed = False
            gate.lock.release()

    with undone_by(reopen):
        setattr(owner, _ENGINE, gate)
        yield gate.waiting
