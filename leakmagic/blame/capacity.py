"""A limit that the storing function enforces, as a replay buffer's `push` does with its `capacity`."""

import dis
import re
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from leakmagic.analysis.growth import Limit
from leakmagic.blame.bytecode import instructions
from leakmagic.blame.source import Site
from leakmagic.heap.classes import attributes, members, mro
from leakmagic.heap.limits import entries_stand_alone, owners
from leakmagic.heap.region import Region

_LIMIT_NAME = re.compile(r"(?i)max|limit|capacity|size|len")
_REMOVING = frozenset(("pop", "popleft", "popitem", "remove", "discard", "clear", "heappop", "heappushpop"))
_SLICING = ("BUILD_SLICE", "BINARY_SLICE")

Line = Sequence[dis.Instruction]


def enforced_limit(region: Region, name: str, site: Site, namespace: dict[Any, Any]) -> Limit | None:
    """`name` is the container's, and `site` is where it was stored into. `namespace` has the cell's variables."""
    snapshot = region.snapshot
    if len(region.members) != 1 or not site.top:
        return None
    node = int(region.members[0])
    container = snapshot.objects[node]
    holders = [container, *owners(snapshot, node)[-1:]]
    numbers = {key: value for holder in holders for key, value in _fields(holder) if type(key) is str}
    storing = (site.calls or [site.top])[-1]
    if any(type(value) is FunctionType and value.__code__ is storing.code for _, value in _fields(container)):
        name = storing.code.co_varnames[0]  # the container's own method stores
    codes = dict.fromkeys([storing.code, *(spot.code for spot in site.calls[-2:]), *_helpers(storing.code, holders)])
    functions = {code: instructions(code) for code in codes}
    everything = [line for lines in functions.values() for line in lines.values()]
    shortens = any((_mentions(line, name) and _shortens(line)) or _mentions(line, "popitem") for line in everything)
    for code, lines in functions.items():
        for limit in _limits(lines, name, storing.line if code is storing.code else 0, shortens, numbers, namespace):
            if snapshot.reader.length(container) <= limit:
                return Limit("entries", limit) if entries_stand_alone(region) else None
    return None


def _fields(obj: object) -> list[tuple[Any, Any]]:
    return [
        *(pair for cls in mro(type(obj))[::-1] for pair in list(members(cls).items())),
        *list(attributes(obj).items()),
    ]


def _helpers(code: CodeType, holders: Sequence[object]) -> Iterator[CodeType]:
    """The holder's methods that the storing function calls."""
    fields = (pair for holder in holders for pair in _fields(holder))
    return (value.__code__ for key, value in fields if type(value) is FunctionType and key in code.co_names)


def _limits(
    lines: dict[int, list[dis.Instruction]], name: str, store: int, shortens: bool, numbers: dict[str, Any], namespace: dict[Any, Any]
) -> Iterator[int]:
    """A number counts if it cuts the container, or is compared with its length by a function that can keep it short."""
    ordered = sorted(lines)
    for number, following in zip(ordered, [*ordered[1:], -1], strict=True):
        line = lines[number]
        is_compared = any(one.opname == "COMPARE_OP" for one in line) and not _is_modulo(line)
        is_cut = _shortens(line) and any(one.opname in _SLICING for one in line)
        if _mentions(line, name):
            is_tested = is_compared and _mentions(line, "len") and (shortens or store in (number, following))
            yield from sorted(_numbers(line, numbers, namespace), reverse=True)[:1] if is_cut or is_tested else ()
        # A cursor that wraps around, or a count that is kept apart, has only its name to tie it to the container.
        elif shortens and (_is_modulo(line) or is_compared or any(one.opname == "STORE_FAST" for one in line)):
            named = {key: value for key, value in numbers.items() if _LIMIT_NAME.search(key)}
            if not any(one.opname.startswith(("CALL", "BINARY_SUBSCR", *_SLICING)) for one in line):
                yield from _numbers([one for one in line if one.opname == "LOAD_ATTR"], named, {})


def _mentions(line: Line, name: str) -> bool:
    return any(
        one.opname.startswith("LOAD_") and name in (one.argval if type(one.argval) is tuple else [one.argval])
        for one in line
    )


def _is_modulo(line: Line) -> bool:
    return any(one.opname.endswith("_MODULO") or one.argrepr in ("%", "%=") for one in line)


def _shortens(line: Line) -> bool:
    """Or overwrites."""
    is_sliced = any(one.opname in _SLICING for one in line)
    return any(
        one.opname == "DELETE_SUBSCR"
        or (one.opname == "STORE_SUBSCR" and not _mentions(line, "len"))
        or (
            is_sliced
            and one.opname in ("STORE_ATTR", "STORE_NAME", "STORE_GLOBAL", "STORE_SLICE")
            and _mentions(line, one.argval)
        )
        or (one.opname in ("LOAD_ATTR", "LOAD_METHOD") and one.argval in _REMOVING)
        for one in line
    )


def _numbers(line: Line, fields: dict[str, Any], namespace: dict[Any, Any]) -> Iterator[int]:
    tables = {"LOAD_ATTR": fields, "LOAD_NAME": namespace, "LOAD_GLOBAL": namespace}
    for one in line:
        value = (
            one.argval
            if one.opname == "LOAD_CONST"
            else tables[one.opname].get(one.argval)
            if one.opname in tables
            else None
        )
        if type(value) is int:
            yield abs(value)
