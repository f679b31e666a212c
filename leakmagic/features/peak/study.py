"""The peak of a run. One run shows where it is; the next is measured too, and paused there for snapshots."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import CodeType

from leakmagic import libraries
from leakmagic.blame.lines import next_node_number
from leakmagic.blame.source import source_line, users_spot
from leakmagic.blame.steps import Displaced, DisplacedListener
from leakmagic.blame.trace import Listener, Tracer
from leakmagic.counters import headroom
from leakmagic.engine.session import Session
from leakmagic.features.peak import thresholds as limits
from leakmagic.features.peak.advice import explained, unseen
from leakmagic.features.peak.heights import HeightMeter
from leakmagic.features.peak.intervals import START, IntervalListener, LineCounts, Moment
from leakmagic.features.peak.parts import TIERS, Alive, alive
from leakmagic.features.peak.profile import MOST_STAGES, Profile
from leakmagic.heap.names import Names
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import Root
from leakmagic.heap.snapshot import Heap, Snapshot
from leakmagic.heap.stillness import BusyError
from leakmagic.report import Peak, PeakStage
from leakmagic.runtime.clock import process_time, thread_time
from leakmagic.runtime.collector import collector_paused
from leakmagic.runtime.frames import own_stack, running_offsets
from leakmagic.units import run_noun, spell_bytes

_DETAIL = "the peak"
_SECONDS_PER_LEVEL = 4.0
_FEWEST_STAGES, _STAGES_SECONDS = 3, 3.0
"""So many lines get a snapshot in any case, and more of them while the snapshots take no longer than this."""
_OTHERS_SECONDS = 1e-3
"""Other threads that use more processor time than this during a snapshot are at work."""


class PeakStudy:
    """Keeps `peak` up to date, run by run. Whatever happens after `begin`, call `close`."""

    def __init__(self, session: Session, meter: HeightMeter) -> None:
        self.peak: Peak | None = None
        self.runs = 0
        self._session, self._meter = session, meter
        self._heap = Heap(Reader(libraries.loaded, session.faults))
        self._is_settled = False
        self._first_node: int | None = None

        # What earlier runs have shown
        self._counts: LineCounts = {}
        self._last: Profile | None = None
        self._unpaused: Profile | None = None
        """The last run that had no snapshots."""
        self._stages: list[Moment] = []
        """The end of the interval that stands for each line worth showing, the peak's first."""
        self._ranks: dict[Moment, int] = {}
        """Where to take snapshots. The lower the rank, the more it is worth one."""
        self._snapshot_seconds = 0.0
        self._why_no_snapshot = "no snapshot could be taken"

        # The current run
        self._traced: tuple[Tracer, IntervalListener] | None = None
        self._snapshots: dict[int, Alive] = {}
        """By the number of intervals before each."""
        self._callers: list[CodeType] = []
        """What was running when the run began."""
        self._is_overtaken = False
        """Other threads have worked while the run stood still for a snapshot."""

    @property
    def wants_run(self) -> bool:
        return not self._is_settled and self.runs < limits.MOST_RUNS

    def begin(self, *, is_mid_run: bool = False, displaced: Displaced | None = None) -> Tracer | None:
        """Start measuring a run, on its thread, and return the tracer to enter next. Return None if that fails."""
        session = self._session
        self.runs, self._snapshots, self._is_overtaken = self.runs + 1, {}, False
        with session.faults.losing(_DETAIL):
            if self.runs == 1:
                self._first_node = next_node_number()
            self._meter.open()
            pauses = {*self._ranks, *self._stages}
            cutter = IntervalListener(self._meter, session.clock, self._counts, pauses, self._on_pause)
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
        """Work out the peak, once the run is over and the tracer has been left."""
        if self._traced:
            tracer, cutter = self._traced
            if not tracer.has_failed:
                with self._session.faults.losing(_DETAIL):
                    cutter.end()
                    self._conclude(Profile(cutter.intervals, self._meter.heights(), self._last))
        self.close()

    def close(self) -> None:
        self._traced = None
        self._meter.close()

    # Snapshots

    def _on_pause(self, moment: Moment, intervals: int) -> None:
        rank = self._ranks.get(moment)
        if rank is None and self._ranks and moment in self._stages and intervals - 1 not in self._snapshots:
            rank = self._stages.index(moment)  # the line before it, such as a callback's, did not run this time
        if rank is None or (rank >= _FEWEST_STAGES and rank * self._snapshot_seconds > _STAGES_SECONDS):
            return
        started = self._session.clock.now()
        stack = [frame.f_code for frame in own_stack()]
        if moment is START:
            self._callers = stack
        with self._session.faults.losing("what is alive at the peak"), collector_paused():
            try:
                called = [code for code in stack if code not in self._callers]
                self._snapshots[intervals] = self._look(called)
            except (OverflowError, MemoryError):
                self._ranks, self._why_no_snapshot = {}, "there was no room for a snapshot"
            except BusyError as error:
                self._ranks, self._why_no_snapshot = {}, str(error)
        self._snapshot_seconds = self._session.clock.now() - started

    def _look(self, called: Sequence[CodeType]) -> Alive:
        """Take a snapshot, and note whether other threads work meanwhile. It may be taken on a thread of ours."""
        target, offsets = self._session.target, running_offsets()
        others_before: dict[int, float] = {}  # by the thread that asked

        def roots() -> Iterable[Root]:
            others_before[threading.get_ident()] = _other_threads_seconds()
            return target.roots()

        def describe(snapshot: Snapshot) -> Alive:
            before = others_before.get(threading.get_ident(), _other_threads_seconds())
            found = alive(Names(snapshot, target.cell_name), called, self._first_node, offsets)
            self._is_overtaken |= _other_threads_seconds() - before > _OTHERS_SECONDS
            return found

        still_to_rise = self._last.highest["cpu"] if self._last else 0
        room = max(0, headroom.spare_bytes(is_guarded=not self._session.is_followed) - still_to_rise)
        return self._heap.look(roots, describe, room=room, tiers=TIERS, barriers=target.namespaces)

    def _snapshot_of(self, profile: Profile, index: int) -> Alive | None:
        sides = (index + 1, index) if profile.is_like_its_end(index) else (index, index + 1)
        return next((self._snapshots[side] for side in sides if side in self._snapshots), None)

    # After a run

    def _conclude(self, profile: Profile) -> None:
        if not self._snapshots:
            self._unpaused = profile
        if self._is_overtaken and self._unpaused and not self._unpaused.is_like(profile):
            doubt = "Other threads work at the peak, and do not stop for a snapshot. Their memory counts as temporary."
            self.peak, self._is_settled = self._peak(self._unpaused, self._snapshots.get(0), (), [doubt]), True
        else:
            self.peak = self._explained(profile)
            self._plan_snapshots(profile)

    def _plan_snapshots(self, profile: Profile) -> None:
        stages, intervals = profile.stages(), profile.intervals
        self._last, self._stages, self._ranks = profile, [intervals[index].after for index in stages], {}
        for rank, index in enumerate(stages):
            moment = intervals[index].after if profile.is_like_its_end(index) else intervals[index].before
            self._ranks.setdefault(moment, rank)
        self._ranks |= dict.fromkeys([START, *profile.around_peak], 0)

    def _explained(self, profile: Profile) -> Peak:
        at_start, at_peak = self._snapshots.get(0), self._snapshot_of(profile, profile.peak)
        is_exact = at_peak is not None and bool(profile.expected or profile.peak)
        self._is_settled = is_exact and self._meter.is_complete
        if at_peak is None and self._snapshots:
            at_peak = self._snapshots[min(self._snapshots, key=profile.distance_to_peak)]
        stages = tuple(self._shown_stages(profile, at_start, at_peak)) if at_start and at_peak else ()
        return self._peak(profile, at_peak, stages, self._doubts(profile, is_exact))

    def _peak(
        self, profile: Profile, at_peak: Alive | None, stages: Sequence[PeakStage], doubts: Iterable[str]
    ) -> Peak:
        at_start, target = self._snapshots.get(0), self._session.target
        peak = explained(at_peak or Alive(), at_start, profile.at_peak(), profile.site(), target, stages=stages)
        notes = (*doubts, *self._notes(profile))
        size = sum(profile.highest.values())
        return replace(peak, bytes=size, bytes_by_device=profile.highest, _stages=tuple(stages), _notes=notes)

    def _shown_stages(self, profile: Profile, at_start: Alive, at_peak: Alive) -> Iterator[PeakStage]:
        wanted: dict[Moment, int] = {}
        for index, interval in enumerate(profile.intervals):
            if interval.after in self._stages:
                wanted.setdefault(interval.after, index)  # what follows the last line has that line's moment too
        shown = [index for index in wanted.values() if index not in profile.peak_line]
        for index in sorted([*shown[: MOST_STAGES - 1], profile.peak]):
            is_peak = index == profile.peak
            site = profile.site() if is_peak else profile.intervals[index].site
            line = source_line(self._session.target, users_spot(site)) if site else None
            there = at_peak if is_peak else self._snapshot_of(profile, index)
            if line and there:
                sizes = Counter(there.bytes_by_role)
                sizes["temporary"] += sum(unseen(there, at_start, profile.at_stage(index)).values())
                yield PeakStage(line, dict(+sizes), is_peak)

    def _doubts(self, profile: Profile, is_exact: bool) -> Iterator[str]:
        run = run_noun(self._session.unit)
        if not any(interval.site for interval in profile.intervals):
            yield f"The {run} could not be traced, so the peak has no line."
        elif profile.intervals[profile.peak].site is None:
            yield f"The {run} has too many lines to trace them all, and its peak came after tracing had ended."
        if not self._snapshots and self.runs == 1:
            yield f"What is alive at the peak was not measured: that takes one more {run}."
        elif not self._snapshots:
            yield f"What is alive at the peak was not measured: {self._why_no_snapshot}."
        elif not is_exact:
            yield (
                f"The peak moves from {run} to {run}, so the parts are from the snapshot that was most like it, "
                "and what that lacks is counted as temporary."
            )

    def _notes(self, profile: Profile) -> Iterator[str]:
        height, dip = profile.highest[profile.device], profile.dip()
        if dip > max(limits.NOISE, height / 10):
            yield (
                f"The {run_noun(self._session.unit)} first frees {spell_bytes(dip)} that was there before it. "
                f"From that low point, memory rises by {spell_bytes(height + dip)}."
            )
        elif height < limits.NOISE:
            yield f"A height below {spell_bytes(limits.NOISE)} may be no more than what measuring it takes."
        if len(profile.highest) > 1:
            yield f"Each device's height is its own highest. The line and the parts are at that of {profile.device}."
        yield from self._meter.notes([device for device in profile.highest if device != "cpu"])


def _other_threads_seconds() -> float:
    """Return the processor time of all threads but this one. It is a measurement, and no budget."""
    return process_time() - thread_time()
