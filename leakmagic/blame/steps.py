"""Finds storing lines in a job that is being followed, by tracing a few of its steps."""

import threading
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Protocol

from leakmagic.blame import bytecode
from leakmagic.blame.lines import IN_PYTHON, Blamed, Lines, next_node_number
from leakmagic.blame.probes import ContainerProbe, CounterProbe, NodeProbe
from leakmagic.blame.source import Site, users_spot
from leakmagic.blame.trace import EVERY_FRAME, NO_FRAME, USERS_FRAMES, Probe, Tracer
from leakmagic.detect.growth import Growth, Place
from leakmagic.heap.names import Names
from leakmagic.runtime.faults import Faults
from leakmagic.runtime.frames import Running, own_stack
from leakmagic.runtime.origin import is_library

_SECONDS_PER_LEVEL = 0.6
_SECONDS_PER_CALL = 2e-6  # about what it costs to be told of one
_LEAST_SECONDS = 0.2
_STEPS, _COUNTER_STEPS = 2, 3


class Displaced(Protocol):
    """A source of steps that may depend on the trace function, which we take over."""

    def on_traced(self, frame: FrameType, event: str) -> None: ...

    def resume(self) -> None: ...


class StepTracer(Tracer):
    """Joins the thread in the middle of its work. It leaves by itself once it has cost too much, or is told to."""

    def __init__(
        self,
        is_top: Callable[[FrameType], bool],
        faults: Faults,
        probes: Sequence[Probe],
        displaced: Displaced | None,
        *,
        in_libraries: bool,
        lists_visits: bool,
    ) -> None:
        quick = [probe for probe in probes if in_libraries and isinstance(probe, ContainerProbe)]
        super().__init__(is_top, faults, quick, [one for one in probes if one not in quick], lists_visits=lists_visits)
        self._level = EVERY_FRAME if quick or lists_visits else USERS_FRAMES
        self._seconds_per_level, self._needs_top = _SECONDS_PER_LEVEL, False
        self._displaced, self.thread = displaced, threading.get_ident()
        self.is_on = False
        self.has_rivals = False
        """Other threads take steps too, so what changes need not be this one's doing."""

    def __enter__(self) -> None:
        self._values, self.is_on = [self._read(probe) for probe in self._all_probes], True
        super().__enter__()

    def _running(self) -> list[Running]:
        """A step on another thread has no cell above it."""
        stack = own_stack()
        users = (at + 1 for at, one in enumerate(stack) if not is_library(one.frame.f_code.co_filename))
        return super()._running() or stack[: max(users, default=0)]

    @property
    def has_given_up(self) -> bool:
        return self._level > USERS_FRAMES

    def stop(self) -> None:
        """From any thread. Only the traced one can take its trace function off, which it does at its next event."""
        self._level, self._probes, self._all_probes = NO_FRAME, [], []
        if self.is_on and threading.get_ident() == self.thread:
            self.is_on = False
            self.__exit__()
            if self._displaced:
                self._displaced.resume()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        self._spend(_SECONDS_PER_CALL)
        callback = super()._on_call(frame, event, argument)
        self._pass_on(frame, event)
        return callback if self.is_on else None

    def _on_event(self, frame: FrameType, event: str, level: int, probes: list[Probe]) -> None:
        super()._on_event(frame, event, level, probes)
        self._pass_on(frame, event)

    def _pass_on(self, frame: FrameType, event: str) -> None:
        if self._displaced and self.is_on:
            self._displaced.on_traced(frame, event)
        if self.has_given_up:
            self.stop()

    def _note_change(self, probe: Probe, site: Site, before: Any, after: Any) -> None:
        spot = site.calls[-1] if site.calls else site.top
        if not self.has_rivals or (spot and bytecode.can_store(spot)):
            probe.note(site, before, after)


class StepLines(Lines):
    """It keeps what each spell of tracing has found. It never collects, and never traces allocations."""

    _tracer: StepTracer | None = None
    _sought: Sequence[Blamed] = ()
    lists_visits = False
    """For what no probe can watch. That takes memory."""

    def _counter_probe(self, growth: Growth, read: Callable[[], int]) -> CounterProbe:
        return CounterProbe(read, max(1, growth.count), _COUNTER_STEPS)

    @property
    def is_tracing(self) -> bool:
        return self._tracer is not None

    def aim(self, names: Names, growths: Sequence[Growth], displaced: Displaced | None, steps: int) -> None:
        """Set probes on growths that are all in Python, or all in counters, for `steps` steps at least."""
        known = [one for one in self._blamed if one.site and not any(map(one.growth.is_like, growths))]
        probes: list[Any] = [*self.prepare(names, growths)]
        self._sought, self._blamed = self._blamed, [*self._blamed, *known]
        in_python = growths[0].place in IN_PYTHON
        self.note_run_start()
        if in_python and self._run_starts:
            self._nodes = NodeProbe(next_node_number, self._run_starts)
            probes.append(self._nodes)
        self._steps_left = max(steps, _STEPS if in_python else 2 * _COUNTER_STEPS)
        self.lists_visits = any(one.place in (Place.UNNAMED, Place.GARBAGE) for one in growths)
        self._tracer = StepTracer(
            self._target.is_top, self._faults, probes, displaced, in_libraries=in_python, lists_visits=self.lists_visits
        )

    def start(self) -> None:
        assert self._tracer
        self._started = time.monotonic()
        self._tracer.__enter__()

    def has_finished(self) -> bool:
        """Call after each step, on its thread. If so, call `stop`."""
        assert self._tracer
        is_patient = time.monotonic() - self._started < _LEAST_SECONDS
        if threading.get_ident() != self._tracer.thread:
            self._tracer.has_rivals = True
            self._conclude()
            return not is_patient
        self._steps_left -= 1
        self._conclude()
        is_probed = any(one.probes and one.site is None for one in self._sought)
        is_found = not is_probed and (self._steps_left <= 0 or all(one.site for one in self._sought))
        return is_found or self._tracer.has_given_up or (self._steps_left <= 0 and not is_patient)

    def _conclude(self) -> None:
        for one in self._sought:
            if one.site is None:
                with self._faults.losing("the storing line"):
                    one.conclude()
                    one.statement = users_spot(one.site) if one.site else None

    def stop(self) -> bool:
        """Whether it has learned anything."""
        if tracer := self._tracer:
            self._tracer = None
            tracer.stop()
            self._visits = list(tracer.visits.values()) or self._visits
        self.release()
        return self.lists_visits or any(one.site for one in self._sought)

    def rename(self, renamed: Callable[[Growth], Growth]) -> None:
        for one in self._blamed:
            one.growth = renamed(one.growth)
