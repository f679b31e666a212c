"""Text in Graphviz's HTML-like labels."""

import textwrap
from collections.abc import Iterable

from leakmagic.render import wording

# What is drawn straight on the background has these colours, which style.css swaps for its theme's.
INK, FAINT_INK, STRESS = "#1f2329", "#69707a", "#d1342b"
FIX_INK = "#1d7039"
# Graphviz measures text in one font and a browser draws it in another. These have like widths.
FONT, CODE_FONT = "DejaVu Sans,Verdana,sans-serif", "DejaVu Sans Mono,Menlo,Consolas,monospace"
_WRAP = 56


def _text(text: str) -> str:
    """Escape text for a label. Graphviz expands its backslash codes even there, and refuses an empty element."""
    return wording.markup(text).replace("\\", "\\\\") or " "


def text_rows(
    text: str, size: int, colour: str, bold: bool = False, font: str = FONT, wrap: int = _WRAP, most: int = 4
) -> list[str]:
    lines = [_text(line) for line in textwrap.wrap(text, wrap, max_lines=most, placeholder=" …")]
    style = f'POINT-SIZE="{size}" COLOR="{colour}" FACE="{font}"'
    return [f"<FONT {style}>{f'<B>{line}</B>' if bold else line}</FONT>" for line in lines]


def label(rows: Iterable[str], align: str = "CENTER") -> str:
    cells = "".join(f'<TR><TD ALIGN="{align}">{row}</TD></TR>' for row in rows) or "<TR><TD> </TD></TR>"
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="1">{cells}</TABLE>>'
