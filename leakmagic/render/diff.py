"""A fix, as the lines that it changes."""

from difflib import SequenceMatcher
from typing import NamedTuple

from leakmagic.report import Finding, Report
from leakmagic.units import plural

HOW_TO_APPLY = "%leakfix puts the edited cell below"
REMOVED, ADDED, KEPT, GAP = "-", "+", " ", "⋮"
_FIRST_LINE = 2
"""The magic is on line 1."""


class ChangedLine(NamedTuple):
    """A row of the diff: a line that goes, comes or stays, or a gap."""

    sign: str
    code: str
    number: int | None = None
    """The line's number in the cell as it is now. An added line and a gap have none."""

    @property
    def margin(self) -> str:
        return f"{self.number or '':>3} {self.sign} "


def changed_lines(finding: Finding, report: Report | None) -> list[ChangedLine]:
    """Return the rows of the diff. Lines that are only added come with the line that they follow, or else precede."""
    if not (finding.fixed_cell and report):
        return []
    old, new = report._source[1:], finding.fixed_cell.removesuffix("\n").split("\n")
    stretches = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    rows: list[ChangedLine] = []
    for at, (tag, start, end, new_start, new_end) in enumerate(stretches):
        lines = [ChangedLine(KEPT, code, number) for number, code in enumerate(old[start:end], start + _FIRST_LINE)]
        if tag != "equal":
            rows += (line._replace(sign=REMOVED) for line in lines)
            rows += (ChangedLine(ADDED, code) for code in new[new_start:new_end])
            continue
        following = stretches[at + 1][0] if at + 1 < len(stretches) else None
        head = lines[:1] if at == 1 and stretches[0][0] == "insert" else []
        tail = lines[len(head) :][-1:] if following == "insert" else []
        between = lines[len(head) : len(lines) - len(tail)] if at and following else []
        gap = [ChangedLine(GAP, plural(len(between), "unchanged line"))] if len(between) > 1 else between
        rows += (*head, *gap, *tail)
    return rows
