"""The report of a job that is being followed, at any moment."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from leakmagic.counters import headroom, malloc, private
from leakmagic.detect import thresholds as limits
from leakmagic.detect.ledger import BLOCKS, MALLOC, RESIDENT
from leakmagic.detect.trend import Shape
from leakmagic.engine.follow.observer import Observer
from leakmagic.engine.outcome import Outcome
from leakmagic.engine.reporting import assemble, ignoring_note, measuring_notes
from leakmagic.report import Report, Series
from leakmagic.units import plural, spell_bytes, spell_seconds

_FARTHEST_FORECAST = 365 * 24 * 3600


@dataclass
class Circumstances:
    """What the report must tell besides the measurements."""

    step: str
    is_over: bool = False
    ended_by: str = ""
    """The class of the job's exception."""
    stopped_at: int = 0
    """The step at which following stopped before the job did."""
    earlier: tuple[str, ...] = ()
    """What grew while another sort of step was counted."""
    climb: int = 0
    module: str = ""
    has_stepped_since: bool = False
    """Memory climbed by so much in calls of that module, with no optimizer step between them."""

    def failed(self, report: Report, error: Exception) -> Report:
        """An earlier report, for want of a new one."""
        reason = f"leakmagic itself failed, with {type(error).__name__}; this is not your code's fault"
        if report.verdict == "leak":
            return replace(report, _notes=(f"This is an earlier report, since {reason}.", *report._notes[1:]))
        return replace(report, verdict="inconclusive", _reason=reason, _is_finished=False)


def earlier_leaks(outcome: Outcome, circumstances: Circumstances) -> tuple[str, ...]:
    """Notes for when a higher sort of step takes over. What grows by the second until then is a dataset being read."""
    if outcome.unit == "second" or outcome.executions < limits.ANNOUNCED_STEPS or outcome.heeded().judge()[0] != "leak":
        return ()
    findings = (one.finding for one in outcome.listed() if one.finding.bytes_per_run >= limits.MINOR_BYTES)
    return tuple(
        f"Before that, {one.path or 'native memory'} grew by {spell_bytes(one.bytes_per_run)} for each of "
        f"{outcome.executions:,} steps, which were each {circumstances.step}."
        for one in findings
    )


def followed_report(observer: Observer, circumstances: Circumstances) -> Report:
    outcome = observer.outcome
    verdict = outcome.heeded().judge()[0]
    reason = "" if verdict == "leak" else _reason(observer, circumstances, verdict == "inconclusive")
    report = assemble(outcome, reason)
    levels = observer.levels.points()
    series = list(report._series)
    if len(levels) > 1:
        executions = tuple(outcome.warmups + run for run, _ in levels)
        series.insert(0, Series("all heaps", "bytes", executions, tuple(level - levels[0][1] for _, level in levels)))
    is_doubt_alone = verdict == "inconclusive" and outcome.measured_runs >= limits.USUAL_RUNS and not outcome.cut_short
    return replace(
        report,
        _series=tuple(series),
        _notes=tuple(_notes(observer, circumstances, report)),
        _forecast=_forecast(report, observer.seconds_per_run),
        _is_finished=not outcome.cut_short and (is_doubt_alone if reason else not _uncounted(outcome)),
        _is_live=not circumstances.is_over and not circumstances.stopped_at,
    )


def _reason(observer: Observer, circumstances: Circumstances, is_in_doubt: bool) -> str:
    outcome = observer.outcome
    steps, so_far = plural(outcome.executions, outcome.unit), "" if circumstances.is_over else " so far"
    if outcome.cut_short:
        return f"following stopped after {steps}, since {outcome.cut_short}; the job was not affected"
    if not outcome.executions and outcome.unit == "step":
        return f"the step, {circumstances.step}, was not reached{so_far}; check its name, and that this process runs it"
    if outcome.measured_runs < limits.USUAL_RUNS:
        least = plural(outcome.warmups + limits.USUAL_RUNS, outcome.unit)
        if outcome.unit == "second":
            return f"no optimizer stepped and no module was called in {steps}{so_far}; name a step, or run for {least}"
        return f"{steps}{so_far} are too few to tell; it takes {least}"
    if is_in_doubt:
        return "memory rose, but seldom, unevenly or ever more slowly, as a cache may; a longer job will tell"
    if circumstances.climb and not circumstances.has_stepped_since:
        return f"training shows no leak, but {_climb(circumstances)}"
    if observer.expectation.excess >= limits.IRREGULAR_BYTES:
        rise, last = spell_bytes(observer.expectation.excess), outcome.warmups + outcome.measured_runs
        return f"memory rose by {rise} after the last snapshot, at {outcome.unit} {last:,}; a longer job will tell why"
    return ""


def _uncounted(outcome: Outcome) -> int:
    """What has risen beside a leak, but is in doubt; 0 if that is little."""
    size = sum(one.height for one in outcome.assessment.having(Shape.DOUBTFUL) if one.by_device)
    return size if size >= limits.IRREGULAR_BYTES else 0


def _climb(circumstances: Circumstances) -> str:
    return (
        f"memory climbed by {spell_bytes(circumstances.climb)} or more over calls of {circumstances.module} with no "
        f"optimizer step between them; to see why, name {circumstances.module}.forward as the step"
    )


def _notes(observer: Observer, circumstances: Circumstances, report: Report) -> Iterator[str]:
    outcome, unit = observer.outcome, observer.outcome.unit
    if unit == "step":
        yield f"Each step was {circumstances.step}. Nothing was repeated."
    else:
        yield "Growth is given by the second, since no step was named or found."
    yield from circumstances.earlier
    if circumstances.stopped_at and report.verdict == "leak":
        yield f"Following stopped at {unit} {circumstances.stopped_at:,}, since {outcome.cut_short}."
    if circumstances.ended_by:
        yield f"The job ended with {circumstances.ended_by}. This is the evidence up to then."
    if circumstances.climb and (circumstances.has_stepped_since or report.verdict == "leak"):
        yield f"Besides, {_climb(circumstances)}."
    if report.verdict == "leak":
        if doubtful := _uncounted(outcome):
            yield f"Other memory has risen by {spell_bytes(doubtful)}, but not yet steadily. It is not counted here."
        yield "A cache with a higher limit, or a list that is emptied later, would look the same."
        if any(one.source in (MALLOC, BLOCKS, RESIDENT) for one in outcome.heeded().judge()[1]):
            yield "For the C function or the lost reference behind native growth, give one step to leakmagic.check."
        yield from ignoring_note(outcome)
    elif report.verdict != "inconclusive":
        yield _sensitivity(outcome, observer.expectation.blind_bytes)
    yield from measuring_notes(outcome, report.verdict)


def _sensitivity(outcome: Outcome, blind_bytes: int) -> str:
    """What a quiet job could have hidden. A container that gains once is read at each step from the next snapshot."""
    unit, last = outcome.unit, outcome.measured_runs
    period = last // limits.QUIET_SPACING
    rhythm = f"every {period:,} {unit}s, or more often" if period > 1 else f"per {unit}"
    blind, coarse = spell_bytes(blind_bytes), spell_bytes(limits.RESIDENT_TOTAL)
    missed = f"Growth that is irregular or late could be missed up to {blind} in all"
    if malloc.is_exact():
        missed = f"Growth that is irregular, late or native could be missed up to {blind} in all"
        missed += f", or {coarse} outside malloc" if private.private_bytes() else ", or any amount outside malloc"
    elif malloc.quality().is_coarse:
        missed += f", and native growth up to {coarse}, besides what fits in the pages that each snapshot frees"
    return (
        f"Snapshots up to {unit} {outcome.warmups + last:,} would have shown one more entry in a container of yours "
        f"{rhythm}. The counters were read to the end. {missed}."
    )


def _forecast(report: Report, seconds_per_run: float) -> str:
    """For the device that fills first."""
    if report.verdict != "leak":
        return ""
    free = headroom.free_bytes()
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
