"""The runs after the warm-up: when to count, to take a snapshot, to trace and to stop."""

import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace

from leakmagic.blame.lines import Lines
from leakmagic.blame.trace import Tracer
from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.trend import Shape
from leakmagic.detect.verdict import with_block_size
from leakmagic.engine.recorder import Recorder
from leakmagic.engine.runner import Runner
from leakmagic.engine.schedule import Schedule
from leakmagic.explain.findings import Explainer
from leakmagic.heap.names import Names
from leakmagic.runtime.collector import Collector

_RUNS_TO_SPARE = 8


class Measurement:
    """Fills in the runner's outcome. Whatever happens, call `close` afterwards."""

    def __init__(self, runner: Runner, schedule: Schedule, owner: object, is_distributed: bool) -> None:
        """What `owner` holds is ours, and not the user's."""
        self._runner, self._outcome, self._schedule = runner, runner.outcome, schedule
        self._collector = Collector()
        self._recorder = Recorder(self._outcome, self._collector, owner, is_distributed)
        self._lines = Lines(self._outcome.target, self._recorder.counters, self._outcome.faults, self._outcome.clock)
        self._traces = False
        self.stopped_for: str | None = None
        """Why it took fewer runs than growth usually gets."""

    @property
    def _run(self) -> int:
        return self._runner.run

    def close(self) -> None:
        self._collector.close()
        self._lines.release()

    def _execute(self, tracer: Tracer | None = None) -> Iterator[None]:
        self._lines.note_run_start()
        started = time.monotonic()
        yield from self._runner.execute(tracer)
        self._schedule.note_run(seconds := time.monotonic() - started)
        if not tracer:
            self._lines.remainders.seconds_per_run = seconds
        if self._runner.optimizer_steps:
            self._schedule.note_training(self._outcome.warmups)
        if self._collector.interrupted:
            raise KeyboardInterrupt

    def runs(self) -> Iterator[None]:
        recorder, self._runner.stage = self._recorder, "measuring"
        recorder.start()
        while self._goes_on():
            yield from self._measured_run()
            if self._traces and self._goes_on():  # a loop may end before we want to stop it
                yield from self._traced_runs()
        unseen_runs = self._run - self._outcome.measured_runs
        if unseen_runs > 1 or (unseen_runs == 1 and self._needs_last_snapshot()):
            self._collector.collect()
            recorder.snapshot(self._run, self._wrap_up)
            self._collector.collect()  # or what we left would pass for old garbage
        if self._is_unconfirmed() and recorder.release_old_garbage():
            recorder.snapshot(self._run, self._wrap_up)
        self._outcome.stopped_by_choice = not self._schedule.fixed_runs and self._outcome.assessment.is_settled
        self.stopped_for = self._schedule.stopped_for
        recorder.is_final = True
        if self._traces:
            self._runner.stage = "tracing"
            yield from self._traced_runs()

    def _is_unconfirmed(self) -> bool:
        """Apart from `runs`, since a snapshot cannot tell that a running generator's variables are ours."""
        rising = self._outcome.assessment.having(Shape.GROWING, Shape.DOUBTFUL)
        return any(one.place is not Place.NAMED or self._recorder.awaits_collection for one in rising)

    def _goes_on(self) -> bool:
        outcome, schedule = self._outcome, self._schedule
        traces = self._lines.runs_needed(outcome.assessment.to_explain)
        if outcome.measured_runs == 0 and schedule.fixed_runs:  # we cannot know yet that none will be needed
            traces = 1
        is_wanted = schedule.wants_measuring(self._run, outcome.assessment, traces)
        return is_wanted and self._runner.has_room(1 + min(traces, 1))

    def _needs_last_snapshot(self) -> bool:
        """Not after one spare run, which was kept for tracing, if nothing had changed before it."""
        outcome, fixed_runs = self._outcome, self._schedule.fixed_runs
        is_spare = fixed_runs and outcome.measured_runs == self._run - 1 > 2 and not outcome.assessment.growths
        return not self._goes_on() and not is_spare

    def _measured_run(self) -> Iterator[None]:
        recorder, schedule, run = self._recorder, self._schedule, self._run + 1
        is_due = schedule.takes_snapshot(run, self._outcome.assessment, is_event=False)
        is_counted = is_due or not recorder.is_heavy
        if is_counted:
            if recorder.is_heavy:
                self._collector.collect()
            recorder.before_run()
        yield from self._execute()
        if not is_counted:
            return
        recorder.after_run(run)
        is_event = recorder.is_event() or self._runner.headroom.shortage(_RUNS_TO_SPARE) is not None
        if schedule.takes_snapshot(run, self._outcome.assessment, is_event) or self._needs_last_snapshot():
            schedule.note_snapshot(run)
            recorder.snapshot_between_runs(run, self._wrap_up)

    def _wrap_up(self, names: Names) -> None:
        """If this snapshot ends the measuring, set the probes or, with nothing to trace, write the findings."""
        outcome = self._outcome
        growths = outcome.assessment.to_explain
        is_telling = self._run >= limits.USUAL_RUNS and outcome.assessment.judge()[0] != "inconclusive"
        is_stale = [one.shape for one in growths[:1]] != [one.growths[0].shape for one in outcome.explained[:1]]
        is_early = self._schedule.is_open_loop and is_telling and growths and is_stale
        if self._goes_on() and not is_early:
            return
        self._traces = self._lines.runs_needed(growths) > 0
        outcome.ran_out_of_runs = self._traces and not self._may_trace()
        if self._traces and not outcome.ran_out_of_runs:
            self._recorder.probes = self._lines.prepare(names, growths)
        else:
            self._traces = False
            self._explain(names)

    def _may_trace(self) -> bool:
        return self._schedule.may_trace(self._run) and self._runner.has_room()

    def _traced_runs(self) -> Iterator[None]:
        recorder, self._traces = self._recorder, False
        with nullcontext() if recorder.is_final else recorder.counters.excluded():
            for tracer in self._lines.tracers(lambda: self._schedule.runs_to_trace(self._run), recorder.reader):
                self._outcome.ran_out_of_runs = not self._may_trace()
                if self._outcome.ran_out_of_runs:
                    break
                yield from self._execute(tracer)
                self._follow_rare_stores()
            self._lines.release()
            while recorder.is_final and self._schedule.fixed_runs and self._may_trace():
                yield from self._execute()
                self._follow_rare_stores()
            self._collector.collect()
            recorder.snapshot(self._run, self._explain)
            if not recorder.is_final:
                self._collector.collect()

    def _follow_rare_stores(self) -> None:
        """To tell a period, each store must be placed, also once the counters are of no more use."""
        recorder = self._recorder
        if any(map(_is_rare, self._outcome.assessment.having(Shape.GROWING, Shape.DOUBTFUL))) and self._may_trace():
            self._collector.collect()
            recorder.counters.record_memory(self._run, with_children=False)
            if self._schedule.takes_snapshot(self._run, self._outcome.assessment, recorder.is_event()):
                self._schedule.note_snapshot(self._run)
                recorder.snapshot_between_runs(self._run, lambda names: None)

    def explain_so_far(self) -> None:
        """Names the holders of what the last snapshot showed. The run that was cut short is not measured."""
        if self._outcome.assessment.having(Shape.GROWING, Shape.DOUBTFUL) and not self._outcome.explained:
            with self._outcome.faults.losing("what holds the growth"), suppress(OverflowError, MemoryError):
                self._recorder.look(self._explain)

    def _explain(self, names: Names) -> None:
        outcome, recorder = self._outcome, self._recorder
        recorder.find_enforced_limits(names, self._lines)
        self._lines.trace_remainders(names)
        outcome.ran_out_of_runs |= self._lines.has_missed(outcome.assessment.to_explain) and not self._may_trace()
        outcome.untraced = self._lines.remainders.left_out(outcome.assessment.judge()[1])
        sized = [with_block_size(one, self._lines.of(one).traced.block_bytes) for one in outcome.assessment.growths]
        outcome.assessment = replace(outcome.assessment, growths=sized)
        explainer = Explainer(
            outcome.target, outcome.unit, outcome.warmups, self._lines, recorder.holders, outcome.features
        )
        explainer.garbage = recorder.garbage_facts
        found = recorder.holders.recompilation(names, self._lines).explain(explainer, outcome.assessment.to_explain)
        outcome.explained = recorder.children.explain(names, found)


def _is_rare(growth: Growth) -> bool:
    is_unsteady = growth.trend.wait > 1 or growth.shape is Shape.DOUBTFUL
    return bool(growth.anchors) and growth.trend.rises < limits.SURE_RISES and is_unsteady
