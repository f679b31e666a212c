"""The runs after the warm-up: first the measured ones, and then those that are traced for the lines."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise

import numpy as np

from leakmagic import libraries
from leakmagic.blame.trace import Tracer
from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.series import rate_between
from leakmagic.detect.trend import Shape
from leakmagic.engine.explanations import Explanations
from leakmagic.engine.observer import Observer, Use
from leakmagic.engine.policies.runs import RunPolicy
from leakmagic.engine.repeat.garbage import GarbageScale
from leakmagic.engine.repeat.notes import CheckNotes
from leakmagic.engine.repeat.runner import Runner
from leakmagic.heap.names import Names
from leakmagic.heap.roots import Tier
from leakmagic.heap.stillness import BusyError
from leakmagic.runtime.collector import Collector
from leakmagic.runtime.faults import Tolerating

_RUNS_TO_SPARE = 8
"""Once the memory will not last for so many more runs, each run gets a snapshot."""
_MANY_YOUNG_OBJECTS = 20_000
"""Once a check has retained so many, collecting after each run would take quadratic time."""


class Measurement:
    """Does what its policy says after each run. Whatever happens, call `close` afterwards."""

    def __init__(
        self, runner: Runner, policy: RunPolicy, observer: Observer, explanations: Explanations, notes: CheckNotes
    ) -> None:
        self._runner, self._policy, self._observer, self._explanations = runner, policy, observer, explanations
        self._session, self._notes = runner.session, notes
        self._counters, self._lines = runner.session.counters, observer.lines
        self._collector = Collector()
        self._garbage = GarbageScale(observer, self._collector)
        self._has_probes = self._has_stopped_measuring = False
        self._awaits_collection = False
        """Garbage that is frozen can keep a holder's entries, but only through weak references or finalizers."""

    def close(self) -> None:
        self._collector.close()
        self._lines.release()

    def runs(self) -> Iterator[None]:
        self._runner.stage = "measuring"
        self._take_baseline()
        while self._goes_on():
            yield from self._measured_run()
            if self._has_probes and self._goes_on():  # a loop may end before we want to stop it
                yield from self._traced_runs()
        self._end_measuring()
        if self._has_probes:
            self._runner.stage = "tracing"
            yield from self._traced_runs()

    def explain_so_far(self) -> None:
        """Name the holders of what the last snapshot showed. The run that was cut short is not measured."""
        if self._observer.assessment.rising and not self._explanations.current:
            with (
                self._session.faults.losing("what holds the growth"),
                Tolerating(OverflowError, MemoryError, BusyError),
            ):
                self._observer.look(self._explain)

    def _take_baseline(self) -> None:
        def freeze(names: Names) -> None:
            self._collector.freeze([root.value for root in names.snapshot.roots.values() if root.tier is Tier.UNNAMED])

        self._counters.levels()  # the first reading makes objects, which must not look new
        self._collector.start(libraries.hidden_from_compilers(self._collector.on_collection))
        self._snapshot(freeze)
        self._collector.collect()
        self._counters.record_resources(0)
        self._read_memory()
        self._counters.record_memory(0)  # again, now that the series have their room

    def _execute(self, tracer: Tracer | None = None) -> Iterator[None]:
        self._runner.prepare()
        self._lines.note_run_start()
        started = self._session.clock.now()
        yield from self._runner.execute(tracer)
        seconds = self._session.clock.now() - started
        self._policy.note_run(seconds)
        if not tracer:
            self._lines.remainders.seconds_per_run = seconds
        if self._collector.interrupted:
            raise KeyboardInterrupt

    def _measured_run(self) -> Iterator[None]:
        observer, run = self._observer, self._session.run + 1
        history = observer.history
        is_heavy = history is not None and history.objects[-1] - history.objects[0] > _MANY_YOUNG_OBJECTS
        if is_heavy and not self._policy.takes_snapshot(run, observer.assessment, is_event=False):
            yield from self._execute()
            return
        if is_heavy:
            self._collector.collect()
        self._garbage.before_run()
        yield from self._execute()
        self._counters.record_resources(run)
        self._garbage.after_run(run)
        self._read_memory()
        is_event = self._has_changed_pace() or self._runner.headroom.shortage(_RUNS_TO_SPARE) is not None
        if self._policy.takes_snapshot(run, observer.assessment, is_event) or self._needs_last_snapshot():
            self._snapshot_between_runs(self._wrap_up)

    def _read_memory(self) -> None:
        self._counters.record_memory(self._session.run)
        for feature in self._observer.features:
            feature.read_counters(self._session.run, is_at_snapshot=False)

    def _has_changed_pace(self) -> bool:
        """Return whether the last run moved the counters otherwise than the one before it."""
        steps = np.zeros(2)
        for source, points in self._counters.readings(last=3).items():
            if source.kind in ("malloc", "blocks", "device") and len(points) == 3 and points[0][0]:
                unit = limits.BLOCK_BYTES if source.kind == "blocks" else 1
                steps += [unit * rate_between(*pair) for pair in pairwise(points)]
        return bool(np.ptp(steps) > max(limits.NOTABLE_BYTES, limits.SMALL_SHARE * abs(steps).max()))

    def _goes_on(self) -> bool:
        observer = self._observer
        traces = self._lines.runs_needed(observer.assessment.to_explain)
        if observer.evidence.measured_runs == 0 and self._policy.planned_runs:
            traces = 1  # we cannot know yet that none will be needed
        is_wanted = self._policy.wants_measuring(self._session.run, observer.assessment, traces)
        return is_wanted and self._runner.has_room(2 if traces else 1)

    def _may_trace(self) -> bool:
        return self._policy.runs_to_trace(self._session.run) > 0 and self._runner.has_room()

    def _needs_last_snapshot(self) -> bool:
        """None is needed after the one run that was kept for tracing, if nothing had changed before it."""
        observer = self._observer
        is_spare = self._policy.planned_runs and observer.evidence.measured_runs == self._session.run - 1 > 2
        return not self._goes_on() and not (is_spare and not observer.assessment.growths)

    def _snapshot(self, then: Use) -> None:
        """Call just after a collection."""

        def use(names: Names) -> None:
            history = observer.history
            has_more_weak_references = history is not None and history.has_more_weak_references()
            self._awaits_collection = has_more_weak_references or names.snapshot.has_finalizers()
            then(names)

        observer = self._observer
        observer.evidence = replace(observer.evidence, seconds_per_run=self._lines.remainders.seconds_per_run)
        observer.observe(self._session.run, self._garbage.evidence, use)

    def _snapshot_between_runs(self, then: Use) -> None:
        """Call just after reading the counters. What the snapshot takes and frees is not counted as the cell's."""
        self._policy.note_snapshot(self._session.run)
        earlier = self._observer.evidence, self._observer.assessment
        self._snapshot(then)
        self._counters.exclude_since_last_reading(symmetric=False)
        del earlier  # what we leave must not go during the next run, where it would hide as much growth
        self._collector.collect()
        self._counters.exclude_since_last_reading(symmetric=True)

    def _end_measuring(self) -> None:
        observer = self._observer
        unseen_runs = self._session.run - observer.evidence.measured_runs
        if unseen_runs > 1 or (unseen_runs == 1 and self._needs_last_snapshot()):
            self._collector.collect()
            self._snapshot(self._wrap_up)
            self._collector.collect()  # or what we left would pass for old garbage
        may_be_garbage = any(
            growth.place is not Place.NAMED or self._awaits_collection for growth in observer.assessment.rising
        )
        if may_be_garbage and self._release_old_garbage():
            self._snapshot(self._wrap_up)
        self._notes.could_have_run_on = not self._policy.planned_runs and observer.assessment.is_settled
        self._notes.stopped_early = self._policy.stopped_early
        self._has_stopped_measuring = True
        observer.begin_tracing()

    def _release_old_garbage(self) -> bool:
        """Collect what died while it was frozen, which can pass for growth. Return whether there was any."""
        counters = self._counters
        before = counters.levels()
        with counters.excluded(symmetric=True):
            if not self._collector.thaw() or not self._collector.collect():
                return False
        counters.released = {source: max(0, before.get(source, 0) - now) for source, now in counters.levels().items()}
        return True

    def _wrap_up(self, names: Names) -> None:
        """If this snapshot ends the measuring, set the probes or, with nothing to trace, write the findings."""
        growths = self._observer.assessment.to_explain
        if self._goes_on() and not self._should_explain_early():
            return
        wants_tracing = self._lines.runs_needed(growths) > 0
        self._has_probes = wants_tracing and self._may_trace()
        self._notes.ran_out_of_runs = wants_tracing and not self._has_probes
        if self._has_probes:
            self._lines.prepare(names, growths)
        else:
            self._explain(names)

    def _should_explain_early(self) -> bool:
        assessment, explained = self._observer.assessment, self._explanations.current
        is_telling = self._session.run >= limits.USUAL_RUNS and assessment.verdict != "inconclusive"
        if not (self._policy.may_end_early and is_telling and assessment.to_explain):
            return False
        return not explained or explained[0].growths[0].shape != assessment.to_explain[0].shape

    def _traced_runs(self) -> Iterator[None]:
        self._has_probes, is_last = False, self._has_stopped_measuring
        tracers = self._lines.tracers(lambda: self._policy.runs_to_trace(self._session.run), self._observer.reader)
        with nullcontext() if is_last else self._counters.excluded():
            for tracer in tracers:
                self._notes.ran_out_of_runs = not self._may_trace()
                if self._notes.ran_out_of_runs:
                    break
                yield from self._execute(tracer)
                self._follow_rare_stores()
            self._lines.release()
            while is_last and self._policy.planned_runs and self._may_trace():
                yield from self._execute()
                self._follow_rare_stores()
            self._collector.collect()
            self._snapshot(self._explain)
            if not is_last:
                self._collector.collect()

    def _follow_rare_stores(self) -> None:
        """To tell a period, each store must be placed, also once the counters are of no more use."""
        run, observer = self._session.run, self._observer
        if any(map(_is_rare, observer.assessment.rising)) and self._may_trace():
            self._collector.collect()
            self._counters.record_memory(run)
            if self._policy.takes_snapshot(run, observer.assessment, self._has_changed_pace()):
                self._snapshot_between_runs(lambda names: None)

    def _explain(self, names: Names) -> None:
        observer, explanations = self._observer, self._explanations
        explanations.find_enforced_limits(names)
        self._lines.trace_remainders(names)
        sizes = (self._lines.of(growth).traced.block_bytes for growth in observer.assessment.growths)
        observer.update(block_bytes=max(sizes, default=0))
        if self._lines.has_missed(observer.assessment.to_explain) and not self._may_trace():
            self._notes.ran_out_of_runs = True
        self._notes.untraced = self._lines.remainders.left_out(observer.assessment.deciding)
        explanations.write(names, self._garbage.facts)


def _is_rare(growth: Growth) -> bool:
    is_unsteady = growth.trend.wait > 1 or growth.shape is Shape.DOUBTFUL
    return bool(growth.anchors) and growth.trend.rises < limits.SURE_RISES and is_unsteady
