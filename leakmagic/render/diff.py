"""A fix, as the lines that it changes."""

from difflib import SequenceMatcher
from typing import NamedTuple

from leakmagic.report import Finding, Report

HOW_TO_APPLY = "%leakfix puts the edited cell below"


class ChangedLine(NamedTuple):
    """A line that goes, or one that comes."""

    sign: str
    code: str


def changed_lines(finding: Finding, report: Report | None) -> list[ChangedLine]:
    if not (finding.fixed_cell and report):
        return []
    old, new = report._source[1:], finding.fixed_cell.removesuffix("\n").split("\n")
    changed: list[ChangedLine] = []
    for tag, start, end, new_start, new_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag != "equal":
            changed += (ChangedLine("-", code) for code in old[start:end])
            changed += (ChangedLine("+", code) for code in new[new_start:new_end])
    return changed
