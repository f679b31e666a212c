"""The two ways to take a cell through a check: repeat all of it, or count the iterations of one loop."""

from collections.abc import Callable
from contextlib import closing, suppress

from leakmagic.counters.climb import ClimbMeter
from leakmagic.engine.check import Checker
from leakmagic.targets.cell import Cell
from leakmagic.targets.loop import StopCell, Ticker, default_loop
from leakmagic.units import plural, spell_bytes


async def repeat_cell(cell: Cell, checker: Checker, before_run: Callable[[], None]) -> None:
    meter, line = ClimbMeter(), default_loop(cell.tree)
    for _ in checker.runs:
        before_run()
        if line and checker.outcome.executions <= 2:
            cell.compile((line, Ticker(meter.tick)) if checker.outcome.executions == 1 else None)
        await cell.run()
    if climb := meter.climb():
        checker.outcome.hint = (
            f"Memory climbed by {spell_bytes(climb)} or more inside the loop on line {line}, though the cell as a "
            "whole gives it back. To see why, use %%leakcheck --loop, or --follow."
        )


async def iterate_loop(cell: Cell, line: int, checker: Checker, before_run: Callable[[], None]) -> None:
    has_enough = False

    def tick() -> None:
        nonlocal has_enough
        has_enough = has_enough or next(checker.runs, True) is not None
        if has_enough:
            raise StopCell
        before_run()

    ticker = Ticker(tick)
    cell.compile((line, ticker))
    outcome = checker.outcome
    outcome.preface = (
        f"Each run was one iteration of the loop on line {line}: {cell.lines[line - 1].strip().rstrip(':')}."
    )
    with closing(ticker), suppress(StopCell):
        await cell.run()
    if has_enough:
        outcome.preface += (
            " The check then stopped the cell, so the rest of the loop and the code after it did not run."
        )
    else:
        outcome.preface += f" The loop ended after {plural(outcome.executions, 'iteration')}."
        checker.note_loop_ended()
