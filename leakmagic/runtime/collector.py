"""Our dealings with the cyclic collector: cheap collections, and a look at what they would free."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from psutil import Process

from leakmagic.runtime.interpreter import OLDEST, unfreeze_each
from leakmagic.runtime.undoing import undone_by

# CPython 3.12 keeps a few hundred objects of its own frozen. A program that freezes has thousands.
_FROZEN_BY_CPYTHON = 1000
# Garbage is set aside, to be weighed, only while the process has grown by less than this in the run.
_HOLD_LIMIT = 256 << 20
_NEVER = 2**31 - 2
_pauses: set[object] = set()
_jobs_threshold = 0
_started: list["Collector"] = []


@contextmanager
def collector_paused() -> Iterator[list[object]]:
    """Keep our own allocations from setting off the user's finalizers. Gives a list that is older than all of them.

    It raises the threshold, since other threads may turn the collector on or off meanwhile, or ask whether it is on.
    """

    def resume() -> None:
        _pauses.discard(resume)
        _settle_threshold()

    with undone_by(resume):
        _pauses.add(resume)
        _settle_threshold()
        yield []


def _settle_threshold() -> None:
    """There is no lock, which a fork could leave held: whichever thread comes last puts the threshold right."""
    global _jobs_threshold
    while ((threshold := gc.get_threshold()[0]) == _NEVER) != bool(_pauses):
        if threshold != _NEVER:
            _jobs_threshold = threshold
        gc.set_threshold(_NEVER if _pauses else _jobs_threshold)


class _Phases:
    """Is told of a collection by having an attribute set, so that no Python code runs at the collection's end.

    A signal that came meanwhile would be handled in that code, and the collector would swallow the job's exception.
    """

    def __init__(self, on_start: Callable[[dict[str, int]], None]) -> None:
        self.on_start, self.stop = on_start, None

    def _start(self, info: dict[str, int]) -> None:
        self.on_start(info)

    start = property(fset=_start)


class Collector:
    """Freezes the old heap, so that a collection costs only what the cell made.

    Automatic collection stays on. During a run we only ask it to set its garbage aside.
    """

    def __init__(self) -> None:
        self.interrupted = False
        self._process = Process()
        self._canary: list[object] | None = None
        self._holding_from: int | None = None
        self._hold_until_rss = 0
        self._is_crowded: Callable[[], bool] | None = None
        self._is_ours = False
        self._callback: Any = None

    def start(self, callback: Callable[..., None]) -> None:
        """`callback` leads to `on_collection`. Whatever happens, call `close` afterwards."""
        self._collect_once()
        self._callback = partial(setattr, _Phases(callback))
        _started.append(self)
        gc.callbacks.append(self._callback)

    def freeze(self, except_for: Sequence[object]) -> None:
        """What is frozen is in none of the collector's lists, so the walk needs what no name reaches left out."""
        if gc.get_freeze_count() < _FROZEN_BY_CPYTHON:
            self._canary = []  # so that an interrupt just after the freeze still undoes it
            gc.freeze()
            self._canary = [object()]
            unfreeze_each(except_for)

    def close(self) -> None:
        with suppress(ValueError):
            _started.remove(self)
            gc.callbacks.remove(self._callback)
        self._callback = None
        self._release()
        self.thaw()

    def thaw(self) -> bool:
        """Let old garbage be collected again. True if it could not be until now."""
        canary, self._canary = self._canary, None
        if canary is None:
            return False
        # If the canary is frozen too, the cell called gc.freeze(), and undoing ours would undo its own.
        if not canary or gc.get_referrers(canary[0]):
            gc.unfreeze()
        return True

    def hold_garbage(self, is_crowded: Callable[[], bool] | None = None) -> None:
        """Call before a run. It ends early once `is_crowded`. A program that debugs the collector is left to it."""
        if not gc.get_debug():
            self._is_crowded = is_crowded
            self._hold_until_rss = self._process.memory_info().rss + _HOLD_LIMIT
            self._holding_from = len(gc.garbage)
            gc.set_debug(gc.DEBUG_SAVEALL)

    def take_garbage(self) -> list[Any]:
        """What the run left for the collector. It is freed by the next `collect` after the list is dropped."""
        if self._holding_from is None:
            self.hold_garbage()
        self._collect_once()
        return self._release()

    def collect(self) -> int:
        """Returns the number of objects freed."""
        freed = 0
        # Freeing a cycle can drop a reference that C code held, and so expose another.
        for _ in range(3):
            if not (found := self._collect_once()):
                break
            freed += found
        return freed

    def _collect_once(self) -> int:
        """A Stop that comes during a collection is raised in a callback or a finalizer, which would swallow it."""
        usual_hook = sys.unraisablehook

        def hook(unraisable: "sys.UnraisableHookArgs") -> None:
            if unraisable.exc_type is KeyboardInterrupt:
                self.interrupted = True
            else:
                usual_hook(unraisable)

        try:
            self._is_ours, sys.unraisablehook = True, hook
            found = gc.collect()
        finally:
            self._is_ours, sys.unraisablehook = False, usual_hook
        if self.interrupted:
            raise KeyboardInterrupt
        return found

    def _release(self) -> list[Any]:
        start, self._holding_from = self._holding_from, None
        if start is None:
            return []
        gc.set_debug(gc.get_debug() & ~gc.DEBUG_SAVEALL)
        garbage = gc.garbage[start:]
        del gc.garbage[start:]
        return garbage

    def on_collection(self, info: dict[str, int]) -> None:
        try:
            self._before_collection(info["generation"])
        except KeyboardInterrupt:  # the collector would swallow it
            self.interrupted = True

    def _holds_too_much(self) -> bool:
        start = self._holding_from  # read once: the check may end the hold while another thread collects
        if start is None:
            return False
        is_full = len(gc.garbage) > start and self._process.memory_info().rss > self._hold_until_rss
        return is_full or bool(self._is_crowded and self._is_crowded())

    def _before_collection(self, generation: int) -> None:
        if self._is_ours:
            return
        is_automatic = gc.isenabled() and gc.get_count()[0] > gc.get_threshold()[0] > 0
        if not is_automatic:
            self._release()  # the cell wants its memory back now
        elif self._holds_too_much():
            self._release()  # not afterwards: what a collection sets aside is older then, and waits for a rarer one
        if generation == OLDEST:
            self.thaw()


def _close_in_child() -> None:
    """A forked worker takes no part in the check."""
    for collector in _started[:]:
        collector.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
