"""Carries a trace function to the threads on which a library runs its backward passes."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from leakmagic import libraries
from leakmagic.runtime.tracing import as_hook, is_another_tools, set_trace


class BackwardThreads:
    """Traces those threads once the traced code starts a pass. To reach them sooner would start them."""

    def __init__(self, on_call: Callable[[FrameType, str, object], Any]) -> None:
        self._on_call: Callable[[FrameType, str, object], Any] | None = on_call
        self._waiting = [adapter for adapter in libraries.loaded() if adapter.has_own_threads()]
        self._joined: list[Any] = []
        self._previous: dict[int, Any] = {}

    def see_call(self, frame: FrameType) -> None:
        """Join the threads of a library if this call starts its backward pass."""
        for adapter in self._waiting:
            if adapter.frees_graphs(frame.f_code):
                self._waiting = [other for other in self._waiting if other is not adapter]
                self._joined.append(adapter)
                adapter.on_own_threads(self._join)

    def close(self) -> None:
        """Take the trace function off those threads now. From Python 3.12 it slows every thread until it is gone."""
        self._on_call, self._waiting = None, []
        while self._joined:
            self._joined.pop().on_own_threads(self._leave)

    def _join(self) -> None:
        if threading.get_ident() not in self._previous and not is_another_tools(sys.gettrace()):
            self._previous[threading.get_ident()] = sys.gettrace()
            set_trace(as_hook(self._trace, libraries.hidden_from_compilers))

    def _leave(self) -> None:
        if threading.get_ident() in self._previous and not is_another_tools(sys.gettrace()):
            set_trace(self._previous.pop(threading.get_ident()))

    def _trace(self, frame: FrameType, event: str, argument: object) -> Any:
        if on_call := self._on_call:
            return on_call(frame, event, argument)
        self._leave()
        return None
