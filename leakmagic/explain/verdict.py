"""The verdict, and the report around it."""

import platform
import sys
from collections.abc import Iterator
from importlib import metadata

from leakmagic.diff.growth import Assessment, Growth, Place
from leakmagic.diff.series import charted_series, type_changes
from leakmagic.diff.trend import Trend
from leakmagic.explain.findings import bytes_by_device
from leakmagic.explain.inquiry import MOST_SUSPECTS
from leakmagic.explain.outcome import Outcome
from leakmagic.heap import pytorch
from leakmagic.measure import process
from leakmagic.report import Report, Verdict
from leakmagic.run.schedule import FEWEST_RUNS
from leakmagic.run.subject import Subject
from leakmagic.units import plural, spell_bytes


def _judge(assessment: Assessment) -> tuple[Verdict, list[Growth]]:
    if growing := assessment.having(Trend.GROWING):
        return "leak", growing
    if doubtful := assessment.having(Trend.DOUBTFUL):
        return "inconclusive", doubtful
    if assessment.cycle:
        return "cycle", [assessment.cycle]
    levelled = assessment.having(Trend.LEVELLED)
    return ("bounded" if levelled else "clean"), levelled


def deciding_growths(assessment: Assessment) -> list[Growth]:
    """Those that the verdict rests on, and that become findings."""
    return _judge(assessment)[1]


def build_report(outcome: Outcome) -> Report:
    verdict, growths = _judge(outcome.heeded())
    reason = _reason(outcome, verdict)
    by_device = bytes_by_device(growths) if growths or not reason else {}
    return Report(
        verdict="inconclusive" if reason else verdict,
        executions=outcome.executions,
        bytes_per_run=sum(by_device.values()) if by_device else None,
        bytes_by_device=by_device,
        findings=tuple(one.finding for one in outcome.listed()),
        _ignored=tuple(one.finding for one in outcome.explained if outcome.is_ignored(one)),
        _watches=tuple(watch.result(outcome.subject) for watch in outcome.watches),
        _warmups=min(outcome.warmups, outcome.executions),
        _reason=reason,
        _notes=tuple(_notes(outcome, "inconclusive" if reason else verdict, growths)),
        _series=tuple(charted_series(outcome.record, outcome.assessment, outcome.warmups)),
        _types=tuple(type_changes(outcome.record)),
        _source=outcome.subject.lines,
        _versions=_versions(),
    )


def _reason(outcome: Outcome, verdict: Verdict) -> str:
    if outcome.cut_short:
        return outcome.cut_short
    if (
        outcome.shortage
        and verdict != "leak"
        and (len(outcome.record.runs) < FEWEST_RUNS or not outcome.assessment.is_settled)
    ):
        return "memory ran short before there were enough runs; try a smaller batch, or free some memory first"
    if verdict == "inconclusive":
        option = _more_runs(outcome, 4)
        return f"memory rose, but unevenly or ever more slowly, as a filling cache does; try more runs, with {option}"
    return ""


def _more_runs(outcome: Outcome, factor: int) -> str:
    runs = factor * (outcome.executions - outcome.warmups)
    return f"-n {runs}" if outcome.subject.noun == "cell" else f"runs={runs}"


def _notes(outcome: Outcome, verdict: Verdict, growths: list[Growth]) -> Iterator[str]:
    assessment, runs = outcome.assessment, outcome.executions - outcome.warmups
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
        if holders := [one.finding._holder for one in outcome.listed() if one.finding._holder]:
            yield f"If some of this growth is intended, leave it out with {_ignoring(holders, outcome.subject)}"
    if len(growths) > MOST_SUSPECTS:
        yield f"{len(growths) - MOST_SUSPECTS} smaller holders grow too. They are in the total, but not listed."
    if verdict != "cycle" and assessment.cycle:
        garbage = spell_bytes(assessment.cycle.bytes_per_run)
        yield f"Each run also leaves {garbage} that only the cyclic collector frees."
    if verdict in ("clean", "bounded", "cycle"):
        native = "but native growth was not measured"
        if assessment.native_sensitivity:
            native = f"and native growth from {spell_bytes(assessment.native_sensitivity)} per run"
        yield f"This check would have seen one Python object or tensor kept per run, {native}."
    if not process.native_is_exact():
        yield "On this platform, native memory is measured by the resident set, which is coarse."
    if (torch := pytorch.loaded()) and (details := list(_beyond(torch, growths))):
        yield f"Not measured, since this torch does not tell: {'; '.join(details)}."


def _beyond(torch: pytorch.Torch, growths: list[Growth]) -> Iterator[str]:
    has_nodes = any(growth.nodes > 0 for growth in growths)
    if has_nodes and not torch.shows_saved:
        yield "what each autograd node saves"
    if has_nodes and not torch.numbers_nodes:
        yield "the line that built the graph"
    if any(growth.place is Place.NATIVE for growth in growths) and not torch.has_mode_stack:
        yield "the operator that takes native memory"
    if torch.hides_device_memory():
        yield "the CUDA allocator's own count, and how much of the device is free"


def _ignoring(holders: list[str], subject: Subject) -> str:
    """As the user would type it."""
    patterns = [holder.replace("…", "*").replace('"', "*") for holder in holders[:3]]
    if subject.noun != "cell":
        return f"ignore={patterns}"
    return " or ".join(f'--ignore "{pattern}"' if " " in pattern else f"--ignore {pattern}" for pattern in patterns)


def _versions() -> dict[str, str]:
    versions = {"leakmagic": metadata.version("leakmagic"), "python": platform.python_version()}
    if torch := sys.modules.get("torch"):
        versions["torch"] = str(vars(torch).get("__version__"))
    return versions
