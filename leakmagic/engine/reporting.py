"""The report of a check, with the notes on what it could and could not see."""

import platform
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata

from leakmagic import libraries
from leakmagic.blame.lines import MOST_TRACED
from leakmagic.counters import malloc
from leakmagic.detect import thresholds as limits
from leakmagic.detect.ledger import BLOCKS, MALLOC, RESIDENT, Quality
from leakmagic.engine.outcome import Outcome
from leakmagic.engine.unlisted import unlisted_findings
from leakmagic.explain.explanation import bytes_by_device
from leakmagic.explain.series import TypeTable, charted_series
from leakmagic.heap import walk
from leakmagic.report import Report, Verdict
from leakmagic.steps.target import Target
from leakmagic.units import plural, run_noun, spell_bytes

_NO_COUNT = "This process's malloc keeps no count that can be read, so native memory"
_QUALITY_NOTES = {
    Quality.COMMITTED: f"{_NO_COUNT} is measured by private bytes, which are coarse.",
    Quality.RESIDENT: f"{_NO_COUNT} is measured by the resident set, which is coarse: growth shows only once it has "
    "filled what malloc holds free. With glibc's malloc, jemalloc or tcmalloc it is exact.",
    Quality.NONE: f"{_NO_COUNT} was not measured.",
}


def _own_version() -> str:
    try:
        return metadata.version("leakmagic")
    except metadata.PackageNotFoundError:
        return "not installed"


# Now, since asking imports modules, for which a script's own files could later be taken.
_VERSIONS = {"leakmagic": _own_version(), "python": platform.python_version()}


def build_report(outcome: Outcome) -> Report:
    report = assemble(outcome, _reason(outcome, outcome.heeded().judge()[0]))
    return replace(report, _notes=tuple(_notes(outcome, report.verdict)))


def assemble(outcome: Outcome, reason: str) -> Report:
    """Without its notes. With a `reason` it is inconclusive."""
    verdict, growths = outcome.heeded().judge()
    table = TypeTable(outcome.history) if outcome.history and outcome.measured_runs else None
    by_device = bytes_by_device(growths) if growths or not reason else {}
    listed = outcome.listed()
    report = Report(
        verdict="inconclusive" if reason else verdict,
        executions=outcome.executions,
        bytes_per_run=sum(by_device.values()) if by_device else None,
        bytes_by_device=by_device,
        findings=tuple(explanation.finding for explanation in listed),
        _ignored=tuple(one.finding for one in outcome.explained if outcome.is_ignored(one)),
        _watches=tuple(watch.result(outcome.target) for watch in outcome.watches),
        _warmups=min(outcome.warmups, outcome.executions),
        _reason=reason,
        _series=tuple(
            charted_series(table, outcome.balance.remainders, outcome.assessment, outcome.warmups) if table else ()
        ),
        _types=tuple(table.changes() if table else ()),
        _source=outcome.target.lines,
        _versions={**_VERSIONS, **libraries.versions()},
        _is_finished=not (outcome.cut_short or outcome.shortage),
        _run_unit=outcome.unit,
        _unlisted=tuple(unlisted_findings(outcome)),
    )
    for feature in outcome.features:
        report = feature.amend_findings(report, listed)
    return report


def _reason(outcome: Outcome, verdict: Verdict) -> str:
    if outcome.cut_short:
        return outcome.cut_short
    if (
        outcome.shortage
        and verdict != "leak"
        and (outcome.measured_runs < limits.FEWEST_RUNS or not outcome.assessment.is_settled)
    ):
        return "memory ran short before there were enough runs; try a smaller batch, or free some memory first"
    if verdict == "inconclusive":
        option = _more_runs(outcome, 4)
        if outcome.vanished:
            return (
                "memory grew while it was measured, and went away while the lines were traced, "
                f"which may have caused that; try more runs, with {option}"
            )
        if malloc.quality().is_coarse and all(one.source == MALLOC for one in outcome.heeded().judge()[1]):
            return f"the process grew, but too little to tell a leak from its allocator; try more runs, with {option}"
        return f"memory rose, but seldom, unevenly or ever more slowly, as a cache may; try more runs, with {option}"
    return ""


def _more_runs(outcome: Outcome, factor: int) -> str:
    runs = factor * (outcome.executions - outcome.warmups)
    return f"-n {runs}" if outcome.target.noun == "cell" else f"runs={runs}"


def _notes(outcome: Outcome, verdict: Verdict) -> Iterator[str]:
    runs = outcome.executions - outcome.warmups
    if outcome.preface:
        yield outcome.preface
    if outcome.hint and verdict in ("clean", "bounded"):
        yield outcome.hint
    if shortage := outcome.shortage:
        where = "memory" if shortage.device == "cpu" else f"memory on {shortage.device}"
        yield (
            f"Stopped early, to save the process from running out of {where}: "
            f"going on could take {spell_bytes(shortage.needed)}, and {spell_bytes(shortage.free)} is free."
        )
    if verdict == "leak":
        yield f"Still growing after {plural(runs, 'run')}. A cache with a higher limit would look the same."
        if outcome.ran_out_of_runs and not all(one.is_traced for one in outcome.listed()):
            yield f"Too few runs were left to trace every finding: try {_more_runs(outcome, 2)}."
        if outcome.untraced and not all(one.finding._holder or one.finding._verb for one in outcome.listed()):
            yield outcome.untraced
        yield from ignoring_note(outcome)
    if outcome.cut_short and not all(one.is_traced for one in outcome.listed()):
        yield "This is what had grown by then. Lines are traced last, so they may be missing."
    if verdict in ("clean", "bounded", "cycle"):
        yield _sensitivity(outcome)
    yield from measuring_notes(outcome, verdict)


def ignoring_note(outcome: Outcome) -> Iterator[str]:
    if holders := [one.finding._holder for one in outcome.listed() if one.finding._holder]:
        yield f"If some of this growth is intended, leave it out with {_ignoring(holders, outcome.target)}"


def measuring_notes(outcome: Outcome, verdict: Verdict) -> Iterator[str]:
    """On what the findings leave out, and on what could not be measured."""
    growths, cycle = outcome.heeded().judge()[1], outcome.assessment.cycle
    compiled = sum(len(one.growths) for one in outcome.listed() if one.as_bounded)
    if (unlisted := len(growths) - compiled - MOST_TRACED) > 0:
        yield f"The total includes {plural(unlisted, 'smaller holder')}, not listed here."
    if outcome.measured_runs >= limits.FEWEST_RUNS and not outcome.cut_short:
        yield from (
            f"The pattern to ignore, {pattern!r}, matched nothing that grew." for pattern in outcome.unmatched()
        )
    if verdict != "cycle" and cycle:
        garbage = spell_bytes(cycle.bytes_per_run)
        yield f"Each {run_noun(outcome.unit)} also leaves {garbage} that only the cyclic collector frees."
    if note := _QUALITY_NOTES.get(malloc.quality()):
        yield note
    has_nodes = any(one.nodes > 0 for one in growths)
    yield from filter(None, (adapter.unmeasured(has_nodes) for adapter in libraries.loaded()))
    for detail, cause in outcome.faults.causes.items():
        yield f"Not measured, since leakmagic itself failed, with {cause}: {detail}."
    if walk.Walker is walk.PythonWalker:
        yield "This check was slow, since leakmagic was installed without a C compiler. Its answers are the same."


def _sensitivity(outcome: Outcome) -> str:
    """What a quiet check could not have seen."""
    balance, runs = outcome.balance, outcome.measured_runs
    floors = balance.sensitivity if outcome.stopped_by_choice else balance.floors
    least = {source: limits.SENSITIVITY_MARGIN * floor for source, floor in floors.items()}
    period = max(1 + outcome.stopped_by_choice, runs // limits.SURE_RISES)
    parts = [f"one Python object or tensor kept {f'every {period} runs, or more often' if period > 1 else 'per run'}"]
    if MALLOC in least:
        parts.append(f"native growth from {spell_bytes(least[MALLOC])} per run")
    if BLOCKS in least:
        parts.append(f"{plural(least[BLOCKS], 'lost number')} per run")
    parts += (
        f"{spell_bytes(size)} per run in {one.name}"
        for one, size in least.items()
        if one == RESIDENT or one.kind in ("device", "child")
    )
    unmeasured = "" if MALLOC in least else ", but native growth was not measured"
    if MALLOC in least and RESIDENT not in least and malloc.is_exact():
        unmeasured = ", but memory outside malloc was not measured"
    return f"This check would have seen {'; '.join(parts)}{unmeasured}. It could miss less, or what is rarer."


def _ignoring(holders: list[str], target: Target) -> str:
    """As the user would type it."""
    patterns = [holder.replace("…", "*").replace('"', "*") for holder in holders[:3]]
    if target.noun not in ("cell", "script"):
        return f"ignore={patterns}"
    return " or ".join(f'--ignore "{pattern}"' if " " in pattern else f"--ignore {pattern}" for pattern in patterns)
