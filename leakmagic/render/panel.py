"""The panel, from core ipywidgets only. All but its inspector runs in the browser, and so outlives the kernel."""

import uuid
from collections.abc import Iterator
from typing import Any

import ipywidgets as widgets

from leakmagic.render import page
from leakmagic.report import Report

_KEPT_WITHOUT_ID = 8


def html(content: str = "", **layout: str) -> Any:
    """Return a widget that shows HTML in the panel's style."""
    return widgets.HTML(page.framed(content), layout=layout)


class Panel:
    """The widgets that show one report. They hold the report, and so none of the user's objects."""

    def __init__(self, report: Report, inspector: list[Any]) -> None:
        """Build the panel. `inspector` has the widgets that stand between the findings and the notes."""
        self._report, self._class = report, f"lm-{uuid.uuid4().hex[:12]}"
        self.widget = widgets.VBox([html(page.panel_html(report)), *inspector, html(page.notes_html(report))])
        self.widget.add_class("lm-panel").add_class(self._class)

    def copy_html(self) -> str:
        """Return the static copy, for the output below the panel."""
        return page.copy_html(self._report, self._class)

    def close(self) -> None:
        for widget in list(_with_parts(self.widget)):
            widget.close()


def _with_parts(widget: Any) -> Iterator[Any]:
    """Yield the widget and all those in it. Closing a widget leaves its children, layout and style registered."""
    yield widget
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if isinstance(part, widgets.Widget):
            yield from _with_parts(part)


class Panels:
    """The open panels: one for each cell."""

    def __init__(self) -> None:
        self._by_id: dict[str, Panel] = {}
        self._by_source: dict[str, Panel] = {}

    def open(self, report: Report, cell_id: str | None, inspector: list[Any]) -> Panel:
        """Return a new panel for the cell, and close its earlier one.

        Without an id, an edited cell looks like another cell, so only the latest few of those panels stay open.
        """
        panels, key = (self._by_id, cell_id) if cell_id else (self._by_source, "\n".join(report._source))
        if key in panels:
            panels.pop(key).close()
        panel = panels[key] = Panel(report, inspector)
        if len(self._by_source) > _KEPT_WITHOUT_ID:
            self._by_source.pop(next(iter(self._by_source))).close()
        return panel

    def close(self) -> None:
        for panels in (self._by_id, self._by_source):
            while panels:
                panels.popitem()[1].close()
