"""The reasons, the notes and the forecast in the report of a followed job."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from leakmagic.counters import malloc, private
from leakmagic.detect import thresholds as limits
from leakmagic.detect.evidence import Ending, Evidence
from leakmagic.detect.ledger import BLOCKS, MALLOC, RESIDENT
from leakmagic.detect.trend import Shape
from leakmagic.detect.verdict import Decision, Doubt, decide
from leakmagic.engine.follow.stepper import Stepper
from leakmagic.engine.policies.follow import ANNOUNCED_STEPS, QUIET_SPACING
from leakmagic.engine.reporting import ignoring_note
from leakmagic.engine.session import Session
from leakmagic.report import Report, Series
from leakmagic.units import plural, spell_bytes, spell_seconds

_FARTHEST_FORECAST = 365 * 24 * 3600


@dataclass
class JobNotes:
    """Collects what happened during a job besides the measurements, and words it."""

    _session: Session
    _stepper: Stepper
    step: str
    """What a step is, in words."""
    earlier: tuple[str, ...] = ()
    """Notes on what grew while another kind of step was counted."""
    is_over: bool = False
    ended_by: str = ""
    """The class of the job's exception."""
    cut_short: str = ""
    stopped_at: int = 0
    """Why following stopped before the job did, and at which step."""
    climb: int = 0
    module: str = ""
    has_stepped_since: bool = False
    """Memory climbed by so much in calls of that module, with no optimizer step between them."""

    def ending(self) -> Ending:
        return Ending(
            is_cut_short=bool(self.cut_short),
            late_rise=self._stepper.policy.expectation.excess,
            rose_between_steps=bool(self.climb) and not self.has_stepped_since,
        )

    def leaks_so_far(self) -> Iterator[str]:
        """Yield notes for when another kind of step takes over. What grows by the second is a dataset being read."""
        session = self._session
        if session.unit == "second" or session.executions < ANNOUNCED_STEPS or decide(self._evidence).verdict != "leak":
            return
        for explanation in self._stepper.explanations.listed:
            if (finding := explanation.finding).bytes_per_run >= limits.MINOR_BYTES:
                yield (
                    f"Before that, {finding.path or 'native memory'} grew by {spell_bytes(finding.bytes_per_run)} for "
                    f"each of {session.executions:,} steps, which were each {self.step}."
                )

    def reason(self, doubt: Doubt) -> str:
        session = self._session
        if doubt is Doubt.CUT_SHORT:
            steps = plural(session.executions, session.unit)
            return f"following stopped after {steps}, since {self.cut_short}; the job went on"
        if doubt is Doubt.TOO_FEW_RUNS:
            return self._too_few()
        if doubt is Doubt.ROSE_BETWEEN_STEPS:
            return f"training shows no leak, but {self._climb()}"
        if doubt is Doubt.ROSE_LATE:
            rise, last = spell_bytes(self._evidence.ending.late_rise), session.warmups + self._evidence.measured_runs
            return (
                f"memory rose by {rise} after the last snapshot, at {session.unit} {last:,}; a longer job will tell why"
            )
        return "memory rose, but seldom, unevenly or ever more slowly, as a cache may; a longer job will tell"

    def notes(self, decision: Decision) -> Iterator[str]:
        unit, is_leak = self._session.unit, decision.verdict == "leak"
        if unit == "step":
            yield f"Each step was {self.step}. Nothing was repeated."
        else:
            yield "Growth is given by the second, since no step was named or found."
        yield from self.earlier
        if self.stopped_at and is_leak:
            yield f"Following stopped at {unit} {self.stopped_at:,}, since {self.cut_short}."
        if self.ended_by:
            yield f"The job ended with {self.ended_by}. This is the evidence up to then."
        if self.climb and (self.has_stepped_since or is_leak):
            yield f"Besides, {self._climb()}."
        if is_leak:
            if doubtful := self._uncounted():
                rise = spell_bytes(doubtful)
                yield f"Other memory has risen by {rise}, but not yet steadily. It is not counted here."
            yield "A cache with a higher limit, or a list that is emptied later, would look the same."
            if any(growth.source in (MALLOC, BLOCKS, RESIDENT) for growth in decision.growths):
                yield "For the C function or the lost reference behind native growth, give one step to leakmagic.check."
            yield from ignoring_note(self._stepper.explanations.listed, self._session.target)
        elif not decision.doubt:
            yield self._sensitivity()

    def complete(self, report: Report, decision: Decision) -> Report:
        series, levels = report._series, self._stepper.levels.points if self._stepper.levels else ()
        if len(levels) > 1:
            executions = tuple(self._session.warmups + run for run, _ in levels)
            all_heaps = Series("all heaps", "bytes", executions, tuple(level - levels[0][1] for _, level in levels))
            series = (all_heaps, *series)
        is_whole = decision.doubt is Doubt.UNSTEADY or not (decision.doubt or self.cut_short or self._uncounted())
        return replace(
            report,
            _series=series,
            _forecast=_forecast(report, self._evidence),
            _is_finished=is_whole,
            _is_live=not self.is_over and not self.stopped_at,
        )

    @property
    def _evidence(self) -> Evidence:
        return self._stepper.observer.evidence

    def _too_few(self) -> str:
        session, so_far = self._session, "" if self.is_over else " so far"
        steps = plural(session.executions, session.unit)
        least = plural(session.warmups + limits.USUAL_RUNS, session.unit)
        if session.unit == "second":
            return f"no optimizer stepped and no module was called in {steps}{so_far}; name a step, or run for {least}"
        if not session.executions:
            return f"the step, {self.step}, was not reached{so_far}; check its name, and that this process runs it"
        return f"{steps}{so_far} are too few to tell; it takes {least}"

    def _uncounted(self) -> int:
        """Return the bytes that have risen beside a leak, but are in doubt; 0 if they are few."""
        doubtful = self._stepper.observer.assessment.having(Shape.DOUBTFUL)
        size = sum(growth.height for growth in doubtful if growth.by_device)
        return size if size >= limits.STEP_BYTES else 0

    def _climb(self) -> str:
        return (
            f"memory climbed by {spell_bytes(self.climb)} or more over calls of {self.module} with no "
            f"optimizer step between them; to see why, name {self.module}.forward as the step"
        )

    def _sensitivity(self) -> str:
        """Return what a quiet job could have hidden. A container that gains once is read from the next snapshot on."""
        unit, last = self._session.unit, self._evidence.measured_runs
        period = last // QUIET_SPACING
        rhythm = f"every {period:,} {unit}s, or more often" if period > 1 else f"per {unit}"
        blind, coarse = spell_bytes(self._stepper.policy.expectation.blind_bytes), spell_bytes(limits.LARGE_BYTES)
        missed = f"Growth that is irregular or late could be missed up to {blind} in all"
        if malloc.is_exact():
            missed = f"Growth that is irregular, late or native could be missed up to {blind} in all"
            missed += f", or {coarse} outside malloc" if private.private_bytes() else ", or any amount outside malloc"
        elif malloc.quality().is_coarse:
            missed += f", and native growth up to {coarse}, besides what fits in the pages that each snapshot frees"
        return (
            f"Snapshots up to {unit} {self._session.warmups + last:,} would have shown one more entry in a container "
            f"of yours {rhythm}. The counters were read to the end. {missed}."
        )


def earlier_report(report: Report, error: Exception) -> Report:
    """Return the last report that could be made, marked as such, for when this error prevents a new one."""
    reason = f"leakmagic itself failed, with {type(error).__name__}; this is not your code's fault"
    if report.verdict == "leak":
        return replace(report, _notes=(f"This is an earlier report, since {reason}.", *report._notes[1:]))
    return replace(report, verdict="inconclusive", _reason=reason, _is_finished=False)


def _forecast(report: Report, evidence: Evidence) -> str:
    """Return when the memory will run out, on the device that fills first."""
    if report.verdict != "leak":
        return ""
    free, seconds_per_run = evidence.free_bytes, evidence.seconds_per_run
    left = {
        device: free[device] / size for device, size in report.bytes_by_device.items() if size > 0 and device in free
    }
    device = min(left, key=left.__getitem__, default="")
    if not device or left[device] * seconds_per_run > _FARTHEST_FORECAST:
        return ""
    where = "" if device == "cpu" else f" on {device}"
    steps = "" if report._run_unit == "second" else f"{plural(float(f'{left[device]:.2g}'), 'more step')}, "
    time = spell_seconds(left[device] * seconds_per_run)
    return f"At this rate the {spell_bytes(free[device])} that is free{where} lasts for {steps}about {time}."
