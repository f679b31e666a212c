"""The clocks that budgets are measured with. Code that has a time budget takes a `Clock` as an argument."""

import time
from collections.abc import Callable
from typing import NamedTuple


class Clock(NamedTuple):
    """Two functions that return seconds since an arbitrary start."""

    now: Callable[[], float]
    """Elapsed time."""
    busy: Callable[[], float]
    """Processor time of the calling thread. A small task is charged in this, so that a busy machine adds nothing."""


system = Clock(time.perf_counter, time.thread_time)
"""What each check is given when it starts. Tests put a simulated clock here."""
