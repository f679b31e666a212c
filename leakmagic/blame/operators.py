"""Finds the operator that loses native memory, by weighing the heap around each one on the blamed line."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from leakmagic import adapters
from leakmagic.blame.source import Site
from leakmagic.blame.trace import Probe, Tracer
from leakmagic.counters import malloc
from leakmagic.faults import Faults


class CounterTracer(Tracer):
    """Reads counters on the cell's own lines, and notes the lines on which it would not be safe to watch operators."""

    def __init__(self, is_top: Callable[[FrameType], bool], faults: Faults, probes: Sequence[Probe]) -> None:
        super().__init__(is_top, faults, probes, top_only=True)
        self._adapters = adapters.loaded()
        self.recording_lines: set[int] = set()

    def _start_frame(self, frame: FrameType) -> Any:
        if self._top and any(adapter.records_operators(frame.f_code) for adapter in self._adapters):
            self.recording_lines.add(self._top.line)
        return super()._start_frame(frame)


class OperatorTracer(Tracer):
    """Has the libraries' operator watches on while one line runs."""

    def __init__(self, is_top: Callable[[FrameType], bool], faults: Faults, line: int = 0) -> None:
        super().__init__(is_top, faults, top_only=True)
        self._line = line
        self._lost: dict[str, Counter[Site]] = defaultdict(Counter)
        self.watches = [
            one
            for adapter in adapters.loaded()
            if (one := adapter.operator_watch(malloc.rough_bytes, self._note, faults))
        ]

    def __exit__(self, *error: object) -> None:
        try:
            self._switch(False)
            self.watches = []  # they hold this tracer in turn
        finally:
            super().__exit__(*error)

    def _switch(self, on: bool) -> None:
        """Only between the cell's lines: a library may fail if a watch goes while an operator is on its way to it."""
        for watch in self.watches:
            watch.switch(on)

    def _on_top_event(self, frame: FrameType, event: str, argument: object) -> None:
        super()._on_top_event(frame, event, argument)
        self._switch(event != "return" and frame.f_lineno == self._line)

    def _note(self, operator: str, lost: int) -> None:
        self._lost[operator][self._site(sys._getframe(), 0)] += lost

    def blame(self, per_run: float) -> tuple[str, Site] | None:
        """The operator, with its operands' layouts, if one accounts for the growth."""
        for name, sites in sorted(self._lost.items(), key=lambda pair: -pair[1].total())[:1]:
            if 0.5 * per_run <= sites.total() <= 1.5 * per_run:
                return name, sites.most_common(1)[0][0]
        return None
