"""The clock that leakmagic's time budgets read in every test, so that no result depends on the machine's speed.

`now()` advances by 2 ms at each call and by 0.1 s at each snapshot. `busy()` advances by 10 microseconds at each call.
To make a run take longer, call `sleep` or `work` in it: a cell or a script can `import simulated_clock` too.
A test that needs real time is marked `@pytest.mark.real_clock`.
"""

import os
import sys
from itertools import count, repeat

from disguise import as_library_code

SECONDS_PER_NOW = 0.002
SECONDS_PER_BUSY = 0.000_01
SECONDS_PER_SNAPSHOT = 0.1
_REAL_CLOCK_VARIABLE = "LEAKMAGIC_TEST_REAL_CLOCK"

_skipped = {"now": 0.0, "busy": 0.0}
_real_clock = None


@as_library_code
def sleep(seconds):
    """Let simulated time pass, as if this thread had waited."""
    _skipped["now"] += seconds


@as_library_code
def work(seconds):
    """Let simulated time pass, as if this thread had computed."""
    _skipped["now"] += seconds
    _skipped["busy"] += seconds


def is_real():
    return _REAL_CLOCK_VARIABLE in os.environ


def reset(real=False):
    """Start a new simulated clock, or go over to the real one, here and in the processes that this one starts."""
    if real:
        os.environ[_REAL_CLOCK_VARIABLE] = "1"
    else:
        os.environ.pop(_REAL_CLOCK_VARIABLE, None)
    if module := sys.modules.get("leakmagic.runtime.clock"):
        install(module)


def install(clock_module):
    global _real_clock
    _real_clock = _real_clock or clock_module.system
    _skipped.update(now=0.0, busy=0.0)
    simulated = clock_module.Clock(now=_reader("now", SECONDS_PER_NOW), busy=_reader("busy", SECONDS_PER_BUSY))
    clock_module.system = _real_clock if is_real() else simulated


def _reader(name, step):
    """Return a function that reads one clock. It is all C, so it has no frame for a tracer or a snapshot to see."""
    return map(float.__add__, count(step, step), map(_skipped.__getitem__, repeat(name))).__next__


def charge_for_snapshots(snapshot_module):
    snapshot_module.Heap.look = _Charged(snapshot_module.Heap.look)


class _Charged:
    """A method that takes simulated time. It is charged when looked up, so that no wrapper is on the stack in it."""

    def __init__(self, method):
        self._method = method

    @as_library_code
    def __get__(self, instance, cls):
        if instance is not None:
            sleep(SECONDS_PER_SNAPSHOT)
        return self._method.__get__(instance, cls)
