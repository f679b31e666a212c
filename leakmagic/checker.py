"""One check, from the warm-up to the report. Whoever drives it executes the code once for each item of `runs`."""

import threading
from asyncio import CancelledError
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, nullcontext
from types import TracebackType

from leakmagic.diff.growth import Assessment, Growth
from leakmagic.diff.trend import Trend
from leakmagic.explain.inquiry import Inquiry
from leakmagic.explain.outcome import Outcome
from leakmagic.explain.trace import Tracer
from leakmagic.explain.verdict import build_report, deciding_growths
from leakmagic.explain.watches import WatchProbe
from leakmagic.heap import pytorch
from leakmagic.heap.classes import class_name
from leakmagic.measure.collector import Collector
from leakmagic.measure.headroom import Headroom, table_shortage
from leakmagic.observer import Observer
from leakmagic.report import Report
from leakmagic.run.carried import as_raised
from leakmagic.run.schedule import CONFIRMING_RUNS, DISTRIBUTED_RUNS, FEWEST_RUNS, USUAL_RUNS, Plan, Schedule
from leakmagic.run.subject import Subject
from leakmagic.units import plural

# A check changes the collector's settings, which the whole process shares.
_ONE_AT_A_TIME = threading.Lock()
_RUNS_TO_SPARE = 8
# For the census and a survey.
_BYTES_PER_BLOCK = 24


class CheckInProgressError(RuntimeError):
    pass


def _to_explain(assessment: Assessment) -> list[Growth]:
    return deciding_growths(assessment) + assessment.ignored


class Checker:
    def __init__(self, subject: Subject, plan: Plan) -> None:
        self._subject, self._plan = subject, plan
        torch = pytorch.loaded()
        self._distributed = bool(torch and torch.is_distributed())
        self._fixed_runs = plan.runs or (DISTRIBUTED_RUNS if self._distributed else None)
        self._headroom = Headroom()
        self._cleanup = ExitStack()
        self._observer: Observer | None = None
        self._is_executing = plan.may_end_early  # the code before a loop is the cell's
        self.outcome = Outcome(subject, plan.warmup, plan.ignore, [WatchProbe(*watch) for watch in plan.watches])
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
        self._observer = None  # an error's traceback may keep this object for long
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
        return f"the {self._subject.noun} raised {name} in run {run}; {hint}"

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
        is_explained = bool(outcome.explained) and bool(outcome.assessment.having(Trend.GROWING))
        is_quiet = outcome.assessment.is_settled and not deciding_growths(outcome.assessment)
        if is_quiet:
            outcome.explained = [one for one in outcome.explained if outcome.is_ignored(one)]
        if len(outcome.record.runs) < FEWEST_RUNS or not (is_explained or is_quiet):
            outcome.cut_short = (
                f"the loop ended after {plural(outcome.executions, 'iteration')}, too few to tell; "
                "make it longer, or choose another with --loop LINE"
            )

    def _execute(self, tracer: Tracer | None = None) -> Iterator[None]:
        watches = self.outcome.watches
        watching = Tracer(self._subject.is_top, watches, top_only=True) if watches and not tracer else None
        self._headroom.before_run()
        self.outcome.executions += 1
        if self._observer:
            self._observer.inquiry.note_run_start()
        with tracer or watching or nullcontext():
            self._is_executing = True
            yield
            self._is_executing = False
        for watch in watches:
            watch.end_run(watching)
        self._headroom.after_run()
        if self._observer and self._observer.collector.interrupted:
            raise KeyboardInterrupt

    def _all_runs(self) -> Generator[None, None, None]:
        while self._run < 0:
            if not self._has_room():
                return
            yield from self._execute()

        self.outcome.shortage = table_shortage(_BYTES_PER_BLOCK)
        if self.outcome.shortage:
            return
        self.stage = "measuring"
        collector = self._cleanup.enter_context(closing(Collector()))
        observer = self._observer = Observer(self.outcome, collector, self._distributed)
        schedule = Schedule(self._fixed_runs)
        yield from self._measure(observer, schedule)
        if deciding_growths(self.outcome.assessment) and observer.release_old_garbage(self._run):
            if self.outcome.record.native_since == self._run:
                schedule.insist_on(self._run + CONFIRMING_RUNS)
            yield from self._measure(observer, schedule)

        self.stage = "tracing"
        yield from self._explain(observer, schedule)
        while self._fixed_runs and self._run < self._fixed_runs and self._has_room():
            yield from self._execute()

    def _measure(self, observer: Observer, schedule: Schedule) -> Iterator[None]:
        while True:
            assessment = self.outcome.assessment
            traces = Inquiry.runs_needed(_to_explain(assessment))
            if not schedule.wants_measuring(self._run, assessment, traces) or not self._has_room(1 + min(traces, 1)):
                return
            is_leaking = self._run >= USUAL_RUNS and assessment.having(Trend.GROWING)
            if self._plan.may_end_early and not self._fixed_runs and is_leaking and not self.outcome.explained:
                yield from self._explain(observer, schedule)  # now, since the loop may end before we want to stop it
            elif schedule.takes_sample(self._run + 1) or schedule.remaining(self._run + 1) <= traces:
                observer.before_sampled_run()
                yield from self._execute()
                observer.after_sampled_run(self._run)
                if schedule.takes_survey(self._run, self.outcome.assessment, self._headroom.shortage(_RUNS_TO_SPARE)):
                    observer.survey(self._run)
            else:
                yield from self._execute()

    def _explain(self, observer: Observer, schedule: Schedule) -> Iterator[None]:
        growths = _to_explain(self.outcome.assessment)
        if not growths:
            self.outcome.explained = []  # what a loop showed early has not lasted
            return
        for tracer in observer.inquiry.tracers(growths):
            self.outcome.ran_out_of_runs = schedule.remaining(self._run) <= 0
            if self.outcome.ran_out_of_runs or not self._has_room():
                break
            yield from self._execute(tracer)
        observer.explain(growths)
        # If what decided the verdict has gone, lesser growth decides it now.
        if set(map(id, _to_explain(self.outcome.assessment))) - set(map(id, growths)):
            yield from self._explain(observer, schedule)
