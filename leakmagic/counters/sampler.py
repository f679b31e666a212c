"""Readings that are taken from a thread while the user's code runs."""

import _thread
from collections.abc import Callable

from leakmagic.counters.limits import has_room_for_threads
from leakmagic.runtime.clock import thread_time
from leakmagic.runtime.faults import Tolerating

_SHARE = 0.2
"""Readings take at most this share of the time. One takes milliseconds on a fragmented heap."""


class Sampler:
    """Calls a function at intervals, on a thread of its own. Use it once.

    `threading` does not list that thread, so code that joins all that it lists still ends.
    """

    def __init__(self, interval: float) -> None:
        self._interval = self._pause = interval
        self._running, self._sampling = _thread.allocate_lock(), _thread.allocate_lock()

    def start(self, read: Callable[[], None]) -> None:
        """Start calling `read`. If it fails, the readings end."""
        self._running.acquire()
        if has_room_for_threads():
            with Tolerating(RuntimeError):  # no thread is to be had
                _thread.start_new_thread(self._sample, (read,))

    def stop(self) -> None:
        """End the readings, and wait for one that is under way."""
        with Tolerating(RuntimeError):  # it was stopped already
            self._running.release()
        if self._sampling.acquire(timeout=1):  # a forked child has no thread to release it
            self._sampling.release()

    def slow_down(self) -> None:
        """Double the time between readings."""
        self._interval = 2 * max(self._interval, self._pause)

    def _sample(self, read: Callable[[], None]) -> None:
        with self._sampling, Tolerating(Exception):
            while not self._running.acquire(timeout=max(self._interval, self._pause)):
                started = thread_time()
                read()
                self._pause = (thread_time() - started) / _SHARE
