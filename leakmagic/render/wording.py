"""The sentences that the text report, the page and the pictures share."""

import html
import unicodedata
from collections.abc import Iterator

from leakmagic.detect.thresholds import MINOR_BYTES
from leakmagic.report import THIS_CELL, Finding, Report, Watch, WatchLine
from leakmagic.units import plural, run_noun, spell_by_device


def printable(text: str) -> str:
    """Escape control characters, which would act on a terminal and make XML invalid."""
    return "".join(ascii(char)[1:-1] if _is_hidden(char) else char for char in text)


def _is_hidden(char: str) -> bool:
    """Return whether the character must be escaped. The two joiners are part of Persian, Indic and emoji spelling."""
    return unicodedata.category(char) in ("Cc", "Cs", "Cn", "Zl", "Zp", "Cf") and char not in "\u200c\u200d"


def markup(text: str) -> str:
    """Escape text for HTML, SVG and Graphviz's HTML-like labels."""
    return html.escape(printable(text))


def is_minor(report: Report) -> bool:
    takes_resources = any(finding._resources for finding in report.findings)
    return report.verdict == "leak" and (report.bytes_per_run or 0) < MINOR_BYTES and not takes_resources


def verdict_label(report: Report) -> str:
    return "MINOR LEAK" if is_minor(report) else report.verdict.upper()


def _amount(size: int, by_device: dict[str, int], resources: str) -> str:
    text = spell_by_device(by_device)
    return " and ".join(filter(None, (text if size or not resources else "", resources)))


def report_amount(report: Report) -> str:
    resources = ", ".join(filter(None, (finding._resources for finding in report.findings)))
    return _amount(report.bytes_per_run or 0, report.bytes_by_device, resources)


def headline(report: Report) -> str:
    """Return the text that follows the verdict."""
    size = report.bytes_per_run or 0
    amount = report_amount(report)
    run, so_far = run_noun(report._run_unit), " so far" if report._is_live else ""
    runs = f"({plural(report.executions - report._warmups, run)}{so_far} after {plural(report._warmups, 'warm-up')})"
    match report.verdict:
        case "leak":
            return f"{amount} per {run} {runs}{_projection(size, run)}"
        case "cycle":
            return f"{amount} per {run} waits for the cyclic collector {runs}"
        case "bounded":
            return f"growth has a limit {runs}"
        case "clean":
            return f"no growth {runs}"
    return report._reason


def under_headline(report: Report) -> list[str]:
    return [*filter(None, [report._forecast]), *report._changes]


def _projection(size: int, run: str) -> str:
    if not 0 < size < 10**9:
        return ""
    goal, name = (10**6, "1 MB") if size < MINOR_BYTES else (10**9, "1 GB")
    return f", {name} in {plural(float(f'{goal / size:.2g}'), run)}"


def finding_amount(finding: Finding, report: Report | None = None) -> str:
    run = run_noun(finding._run_unit)
    text = f"{_amount(finding.bytes_per_run, finding.bytes_by_device, finding._resources)} per {run}"
    if finding._period and finding._period > 1:
        text += f" on average, stored every {finding._period:,} {run}s"
    if report and len(report.findings) > 1 and report.bytes_per_run and finding.bytes_per_run:
        share = finding.bytes_per_run / report.bytes_per_run
        text += f", {share:.0%}" if share >= 0.01 else ", under 1%"
    return text


def blamed_lines(finding: Finding) -> Iterator[tuple[str, str]]:
    """Yield the introduction and the code of each line that is blamed."""
    verb = finding._verb or ("made" if finding.kind in ("native", "cycle") or not finding.path else "stored")
    if finding.cell_line:
        yield f"{verb} by line {finding.cell_line.line}:", finding.cell_line.code
    elif not finding.source_line:
        yield "line not found", ""
    if deeper := finding.source_line:
        yield f"{'' if finding.cell_line else verb + ' '}in {deeper.file}, line {deeper.line}:", deeper.code
    if built := finding._built_by:
        place = "" if built.file == THIS_CELL else f"{built.file}, "
        yield f"graph built by {place}line {built.line}:", built.code


def stack_lines(finding: Finding) -> list[str]:
    """Return the native stack as a traceback reads, the innermost call last."""
    width = max((len(frame.function) for frame in finding.native_stack), default=0)
    return [f"{frame.function:{width}}  {frame.library}".rstrip() for frame in reversed(finding.native_stack)]


def ignored_lines(report: Report) -> list[str]:
    return [f"Ignored: {finding.path} ({finding_amount(finding)})." for finding in report._ignored]


def _spell_watched(value: float | None) -> str:
    if value is None:
        return "?"
    return f"{value:,.6g}" if isinstance(value, float) else f"{value:,}"


def watch_summary(watch: Watch) -> str:
    values = list(map(_spell_watched, watch.values))
    if len(values) > 8:
        values[4:-3] = ["…"]
    problem = f" ({watch.problem})" if watch.problem else ""
    return f"after each run: {'  '.join(values) or 'no run finished'}{problem}"


def line_change(row: WatchLine) -> str:
    parts = [f"{row.change:+,.12g}"]
    for verb, count, keys in (("added", row.added, row.added_keys), ("removed", row.removed, row.removed_keys)):
        if count:
            parts.append(f"{verb} {count:,} ({', '.join(keys)}{', …' if count > len(keys) else ''})")
    return ", ".join(parts) + (f", last in run {row.execution:,}" if row.execution else "")
