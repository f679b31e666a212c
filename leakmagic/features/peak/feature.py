"""Connects the peak to a check that repeats, and to a followed job."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from leakmagic.blame.steps import Displaced
from leakmagic.blame.trace import Tracer
from leakmagic.engine.feature import Feature
from leakmagic.engine.session import Session
from leakmagic.features.peak import thresholds as limits
from leakmagic.features.peak.heights import HeightMeter
from leakmagic.features.peak.study import PeakStudy
from leakmagic.report import Report
from leakmagic.runtime.collector import Collector
from leakmagic.units import spell_bytes


class PeakFeature(Feature):
    """Measures the peak in runs of its own. In a followed job those are warm-up steps."""

    fewest_runs, most_runs = limits.FEWEST_RUNS, limits.MOST_RUNS
    stage = "finding the peak"

    def start(self, session: Session) -> None:
        super().start(session)
        self._meter = HeightMeter()
        self._tracer: Tracer | None = None
        self._study = PeakStudy(session, self._meter)
        self._why_not = ""

    def restart(self) -> None:
        self.stop()
        self._study, self._why_not = PeakStudy(self.session, self._meter), ""

    def stop(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer:
            tracer.stop()
        self._study.close()

    @property
    def wants_run(self) -> bool:
        return self._study.wants_run and self.session.unit != "second"

    @contextmanager
    def own_run(self) -> Iterator[Tracer | None]:
        Collector().collect()  # or earlier garbage could go in the middle of the run, and lower it
        with closing(self._study):
            yield self._study.begin()
            self._study.end()

    def at_warm_up_step(self, displaced: Displaced | None) -> None:
        session, study = self.session, self._study
        if tracer := self._tracer:
            tracer.stop()
            if tracer.thread == threading.get_ident():
                study.end()
            else:
                self._why_not = "each step was on another thread than the last"
            self.stop()
        if self.wants_run and session.executions >= max(1, session.warmups - 1 - study.runs):
            session.warmups = max(session.warmups, session.executions + 1)
            if tracer := study.begin(is_mid_run=True, displaced=displaced):
                self._tracer = tracer
                tracer.__enter__()

    def amend(self, report: Report) -> Report:
        if peak := report.peak or self._study.peak:
            return replace(report, peak=peak)
        return replace(report, _notes=(*report._notes, f"The peak was not measured: {self._reason()}."))

    def _reason(self) -> str:
        if self.session.unit == "second":
            return "that takes a step, and none was named or found"
        if self.session.unit == "step":
            return self._why_not or f"that takes {self.session.warmups + 1} steps"
        return "the check ended before that"


class PeakHint(Feature):
    """Points to the peak from a quiet report, if a run took much memory and gave it back."""

    def amend(self, report: Report) -> Report:
        session = self.session
        if report.peak or report.verdict not in ("clean", "bounded") or session.temporary_bytes < limits.WORTH_A_HINT:
            return report
        option = "--peak" if session.target.noun in ("cell", "script") else "peak=True"
        note = (
            f"The {session.target.noun} took about {spell_bytes(session.temporary_bytes)} that it gave back. "
            f"If you run out of memory, {option} shows the highest point, and what is alive there."
        )
        return replace(report, _notes=(*report._notes, note))
