"""Builds the report, for both drivers, from the verdict and the explanations."""

import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from typing import Protocol

from leakmagic import libraries
from leakmagic.blame.lines import MOST_TRACED
from leakmagic.counters import malloc
from leakmagic.detect import recording
from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth
from leakmagic.detect.ledger import Quality
from leakmagic.detect.verdict import Decision, Doubt, decide
from leakmagic.engine.explanations import Explanations
from leakmagic.engine.observer import Observer
from leakmagic.explain.explanation import Explanation, bytes_by_device
from leakmagic.explain.series import TypeTable, charted_series
from leakmagic.explain.unlisted import unlisted_finding
from leakmagic.heap import walk
from leakmagic.render.files import with_process
from leakmagic.report import Finding, Report
from leakmagic.steps.target import Target
from leakmagic.units import plural, run_noun, spell_bytes

_NO_COUNT = "This process's malloc keeps no count that can be read, so native memory"
_QUALITY_NOTES = {
    Quality.COMMITTED: f"{_NO_COUNT} is measured by private bytes, which are coarse.",
    Quality.RESIDENT: f"{_NO_COUNT} is measured by the resident set, which is coarse: growth shows only once it has "
    "filled what malloc holds free. With glibc's malloc, jemalloc or tcmalloc it is exact.",
    Quality.NONE: f"{_NO_COUNT} was not measured.",
}
_MOST_PATTERNS = 3


def _own_version() -> str:
    try:
        return metadata.version("leakmagic")
    except metadata.PackageNotFoundError:
        return "not installed"


# Now, since asking imports modules, for which a script's own files could later be taken.
_VERSIONS = {"leakmagic": _own_version(), "python": platform.python_version()}


class Narrator(Protocol):
    """What a driver has to say of how its check went."""

    def reason(self, doubt: Doubt) -> str:
        """Return why the verdict is inconclusive, and what to try."""

    def notes(self, decision: Decision) -> Iterable[str]:
        """Return the notes that come first."""

    def complete(self, report: Report, decision: Decision) -> Report:
        """Return the report with the fields that only this driver knows."""


def build_report(observer: Observer, explanations: Explanations, narrator: Narrator) -> Report:
    session, decision, listed = observer.session, decide(observer.evidence), explanations.listed
    table = TypeTable(observer.history) if observer.history and observer.evidence.measured_runs else None
    by_device = bytes_by_device(decision.growths) if decision.growths or not decision.doubt else {}
    unlisted = _unexplained(observer.assessment.growths, explanations.current, observer)
    findings = [explanation.finding for explanation in listed]
    if not findings and decision.verdict in ("leak", "cycle"):  # all that was explained is ignored, or has gone
        findings = _unexplained(decision.growths, [], observer)
    notes = [*narrator.notes(decision), *_measuring_notes(observer, explanations, decision)]
    report = Report(
        verdict=decision.verdict,
        executions=session.executions,
        bytes_per_run=sum(by_device.values()) if by_device else None,
        bytes_by_device=by_device,
        findings=tuple(findings),
        _ignored=tuple(ignored.finding for ignored in filter(explanations.is_ignored, explanations.current)),
        _unlisted=tuple(finding for finding in unlisted if finding not in findings),
        _warmups=min(session.warmups, session.executions),
        _reason=narrator.reason(decision.doubt) if decision.doubt else "",
        _notes=tuple(notes),
        _series=tuple(charted_series(table, observer.evidence, observer.assessment, session.warmups)) if table else (),
        _types=tuple(table.changes()) if table else (),
        _source=session.target.lines,
        _versions={**_VERSIONS, **libraries.versions()},
        _run_unit=session.unit,
    )
    report = narrator.complete(report, decision)
    for feature in observer.features:
        report = feature.amend(feature.amend_findings(report, listed))
    if path := os.environ.get(recording.VARIABLE):
        try:
            recording.save(observer.evidence, with_process(path))
        except (OSError, ValueError) as error:
            return replace(report, _notes=(*report._notes, f"The recording was not saved: {error}."))
    return report


def ignoring_note(listed: Sequence[Explanation], target: Target) -> Iterator[str]:
    """Yield how to ignore these findings' holders, as the user would type it."""
    holders = [explanation.finding._holder for explanation in listed if explanation.finding._holder]
    patterns = [holder.replace("…", "*").replace('"', "*") for holder in holders[:_MOST_PATTERNS]]
    if not patterns:
        return
    if target.noun in ("cell", "script"):
        option = " or ".join(f'--ignore "{text}"' if " " in text else f"--ignore {text}" for text in patterns)
    else:
        option = f"ignore={patterns}"
    yield f"If some of this growth is intended, leave it out with {option}"


def _unexplained(growths: Sequence[Growth], explanations: Sequence[Explanation], observer: Observer) -> list[Finding]:
    """Return bare findings for the largest growths that have no explanation. A leak may have moved there."""
    known = [growth for explanation in explanations for growth in explanation.growths]
    rest = [growth for growth in growths if growth.shape and not any(map(growth.is_like, known))]
    rest.sort(key=lambda growth: -sum(bytes_by_device([growth]).values()))
    return [unlisted_finding(growth, observer.session.unit) for growth in rest[:MOST_TRACED]]


def _measuring_notes(observer: Observer, explanations: Explanations, decision: Decision) -> Iterator[str]:
    """Yield the notes on what the findings leave out, and on what could not be measured."""
    session, evidence = observer.session, observer.evidence
    by_features = sum(len(explanation.growths) for explanation in explanations.listed if explanation.as_bounded)
    if (unlisted := len(decision.growths) - by_features - MOST_TRACED) > 0:
        yield f"The total includes {plural(unlisted, 'smaller holder')}, not listed here."
    if evidence.measured_runs >= limits.FEWEST_RUNS and not evidence.ending.is_cut_short:
        for pattern in explanations.unmatched_patterns():
            yield f"The pattern to ignore, {pattern!r}, matched nothing that grew."
    if decision.verdict != "cycle" and (cycle := observer.assessment.cycle):
        garbage = spell_bytes(cycle.bytes_per_run)
        yield f"Each {run_noun(session.unit)} also leaves {garbage} that only the cyclic collector frees."
    if note := _QUALITY_NOTES.get(malloc.quality()):
        yield note
    has_nodes = any(growth.nodes > 0 for growth in decision.growths)
    yield from filter(None, (adapter.unmeasured(has_nodes) for adapter in libraries.loaded()))
    for detail, cause in session.faults.causes.items():
        yield f"Not measured, since leakmagic itself failed, with {cause}: {detail}."
    for detail, obstacle in session.faults.obstacles.items():
        yield f"Not measured, since {obstacle}: {detail}."
    if walk.Walker is walk.PythonWalker:
        yield "This check was slow, since leakmagic was installed without a C compiler. Its answers are the same."
