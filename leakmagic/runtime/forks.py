"""Undoes our passing changes in a child that another thread forks while we are at work."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident

_pending: dict[Callable[[], object], int] = {}
"""Each undoing that is still to come, and the thread that owes it."""


@contextmanager
def finally_and_in_a_fork(undo: Callable[[], object]) -> Iterator[None]:
    """Call `undo` after the block. A forked child lacks the thread that would do that, so call it there at once."""
    try:
        _pending[undo] = get_ident()
        yield
    finally:
        try:
            undo()
        finally:
            _pending.pop(undo, None)


def _undo_in_child() -> None:
    for undo, thread in reversed(list(_pending.items())):
        if thread != get_ident():
            del _pending[undo]
            undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_in_child)
