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
    """An instruction that the line has."""

    operation: str
    """The start of its name."""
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
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    by_line = defaultdict(list)
    for instruction in dis.get_instructions(code):
        by_line[lines.get(instruction.offset) or 0].append(instruction)
    return by_line


def _arguments(instruction: dis.Instruction) -> Iterator[object]:
    """From 3.13, one instruction can name two variables."""
    is_pair = isinstance(instruction.argval, tuple) and "FAST" in instruction.opname
    yield from instruction.argval if is_pair else [instruction.argval]


def _operation(instruction: dis.Instruction) -> str:
    """From 3.12, a method that is called at once is loaded by LOAD_ATTR too."""
    return "LOAD_METHOD" if "NULL|self" in instruction.argrepr else instruction.opname


def _fits(pattern: Pattern, line: list[dis.Instruction]) -> bool:
    following = [*(one.opname for one in line[1:]), ""]
    pairs = zip(line, following, strict=False)
    named = (
        one for one, then in pairs if _operation(one).startswith(pattern.operation) and then.startswith(pattern.then)
    )
    has_argument = any(
        type(argument) is type(pattern.argument) and argument == pattern.argument
        for one in named
        for argument in _arguments(one)
    )
    return has_argument and any(one.opname.startswith(pattern.beside) for one in line)


def _stores_on_self(code: CodeType, line: list[dis.Instruction]) -> bool:
    owners = (before for before, one in pairwise(line) if one.opname == "STORE_ATTR")
    return any((list(_arguments(owner))[-1],) == code.co_varnames[:1] for owner in owners)


def last_match(patterns: Sequence[Pattern], visits: Iterable[Visit]) -> Site | None:
    """The reference that was made last closed the ring. The user's own lines come first."""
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
    """`listeners.append(callback)`, inside `connect(callback)`, is not where the mistake is: its caller is."""
    calls = site.calls
    while calls and _only_passes_on(calls[-1]):
        calls = calls[:-1]
    return Site(site.top, calls)


def _only_passes_on(spot: Spot) -> bool:
    code = spot.code
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    line = instructions(code)[spot.line]
    loads = [name for one in line if one.opname.startswith("LOAD_FAST") for name in _arguments(one)]
    makes = any(one.opname in ("MAKE_FUNCTION", "LOAD_GLOBAL", "LOAD_DEREF") for one in line)
    return len(loads) > 1 and not makes and all(name in parameters for name in loads)


def can_store(spot: Spot) -> bool:
    """If not, another thread or a finalizer made the change while this line ran."""
    return any(
        one.opname.startswith(("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF"))
        or (one.opname.startswith("LOAD_") and type(one.argval) is str and _STORING_CALL.search(one.argval))
        or one.argrepr in ("+=", "|=")
        for one in instructions(spot.code)[spot.line]
    )


def loaded_names(spot: Spot) -> set[object]:
    row = instructions(spot.code)[spot.line]
    is_variable = re.compile("LOAD_(?:NAME|GLOBAL|FAST|DEREF)").match
    return {name for one in row if is_variable(one.opname) for name in _arguments(one)}


def line_of_call(code: CodeType, line: int) -> int:
    """For a line that only has an argument, that of the call which it belongs to."""
    by_line = instructions(code)
    if not by_line[line] or not all(one.opname.startswith(("LOAD_", "KW_NAMES")) for one in by_line[line]):
        return line
    calls = ((one.offset, at) for at, row in by_line.items() for one in row if one.opname.startswith("CALL"))
    return min((call for call in calls if call[0] > by_line[line][-1].offset), default=(0, line))[1]


def only_store(code: CodeType, variable: str) -> Spot | None:
    """The one line of a function that stores into a local, for a thread that we do not trace."""
    lines = [
        line
        for line, row in instructions(code).items()
        if any(one.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and variable in _arguments(one) for one in row)
        and can_store(Spot(code, line))
    ]
    return Spot(code, lines[0]) if len(lines) == 1 else None
