"""Reads from a function's bytecode the limit that it keeps a container under, as a replay buffer's `push` does."""

import dis
from collections.abc import Iterator, Sequence
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from leakmagic.blame.bytecode import instructions
from leakmagic.blame.source import Site
from leakmagic.detect.growth import Limit
from leakmagic.heap.limits import entries_stand_alone, owners
from leakmagic.heap.region import Region
from leakmagic.runtime.classes import attributes, members, mro

_NAMED_STORES = ("STORE_ATTR", "STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")
_REMOVING_CALLS = frozenset(("pop", "popleft", "popitem", "remove", "discard", "clear", "heappop", "heappushpop"))

Line = Sequence[dis.Instruction]


def enforced_limit(region: Region, name: str, site: Site, namespace: dict[Any, Any]) -> Limit | None:
    """Return the limit that the storing function enforces on the container in `region`, if it is not yet reached.

    `name` is the container's name, `site` is where it was stored into, and `namespace` has the cell's variables.
    """
    snapshot = region.snapshot
    storing = site.calls[-1] if site.calls else site.top
    if len(region.members) != 1 or not storing:
        return None
    node = int(region.members[0])
    container = snapshot.objects[node]
    holders = [container, *owners(snapshot, node)[-1:]]
    fields = {key: value for holder in holders for key, value in _fields(holder) if type(key) is str}
    if any(type(value) is FunctionType and value.__code__ is storing.code for _, value in _fields(container)):
        name = storing.code.co_varnames[0]  # the container's own method stores, so it is called `self`
    codes = dict.fromkeys([storing.code, *(spot.code for spot in site.calls[-2:]), *_helpers(storing.code, holders)])
    lines_by_code = {code: instructions(code) for code in codes}
    all_lines = [line for lines in lines_by_code.values() for line in lines.values()]
    guards = [line for number, line in lines_by_code[storing.code].items() if 0 <= storing.line - number <= 1]
    for line in _limiting_lines(all_lines, guards, name):
        limit = max(_numbers(line, fields, namespace), default=0)
        if snapshot.reader.length(container) < limit:
            return Limit("entries", limit) if entries_stand_alone(region) else None
    return None


def _fields(obj: object) -> list[tuple[Any, Any]]:
    """Return the names and values of an object's attributes, after those of its classes."""
    inherited = (pair for cls in mro(type(obj))[::-1] for pair in list(members(cls).items()))
    return [*inherited, *list(attributes(obj).items())]


def _helpers(code: CodeType, holders: Sequence[object]) -> Iterator[CodeType]:
    """Return the code of those methods of `holders` that `code` calls."""
    fields = (pair for holder in holders for pair in _fields(holder))
    return (value.__code__ for key, value in fields if type(value) is FunctionType and key in code.co_names)


def _limiting_lines(lines: Sequence[Line], guards: Sequence[Line], name: str) -> Iterator[Line]:
    """Yield the lines that have a number which keeps the container `name` short.

    `guards` are the lines that may decide whether the store happens.
    """
    uses = [line for line in lines if _loads(line, name)]
    is_shortened = any(_shortens(line, name) for line in uses)
    overwrites = [line for line in uses if _has(line, "STORE_SUBSCR")]
    for line in lines:
        if any(map(_is_modulo, line)):
            if _wraps_an_index(line, overwrites):
                yield line
        elif _loads(line, name):
            is_cut = _uses_slice(line) and _shortens(line, name)
            is_compared = _has(line, "COMPARE_OP") and _takes_length(line, name) and (is_shortened or line in guards)
            if is_cut or is_compared:
                yield line
    # A cache that keeps its own count never takes its length, so only the name `maxsize` tells its limit.
    if any(_loads(line, "popitem") for line in lines):
        loads = [instruction for line in lines for instruction in line if instruction.opname == "LOAD_ATTR"]
        yield [load for load in loads if load.argval.endswith("maxsize")]


def _has(line: Line, *operations: str) -> bool:
    return any(instruction.opname in operations for instruction in line)


def _is_load_of(instruction: dis.Instruction, name: str) -> bool:
    names = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
    return "LOAD_" in instruction.opname and name in names


def _loads(line: Line, name: str) -> bool:
    return any(_is_load_of(instruction, name) for instruction in line)


def _takes_length(line: Line, name: str) -> bool:
    """Return whether the line calls `len` on the variable or attribute `name`."""
    return any(
        _is_load_of(instruction, name) and "CALL" in following.opname and _loads(line[max(0, index - 3) : index], "len")
        for index, (instruction, following) in enumerate(pairwise(line))
    )


def _is_modulo(instruction: dis.Instruction) -> bool:
    return instruction.opname.endswith("_MODULO") or instruction.argrepr in ("%", "%=")


def _wraps_an_index(line: Line, overwrites: Sequence[Line]) -> bool:
    """Return whether the remainder that `line` computes is the index at which one of `overwrites` stores."""
    cursors = [instruction.argval for instruction in line if instruction.opname in _NAMED_STORES]
    if any(_loads(overwrite, cursor) for overwrite in overwrites for cursor in cursors):
        return True
    return line in overwrites and any(
        _is_modulo(instruction) and following.opname == "STORE_SUBSCR" for instruction, following in pairwise(line)
    )


def _is_slice(instruction: dis.Instruction) -> bool:
    """Return whether the instruction makes a slice object. From Python 3.14, a slice of numbers is a constant."""
    return instruction.opname == "BUILD_SLICE" or type(instruction.argval) is slice


def _uses_slice(line: Line) -> bool:
    """Return whether the line reads or deletes a slice."""
    return _has(line, "BINARY_SLICE") or any(
        _is_slice(instruction) and following.opname != "STORE_SUBSCR" for instruction, following in pairwise(line)
    )


def _assigns_slice(line: Line) -> bool:
    return _has(line, "STORE_SLICE") or any(
        _is_slice(instruction) and following.opname == "STORE_SUBSCR" for instruction, following in pairwise(line)
    )


def _shortens(line: Line, name: str) -> bool:
    """Return whether the line deletes or removes items, or replaces the container `name` with a slice."""
    is_rebound = any(instruction.opname in _NAMED_STORES and instruction.argval == name for instruction in line)
    return (
        _has(line, "DELETE_SUBSCR")
        or ((is_rebound or _assigns_slice(line)) and _uses_slice(line))
        or any(_loads(line, call) for call in _REMOVING_CALLS)
    )


def _numbers(line: Line, fields: dict[str, Any], namespace: dict[Any, Any]) -> Iterator[int]:
    """Return the whole numbers that the line loads, without their signs."""
    tables = {"LOAD_ATTR": fields, "LOAD_NAME": namespace, "LOAD_GLOBAL": namespace}
    values = []
    for instruction in line:
        if instruction.opname in tables:
            values.append(tables[instruction.opname].get(instruction.argval))
        elif type(instruction.argval) is slice:
            values += [instruction.argval.start, instruction.argval.stop, instruction.argval.step]
        elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            values.append(instruction.argval)
    return (abs(value) for value in values if type(value) is int)
