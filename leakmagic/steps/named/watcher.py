"""What the two ways of watching a place share."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from leakmagic.runtime.faults import Faults
from leakmagic.steps.named.place import Key, StepStart, key

LOST = "the named step"


def module_of(frame: FrameType) -> object:
    return dict.get(frame.f_globals, "__name__")


class Watcher:
    """Calls `on_step` whenever a thread comes to a place."""

    def __init__(self, place: StepStart, on_step: Callable[[], None], faults: Faults) -> None:
        self._place, self._on_step, self._faults = place, on_step, faults
        self._is_on = self._is_hidden = False
        self._known: set[Key] = set()  # code that has the place
        self._stepping: set[int] = set()  # threads

    def start(self) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError

    def _hide(self) -> None:
        """Keep our callbacks from compilers."""
        raise NotImplementedError

    def _hide_in_time(self) -> None:
        """torch may be imported after we start. It imports its compiler before that compiles anything."""
        if not self._is_hidden and "torch._dynamo" in sys.modules:
            self._is_hidden = True
            self._hide()

    def _has_place(self, frame: FrameType) -> bool:
        code = frame.f_code
        if key(code) in self._known and not self._place.line:
            return True
        function = self._place.function()
        is_meant = function is not None and key(function.__code__) == key(code)
        if is_meant or self._place.is_in(code, getattr(code, "co_qualname", ""), module_of(frame)):
            self._known.add(key(code))
            return True
        return False

    def _step(self, frame: FrameType) -> bool:
        thread = threading.get_ident()
        if not self._is_on or thread in self._stepping:  # the step may be a function that we call too
            return False
        try:
            self._stepping.add(thread)
            if is_step := self._place.counts(frame):
                self._on_step()
            return is_step
        finally:
            self._stepping.discard(thread)

    def _fail(self, error: Exception) -> None:
        with suppress(RecursionError):
            self._faults.note(LOST, error)
