"""Charts of growth and of a peak, as SVG that needs no script and takes its text colour from the page."""

import math
from collections.abc import Iterator, Sequence

from leakmagic.render import peak
from leakmagic.render.wording import markup
from leakmagic.report import Series
from leakmagic.units import spell_bytes

WIDTH = 420
_LEFT, _RIGHT, _TOP, _AXIS, _LEGEND_ROW = 58, 12, 24, 34, 16
# Told apart by dashes too, and legible on white and on black.
_STYLES = (("#2f7ed8", ""), ("#d9730d", "7 3"), ("#1a9e77", "2 3"), ("#b160c9", "9 3 2 3"), ("#8a8a8a", "4 4"))
_TITLES = {
    "bytes": "Memory kept since the warm-up",
    "objects": "Objects kept",
    "resources": "Open in the process",
    "watch": "Watched value",
}
_LONGEST_NAME = 26
_LETTER, _BAR, _BAR_ROW, _TOTAL, _KEY = 6.7, 300, 20, 96, 115
"""A code letter's width; the longest bar; a row's height; the room for a total, and for a role in the legend."""


def _round_step(span: float, least: float) -> float:
    """Return the distance between ticks: 1, 2 or 5 times a power of ten, giving at most five ticks."""
    rough = max(span / 4, least)
    power = 10 ** math.floor(math.log10(rough))
    return float(next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough))


def _spell(value: float, group: str) -> str:
    return spell_bytes(value) if group == "bytes" else f"{value:,.7g}"


class _Plot:
    """The scales of one chart."""

    def __init__(self, series: Sequence[Series], height: int, least_top: int, noun: str) -> None:
        self._noun = noun
        self.group, self.bottom = series[0].group, _TOP + height
        self.last = max(2, *(max(line.executions) for line in series))
        values = [value for line in series for value in line.values]
        lowest, highest = min(0, *values), max(least_top, *values)
        if lowest == highest:
            highest += 1
        self.step = _round_step(highest - lowest, 1 if all(value == int(value) for value in values) else 1e-300)
        self.low, self.high = math.floor(lowest / self.step) * self.step, math.ceil(highest / self.step) * self.step

    def x(self, execution: float) -> float:
        return round(_LEFT + (WIDTH - _LEFT - _RIGHT) * execution / self.last, 1)

    def y(self, value: float) -> float:
        return round(self.bottom - (self.bottom - _TOP) * (value - self.low) / (self.high - self.low), 1)

    def axes(self, warmups: int) -> Iterator[str]:
        if self.x(warmups) - _LEFT > 1:
            width = self.x(warmups) - _LEFT
            yield f'<rect x="{_LEFT}" y="{_TOP}" width="{width:.1f}" height="{self.bottom - _TOP}" opacity=".1"/>'
            turn = f"translate({_LEFT + max(width / 2 + 3, 9):.1f} {_TOP + 4}) rotate(-90)"
            yield f'<text transform="{turn}" text-anchor="end" font-size="10" opacity=".7">warm-up</text>'
        for tick in range(round(self.low / self.step), round(self.high / self.step) + 1):
            y, shade = self.y(tick * self.step), 0.14 if tick else 0.5
            yield f'<path d="M{_LEFT} {y}H{WIDTH - _RIGHT}" stroke="currentColor" opacity="{shade}"/>'
            yield f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{_spell(tick * self.step, self.group)}</text>'
        for execution in range(0, self.last + 1, int(_round_step(self.last * 0.6, 1))):
            yield f'<text x="{self.x(execution)}" y="{self.bottom + 14}" text-anchor="middle">{execution:,}</text>'
        middle = self.x(self.last / 2)
        yield f'<text x="{middle}" y="{self.bottom + 27}" text-anchor="middle" opacity=".7">{self._noun}</text>'

    def line(self, series: Series, colour: str, pen: str) -> Iterator[str]:
        points = list(zip(series.executions, series.values, strict=True))
        yield f'<polyline points="{" ".join(f"{self.x(run)},{self.y(value)}" for run, value in points)}" {pen}/>'
        dot = 2.5 if len(points) <= 20 else 0.1
        for run, value in points:
            tip = f"{markup(series.name)}, {self._noun} {run:,}: {_spell(value, self.group)}"
            circle = f'cx="{self.x(run)}" cy="{self.y(value)}" r="{dot}" fill="{colour}"'
            yield f'<circle {circle} stroke="transparent" stroke-width="9"><title>{tip}</title></circle>'


def chart_svg(
    series: Sequence[Series], warmups: int, height: int, title: str, ink: str, least_top: int, noun: str
) -> str:
    """Return one chart for series that are all of one group."""
    series = series[: len(_STYLES)]
    plot = _Plot(series, height, least_top, noun)
    title = title or _TITLES[plot.group]
    parts = [_heading(title), *plot.axes(warmups)]
    for index, (line, (colour, dashes)) in enumerate(zip(series, _STYLES, strict=False)):
        pen = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes or "none"}"'
        parts += plot.line(line, colour, pen)
        x, y = _LEFT + index % 2 * 185, plot.bottom + _AXIS + 6 + index // 2 * _LEGEND_ROW
        name = line.name if len(line.name) <= _LONGEST_NAME else "…" + line.name[1 - _LONGEST_NAME :]
        parts.append(f'<path d="M{x} {y}h20" {pen}/><text x="{x + 25}" y="{y + 4}">{markup(name)}</text>')
    total = plot.bottom + _AXIS + (len(series) + 1) // 2 * _LEGEND_ROW
    return _svg(parts, WIDTH, total, title, ink)


def peak_svg(bars: Sequence[peak.Bar], ink: str) -> str:
    """Return the peak's picture: a bar for each line, stacked by role."""
    left = round(_LETTER * max(len(bar.label) for bar in bars)) + 14
    width, parts = left + _BAR + _TOTAL, [_heading(peak.TITLE)]
    for row, bar in enumerate(bars):
        x, y, weight = float(left), _TOP + row * _BAR_ROW, ' font-weight="700"' if bar.is_peak else ""
        if bar.is_peak:
            parts.append(f'<rect y="{y - 2}" width="{width}" height="{_BAR_ROW}" opacity=".1"/>')
        font = 'font-family="ui-monospace, monospace" xml:space="preserve" style="white-space:pre"'
        parts.append(f'<text x="2" y="{y + 12}" {font}{weight}>{markup(bar.label)}</text>')
        for role, size, share in bar.segments:
            name, colour = peak.ROLES[role]
            box = f'x="{x:.1f}" y="{y}" width="{share * _BAR:.1f}" height="{_BAR_ROW - 4}" fill="{colour}"'
            parts.append(f"<rect {box}><title>{name}: {spell_bytes(size)}</title></rect>")
            x += share * _BAR
        parts.append(f'<text x="{x + 6:.1f}" y="{y + 12}"{weight}>{bar.caption}</text>')
    y = _TOP + len(bars) * _BAR_ROW + 6
    for index, role in enumerate(peak.drawn_roles(bars)):
        (name, colour), (row, column) = peak.ROLES[role], divmod(index, 3)
        x, top = left + column * _KEY, y + row * _LEGEND_ROW
        parts.append(f'<rect x="{x}" y="{top}" width="10" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{x + 14}" y="{top + 9}">{name}</text>')
    return _svg(parts, width, y + 2 * _LEGEND_ROW, peak.TITLE, ink)


def _heading(title: str) -> str:
    return f'<text x="2" y="12" font-weight="600" font-size="12">{markup(title)}</text>'


def _svg(parts: Sequence[str], width: int, height: int, title: str, ink: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="lm-chart" role="img" aria-label="{markup(title)}" '
        f'width="{width}" height="{height}" viewBox="0 0 {width} {height}" fill="currentColor" style="color:{ink}" '
        f'font-family="system-ui, sans-serif" font-size="11">{"".join(parts)}</svg>'
    )
