"""Widgets that the parts of the panel share."""

from typing import Any

import ipywidgets as widgets

from leakmagic.render.page import framed


def html(content: str = "", **layout: str) -> Any:
    return widgets.HTML(framed(content), layout=layout)


def fold(title: str, *children: Any) -> Any:
    """A section that starts closed."""
    section = widgets.Accordion([widgets.VBox(children)], selected_index=None)
    section.set_title(0, title)
    return section
