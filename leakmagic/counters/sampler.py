"""Readings that are taken from a thread while the user's code runs."""

import _thread
import time
from collections.abc import Callable
from contextlib import suppress

_SHARE = 0.2
"""Of the time, at most, but for urgent readings. A reading takes milliseconds on a fragmented heap."""


class Sampler:
    """`threading` does not list its thread, so code that joins all that it lists still ends. Use it once."""

    def __init__(self, interval: float) -> None:
        self._interval = self._pause = interval
        self._running, self._sampling = _thread.allocate_lock(), _thread.allocate_lock()

    def start(self, read: Callable[[], None], is_urgent: Callable[[], bool] | None = None) -> None:
        """`is_urgent` must be cheap: it is asked at each interval of a longer pause. If either fails, readings end."""
        self._running.acquire()
        with suppress(RuntimeError):  # no thread is to be had
            _thread.start_new_thread(self._sample, (read, is_urgent))

    def stop(self) -> None:
        if self._running.locked():
            self._running.release()
        if self._sampling.acquire(timeout=1):  # a forked child has no thread to release it
            self._sampling.release()

    def slow_down(self) -> None:
        self._interval = 2 * max(self._interval, self._pause)

    def _sample(self, read: Callable[[], None], is_urgent: Callable[[], bool] | None) -> None:
        last = time.monotonic()
        with self._sampling, suppress(Exception):
            # `_` keeps the arguments until the next are made. If they were freed first, a full free list would be one
            # short afterwards, and the count of Python's objects would move with each turn.
            while not self._running.acquire(*(_ := (True, max(self._interval, 0 if is_urgent else self._pause)))):
                if is_urgent and time.monotonic() - last < self._pause and not is_urgent():
                    continue
                started = time.thread_time()
                read()
                self._pause, last = (time.thread_time() - started) / _SHARE, time.monotonic()
