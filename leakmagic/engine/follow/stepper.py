"""The work between two steps of a followed job: reading, taking snapshots, tracing and publishing."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from leakmagic import libraries
from leakmagic.blame.lines import IN_PYTHON, most_telling
from leakmagic.blame.steps import Displaced, StepLines
from leakmagic.counters.arena import in_own_arena
from leakmagic.detect.assessment import measured_growths
from leakmagic.detect.garbage import Garbage
from leakmagic.detect.gauge import Gauge
from leakmagic.detect.growth import Growth
from leakmagic.detect.notable import matters_in_a_job
from leakmagic.detect.trend import Shape
from leakmagic.engine.explanations import Explanations
from leakmagic.engine.feature import Feature
from leakmagic.engine.observer import Observer
from leakmagic.engine.policies.follow import ANNOUNCED_STEPS, TRACED_WINDOW, FollowPolicy, may_go_on
from leakmagic.engine.session import Session
from leakmagic.explain.facts import Facts
from leakmagic.explain.unnamed import describe_unnamed
from leakmagic.heap.names import Names
from leakmagic.heap.region import tier_region
from leakmagic.heap.roots import Tier
from leakmagic.heap.snapshot import Snapshot
from leakmagic.heap.stillness import BusyError, is_in_backward_elsewhere
from leakmagic.runtime.collector import collector_paused
from leakmagic.runtime.faults import Tolerating

_READINGS_PER_SLOW = 16
"""Descriptors, threads and the resident set are read once in so many readings of the other counters."""


class Stepper:
    """Call `work` at each step that has reached `due_run` or `due_time`. Whatever happens, call `close` afterwards."""

    def __init__(
        self,
        session: Session,
        features: Sequence[Feature],
        owner: object,
        displaced: Displaced | None,
        publish: Callable[[], None],
        interval: float,
    ) -> None:
        """What `owner` holds is ours, and not the user's. Reports with no news are `interval` seconds apart."""
        self._session, self._clock, self._counters = session, session.clock, session.counters
        self.displaced, self._publish, self._interval = displaced, publish, interval
        self.observer, now = Observer(session, features, owner), session.clock.now()
        self.explanations, self.policy = Explanations(self.observer), FollowPolicy(now)
        self.levels: Gauge | None = None
        """The bytes in all heaps, for the chart."""
        self.due_run, self.due_time = -math.inf, math.inf
        self._lines, self._gauges = StepLines(self.observer.lines), self.observer.gauges
        self._garbage: dict[int, int] = {}
        """By run, what was waiting for the collector."""
        self._published_at, self._published = now, self._gist()
        self._tracing, self._has_news, self._readings = ExitStack(), False, 0
        self._started, self._own_seconds, self._seconds_per_run = now, 0.0, 0.0

    def close(self) -> None:
        self._lines.stop()

    def finish(self) -> None:
        """The last epoch's store comes after the last step. A job that tidies up at its end has leaked all the same."""
        with self._session.faults.losing("the period of growth"):
            self._gauges.read(self._session.run + 1, rises_only=True)

    def judge(self) -> None:
        """Bring the assessment and the explanations up to date with what was read since the last snapshot."""
        self.observer.update(seconds_per_run=self._seconds_per_run, **self._gauges.evidence())
        self.explanations.restate()

    def work(self, run: int) -> None:
        now, lines = self._clock.now(), self._lines
        if self.observer.history is None:
            self._started, self._own_seconds = now, 0.0
        elif run:
            self._seconds_per_run = (now - self._started - self._own_seconds) / run
            self._read(run, now)
        if lines.is_tracing and lines.has_finished():
            self._has_news = lines.stop()
            self._tracing.close()
            self._plan_tracing(run)
        if not lines.is_tracing:
            is_called_for = any(feature.wants_snapshot for feature in self.observer.features)
            is_due = self._has_news or self.policy.takes_snapshot(run, now, is_called_for)
            if is_due and not is_in_backward_elsewhere(libraries.loaded()):  # a later step will do as well
                with Tolerating(BusyError):
                    self._snapshot(run)
            self._publish_if_due(now)
            if lines.is_tracing:
                if lines.lists_visits:
                    self._tracing.enter_context(self._counters.excluded())
                lines.start()
        self._own_seconds += self._clock.now() - now
        self._plan_next_work(run)

    def _plan_next_work(self, run: int) -> None:
        policy, gauging_run = self.policy, self._gauges.next_run
        self.due_run, self.due_time = policy.next_run(run), policy.counting.opens_at
        if gauging_run > run + 1:
            self.due_run = min(self.due_run, gauging_run)
        else:
            self.due_time = min(self.due_time, policy.gauging.opens_at)
        if self._lines.is_tracing:
            self.due_time = -math.inf

    def _read(self, run: int, now: float) -> None:
        """Readings are charged in processor time, since one wait on a busy machine would use up the budget."""
        policy, started = self.policy, self._clock.busy()
        if now >= policy.counting.opens_at:
            policy.expectation.note(run, self._note_level(run))
            self._readings += 1
            if self._readings % _READINGS_PER_SLOW == 0:
                self._read_slow(is_at_snapshot=False)
            policy.counting.charge(self._clock.busy() - started)
            started = self._clock.busy()
        is_due = run >= self._gauges.next_run and now >= policy.gauging.opens_at
        if self._gauges and (is_due or self._lines.is_tracing):
            has_changed = self._gauges.read(run)
            policy.gauging.charge(self._clock.busy() - started)
            if has_changed:
                in_own_arena(lambda: self._reconsider(run))
        for feature in self.observer.features:
            feature.read_counters(run, is_at_snapshot=False)

    def _reconsider(self, run: int) -> None:
        self.judge()
        self._expect(run)
        self._plan_tracing(run)

    def _note_level(self, run: int) -> int:
        level = self._counters.rough_total()
        self._gauges.note_level(run, level)
        if self.levels is None:
            self.levels = Gauge(run, level)
        elif run > self.levels.points[-1][0]:
            self.levels.add(run, level)
        return level

    def _read_slow(self, is_at_snapshot: bool) -> None:
        known = [growth.source for growth in self.observer.assessment.having(Shape.GROWING)]
        self.policy.expectation.note_slow(self._counters.slow_levels(known), is_at_snapshot)

    def _is_over(self, growth: Growth) -> bool:
        """Return whether it is a leak into a local variable whose function has returned."""
        if growth.shape is not Shape.GROWING or not (observations := self.observer.evidence.observations):
            return False
        if self._gauges.is_read(growth):
            return self._gauges.is_absent(growth)
        return any(map(growth.is_like, observations.returned))

    def _unread(self, growths: Sequence[Growth]) -> list[Growth]:
        return [growth for growth in growths if not self._gauges.is_read(growth)]

    def _expect(self, run: int) -> None:
        assessment = self.observer.assessment
        here = (growth for growth in (*assessment.growths, *assessment.ignored) if not growth.is_in_children)
        growths = [growth for growth in here if not self._is_over(growth)]
        self.policy.expectation.expect(run, growths, self._unread(growths))
        is_rising = any(map(may_go_on, self._unread(measured_growths(self.observer.evidence))))
        self.policy.is_leaking = any(growth.shape is Shape.GROWING for growth in growths) and not is_rising

    def _snapshot(self, run: int) -> None:
        observer, counters, started = self.observer, self._counters, self._clock.now()
        self._note_level(run)
        with collector_paused():
            counters.record_resources(run)
            counters.record_memory(run)
            for feature in observer.features:
                feature.read_counters(run, is_at_snapshot=True)
            with counters.excluded(symmetric=True):
                observer.observe(run, lambda snapshot: self._weigh_garbage(snapshot, run), self._explain_and_aim)
        now, self._has_news = self._clock.now(), False
        self.policy.note_snapshot(run, now, now - started, self._unread(measured_growths(observer.evidence)))
        self._expect(run)
        self.policy.expectation.reset(run, self._note_level(run), observer.assessment.growths)
        self._read_slow(is_at_snapshot=True)
        self._plan_tracing(run)

    def _weigh_garbage(self, snapshot: Snapshot, run: int) -> Garbage:
        assert self.observer.history
        by_device = tier_region(snapshot, Tier.UNCOLLECTED).bytes_by_device()
        self._garbage = {kept: self._garbage[kept] for kept in self.observer.history.runs if kept in self._garbage}
        self._garbage[run] = by_device.total()
        return Garbage(list(self._garbage.items()), dict(by_device))

    def _explain_and_aim(self, names: Names) -> None:
        """Explain what this snapshot shows, and set probes on the growths whose lines are due to be traced."""
        observer, garbage = self.observer, None
        observer.evidence = replace(observer.evidence, seconds_per_run=self._seconds_per_run)
        self.explanations.find_enforced_limits(names)
        if observer.assessment.cycle:
            garbage = Facts("unknown")
            with self._session.faults.losing("the cycle that holds the garbage"):
                garbage = describe_unnamed(names, tier_region(names.snapshot, Tier.UNCOLLECTED), is_garbage=True)
        self.explanations.write(names, garbage)

        run = observer.evidence.measured_runs
        due = [growth for growth in self._untraced() if self._when_to_trace(growth, run) <= run]
        # Counters are traced apart, since tracing in depth would move them.
        if growths := [growth for growth in due if growth.place in IN_PYTHON] or due:
            self.policy.note_tracing(growths, run)
            is_periodic = any(growth.trend.period != 1 or self._gauges.next_rise(growth) for growth in growths)
            self._lines.aim(names, growths, self.displaced, TRACED_WINDOW if is_periodic else 0)

    def _untraced(self) -> list[Growth]:
        observer = self.observer
        heeded = observer.assessment.ignoring(observer.evidence.ignored_causes)
        found = heeded.deciding if heeded.verdict in ("leak", "cycle") else []
        wanted = [growth for growth in found if not self._is_over(growth)]
        # A store that may come once an epoch is traced on suspicion, since the job may have few epochs left.
        rare = (growth for growth in observer.suspects() if self._gauges.next_rise(growth))
        wanted += (growth for growth in rare if growth.shape is Shape.DOUBTFUL and matters_in_a_job(growth))
        unknown = [growth for growth in wanted if growth.source or not self.explanations.has_known_line(growth)]
        traceable = (growth for growth in most_telling(unknown) if not growth.is_out_of_step)
        return [growth for growth in traceable if observer.lines.of(growth).site is None]

    def _when_to_trace(self, growth: Growth, run: int) -> float:
        return self.policy.when_to_trace(growth, self._gauges.next_rise(growth), run)

    def _plan_tracing(self, run: int) -> None:
        self.policy.trace_run = min((self._when_to_trace(growth, run) for growth in self._untraced()), default=math.inf)

    def _gist(self) -> object:
        """Return what a reader would take for news, if it changed."""
        findings = [explanation.finding for explanation in self.explanations.current]
        is_early = self._session.executions < ANNOUNCED_STEPS and bool(findings)
        causes = [(finding.kind, finding.cell_line) for finding in findings]
        return is_early, self.observer.evidence.measured_runs, self.observer.assessment.verdict, causes

    def _publish_if_due(self, now: float) -> None:
        """News is not charged: it may need a new diagram, whose cost would hold the chart still for a minute."""
        is_news = self._gist() != self._published
        if is_news or now >= max(self.policy.publishing.opens_at, self._published_at + self._interval):
            with collector_paused(), self._counters.excluded(symmetric=True):
                self._publish()
            self._published_at, self._published = self._clock.now(), self._gist()
            if not is_news:
                self.policy.publishing.charge(self._published_at - now)
