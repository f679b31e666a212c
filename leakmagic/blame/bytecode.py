"""Finds the line that made a reference which cannot be watched, among the lines that a traced run executed."""

import dis
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType

from leakmagic.blame.source import Site, Spot, Visit
from leakmagic.runtime.origin import is_library

_STORING_CALL = re.compile("append|add|extend|insert|insort|push|put|update|set|write|register|backward")


@dataclass(frozen=True)
class Pattern:
    """An instruction to look for in a line."""

    operation: str
    """The start of the operation's name."""
    argument: str | CodeType
    beside: str = ""
    """Another operation that the same line has."""
    then: str = ""
    """The operation that comes next."""
    within: CodeType | None = None
    library_files: tuple[str, ...] = ()
    """A name proves little in a library, so only these of its files count."""

    def could_be_in(self, code: CodeType) -> bool:
        if self.within is not None:
            return code is self.within
        if isinstance(self.argument, CodeType):
            return any(constant is self.argument for constant in code.co_consts)
        return not is_library(code.co_filename) or code.co_filename in self.library_files


def instructions(code: CodeType) -> dict[int, list[dis.Instruction]]:
    """Return the instructions of `code` by line number."""
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    by_line = defaultdict(list)
    for instruction in dis.get_instructions(code):
        by_line[lines.get(instruction.offset) or 0].append(instruction)
    return by_line


def _arguments(instruction: dis.Instruction) -> Iterator[object]:
    """Yield what the instruction names. From 3.13, one instruction can name two variables."""
    is_pair = isinstance(instruction.argval, tuple) and "FAST" in instruction.opname
    yield from instruction.argval if is_pair else [instruction.argval]


def _operation(instruction: dis.Instruction) -> str:
    """Return the operation's name. From 3.12, a method that is called at once is loaded by LOAD_ATTR too."""
    return "LOAD_METHOD" if "NULL|self" in instruction.argrepr else instruction.opname


def _fits(pattern: Pattern, line: list[dis.Instruction]) -> bool:
    next_operations = [*(instruction.opname for instruction in line[1:]), ""]
    candidates = (
        instruction
        for instruction, next_operation in zip(line, next_operations, strict=False)
        if _operation(instruction).startswith(pattern.operation) and next_operation.startswith(pattern.then)
    )
    has_argument = any(
        type(argument) is type(pattern.argument) and argument == pattern.argument
        for instruction in candidates
        for argument in _arguments(instruction)
    )
    return has_argument and any(instruction.opname.startswith(pattern.beside) for instruction in line)


def _stores_on_self(code: CodeType, line: list[dis.Instruction]) -> bool:
    owners = (before for before, store in pairwise(line) if store.opname == "STORE_ATTR")
    return any((list(_arguments(owner))[-1],) == code.co_varnames[:1] for owner in owners)


def last_match(patterns: Sequence[Pattern], visits: Iterable[Visit]) -> Site | None:
    """Return the visited line that best fits `patterns`.

    The user's own lines are preferred, and then the latest, since the reference made last closes a cycle.
    """
    by_code: dict[int, list[tuple[Spot, Visit]]] = defaultdict(list)
    for visit in visits:
        if spot := (visit.site.calls[-1] if visit.site.calls else visit.site.top):
            by_code[id(spot.code)].append((spot, visit))
    found: list[tuple[tuple[bool, int, bool, int], Spot]] = []
    for rows in by_code.values():
        code = rows[0][0].code
        if possible := [pattern for pattern in patterns if pattern.could_be_in(code)]:
            lines = instructions(code)
            fits = {
                (spot, visit.last, pattern)
                for spot, visit in rows
                for pattern in possible
                if _fits(pattern, lines[spot.line])
            }
            # A function that makes several of the references is surer than one that shares a name with one.
            support = len({pattern for _, _, pattern in fits})
            is_users = not is_library(code.co_filename)
            for spot, last, _ in fits:
                found.append(((is_users, support, is_users or _stores_on_self(code, lines[spot.line]), last), spot))
    if not found:
        return None
    best = max(found, key=lambda row: row[0])[1]
    return max((visit for spot, visit in by_code[id(best.code)] if spot == best), key=lambda visit: visit.count).site


def skip_registrars(site: Site) -> Site:
    """Return `site` without the innermost calls that only store their arguments.

    The mistake is not at `listeners.append(callback)` inside `connect(callback)`, but in the caller.
    """
    calls = site.calls
    while calls and _only_passes_on(calls[-1]):
        calls = calls[:-1]
    return Site(site.top, calls)


def _only_passes_on(spot: Spot) -> bool:
    code = spot.code
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    line = instructions(code)[spot.line]
    loads = [
        name for instruction in line if instruction.opname.startswith("LOAD_FAST") for name in _arguments(instruction)
    ]
    makes = any(instruction.opname in ("MAKE_FUNCTION", "LOAD_GLOBAL", "LOAD_DEREF") for instruction in line)
    return len(loads) > 1 and not makes and all(name in parameters for name in loads)


def can_store(spot: Spot) -> bool:
    """Return whether the line could store something.

    If it could not, another thread or a finalizer made the change while the line ran.
    """
    return any(
        instruction.opname.startswith(("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF"))
        or (
            instruction.opname.startswith("LOAD_")
            and type(instruction.argval) is str
            and _STORING_CALL.search(instruction.argval)
        )
        or instruction.argrepr in ("+=", "|=")
        for instruction in instructions(spot.code)[spot.line]
    )


def loaded_names(spot: Spot) -> set[object]:
    """Return the names of the variables that the line reads."""
    row = instructions(spot.code)[spot.line]
    is_variable = re.compile("LOAD_(?:NAME|GLOBAL|FAST|DEREF)").match
    return {name for instruction in row if is_variable(instruction.opname) for name in _arguments(instruction)}


def line_of_call(code: CodeType, line: int) -> int:
    """Return the line of the call that `line` only loads an argument for, or else `line` itself."""
    by_line = instructions(code)
    if not by_line[line] or not all(
        instruction.opname.startswith(("LOAD_", "KW_NAMES")) for instruction in by_line[line]
    ):
        return line
    calls = (
        (instruction.offset, at)
        for at, row in by_line.items()
        for instruction in row
        if instruction.opname.startswith("CALL")
    )
    return min((call for call in calls if call[0] > by_line[line][-1].offset), default=(0, line))[1]


def only_store(code: CodeType, variable: str) -> Spot | None:
    """Return the function's line that stores into the local `variable`, if there is exactly one."""
    lines = [
        line
        for line, row in instructions(code).items()
        if any(
            instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and variable in _arguments(instruction)
            for instruction in row
        )
        and can_store(Spot(code, line))
    ]
    return Spot(code, lines[0]) if len(lines) == 1 else None
