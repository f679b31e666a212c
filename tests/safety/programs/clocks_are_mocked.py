"""Mocked clocks and random numbers give their values to the job alone."""

import random
import time
from contextlib import ExitStack
from unittest import mock

from repeating import repeat

NAMES = ["time", "monotonic", "perf_counter", "process_time", "thread_time", "time_ns", "sleep"]
kept = []


def step():
    kept.append(bytes(50_000))
    with_values.append([getattr(time, name)() for name in NAMES])


with_values = []
random.seed(0)
with ExitStack() as stack:
    for name in NAMES:
        stack.enter_context(mock.patch(f"time.{name}", side_effect=range(10_000)))
    repeat(step)
print(with_values[-1], random.random())
