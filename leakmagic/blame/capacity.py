"""A limit that the storing function enforces, as a replay buffer's `push` does with its `capacity`."""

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
_REMOVING = frozenset(("pop", "popleft", "popitem", "remove", "discard", "clear", "heappop", "heappushpop"))
_SLICING = ("BUILD_SLICE", "BINARY_SLICE")

Line = Sequence[dis.Instruction]


def enforced_limit(region: Region, name: str, site: Site, namespace: dict[Any, Any]) -> Limit | None:
    """`name` is the container's, and `site` is where it was stored into. `namespace` has the cell's variables."""
    snapshot = region.snapshot
    storing = site.calls[-1] if site.calls else site.top
    if len(region.members) != 1 or not storing:
        return None
    node = int(region.members[0])
    container = snapshot.objects[node]
    holders = [container, *owners(snapshot, node)[-1:]]
    numbers = {key: value for holder in holders for key, value in _fields(holder) if type(key) is str}
    if any(type(value) is FunctionType and value.__code__ is storing.code for _, value in _fields(container)):
        name = storing.code.co_varnames[0]  # the container's own method stores
    codes = dict.fromkeys([storing.code, *(spot.code for spot in site.calls[-2:]), *_helpers(storing.code, holders)])
    functions = {code: instructions(code) for code in codes}
    everything = [line for lines in functions.values() for line in lines.values()]
    guards = [line for number, line in functions[storing.code].items() if 0 <= storing.line - number <= 1]
    for line in _limiting_lines(everything, guards, name):
        limit = max(_numbers(line, numbers, namespace), default=0)
        if snapshot.reader.length(container) < limit:
            return Limit("entries", limit) if entries_stand_alone(region) else None
    return None


def _fields(obj: object) -> list[tuple[Any, Any]]:
    inherited = (pair for cls in mro(type(obj))[::-1] for pair in list(members(cls).items()))
    return [*inherited, *list(attributes(obj).items())]


def _helpers(code: CodeType, holders: Sequence[object]) -> Iterator[CodeType]:
    """The holder's methods that the storing function calls."""
    fields = (pair for holder in holders for pair in _fields(holder))
    return (value.__code__ for key, value in fields if type(value) is FunctionType and key in code.co_names)


def _limiting_lines(lines: Sequence[Line], guards: Sequence[Line], name: str) -> Iterator[Line]:
    """Those whose number keeps the container short. `guards` decide whether the store happens."""
    own = [line for line in lines if _loads(line, name)]
    shortens = any(_shortens(line, name) for line in own)
    overwriting = [line for line in own if _has(line, "STORE_SUBSCR")]
    for line in lines:
        if _is_modulo(line):  # a cursor that wraps around
            cursors = [one.argval for one in line if one.opname in _NAMED_STORES]
            if any(_loads(other, cursor) for other in overwriting for cursor in cursors) or _wraps_its_key(
                line, overwriting
            ):
                yield line
        elif _loads(line, name):
            is_cut = _has(line, *_SLICING) and _shortens(line, name)
            is_compared = _has(line, "COMPARE_OP") and _takes_length(line, name) and (shortens or line in guards)
            if is_cut or is_compared:
                yield line
    # A cache that keeps its own count has only a name to tie its limit to it.
    if any(_loads(line, "popitem") for line in lines):
        yield [one for line in lines for one in line if one.opname == "LOAD_ATTR" and one.argval.endswith("maxsize")]


def _has(line: Line, *operations: str) -> bool:
    return any(one.opname in operations for one in line)


def _is_load_of(one: dis.Instruction, name: str) -> bool:
    return "LOAD_" in one.opname and name in (one.argval if type(one.argval) is tuple else [one.argval])


def _loads(line: Line, name: str) -> bool:
    return any(_is_load_of(one, name) for one in line)


def _takes_length(line: Line, name: str) -> bool:
    return any(
        _is_load_of(one, name) and "CALL" in then.opname and _loads(line[max(0, at - 3) : at], "len")
        for at, (one, then) in enumerate(pairwise(line))
    )


def _is_modulo(line: Line) -> bool:
    return any(one.opname.endswith("_MODULO") or one.argrepr in ("%", "%=") for one in line)


def _wraps_its_key(line: Line, overwriting: Sequence[Line]) -> bool:
    return line in overwriting and any(
        _is_modulo([one]) and then.opname == "STORE_SUBSCR" for one, then in pairwise(line)
    )


def _shortens(line: Line, name: str) -> bool:
    is_rebound = any(one.opname in _NAMED_STORES and one.argval == name for one in line) or _has(line, "STORE_SLICE")
    return (
        _has(line, "DELETE_SUBSCR")
        or (is_rebound and _has(line, *_SLICING))
        or any(_loads(line, one) for one in _REMOVING)
    )


def _numbers(line: Line, fields: dict[str, Any], namespace: dict[Any, Any]) -> Iterator[int]:
    tables = {"LOAD_ATTR": fields, "LOAD_NAME": namespace, "LOAD_GLOBAL": namespace}
    for one in line:
        value = tables[one.opname].get(one.argval) if one.opname in tables else None
        value = one.argval if one.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else value
        if type(value) is int:
            yield abs(value)
