"""Finds storing lines in a job that is being followed, by tracing a few of its steps."""

import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Protocol

from leakmagic.blame.lines import IN_PYTHON, Blamed, Lines
from leakmagic.blame.listeners import Probe, ProbeListener, VisitListener
from leakmagic.blame.probes import ContainerProbe, CounterProbe
from leakmagic.blame.source import users_spot
from leakmagic.blame.trace import EVERY_FRAME, USERS_FRAMES, Listener, Tracer
from leakmagic.detect.growth import Growth, Place
from leakmagic.heap.names import Names

_SECONDS_PER_LEVEL = 0.6
_LEAST_SECONDS = 0.2
"""Quick steps are traced for at least this long, unless every line is found before."""
_STEPS, _COUNTER_STEPS = 2, 3
"""The steps to trace for growth in Python, and those over which a counter's median is taken."""


class Displaced(Protocol):
    """A source of steps that may depend on the trace function, which a tracer takes over."""

    def on_traced(self, frame: FrameType, event: str) -> None: ...

    def resume(self) -> None: ...


class DisplacedListener(Listener):
    """Passes each event on to a source of steps whose trace function the tracer has replaced."""

    def __init__(self, displaced: Displaced) -> None:
        self._displaced = displaced

    def on_any_event(self, frame: FrameType, event: str) -> None:
        self._displaced.on_traced(frame, event)

    def on_leave(self) -> None:
        self._displaced.resume()


class StepLines:
    """Traces a few steps at a time, and adds what it finds to `lines`. It neither collects nor traces allocations.

    For each spell of tracing call `aim`, `start`, `has_finished` after each step, and `stop`.
    """

    def __init__(self, lines: Lines) -> None:
        self.is_tracing = False
        """True from `aim` until `stop`."""
        self.lists_visits = False
        """This spell lists the lines that run, for growth that no probe can watch. That takes memory."""
        self._lines = lines
        self._sought: list[Blamed] = []
        self._is_in_python = False
        self._displaced: Displaced | None = None
        self._tracer: Tracer | None = None
        self._probes, self._visits = ProbeListener(()), VisitListener()
        self._steps_left, self._started = 0, 0.0

    def aim(self, names: Names, growths: Sequence[Growth], displaced: Displaced | None, steps: int) -> None:
        """Set probes on growths that are all in Python, or all in counters, for `steps` steps at least.

        It may be called on any thread.
        """
        lines = self._lines
        known = [blamed for blamed in lines.blamed if blamed.site and not any(map(blamed.growth.is_like, growths))]
        lines.prepare(names, growths, _counter_probe)
        self._sought, lines.blamed = lines.blamed, [*lines.blamed, *known]
        self._is_in_python, self._displaced = growths[0].place in IN_PYTHON, displaced
        self._steps_left = max(steps, _STEPS if self._is_in_python else 2 * _COUNTER_STEPS)
        self.lists_visits = any(growth.place in (Place.UNNAMED, Place.GARBAGE) for growth in growths)
        self.is_tracing = True

    def start(self) -> None:
        """Start tracing the calling thread."""
        lines = self._lines
        lines.note_run_start()
        probes: list[Probe] = [probe for blamed in self._sought for probe in blamed.probes]
        if self._is_in_python and (nodes := lines.new_node_probe()):
            lines.nodes = nodes
            probes.append(nodes)
        quick: list[Probe] = [probe for probe in probes if isinstance(probe, ContainerProbe)]
        self._probes = ProbeListener(quick, [probe for probe in probes if probe not in quick])
        self._visits = VisitListener()
        listeners: list[Listener] = [self._probes]
        if self.lists_visits:
            listeners.append(self._visits)
        if self._displaced:
            listeners.append(DisplacedListener(self._displaced))
        self._tracer = Tracer(
            lines.target.is_top,
            lines.faults,
            lines.clock,
            listeners,
            level=EVERY_FRAME if quick or self.lists_visits else USERS_FRAMES,
            is_mid_run=True,
            seconds_per_level=_SECONDS_PER_LEVEL,
        )
        self._started = lines.clock.now()
        self._tracer.__enter__()

    def has_finished(self) -> bool:
        """Return whether to call `stop`. Call this after each step, on the step's thread."""
        if self._tracer is None:  # a failure came between `aim` and `start`
            return True
        is_early = self._lines.clock.now() - self._started < _LEAST_SECONDS
        self._conclude()
        if threading.get_ident() != self._tracer.thread:
            self._probes.only_stores = True
            return not is_early
        self._steps_left -= 1
        unfound = [blamed for blamed in self._sought if blamed.site is None]
        if not unfound or self._tracer.has_given_up:
            return True
        is_probed = any(blamed.probes for blamed in unfound)
        return self._steps_left <= 0 and not (is_probed and is_early)

    def stop(self) -> bool:
        """End this spell, from any thread, and return whether it has learned anything."""
        tracer, self._tracer, self.is_tracing = self._tracer, None, False
        if tracer:
            tracer.stop()
            self._lines.visits = self._visits.visits or self._lines.visits
        self._lines.release()
        return self.lists_visits or any(blamed.site for blamed in self._sought)

    def _conclude(self) -> None:
        for blamed in self._sought:
            if blamed.site is None:
                with self._lines.faults.losing("the storing line"):
                    blamed.conclude()
                    blamed.statement = users_spot(blamed.site) if blamed.site else None


def _counter_probe(growth: Growth, read: Callable[[], int]) -> CounterProbe:
    return CounterProbe(read, max(1, growth.count), _COUNTER_STEPS)
