"""Undoes our passing changes for certain: also after Stop, and in a child that another thread forks meanwhile."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident

_pending: dict[Callable[[], object], int] = {}
"""Each undoing that is still to come, and the thread that owes it."""


@contextmanager
def undone_by(undo: Callable[[], object]) -> Iterator[None]:
    """Call `undo` after the block. A forked child lacks the thread that would do that, so call it there at once.

    It may be called twice.
    """
    try:
        _pending[undo] = get_ident()
        yield
    finally:
        _settle(undo)


def _settle(undo: Callable[[], object]) -> None:
    try:
        undo()
    except BaseException:  # a signal handler's
        undo()
        raise
    finally:
        _pending.pop(undo, None)


def _undo_in_child() -> None:
    for undo, thread in reversed(_pending.copy().items()):
        if thread != get_ident():
            _settle(undo)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_in_child)
