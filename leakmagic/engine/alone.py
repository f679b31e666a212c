"""One check at a time: each changes the collector's settings or the trace function, which the process shares."""

from collections.abc import Iterator
from contextlib import contextmanager

from leakmagic.engine.check import _ONE_AT_A_TIME, CheckInProgressError

__all__ = ["CheckInProgressError", "alone"]


@contextmanager
def alone() -> Iterator[None]:
    lock = _ONE_AT_A_TIME
    if not lock.acquire(blocking=False):
        raise CheckInProgressError("a leak check is already running in this process: checks cannot be nested")
    try:
        yield
    finally:
        lock.release()
