"""Connects the fixes to a check: weighs each finding's advice, and offers the cell with the fixes applied."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from leakmagic.engine.feature import Feature
from leakmagic.engine.session import Session
from leakmagic.explain.explanation import Explanation
from leakmagic.features.fixes.fix import WeighedRemedy
from leakmagic.features.fixes.outset import ways_at_outset
from leakmagic.features.fixes.plan import FixPlanner
from leakmagic.features.fixes.syntax import edited
from leakmagic.features.fixes.thresholds import FIX_LEAVES
from leakmagic.heap.names import Names
from leakmagic.report import Finding, Report


class FixesFeature(Feature):
    """Says what each fix frees, and sets `fixed_cell` on the findings that an edit of the cell mends."""

    def start(self, session: Session) -> None:
        super().start(session)
        self._outset = ways_at_outset(session.target.namespaces[0] if session.target.python else {})

    def remedy_planner(self, names: Names, gains: Any) -> FixPlanner:
        return FixPlanner(names, self.session.target, gains, self._outset)

    def amend_findings(self, report: Report, explanations: Sequence[Explanation]) -> Report:
        if report.verdict not in ("leak", "cycle"):
            return report
        remedies = [explanation.as_leak.remedy for explanation in explanations]
        editable = {
            index: remedy for index, remedy in enumerate(remedies) if isinstance(remedy, WeighedRemedy) and remedy.edits
        }
        others = [finding for index, finding in enumerate(report.findings) if index not in editable]
        mended = [(report.findings[index], remedy) for index, remedy in editable.items()]
        if not mended or any(finding._resources for finding in others):
            return report
        if not _end_the_leak(mended, report.bytes_per_run or 0):
            return report
        cell = edited(self.session.target.lines, (edit for _, remedy in mended for edit in remedy.edits))
        findings = (
            replace(finding, fixed_cell=cell) if index in editable else finding
            for index, finding in enumerate(report.findings)
        )
        return replace(report, findings=tuple(findings))


def _end_the_leak(mended: Sequence[tuple[Finding, WeighedRemedy]], size: int) -> bool:
    """Return whether the edits together leave next to nothing of a growth of `size` bytes per run."""
    holders, freed = {finding._holder for finding, _ in mended}, 0.0
    for finding, remedy in mended:
        fix = remedy.edited
        if not fix or any(keeper.path not in holders for keeper in fix.keepers):
            return False
        freed += finding.bytes_per_run * fix.worth
    return size - freed <= FIX_LEAVES * size
