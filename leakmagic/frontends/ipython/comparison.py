"""Finds the earlier check that a report is to be compared with."""

import re
from dataclasses import replace
from difflib import SequenceMatcher

from leakmagic.frontends.ipython.changes import changes
from leakmagic.report import Report

_REMEMBERED = 50
_ALIKE = 0.6
_AN_EDIT = 0.85
"""It takes more to be taken for a cell with another id."""
_MOST_WORDS = 1000


class Comparisons:
    """The last report of each cell."""

    def __init__(self) -> None:
        self._last: list[tuple[str | None, Report]] = []

    def add(self, report: Report, cell_id: str | None) -> Report:
        """Remember the report, and return it with its changes since the cell's last check."""
        if report.verdict == "inconclusive":
            return report
        others = self._last[:]
        if (index := self._earlier(report, cell_id)) is not None:
            known, before = others[index]
            if known == cell_id:  # a cell that was copied may yet run again
                del others[index]
            if before._run_unit == report._run_unit:
                report = replace(report, _changes=changes(before, report))
        self._last = [(cell_id, report), *others[: _REMEMBERED - 1]]
        return report

    def _earlier(self, report: Report, cell_id: str | None) -> int | None:
        """Return the position of the cell's last report.

        A new cell, or one with no id, is taken for the latest of the cells that it is most like.
        """
        ids = [known for known, _ in self._last]
        if cell_id and cell_id in ids:
            return ids.index(cell_id)
        likeness = [_likeness(old, report) if old.findings or not cell_id else 0 for _, old in self._last]
        best = max(likeness, default=0)
        return likeness.index(best) if best >= (_AN_EDIT if cell_id else _ALIKE) else None


def _likeness(old: Report, new: Report) -> float:
    """Return how like the new cell is to the old one, or to a fix that was offered for it, from 0 to 1."""
    matcher = SequenceMatcher(None, b=_words("\n".join(new._source[1:])))
    ratios = []
    for body in {"\n".join(old._source[1:]), *filter(None, (finding.fixed_cell for finding in old.findings))}:
        matcher.set_seq1(_words(body))
        ratios.append(matcher.ratio())
    return max(ratios)


def _words(body: str) -> list[str]:
    return re.findall(r"\w+", body)[:_MOST_WORDS]
