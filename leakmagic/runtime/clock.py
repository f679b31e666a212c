"""The clocks that budgets are measured with. Code that has a time budget takes a `Clock` as an argument."""

from collections.abc import Callable
from importlib.machinery import BuiltinImporter, ModuleSpec
from importlib.util import module_from_spec
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import time
else:
    time = module_from_spec(ModuleSpec("time", BuiltinImporter))
    """A copy of our own, since the job may have mocked the module's functions before we were imported."""
    BuiltinImporter.exec_module(time)

monotonic, sleep, process_time, thread_time = time.monotonic, time.sleep, time.process_time, time.thread_time


class Clock(NamedTuple):
    """Two functions that return seconds since an arbitrary start."""

    now: Callable[[], float]
    """Elapsed time."""
    busy: Callable[[], float]
    """Processor time of the calling thread. A small task is charged in this, so that a busy machine adds nothing."""


system = Clock(time.perf_counter, time.thread_time)
"""What each check is given when it starts. Tests put a simulated clock here."""
