"""A cell under `--follow`, with its live report."""

import sys
import uuid
from collections.abc import Sequence

from IPython.core.error import UsageError
from IPython.display import display

from leakmagic.counters.arena import in_own_arena
from leakmagic.frontends.following import Following, to_stderr
from leakmagic.frontends.ipython.options import Options
from leakmagic.heap.handle import Handle
from leakmagic.render.page import live_html
from leakmagic.render.text import report_text
from leakmagic.report import Report
from leakmagic.steps.cell import Cell


class FollowedCell:
    """The live report is an ordinary output, so a notebook that is saved keeps it if the kernel dies."""

    def __init__(self, cell: Cell, options: Options, in_notebook: bool) -> None:
        self._cell, self._display_id = cell, uuid.uuid4().hex
        self._is_shown = in_notebook and not options.text and not options.quiet
        on_report, announce = (
            self._show if self._is_shown else None,
            None if self._is_shown or options.quiet else to_stderr,
        )
        # The cell runs once, so none of its names is rebound by a later run.
        target = cell.target(sys.maxsize)
        try:
            self._following = Following(
                target, options.step, options.plan.ignore, options.exports, on_report, announce, peak=options.peak
            )
        except (ValueError, TypeError, OSError) as error:
            raise UsageError(str(error)) from None
        cell.codes = list(map(self._following._prepared, cell.codes))
        self.has_begun = False

    async def run(self) -> object:
        """Gives the value of its last expression."""
        try:
            with self._following:
                self.has_begun = True
                if self._is_shown:
                    display(
                        {"text/plain": "leakcheck: waiting for the first steps"}, raw=True, display_id=self._display_id
                    )
                return await self._cell.evaluate()
        finally:
            if self._is_shown and self.has_begun:
                self._update({"text/plain": ""})

    def _show(self, report: Report) -> None:
        self._update(in_own_arena(lambda: {"text/html": live_html(report), "text/plain": report_text(report)}))

    def _update(self, content: dict[str, str]) -> None:
        display(content, raw=True, display_id=self._display_id, update=True)

    def report(self) -> Report:
        return self._following.report

    def handles(self) -> list[Sequence[Handle]]:
        return self._following._handles
