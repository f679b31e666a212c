"""One check, from the warm-up to the report. Whoever drives it executes the code once for each item of `runs`."""

import weakref
from asyncio import CancelledError
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from types import TracebackType

from leakmagic import libraries
from leakmagic.blame.watches import WatchProbe
from leakmagic.counters.climb import ClimbMeter, ClimbSampler
from leakmagic.detect import thresholds as limits
from leakmagic.engine.alone import alone
from leakmagic.engine.feature import Feature
from leakmagic.engine.measurement import Measurement
from leakmagic.engine.outcome import Outcome
from leakmagic.engine.reporting import build_report
from leakmagic.engine.runner import Runner
from leakmagic.engine.schedule import Plan, Schedule
from leakmagic.report import Report
from leakmagic.runtime import clock
from leakmagic.runtime.classes import class_name
from leakmagic.steps.carried import as_raised
from leakmagic.steps.target import Target
from leakmagic.steps.training import OptimizerSteps
from leakmagic.units import plural, spell_bytes


class Checker:
    """Takes a check through its stages, and undoes what it changed however it ends."""

    def __init__(self, target: Target, plan: Plan, *, reports_errors: bool = False) -> None:
        """`reports_errors` says that the report is read after an error too, and so is worth one more snapshot."""
        self._target, self._plan, self._reports_errors = target, plan, reports_errors
        self._measurement: Measurement | None = None
        self._is_over = False
        self._distributed = any(adapter.is_distributed() for adapter in libraries.loaded())
        self._fixed_runs = plan.runs or (limits.DISTRIBUTED_RUNS if self._distributed else None)
        self._is_open_loop = plan.may_end_early and not self._fixed_runs
        self._cleanup = ExitStack()
        self.outcome = Outcome(target, clock.system, "iteration" if plan.may_end_early else "execution", plan.warmup)
        self.outcome.ignore, self.outcome.watches = plan.ignore, [WatchProbe(*watch) for watch in plan.watches]
        self._runner = Runner(self.outcome, is_executing=plan.may_end_early)  # the code before a loop is the cell's
        self._step_meter = ClimbMeter()
        self._stopped_for: str | None = None
        self._peak = next((feature for feature in plan.features if feature.most_runs), None)
        self._started: list[Feature] = []
        self.outcome.features = list(map(weakref.proxy, plan.features))
        self.runs = self._all_runs()

    def __enter__(self) -> "Checker":
        self._cleanup.enter_context(alone())
        for feature in self._plan.features:
            feature.start(self.outcome)
            self._cleanup.callback(feature.stop)
            self._started.append(feature)
        return self

    def __exit__(self, cls: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._cleanup:
            self.runs.close()
            measurement, self._measurement = self._measurement, None
            if error is not None and not (self._is_over and isinstance(error, KeyboardInterrupt)):
                self.outcome.cut_short = self._why_it_ended(as_raised(error))
                if self._runner.is_executing:
                    for feature in self._started:
                        feature.on_error(error, self._reports_errors)
                if self._reports_errors and measurement:
                    measurement.explain_so_far()

    def _why_it_ended(self, error: BaseException) -> str:
        name, run = class_name(type(error)), self.outcome.executions
        # A kernel interrupts a cell that awaits by cancelling it.
        if isinstance(error, KeyboardInterrupt | CancelledError):
            return self._interrupted
        if not self._runner.is_executing:
            return f"the check itself failed, with {name}; this is not your code's fault"
        hint = "it must be able to run repeatedly" if run > 1 else "fix that and check again"
        return f"the {self._target.noun} raised {name} in run {run}; {hint}"

    @property
    def _interrupted(self) -> str:
        return f"interrupted at run {max(1, self.outcome.executions)}; let it finish, or ask for fewer runs"

    @property
    def stage(self) -> str:
        return self._runner.stage

    @property
    def planned_executions(self) -> int | None:
        return self.outcome.warmups + self._fixed_runs if self._fixed_runs else None

    def report(self) -> Report:
        preface = " ".join(filter(None, [self.outcome.preface, *self._what_it_did()]))
        # An interrupt may come just before `__enter__`, or in `__exit__`.
        cut_short = self.outcome.cut_short or ("" if self._is_over else self._interrupted)
        self.outcome.temporary_bytes = max(self.outcome.temporary_bytes, self._runner.headroom.borrowed)
        report = build_report(replace(self.outcome, preface=preface, cut_short=cut_short))
        for feature in self._started:
            report = feature.amend(report)
        return report

    @property
    def _following(self) -> str:
        """As the user would type it."""
        return "%%leakcheck --follow" if self._target.noun == "cell" else "leakmagic.follow()"

    def _what_it_did(self) -> Iterator[str]:
        if steps := self._runner.optimizer_steps:
            yield (
                f"This check took {plural(steps, 'real optimizer step')}, so the model has changed. "
                f"{self._following} takes none of its own: it watches your training as it runs."
            )
        if self._stopped_for and self.outcome.heeded().judge()[0] == "leak":
            why = "so as to train no further" if self._stopped_for == "training" else "since the growth is minor"
            option = f"{'-n ' if self._target.noun == 'cell' else 'runs='}{limits.MOST_RUNS}"
            yield f"It stopped early, {why}; to see whether the growth ends, as a cache's would, use {option}."

    def _note_optimizer_step(self) -> None:
        self._runner.optimizer_steps += 1
        if self.outcome.executions == self.outcome.warmups:
            self._step_meter.tick()

    @property
    def _late_peak_runs(self) -> int:
        """They come last, so as not to disturb the counters. A loop may end first, and few runs leave none to spare."""
        if not self._peak or self._is_open_loop:
            return 0
        return (
            min(self._peak.fewest_runs, self._fixed_runs - limits.FEWEST_RUNS)
            if self._fixed_runs
            else self._peak.most_runs
        )

    def _peak_run(self, feature: Feature) -> Iterator[None]:
        with feature.own_run() as tracer:
            yield from self._runner.execute(tracer)

    def _warm_up(self) -> Iterator[None]:
        """The last warm-up is watched from inside, which would disturb a measured run. The first imports too much."""
        runner, sampler = self._runner, ClimbSampler()
        early = 1 if self._is_open_loop else (self._peak.fewest_runs if self._peak else 0) - self._late_peak_runs
        while runner.run < 0 and runner.has_room():
            if self._peak and runner.run >= -early:
                yield from self._peak_run(self._peak)
                self.outcome.warmups += self._is_open_loop and self._peak.wants_run
                continue
            is_sampled = runner.run == -1 and self.outcome.executions and not self._plan.may_end_early
            with sampler if is_sampled else nullcontext():
                yield from runner.execute()
        self.outcome.temporary_bytes = sampler.borrowed()
        is_one_step = 0 < runner.optimizer_steps <= self.outcome.executions  # its activations climb
        if climb := self._step_meter.climb() or (0 if is_one_step or self._peak else sampler.climb()):
            self.outcome.hint = (
                f"Memory climbed by {spell_bytes(climb)} or more while the {self._target.noun} ran, though the run as "
                f"a whole gives it back. To see inside the call, use {self._following}."
            )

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
        self._is_over = True

    def _all_runs(self) -> Generator[None, None, None]:
        yield from self._stages()
        self._is_over = True

    def _stages(self) -> Iterator[None]:
        runner = self._runner
        self._cleanup.callback(self.outcome.compilations.stop)
        self.outcome.compilations.start(self._target.is_top, lambda: runner.run, self.outcome.faults)
        if not self._plan.may_end_early:  # a loop's steps are the cell's own
            steps = OptimizerSteps(self._note_optimizer_step, self.outcome.faults)
            self._cleanup.callback(steps.stop)
            steps.start()
        if self._peak and self._is_open_loop:
            self.outcome.warmups = max(1, self.outcome.warmups)
        yield from self._warm_up()
        if runner.run < 0:
            return
        fixed_runs = self._fixed_runs and self._fixed_runs - self._late_peak_runs
        try:
            schedule = Schedule(fixed_runs, self._plan.may_end_early)
            with closing(Measurement(runner, schedule, self, self._distributed)) as measurement:
                # So the walk reaches it from us, and an interrupt in the middle of closing it leaves nothing undone.
                self._cleanup.callback(measurement.close)
                self._measurement = measurement
                yield from measurement.runs()
            self._stopped_for = measurement.stopped_for
        except (OverflowError, MemoryError):
            self.outcome.cut_short = "memory ran short for a snapshot of this heap; free some memory first"
        except Exception as error:
            self.outcome.faults.note("the rest of the check", error)
            self.outcome.cut_short = (
                f"the check itself failed, with {class_name(type(error))}; this is not your code's fault"
            )
        while fixed_runs and runner.run < fixed_runs and runner.has_room():  # other ranks count on these
            yield from runner.execute()
        for _ in range(self._late_peak_runs):
            if self._peak and (fixed_runs or self._peak.wants_run) and runner.has_room():
                runner.stage = self._peak.stage
                yield from self._peak_run(self._peak)
