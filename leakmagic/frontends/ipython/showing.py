"""Puts an answer on the screen: in a notebook, or in a terminal."""

from collections.abc import Sequence

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from leakmagic import libraries
from leakmagic.counters import headroom
from leakmagic.features.inspector.drilldown import inspector_widgets
from leakmagic.features.inspector.views import Inspector
from leakmagic.heap.handle import Handle
from leakmagic.render.page import inventory_html
from leakmagic.render.panel import Panels
from leakmagic.render.text import inventory_text, report_text
from leakmagic.report import Inventory, Report
from leakmagic.steps.cell import cell_names

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class Screen:
    """Shows reports and inventories in one shell."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._panels = Panels()

    @property
    def is_notebook(self) -> bool:
        return getattr(self._shell, "kernel", None) is not None

    def show_report(
        self, report: Report, cell_id: str | None, handles: Sequence[Sequence[Handle]], as_text: bool
    ) -> None:
        if self.is_notebook and not as_text:
            panel = self._panels.open(
                report, cell_id, inspector_widgets(report.findings, handles, self._inspector().look)
            )
            # Where widgets are not shown the copy is, so the panel needs no text of its own.
            view = {"version_major": 2, "version_minor": 0, "model_id": panel.widget.model_id}
            display({_WIDGET_VIEW: view, "text/plain": ""}, raw=True)
            display({"text/html": panel.copy_html(), "text/plain": report_text(report)}, raw=True)
        else:
            print(report_text(report))

    def _inspector(self) -> Inspector:
        return Inspector(cell_names(self._shell), self._shell.user_ns, libraries.loaded, headroom.host_free)

    def show_inventory(self, inventory: Inventory) -> None:
        if self.is_notebook:
            display({"text/html": inventory_html(inventory), "text/plain": inventory_text(inventory)}, raw=True)
        else:
            print(inventory_text(inventory))

    def close(self) -> None:
        self._panels.close()
