"""The peak of a run. One run shows where it is; the next is measured too, and stopped there for snapshots."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import CodeType

from leakmagic import libraries
from leakmagic.blame.allocations import is_profiled
from leakmagic.blame.lines import next_node_number
from leakmagic.blame.source import source_line, users_spot
from leakmagic.blame.steps import Displaced, DisplacedListener
from leakmagic.blame.trace import Listener, Tracer
from leakmagic.counters import headroom
from leakmagic.engine.session import Session
from leakmagic.features.peak import thresholds as limits
from leakmagic.features.peak.advice import explained, unseen
from leakmagic.features.peak.heights import HeightMeter
from leakmagic.features.peak.intervals import START, Event, IntervalListener, Itinerary
from leakmagic.features.peak.parts import TIERS, Alive, alive
from leakmagic.features.peak.profile import MOST_STAGES, Profile
from leakmagic.heap.names import Names
from leakmagic.heap.reader import Reader
from leakmagic.heap.snapshot import Heap
from leakmagic.report import Peak, PeakStage
from leakmagic.runtime.collector import collector_paused
from leakmagic.runtime.frames import own_stack, variables_along
from leakmagic.units import run_noun, spell_bytes

_DETAIL = "the peak"
_SECONDS_PER_LEVEL = 4.0
_FEWEST_STAGES, _STAGES_SECONDS = 3, 3.0


class PeakStudy:
    """Keeps `peak` up to date. Whatever happens after `begin`, call `close`."""

    def __init__(self, session: Session, meter: HeightMeter) -> None:
        self._session, self._meter = session, meter
        self.peak: Peak | None = None
        self._heap = Heap(Reader(libraries.loaded, session.faults))
        self._route = Itinerary()
        self._first_node: int | None = None
        self._traced: tuple[Tracer, IntervalListener] | None = None
        self._ranks: dict[Event, int] = {}
        """Of the stops. The lower, the more it is worth its snapshot."""
        self._stages: list[Event] = []
        """The end of the interval that stands for each, the peak's first."""
        self._snapshots: dict[int, Alive] = {}
        """By the number of intervals before it."""
        self._callers: list[CodeType] = []
        """What was running when the run began."""
        self._unstopped: Profile | None = None
        """Of the last run without snapshots."""
        self._seconds, self._host_height = 0.0, 0
        self.runs, self._is_settled = 0, False

    @property
    def wants_run(self) -> bool:
        return not self._is_settled and self.runs < limits.MOST_PEAK_RUNS

    def begin(self, *, is_mid_run: bool = False, displaced: Displaced | None = None) -> Tracer | None:
        """Start measuring a run, and return the tracer to enter next. None if that failed."""
        session = self._session
        self.runs, self._snapshots = self.runs + 1, {}
        with session.faults.losing(_DETAIL):
            if self.runs == 1:  # each thread has its own numbers, and this is the run's
                self._first_node = next_node_number()
            self._meter.open(may_capture=not is_profiled())
            cutter = IntervalListener(self._meter, self._route, self._stop, session.clock)
            listeners: list[Listener] = [cutter, DisplacedListener(displaced)] if displaced else [cutter]
            tracer = Tracer(
                session.target.is_top,
                session.faults,
                session.clock,
                listeners,
                is_mid_run=is_mid_run,
                seconds_per_level=_SECONDS_PER_LEVEL,
                detail=_DETAIL,
            )
            self._traced = tracer, cutter
            return tracer
        return None

    def end(self) -> None:
        """Once the run is over, and the tracer has been left."""
        if self._traced and not self._traced[0].has_failed:
            with self._session.faults.losing(_DETAIL):
                cutter = self._traced[1]
                cutter.end()
                profile = Profile(cutter.intervals, self._meter.heights(), self._stages[:1])
                unstopped = self._unstopped = self._unstopped if self._snapshots else profile
                if cutter.is_overtaken and unstopped and not unstopped.is_like(profile):
                    self.peak, self._is_settled = self._of_other_threads(unstopped), True
                else:
                    self.peak = self._explained(profile)
                    self._plan(profile)
        self.close()

    def close(self) -> None:
        self._traced = None
        self._meter.close()

    def _stop(self, event: Event, intervals: int) -> None:
        rank = self._ranks.get(event)
        if rank is None and self._ranks and event in self._stages and intervals - 1 not in self._snapshots:
            rank = self._stages.index(event)  # the line before it, such as a callback's, did not run this time
        if rank is None or (rank >= _FEWEST_STAGES and rank * self._seconds > _STAGES_SECONDS):
            return
        started, target = time.monotonic(), self._session.target
        stack = [one.frame.f_code for one in own_stack()]
        self._callers = stack if event is START else self._callers
        called = [code for code in stack if code not in self._callers]
        with self._session.faults.losing("what is alive at the peak"), collector_paused():
            try:
                self._snapshots[intervals] = self._heap.look(
                    target.roots,
                    lambda snapshot: alive(Names(snapshot, target.cell_name), called, self._first_node),
                    room=max(0, headroom.host_free() - self._host_height),  # the run has still to rise
                    tiers=TIERS,
                    barriers=target.namespaces,
                )
            except (OverflowError, MemoryError):
                self._ranks = {}
            finally:
                variables_along(own_stack())  # a copy of them that the walk held could not be dropped until now
        self._seconds = time.monotonic() - started

    def _plan(self, profile: Profile) -> None:
        stages, intervals = profile.stages(), profile.intervals
        self._stages, self._host_height = [intervals[at].after for at in stages], profile.highest["cpu"]
        self._ranks = {}
        for rank, at in enumerate(stages):
            self._ranks.setdefault(intervals[at].after if profile.is_like_its_end(at) else intervals[at].before, rank)
        self._ranks |= dict.fromkeys([START, *profile.around_peak], 0)
        self._route = Itinerary({*self._ranks, *self._stages}, profile.dense_from(), self._route.counts)

    def _snapshot_of(self, profile: Profile, at: int) -> Alive | None:
        sides = (at + 1, at) if profile.is_like_its_end(at) else (at, at + 1)
        return next((self._snapshots[side] for side in sides if side in self._snapshots), None)

    def _explained(self, profile: Profile) -> Peak:
        at_start, at_peak = self._snapshots.get(0), self._snapshot_of(profile, profile.peak)
        is_exact = at_peak is not None and bool(profile.expected or profile.peak)
        self._is_settled = is_exact and self._meter.has_mark
        if at_peak is None and self._snapshots:
            at_peak = self._snapshots[min(self._snapshots, key=profile.distance_to_peak)]
        stages = tuple(self._shown_stages(profile, at_start, at_peak)) if at_start and at_peak else ()
        return self._peak(profile, at_peak, stages, self._doubts(profile, is_exact))

    def _of_other_threads(self, profile: Profile) -> Peak:
        doubt = "Other threads work at the peak, and do not stop for a snapshot. Their memory counts as temporary."
        return self._peak(profile, self._snapshots.get(0), (), [doubt])

    def _peak(
        self, profile: Profile, at_peak: Alive | None, stages: Sequence[PeakStage], doubts: Iterable[str]
    ) -> Peak:
        at_start, target = self._snapshots.get(0), self._session.target
        peak = explained(at_peak or Alive(), at_start, profile.at_peak(), profile.site(), target, stages=stages)
        notes = (*doubts, *self._notes(profile))
        size = sum(profile.highest.values())
        return replace(peak, bytes=size, bytes_by_device=profile.highest, _stages=tuple(stages), _notes=notes)

    def _shown_stages(self, profile: Profile, at_start: Alive, at_peak: Alive) -> Iterator[PeakStage]:
        wanted: dict[Event, int] = {}
        for at, one in enumerate(profile.intervals):
            if one.after in self._stages:
                wanted.setdefault(one.after, at)  # what follows the last line has that line's event too
        shown = [at for at in wanted.values() if at not in profile.peak_line]
        for at in sorted([*shown[: MOST_STAGES - 1], profile.peak]):
            is_peak = at == profile.peak
            site = profile.site() if is_peak else profile.intervals[at].site
            line = source_line(self._session.target, users_spot(site)) if site else None
            there = at_peak if is_peak else self._snapshot_of(profile, at)
            if line and there:
                sizes = Counter(there.bytes_by_role)
                sizes["temporary"] += sum(unseen(there, at_start, profile.at_stage(at)).values())
                yield PeakStage(line, dict(+sizes), is_peak)

    def _doubts(self, profile: Profile, is_exact: bool) -> Iterator[str]:
        run = run_noun(self._session.unit)
        if not any(one.site for one in profile.intervals):
            yield f"The {run} could not be traced, so the peak has no line."
        elif profile.intervals[profile.peak].site is None:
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

    def _notes(self, profile: Profile) -> Iterator[str]:
        height, dip = profile.highest[profile.device], profile.dip()
        if dip > max(limits.PEAK_NOISE, height / 10):
            yield (
                f"The {run_noun(self._session.unit)} first frees {spell_bytes(dip)} that was there before it. "
                f"From that low point, memory rises by {spell_bytes(height + dip)}."
            )
        elif height < limits.PEAK_NOISE:
            yield f"A height below {spell_bytes(limits.PEAK_NOISE)} may be no more than what measuring it takes."
        if len(profile.highest) > 1:
            yield f"Each device's height is its own highest. The line and the parts are at that of {profile.device}."
        yield from self._meter.notes([device for device in profile.highest if device != "cpu"])
