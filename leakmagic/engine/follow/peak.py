"""The peak of one step of a job. It is measured in the warm-up, which goes on for as long as that takes."""

import threading

from leakmagic.blame.peak import StepPeakTracer
from leakmagic.blame.steps import Displaced
from leakmagic.counters.heights import HeightMeter
from leakmagic.engine.outcome import Outcome
from leakmagic.engine.peak import PeakStudy


class StepPeak:
    """Call `work` at each step of the warm-up. Whatever happens, call `close` afterwards."""

    def __init__(self, outcome: Outcome, meter: HeightMeter, displaced: Displaced | None) -> None:
        self._outcome, self._displaced = outcome, displaced
        self._study = PeakStudy(outcome, meter)
        self._tracer: StepPeakTracer | None = None
        outcome.no_peak = f"that takes {outcome.warmups + 1} steps"

    def work(self) -> None:
        outcome, study = self._outcome, self._study
        if tracer := self._tracer:
            tracer.stop()
            if tracer.thread == threading.get_ident():
                study.end()
            else:
                outcome.no_peak = "each step was on another thread than the last"
            self.close()
        if study.wants_run and outcome.executions >= max(1, outcome.warmups - 1 - study.runs):
            outcome.warmups = max(outcome.warmups, outcome.executions + 1)
            tracer = StepPeakTracer(
                outcome.target.is_top, outcome.faults, (), self._displaced, in_libraries=True, lists_visits=False
            )
            if study.begin(tracer):
                self._tracer = tracer
                tracer.__enter__()

    def close(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer:
            tracer.stop()
        self._study.close()
