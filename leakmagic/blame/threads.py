"""Finds a store that another thread makes during a traced run."""

import sys
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

from leakmagic.blame.listeners import Probe, ProbeListener, VisitListener
from leakmagic.blame.probes import BindingProbe, ContainerProbe
from leakmagic.blame.source import Site, Visit
from leakmagic.blame.trace import Listener, Tracer
from leakmagic.libraries import hidden_from_compilers
from leakmagic.runtime.clock import Clock
from leakmagic.runtime.faults import Faults
from leakmagic.runtime.frames import has_plumbing, own_stack, running_stacks
from leakmagic.runtime.tracing import call_in_thread, can_hook_threads, is_another_tools, trace_all_threads

_DETAIL = "stores on other threads"


class _StoreCounter:
    """Reads a holder's probe for other threads, and counts their stores by line. The probe itself is not told."""

    def __init__(self, probe: ContainerProbe | BindingProbe, stores: Counter[Site]) -> None:
        self._probe, self._stores = probe, stores

    def read(self) -> Any:
        return self._probe.read()

    def note(self, site: Site, before: Any, after: Any) -> None:
        gain = after - before if isinstance(self._probe, ContainerProbe) else 1
        if gain > 0:
            self._stores[site] += gain


class OtherThreads(Listener):
    """Gives each other thread a tracer of its own during a run, unless a debugger or a coverage tool traces them."""

    def __init__(self, probes: Sequence[Probe], faults: Faults, clock: Clock) -> None:
        self._faults, self._clock = faults, clock
        holders = [probe for probe in probes if isinstance(probe, ContainerProbe | BindingProbe)]
        self._stores = {id(probe): Counter[Site]() for probe in holders}
        self._counters = [_StoreCounter(probe, self._stores[id(probe)]) for probe in holders]
        self._threads: list[tuple[Tracer, VisitListener]] = []
        self._undo = ExitStack()

    @property
    def visits(self) -> list[Visit]:
        """The lines of the user's that other threads ran."""
        return [visit for _, listener in self._threads for visit in listener.visits]

    def store(self, probes: Sequence[object]) -> Site | None:
        """Return where other threads stored most often, by the first of these probes that saw them store."""
        for probe in probes:
            if sites := self._stores.get(id(probe)):
                return sites.copy().most_common(1)[0][0]
        return None

    def on_enter(self, tracer: Tracer) -> None:
        if self._counters and can_hook_threads() and not _is_another_tool_tracing():
            with self._faults.losing(_DETAIL):
                self._reach_threads()

    def on_stop(self, tracer: Tracer) -> None:
        self._counters = []

    def on_leave(self) -> None:
        self._undo.close()
        for tracer, _ in self._threads[:]:
            tracer.stop()
            tracer.release_frames()

    def _reach_threads(self) -> None:
        join = hidden_from_compilers(self._join)
        self._undo.callback(lambda: threading.gettrace() is join and threading.settrace(None))  # type: ignore[func-returns-value]
        threading.settrace(join)
        if any(thread != threading.get_ident() and not _is_plumbing(stack) for thread, stack in running_stacks()):
            hidden_from_compilers(call_in_thread)
            self._undo.callback(lambda: _is_another_tool_tracing() or trace_all_threads(None))  # type: ignore[func-returns-value]
            trace_all_threads(join)

    def _join(self, frame: FrameType, event: str, argument: object) -> Any:
        """Start tracing the calling thread. This is its trace function for one event."""
        sys.settrace(None)
        with self._faults.losing(_DETAIL):
            if self._counters and not _is_plumbing(own_stack()):
                probes, visits = ProbeListener(self._counters), VisitListener(in_libraries=False)
                probes.only_stores = True
                tracer = Tracer(lambda frame: False, self._faults, self._clock, [probes, visits], is_mid_run=True)
                self._threads.append((tracer, visits))
                tracer.__enter__()
                if not self._counters:  # the run has just ended
                    tracer.stop()
        return frame.f_trace


def _is_another_tool_tracing() -> bool:
    """Python does not tell another thread's trace function, but it shows in that thread's frames."""
    in_frames = (frame.f_trace for _, stack in running_stacks() for frame in stack)
    return any(map(is_another_tools, [sys.gettrace(), threading.gettrace(), *in_frames]))


def _is_plumbing(stack: Sequence[FrameType]) -> bool:
    return not stack or has_plumbing(stack)
