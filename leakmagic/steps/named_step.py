"""A step that the user names: each call of a function, or each pass through a line."""

import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType

from leakmagic.runtime.faults import Faults
from leakmagic.steps.named.calls import GivenCall, NamedCall
from leakmagic.steps.named.lines import Line
from leakmagic.steps.named.monitor import Monitor
from leakmagic.steps.named.place import StepStart
from leakmagic.steps.named.planter import Planter
from leakmagic.steps.named.watcher import LOST
from leakmagic.steps.target import Target

_LINE = re.compile(r"(?:(.+):)?([0-9]+)")


def _place(step: object, target: Target) -> StepStart:
    if type(step) is not str:
        return GivenCall(step)
    match = _LINE.fullmatch(step.strip())
    if match is None:
        return NamedCall(step.strip(), target.namespaces)
    if match[1]:
        return Line.in_file(match[1], int(match[2]))
    if not target.lines:
        raise ValueError(f"outside a cell, a line needs its file: FILE:{match[2]}")
    return Line.in_cell(target.filename, int(match[2]))


class NamedStep:
    """Calls `on_step` at the start of each step, on the thread that takes it."""

    def __init__(
        self, step: str | Callable[..., object], on_step: Callable[[], None], target: Target, faults: Faults
    ) -> None:
        """Installs nothing. Raises ValueError or TypeError for a step that cannot be watched."""
        place = _place(step, target)
        self.description = place.description
        self._faults = faults
        self._watcher = (Monitor if sys.version_info >= (3, 12) else Planter)(place, on_step, faults)

    def start(self) -> None:
        with self._faults.losing(LOST):
            self._watcher.start()

    def stop(self) -> None:
        """Stop watching. Call it from any thread, any number of times."""
        with self._faults.losing(LOST):
            self._watcher.stop()

    def prepared(self, code: CodeType) -> CodeType:
        """Return the code to run in place of a script's or a cell's, in which a top-level line is cheap to watch."""
        with self._faults.losing(LOST):
            if isinstance(self._watcher, Planter):
                return self._watcher.prepared(code)
        return code

    def on_traced(self, frame: FrameType, event: str) -> None:
        """Handle an event from a tracer that has taken the place of our trace function."""
        if isinstance(self._watcher, Planter):
            self._watcher.on_traced(frame, event)

    def resume(self) -> None:
        """Watch again, once that tracer has put the trace functions back."""
        with self._faults.losing(LOST):
            if isinstance(self._watcher, Planter):
                self._watcher.resume()
