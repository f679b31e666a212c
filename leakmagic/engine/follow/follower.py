"""Decides what a step is, passes the steps on, and keeps our own failures from the job."""

import enum
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import CodeType

from leakmagic.counters import headroom
from leakmagic.counters.arena import in_own_arena
from leakmagic.counters.climb import ClimbMeter
from leakmagic.counters.sources import Counters
from leakmagic.engine.explanations import Explanations
from leakmagic.engine.feature import Feature
from leakmagic.engine.follow.notes import JobNotes, earlier_report
from leakmagic.engine.follow.stepper import Stepper
from leakmagic.engine.reporting import build_report
from leakmagic.engine.session import DEFAULT_WARMUP, Session
from leakmagic.report import Report
from leakmagic.runtime import clock
from leakmagic.runtime.classes import class_name
from leakmagic.runtime.faults import pass_on_if_the_jobs
from leakmagic.runtime.pause import while_paused
from leakmagic.runtime.signals import signals_deferred
from leakmagic.runtime.tracing import is_another_tools
from leakmagic.steps.named_step import NamedStep
from leakmagic.steps.seconds import Seconds
from leakmagic.steps.target import Target
from leakmagic.steps.training import TrainingSteps

_MODULE_WARMUP = 4
"""Before its first optimizer step a job often checks or accumulates a few batches, which are not worth a snapshot."""


class StepKind(enum.IntEnum):
    """A higher kind takes over as soon as it is seen, and following starts afresh."""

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
        """Raises ValueError or TypeError for a step that cannot be watched. See `Stepper` for `interval`."""
        self._session = Session(target, clock.system, "second", DEFAULT_WARMUP, ignore)
        self._publish, self._interval, self._faults = publish, interval, self._session.faults
        self._unstarted, self._features = features, list[Feature]()
        self._named = None if step is None else NamedStep(step, self._on_named, target, self._faults)
        self._training = TrainingSteps(self._on_iteration, self._on_module_call, self._faults)
        self._seconds = Seconds(self._on_second)
        self._lock, self._sources = threading.Lock(), ExitStack()
        self._working_thread: int | None = None
        self._is_on, self._executions_a_second_ago = False, 0
        self._between_steps, self._headroom = ClimbMeter(), headroom.Headroom()
        self._headroom.before_run()
        if self._named:
            self._begin(StepKind.NAMED, self._named.description)
        else:
            self._begin(StepKind.SECOND, "one second")
        self._report = self._new_report()

    @property
    def explanations(self) -> Explanations:
        return self._stepper.explanations

    @property
    def report(self) -> Report:
        """The report so far. While we are at work on another thread, it is the last one that was made."""
        if self._is_on:
            self._take_turn(self._refresh_report, False)
        return self._report

    def prepared(self, code: CodeType) -> CodeType:
        """Return the code to run in place of a script's or a cell's."""
        return self._named.prepared(code) if self._named else code

    def start(self) -> None:
        self._is_on = True
        for feature in self._unstarted:
            with self._faults.losing("a part of the report"):
                feature.start(self._session)
                self._features.append(feature)
        sources: list[NamedStep | TrainingSteps | Seconds] = [self._training, self._seconds]
        for source in [self._named] if self._named else sources:
            self._sources.callback(source.stop)
            source.start()

    def stop(self) -> None:
        """Take all our hooks off. This works in a forked child too, where the lock may be held for good."""
        self._is_on = False
        with ExitStack() as last:
            for feature in self._features:
                last.callback(feature.close)
            last.callback(self._sources.close)
            last.callback(self._stepper.close)
            for feature in self._features:
                feature.stop()

    def finish(self, error: BaseException | None, is_reported: bool) -> Report:
        """Stop, and return the last report. `error` ended the job; `is_reported` says that a report follows it."""
        self._is_on = False
        with self._lock:
            self.stop()
            self._notes.is_over = True
            if error is not None:
                self._notes.ended_by = class_name(type(error))
                for feature in self._features:
                    feature.on_error(error, is_reported)
            self._stepper.finish()
            self._note_climb_between_steps()
            self._refresh_report()
            return self._report

    def tick(self) -> None:
        self._on_step(StepKind.TICK, "a call of tick()")

    def _begin(self, kind: StepKind, description: str) -> None:
        session = self._session
        session.unit = "second" if kind is StepKind.SECOND else "step"
        session.warmups = _MODULE_WARMUP if kind is StepKind.MODULE_CALL else DEFAULT_WARMUP
        session.executions, session.temporary_bytes, session.counters = 0, 0, Counters(is_followed=True)
        displaced = self._named if kind is StepKind.NAMED else None
        self._stepper = Stepper(session, self._features, self, displaced, self._publish_now, self._interval)
        self._kind, self._notes = kind, JobNotes(session, self._stepper, description)
        for feature in self._features:
            feature.restart()

    def _new_report(self) -> Report:
        observer = self._stepper.observer
        if not self._notes.cut_short:
            self._stepper.judge()
        observer.evidence = replace(observer.evidence, ending=self._notes.ending())
        return build_report(observer, self._stepper.explanations, self._notes)

    def _refresh_report(self) -> None:
        try:
            observer = self._stepper.observer
            if observer.assessment.rising:  # for the forecast. A device is asked on the job's thread
                observer.evidence = replace(observer.evidence, free_bytes=headroom.free_bytes())
            self._report = in_own_arena(self._new_report)
        except Exception as error:
            self._faults.note("the latest report", error)
            self._report = earlier_report(self._report, error)

    def _publish_now(self) -> None:
        self._refresh_report()
        self._publish(self._report)

    def _on_named(self) -> None:
        self._on_step(StepKind.NAMED, "")

    def _on_iteration(self) -> None:
        self._on_step(StepKind.ITERATION, "one training iteration")

    def _on_module_call(self, name: str) -> None:
        if self._kind is StepKind.ITERATION:
            self._between_steps.tick()
            self._notes.module = name
        else:
            self._on_step(StepKind.MODULE_CALL, f"a call of the outermost module, {name}")

    def _on_second(self, may_work: bool) -> None:
        """In training, a second with no iteration may belong to an evaluation, whose module calls we then watch."""
        if self._kind is StepKind.ITERATION and self._executions_a_second_ago == self._session.executions:
            self._training.resume_module_calls()
        elif self._kind is StepKind.ITERATION:
            self._note_climb_between_steps()
            self._notes.has_stepped_since = True
        self._executions_a_second_ago = self._session.executions
        self._on_step(StepKind.SECOND, "", may_work)

    def _note_climb_between_steps(self) -> None:
        if climb := self._between_steps.climb():
            self._notes.climb = climb
            self._notes.has_stepped_since = self._executions_a_second_ago != self._session.executions
        self._between_steps = ClimbMeter()

    def _on_step(self, kind: StepKind, description: str, may_work: bool = True) -> None:
        if kind < self._kind or not self._is_on:
            return
        if is_counted := kind is self._kind:
            session, stepper = self._session, self._stepper
            session.executions += 1
            if not may_work or (session.run < stepper.due_run and session.clock.now() < stepper.due_time):
                return
        # The first step of a higher kind waits for the thread that is at work, or it and the next would go uncounted.
        waits = kind > self._kind and self._working_thread != threading.get_ident()
        is_warming_up = kind > self._kind or self._stepper.observer.history is None
        has_own_runs = is_warming_up and any(feature.most_runs for feature in self._features)
        may_start_memray = has_own_runs and not is_another_tools(sys.getprofile())
        try:
            self._take_turn(partial(self._work_or_give_up, kind, description, is_counted), waits, not may_start_memray)
        except RecursionError as error:  # the job is at its limit, and the step is left out
            pass_on_if_the_jobs(error)

    @signals_deferred
    def _take_turn(self, work: Callable[[], None], waits: bool, hides: bool = True) -> None:
        """Do the work once no other thread is at work or, unless it `waits`, not at all."""
        if self._lock.acquire(waits):
            try:
                self._working_thread = threading.get_ident()
                while_paused(work, hides)
            finally:
                self._working_thread = None
                self._lock.release()

    def _work_or_give_up(self, kind: StepKind, description: str, is_counted: bool) -> None:
        try:
            self._work(kind, description, is_counted)
        except Exception as error:
            pass_on_if_the_jobs(error)
            self._give_up(error)

    def _work(self, kind: StepKind, description: str, is_counted: bool) -> None:
        if self._is_on and kind > self._kind:
            self._change_kind(kind, description)
        if self._is_on and kind is self._kind:
            if not is_counted:
                self._session.executions += 1
            if self._stepper.observer.history is None:
                self._warm_up()
            elif (run := self._session.run) >= 0:
                self._stepper.work(run)

    def _change_kind(self, kind: StepKind, description: str) -> None:
        self._stepper.close()
        earlier = (*self._notes.earlier, *self._notes.leaks_so_far())
        if self._stepper.observer.history:  # the process's peak so far may be a snapshot's
            self._headroom.before_run()
        self._begin(kind, description)
        self._notes.earlier = earlier
        if kind is StepKind.TICK:
            self._sources.close()

    def _warm_up(self) -> None:
        for feature in self._features:
            feature.at_warm_up_step(self._stepper.displaced)
        if (run := self._session.run) >= 0:
            self._headroom.after_run()  # before a snapshot sets the process's peak
            self._session.temporary_bytes = self._headroom.borrowed
            # The first snapshot is run 0, though other threads' steps, or their backward passes, may have put it off.
            self._session.warmups += run
            self._stepper.work(0)

    def _give_up(self, error: Exception) -> None:
        if isinstance(error, OverflowError | MemoryError):
            self._notes.cut_short = "memory ran short for a snapshot of this heap"
        else:
            self._faults.note("the rest of the job", error)
            self._notes.cut_short = f"leakmagic itself failed, with {class_name(type(error))}"
        self._notes.stopped_at = self._session.executions
        with self._faults.losing("the rest of the job"):
            self.stop()
            self._publish_now()
