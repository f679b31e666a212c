"""`%leakwhy`: takes a snapshot from the kernel's names, and asks it."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from leakmagic import libraries
from leakmagic.counters import headroom
from leakmagic.features.why import largest
from leakmagic.features.why import paths as why
from leakmagic.features.why.ownership import TIERS, Statements
from leakmagic.frontends.ipython import namespace
from leakmagic.heap.names import Names
from leakmagic.heap.paths import excerpt
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import Root, Tier
from leakmagic.heap.snapshot import Heap
from leakmagic.heap.stillness import BusyError
from leakmagic.report import Inventory
from leakmagic.runtime.classes import class_name
from leakmagic.runtime.faults import Faults, pinning_nothing
from leakmagic.steps.cell import cell_names

_Question = Callable[[Names, Statements, Any], Inventory]


def largest_holders(shell: InteractiveShell) -> Inventory:
    resident = psutil.Process().memory_info().rss
    return pinning_nothing(
        lambda: _ask(shell, lambda names, statements, _: largest.inventory(names, statements, resident), None)
    )


def forget_if_asked(shell: InteractiveShell, line: str) -> bool:
    """Carry out `--forget ADDRESS`, and return whether the line was that."""
    flag, *rest = line.split() or [""]
    if flag != "--forget":
        return False
    if len(rest) != 1 or not re.fullmatch(r"0x[0-9a-f]+", rest[0]):
        raise UsageError("--forget takes one address: run the statement as %leakwhy printed it")
    namespace.forget(shell, int(rest[0], 16))
    return True


def why_alive(shell: InteractiveShell, expression: str) -> Inventory:
    def question(names: Names, statements: Statements, target: object) -> Inventory:
        return why.inventory(names, statements, excerpt(expression), target)

    def ask() -> Inventory | str:
        """Return the inventory, or the name in the expression that is not defined."""
        try:
            code = compile(expression, "<string>", "eval")
            target = eval(code, shell.user_global_ns, shell.user_ns)
        except Exception as error:
            name = error.name if type(error) is NameError else None
            if name is not None and name in code.co_names:
                return str(name)
            raise UsageError(f"cannot evaluate {expression}: {class_name(type(error))}: {error}") from None
        if target is None:
            raise UsageError(f"{expression} is None, so there is nothing to look for")
        return _ask(shell, question, target)

    if isinstance(answer := pinning_nothing(ask), Inventory):
        return answer
    found = largest_holders(shell)
    note = f"If you deleted {answer} and its memory is still in use, it is with one of these."
    return replace(found, title=f"{answer} is not defined. {found.title}", notes=(note, *found.notes))


def _ask(shell: InteractiveShell, question: _Question, wanted: Any) -> Inventory:
    reader = Reader(libraries.loaded, Faults())
    # Garbage is not collected but walked, since it holds things too. That takes a mark for where our own objects begin.
    with reader.reading():
        since: list[object] = []
        try:
            return _look(shell, reader, question, wanted, since)
        except OverflowError:
            raise UsageError("looking at this heap would take more memory than is free") from None
        except BusyError as busy:
            raise UsageError(f"the kernel is busy: {busy}; try again when that has ended") from None


def _look(shell: InteractiveShell, reader: Reader, question: _Question, wanted: Any, since: list[object]) -> Inventory:
    roots, barriers, statements = namespace.read(shell)
    return Heap(reader).look(
        lambda: [*roots, Root("the question", Tier.GARBAGE, wanted)],
        lambda snapshot: question(Names(snapshot, cell_names(shell)), statements, wanted),
        room=headroom.host_free(),
        tiers=TIERS,
        barriers=barriers,
        wanted=wanted,
        since=since,
    )
