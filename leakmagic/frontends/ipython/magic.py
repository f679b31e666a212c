"""The IPython magics."""

import sys
from dataclasses import replace

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from leakmagic.engine.alone import CheckInProgressError
from leakmagic.frontends.api import raise_if_failed
from leakmagic.frontends.ipython.awaiting import AwaitTransformer, finish
from leakmagic.frontends.ipython.comparison import Comparisons
from leakmagic.frontends.ipython.delivery import deliver, export_problem
from leakmagic.frontends.ipython.errors import plain_interrupts, show_from_cell
from leakmagic.frontends.ipython.followed import FollowedCell
from leakmagic.frontends.ipython.leakfix import edited_cell
from leakmagic.frontends.ipython.leakwhy import forget_if_asked, largest_holders, why_alive
from leakmagic.frontends.ipython.options import PARSER, Options, parse_export, parse_options, split_words
from leakmagic.frontends.ipython.repeated import RepeatedCell
from leakmagic.frontends.ipython.showing import Screen
from leakmagic.report import Inventory, Report
from leakmagic.steps.carried import as_raised
from leakmagic.steps.cell import Cell


@magics_class
class LeakMagics(Magics):
    """`%%leakcheck`, `%leakfix`, `%leakwhy` and `%leakexport`, for one shell."""

    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self.transformer = AwaitTransformer(shell)
        self.screen = Screen(shell)
        self._comparisons = Comparisons()
        self._last: Report | Inventory | None = None
        self.last_report: Report | None = None

    @cell_magic
    def leakcheck(self, line: str, cell: str) -> object:
        with plain_interrupts(self.shell):
            options, code = parse_options(line, self.shell.user_ns), self._compile(line, cell)
            if code.awaits:
                raise UsageError("a cell with a top-level await needs %%leakcheck as its own first line")
            result = finish(self._check(code, options))
            sys.stdout.flush()  # a Stop that came while the check's tables were freed is raised at the next call
            return result

    leakcheck.__doc__ = PARSER.format_help()

    async def leakcheck_awaiting(self, line: str, cell: str) -> object:
        with plain_interrupts(self.shell):
            line = self.shell.var_expand(line)
            options = parse_options(line, self.shell.user_ns)
            return await self._check(self._compile(line, cell), options)

    @line_magic
    def leakfix(self, line: str) -> None:
        """%leakfix

        Put the last checked cell, with its fix applied, in a new cell. It runs nothing.
        """
        if split_words(line):
            raise UsageError("%leakfix takes no arguments")
        self.shell.set_next_input(edited_cell(self.last_report))

    @line_magic
    def leakexport(self, line: str) -> None:
        """%leakexport FILE

        Export the last report: its referrer graph as .svg, .png, .pdf or .dot, or all of it as .html or .json.
        """
        target = parse_export(line)
        if self._last is None:
            raise UsageError("there is no report to export yet: run a cell under %%leakcheck first")
        with plain_interrupts(self.shell):
            if problem := export_problem(self._last, target):
                raise UsageError(problem)

    @line_magic
    @no_var_expand
    def leakwhy(self, line: str) -> None:
        """%leakwhy [EXPR]

        Show every independent path that keeps the value of EXPR, or the memory under it, alive. Without EXPR, show
        what holds the kernel's memory now. Run the rows' statements in order to let go: it frees nothing itself.
        %leakexport then saves the diagram.

        One such statement is `%leakwhy --forget ADDRESS`. It drops a value that only _, __ or ___ has.
        """
        if forget_if_asked(self.shell, line):
            return
        with plain_interrupts(self.shell):
            expression = line.strip()
            self._last = inventory = why_alive(self.shell, expression) if expression else largest_holders(self.shell)
            self.screen.show_inventory(inventory)

    def _compile(self, line: str, cell: str) -> Cell:
        try:
            return Cell(self.shell, line, cell)
        except SyntaxError as error:
            show_from_cell(self.shell, error, [])
            raise

    async def _check(self, cell: Cell, options: Options) -> object:
        """Run the check and deliver its report. Return the cell's result, if it was followed."""
        driver = (FollowedCell if options.follows else RepeatedCell)(cell, options, self.screen.is_notebook)
        try:
            result = await driver.run()
        except BaseException as error:
            if isinstance(error, CheckInProgressError) and not driver.has_begun:
                raise UsageError(str(error)) from None
            if problem := self._deliver(driver, cell, options)[1]:
                print(problem, file=sys.stderr)
            show_from_cell(self.shell, as_raised(error), cell.codes)
            raise
        report, problem = self._deliver(driver, cell, options)
        if problem:
            raise UsageError(problem)
        if options.fail:
            raise_if_failed(report, options.max_bytes)
        return result

    def _deliver(self, driver: FollowedCell | RepeatedCell, cell: Cell, options: Options) -> tuple[Report, str]:
        """Keep, export and show the report. Returns it, and what went wrong with the exports."""

        def keep() -> Report:
            report = driver.report()
            report = replace(report, _notes=(*report._notes, *cell.notes))
            report = self._last = self.last_report = self._comparisons.add(report, _cell_id(self.shell))
            if options.name:
                self.shell.user_ns[options.name] = report
            return report

        def show(report: Report) -> None:
            self.screen.show_report(report, _cell_id(self.shell), driver.handles(), options.text)

        return deliver(keep, options.exports, None if options.quiet else show)


def _cell_id(shell: InteractiveShell) -> str | None:
    """Return the id of the running cell, as JupyterLab sends it or as Colab does."""
    match (getattr(shell, "parent_header", None) or {}).get("metadata"):
        case {"cellId": str(cell_id)} | {"colab": {"cell_id": str(cell_id)}}:
            return cell_id
    return None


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
