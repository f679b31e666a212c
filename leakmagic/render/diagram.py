"""The referrer diagram, as DOT."""

import textwrap
from collections.abc import Iterable, Sequence

import graphviz

from leakmagic.render import wording
from leakmagic.report import Arrow, Box, Finding, Graph, Inventory, Report
from leakmagic.units import plural

USUAL_BOXES = 40
# What is drawn straight on the background has these colours, which a page swaps for its theme's.
INK, FAINT_INK, STRESS = "#1f2329", "#69707a", "#d1342b"
_BOX_INK, _BOX_FAINT_INK = "#1f2328", "#4a5058"
_FIX_INK = "#1d7039"
# Graphviz measures text in one font and a browser draws it in another. These have like widths.
_FONT, _CODE_FONT = "DejaVu Sans,Verdana,sans-serif", "DejaVu Sans Mono,Menlo,Consolas,monospace"
_FEWEST_BOXES = 8
_MOST_FINDINGS = 24
_FINDINGS_PER_ROW = 3
_WRAP = 56
# Each kind has its own outline, so that colour is never the only sign.
_LOOKS = {
    "name": ("your variable", {"shape": "box", "style": "filled,bold", "fillcolor": "#fff3c4", "color": "#9a7400"}),
    "container": ("container", {"shape": "folder", "style": "filled", "fillcolor": "#eef0f3", "color": "#69707b"}),
    "tensor": (
        "tensor or array",
        {"shape": "box3d", "margin": "0.18,0.09", "style": "filled", "fillcolor": "#d9ebff", "color": "#2f6fb5"},
    ),
    "node": ("autograd node", {"shape": "box", "style": "filled,rounded", "fillcolor": "#ece0fb", "color": "#7b4fb8"}),
    "closure": (
        "closure or frame",
        {"shape": "component", "style": "filled", "fillcolor": "#d8f3e0", "color": "#2a8048"},
    ),
    "object": ("object", {"shape": "box", "style": "filled", "fillcolor": "#fafafa", "color": "#69707b"}),
    "native": ("outside Python", {"shape": "cylinder", "style": "filled", "fillcolor": "#ffe0d6", "color": "#b5482a"}),
    "line": ("line of code", {"shape": "note", "style": "filled", "fillcolor": "#fff3c4", "color": "#9a7400"}),
    "operator": (
        "native function",
        {"shape": "octagon", "style": "filled", "fillcolor": "#ece0fb", "color": "#7b4fb8"},
    ),
    "repeat": ("repeats", {"shape": "box", "style": "filled,dashed", "fillcolor": "#f6f6f6", "color": "#69707b"}),
}


def _text(text: str) -> str:
    """Graphviz expands \\N and its like even in HTML-like labels, and refuses an empty element."""
    return wording.markup(text).replace("\\", "\\\\") or " "


def _rows(text: str, size: int, colour: str, bold: bool = False, font: str = _FONT, wrap: int = _WRAP) -> list[str]:
    lines = [_text(line) for line in textwrap.wrap(text, wrap, max_lines=4, placeholder=" …")]
    style = f'POINT-SIZE="{size}" COLOR="{colour}" FACE="{font}"'
    return [f"<FONT {style}>{f'<B>{line}</B>' if bold else line}</FONT>" for line in lines]


def _label(rows: Iterable[str], align: str = "CENTER") -> str:
    cells = "".join(f'<TR><TD ALIGN="{align}">{row}</TD></TR>' for row in rows) or "<TR><TD> </TD></TR>"
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="1">{cells}</TABLE>>'


def _box_label(box: Box) -> str:
    details = [row for detail in box.details for row in _rows(detail, 10, _BOX_FAINT_INK, wrap=44)]
    return _label(_rows(box.title, 13 if box.kind == "name" else 11, _BOX_INK, bold=True, wrap=44) + details)


def _arrow_look(arrow: Arrow) -> dict[str, str]:
    # Which input of a node it is helps nobody, and would crowd the picture.
    lines = [] if arrow.label.startswith(".next_functions") else arrow.label.split("\n")
    rows = [row for line in lines for row in _rows(line, 10, STRESS if arrow.grows else INK, arrow.grows, wrap=32)]
    look = {"color": STRESS, "penwidth": "2.6"} if arrow.grows else {"color": FAINT_INK}
    return {**look, "label": _label((f" {row}" for row in rows), "LEFT")} if rows else look


def _draw(canvas: graphviz.Digraph, graph: Graph, prefix: str, count: int) -> None:
    for index, box in enumerate(graph.boxes[:count]):
        canvas.node(f"{prefix}{index}", _box_label(box), **_LOOKS[box.kind][1])
    for arrow in graph.arrows:
        if max(arrow.source, arrow.target) >= count:
            continue
        ends, look = [f"{prefix}{arrow.source}", f"{prefix}{arrow.target}"], _arrow_look(arrow)
        on_path = max(arrow.source, arrow.target) < graph.essential
        # A ring's first half runs down one side, and its second half back up the other.
        turns_up = arrow.source >= (graph.essential + 1) // 2 or arrow.target < arrow.source
        if graph.is_ring and on_path and turns_up:
            ends, look = ends[::-1], {**look, "dir": "back"}
        canvas.edge(*ends, weight="4" if on_path and not graph.is_ring else "1", **look)


def _caption(finding: Finding, number: str, report: Report | None, shown: int) -> str:
    rows = _rows(f"{number}{finding.summary}", 13, INK, bold=True) + _rows(
        wording.finding_amount(finding, report), 11, INK
    )
    for introduction, code in list(wording.blamed_lines(finding))[: 2 if finding.source_line else 1]:
        rows += _rows(introduction, 10, FAINT_INK) + _rows(code, 11, INK, font=_CODE_FONT)
    rows += _rows(f"Fix: {finding.advice}", 11, _FIX_INK, wrap=68)
    rows += _rows(left_out_text(finding._graph, shown), 10, FAINT_INK)
    return _label(rows, "LEFT")


def left_out_text(graph: Graph, shown: int) -> str:
    count = graph.omitted + len(graph.boxes[shown:])
    return f"not drawn: {plural(count, 'smaller object')}" if count else ""


def shown_boxes(graph: Graph, wanted: int | None = None, most: int = USUAL_BOXES) -> int:
    if wanted is None:
        wanted = min(graph.telling, most)
    return min(len(graph.boxes), max(graph.essential, wanted))


def _legend(kinds: set[str]) -> str:
    cells = [
        f'<TD BGCOLOR="{look["fillcolor"]}" COLOR="{look["color"]}" BORDER="1">{_rows(name, 9, _BOX_INK)[0]}</TD>'
        for kind, (name, look) in _LOOKS.items()
        if kind in kinds
    ]
    rows = ["".join(cells[start : start + 4]) for start in range(0, len(cells), 4)]
    meaning = "a thick arrow is the cause" if "line" in kinds else "an arrow means “holds”; a thick one is the cause"
    key = f'<TD COLSPAN="4">{_rows(meaning, 9, FAINT_INK)[0]}</TD>'
    body = "".join(f"<TR>{row}</TR>" for row in (*rows, key))
    return f'<<TABLE BORDER="0" CELLSPACING="4" CELLPADDING="2">{body}</TABLE>>'


def _canvas(background: str) -> graphviz.Digraph:
    return graphviz.Digraph(
        "referrers",
        graph_attr={"bgcolor": background, "fontname": _FONT, "pad": "0.2", "nodesep": "0.3", "ranksep": "0.22"},
        node_attr={"fontname": _FONT, "margin": "0.12,0.05", "height": "0.3"},
        edge_attr={"fontname": _FONT, "arrowsize": "0.7"},
    )


def bare_dot(graph: Graph, boxes: int | None = None, background: str = "transparent") -> str:
    """For a page, which has its own captions."""
    canvas, count = _canvas(background), shown_boxes(graph, boxes)
    _draw(canvas, graph, "box", count)
    canvas.attr(label=_legend({box.kind for box in graph.boxes[:count]}))
    return str(canvas.source)


def inventory_dot(inventory: Inventory) -> str:
    canvas = _canvas("white")
    canvas.attr(
        rankdir="LR", nodesep="0.15", labelloc="t", label=_label(_rows(inventory.title, 13, INK, True, wrap=80))
    )
    _draw(canvas, inventory.graph, "box", len(inventory.graph.boxes))
    return str(canvas.source)


def captioned_dot(findings: Sequence[Finding], report: Report | None = None, boxes: int | None = None) -> str:
    """A picture that explains itself. The findings share the boxes."""
    canvas, kinds = _canvas("white"), set[str]()
    drawn = findings[:_MOST_FINDINGS]
    title = []
    if report:
        colour = STRESS if report.verdict == "leak" and not wording.is_minor(report) else INK
        title = _rows(wording.verdict_label(report), 16, colour, bold=True) + _rows(
            wording.headline(report), 12, INK, wrap=72
        )
    if not drawn:
        canvas.node("verdict", _label(title), shape="box", style="rounded", color=FAINT_INK, margin="0.25")
        return str(canvas.source)
    with canvas.subgraph(name="cluster_all") as page:
        page.attr(label=_label(title) if title else "", peripheries="0")
        for index, finding in enumerate(drawn):
            count = shown_boxes(finding._graph, boxes, max(USUAL_BOXES // len(drawn), _FEWEST_BOXES))
            kinds |= {box.kind for box in finding._graph.boxes[:count]}
            with page.subgraph(name=f"cluster_{index}") as frame:
                caption = _caption(finding, f"{index + 1}. " if len(drawn) > 1 else "", report, count)
                frame.attr(label=caption, labeljust="l", peripheries="1", style="rounded", color="#c8cdd4", margin="14")
                _draw(frame, finding._graph, f"finding{index}_", count)
            if index >= _FINDINGS_PER_ROW:
                above = index - _FINDINGS_PER_ROW
                lowest = max(0, drawn[above]._graph.essential - 1)
                page.edge(f"finding{above}_{lowest}", f"finding{index}_0", style="invis")
    canvas.attr(label=_legend(kinds))
    return str(canvas.source)
