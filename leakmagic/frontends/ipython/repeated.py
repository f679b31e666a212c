"""A cell under a check that repeats it, or that counts the iterations of one of its loops."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from leakmagic.counters.climb import ClimbMeter
from leakmagic.engine.repeat.check import Checker
from leakmagic.frontends.ipython.options import Options
from leakmagic.frontends.ipython.progress import Progress
from leakmagic.heap.handle import Handle
from leakmagic.report import Report
from leakmagic.steps.cell import Cell
from leakmagic.steps.loop import StopCell, Ticker
from leakmagic.steps.loop_choice import default_loop
from leakmagic.units import plural, spell_bytes


class RepeatedCell:
    """Shows its progress."""

    def __init__(self, cell: Cell, options: Options, in_notebook: bool) -> None:
        self._cell, self._is_quiet, self._in_notebook = cell, options.quiet, in_notebook
        self._line = cell.loop_line(options.loop_line) if options.plan.is_loop else None
        self._checker = Checker(cell.target(self._line), options.plan, reports_errors=True)

    @property
    def has_begun(self) -> bool:
        return self._checker.session.executions > 0

    async def run(self) -> object:
        checker = self._checker

        def before_run() -> None:
            progress.update(checker.stage, checker.session.executions, checker.planned_executions)

        with closing(Progress(self._in_notebook, self._is_quiet)) as progress, checker:
            progress.start(checker.planned_executions)
            if self._line is None:
                await _repeat_cell(self._cell, checker, before_run)
            else:
                await _iterate_loop(self._cell, self._line, checker, before_run)
        return None

    def report(self) -> Report:
        return self._checker.report()

    def handles(self) -> list[Sequence[Handle]]:
        return [explanation.handles for explanation in self._checker.explanations.listed]


async def _repeat_cell(cell: Cell, checker: Checker, before_run: Callable[[], None]) -> None:
    meter, line = ClimbMeter(), default_loop(cell.tree)
    for _ in checker.runs:
        before_run()
        if line and checker.session.executions <= 2:
            cell.compile((line, Ticker(meter.tick)) if checker.session.executions == 1 else None)
        await cell.run()
    if climb := meter.climb():
        checker.notes.hint = (
            f"Memory climbed by {spell_bytes(climb)} or more inside the loop on line {line}, though the cell as a "
            "whole gives it back. To see why, use %%leakcheck --loop, or --follow."
        )


async def _iterate_loop(cell: Cell, line: int, checker: Checker, before_run: Callable[[], None]) -> None:
    has_enough = False

    def tick() -> None:
        nonlocal has_enough
        has_enough = has_enough or next(checker.runs, True) is not None
        if has_enough:
            raise StopCell
        before_run()

    ticker = Ticker(tick)
    cell.compile((line, ticker))
    notes, session = checker.notes, checker.session
    notes.preface = (
        f"Each run was one iteration of the loop on line {line}: {cell.lines[line - 1].strip().rstrip(':')}."
    )
    with closing(ticker), suppress(StopCell):
        await cell.run()
    if has_enough:
        notes.preface += " The check then stopped the cell, so the rest of the loop and the code after it did not run."
    else:
        notes.preface += f" The loop ended after {plural(session.executions, 'iteration')}."
        checker.note_loop_ended()
