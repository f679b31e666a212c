"""Finds a store that another thread makes during a traced run."""

import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

from leakmagic.blame import bytecode
from leakmagic.blame.probes import BindingProbe, ContainerProbe
from leakmagic.blame.source import Site
from leakmagic.blame.trace import NO_FRAME, Probe, Tracer, Visit
from leakmagic.libraries import hidden_from_compilers
from leakmagic.runtime.faults import Faults
from leakmagic.runtime.frames import Running, module_name, own_stack, running_stacks
from leakmagic.runtime.interpreter import call_in_thread, trace_all_threads
from leakmagic.runtime.origin import is_library, is_plumbing_module

_DETAIL = "stores on other threads"


def _is_plumbing(stack: Sequence[Running]) -> bool:
    return not stack or any(is_plumbing_module(module_name(one.frame)) for one in stack)


class _ThreadTracer(Tracer):
    """Traces one thread, from wherever it is. It sees other threads' changes too, so only a line that stores counts."""

    def __init__(self, faults: Faults, probes: Sequence[Probe], stores: dict[int, Counter[Site]]) -> None:
        super().__init__(lambda frame: False, faults, probes, lists_visits=True)
        self._needs_top, self._stores = False, stores

    def __enter__(self) -> None:
        self._values = [self._read(probe) for probe in self._all_probes]
        super().__enter__()
        self._previous = None

    def _running(self) -> list[Running]:
        return own_stack()

    def stop(self) -> None:
        """From another thread. This one takes its trace function off at its next event."""
        self._level, self._probes, self._all_probes = NO_FRAME, [], []
        for _, stack in running_stacks():  # it may wait for long, and a traced frame keeps a copy of its variables
            for frame, _ in stack:
                if any(frame.f_trace is callback for callback in self._on_events):
                    frame.f_trace, frame.f_trace_lines = None, True

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        return super()._on_call(frame, event, argument) if self._level < NO_FRAME else self.__exit__()

    def _on_event(self, frame: FrameType, event: str, level: int, probes: list[Probe]) -> None:
        if self._level < NO_FRAME:
            super()._on_event(frame, event, level, probes)
        else:
            self.__exit__()

    def _visit(self, frame: FrameType, line: int) -> None:
        if not is_library(frame.f_code.co_filename):
            super()._visit(frame, line)

    def _note_change(self, probe: Probe, site: Site, before: Any, after: Any) -> None:
        gain = after - before if isinstance(probe, ContainerProbe) else 1
        if gain > 0 and site.calls and bytecode.can_store(site.calls[-1]):
            self._stores[id(probe)][site] += gain


class ThreadsTracer(Tracer):
    """Traces the other threads too, unless a debugger or a coverage tool does."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._holders: list[Probe] = [one for one in self._probes if isinstance(one, ContainerProbe | BindingProbe)]
        self._others: list[_ThreadTracer] = []
        self._stores: dict[int, Counter[Site]] = defaultdict(Counter)
        self._undo = ExitStack()

    def __enter__(self) -> None:
        if self._holders and not (sys.gettrace() or threading.gettrace()):
            with self._faults.losing(_DETAIL):
                self._reach_others()
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        try:
            super().__exit__(*error)
        finally:
            self._holders = []
            self._undo.close()
            for other in self._others[:]:
                other.stop()

    def _reach_others(self) -> None:
        join = hidden_from_compilers(self._join)
        self._undo.callback(threading.settrace, None)
        threading.settrace(join)
        if any(thread != threading.get_ident() and not _is_plumbing(stack) for thread, stack in running_stacks()):
            hidden_from_compilers(call_in_thread)
            self._undo.callback(trace_all_threads, None)
            trace_all_threads(join)

    def _join(self, frame: FrameType, event: str, argument: object) -> Any:
        """The first event on another thread."""
        sys.settrace(None)
        with self._faults.losing(_DETAIL):
            if self._holders and not _is_plumbing(own_stack()):
                self._others.append(tracer := _ThreadTracer(self._faults, self._holders, self._stores))
                tracer.__enter__()
                if not self._holders:  # the run has just ended
                    tracer.stop()
        return frame.f_trace

    def other_visits(self) -> list[Visit]:
        return [visit for other in self._others for visit in list(other.visits.values())]

    def store(self, probes: Sequence[object]) -> Site | None:
        """By the first probe that saw one on another thread."""
        seen = (self._stores[id(probe)].copy() for probe in probes if id(probe) in self._stores)
        return next((sites.most_common(1)[0][0] for sites in seen if sites), None)
