"""The referrer diagram, as DOT."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import graphviz

from leakmagic.render import wording
from leakmagic.render.dot import CODE_FONT, FAINT_INK, FIX_INK, FONT, INK, STRESS, label, text_rows
from leakmagic.render.peak_dot import peak_label
from leakmagic.report import Arrow, Box, Finding, Fold, Graph, Inventory, Report
from leakmagic.units import plural

_USUAL_BOXES = 40
_BOX_INK, _BOX_FAINT_INK = "#1f2328", "#4a5058"
_FEWEST_BOXES = 8
_MOST_FINDINGS = 24
_FINDINGS_PER_ROW = 3
_WIDE_FAN = 6
_MOST_FIX_ROWS = 10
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


class DiagramView(NamedTuple):
    """One layout of a diagram."""

    dot: str
    left_out: str = ""
    opens: int | None = None
    """The box whose fold is open."""


def _box_label(box: Box) -> str:
    details = [row for detail in box.details for row in text_rows(detail, 10, _BOX_FAINT_INK, wrap=44)]
    return label(text_rows(box.title, 13 if box.kind == "name" else 11, _BOX_INK, bold=True, wrap=44) + details)


def _arrow_look(arrow: Arrow) -> dict[str, str]:
    # Which input of a node it is helps nobody, and would crowd the picture.
    lines = [] if arrow.label.startswith(".next_functions") else arrow.label.split("\n")
    rows = [row for line in lines for row in text_rows(line, 10, STRESS if arrow.grows else INK, arrow.grows, wrap=32)]
    look = {"color": STRESS, "penwidth": "2.6"} if arrow.grows else {"color": FAINT_INK}
    return {**look, "label": label((f" {row}" for row in rows), "LEFT")} if rows else look


def _draw(canvas: graphviz.Digraph, graph: Graph, prefix: str, count: int) -> str:
    """Draw the graph's first `count` boxes, and return the name of the lowest."""
    for index, box in enumerate(graph.boxes[:count]):
        classes = f"lm-box-{index}"  # for viewer.js
        if box.kind == "name":
            classes += " lm-name"
        canvas.node(f"{prefix}{index}", _box_label(box), **_LOOKS[box.kind][1], **{"class": classes})
    arrows = [arrow for arrow in graph.arrows if max(arrow.source, arrow.target) < count]
    fans, depths = Counter(arrow.source for arrow in arrows), Counter({0: 0})
    for arrow in arrows:
        upper, lower, look = arrow.source, arrow.target, _arrow_look(arrow)
        on_path = max(upper, lower) < graph.essential
        # A ring's first half runs down one side, and its second half back up the other.
        if graph.is_ring and on_path and (upper >= (graph.essential + 1) // 2 or lower < upper):
            upper, lower, look = lower, upper, {**look, "dir": "back"}
        # A heavy arrow is kept upright. Those of a wide fan give way, so that each branch stands over its own boxes.
        is_in_fan = fans[arrow.source] >= _WIDE_FAN
        weight, length = (1, 2) if is_in_fan else (8, 1)
        if on_path and not graph.is_ring:
            weight = 32
        canvas.edge(f"{prefix}{upper}", f"{prefix}{lower}", weight=str(weight), minlen=str(length), **look)
        depths[lower] = max(depths[lower], depths[upper] + length)
    return f"{prefix}{depths.most_common(1)[0][0]}"


def _caption(finding: Finding, number: str, report: Report | None, shown: int) -> str:
    rows = text_rows(f"{number}{finding.summary}", 13, INK, bold=True) + text_rows(
        wording.finding_amount(finding, report), 11, INK
    )
    for introduction, code in list(wording.blamed_lines(finding))[: 2 if finding.source_line else 1]:
        rows += text_rows(introduction, 10, FAINT_INK) + text_rows(code, 11, INK, font=CODE_FONT)
    rows += text_rows(f"Fix: {finding.advice}", 11, FIX_INK, wrap=68, most=_MOST_FIX_ROWS)
    rows += text_rows(_left_out_text(finding._graph, shown), 10, FAINT_INK)
    return label(rows, "LEFT")


def caption_lines(finding: Finding, report: Report | None) -> list[str]:
    """Return the caption for a picture that the viewer saves."""
    blamed = (f"{introduction} {code}" for introduction, code in wording.blamed_lines(finding))
    texts = (finding.summary, wording.finding_amount(finding, report), *blamed, f"Fix: {finding.advice}")
    return [line for text in texts for line in textwrap.wrap(wording.printable(text), 80, subsequent_indent="  ")]


def _left_out_text(graph: Graph, shown: int) -> str:
    count = graph.omitted + len(graph.boxes[shown:])
    return f"not drawn: {plural(count, 'smaller object')}" if count else ""


def _shown_boxes(graph: Graph, most: int = _USUAL_BOXES) -> int:
    return min(len(graph.boxes), max(graph.essential, min(graph.telling, most)))


def _legend(kinds: set[str]) -> str:
    cells = [
        f'<TD BGCOLOR="{look["fillcolor"]}" COLOR="{look["color"]}" BORDER="1">{text_rows(name, 10, _BOX_INK)[0]}</TD>'
        for kind, (name, look) in _LOOKS.items()
        if kind in kinds
    ]
    rows = ["".join(cells[start : start + 4]) for start in range(0, len(cells), 4)]
    meaning = "a thick arrow is the cause" if "line" in kinds else "an arrow means “holds”; a thick one is the cause"
    key = f'<TD COLSPAN="4">{text_rows(meaning, 10, FAINT_INK)[0]}</TD>'
    body = "".join(f"<TR>{row}</TR>" for row in (*rows, key))
    return f'<<TABLE BORDER="0" CELLSPACING="4" CELLPADDING="4">{body}</TABLE>>'


def _canvas() -> graphviz.Digraph:
    return graphviz.Digraph(
        "referrers",
        graph_attr={"bgcolor": "white", "fontname": FONT, "pad": "0.2", "nodesep": "0.3", "ranksep": "0.22"},
        node_attr={"fontname": FONT, "margin": "0.12,0.05", "height": "0.3"},
        edge_attr={"fontname": FONT, "arrowsize": "0.7"},
    )


def views(graph: Graph) -> list[DiagramView]:
    """Return the layouts for a page: the usual one, one with every box, and one with each fold open."""
    usual, every = _shown_boxes(graph), len(graph.boxes)
    closed = [_view(graph, count) for count in dict.fromkeys((usual, every))]
    opened = [(_opened(graph, fold, usual if fold.box < usual else every), fold.box) for fold in graph.folds]
    return closed + [_view(unfolded, len(unfolded.boxes), box) for unfolded, box in opened]


def _view(graph: Graph, count: int, opens: int | None = None) -> DiagramView:
    canvas = _canvas()
    _draw(canvas, graph, "box", count)
    canvas.attr(label=_legend({box.kind for box in graph.boxes[:count]}))
    return DiagramView(str(canvas.source), _left_out_text(graph, count), opens)


def _opened(graph: Graph, fold: Fold, count: int) -> Graph:
    """Return a graph of the first `count` boxes and those of the fold."""
    cut = len(graph.boxes) - count

    def moved(position: int) -> int:
        return position - cut if position >= len(graph.boxes) else position

    boxes = (*graph.boxes[: fold.box], fold.alone, *graph.boxes[fold.box + 1 : count], *fold.boxes)
    arrows = [arrow for arrow in graph.arrows if max(arrow.source, arrow.target) < count]
    arrows += (replace(arrow, source=moved(arrow.source), target=moved(arrow.target)) for arrow in fold.arrows)
    return replace(graph, boxes=boxes, arrows=tuple(arrows), omitted=graph.omitted + cut + fold.omitted, folds=())


def inventory_dot(inventory: Inventory, is_titled: bool = True) -> str:
    canvas = _canvas()
    canvas.attr(rankdir="LR", nodesep="0.15")
    if is_titled:
        canvas.attr(labelloc="t", label=label(text_rows(inventory.title, 13, INK, True, wrap=80)))
    _draw(canvas, inventory.graph, "box", len(inventory.graph.boxes))
    return str(canvas.source)


def captioned_dot(findings: Sequence[Finding], report: Report | None = None) -> str:
    """Return a picture that explains itself. The findings share the usual number of boxes between them."""
    canvas, kinds = _canvas(), set[str]()
    drawn = findings[:_MOST_FINDINGS]
    title = []
    if report:
        colour = STRESS if report.verdict == "leak" and not wording.is_minor(report) else INK
        title = text_rows(wording.verdict_label(report), 16, colour, bold=True) + text_rows(
            wording.headline(report), 12, INK, wrap=72
        )
    frame_look = {"shape": "box", "style": "rounded", "color": FAINT_INK, "margin": "0.25"}
    if report and report.peak:
        canvas.node("peak", peak_label(report.peak, report._run_unit), **frame_look)
    if not drawn:
        canvas.node("verdict", label(title), **frame_look)
        if report and report.peak:
            canvas.edge("verdict", "peak", style="invis")
        return str(canvas.source)
    if len(findings) > len(drawn):
        title += text_rows(f"not drawn: {plural(len(findings) - len(drawn), 'smaller finding')}", 10, FAINT_INK)
    with canvas.subgraph(name="cluster_all") as page:
        page.attr(label=label(title) if title else "", peripheries="0")
        for index, finding in enumerate(drawn):
            # Left alone, clusters come in any order. So each row hangs from a hidden point, which hangs from the last.
            row, column = divmod(index, _FINDINGS_PER_ROW)
            if not column:
                page.node(f"row{row}", "", shape="point", style="invis", height="0", ordering="out")
            count = _shown_boxes(finding._graph, max(_USUAL_BOXES // len(drawn), _FEWEST_BOXES))
            kinds |= {box.kind for box in finding._graph.boxes[:count]}
            with page.subgraph(name=f"cluster_{index}") as frame:
                caption = _caption(finding, f"{index + 1}. " if len(drawn) > 1 else "", report, count)
                frame.attr(label=caption, labeljust="l", peripheries="1", style="rounded", color="#c8cdd4", margin="14")
                lowest = _draw(frame, finding._graph, f"finding{index}_", count)
            page.edge(f"row{row}", f"finding{index}_0", style="invis")
            if (row + 1) * _FINDINGS_PER_ROW < len(drawn):
                page.edge(lowest, f"row{row + 1}", style="invis")
    canvas.attr(label=_legend(kinds))
    return str(canvas.source)
