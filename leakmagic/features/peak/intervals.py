"""Cuts a run into intervals at the ends of lines, for a meter to measure, and pauses for snapshots at chosen ones."""

import gc
import threading
from collections.abc import Callable, Collection
from os import getpid
from types import FrameType
from typing import NamedTuple

from leakmagic.blame.source import Site, place, users_spot
from leakmagic.blame.trace import TOP_FRAME, USERS_FRAMES, Listener, Tracer
from leakmagic.features.peak.heights import HeightMeter
from leakmagic.runtime.clock import Clock
from leakmagic.runtime.faults import runs_one_of
from leakmagic.runtime.origin import is_library, is_our_code

Moment = tuple[str, str, int, int]
"""A file, a function, a line, and how often that line had ended in the run. It is the same in the next run."""
LineCounts = dict[tuple[str, str, int], int]
START: Moment = ("", "", 0, 0)
_SLOW_LINE, _LONGEST_INTERVAL = 50e-6, 5e-3
"""A quicker line cannot fill much memory. Many of them can."""
_FIRST_ROUNDS = 3
"""A line of the user's ends an interval the first few times that it runs, however quick it is."""
_SAMPLED_ROUNDS, _SAMPLED_LINES = (4, 100, 4000), 48
"""From these rounds of a loop, so many of the user's lines are measured one by one, to see which keeps the most.

By the last of them the loop has used up the objects that Python keeps for reuse, whose taking does not show.
"""
_SPARE_SECONDS, _SHARE, _INTERVALS_PER_DOUBLING = 2.0, 0.5, 2000
"""Measuring gets so many seconds, and then this share of the run's own. Intervals also lengthen as they add up."""


class Interval(NamedTuple):
    """Some lines, of which all but the last were quick."""

    site: Site | None
    """The last line's call stack; None if tracing had ended."""
    before: Moment
    """The end of the line before the last."""
    after: Moment
    is_mixed: bool = False
    """Most of its time went to the quick lines."""
    is_sampled: bool = False
    """It is among a loop's lines that are measured one by one."""


def users_line(site: Site | None) -> object:
    """Return a key that is the same for all that one line of the user's calls in libraries."""
    return site and (place(site.top), place(users_spot(site)))


class IntervalListener(Listener):
    """Cuts a traced run into intervals. The first begins when this is made. Call `end` once the tracer is left."""

    def __init__(
        self,
        meter: HeightMeter,
        clock: Clock,
        counts: LineCounts,
        pauses: Collection[Moment],
        on_pause: Callable[[Moment, int], None],
    ) -> None:
        """Call `on_pause` at the start and at each of the `pauses`, with the number of intervals so far.

        Pass the same `counts` for each run, so that it does not grow while memory is measured.
        """
        self.intervals: list[Interval] = []
        self._meter, self._clock, self._pauses, self._on_pause = meter, clock, pauses, on_pause
        self._counts = counts
        counts.update(dict.fromkeys(counts, 0))
        self._pid, self._thread = getpid(), threading.get_ident()
        self._before = self._moment = START  # the ends of the last two lines
        self._returned: set[int] = set()  # the addresses of the code that has returned
        self._is_inside = self._has_ended = False
        self._sites: dict[object, Site] = {}
        self._lines_to_sample = 0
        self._measuring_seconds = self._running_seconds = self._shortest = 0.0
        self._pause()
        self._begin(follows_snapshot=True)

    def end(self) -> None:
        """End the last interval."""
        self._meter.end()
        site = self.intervals[-1].site if self.intervals and not self._has_ended else None
        self.intervals.append(Interval(site, self._moment, self._moment))

    def on_call(self, tracer: Tracer, frame: FrameType) -> bool:
        """Leave the collector's callbacks out. They come at other times in each run, and would shift the moments."""
        return not runs_one_of(frame, gc.callbacks)

    def on_event(self, tracer: Tracer, frame: FrameType, event: str, argument: object, level: int) -> None:
        if level == TOP_FRAME:
            self._is_inside = event != "return"
        elif event == "return" and level == USERS_FRAMES and id(frame.f_code) not in self._returned:
            # Its variables are about to go, and a loop at its end has no next line to end an interval.
            self._returned.add(id(frame.f_code))
            if threading.get_ident() == self._thread and self.intervals and self.intervals[-1].after != self._moment:
                self._cut(tracer, frame, self._moment[2], self._clock.now())

    def on_stop(self, tracer: Tracer) -> None:
        self._has_ended = tracer.has_given_up
        if tracer.is_mid_run and tracer.has_given_up:  # the next step may be hours away
            self._meter.stop()

    def on_line_end(self, tracer: Tracer, frame: FrameType, line: int, level: int) -> None:
        now, code = self._clock.now(), frame.f_code
        if threading.get_ident() != self._thread:  # the run waits for that thread, in the line that is to blame
            return
        is_running = self._is_inside or tracer.is_mid_run or tracer.has_joined_frames
        if not is_running and (is_library(code.co_filename) or is_our_code(code)):
            return  # it is we who have called it
        if not line and self._moment is not START:  # a cell's last expression has been called, and is on no line yet
            return
        key = code.co_filename, code.co_name, line
        count = self._counts[key] = self._counts.get(key, 0) + 1
        self._before, self._moment = self._moment, (*key, count)
        has_begun = self._before is not START or tracer.has_joined_frames  # if not, the run has only been called
        if has_begun and self._is_due(frame, count, now):
            self._cut(tracer, frame, line, now)
        self._line_began = self._clock.now()

    def _is_due(self, frame: FrameType, count: int, now: float) -> bool:
        """Return whether the line that has just ended, for the `count`th time, ends the interval."""
        if self._moment in self._pauses:
            return True
        code, seconds = frame.f_code, now - self._interval_began
        if not is_library(code.co_filename):
            is_next_new = not self._counts.get((code.co_filename, code.co_name, frame.f_lineno))  # as after a loop
            if count == 1 or is_next_new or self._lines_to_sample or self._starts_sample(count):
                return True
            if count <= _FIRST_ROUNDS:
                return seconds >= self._shortest
        is_slow = now - self._line_began >= _SLOW_LINE or seconds >= _LONGEST_INTERVAL
        return is_slow and seconds >= self._shortest

    def _starts_sample(self, count: int) -> bool:
        return count in _SAMPLED_ROUNDS and not self._is_over_budget

    @property
    def _is_over_budget(self) -> bool:
        return self._measuring_seconds > _SPARE_SECONDS + _SHARE * self._running_seconds

    def _cut(self, tracer: Tracer, frame: FrameType, line: int, now: float) -> None:
        """End an interval with this line, and begin the next."""
        if getpid() != self._pid:
            tracer.give_up()
            return
        started = self._clock.busy()
        self._meter.end()
        self._record(tracer.site(frame, line), now)
        if not is_library(frame.f_code.co_filename):
            is_start = self._starts_sample(self._moment[-1])
            self._lines_to_sample = _SAMPLED_LINES if is_start else max(0, self._lines_to_sample - 1)
        is_pause = self._moment in self._pauses
        if is_pause:
            self._pause()
        self._begin(follows_snapshot=is_pause)
        cost = self._clock.busy() - started
        tracer.refund(cost)
        if not is_pause:  # snapshots have a budget of their own
            self._measuring_seconds += cost
            self._shortest = _SLOW_LINE * (2 ** (len(self.intervals) // _INTERVALS_PER_DOUBLING) - 1)
            if self._is_over_budget:
                self._shortest = max(self._shortest, cost / _SHARE)

    def _record(self, site: Site, now: float) -> None:
        seconds = now - self._interval_began
        self._running_seconds += seconds
        is_alone = self._before == (self.intervals[-1].after if self.intervals else START)
        is_mixed = not is_alone and now - self._line_began < seconds / 2
        # Equal call stacks are kept once, so that each interval takes as much memory as any other.
        key = tuple([(id(spot.code), spot.line) for spot in (site.top, *site.calls) if spot])
        site = self._sites.setdefault(key, site)
        self.intervals.append(Interval(site, self._before, self._moment, is_mixed, self._lines_to_sample > 0))

    def _pause(self) -> None:
        self._meter.rest()
        self._on_pause(self._moment, len(self.intervals))

    def _begin(self, follows_snapshot: bool) -> None:
        self._meter.begin(follows_snapshot)
        self._interval_began = self._line_began = self._clock.now()
