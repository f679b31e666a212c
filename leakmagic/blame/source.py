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
    """Return the file and the line by which to compare a spot, whose code may be a comprehension's or a copy."""
    return (spot.code.co_filename, spot.line) if spot else None


def site_of(places: Stack, tops: Sequence[CodeType]) -> Site:
    """Return the site of a stack that a tool gives without its code objects. They get empty stand-ins."""
    lines = {(code.co_filename, line): code for code in tops for _, _, line in code.co_lines()}
    start = next((index for index, entry in enumerate(places) if entry in lines), None)
    top = None if start is None else Spot(lines[places[start]], places[start][1])
    below = (entry for entry in places[0 if start is None else start + 1 :] if not is_our_file(entry[0]))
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
    """Return the innermost line that the user can edit or, if the cell calls a library directly, the library's."""
    if site is None:
        return None
    calls = [spot for spot in _below_magic(site.calls) if place(spot) != place(site.top)]
    own = [spot for spot in calls if not is_library(spot.code.co_filename)]
    # Every assignment to a torch module goes through its __setattr__. The assignment itself says more.
    calls = [spot for spot in calls if spot.code.co_name != "__setattr__"]
    return (own or calls)[-1] if own or calls else None


def users_spot(site: Site) -> Spot | None:
    """Return the innermost line that the user wrote."""
    calls = reversed(_below_magic(site.calls))
    return next((spot for spot in calls if not is_library(spot.code.co_filename)), site.top)


def _below_magic(calls: tuple[Spot, ...]) -> tuple[Spot, ...]:
    """Drop the frames of a magic such as %time, which compiles the rest of its line under a name that is no file's."""
    if calls and calls[0].code.co_name in ("run_line_magic", "run_cell_magic"):
        for index, spot in enumerate(calls):
            if _COMPILED_BY_MAGIC.match(spot.code.co_filename):
                return tuple(call for call in calls[index:] if call.code.co_filename != spot.code.co_filename)
            if not is_library(spot.code.co_filename):  # a script under %run
                break
    return calls
