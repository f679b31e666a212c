"""Gets a check's report to the user, even if they press Stop meanwhile."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from leakmagic.render.files import export
from leakmagic.render.layout import DrawingError
from leakmagic.render.text import report_text
from leakmagic.report import Inventory, Report


def deliver(
    keep: Callable[[], Report], targets: Sequence[Path], show: Callable[[Report], None] | None
) -> tuple[Report, str]:
    """Keep, export and show the report. Return it, and what went wrong with the exports.

    After an interrupt, only the quick parts are done.
    """
    report, problems, unwritten = None, [], list(targets)
    try:
        report = keep()
        while unwritten:
            problems.append(export_problem(report, unwritten[0]))
            del unwritten[0]
        if show:
            show(report)
    except KeyboardInterrupt:
        report = report or keep()
        if show:
            print(report_text(report))
        for problem in filter(None, [*problems, *(_unwritten(target, "you interrupted") for target in unwritten)]):
            print(problem, file=sys.stderr)
        raise
    return report, "\n".join(filter(None, problems))


def export_problem(report: Report | Inventory, target: Path) -> str:
    """Write the file. Return the reason if that failed, and otherwise ""."""
    try:
        export(report, target)
    except (OSError, DrawingError) as error:
        return _unwritten(target, error)
    return ""


def _unwritten(target: Path, why: object) -> str:
    return f"{target.name} was not written: {why}. The report is kept: try %leakexport."
