"""The panel, from core ipywidgets only. All but its inspector runs in the browser, and so outlives the kernel."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import ipywidgets as widgets

from leakmagic.features.inspector.drilldown import DrillDown, Look
from leakmagic.heap.handle import Handle
from leakmagic.render import page, wording
from leakmagic.render.parts import html
from leakmagic.report import Report

_KEPT_WITHOUT_ID = 8


class Panel:
    """It holds the report, and so none of the user's objects."""

    def __init__(self, report: Report, handles: Sequence[Sequence[Handle]], look: Look) -> None:
        self._report, self._handles, self._class = report, handles, f"lm-{uuid.uuid4().hex[:12]}"
        inspector = self._inspector(look) if report.findings else []
        self.widget = widgets.VBox([html(page.panel_html(report)), *inspector, html(page.notes_html(report))])
        self.widget.add_class("lm-panel").add_class(self._class)

    def copy_html(self) -> str:
        """For the output below the panel."""
        return page.copy_html(self._report, self._class)

    def _inspector(self, look: Look) -> list[Any]:
        """The script hides the choice of a finding, and keeps it in step with its own list."""
        titles = [f"{n}. {wording.printable(one.summary)}" for n, one in enumerate(self._report.findings, 1)]
        layout = {"width": "auto", "display": None if len(titles) > 1 else "none"}
        choice = widgets.Dropdown(options=titles, description="Inspect", layout=layout).add_class("lm-inspected")
        self._drill = DrillDown(look)
        self._drill.start_from(self._handles[0])
        choice.observe(self._inspect, "index")
        return [widget.add_class("lm-needs-kernel") for widget in (choice, self._drill.widget)]

    def _inspect(self, change: Any) -> None:
        self._drill.start_from(self._handles[change.new])

    def close(self) -> None:
        for widget in list(_with_parts(self.widget)):
            widget.close()


def _with_parts(widget: Any) -> Iterator[Any]:
    """Closing a widget leaves its children, layout and style registered."""
    yield widget
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if isinstance(part, widgets.Widget):
            yield from _with_parts(part)


class Panels:
    """The open panels: one for each cell."""

    def __init__(self) -> None:
        self._by_id: dict[str, Panel] = {}
        self._by_source: dict[str, Panel] = {}

    def open(self, report: Report, cell_id: str | None, handles: Sequence[Sequence[Handle]], look: Look) -> Panel:
        """Without an id, an edited cell looks like another, so only the latest few stay open."""
        panels, key = (self._by_id, cell_id) if cell_id else (self._by_source, "\n".join(report._source))
        if key in panels:
            panels.pop(key).close()
        panel = panels[key] = Panel(report, handles, look)
        if len(self._by_source) > _KEPT_WITHOUT_ID:
            self._by_source.pop(next(iter(self._by_source))).close()
        return panel

    def close(self) -> None:
        for panels in (self._by_id, self._by_source):
            while panels:
                panels.popitem()[1].close()
