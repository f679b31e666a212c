"""What is done at the steps of one sort: reading, taking snapshots, tracing and publishing, each within its budget."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from leakmagic import libraries
from leakmagic.blame.lines import IN_PYTHON
from leakmagic.blame.steps import Displaced
from leakmagic.detect import thresholds as limits
from leakmagic.detect.course import Envelope
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.trend import Shape
from leakmagic.engine.follow.expectation import Expectation
from leakmagic.engine.follow.pace import Budget, Pace
from leakmagic.engine.follow.survey import Survey
from leakmagic.engine.outcome import Outcome
from leakmagic.features.workers.pace import WorkerPace
from leakmagic.heap.names import Names
from leakmagic.runtime.collector import collector_paused
from leakmagic.runtime.frames import running_stacks

_READINGS_PER_SLOW = 16
_FREE_TRIES, _MOST_TRIES = 2, 6
_LEAD, _WINDOW = 2, 8
"""Tracing starts so many steps before a periodic store is due, and lasts for so many."""


class Observer:
    """Call `work` at each step that has reached `due_run` or `due_time`. Whatever happens, call `close` afterwards."""

    def __init__(self, outcome: Outcome, owner: object, publish: Callable[[], None], interval: float) -> None:
        """What `owner` holds is ours, and not the user's. Reports with no news are `interval` seconds apart."""
        self.outcome, self._publish, self._interval = outcome, publish, interval
        self._survey, now = Survey(outcome, owner), time.monotonic()
        self._pace, self.expectation, self.levels = Pace(now), Expectation(), Envelope()
        self._workers = WorkerPace(self._survey.counters, self._survey.children, now)
        self._counting = Budget(now, limits.COUNTING_SHARE, limits.SPARE_COUNTING_SECONDS)
        self._gauging = Budget(now, limits.GAUGING_SHARE, limits.SPARE_GAUGING_SECONDS)
        self._publishing = Budget(now, limits.PUBLISHING_SHARE, limits.SPARE_PUBLISHING_SECONDS)
        self._published_at, self._published = now, self._gist()
        self._tries: list[tuple[Growth, int]] = []
        """Each with the run in which it was traced."""
        self._tracing, self._has_news, self._readings = ExitStack(), False, 0
        self._trace_run = self.due_time = math.inf
        self.due_run: float = 0
        self.displaced: Displaced | None = None
        self._started, self._own_seconds = now, 0.0
        self.seconds_per_run = 0.0

    def close(self) -> None:
        self._survey.step_lines.stop()

    def finish(self) -> None:
        """The last epoch's store comes after the last step. A job that tidies up at its end has leaked all the same."""
        with self.outcome.faults.losing("the period of growth"):
            self._survey.gauges.read(self.outcome.executions - self.outcome.warmups + 1, rises_only=True)

    def judge(self) -> None:
        self._survey.judge()

    def work(self, run: int) -> None:
        now, lines = time.monotonic(), self._survey.step_lines
        if self.outcome.history is None:
            self._started, self._own_seconds = now, 0.0
        elif run:
            self.seconds_per_run = (now - self._started - self._own_seconds) / run
            self._read(run, now)
            self._workers.read(run, now)
        if lines.is_tracing and lines.has_finished():
            self._has_news = lines.stop()
            self._tracing.close()
            self._plan_tracing(run)
        if not lines.is_tracing:
            if self._wants_snapshot(run, now) and not _is_in_backward_elsewhere():
                self._snapshot(run)
            self._publish_if_due()
            if lines.is_tracing:
                if lines.lists_visits:
                    self._tracing.enter_context(self._survey.counters.excluded())
                lines.start()
        self._own_seconds += time.monotonic() - now
        gauging_run = self._survey.gauges.next_run
        gauging = self._gauging.opens_at if gauging_run <= run + 1 else math.inf
        self.due_time = 0 if lines.is_tracing else min(self._counting.opens_at, gauging)
        runs = self._pace.next_run, self._trace_run, gauging_run if gauging_run > run + 1 else math.inf
        self.due_run = min((one for one in runs if one > run), default=math.inf)

    def _wants_snapshot(self, run: int, now: float) -> bool:
        """The first few attempts to find a line are made whatever they cost."""
        is_to_trace = run >= self._trace_run
        is_owed = self._has_news or (is_to_trace and len(self._tries) < _FREE_TRIES)
        is_called_for = is_to_trace or self.expectation.is_unmet or self._workers.calls_for_snapshot
        return is_owed or self._pace.is_due(run, now, is_called_for)

    def _read(self, run: int, now: float) -> None:
        """It is charged in processor time, since on a busy machine one wait would use up a short job's budget."""
        survey, started = self._survey, time.thread_time()
        if now >= self._counting.opens_at:
            level = survey.counters.rough_total()
            for note in (self.expectation.note, self.levels.add, survey.gauges.note_level):
                note(run, level)
            self._readings += 1
            if self._readings % _READINGS_PER_SLOW == 0:
                self._read_slow(is_at_snapshot=False)
            self._counting.charge(time.thread_time() - started)
            started = time.thread_time()
        is_due = run >= survey.gauges.next_run and now >= self._gauging.opens_at
        if survey.gauges and (is_due or survey.step_lines.is_tracing):
            has_changed = survey.gauges.read(run)
            self._gauging.charge(time.thread_time() - started)
            if has_changed:
                survey.judge()
                self._expect(run)
                self._plan_tracing(run)

    def _read_slow(self, is_at_snapshot: bool) -> None:
        known = [one.source for one in self.outcome.assessment.having(Shape.GROWING)]
        self.expectation.note_slow(self._survey.counters.slow_levels(known), is_at_snapshot)

    def _expect(self, run: int) -> None:
        assessment = self.outcome.assessment
        growths = [one for one in (*assessment.growths, *assessment.ignored) if not self._survey.is_over(one)]
        growths = [one for one in growths if not (one.source and one.source.is_childs)]
        unread = [one for one in growths if not self._survey.gauges.course(one)]
        self.expectation.expect(run, growths, unread)
        self._pace.is_leaking = any(one.shape is Shape.GROWING for one in growths) and not self._survey.is_rising

    def _snapshot(self, run: int) -> None:
        survey, started = self._survey, time.monotonic()
        with collector_paused() as since:
            survey.snapshot(run, since, lambda names: self._aim(names, run))
        now, self._has_news = time.monotonic(), False
        self._pace.note_snapshot(run, now, now - started, survey.is_rising, survey.is_in_doubt)
        self._workers.note_snapshot(run)
        self._expect(run)
        self.expectation.reset(run, level := survey.counters.rough_total(), self.outcome.assessment.growths)
        self._read_slow(is_at_snapshot=True)
        self.levels.add(run, level)
        self._plan_tracing(run)

    def _when_to_trace(self, growth: Growth, run: int) -> float:
        """Ever more rarely, if it was tried in vain. What has no probe is traced once."""
        tries = [at for known, at in self._tries if known.is_like(growth)]
        if len(tries) >= (1 if growth.place in (Place.UNNAMED, Place.GARBAGE) else _MOST_TRIES):
            return math.inf
        if (due := self._survey.gauges.next_rise(growth)) and due - _LEAD > max(tries, default=0):
            return due - _LEAD
        return 2 * tries[-1] + _LEAD if tries else run

    def _plan_tracing(self, run: int) -> None:
        self._trace_run = min((self._when_to_trace(one, run) for one in self._survey.untraced()), default=math.inf)

    def _aim(self, names: Names, run: int) -> None:
        due = [one for one in self._survey.untraced() if self._when_to_trace(one, run) <= run]
        # Counters are traced apart, since tracing in depth would move them.
        if growths := [one for one in due if one.place in IN_PYTHON] or due:
            self._tries += ((one, run) for one in growths)
            steps = (
                _WINDOW if any(one.trend.period != 1 or self._survey.gauges.next_rise(one) for one in growths) else 0
            )
            self._survey.step_lines.aim(names, growths, self.displaced, steps)

    def _gist(self) -> object:
        findings = (one.finding for one in self.outcome.explained)
        is_early = self.outcome.executions < limits.ANNOUNCED_STEPS and bool(self.outcome.explained)
        causes = [(one.kind, one.cell_line) for one in findings]
        return is_early, self.outcome.measured_runs, self.outcome.assessment.judge()[0], causes

    def _publish_if_due(self) -> None:
        """News is not charged: it may need a new diagram, whose cost would hold the chart still for a minute."""
        now, gist = time.monotonic(), self._gist()
        is_news = gist != self._published
        if is_news or now >= max(self._publishing.opens_at, self._published_at + self._interval):
            with collector_paused(), self._survey.counters.excluded(symmetric=True):
                self._publish()
            self._published_at, self._published = time.monotonic(), gist
            self._publishing.charge(0 if is_news else self._published_at - now)


def _is_in_backward_elsewhere() -> bool:
    """Another thread would free the tensors that a graph has saved while we read them."""
    tops = [stack[0].frame.f_code for thread, stack in running_stacks() if stack and thread != threading.get_ident()]
    return any(adapter.frees_graphs(code) for adapter in libraries.loaded() for code in tops)
