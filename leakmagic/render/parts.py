"""Widgets that the parts of the panel share."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
from traitlets import Int, observe

from leakmagic.render.page import framed


def html(content: str = "", **layout: str) -> Any:
    return widgets.HTML(framed(content), layout=layout)


class _Section(widgets.VBox):  # type: ignore[misc]
    """As an Accordion of one, but its title is a button, which the keyboard can reach."""

    selected_index = Int(None, allow_none=True)
    """0 while it is open."""

    def __init__(self, title: str, children: Sequence[Any]) -> None:
        self._title = widgets.Button(description=title).add_class("lm-toggle")
        self._title.on_click(self._toggle)
        self._body = widgets.VBox(children, layout={"display": "none", "padding": "6px 0"})
        super().__init__([self._title, self._body])

    def _toggle(self, _: object) -> None:
        self.selected_index = 0 if self.selected_index is None else None

    @observe("selected_index")
    def _show(self, _: object) -> None:
        is_open = self.selected_index is not None
        self._body.layout.display = None if is_open else "none"
        (self._title.add_class if is_open else self._title.remove_class)("lm-open")


def fold(title: str, *children: Any) -> Any:
    """A section that starts closed."""
    return _Section(title, children)
