"""The report as HTML: the pieces that the panel shows, and the static page that they make."""

import base64
import re
from collections.abc import Iterator, Sequence
from importlib import resources

from leakmagic.render import diagram, diff, wording
from leakmagic.render.chart import chart_svg
from leakmagic.render.layout import DrawingError, draw
from leakmagic.render.text import chain_lines
from leakmagic.render.wording import markup
from leakmagic.report import Finding, Graph, Inventory, Report, Series, TypeChange
from leakmagic.units import run_noun, spell_bytes

_CONTEXT_LINES = 5
_GREY = "#7d848d"  # an <img> cannot see the page's theme, and this reads on both
# Scaled to fit, the noise of a clean check would look like growth.
_CLEAN_CHART_BYTES = 100_000
_MOST_DIAGRAMS = 6
STYLESHEET = f"<style>{resources.files(__package__).joinpath('style.css').read_text(encoding='utf-8')}</style>"


def framed(html: str) -> str:
    """The last two classes keep MathJax away from dollar signs."""
    return f'<div class="lm tex2jax_ignore mathjax_ignore">{html}</div>'


def _faint(*texts: str) -> str:
    return "".join(f'<p class="lm-faint">{markup(text)}</p>' for text in texts)


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _image(svg: bytes, alternative: str) -> str:
    """Jupyter strips inline SVG from a notebook that is not trusted, but keeps an image."""
    return f'<img alt="{markup(alternative)}" src="{data_url("image/svg+xml", svg)}">'


def headline_html(report: Report) -> str:
    style = "minor" if wording.is_minor(report) else report.verdict
    changes = "".join(f"<p>{markup(change)}</p>" for change in wording.under_headline(report))
    badge = f'<span class="lm-verdict lm-{style}">{wording.verdict_label(report)}</span>'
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
        f"<tr><td>{number}. <code>{markup(one.path)}</code></td><td>{markup(one.detail)}</td>"
        f"<td><code>{'<br>'.join(map(markup, one.release.splitlines()))}</code></td></tr>"
        for number, one in enumerate(inventory.holdings, 1)
    )
    table = f'<table class="lm-left"><tr><th>Held by</th><th></th><th>To let go</th></tr>{rows}</table>' if rows else ""
    notes = _faint(*inventory.notes)
    picture = f'<div class="lm-diagram">{_drawn_image(diagram.inventory_dot(inventory))}</div>' if rows else ""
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
    groups = [[one for one in series if one.group == group] for group in dict.fromkeys(one.group for one in series)]
    ink = _GREY if as_images else "inherit"
    charts = [chart_svg(group, warmups, height, title, ink, least_top, run_noun(unit)) for group in groups]
    if as_images:
        charts = [_image(chart.encode(), "growth chart") for chart in charts]
    return f'<div class="lm-charts">{"".join(charts)}</div>'


def overview_html(report: Report, as_images: bool) -> str:
    if report.verdict == "clean":
        series = [one for one in report._series if one.group == "bytes"]
        return charts_html(
            series, report._warmups, as_images=as_images, height=56, least_top=_CLEAN_CHART_BYTES, unit=report._run_unit
        )
    return charts_html(report._series, report._warmups, as_images=as_images, unit=report._run_unit)


def _source_html(finding: Finding, source: Sequence[str]) -> Iterator[str]:
    blamed = finding.cell_line.line if finding.cell_line else 0
    for index, (introduction, code) in enumerate(wording.blamed_lines(finding)):
        yield _faint(introduction)
        if index == 0 and 0 < blamed <= len(source):
            numbers = range(max(1, blamed - _CONTEXT_LINES), min(len(source), blamed + 2) + 1)
            rows = {n: f"{'▶' if n == blamed else ' '}{n:3}  {markup(source[n - 1].expandtabs(4))}" for n in numbers}
            rows[blamed] = f'<span class="lm-blamed">{rows[blamed]}</span>'
            yield "<pre>" + "\n".join(rows.values()) + "</pre>"
        elif code:
            yield f"<pre>{markup(code)}</pre>"


def _diff_html(finding: Finding, report: Report | None) -> Iterator[str]:
    if report and (changed := diff.changed_lines(finding, report)):
        styles = {"-": "lm-removed", "+": "lm-added"}
        rows = (f'<span class="{styles[sign]}">{sign} {markup(code.expandtabs(4))}</span>' for sign, code in changed)
        yield "<pre>" + "\n".join(rows) + "</pre>" + _faint(diff.how_to_apply(finding, report))


def finding_html(finding: Finding, report: Report | None, as_images: bool) -> str:
    """All but the diagram."""
    amount = markup(wording.finding_amount(finding, report))
    parts = [
        f'<p><span class="lm-title">{markup(finding.summary)}</span> &nbsp;<span class="lm-faint">{amount}</span></p>'
    ]
    parts += _source_html(finding, report._source if report else ())
    parts.append(f'<p class="lm-fix"><b>Fix:</b> {markup(finding.advice)}</p>')
    parts += _diff_html(finding, report)
    if finding._chain:
        parts.append('<p class="lm-faint">held by:</p><pre>' + "\n".join(map(markup, chain_lines(finding))) + "</pre>")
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


def diagram_html(graph: Graph, boxes: int | None = None) -> str:
    """Inline, so that it follows the theme."""
    try:
        svg = draw(diagram.bare_dot(graph, boxes), "svg").decode()
    except DrawingError as error:
        return f"<p>{markup(str(error))}</p>"
    svg = re.sub(r"<title>[^<]*</title>|<!--.*?-->", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    # Only inside tags: a user's text may look like an attribute too.
    svg = re.sub(r"<[^>]*>", lambda tag: _themed(tag[0]), svg)
    left_out = diagram.left_out_text(graph, diagram.shown_boxes(graph, boxes))
    return svg + _faint(left_out)


def _themed(tag: str) -> str:
    tag = tag.replace(f'"{diagram.INK}"', '"currentColor"').replace(f'"{diagram.FAINT_INK}"', '"#858c96"')
    return tag.replace("<svg ", '<svg role="img" aria-label="referrer diagram" style="max-width:100%;height:auto" ')


def zoomed(html: str, factor: float) -> str:
    """Scale what `diagram_html` gave. At 1 it fits the column; beyond that the picture scrolls, without its text."""
    if width := re.search(r'<svg [^>]*width="(\d+)pt"', html):
        html = html.replace("max-width:100%", f"width:min({int(width[1]) * factor * 1.1:.0f}px,{factor:.0%})", 1)
    picture, end, left_out = html.rpartition("</svg>")
    scrolling = f'<div class="lm-diagram" style="max-height:720px">{picture}{end}</div>'
    return f'{scrolling}<div style="text-align:center">{left_out}</div>'


def _drawn_image(dot: str) -> str:
    try:
        return _image(draw(dot, "svg"), "referrer diagram")
    except DrawingError as error:
        return f"<p>{markup(str(error))}</p>"


def _diagram_image(graph: Graph) -> str:
    left_out = diagram.left_out_text(graph, diagram.shown_boxes(graph))
    return _drawn_image(diagram.bare_dot(graph, background="white")) + _faint(left_out)


def types_html(changes: Sequence[TypeChange]) -> str:
    rows = "".join(
        f"<tr><td>{markup(one.name)}</td><td>{one.count_per_run:+,g}</td><td>{spell_bytes(one.bytes_per_run)}</td></tr>"
        for one in changes
    )
    return f"<table><tr><th>Type</th><th>Objects per run</th><th>Bytes per run</th></tr>{rows}</table>"


def _finding_section(finding: Finding, report: Report | None, as_images: bool, is_drawn: bool = True) -> str:
    picture = '<p class="lm-faint">Export this finding to see its diagram.</p>'
    if is_drawn:
        picture = _diagram_image(finding._graph) if as_images else diagram_html(finding._graph)
    columns = f'<div>{finding_html(finding, report, as_images)}</div><div class="lm-diagram">{picture}</div>'
    return f'<div class="lm-finding lm-columns">{columns}</div>'


def _body(report: Report, as_images: bool) -> str:
    parts = [overview_html(report, as_images)]
    parts += (_finding_section(one, report, as_images, n < _MOST_DIAGRAMS) for n, one in enumerate(report.findings))
    parts.append(watches_html(report, as_images))
    if report._types and report.verdict != "clean":
        parts.append(f"<details><summary>Growth by type</summary>{types_html(report._types)}</details>")
    return "".join(parts) + notes_html(report)


def report_html(report: Report) -> str:
    """For a notebook's output."""
    return STYLESHEET + framed(headline_html(report) + _body(report, as_images=True))


def live_html(report: Report) -> str:
    """While the job runs. It has no diagrams, which are slow to draw."""
    findings = "".join(
        f'<div class="lm-finding">{finding_html(one, report, True)}</div>' for one in report.findings[:3]
    )
    return STYLESHEET + framed(headline_html(report) + overview_html(report, as_images=True) + findings)


def folded_html(report: Report) -> str:
    """The copy that stays in a saved notebook. It is closed, since the panel above it says the same."""
    summary = f"Saved copy: {wording.verdict_label(report)}, {markup(wording.headline(report))}"
    details = f'<summary class="lm-faint">{summary}</summary>{headline_html(report)}{_body(report, as_images=True)}'
    return STYLESHEET + framed(f"<details>{details}</details>")


def document(subject: Report | Finding | Inventory) -> str:
    """One file that fetches nothing."""
    if isinstance(subject, Report):
        versions = ", ".join(f"{name} {version}" for name, version in subject._versions.items())
        title = wording.verdict_label(subject)
        body = f"{headline_html(subject)}{_body(subject, as_images=False)}{_faint(versions)}"
    elif isinstance(subject, Inventory):
        title, body = subject.title, inventory_html(subject)
    else:
        title, body = subject.summary, _finding_section(subject, None, as_images=False)
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><meta name="color-scheme" content="light dark">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>leakmagic: {markup(title)}</title>{STYLESHEET}</head>"
        f'<body style="max-width:1100px;margin:24px auto;padding:0 16px">{framed(body)}</body></html>\n'
    )
