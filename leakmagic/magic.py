"""The IPython magics."""

import sys
from collections.abc import Sequence
from pathlib import Path

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class
from IPython.display import display

from leakmagic.api import raise_if_failed
from leakmagic.checker import Checker, CheckInProgressError
from leakmagic.options import PARSER, Options, export_target, parse_options, split_words
from leakmagic.render.layout import DrawingError
from leakmagic.render.page import folded_html
from leakmagic.render.panel import Panels
from leakmagic.render.text import report_text
from leakmagic.report import Report
from leakmagic.run.awaiting import AwaitTransformer, finish
from leakmagic.run.cell import Cell
from leakmagic.run.errors import show_from_cell
from leakmagic.run.progress import Progress


@magics_class
class LeakMagics(Magics):
    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self.transformer = AwaitTransformer(shell)
        self.panels = Panels()
        self._last: Report | None = None

    @cell_magic
    def leakcheck(self, line: str, cell: str) -> None:
        options, code = parse_options(line), self._compile(line, cell)
        if code.awaits:
            raise UsageError("a cell with a top-level await needs %%leakcheck as its own first line")
        finish(self._check(code, options))

    leakcheck.__doc__ = PARSER.format_help()

    async def leakcheck_awaiting(self, line: str, cell: str) -> None:
        line = self.shell.var_expand(line)
        options = parse_options(line)
        await self._check(self._compile(line, cell), options)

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

    @property
    def _in_notebook(self) -> bool:
        return getattr(self.shell, "kernel", None) is not None

    def _compile(self, line: str, cell: str) -> Cell:
        try:
            return Cell(self.shell, line, cell)
        except SyntaxError as error:
            show_from_cell(self.shell, error, [])
            raise

    async def _check(self, cell: Cell, options: Options) -> None:
        checker = Checker(cell.subject(), options.plan)
        try:
            await self._run(checker, cell, options.quiet)
        except BaseException as error:
            if isinstance(error, CheckInProgressError) and not checker.outcome.executions:
                raise UsageError(str(error)) from None
            if problem := self._deliver(checker.report(), options):
                print(problem, file=sys.stderr)
            show_from_cell(self.shell, error, cell.codes)
            raise
        report = checker.report()
        if problem := self._deliver(report, options):
            raise UsageError(problem)
        if options.fail:
            raise_if_failed(report)

    async def _run(self, checker: Checker, cell: Cell, quiet: bool) -> None:
        progress = Progress(self._in_notebook)
        try:
            with checker:
                for _ in checker.runs:
                    if not quiet:
                        progress.update(checker.stage, checker.outcome.executions, checker.planned_executions)
                    await cell.run()
        finally:
            progress.close()

    def _deliver(self, report: Report, options: Options) -> str:
        """Keep, export and show the report. Returns what went wrong with the exports."""
        self._last = report
        if options.name:
            self.shell.user_ns[options.name] = report
        problem = _export(report, options.exports)
        if options.quiet:
            return problem
        if options.text or not self._in_notebook:
            print(report_text(report))
        else:
            request = getattr(self.shell, "parent_header", None) or {}
            display(self.panels.open(report, request.get("metadata", {}).get("cellId")).widget)
            display({"text/html": folded_html(report), "text/plain": report_text(report)}, raw=True)
        return problem


def _export(report: Report, targets: Sequence[Path]) -> str:
    problems = []
    for target in targets:
        try:
            report.export(target)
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
        magics.panels.close()
        shell.input_transformers_post.remove(magics.transformer)
        for kind, names in magics.magics.items():
            for name in names:
                manager.magics[kind].pop(name, None)
