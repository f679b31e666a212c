"""The IPython magics."""

import sys
from collections.abc import Sequence
from pathlib import Path

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from leakmagic.api import raise_if_failed
from leakmagic.engine.alone import CheckInProgressError
from leakmagic.ipython.awaiting import AwaitTransformer, finish
from leakmagic.ipython.comparison import Comparisons
from leakmagic.ipython.errors import show_from_cell
from leakmagic.ipython.followed import FollowedCell
from leakmagic.ipython.leakwhy import largest_holders, why_alive
from leakmagic.ipython.options import PARSER, Options, export_target, parse_options, split_words
from leakmagic.ipython.repeated import RepeatedCell
from leakmagic.ipython.showing import Screen
from leakmagic.render.files import export
from leakmagic.render.layout import DrawingError
from leakmagic.report import Inventory, Report
from leakmagic.targets.carried import as_raised
from leakmagic.targets.cell import Cell


@magics_class
class LeakMagics(Magics):
    """`%%leakcheck`, `%leakwhy` and `%leakexport`, for one shell."""

    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self.transformer = AwaitTransformer(shell)
        self.screen = Screen(shell)
        self._comparisons = Comparisons()
        self._last: Report | Inventory | None = None

    @cell_magic
    def leakcheck(self, line: str, cell: str) -> object:
        options, code = parse_options(line, self.shell.user_ns), self._compile(line, cell)
        if code.awaits:
            raise UsageError("a cell with a top-level await needs %%leakcheck as its own first line")
        return finish(self._check(code, options))

    leakcheck.__doc__ = PARSER.format_help()

    async def leakcheck_awaiting(self, line: str, cell: str) -> object:
        line = self.shell.var_expand(line)
        options = parse_options(line, self.shell.user_ns)
        return await self._check(self._compile(line, cell), options)

    @line_magic
    def leakexport(self, line: str) -> None:
        """%leakexport FILE

        Export the last report: its referrer graph as .svg, .png, .pdf or .dot, or all of it as .html or .json.
        """
        words = split_words(line)
        if len(words) != 1:
            raise UsageError("%leakexport takes one file name; put it in quotes if it has spaces")
        target = export_target(words[0])
        if self._last is None:
            raise UsageError("there is no report to export yet: run a cell under %%leakcheck first")
        if problem := _export(self._last, [target]):
            raise UsageError(problem)

    @line_magic
    @no_var_expand
    def leakwhy(self, line: str) -> None:
        """%leakwhy [EXPR]

        Show every independent path that keeps the value of EXPR, or the memory under it, alive. Without EXPR, show
        what holds the kernel's memory now. Run the rows' statements in order to let go: it frees nothing itself.
        %leakexport then saves the diagram.
        """
        self._last = inventory = why_alive(self.shell, line.strip()) if line.strip() else largest_holders(self.shell)
        self.screen.show_inventory(inventory)

    def _compile(self, line: str, cell: str) -> Cell:
        try:
            return Cell(self.shell, line, cell)
        except SyntaxError as error:
            show_from_cell(self.shell, error, [])
            raise

    async def _check(self, cell: Cell, options: Options) -> object:
        """Gives the cell's result, if it was followed."""
        driver = (FollowedCell if options.follows else RepeatedCell)(cell, options, self.screen.is_notebook)
        try:
            result = await driver.run()
        except BaseException as error:
            if isinstance(error, CheckInProgressError) and not driver.has_begun:
                raise UsageError(str(error)) from None
            if problem := self._deliver(driver, options)[1]:
                print(problem, file=sys.stderr)
            show_from_cell(self.shell, as_raised(error), cell.codes)
            raise
        report, problem = self._deliver(driver, options)
        if problem:
            raise UsageError(problem)
        if options.fail:
            raise_if_failed(report, options.max_bytes)
        return result

    def _deliver(self, driver: FollowedCell | RepeatedCell, options: Options) -> tuple[Report, str]:
        """Keep, export and show the report. Returns it, and what went wrong with the exports."""
        cell_id = _cell_id(self.shell)
        report = self._last = self._comparisons.add(driver.report(), cell_id)
        if options.name:
            self.shell.user_ns[options.name] = report
        problem = _export(report, options.exports)
        if not options.quiet:
            self.screen.show_report(report, cell_id, driver.handles(), options.text)
        return report, problem


def _cell_id(shell: InteractiveShell) -> str | None:
    """As JupyterLab sends it, or as Colab does."""
    match (getattr(shell, "parent_header", None) or {}).get("metadata"):
        case {"cellId": str(cell_id)} | {"colab": {"cell_id": str(cell_id)}}:
            return cell_id
    return None


def _export(report: Report | Inventory, targets: Sequence[Path]) -> str:
    problems = []
    for target in targets:
        try:
            export(report, target)
        except (OSError, DrawingError) as error:
            problems.append(f"{target.name} was not written: {error}. The report is kept: try %leakexport.")
    return "\n".join(problems)


def install(shell: InteractiveShell) -> None:
    uninstall(shell)
    magics = LeakMagics(shell)
    shell.register_magics(magics)
    shell.input_transformers_post.append(magics.transformer)


def uninstall(shell: InteractiveShell) -> None:
    manager = shell.magics_manager
    if magics := manager.registry.pop(LeakMagics.__name__, None):
        magics.screen.close()
        shell.input_transformers_post.remove(magics.transformer)
        for kind, names in magics.magics.items():
            for name in names:
                manager.magics[kind].pop(name, None)
