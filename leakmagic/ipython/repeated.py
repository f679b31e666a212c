"""A cell under a check that repeats it, or that counts the iterations of one of its loops."""

from collections.abc import Sequence
from contextlib import closing

from leakmagic.engine.check import Checker
from leakmagic.heap.handle import Handle
from leakmagic.ipython.drivers import iterate_loop, repeat_cell
from leakmagic.ipython.options import Options
from leakmagic.ipython.progress import Progress
from leakmagic.report import Report
from leakmagic.targets.cell import Cell


class RepeatedCell:
    """Shows its progress."""

    def __init__(self, cell: Cell, options: Options, in_notebook: bool) -> None:
        self._cell, self._is_quiet, self._in_notebook = cell, options.quiet, in_notebook
        self._line = cell.loop_line(options.loop_line) if options.plan.may_end_early else None
        self._checker = Checker(cell.target(self._line), options.plan)

    @property
    def has_begun(self) -> bool:
        return self._checker.outcome.executions > 0

    async def run(self) -> object:
        checker = self._checker

        def before_run() -> None:
            if not self._is_quiet:
                progress.update(checker.stage, checker.outcome.executions, checker.planned_executions)

        with closing(Progress(self._in_notebook)) as progress, checker:
            if self._line is None:
                await repeat_cell(self._cell, checker, before_run)
            else:
                await iterate_loop(self._cell, self._line, checker, before_run)
        return None

    def report(self) -> Report:
        return self._checker.report()

    def handles(self) -> list[Sequence[Handle]]:
        return [one.handles for one in self._checker.outcome.listed()]
