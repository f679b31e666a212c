"""Small widgets from which the inspector is built."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets
from traitlets import Int, observe


def button(description: str, on_click: Callable[[], None], icon: str = "") -> Any:
    """Return a button that is as wide as its text."""
    widget = widgets.Button(description=description, icon=icon, layout={"width": "auto", "flex": "none"})
    widget.on_click(lambda _: on_click())
    return widget


def bar(*children: Any) -> Any:
    """Return a row of widgets that wraps."""
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def set_visible(widget: Any, is_visible: object) -> None:
    widget.layout.display = None if is_visible else "none"


class Section(widgets.VBox):  # type: ignore[misc]
    """A section that starts closed. Unlike an Accordion's, its title is a button, which the keyboard can reach."""

    selected_index = Int(None, allow_none=True)
    """0 while it is open, and None while it is closed."""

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
        set_visible(self._body, is_open)
        if is_open:
            self._title.add_class("lm-open")
        else:
            self._title.remove_class("lm-open")
