"""What changed since a cell was last checked."""

import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher

from leakmagic.report import Finding, Report
from leakmagic.units import run_noun, spell_bytes

_REMEMBERED = 50
_ALIKE = 0.6
_MOST_WORDS = 1000


class Comparisons:
    """The last report of each cell."""

    def __init__(self) -> None:
        self._last: list[tuple[str | None, Report]] = []

    def add(self, report: Report, cell_id: str | None) -> Report:
        """The report, with its changes. A cell with no id is taken for the earlier one that is most like it."""
        if report.verdict == "inconclusive":
            return report
        likeness = [float(known == cell_id) if cell_id else _likeness(old, report) for known, old in self._last]
        if likeness and max(likeness) >= _ALIKE:
            _, before = self._last.pop(likeness.index(max(likeness)))
            if run_noun(before._run_unit) == run_noun(report._run_unit):
                report = replace(report, _changes=tuple(_changes(before, report)))
        self._last = [(cell_id, report), *self._last[: _REMEMBERED - 1]]
        return report


def _likeness(first: Report, second: Report) -> float:
    old, new = (re.findall(r"\w+", "\n".join(report._source[1:]))[:_MOST_WORDS] for report in (first, second))
    return SequenceMatcher(None, old, new).ratio()


def _state(report: Report) -> str:
    size = spell_bytes(report.bytes_per_run or 0)
    size += f" per {run_noun(report._run_unit)}"
    return {"leak": size, "cycle": f"a cycle of {size}"}.get(report.verdict, report.verdict)


def _causes(report: Report) -> dict[str, Finding]:
    """By holder, since the line may have moved."""
    findings = report.findings if report.verdict in ("leak", "cycle") else ()
    return {_name(finding): finding for finding in findings}


def _name(finding: Finding) -> str:
    """A child process has another pid each time that it is started."""
    return finding._holder or re.sub(r"^child process \d+", "", finding.summary)


def _changes(before: Report, after: Report) -> Iterator[str]:
    old, new = _causes(before), _causes(after)
    if before._source[1:] == after._source[1:] and before.verdict == after.verdict and old.keys() == new.keys():
        return
    yield f"Was {_state(before)}, now {_state(after)}."
    ignored = set(map(_name, after._ignored))
    yield from (f"Fixed: {finding.summary}." for name, finding in old.items() if name not in {*new, *ignored})
    for name, finding in new.items():
        size = f"{spell_bytes(finding.bytes_per_run)} per {run_noun(after._run_unit)}"
        if name in old:
            yield f"Remains: {finding.summary} ({size}, was {spell_bytes(old[name].bytes_per_run)})."
        else:
            yield f"New: {finding.summary} ({size})."
