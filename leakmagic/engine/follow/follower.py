"""Decides what a step is, passes the steps on, and keeps our own failures from the job."""

import enum
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import CodeType

from leakmagic.counters.climb import ClimbMeter
from leakmagic.counters.headroom import Headroom
from leakmagic.detect.thresholds import DEFAULT_WARMUP
from leakmagic.engine.feature import Feature
from leakmagic.engine.follow.observer import Observer
from leakmagic.engine.follow.reporting import Circumstances, earlier_leaks, followed_report
from leakmagic.engine.outcome import Outcome
from leakmagic.features.recompiles.listener import Compilations
from leakmagic.report import Report, RunUnit
from leakmagic.runtime import clock
from leakmagic.runtime.classes import class_name
from leakmagic.runtime.faults import Faults, is_from_a_signal
from leakmagic.steps.named_step import NamedStep
from leakmagic.steps.seconds import Seconds
from leakmagic.steps.target import Target
from leakmagic.steps.training import TrainingSteps

# Before its first optimizer step a job often checks or accumulates a few batches, which are not worth a snapshot.
_MODULE_WARMUP = 4


class Sort(enum.IntEnum):
    """Of step. A higher one takes over as soon as it is seen, and following starts afresh."""

    SECOND = 0
    MODULE_CALL = 1
    ITERATION = 2
    NAMED = 3
    TICK = 4


class Follower:
    """Steps may come from any thread. Whatever happens after `start`, call `stop`."""

    def __init__(
        self,
        target: Target,
        step: str | Callable[..., object] | None,
        ignore: Sequence[str],
        publish: Callable[[Report], None],
        interval: float,
        features: Sequence[Feature],
    ) -> None:
        """Raises ValueError or TypeError for a step that cannot be watched. See `Observer` for `interval`."""
        self._interval = interval
        self._target, self._ignore, self._publish, self._faults = target, ignore, publish, Faults()
        self._named = None if step is None else NamedStep(step, self._on_named, target, self._faults)
        self._training = TrainingSteps(self._on_iteration, self._on_module_call, self._faults)
        self._seconds, self._features = Seconds(self._on_second), features
        self._started: list[Feature] = []
        self._lock, self._sources = threading.Lock(), ExitStack()
        self._worker: int | None = None
        self._is_on, self._executions_then = False, 0
        self._between, self._compilations = ClimbMeter(), Compilations()
        self._headroom = Headroom()
        self._headroom.before_run()
        self._begin(*((Sort.NAMED, self._named.description) if self._named else (Sort.SECOND, "one second")))
        self._report = followed_report(self._observer, self._circumstances)

    def _begin(self, sort: Sort, description: str) -> None:
        warmups = _MODULE_WARMUP if sort is Sort.MODULE_CALL else DEFAULT_WARMUP
        unit: RunUnit = "second" if sort is Sort.SECOND else "step"
        self.outcome = Outcome(self._target, clock.system, unit, warmups, faults=self._faults, ignore=self._ignore)
        self.outcome.features = list(map(weakref.proxy, self._features))
        self.outcome.compilations = self._compilations
        self._compilations.forget()
        self._observer = Observer(self.outcome, self, self._publish_now, self._interval)
        self._observer.displaced = self._named if sort is Sort.NAMED else None
        self._sort, self._circumstances = sort, Circumstances(description)
        for feature in self._started:
            feature.session = self.outcome
            feature.restart()
        if any(feature.most_runs for feature in self._features):
            self._observer.due_run = -math.inf

    def start(self) -> None:
        self._is_on = True
        for feature in self._features:
            feature.start(self.outcome)
            self._started.append(feature)
        self._compilations.start(self._target.is_top, self._run_under_way, self._faults)
        sources: list[NamedStep | TrainingSteps | Seconds] = [self._training, self._seconds]
        for source in [self._named] if self._named else sources:
            self._sources.callback(source.stop)
            source.start()

    def _run_under_way(self) -> int:
        return self.outcome.executions - self.outcome.warmups + 1

    def prepared(self, code: CodeType) -> CodeType:
        """To be run in place of a script's or a cell's code."""
        return self._named.prepared(code) if self._named else code

    def stop(self) -> None:
        """Also in a forked child, where the lock may be held for good."""
        self._is_on = False
        try:
            for feature in self._started:
                feature.stop()
            self._observer.close()
        finally:
            self._sources.close()
            self._compilations.stop()

    def finish(self, error: BaseException | None, is_reported: bool) -> Report:
        """`error` ended the job."""
        self._is_on = False
        with self._lock:
            self._circumstances.is_over = True
            self._circumstances.ended_by = class_name(type(error)) if error is not None else ""
            self.stop()
            if error is not None:
                for feature in self._started:
                    feature.on_error(error, is_reported)
            self._observer.finish()
            self._note_climb_between_steps()
            return self._refreshed()

    @property
    def report(self) -> Report:
        if self._is_on and self._lock.acquire(blocking=False):
            try:
                self._refreshed()
            finally:
                self._lock.release()
        return self._report

    def _refreshed(self) -> Report:
        try:
            if not self.outcome.cut_short:
                self._observer.judge()
            report = followed_report(self._observer, self._circumstances)
            for feature in self._started:
                report = feature.amend(report)
            self._report = report
        except Exception as error:
            self._faults.note("the latest report", error)
            self._report = self._circumstances.failed(self._report, error)
        return self._report

    def _publish_now(self) -> None:
        self._publish(self._refreshed())

    def tick(self) -> None:
        self._on_step(Sort.TICK, "a call of tick()")

    def _on_named(self) -> None:
        self._on_step(Sort.NAMED, "")

    def _on_iteration(self) -> None:
        self._on_step(Sort.ITERATION, "one training iteration")

    def _on_module_call(self, name: str) -> None:
        if self._sort is Sort.ITERATION:
            self._between.tick()
            self._circumstances.module = name
        else:
            self._on_step(Sort.MODULE_CALL, f"a call of the outermost module, {name}")

    def _on_second(self, may_work: bool) -> None:
        """In training, a second with no iteration may belong to an evaluation, whose module calls we then watch."""
        if self._sort is Sort.ITERATION and self._executions_then == self.outcome.executions:
            self._training.resume_module_calls()
        elif self._sort is Sort.ITERATION:
            self._note_climb_between_steps()
            self._circumstances.has_stepped_since = True
        self._executions_then = self.outcome.executions
        self._on_step(Sort.SECOND, "", may_work)

    def _note_climb_between_steps(self) -> None:
        if climb := self._between.climb():
            self._circumstances.climb = climb
            self._circumstances.has_stepped_since = self._executions_then != self.outcome.executions
        self._between = ClimbMeter()

    def _on_step(self, sort: Sort, description: str, may_work: bool = True) -> None:
        if sort < self._sort or not self._is_on:
            return
        if is_counted := sort is self._sort:
            outcome, observer = self.outcome, self._observer
            outcome.executions += 1
            run = outcome.executions - outcome.warmups
            if (run < observer.due_run and time.monotonic() < observer.due_time) or not may_work:
                return
        # The first step of a higher sort waits for our own thread, or it and those after it would go uncounted.
        if self._lock.acquire(blocking=sort > self._sort and self._worker != threading.get_ident()):
            try:
                self._worker = threading.get_ident()
                self._work(sort, description, is_counted)
            except Exception as error:
                if is_from_a_signal(error):
                    raise
                self._give_up(error)
            finally:
                self._worker = None
                self._lock.release()

    def _work(self, sort: Sort, description: str, is_counted: bool) -> None:
        if self._is_on and sort > self._sort:
            self._observer.close()
            earlier = self._circumstances.earlier + earlier_leaks(self.outcome, self._circumstances)
            if self.outcome.history:  # the record may be a snapshot's
                self._headroom.before_run()
            self._begin(sort, description)
            self._circumstances.earlier = earlier
            if sort is Sort.TICK:
                self._sources.close()
        if self._is_on and sort is self._sort:
            self.outcome.executions += not is_counted
            if self.outcome.history is None:
                self._warm_up()
            if (run := self.outcome.executions - self.outcome.warmups) >= 0:
                self._observer.work(run)

    def _warm_up(self) -> None:
        for feature in self._started:
            feature.at_warm_up_step(self._observer.displaced)
        if self.outcome.executions >= self.outcome.warmups:  # before a snapshot sets the process's record
            self._headroom.after_run()
            self.outcome.temporary_bytes = self._headroom.borrowed

    def _give_up(self, error: Exception) -> None:
        if isinstance(error, OverflowError | MemoryError):
            self.outcome.cut_short = "memory ran short for a snapshot of this heap"
        else:
            self._faults.note("the rest of the job", error)
            self.outcome.cut_short = f"leakmagic itself failed, with {class_name(type(error))}"
        self._circumstances.stopped_at = self.outcome.executions
        with self._faults.losing("the rest of the job"):
            self.stop()
            self._publish_now()
