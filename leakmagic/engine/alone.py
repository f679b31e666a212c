"""One check at a time: each changes the collector's settings or the trace function, which the process shares."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from leakmagic.libraries.safeguards import safeguards

_locks: dict[int, threading.Lock] = {}
"""By process, so that a forked child is free to check."""


class CheckInProgressError(RuntimeError):
    """Checks cannot be nested."""


@contextmanager
def alone() -> Iterator[None]:
    """Return the context of a whole check. Raises CheckInProgressError if another is running."""
    lock = _locks.setdefault(os.getpid(), threading.Lock())
    if not lock.acquire(blocking=False):
        raise CheckInProgressError("a leak check is already running in this process: checks cannot be nested")
    try:
        with safeguards():
            yield
    finally:
        lock.release()
