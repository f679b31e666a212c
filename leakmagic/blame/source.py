"""Places in source code, and whose code they are."""

import linecache
import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

from leakmagic.heap.labels import file_name
from leakmagic.report import CellLine, SourceLine
from leakmagic.runtime.origin import is_library, is_our_file
from leakmagic.steps.target import Target

_LONGEST_LINE = 300
_COMPILED_BY_MAGIC = re.compile(r"<(?!decorator-gen|frozen|ipython-input)")
_EMPTY = compile("", "", "exec")
Stack = tuple[tuple[str, int], ...]
"""Files and lines, the outermost first."""


class Spot(NamedTuple):
    """A line of some code."""

    code: CodeType
    line: int


class Site(NamedTuple):
    """A call stack."""

    top: Spot | None
    """In the cell or the step."""
    calls: tuple[Spot, ...] = ()
    """The frames below it, the innermost last."""


@dataclass
class Visit:
    """A line that ran."""

    site: Site
    count: int = 0
    last: int = 0
    """Higher for a line that ran later."""


def place(spot: Spot | None) -> tuple[str, int] | None:
    """Lines are compared by this: one may be in a comprehension's code, a compiler's copy or a stand-in."""
    return (spot.code.co_filename, spot.line) if spot else None


def site_of(places: Stack, tops: Sequence[CodeType]) -> Site:
    """From a stack that a tool gives without its code objects. They get empty stand-ins."""
    lines = {(code.co_filename, line): code for code in tops for _, _, line in code.co_lines()}
    start = next((at for at, one in enumerate(places) if one in lines), None)
    top = None if start is None else Spot(lines[places[start]], places[start][1])
    below = (one for one in places[0 if start is None else start + 1 :] if not is_our_file(one[0]))
    return Site(top, tuple(Spot(_EMPTY.replace(co_filename=file), line) for file, line in below))


def _text(target: Target, spot: Spot) -> str:
    if spot.code.co_filename == target.filename and 0 < spot.line <= len(target.lines):
        text = target.lines[spot.line - 1].strip()
    else:
        was_cached = spot.code.co_filename in linecache.cache
        text = linecache.getline(spot.code.co_filename, spot.line).strip()
        if not was_cached:  # a loop is measured on, and the file's lines would pass for growth
            linecache.cache.pop(spot.code.co_filename, None)
    return text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 1] + "…"


def cell_line(target: Target, site: Site | None) -> CellLine | None:
    return CellLine(site.top.line, _text(target, site.top)) if site and site.top else None


def source_line(target: Target, spot: Spot | None) -> SourceLine | None:
    return SourceLine(file_name(target.cell_name, spot.code), spot.line, _text(target, spot)) if spot else None


def deeper_spot(site: Site | None) -> Spot | None:
    """The innermost line that the user can edit or, if the cell calls a library directly, the library's."""
    if site is None:
        return None
    calls = [spot for spot in _below_magic(site.calls) if place(spot) != place(site.top)]
    own = [spot for spot in calls if not is_library(spot.code.co_filename)]
    # Every assignment to a torch module goes through its __setattr__. The assignment itself says more.
    calls = [spot for spot in calls if spot.code.co_name != "__setattr__"]
    return (own or calls or [None])[-1]  # type: ignore[list-item]


def users_spot(site: Site) -> Spot | None:
    calls = reversed(_below_magic(site.calls))
    return next((spot for spot in calls if not is_library(spot.code.co_filename)), site.top)


def _below_magic(calls: tuple[Spot, ...]) -> tuple[Spot, ...]:
    """A magic such as %time compiles the rest of its line, under a name that is no file's. The line says it all."""
    if calls and calls[0].code.co_name in ("run_line_magic", "run_cell_magic"):
        for at, spot in enumerate(calls):
            if _COMPILED_BY_MAGIC.match(spot.code.co_filename):
                return tuple(one for one in calls[at:] if one.code.co_filename != spot.code.co_filename)
            if not is_library(spot.code.co_filename):  # a script under %run
                break
    return calls
