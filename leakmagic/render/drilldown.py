"""The part of the panel that walks the live heap, a level at a time. It keeps only handles."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from leakmagic.heap.handle import MOST_NEIGHBOURS, Handle, Neighbour, View
from leakmagic.render.page import framed
from leakmagic.render.parts import fold, html
from leakmagic.render.wording import markup, printable

Look = Callable[[Handle], View | None]


class DrillDown:
    """The widgets, and the way that the user has come."""

    def __init__(self, look: Look) -> None:
        self._look = look
        self._visited: list[Handle] = []
        self._choices: dict[Any, Sequence[Handle]] = {}
        self._path = widgets.Dropdown(description="On the path", layout={"flex": "1 1 auto", "width": "auto"})
        self._referrers, self._contents = (widgets.Select(rows=7, layout={"width": "auto"}) for _ in range(2))
        self._captions = {self._referrers: html(), self._contents: html()}
        self._status = html()
        back = widgets.Button(description="Back", icon="arrow-left", layout={"width": "auto"})
        back.on_click(self._go_back)
        columns = [
            widgets.VBox([caption, choice], layout={"flex": "1 1 300px", "min_width": "0"})
            for choice, caption in self._captions.items()
        ]
        lists = widgets.HBox(columns, layout={"flex_flow": "row wrap"})
        self.widget = fold("Inspect the live heap", widgets.HBox([self._path, back]), self._status, lists)
        self.widget.observe(self._show, "selected_index")
        for choice in (self._path, self._referrers, self._contents):
            choice.observe(self._choose, "index")

    def start_from(self, handles: Sequence[Handle]) -> None:
        self.widget.layout.display = None if handles else "none"
        self._visited = list(handles[:1])
        self._offer(self._path, [Neighbour(handle.name, handle) for handle in handles], 0 if handles else None)
        self._show()

    def _offer(self, choice: Any, neighbours: Sequence[Neighbour], index: int | None = None) -> None:
        self._choices[choice] = ()  # so that the change is not taken for the user's
        choice.index = None
        # Numbered, since a list with two equal labels cannot tell which was chosen.
        choice.options = [f"{n}. {printable(one.text)}" for n, one in enumerate(neighbours[:MOST_NEIGHBOURS], 1)]
        choice.index = index
        self._choices[choice] = [one.handle for one in neighbours]

    def _choose(self, change: Any) -> None:
        if (handles := self._choices.get(change.owner)) and change.new is not None:
            self._visited.append(handles[change.new])
            self._show()

    def _go_back(self, _: object) -> None:
        del self._visited[max(1, len(self._visited) - 1) :]
        self._show()

    def _show(self, _: object = None) -> None:
        """Only while open: a look costs a scan of the heap."""
        if self.widget.selected_index is None or not self._visited:
            return
        handle = self._visited[-1]
        view = self._look(handle) or View("gone: it has been freed, or is no longer there", [], [])
        self._status.value = framed(
            f"<p><code>{markup(handle.name)}</code> is now <b>{markup(view.description)}</b></p>"
            f'<p class="lm-faint">{markup(view.retained)}</p>'
        )
        lists = (
            (self._referrers, "Held by (choose one to go there)", view.referrers),
            (self._contents, "Holds", view.contents),
        )
        for choice, caption, neighbours in lists:
            cut = f", the first {MOST_NEIGHBOURS}" if len(neighbours) > MOST_NEIGHBOURS else ""
            self._captions[choice].value = framed(f'<span class="lm-faint">{caption}{cut}</span>')
            self._offer(choice, neighbours)
