"""Watches a place through `sys.monitoring`, from Python 3.12. Other code calls us once, and then never again."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from leakmagic.libraries import hidden_from_compilers
from leakmagic.runtime.faults import Faults
from leakmagic.runtime.signals import signals_deferred
from leakmagic.runtime.tracing import free_monitoring_tool
from leakmagic.steps.named.place import StepStart
from leakmagic.steps.named.watcher import Watcher

_monitoring: Any = getattr(sys, "monitoring", None)


def _frame_of(code: CodeType) -> FrameType:
    frame = sys._getframe(1)
    while frame.f_code is not code and frame.f_back is not None:
        frame = frame.f_back
    return frame


class Monitor(Watcher):
    """One of the interpreter's monitoring tools."""

    def __init__(self, place: StepStart, on_step: Callable[[], None], faults: Faults) -> None:
        super().__init__(place, on_step, faults)
        self._tool = -1
        self._has_stepped = False
        self._lines: dict[int, tuple[CodeType, frozenset[int]]] = {}  # by address, as equal code may be another's

    def start(self) -> None:
        if (tool := free_monitoring_tool()) is None:
            raise RuntimeError("other tools use all of sys.monitoring")
        _monitoring.use_tool_id(tool, "leakmagic")
        self._tool, self._is_on = tool, True
        self._hide()
        events = _monitoring.events
        _monitoring.set_events(self._tool, events.PY_START | (events.PY_RESUME if self._place.line else 0))
        _monitoring.restart_events()  # an earlier run may have dismissed the code that we want now
        if self._place.line:
            self._watch_running_frames()

    def _watch_running_frames(self) -> None:
        tops = sys._current_frames()
        while tops:
            frame: FrameType | None = tops.popitem()[1]
            while frame is not None:
                if self._has_place(frame):
                    self._watch_lines(frame.f_code)
                frame = frame.f_back

    def stop(self) -> None:
        tool, self._tool, self._is_on = self._tool, -1, False
        if tool < 0:
            return
        _monitoring.set_events(tool, 0)
        while self._lines:
            _monitoring.set_local_events(tool, self._lines.popitem()[1][0], 0)
        for event in self._callbacks():
            _monitoring.register_callback(tool, event, None)
        _monitoring.free_tool_id(tool)

    def _callbacks(self) -> dict[int, Callable[[CodeType, int], object]]:
        events = _monitoring.events
        return {events.PY_START: self._on_start, events.PY_RESUME: self._on_start, events.LINE: self._on_line}

    def _hide(self) -> None:
        for event, callback in self._callbacks().items():
            _monitoring.register_callback(self._tool, event, hidden_from_compilers(callback))

    def _watch_lines(self, code: CodeType) -> None:
        self._lines[id(code)] = code, self._place.offsets(code)
        _monitoring.set_local_events(self._tool, code, _monitoring.events.LINE)

    @signals_deferred
    def _on_start(self, code: CodeType, offset: int) -> object:
        try:
            self._hide_in_time()
            frame = _frame_of(code)
            if not self._has_place(frame):
                return None if not self._has_stepped and self._place.may_come_to_be_in(code) else _monitoring.DISABLE
            if self._place.line:
                self._watch_lines(code)
                return _monitoring.DISABLE
            self._has_stepped |= self._step(frame)
        except Exception as error:
            if self._is_on:
                self._fail(error)
        return None

    @signals_deferred
    def _on_line(self, code: CodeType, line: int) -> object:
        try:
            frame = _frame_of(code)
            if frame.f_lasti not in self._lines[id(code)][1]:
                return _monitoring.DISABLE
            self._step(frame)
        except Exception as error:
            if self._is_on:
                self._fail(error)
        return None
