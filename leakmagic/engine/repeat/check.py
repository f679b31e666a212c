"""One check, from the warm-up to the report. The frontend executes the code once for each item of `runs`."""

from asyncio import CancelledError
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from types import TracebackType

from leakmagic import libraries
from leakmagic.blame.watches import WatchProbe
from leakmagic.counters.climb import ClimbMeter, ClimbSampler
from leakmagic.detect import thresholds as limits
from leakmagic.detect.evidence import Ending
from leakmagic.engine.alone import alone
from leakmagic.engine.explanations import Explanations
from leakmagic.engine.feature import Feature
from leakmagic.engine.observer import Observer
from leakmagic.engine.policies.loop import LoopPolicy
from leakmagic.engine.policies.repeat import FixedRuns, RepeatPolicy
from leakmagic.engine.policies.runs import RunPolicy
from leakmagic.engine.repeat.measurement import Measurement
from leakmagic.engine.repeat.notes import CheckNotes
from leakmagic.engine.repeat.plan import Plan
from leakmagic.engine.repeat.runner import Runner
from leakmagic.engine.reporting import build_report
from leakmagic.engine.session import Session
from leakmagic.heap.stillness import BusyError
from leakmagic.report import Report
from leakmagic.runtime import clock
from leakmagic.runtime.classes import class_name
from leakmagic.steps.carried import as_raised
from leakmagic.steps.target import Target
from leakmagic.steps.training import OptimizerSteps
from leakmagic.units import plural, spell_bytes

_DISTRIBUTED_RUNS = 10
"""Ranks must stay in step, so none may decide for itself to run on."""


class Checker:
    """Takes a check through its stages, and undoes what it changed however it ends."""

    def __init__(self, target: Target, plan: Plan, *, reports_errors: bool = False) -> None:
        """`reports_errors` says that the report is read after an error too, and so is worth one more snapshot."""
        self._plan, self._reports_errors = plan, reports_errors
        is_distributed = any(adapter.is_distributed() for adapter in libraries.loaded())
        self._fixed_runs = plan.runs or (_DISTRIBUTED_RUNS if is_distributed else None)
        self.session = Session(
            target, clock.system, "iteration" if plan.is_loop else "execution", plan.warmup, plan.ignore
        )
        watches = [WatchProbe(*watch) for watch in plan.watches]
        self._runner = Runner(self.session, watches, is_executing=plan.is_loop)  # the code before a loop is the cell's
        self._features: list[Feature] = []
        """Those that have been started."""
        if not (plan.runs or plan.is_loop):
            self._runner.features, self._runner.may_stop = self._features, not is_distributed
        self._optimizer_steps = 0
        self._observer = Observer(self.session, self._features, self)
        self.explanations = Explanations(self._observer)
        self.notes = CheckNotes(self._runner, self._observer, self.explanations)
        self._measurement: Measurement | None = None
        self._cleanup, self._step_meter, self._is_over = ExitStack(), ClimbMeter(), False
        self.runs = self._all_runs()

    def __enter__(self) -> "Checker":
        with ExitStack() as cleanup:
            cleanup.callback(self._observer.close)
            cleanup.enter_context(alone())
            for feature in self._plan.features:
                feature.start(self.session)
                cleanup.callback(feature.close)
                cleanup.callback(feature.stop)
                self._features.append(feature)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, cls: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._cleanup:
            try:
                for feature in self._features:
                    feature.stop()
            finally:
                self.runs.close()
            measurement, self._measurement = self._measurement, None
            if error is None or (self._is_over and isinstance(error, KeyboardInterrupt)):
                return
            self.notes.cut_short = self._why_it_ended(as_raised(error))
            if self._runner.is_executing:
                for feature in self._features:
                    feature.on_error(error, self._reports_errors)
            if self._reports_errors and measurement:
                measurement.explain_so_far()

    @property
    def stage(self) -> str:
        return self._runner.stage

    @property
    def planned_executions(self) -> int | None:
        return self.session.warmups + self._fixed_runs if self._fixed_runs else None

    def report(self) -> Report:
        self.notes.cut_short = self.notes.cut_short or self._runner.objection
        if not (self._is_over or self.notes.cut_short):  # an interrupt came just before `__enter__`, or in `__exit__`
            self.notes.cut_short = self._interrupted
        self.session.temporary_bytes = max(self.session.temporary_bytes, self._runner.headroom.borrowed)
        ending = Ending(is_cut_short=bool(self.notes.cut_short), is_out_of_memory=self._runner.shortage is not None)
        self._observer.evidence = replace(self._observer.evidence, ending=ending)
        return build_report(self._observer, self.explanations, self.notes)

    def note_loop_ended(self) -> None:
        """Keep what is known only if more iterations were not going to decide it."""
        assessment = self._observer.assessment
        if not assessment.deciding and self._observer.evidence.measured_runs >= limits.USUAL_RUNS:
            self.explanations.drop_listed()
        elif not self.explanations.current or assessment.verdict == "inconclusive":
            self.notes.cut_short = (
                f"the loop ended after {plural(self.session.executions, 'iteration')}, too few to tell; "
                "make it longer, or choose another with --loop LINE"
            )
        self._is_over = True

    @property
    def _interrupted(self) -> str:
        return f"interrupted at run {max(1, self.session.executions)}; let it finish, or ask for fewer runs"

    def _why_it_ended(self, error: BaseException) -> str:
        name, run = class_name(type(error)), self.session.executions
        if isinstance(
            error, KeyboardInterrupt | CancelledError
        ):  # a kernel interrupts a cell that awaits by cancelling it
            return self._interrupted
        if not self._runner.is_executing:
            return _our_failure(error)
        hint = "it must be able to run repeatedly" if run > 1 else "fix that and check again"
        return f"the {self.session.target.noun} raised {name} in run {run}; {hint}"

    def _all_runs(self) -> Generator[None, None, None]:
        if not self._plan.is_loop:  # a loop's steps are the cell's own
            steps = OptimizerSteps(self._note_optimizer_step, self.session.faults)
            self._cleanup.callback(steps.stop)
            steps.start()
        feature = next((feature for feature in self._features if feature.most_runs), Feature())
        early_runs, late_runs = self._own_runs(feature)
        yield from self._warm_up(feature, early_runs)
        if self.session.run >= 0:
            yield from self._measure(self._policy(late_runs))
            for _ in range(late_runs):
                if (self._fixed_runs or feature.wants_run) and self._runner.has_room():
                    self._runner.stage = feature.stage
                    yield from self._own_run(feature)
            yield from self._last_run()
        self._is_over = True

    def _last_run(self) -> Iterator[None]:
        """Run once more if a feature asks. The verdict is known by now, so a lack of memory is no news."""
        runner = self._runner
        may_run = not (self._fixed_runs or runner.objection or runner.headroom.shortage())
        if may_run and any(feature.asks_for_last_run() for feature in runner.features):
            runner.stage = "finishing"
            yield from runner.execute()

    def _own_runs(self, feature: Feature) -> tuple[int, int]:
        """Return how many of a feature's runs end the warm-up, and how many it may have after the measuring.

        They come last if they can, so as not to disturb the counters. A loop may end before that.
        """
        if self._fixed_runs:
            late = min(feature.fewest_runs, self._fixed_runs - limits.FEWEST_RUNS)
            return feature.fewest_runs - late, late
        if self._plan.is_loop and feature.most_runs:
            self.session.warmups = max(1, self.session.warmups)
            return 1, 0
        return 0, feature.most_runs

    def _own_run(self, feature: Feature) -> Iterator[None]:
        self._runner.prepare()
        with feature.own_run() as tracer:
            yield from self._runner.execute(tracer)

    def _policy(self, late_runs: int) -> RunPolicy:
        if self._fixed_runs:
            return FixedRuns(self.session.clock, self._fixed_runs - late_runs)
        if self._plan.is_loop:
            return LoopPolicy(self.session.clock)
        reserved = sum(feature.reserves_last_run for feature in self._features)
        return RepeatPolicy(self.session.clock, self.session.warmups + reserved)

    def _note_optimizer_step(self, optimizer: object) -> None:
        self._optimizer_steps += 1
        for feature in self._runner.features:
            feature.on_optimizer_step(optimizer)
        if self.session.run == 0:
            self._step_meter.tick()

    def _warm_up(self, feature: Feature, own_runs: int) -> Iterator[None]:
        """The last warm-up is watched from inside, which would disturb a measured run. The first imports too much."""
        session, runner, sampler = self.session, self._runner, ClimbSampler()
        while session.run < 0 and runner.has_room():
            if session.run >= -own_runs:
                yield from self._own_run(feature)
                if feature.wants_run and self._plan.is_loop and not self._fixed_runs:
                    session.warmups += 1
            else:
                is_sampled = session.run == -1 and session.executions and not self._plan.is_loop
                runner.prepare()
                with sampler if is_sampled else nullcontext():
                    yield from runner.execute()
        session.temporary_bytes = sampler.borrowed()
        is_one_step = 0 < self._optimizer_steps <= session.executions  # its activations climb
        if climb := self._step_meter.climb() or (0 if is_one_step or feature.most_runs else sampler.climb()):
            self.notes.hint = (
                f"Memory climbed by {spell_bytes(climb)} or more while the {session.target.noun} ran, though the run "
                f"as a whole gives it back. To see inside the call, use {self.notes.following}."
            )

    def _measure(self, policy: RunPolicy) -> Iterator[None]:
        try:
            with closing(
                Measurement(self._runner, policy, self._observer, self.explanations, self.notes)
            ) as measurement:
                # So the walk reaches it from us, and an interrupt in the middle of closing it leaves nothing undone.
                self._cleanup.callback(measurement.close)
                self._measurement = measurement
                yield from measurement.runs()
        except (OverflowError, MemoryError):
            self.notes.cut_short = "memory ran short for a snapshot of this heap; free some memory first"
        except BusyError as busy:
            self.notes.cut_short = f"no snapshot could be taken, since {busy}; check again when that has ended"
        except Exception as error:
            self.session.faults.note("the rest of the check", error)
            self.notes.cut_short = _our_failure(error)
        while self.session.run < (policy.planned_runs or 0) and self._runner.has_room():  # other ranks count on these
            yield from self._runner.execute()


def _our_failure(error: BaseException) -> str:
    return f"the check itself failed, with {class_name(type(error))}; this is not your code's fault"
