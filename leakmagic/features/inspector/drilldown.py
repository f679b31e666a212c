"""The part of the panel that walks the live heap, a level at a time. It keeps only handles."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ipywidgets as widgets

from leakmagic.features.inspector.pages import PAGE, Neighbour, Order, Page, Query, View
from leakmagic.features.inspector.widgets import Section, bar, button, set_visible
from leakmagic.heap.handle import Handle
from leakmagic.render.page import framed
from leakmagic.render.panel import html
from leakmagic.render.wording import markup, printable
from leakmagic.report import Finding
from leakmagic.units import spell_bytes

Look = Callable[[Handle, Query], View]

_WIDEST_REFERENCE = 28
_STYLE = """<style>
.lm-inspector .lm-row.jupyter-button { width: auto; height: 22px; margin: 0 2px; padding: 0 6px; flex: none;
  text-align: left; white-space: pre; font: 12px/22px var(--jp-code-font-family, ui-monospace, monospace);
  background: none; box-shadow: none; border-bottom: 1px solid rgba(128, 128, 128, .2); }
.lm-inspector .lm-row.jupyter-button:hover { background: rgba(128, 128, 128, .15); }
.lm-inspector button.jupyter-button:focus-visible { outline: 2px solid #2f7fd0 !important; outline-offset: -2px; }
.lm-inspector .widget-toggle-buttons .widget-toggle-button { width: auto; }
.lm-inspector .widget-dropdown select { min-width: 0; text-overflow: ellipsis; }
</style>"""


def inspector_widgets(findings: Sequence[Finding], handles: Sequence[Sequence[Handle]], look: Look) -> list[Any]:
    """Return the choice of a finding, and the inspector that starts from that finding's `handles`.

    The page's script hides the choice, and keeps it in step with its own list of findings.
    """
    if not findings:
        return []
    titles = [f"{number}. {printable(finding.summary)}" for number, finding in enumerate(findings, 1)]
    choice = widgets.Dropdown(options=titles, description="Inspect", layout={"width": "auto"}).add_class("lm-inspected")
    set_visible(choice, len(titles) > 1)
    drill_down = DrillDown(look)
    drill_down.start_from(handles[0])
    choice.observe(lambda change: drill_down.start_from(handles[change.new]), "index")
    return [widget.add_class("lm-needs-kernel") for widget in (choice, drill_down.widget)]


class _NeighbourList:
    """A page of neighbours. Each is a button, since a notebook takes the arrow keys from a list box."""

    def __init__(self, go_to: Callable[[Handle], None], turn_to: Callable[[int], None]) -> None:
        self._go_to, self._page = go_to, Page()
        self._caption, self._rows = html(flex="1 1 auto"), widgets.VBox()
        self._previous = button("Previous", lambda: turn_to(self._page.start - PAGE))
        self._next = button("Next", lambda: turn_to(self._page.start + PAGE))
        self.widget = widgets.VBox([bar(self._caption, self._previous, self._next), self._rows])

    def show(self, caption: str, page: Page) -> None:
        self._page, end, has_pages = page, page.start + len(page.rows), page.total > PAGE
        count = f"{page.start + 1:,} to {end:,} of {page.total:,}" if has_pages else str(page.total or "none")
        self._caption.value = framed(f'<b>{caption}</b> <span class="lm-faint">{count}</span>')
        for turner, is_possible in ((self._previous, page.start > 0), (self._next, end < page.total)):
            turner.disabled = not is_possible
            set_visible(turner, has_pages)
        # Buttons are kept and hidden: the focus stays where it is, and the panel finds them all when it closes.
        missing = range(len(self._rows.children), len(page.rows))
        self._rows.children += tuple(button("", partial(self._choose, at)).add_class("lm-row") for at in missing)
        lines = _lines(page.rows)
        for at, row in enumerate(self._rows.children):
            row.description = row.tooltip = lines[at] if at < len(lines) else ""
            set_visible(row, at < len(lines))

    def _choose(self, at: int) -> None:
        if at < len(self._page.rows):  # a click can arrive after the page has changed
            self._go_to(self._page.rows[at].handle)


def _lines(rows: Sequence[Neighbour]) -> list[str]:
    width = min(_WIDEST_REFERENCE, max((len(row.reference) for row in rows), default=0))
    has_sizes = any(row.retained is not None for row in rows)
    lines = []
    for row in rows:
        line = f"{row.reference:{width}}  {row.description}"
        if has_sizes:
            size = "" if row.retained is None else spell_bytes(row.retained)
            line = f"{size:>8}  {line}"
        lines.append(printable(line))
    return lines


class DrillDown:
    """The inspector's widgets, and the objects that the user has visited."""

    def __init__(self, look: Look) -> None:
        self._look = look
        self._visited: list[tuple[Handle, Query]] = []
        self._starts: list[Handle] = []
        self._is_updating = False
        self._back = button("Back", self._go_back, "arrow-left")
        self._path = widgets.Dropdown(description="Go to", layout={"flex": "1 1 200px", "min_width": "0"})
        self._order = widgets.ToggleButtons(options=[order.value for order in Order])
        self._filter = widgets.Text(placeholder="Filter by name or type", continuous_update=False)
        self._path.style.description_width = "initial"
        self._status = html()
        self._referrers = _NeighbourList(self._go_to, lambda start: self._ask(referrers=start))
        self._contents = _NeighbourList(self._go_to, lambda start: self._ask(contents=start))
        self._arranging = bar(html("Sort by"), self._order, self._filter)
        self.widget = Section(
            "Inspect the live heap",
            [
                bar(self._back, button("Refresh", self._show, "refresh"), self._path),
                self._status,
                self._referrers.widget,
                self._arranging,
                self._contents.widget,
                html(_STYLE, display="none"),
            ],
        )
        self.widget.add_class("lm-inspector")
        self.widget.observe(lambda _: self._show(), "selected_index")
        self._path.observe(self._choose_start, "index")
        for control in (self._order, self._filter):
            control.observe(self._arrange, "value")

    def start_from(self, handles: Sequence[Handle]) -> None:
        """Show the first of the handles, and offer the others as places to go to."""
        set_visible(self.widget, handles)
        self._starts = [*handles, Handle()]
        self._visited = [(handle, Query()) for handle in handles[:1]]
        self._is_updating = True
        # Numbered, since a list with two equal labels cannot tell which was chosen.
        self._path.options = [f"{n}. {printable(handle.name)}" for n, handle in enumerate(self._starts, 1)]
        self._is_updating = False
        self._show()

    def _choose_start(self, change: Any) -> None:
        if not self._is_updating and change.new is not None:
            self._go_to(self._starts[change.new])

    def _arrange(self, _: object) -> None:
        if not self._is_updating:
            self._ask(order=Order(self._order.value), text=self._filter.value, contents=0)

    def _go_to(self, handle: Handle) -> None:
        self._visited.append((handle, Query(Order(self._order.value))))
        self._show()

    def _ask(self, **changes: Any) -> None:
        """Change the current query, and show the answer."""
        handle, query = self._visited[-1]
        self._visited[-1] = handle, query._replace(**changes)
        self._show()

    def _go_back(self) -> None:
        del self._visited[max(1, len(self._visited) - 1) :]
        self._show()

    def _show(self) -> None:
        """Show the current object, but only while the inspector is open, since each look scans the heap."""
        if self.widget.selected_index is None or not self._visited:
            return
        handle, query = self._visited[-1]
        self._is_updating = True
        self._path.index = next((at for at, start in enumerate(self._starts) if start is handle), None)
        self._order.value, self._filter.value = query.order.value, query.text
        self._is_updating = False
        self._back.disabled = len(self._visited) == 1
        self._say(handle.name, "", ["Looking…"])
        view = self._look(handle, query)
        self._say(view.name, view.description, view.notes)
        self._referrers.show("Held by", view.referrers)
        self._contents.show("Holds, with retained sizes" if view.description else "Look instead at", view.contents)
        set_visible(self._referrers.widget, view.description and handle.stops)
        set_visible(self._contents.widget, view.contents.total or query.text)
        set_visible(self._arranging, view.description and (view.contents.total > 1 or query.text))

    def _say(self, name: str, description: str, notes: Sequence[str]) -> None:
        described = f": <b>{markup(description)}</b>" if description else ""
        self._status.value = framed(
            f'<div role="status"><p><code>{markup(name)}</code>{described}</p>'
            f"<p>{markup(' '.join(notes)) or '&nbsp;'}</p></div>"
        )
