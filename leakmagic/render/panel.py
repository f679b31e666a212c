"""The interactive panel, from core ipywidgets only."""

from collections.abc import Iterator, Sequence
from typing import Any

import ipywidgets as widgets

from leakmagic.heap.handle import Handle
from leakmagic.render import diagram, page, wording
from leakmagic.render.drilldown import DrillDown, Look
from leakmagic.render.layout import DrawingError, draw
from leakmagic.render.parts import fold, html
from leakmagic.report import Finding, Report

_KEPT_WITHOUT_ID = 8
_FORMATS = {"SVG": "image/svg+xml", "PNG": "image/png"}


def _slider(description: str, value: int, low: int, high: int, step: int) -> Any:
    return widgets.IntSlider(
        value,
        min=low,
        max=high,
        step=step,
        description=description,
        continuous_update=False,
        layout={"width": "185px"},
        style={"description_width": "initial"},
    )


class Panel:
    """It holds the report, and so none of the user's objects."""

    def __init__(self, report: Report, handles: Sequence[Sequence[Handle]], look: Look) -> None:
        self._report, self._handles, self._look = report, handles, look
        children = [html(page.STYLESHEET + page.headline_html(report) + page.overview_html(report, as_images=False))]
        if report.findings:
            children += self._finding_widgets()
        if report._watches:
            children.append(html(page.watches_html(report, as_images=False)))
        if report._types and report.verdict != "clean":
            children.append(self._type_table())
        self.widget = widgets.VBox([*children, html(page.notes_html(report))])
        self.widget.add_class("lm-panel")

    @property
    def _finding(self) -> Finding:
        return self._report.findings[int(self._choice.value)]

    def _finding_widgets(self) -> list[Any]:
        findings = self._report.findings
        titles = [f"{n}. {one.summary} ({wording.finding_amount(one)})" for n, one in enumerate(findings, 1)]
        self._choice = widgets.Select(
            options=[(wording.printable(title), index) for index, title in enumerate(titles)],
            rows=max(2, min(len(findings), 5)),
            layout={"width": "auto", "display": "flex" if len(findings) > 1 else "none"},
        )
        self._details = html(flex="1 1 440px", min_width="0")
        self._picture = html()
        self._boxes = _slider("Boxes", 1, 1, 1, 1)
        self._zoom = _slider("Zoom %", 100, 50, 300, 25)
        self._save = widgets.Button(description="Save", icon="download", layout={"width": "auto"})
        self._links = html()
        self._choice.observe(self._show_finding, "value")
        self._boxes.observe(self._draw, "value")
        self._zoom.observe(self._show_picture, "value")
        self._save.on_click(self._offer_files)
        self._drill = DrillDown(self._look)
        self._show_finding()
        controls = widgets.HBox([self._boxes, self._zoom, self._save, self._links], layout={"flex_flow": "row wrap"})
        picture = widgets.VBox([self._picture, controls], layout={"flex": "1 1 400px", "min_width": "0"})
        columns = widgets.HBox([self._details, picture], layout={"flex_flow": "row wrap"})
        return [self._choice, columns, self._drill.widget]

    def _show_finding(self, _: object = None) -> None:
        self._details.value = page.framed(page.finding_html(self._finding, self._report, as_images=False))
        self._drill.start_from(self._handles[self._choice.value])
        graph = self._finding._graph
        self._boxes.unobserve(self._draw, "value")
        with self._boxes.hold_trait_notifications():
            self._boxes.min, self._boxes.max = graph.essential, max(graph.essential, len(graph.boxes))
            self._boxes.value = diagram.shown_boxes(graph)
        self._boxes.observe(self._draw, "value")
        self._draw()

    def _draw(self, _: object = None) -> None:
        self._svg = page.diagram_html(self._finding._graph, self._boxes.value)
        self._links.value = ""
        self._show_picture()

    def _show_picture(self, _: object = None) -> None:
        self._picture.value = page.framed(page.zoomed(self._svg, self._zoom.value / 100))

    def _offer_files(self, _: object) -> None:
        """The browser does the saving, so the kernel may be on another machine."""
        dot = diagram.captioned_dot([self._finding], self._report, self._boxes.value)
        try:
            urls = {name: page.data_url(media_type, draw(dot, name.lower())) for name, media_type in _FORMATS.items()}
            links = " or ".join(
                f'<a download="leak.{name.lower()}" href="{url}">{name}</a>' for name, url in urls.items()
            )
            self._links.value = page.framed(f"<p>Download as {links}</p>")
        except DrawingError as error:
            self._links.value = page.framed(wording.markup(str(error)))

    def _type_table(self) -> Any:
        search = widgets.Text(placeholder="Filter by type")
        table = html(page.types_html(self._report._types))

        def narrow(_: object) -> None:
            wanted = search.value.strip().casefold()
            changes = [change for change in self._report._types if wanted in change.name.casefold()]
            table.value = page.framed(page.types_html(changes))

        search.observe(narrow, "value")
        return fold("Growth by type", search, table)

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
