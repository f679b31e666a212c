"""One check, from the warm-up to the report. Whoever drives it executes the code once for each item of `runs`."""

import threading
import time
from asyncio import CancelledError
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, nullcontext
from types import TracebackType

from leakmagic import adapters
from leakmagic.analysis import thresholds as limits
from leakmagic.analysis.growth import Place
from leakmagic.analysis.trend import Shape
from leakmagic.blame.capacity import enforced_limit
from leakmagic.blame.lines import Lines, most_telling
from leakmagic.blame.trace import Tracer
from leakmagic.blame.watches import WatchProbe
from leakmagic.counters.headroom import Headroom
from leakmagic.engine.outcome import Outcome
from leakmagic.engine.recorder import Recorder
from leakmagic.engine.reporting import build_report
from leakmagic.engine.schedule import Plan, Schedule
from leakmagic.explain.findings import Explainer
from leakmagic.heap.classes import class_name
from leakmagic.heap.collector import Collector
from leakmagic.heap.names import Names
from leakmagic.heap.region import regions
from leakmagic.report import Report
from leakmagic.targets.carried import as_raised
from leakmagic.targets.target import Target
from leakmagic.units import plural

# A check changes the collector's settings, which the whole process shares.
_ONE_AT_A_TIME = threading.Lock()
_RUNS_TO_SPARE = 8


class CheckInProgressError(RuntimeError):
    """Checks cannot be nested."""


class Checker:
    """Takes a check through its stages, and undoes what it changed however it ends."""

    def __init__(self, target: Target, plan: Plan) -> None:
        self._target, self._plan = target, plan
        self._distributed = any(adapter.is_distributed() for adapter in adapters.loaded())
        self._fixed_runs = plan.runs or (limits.DISTRIBUTED_RUNS if self._distributed else None)
        self._headroom = Headroom()
        self._cleanup = ExitStack()
        self._collector = Collector()
        self._schedule = Schedule(self._fixed_runs, plan.may_end_early)
        self._recorder: Recorder
        self._lines: Lines
        self._is_executing = plan.may_end_early  # the code before a loop is the cell's
        self._traces = False
        self.outcome = Outcome(target, plan.warmup, plan.ignore, [WatchProbe(*watch) for watch in plan.watches])
        self.stage = "warming up"
        self.runs = self._all_runs()

    def __enter__(self) -> "Checker":
        if not _ONE_AT_A_TIME.acquire(blocking=False):
            raise CheckInProgressError("a leak check is already running in this process: checks cannot be nested")
        self._cleanup.callback(_ONE_AT_A_TIME.release)
        return self

    def __exit__(self, cls: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._cleanup:
            self.runs.close()
        for name in ("_recorder", "_lines"):  # an error's traceback may keep this object for long
            vars(self).pop(name, None)
        if error is not None:
            self.outcome.cut_short = self._why_it_ended(as_raised(error))

    def _why_it_ended(self, error: BaseException) -> str:
        name, run = class_name(type(error)), self.outcome.executions
        # A kernel interrupts a cell that awaits by cancelling it.
        if isinstance(error, KeyboardInterrupt | CancelledError):
            return f"interrupted at run {run}; let it finish, or ask for fewer runs"
        if not self._is_executing:
            return f"the check itself failed, with {name}; this is not your code's fault"
        hint = "it must be able to run repeatedly" if run > 1 else "fix that and check again"
        return f"the {self._target.noun} raised {name} in run {run}; {hint}"

    @property
    def planned_executions(self) -> int | None:
        return self.outcome.warmups + self._fixed_runs if self._fixed_runs else None

    def report(self) -> Report:
        return build_report(self.outcome)

    @property
    def _run(self) -> int:
        return self.outcome.executions - self.outcome.warmups

    def _has_room(self, runs: int = 1) -> bool:
        shortage = self._headroom.shortage(runs)
        self.outcome.shortage = shortage or self.outcome.shortage
        return shortage is None

    def note_loop_ended(self) -> None:
        """What we know stands only if more runs were not going to decide it."""
        outcome = self.outcome
        verdict, growths = outcome.assessment.judge()
        is_explained = bool(outcome.explained) and verdict != "inconclusive"
        is_quiet = not growths and outcome.measured_runs >= limits.USUAL_RUNS
        if is_quiet:
            outcome.explained = [one for one in outcome.explained if outcome.is_ignored(one)]
        if not (is_explained or is_quiet):
            outcome.cut_short = (
                f"the loop ended after {plural(outcome.executions, 'iteration')}, too few to tell; "
                "make it longer, or choose another with --loop LINE"
            )

    def _execute(self, tracer: Tracer | None = None) -> Iterator[None]:
        watches, faults = self.outcome.watches, self.outcome.faults
        watching = Tracer(self._target.is_top, faults, watches, top_only=True) if watches and not tracer else None
        self._headroom.before_run()
        self.outcome.executions += 1
        if hasattr(self, "_lines"):
            self._lines.note_run_start()
        started = time.monotonic()
        with tracer or watching or nullcontext():
            self._is_executing = True
            yield
            self._is_executing = False
        self._schedule.running_seconds += time.monotonic() - started
        for watch in watches:
            watch.end_run(watching)
        self._headroom.after_run()
        if self._collector.interrupted:
            raise KeyboardInterrupt

    def _all_runs(self) -> Generator[None, None, None]:
        while self._run < 0:
            if not self._has_room():
                return
            yield from self._execute()
        try:
            yield from self._measured_runs()
        except (OverflowError, MemoryError):
            self.outcome.cut_short = "memory ran short for a snapshot of this heap; free some memory first"
        except Exception as error:
            self.outcome.faults.note("the rest of the check", error)
            self.outcome.cut_short = (
                f"the check itself failed, with {class_name(type(error))}; this is not your code's fault"
            )
        self._collector.close()
        while self._fixed_runs and self._run < self._fixed_runs and self._has_room():  # other ranks count on these
            yield from self._execute()

    def _measured_runs(self) -> Iterator[None]:
        self.stage = "measuring"
        self._cleanup.enter_context(closing(self._collector))
        self._recorder = recorder = Recorder(self.outcome, self._collector, self, self._distributed)
        self._lines = Lines(self._target, recorder.counters, self.outcome.faults)
        self._cleanup.callback(self._lines.release)
        self._schedule = Schedule(self._fixed_runs, self._plan.may_end_early)
        recorder.start()
        while self._goes_on():
            yield from self._measured_run()
            if self._traces and self._goes_on():  # a loop may end before we want to stop it
                yield from self._traced_runs()
        if self.outcome.measured_runs < self._run - 1 or (
            self.outcome.measured_runs < self._run and self._needs_last_snapshot()
        ):
            self._collector.collect()
            recorder.snapshot(self._run, self._wrap_up)
        rising = self.outcome.assessment.having(Shape.GROWING, Shape.DOUBTFUL)
        is_unconfirmed = any(one.place is not Place.NAMED or recorder.awaits_collection for one in rising)
        if is_unconfirmed and recorder.release_old_garbage():
            recorder.snapshot(self._run, self._wrap_up)
        self.outcome.stopped_by_choice = not self._fixed_runs and self.outcome.assessment.is_settled
        recorder.is_final = True
        if self._traces:
            self.stage = "tracing"
            yield from self._traced_runs()

    def _goes_on(self) -> bool:
        traces = self._lines.runs_needed(self.outcome.assessment.to_explain)
        if self.outcome.measured_runs == 0 and self._fixed_runs:  # we cannot know yet that none will be needed
            traces = 1
        return self._schedule.wants_measuring(self._run, self.outcome.assessment, traces) and self._has_room(
            1 + min(traces, 1)
        )

    def _needs_last_snapshot(self) -> bool:
        """Not after one spare run, which was kept for tracing, if nothing had changed before it."""
        outcome = self.outcome
        is_spare = self._fixed_runs and outcome.measured_runs == self._run - 1 > 2 and not outcome.assessment.growths
        return not self._goes_on() and not is_spare

    def _measured_run(self) -> Iterator[None]:
        recorder, schedule, run = self._recorder, self._schedule, self._run + 1
        is_due = schedule.takes_snapshot(run, self.outcome.assessment, is_event=False)
        is_counted = is_due or not recorder.is_heavy
        if is_counted:
            if recorder.is_heavy:
                self._collector.collect()
            recorder.before_run()
        yield from self._execute()
        if not is_counted:
            return
        recorder.after_run(run)
        is_event = recorder.is_event() or self._headroom.shortage(_RUNS_TO_SPARE) is not None
        if schedule.takes_snapshot(run, self.outcome.assessment, is_event) or self._needs_last_snapshot():
            schedule.note_snapshot(run)
            recorder.snapshot(run, self._wrap_up)

    def _wrap_up(self, names: Names) -> None:
        """If this snapshot ends the measuring, set the probes or, with nothing to trace, write the findings."""
        outcome = self.outcome
        growths = outcome.assessment.to_explain
        is_telling = self._run >= limits.USUAL_RUNS and outcome.assessment.judge()[0] != "inconclusive"
        is_stale = [one.shape for one in growths[:1]] != [one.growths[0].shape for one in outcome.explained[:1]]
        is_early = self._plan.may_end_early and not self._fixed_runs and is_telling and growths and is_stale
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
        return self._schedule.remaining(self._run, self.outcome.assessment) > 0 and self._has_room()

    def _traced_runs(self) -> Iterator[None]:
        recorder, self._traces = self._recorder, False
        with nullcontext() if recorder.is_final else recorder.counters.excluded():
            for tracer in self._lines.tracers():
                self.outcome.ran_out_of_runs = not self._may_trace()
                if self.outcome.ran_out_of_runs:
                    break
                yield from self._execute(tracer)
                self._follow_rare_stores()
            self._lines.release()
            while recorder.is_final and self._fixed_runs and self._may_trace():
                yield from self._execute()
                self._follow_rare_stores()
            self._collector.collect()
        recorder.snapshot(self._run, self._explain)

    def _follow_rare_stores(self) -> None:
        """To tell a period, each store must be placed, also once the counters are of no more use."""
        recorder, assessment = self._recorder, self.outcome.assessment
        rare = [
            one
            for one in assessment.having(Shape.GROWING, Shape.DOUBTFUL)
            if one.anchors and one.trend.rises < limits.SURE_RISES
        ]
        if any(one.trend.wait > 1 or one.shape is Shape.DOUBTFUL for one in rare) and self._may_trace():
            self._collector.collect()
            recorder.counters.record_memory(self._run, with_children=False)
            if self._schedule.takes_snapshot(self._run, assessment, recorder.is_event()):
                self._schedule.note_snapshot(self._run)
                recorder.snapshot(self._run, lambda names: None)

    def _explain(self, names: Names) -> None:
        outcome, recorder = self.outcome, self._recorder
        with outcome.faults.losing("the limits of containers"):
            self._find_enforced_limits(names)
        explainer = Explainer(self._target, outcome.warmups, self._lines, recorder.earlier_weights)
        explainer.garbage = recorder.garbage_facts
        outcome.explained = explainer.explain(names, outcome.assessment.to_explain)

    def _find_enforced_limits(self, names: Names) -> None:
        rising = self.outcome.assessment.having(Shape.GROWING, Shape.DOUBTFUL)
        growths = most_telling(
            [one for one in rising if one.place is Place.NAMED and one.manner == "entries" and not one.limit]
        )
        for growth, region in zip(growths, regions(names.snapshot, [one.anchors for one in growths]), strict=True):
            if (site := self._lines.of(growth).site) and len(region.members):
                path = names.route(int(region.members[0])).path
                name = str(path.steps[-1].key) if path.steps else path.root
                if limit := enforced_limit(region, name, site, next(iter(self._target.namespaces), {})):
                    self._recorder.note_limit(growth, limit)
