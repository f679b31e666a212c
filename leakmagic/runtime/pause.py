"""A pause of one of the job's threads for our work, of which the job should notice as little as it can."""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import get_ident, main_thread
from typing import TypeVar

from leakmagic.runtime.thread_state import unobserved, with_spare_depth

T = TypeVar("T")
_TIMERS = [getattr(signal, name) for name in ("ITIMER_REAL", "ITIMER_VIRTUAL", "ITIMER_PROF") if hasattr(signal, name)]
_LONGEST_TIMEOUT = 60
"""Seconds. A timer with more left is unlikely to run out because of us, and may be a deadline by the wall clock."""
_LONGEST_TICK = 0.01
"""Linux adds one of its ticks to a timer of processor time whenever that is set."""
_FAR_OFF = 10**7
_postponed: dict[int, list[BaseException]] = {}
"""By each thread that is paused, the exceptions that the job is to get afterwards."""


def while_paused(work: Callable[[], T], hides: bool = True) -> T:
    """Call `work` out of sight of the job's tools, and with its timeouts stopped. Then raise what was postponed.

    Work that may start memray must not be hidden: see `unobserved`.
    """
    thread = get_ident()
    if thread in _postponed:
        return unobserved(work) if hides else work()
    errors: list[BaseException] = []
    try:
        _postponed[thread] = errors
        work = partial(with_timers_stopped, work)
        return with_spare_depth(partial(unobserved, work) if hides else work)
    finally:
        del _postponed[thread]
        if errors:
            raise errors.pop()


def is_paused() -> bool:
    return get_ident() in _postponed


def has_postponed() -> bool:
    return bool(_postponed.get(get_ident()))


def postpone(error: BaseException) -> None:
    """Keep the job's exception until this thread's pause ends. One that ends the job wins, and else the first."""
    errors = _postponed[get_ident()]
    if not errors or not isinstance(error, Exception):
        errors[:] = [error]


def with_timers_stopped(work: Callable[[], T]) -> T:
    with ExitStack() as stack:
        # Only the main thread gets their signals, and so it is the one that sets them.
        for timer in _TIMERS if get_ident() == main_thread().ident else ():
            left, interval = signal.getitimer(timer)
            if (0 if timer == signal.ITIMER_REAL else _LONGEST_TICK) < left < _LONGEST_TIMEOUT:
                stack.callback(_restart, timer, left, interval)
                if not signal.setitimer(timer, _FAR_OFF)[0] and not interval:  # it has just run out
                    signal.setitimer(timer, 0)
        return work()


def _restart(timer: int, left: float, interval: float) -> None:
    if signal.getitimer(timer)[0] > _FAR_OFF / 2:  # or a handler or another thread has set it since
        signal.setitimer(timer, left, interval)
        if 0 < (added := signal.getitimer(timer)[0] - left) < left:
            signal.setitimer(timer, left - added, interval)
