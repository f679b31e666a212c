"""The report as HTML: the pieces that the panel shows, and the static page that they make."""

import re
from collections.abc import Iterable, Iterator, Sequence

from leakmagic.render import diff, peak, wording
from leakmagic.render.chart import chart_svg, peak_svg
from leakmagic.render.elements import STYLESHEET, image, scripted, started
from leakmagic.render.viewer import finding_viewers, inventory_viewer
from leakmagic.render.wording import markup
from leakmagic.report import CellLine, Finding, Inventory, Peak, Report, Series, TypeChange
from leakmagic.units import run_noun, spell_bytes

_CONTEXT_LINES = 5
_GREY = "#7d848d"  # an <img> cannot see the page's theme, and this reads on both
# Scaled to fit, the noise of a clean check would look like growth.
_CLEAN_CHART_BYTES = 100_000
_NO_KERNEL = "The kernel that made this report has gone. To use the inspector, run the cell again."


def framed(html: str) -> str:
    """Wrap HTML in our style's scope. The last two classes keep MathJax away from dollar signs."""
    return f'<div class="lm tex2jax_ignore mathjax_ignore">{html}</div>'


def _faint(*texts: str) -> str:
    return "".join(f'<p class="lm-faint">{markup(text)}</p>' for text in texts)


def headline_html(report: Report) -> str:
    style = "minor" if wording.is_minor(report) else report.verdict
    changes = "".join(f"<p>{markup(change)}</p>" for change in wording.under_headline(report))
    badge = f'<b class="lm-verdict lm-{style}">{wording.verdict_label(report)}</b>'
    return f'<span class="lm-headline">{badge} {markup(wording.headline(report))}</span>{changes}'


def notes_html(report: Report) -> str:
    return _faint(*wording.ignored_lines(report), *report._notes)


def watches_html(report: Report, as_images: bool) -> str:
    parts = []
    for watch in report._watches:
        points = {run: value for run, value in enumerate(watch.values, 1) if value is not None}
        series = [Series(watch.expression, "watch", tuple(points), tuple(points.values()))] if points else []
        chart = charts_html(series, report._warmups, as_images=as_images, height=64)
        rows = "".join(
            f"<tr><td>line {row.line}</td><td><code>{markup(row.code)}</code></td>"
            f"<td>{markup(wording.line_change(row))}</td></tr>"
            for row in watch.lines
        )
        title = f'<p class="lm-title">watch <code>{markup(watch.expression)}</code></p>'
        table = f'{_faint(wording.watch_summary(watch))}<table class="lm-left">{rows}</table>'
        parts.append(f'<div class="lm-finding lm-columns"><div>{title}{table}</div>{chart}</div>')
    return "".join(parts)


def inventory_html(inventory: Inventory) -> str:
    rows = "".join(
        f"<tr><td>{number}. <code>{markup(holding.path)}</code></td><td>{markup(holding.detail)}</td>"
        f"<td><code>{'<br>'.join(map(markup, holding.release.splitlines()))}</code></td></tr>"
        for number, holding in enumerate(inventory.holdings, 1)
    )
    table = f'<table class="lm-left"><tr><th>Held by</th><th></th><th>To let go</th></tr>{rows}</table>' if rows else ""
    notes = _faint(*inventory.notes)
    picture = inventory_viewer(inventory) if rows else ""
    if not any(arrow.grows for arrow in inventory.graph.arrows):  # no paths to one object: the table says it all
        picture = f'<details><summary class="lm-faint">Diagram</summary>{picture}</details>'
    return STYLESHEET + framed(f'<p class="lm-title">{markup(inventory.title)}</p>{table}{notes}{picture}')


def charts_html(
    series: Sequence[Series],
    warmups: int,
    *,
    as_images: bool,
    height: int = 120,
    title: str = "",
    least_top: int = 0,
    unit: str = "",
) -> str:
    groups = [
        [line for line in series if line.group == group] for group in dict.fromkeys(line.group for line in series)
    ]
    ink = _GREY if as_images else "inherit"
    charts = [chart_svg(group, warmups, height, title, ink, least_top, run_noun(unit)) for group in groups]
    if as_images:
        charts = [image(chart, "growth chart") for chart in charts]
    return f'<div class="lm-charts">{"".join(charts)}</div>'


def overview_html(report: Report, as_images: bool) -> str:
    if report.peak and not report.findings:  # a flat line would only push the peak down
        return ""
    if report.verdict == "clean":
        series = [line for line in report._series if line.group == "bytes"]
        return charts_html(
            series, report._warmups, as_images=as_images, height=56, least_top=_CLEAN_CHART_BYTES, unit=report._run_unit
        )
    return charts_html(report._series, report._warmups, as_images=as_images, unit=report._run_unit)


def _listing(rows: Iterable[tuple[str, str, str]]) -> str:
    """Return lines of code, in which a long one wraps. Each row has a margin, its code and a class."""
    lines = (
        f'<span class="lm-code-line {style}">{margin}{markup(code.expandtabs(4))}</span>'
        for margin, code, style in rows
    )
    return "<pre>" + "\n".join(lines) + "</pre>"


def _source_html(lines: Iterable[tuple[str, str]], in_cell: CellLine | None, source: Sequence[str]) -> Iterator[str]:
    blamed = in_cell.line if in_cell else 0
    for index, (introduction, code) in enumerate(lines):
        yield _faint(introduction)
        if index == 0 and 0 < blamed <= len(source):
            numbers = range(max(1, blamed - _CONTEXT_LINES), min(len(source), blamed + 2) + 1)
            rows = []
            for number in numbers:
                marker, style = ("▶", "lm-blamed") if number == blamed else (" ", "")
                rows.append((f"{marker}{number:3}  ", source[number - 1], style))
            yield _listing(rows)
        elif code:
            yield f"<pre>{markup(code)}</pre>"


def _diff_html(finding: Finding, report: Report | None) -> Iterator[str]:
    if report and (changed := diff.changed_lines(finding, report)):
        styles = {diff.REMOVED: "lm-removed", diff.ADDED: "lm-added", diff.GAP: "lm-faint"}
        yield _listing((line.margin, line.code, styles.get(line.sign, "")) for line in changed)
        yield _faint(diff.HOW_TO_APPLY)


def _chain_html(finding: Finding) -> str:
    marker = f' <b class="lm-grows">← {"closes the ring" if finding._graph.is_ring else "grows here"}</b>'
    rows = (
        f'<div><code style="margin-left:{max(0, depth - 1)}ch">{"└ " if depth else ""}{markup(row.reference)}</code> '
        f"<span>{markup(row.description)}{marker if row.grows else ''}</span></div>"
        for depth, row in enumerate(finding._chain)
    )
    return f'{_faint("held by:")}<div class="lm-chain">{"".join(rows)}</div>'


def finding_html(finding: Finding, report: Report | None, as_images: bool) -> str:
    """Return all of a finding but its diagram."""
    amount = f'<span class="lm-faint lm-amount">{markup(wording.finding_amount(finding, report))}</span>'
    parts = [f'<p><b class="lm-title">{markup(finding.summary)}</b> {amount}</p>']
    parts += _source_html(wording.blamed_lines(finding), finding.cell_line, report._source if report else ())
    parts.append(f'<p class="lm-fix"><b>Fix:</b> {markup(finding.advice)}</p>')
    parts += _diff_html(finding, report)
    if finding._chain:
        parts.append(_chain_html(finding))
    parts.append(_faint(*finding._remarks))
    if stack := wording.stack_lines(finding):
        parts.append('<p class="lm-faint">allocated in:</p><pre>' + "\n".join(map(markup, stack)) + "</pre>")
    if report is None or len(report.findings) > 1:
        warmups = report._warmups if report else 0
        parts.append(
            charts_html(
                finding._series, warmups, as_images=as_images, height=64, title="This finding", unit=finding._run_unit
            )
        )
    return "".join(parts)


def _parts_html(top: Peak) -> str:
    parts, rest = peak.rows(top)
    if not parts:
        return ""
    rows = "".join(
        f'<tr><td>{spell_bytes(part.bytes)}</td><td><span style="color:{peak.ROLES[part.role][1]}">■</span>&nbsp;'
        f"{peak.ROLES[part.role][0]}</td><td><code>{markup(part.path)}</code>"
        f' <span class="lm-faint">{markup(part._detail)}</span></td></tr>'
        for part in parts
    )
    return f'<p>{markup(peak.alive(top))}</p><table class="lm-left lm-parts">{rows}</table>{_faint(rest)}'


def _peak_html(report: Report, as_images: bool) -> str:
    if not (top := report.peak):
        return ""
    badge = f'<b class="lm-verdict lm-{"leak" if top._error else "bounded"}">{peak.badge(top)}</b>'
    title = f'<span class="lm-headline">{badge} {markup(peak.headline(top, report._run_unit))}</span>'
    lines = "".join(_source_html(peak.lines(top), top.cell_line, report._source))
    advice = "".join(f'<p class="lm-fix"><b>To lower it:</b> {markup(text)}</p>' for text in top.advice)
    advice = re.sub("`([^`<]+)`", r"<code>\1</code>", advice)
    chart = peak_svg(bars, _GREY if as_images else "inherit") if (bars := peak.bars(top)) else ""
    chart = image(chart, peak.TITLE) if chart and as_images else chart
    columns = f'<div>{lines}{advice}</div><div class="lm-peak">{chart}{_parts_html(top)}</div>'
    return f'<div class="lm-finding">{title}<div class="lm-columns">{columns}</div>{_faint(*top._notes)}</div>'


def _types_html(changes: Sequence[TypeChange]) -> str:
    rows = "".join(
        f"<tr><td>{markup(change.name)}</td><td>{change.count_per_run:+,g}</td><td>{spell_bytes(change.bytes_per_run)}</td></tr>"
        for change in changes
    )
    table = (
        f'<table class="lm-types"><tr><th>Type</th><th>Objects per run</th><th>Bytes per run</th></tr>{rows}</table>'
    )
    return f'<details class="lm-section"><summary>Growth by type</summary>{table}</details>'


def _findings_html(findings: Sequence[Finding], report: Report | None, as_images: bool) -> str:
    return "".join(
        f'<div class="lm-finding lm-columns"><div>{finding_html(finding, report, as_images)}</div>{viewer}</div>'
        for finding, viewer in zip(findings, finding_viewers(findings, report, as_images), strict=True)
    )


def _body(report: Report, as_images: bool, offers_choice: bool = True) -> str:
    """Return all of a report but its notes. With `offers_choice`, the script shows one finding at a time."""
    findings = _findings_html(report.findings, report, as_images)
    if offers_choice and len(report.findings) > 1:
        findings = f'<div class="lm-findings">{findings}</div>'
    types = _types_html(report._types) if report._types and report.verdict != "clean" else ""
    asked_for = _peak_html(report, as_images) + watches_html(report, as_images)
    return headline_html(report) + overview_html(report, as_images) + findings + asked_for + types


def report_html(report: Report) -> str:
    """Return the report for a notebook's output."""
    return STYLESHEET + framed(scripted(_body(report, as_images=True) + notes_html(report)))


def panel_html(report: Report) -> str:
    """Return the content of the panel's first widget. The script comes with the copy."""
    warning = f'<p class="lm-notice lm-no-kernel">{_NO_KERNEL}</p>' if report.findings else ""
    return STYLESHEET + started(warning + _body(report, as_images=False))


def copy_html(report: Report, panel_class: str) -> str:
    """Return the copy that a saved notebook shows. It hides while the panel of that class is there."""
    panel, copy = f".{panel_class}", f".{panel_class}-copy"
    # One page of JupyterLab may show this output in two notebooks, of which only one has the panel.
    in_lab = f".jp-OutputArea-child:has({panel}) ~ :has({copy})"
    elsewhere = f"body:has({panel}) {copy}:not(.jp-OutputArea-child *)"
    style = f"<style>{in_lab}, {elsewhere} {{ display: none; }}</style>"
    return f'{style}<div class="lm-copy {panel_class}-copy">{report_html(report)}</div>'


def live_html(report: Report) -> str:
    """Return the report of a job that is still running. It has no diagrams, which are slow to draw."""
    findings = "".join(
        f'<div class="lm-finding">{finding_html(finding, report, True)}</div>' for finding in report.findings[:3]
    )
    overview = overview_html(report, as_images=True)
    return STYLESHEET + framed(headline_html(report) + overview + findings + _peak_html(report, as_images=True))


def document(subject: Report | Finding | Inventory) -> str:
    """Return a whole page that fetches nothing."""
    if isinstance(subject, Report):
        versions = ", ".join(f"{name} {version}" for name, version in subject._versions.items())
        title = wording.verdict_label(subject)
        body = scripted(_body(subject, as_images=False, offers_choice=False) + notes_html(subject) + _faint(versions))
    elif isinstance(subject, Inventory):
        title, body = subject.title, inventory_html(subject)
    else:
        title, body = subject.summary, scripted(_findings_html([subject], None, as_images=False))
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><meta name="color-scheme" content="light dark">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>leakmagic: {markup(title)}</title>{STYLESHEET}</head>"
        f'<body style="max-width:1400px;margin:24px auto;padding:0 16px">{framed(body)}</body></html>\n'
    )
