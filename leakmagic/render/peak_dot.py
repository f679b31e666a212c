"""A peak, as the label of one box in an exported picture."""

from collections.abc import Iterable

from leakmagic.render import peak
from leakmagic.render.dot import CODE_FONT, FAINT_INK, FIX_INK, FONT, INK, label, text_rows
from leakmagic.report import Peak
from leakmagic.units import spell_bytes

_LONGEST_BAR = 320


def _table(rows: Iterable[Iterable[str]]) -> str:
    cells = "".join(f"<TR>{''.join(row)}</TR>" for row in rows)
    return f'<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="1">{cells}</TABLE>'


def _cell(text: str, colour: str = INK, bold: bool = False, font: str = FONT) -> str:
    return f'<TD ALIGN="LEFT">{"".join(text_rows(text, 10, colour, bold, font, wrap=90, most=1))}  </TD>'


def _block(width: int, colour: str = "white") -> str:
    return f'<TD FIXEDSIZE="TRUE" WIDTH="{width}" HEIGHT="13" CELLPADDING="0" BGCOLOR="{colour}"></TD>'


def _bar_row(bar: peak.Bar) -> list[str]:
    blocks = [(width, peak.ROLES[role][1]) for role, _, share in bar.segments if (width := round(share * _LONGEST_BAR))]
    # Graphviz would spread a short bar's blocks over the column.
    rest = _LONGEST_BAR + len(peak.ROLES) - sum(width for width, _ in blocks)
    stack = _table([[*(_block(*block) for block in blocks), _block(rest)]])
    return [
        _cell(bar.label, bold=bar.is_peak, font=CODE_FONT),
        f"<TD>{stack}</TD>",
        _cell(bar.caption, bold=bar.is_peak),
    ]


def peak_label(top: Peak, unit: str) -> str:
    rows = text_rows(f"{peak.badge(top)}: {peak.headline(top, unit)}", 13, INK, bold=True, wrap=80)
    for introduction, code in peak.lines(top):
        rows += text_rows(introduction, 10, FAINT_INK) + text_rows(code, 11, INK, font=CODE_FONT, wrap=90)
    if bars := peak.bars(top):
        keys = (f"{_block(13, peak.ROLES[role][1])}{_cell(peak.ROLES[role][0])}" for role in peak.drawn_roles(bars))
        rows += [" ", *text_rows(peak.TITLE, 11, INK, bold=True), _table(map(_bar_row, bars))]
        rows += [_table([[*keys, _block(1)]])]
    parts, rest = peak.rows(top)
    listed = [
        list(map(_cell, (spell_bytes(part.bytes), peak.ROLES[part.role][0], peak.holder(part)))) for part in parts
    ]
    if listed:
        rows += [
            " ",
            *text_rows(peak.alive(top), 11, INK, wrap=110),
            _table(listed),
            *text_rows(rest, 10, FAINT_INK),
            " ",
        ]
    rows += (row for advice in top.advice for row in text_rows(f"To lower it: {advice}", 11, FIX_INK, wrap=100))
    return label(rows, "LEFT")
