"""One check, from the warm-up to the report. Whoever drives it executes the code once for each item of `runs`."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, nullcontext
from types import TracebackType
from typing import TypeVar

from leakmagic.diff.assess import CYCLE_BYTES, assess
from leakmagic.diff.growth import Assessment, Growth, Place
from leakmagic.diff.trend import Trend, slope
from leakmagic.explain.inquiry import Inquiry
from leakmagic.explain.trace import Tracer
from leakmagic.explain.verdict import Outcome, build_report, deciding_growths
from leakmagic.explain.watches import WatchProbe
from leakmagic.heap import pytorch
from leakmagic.heap.classes import class_name
from leakmagic.heap.reader import Reader, reading
from leakmagic.measure import process
from leakmagic.measure.collector import Collector
from leakmagic.measure.headroom import Headroom
from leakmagic.measure.recorder import Recorder
from leakmagic.report import Report
from leakmagic.run.schedule import CONFIRMING_RUNS, DISTRIBUTED_RUNS, FEWEST_RUNS, USUAL_RUNS, Plan, Schedule
from leakmagic.run.subject import Subject
from leakmagic.units import plural

# A check changes the collector's settings, which the whole process shares.
_ONE_AT_A_TIME = threading.Lock()
_RUNS_TO_SPARE = 8
T = TypeVar("T")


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
        self._collector: Collector | None = None
        self._native_offset = 0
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
        if isinstance(error, KeyboardInterrupt):
            self.outcome.cut_short = (
                f"interrupted at run {self.outcome.executions}; let it finish, or ask for fewer runs"
            )
        elif error is not None and not self._is_executing:
            self.outcome.cut_short = (
                f"the check itself failed, with {class_name(type(error))}; this is not your code's fault"
            )
        elif error is not None:
            name, run = class_name(type(error)), self.outcome.executions
            hint = "it must be able to run repeatedly" if run > 1 else "fix that and check again"
            self.outcome.cut_short = f"the {self._subject.noun} raised {name} in run {run}; {hint}"
        # An error's traceback may keep this object for long.
        self._collector = None
        for name in ("_recorder", "_inquiry"):
            vars(self).pop(name, None)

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
        if self._collector:
            self._inquiry.note_run_start()
        with tracer or watching or nullcontext():
            self._is_executing = True
            yield
            self._is_executing = False
        for watch in watches:
            watch.end_run(watching)
        self._headroom.after_run()
        if self._collector and self._collector.interrupted:
            raise KeyboardInterrupt

    def _all_runs(self) -> Generator[None, None, None]:
        while self._run < 0:
            if not self._has_room():
                return
            yield from self._execute()

        self.stage = "measuring"
        process.native_bytes()  # its first call makes objects, which must not look new
        collector = self._collector = Collector()
        self._cleanup.callback(collector.close)
        collector.start()
        self._recorder = Recorder(collector.census, self._subject.roots)
        self._inquiry = Inquiry(self._subject, self._recorder)
        self._schedule = Schedule(self._fixed_runs)
        self.outcome.record = self._recorder.record
        yield from self._measure(collector)
        if deciding_growths(self.outcome.assessment) and self._confirm(collector):
            yield from self._measure(collector)

        self.stage = "tracing"
        yield from self._explain(collector)
        while self._fixed_runs and self._run < self._fixed_runs and self._has_room():
            yield from self._execute()

    def _measure(self, collector: Collector) -> Iterator[None]:
        while True:
            assessment = self.outcome.assessment
            traces = Inquiry.runs_needed(_to_explain(assessment))
            if not self._schedule.wants_measuring(self._run, assessment, traces):
                return
            if not self._has_room(1 + min(traces, 1)):
                return
            is_leaking = self._run >= USUAL_RUNS and assessment.having(Trend.GROWING)
            if self._plan.may_end_early and not self._fixed_runs and is_leaking and not self.outcome.explained:
                yield from self._explain(collector)  # now, since the loop may end before we want to stop it
            elif self._schedule.takes_sample(self._run + 1) or self._schedule.remaining(self._run + 1) <= traces:
                yield from self._sampled_run(collector)
            else:
                yield from self._execute()

    def _sampled_run(self, collector: Collector) -> Iterator[None]:
        record = self._recorder.record
        collector.collect()
        collector.hold_garbage()
        yield from self._execute()
        self._recorder.count_resources(self._run)
        garbage = collector.take_garbage()
        if record.surveys:  # until we know the holders, we cannot tell what it shares with them
            self._look(self._weigh_garbage, garbage)
        del garbage
        collector.collect()
        native = process.native_bytes() + self._native_offset
        self._look(lambda _, run: self._recorder.read_gauges(run), self._run)
        self._look(self._sample, native)
        if self._schedule.takes_survey(self._run, self.outcome.assessment, self._headroom.shortage(_RUNS_TO_SPARE)):
            self._look(self._recorder.survey, self._run)
            self._look(self._sample, record.native[-1])

    def _look(self, action: Callable[[Reader, T], None], argument: T) -> None:
        """What we add to the native heap is not the cell's. What goes meanwhile may be, freed by another thread."""
        before = process.native_bytes()
        with reading() as reader:
            action(reader, argument)
        del reader
        self._native_offset -= max(0, process.native_bytes() - before)

    def _sample(self, reader: Reader, native: int) -> None:
        self._recorder.sample(reader, self._run, native)
        record, is_exact = self._recorder.record, process.native_is_exact()
        self.outcome.assessment = assess(record, is_exact, self._distributed, self._plan.ignore)

    def _weigh_garbage(self, reader: Reader, garbage: list[object]) -> None:
        scale, sample = self._recorder.weigh_garbage(reader, garbage, self._run, CYCLE_BYTES)
        self._recorder.record.garbage.append(sample)
        if sample.total >= CYCLE_BYTES:
            self._inquiry.examine_garbage(scale, sample.total)

    def _confirm(self, collector: Collector) -> bool:
        """Look again once old garbage, which freezing kept, is gone. True if that changed the picture."""
        record, before = self._recorder.record, self.outcome.assessment
        held = process.native_bytes()
        if not collector.thaw() or record.runs[-1] != self._run:
            return False
        freed_objects = collector.collect()
        freed_bytes = held - process.native_bytes()
        if not freed_objects:
            return False
        self._native_offset += freed_bytes
        native = next(
            (growth for growth in before.having(Trend.GROWING) if growth.place is Place.NATIVE and not growth.gauge),
            None,
        )
        # Old garbage can pass for native growth only if new objects kept taking its place.
        is_replacing = slope(list(zip(record.runs, record.retained, strict=True))) > 0
        if native and is_replacing and freed_bytes > (native.points[-1][1] - native.points[0][1]) / 2:
            record.native_since = self._run
            self._schedule.insist_on(self._run + CONFIRMING_RUNS)
        self._look(self._sample, record.native[-1])
        return True

    def _explain(self, collector: Collector) -> Iterator[None]:
        growths = _to_explain(self.outcome.assessment)
        if not growths:
            self.outcome.explained = []  # what a loop showed early has not lasted
            return
        for tracer in self._inquiry.tracers(growths):
            if self._schedule.remaining(self._run) <= 0 or not self._has_room():
                break
            yield from self._execute(tracer)
        if any(growth.place is Place.ORPHANS for growth in growths):
            collector.collect()
        self.outcome.explained = self._inquiry.findings(self.outcome.warmups)
