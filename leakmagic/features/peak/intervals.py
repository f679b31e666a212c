"""Cuts a run into intervals at the ends of lines, for a meter to measure, and stops for snapshots at chosen ones."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from leakmagic.blame.source import Site, place, users_spot
from leakmagic.blame.trace import TOP_FRAME, Listener, Tracer
from leakmagic.features.peak.heights import HeightMeter
from leakmagic.runtime.clock import Clock
from leakmagic.runtime.faults import runs_one_of
from leakmagic.runtime.frames import own_stack
from leakmagic.runtime.origin import is_library, is_our_code

Event = tuple[str, str, int, int]
"""A file, a function, a line, and how often that line had ended in the run. It is the same in the next run."""
START: Event = ("", "", 0, 0)
_SLOW_LINE, _LONGEST_INTERVAL = 50e-6, 5e-3
"""A quicker line cannot fill much memory. Many of them can."""
_OTHERS_SECONDS = 1e-3
_FIRST_TIMES, _MANY_TIMES = 3, 100
_DENSE_LINES, _DEAR_DENSE_LINES = 200, 32
_SPARE_SECONDS, _SHARE, _INTERVALS_PER_DOUBLING = 2.0, 0.5, 2000
"""Measuring gets so many seconds, and then this share of the run's own."""


class Interval(NamedTuple):
    """Some lines, of which all but the last were quick."""

    site: Site | None
    """Of the last; None if tracing had ended."""
    before: Event
    after: Event
    """That line."""
    is_mixed: bool
    """Most of its time went to the quick ones."""
    is_dense: bool = False

    @property
    def is_in_long_loop(self) -> bool:
        return self.after[-1] > _MANY_TIMES

    @property
    def may_creep(self) -> bool:
        """Whether many small lines may have made its rise. A quick line seems slow if the system interrupts it."""
        return self.is_mixed or self.is_in_long_loop


def place_of(site: Site | None) -> object:
    """The same for all that one line of the user's calls in libraries."""
    return site and (place(site.top), place(users_spot(site)))


@dataclass
class Itinerary:
    """What an earlier run has taught."""

    stops: Collection[Event] = ()
    dense_from: Event | None = None
    """For a while after it, each of the user's lines is an interval."""
    counts: dict[tuple[str, str, int], int] = field(default_factory=dict)
    """With every line entered already, so that it does not grow while memory is measured."""


class IntervalListener(Listener):
    """Cuts a traced run into intervals. Call `end` once the tracer has been left."""

    def __init__(
        self, meter: HeightMeter, route: Itinerary, on_stop: Callable[[Event, int], None], clock: Clock
    ) -> None:
        """`on_stop` also gets the number of intervals so far."""
        self._meter, self._route, self._on_stop, self._clock = meter, route, on_stop, clock
        self.intervals: list[Interval] = []
        self._counts = route.counts
        self._counts.update(dict.fromkeys(self._counts, 0))
        self._home = os.getpid(), threading.get_ident()
        self._event, self._has_ended = START, False
        self._dense_lines = _DENSE_LINES * (route.dense_from == START)
        self._copied: set[int] = set()
        self._measuring = self._ran = self._shortest = 0.0
        self._is_inside = False
        self.is_overtaken = False
        """Other threads have worked while it stood still for a snapshot."""
        self._stop_at(START)
        self._resume(has_stopped=True)

    def end(self) -> None:
        self._meter.end()
        site = self.intervals[-1].site if self.intervals and not self._has_ended else None
        self.intervals.append(Interval(site, self._event, self._event, is_mixed=False))

    def on_call(self, tracer: Tracer, frame: FrameType) -> bool:
        """Collections come at other times in each run, so their callbacks must not count as a line's calls."""
        return not runs_one_of(frame, gc.callbacks)

    def on_event(self, tracer: Tracer, frame: FrameType, event: str, argument: object, level: int) -> None:
        if level == TOP_FRAME:
            self._is_inside = event != "return"

    def on_stop(self, tracer: Tracer) -> None:
        self._has_ended = tracer.has_given_up
        if tracer.is_mid_run and tracer.has_given_up:  # the next step may be hours away, and a capture would grow
            self._meter.close()

    def on_line_end(self, tracer: Tracer, frame: FrameType, line: int, level: int) -> None:
        now = self._clock.now()
        if threading.get_ident() != self._home[1]:  # the run waits for that thread, in the line that is to blame
            return
        code = frame.f_code
        if not (self._is_inside or tracer.is_mid_run or tracer.has_joined_frames) and (
            is_library(code.co_filename) or is_our_code(code)
        ):
            return  # it is we who have called it
        if not line and self._event is not START:  # a cell's last expression has been called, and is on no line yet
            return
        self._renew_copy(frame)
        key = code.co_filename, code.co_name, line
        count = self._counts[key] = self._counts.get(key, 0) + 1
        before, self._event = self._event, (*key, count)
        has_begun = before is not START or tracer.has_joined_frames  # if not, the run has only been called
        if has_begun and self._is_due(frame, count, now):
            self._cut(tracer, frame, line, before, now)
            self._renew_copy(frame)  # Python writes it back, over what other threads have written since
        self._line_began = self._clock.now()

    def _renew_copy(self, frame: FrameType) -> None:
        """A snapshot leaves a traced frame a copy of its variables, which would keep what they let go of."""
        if id(frame) in self._copied:
            _ = frame.f_locals

    def _is_due(self, frame: FrameType, count: int, now: float) -> bool:
        if self._event in self._route.stops or self._event == self._route.dense_from:
            return True
        seconds = now - self._interval_began
        code = frame.f_code
        is_last = not self._counts.get((code.co_filename, code.co_name, frame.f_lineno))  # of a loop: the next is new
        if (count <= _FIRST_TIMES or is_last or self._dense_lines) and not is_library(code.co_filename):
            return bool(self._dense_lines) or count == 1 or is_last or seconds >= self._shortest
        return seconds >= self._shortest and (now - self._line_began >= _SLOW_LINE or seconds >= _LONGEST_INTERVAL)

    def _cut(self, tracer: Tracer, frame: FrameType, line: int, before: Event, now: float) -> None:
        if os.getpid() != self._home[0]:
            tracer.give_up()
            return
        started = self._clock.busy()
        self._meter.end()
        self._record(tracer.site(frame, line), before, now)
        stopped = self._stop_at(self._event) if self._event in self._route.stops else 0.0
        self._resume(stopped > 0)
        tracer.refund(self._clock.busy() - started)  # measuring has a budget of its own
        self._measuring += (cost := self._interval_began - now - stopped)
        is_dear = self._measuring > _SPARE_SECONDS + _SHARE * self._ran
        self._dense_lines = min(self._dense_lines, _DEAR_DENSE_LINES if is_dear else _DENSE_LINES)
        doublings = len(self.intervals) // _INTERVALS_PER_DOUBLING
        self._shortest = max(cost / _SHARE * is_dear, _SLOW_LINE * (2**doublings - 1))

    def _record(self, site: Site, before: Event, now: float) -> None:
        seconds = now - self._interval_began
        self._ran += seconds
        is_alone = before == (self.intervals[-1].after if self.intervals else START)
        is_mixed = not is_alone and now - self._line_began < seconds / 2
        self.intervals.append(Interval(site, before, self._event, is_mixed, self._dense_lines > 0))
        self._dense_lines = _DENSE_LINES if self._event == self._route.dense_from else max(0, self._dense_lines - 1)

    def _stop_at(self, event: Event) -> float:
        """Gives the seconds that it took."""
        self._meter.rest()
        started, elsewhere = self._clock.now(), time.process_time() - time.thread_time()
        self._on_stop(event, len(self.intervals))
        self.is_overtaken |= time.process_time() - time.thread_time() - elsewhere > _OTHERS_SECONDS
        if sys.version_info < (3, 13):
            self._copied = {id(one.frame) for one in own_stack() if one.is_function}
        return self._clock.now() - started

    def _resume(self, has_stopped: bool) -> None:
        self._meter.begin(after_snapshot=has_stopped, is_fine=self._dense_lines > 0)
        self._interval_began = self._line_began = self._clock.now()
