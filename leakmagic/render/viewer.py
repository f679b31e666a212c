"""Diagrams for a page. Each is a plain picture, with the other layouts that `viewer.js` offers where scripts run."""

import base64
import gzip
import json
import re
from collections.abc import Sequence

from leakmagic.render import diagram
from leakmagic.render.diagram import DiagramView
from leakmagic.render.elements import image, scripted
from leakmagic.render.layout import DrawingError, draw_each
from leakmagic.render.wording import markup
from leakmagic.report import Finding, Inventory, Report


def finding_viewers(findings: Sequence[Finding], report: Report | None, as_images: bool) -> list[str]:
    diagrams = [(diagram.views(finding._graph), diagram.caption_lines(finding, report)) for finding in findings]
    return _viewers(diagrams, as_images)


def inventory_viewer(inventory: Inventory) -> str:
    view = DiagramView(diagram.inventory_dot(inventory, is_titled=False))
    return scripted(_viewers([([view], [inventory.title])], as_images=True)[0])


def _viewers(diagrams: Sequence[tuple[list[DiagramView], list[str]]], as_images: bool) -> list[str]:
    try:
        svgs = map(_bare, draw_each([view.dot for views, _ in diagrams for view in views]))
    except DrawingError as error:
        return [f"<p>{markup(str(error))}</p>"] * len(diagrams)
    return [_viewer(views, [next(svgs) for _ in views], caption, as_images) for views, caption in diagrams]


def _bare(svg: str) -> str:
    """Strip Graphviz's names for things, which would show as tooltips, and its ids, which a page would have twice."""
    svg = re.sub(r"<title>[^<]*</title>|<!--.*?-->", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    return re.sub(r'<g id="[^"]*"', "<g", svg)


def _viewer(views: list[DiagramView], svgs: list[str], caption: list[str], as_images: bool) -> str:
    content = {
        "caption": caption,
        "views": [
            {"svg": svg, "leftOut": view.left_out, "opens": view.opens} for view, svg in zip(views, svgs, strict=True)
        ],
    }
    # Packed, since a notebook stores it and the views repeat each other.
    packed = base64.b64encode(gzip.compress(json.dumps(content).encode(), mtime=0)).decode()
    picture = svgs[0].replace("<svg ", '<svg role="img" aria-label="referrer diagram" ', 1)
    if as_images:
        picture = image(svgs[0], "referrer diagram")
    return f'<div class="lm-diagram" data-views="{packed}">{picture}<p class="lm-faint">{views[0].left_out}</p></div>'
