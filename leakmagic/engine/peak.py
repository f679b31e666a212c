"""The peak of a run. One run shows where it is; the next is measured too, and stopped there for snapshots."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from leakmagic import adapters
from leakmagic.analysis import thresholds as limits
from leakmagic.analysis.peak import Heights, highest_by_device, leading_device, summit, telling
from leakmagic.blame.allocations import is_profiled
from leakmagic.blame.peak import START, Event, Interval, PeakTracer, Route, place_of
from leakmagic.blame.source import Site, source_line, users_spot
from leakmagic.counters import headroom
from leakmagic.counters.heights import HeightMeter
from leakmagic.engine.outcome import Outcome
from leakmagic.explain.peak.advice import explained
from leakmagic.explain.peak.parts import TIERS, Alive, alive
from leakmagic.heap.collector import collector_paused
from leakmagic.heap.frames import own_stack, variables_along
from leakmagic.heap.names import Names
from leakmagic.heap.reader import Reader
from leakmagic.heap.snapshot import Heap
from leakmagic.report import Peak, PeakStage
from leakmagic.units import run_noun

_MOST_STAGES, _FEWEST_STAGES, _STAGES_SECONDS = 24, 3, 3.0


class PeakStudy:
    """Keeps the outcome's peak up to date. Whatever happens after `begin`, call `close`."""

    def __init__(self, outcome: Outcome, meter: HeightMeter) -> None:
        self._outcome, self._meter = outcome, meter
        self._heap = Heap(Reader(adapters.loaded, outcome.faults))
        self._route = Route()
        self._tracer: PeakTracer | None = None
        self._ranks: dict[Event, int] = {}
        """Of the stops. The lower, the more it is worth its snapshot."""
        self._stages: list[Event] = []
        """The end of each one's highest interval, the peak's first."""
        self._snapshots: dict[int, Alive] = {}
        """By the number of intervals before it."""
        self._seconds, self._host_height = 0.0, 0
        self.runs, self._is_settled = 0, False

    @property
    def wants_run(self) -> bool:
        return not self._is_settled and self.runs < limits.MOST_PEAK_RUNS

    def begin(self, tracer: PeakTracer) -> bool:
        """If True, enter the tracer next."""
        self.runs, self._snapshots = self.runs + 1, {}
        with self._outcome.faults.losing(tracer.detail):
            self._meter.open(may_capture=not is_profiled())
            tracer.begin(self._meter, self._route, self._stop)
            self._tracer = tracer
        return self._tracer is not None

    def end(self) -> None:
        """Once the run is over, and the tracer has been left."""
        if (tracer := self._tracer) and not tracer.has_failed:
            with self._outcome.faults.losing(tracer.detail):
                tracer.end()
                course = _Course(tracer.intervals, self._meter.heights(), self._stages[:1])
                self._outcome.peak = self._explained(course)
                self._plan(course)
        self.close()

    def close(self) -> None:
        self._tracer = None
        self._meter.close()

    def _stop(self, event: Event, intervals: int) -> None:
        rank = self._ranks.get(event)
        if rank is None or (rank >= _FEWEST_STAGES and rank * self._seconds > _STAGES_SECONDS):
            return
        started, target = time.monotonic(), self._outcome.target
        with self._outcome.faults.losing("what is alive at the peak"), collector_paused():
            try:
                self._snapshots[intervals] = self._heap.look(
                    target.roots,
                    lambda snapshot: alive(Names(snapshot, target.cell_name)),
                    room=max(0, headroom.host_free() - self._host_height),  # the run has still to rise
                    tiers=TIERS,
                    barriers=target.namespaces,
                )
            except (OverflowError, MemoryError):
                self._ranks = {}
            finally:
                variables_along(own_stack())  # a copy of them that the walk held could not be dropped until now
        self._seconds = time.monotonic() - started

    def _plan(self, course: "_Course") -> None:
        stages, intervals = course.stages(), course.intervals
        peak = intervals[course.peak]
        self._stages, self._host_height = [intervals[at].after for at in stages], course.highest["cpu"]
        self._ranks = {}
        for rank, at in enumerate(stages):
            is_late = course.heights[at].is_like_its_end(course.device)
            self._ranks.setdefault(intervals[at].after if is_late else intervals[at].before, rank)
        self._ranks |= {START: 0, peak.before: 0, peak.after: 0}
        dense_from = intervals[course.peak - 1].after if course.peak else START
        self._route = Route({*self._ranks, *self._stages}, dense_from if peak.is_mixed else None, self._route.counts)

    def _snapshot_of(self, course: "_Course", at: int) -> Alive | None:
        sides = (at + 1, at) if course.heights[at].is_like_its_end(course.device) else (at, at + 1)
        return next((self._snapshots[side] for side in sides if side in self._snapshots), None)

    def _explained(self, course: "_Course") -> Peak:
        at_start, at_peak = self._snapshots.get(0), self._snapshot_of(course, course.peak)
        is_exact = at_peak is not None and bool(course.expected or course.peak)
        self._is_settled = is_exact and self._meter.is_at_its_best
        if at_peak is None and self._snapshots:
            at_peak = self._snapshots[min(self._snapshots, key=course.distance_to_peak)]
        height = {device: max(0, course.heights[course.peak].high.get(device, 0)) for device in course.highest}
        height[course.device] = course.highest[course.device]
        peak = explained(at_peak or Alive(), at_start, height, course.site(), self._outcome.target)
        return replace(
            peak,
            bytes=sum(course.highest.values()),
            bytes_by_device=course.highest,
            _stages=tuple(self._shown_stages(course, at_start, at_peak, height)) if at_start and at_peak else (),
            _notes=(*peak._notes, *self._notes(course, is_exact)),
        )

    def _shown_stages(
        self, course: "_Course", at_start: Alive, at_peak: Alive, height: dict[str, int]
    ) -> Iterator[PeakStage]:
        wanted = set(self._stages)
        shown = [at for at, one in enumerate(course.intervals) if one.after in wanted and at not in course.peak_line]
        for at in sorted([*shown[: _MOST_STAGES - 1], course.peak]):
            is_peak = at == course.peak
            site = course.site() if is_peak else course.intervals[at].site
            line = source_line(self._outcome.target, users_spot(site)) if site else None
            there = at_peak if is_peak else self._snapshot_of(course, at)
            if line and there:
                unseen = sum(
                    max(0, size - there.bytes_by_device.get(device, 0) + at_start.bytes_by_device.get(device, 0))
                    for device, size in (height if is_peak else course.heights[at].high).items()
                )
                yield PeakStage(line, there.bytes_by_role | ({"temporary": unseen} if unseen else {}), is_peak)

    def _notes(self, course: "_Course", is_exact: bool) -> Iterator[str]:
        run = run_noun(self._outcome.unit)
        if course.intervals[course.peak].site is None:
            yield f"The {run} has too many lines to trace them all, and its peak came after tracing had ended."
        if not self._snapshots and self.runs == 1:
            yield f"What is alive at the peak was not measured: that takes one more {run}."
        elif not self._snapshots:
            yield "What is alive at the peak was not measured: there was no room for a snapshot."
        elif not is_exact:
            yield (
                f"The peak moves from {run} to {run}, so the parts are from the snapshot that was most like it, "
                "and what that lacks is counted as temporary."
            )
        if len(course.highest) > 1:
            yield f"Each device's height is its own highest. The line and the parts are at that of {course.device}."
        yield from self._meter.notes([device for device in course.highest if device != "cpu"])


class _Course:
    """The intervals of one run."""

    def __init__(self, intervals: Sequence[Interval], heights: Sequence[Heights], expected: Sequence[Event]) -> None:
        """`expected` is where the last run had its peak."""
        self.intervals, self.heights = intervals, heights
        self.highest = highest_by_device(heights)
        self.device = leading_device(self.highest)
        self._highs = [one.high.get(self.device, 0) for one in heights]
        self.expected = [at for at, one in enumerate(intervals) if one.after in expected]
        self.peak = summit(self._highs, self.expected)
        lines = groupby(range(len(intervals)), lambda at: place_of(intervals[at].site))
        self._lines = [list(group) for _, group in lines]
        """The intervals of each visit to a line of the user's."""
        self.peak_line = set(next(line for line in self._lines if self.peak in line))

    def stages(self) -> list[int]:
        """The highest interval of each of the telling lines, the peak's first."""
        tops = [self.peak if self.peak in line else max(line, key=self._highs.__getitem__) for line in self._lines]
        chosen = telling([self._highs[at] for at in tops], tops.index(self.peak), _MOST_STAGES)
        return [tops[at] for at in chosen]

    def distance_to_peak(self, intervals: int) -> tuple[bool, int]:
        """Of a snapshot. The peak's line counts first, in any of its visits, and then the level."""
        around = range(max(0, intervals - 1), min(intervals + 1, len(self.intervals)))
        is_there = any(place_of(self.intervals[at].site) == place_of(self.site()) for at in around)
        return not is_there, -(self.heights[intervals - 1].end.get(self.device, 0) if intervals else 0)

    def site(self) -> Site | None:
        """Where memory creeps up in a quick loop, the loop's line that adds the most."""
        gains: dict[Site, int] = {}
        for one, (start, _, end) in zip(self.intervals, self.heights, strict=True):
            if one.is_dense and one.site:
                gains[one.site] = gains.get(one.site, 0) + end.get(self.device, 0) - start.get(self.device, 0)
        if self.peak in self.expected and gains and max(gains.values()) > 0:
            return max(gains, key=gains.__getitem__)
        return self.intervals[self.peak].site
