"""The places where a kernel keeps things, by the names that its user knows."""

import inspect
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from leakmagic.heap.classes import is_a, members
from leakmagic.heap.kinds import Family
from leakmagic.heap.links import Via, links
from leakmagic.heap.paths import spell_step
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import RESULT_NAME

# Showing a traceback copies each frame's variables into f_locals. Reading that again drops the copies.
_CLEAR_TRACEBACK = (
    "import sys, traceback; traceback.clear_frames({0}); [frame.f_locals for frame, _ in traceback.walk_tb({0})];"
)
_DUNDER = re.compile(r"__\w+__")


def held_values(shell: InteractiveShell, reader: Reader) -> Iterator[tuple[str, Any, str]]:
    """Names, their values, and the statements that let go of those."""
    outputs = shell.user_ns.get("_oh", {})
    shown = set(map(id, outputs.values()))
    for name, value in list(shell.user_ns.items()):
        if type(name) is not str or reader.family(value) is Family.MODULE or _DUNDER.fullmatch(name):
            continue
        is_ipythons = name in shell.user_ns_hidden and shell.user_ns_hidden[name] is value
        if not RESULT_NAME.fullmatch(name):
            if not is_ipythons:
                yield name, value, f"del {name}"
        elif id(value) not in shown:
            yield name, value, f"%xdel {name}" if is_ipythons else f"del {name}"
    for number, value in list(outputs.items()):
        yield f"Out[{number}]", value, f"%xdel _{number}"  # %reset would leave a hidden copy
    for name, value in list(shell.user_ns_hidden.items()):
        is_forgotten = RESULT_NAME.fullmatch(name) and shell.user_ns.get(name) is not value and id(value) not in shown
        if is_forgotten:  # as after %reset out
            hidden = f"get_ipython().user_ns_hidden[{name!r}]"
            yield hidden, value, f"del {hidden}"
    for source, frame in _last_errors_frames():
        where, release = f"last traceback → {frame.f_code.co_name}()", _CLEAR_TRACEBACK.format(source)
        held = list(links(reader, frame))
        named = [(step, value) for step, value in held if step.via is Via.LOCAL]
        # A generator's variables cannot be named safely.
        unnamed = [(step, value) for step, value in held if step.via is Via.UNNAMED]
        for step, value in named or (unnamed if frame.f_code.co_flags & inspect.CO_OPTIMIZED else []):
            if value is not frame.f_globals and reader.family(value) is not Family.FRAME:
                yield where + spell_step(step), value, release


def _last_errors_frames() -> Iterator[tuple[str, FrameType]]:
    """With those of the errors that led to it, each with the source for its traceback."""
    tracebacks = [("sys.last_traceback", getattr(sys, "last_traceback", None))]
    errors = [("sys.last_value", getattr(sys, "last_value", None))]
    for source, error in errors:
        for name in ("__cause__", "__context__") if is_a(error, BaseException) else ():
            earlier = members(BaseException)[name].__get__(error)
            if earlier is not None and not any(earlier is known for _, known in errors):
                errors.append((f"{source}.{name}", earlier))
                tracebacks.append(
                    (f"{source}.{name}.__traceback__", members(BaseException)["__traceback__"].__get__(earlier))
                )
    frames = {id(frame): (source, frame) for source, first in tracebacks[::-1] for frame, _ in traceback.walk_tb(first)}
    return iter(frames.values())


def barriers(shell: InteractiveShell) -> list[Any]:
    """Objects that only lead to what `held_values` has better names for."""
    frames = [frame for _, frame in _last_errors_frames()]
    tables = [shell.user_ns, shell.user_ns_hidden, shell.user_ns.get("_oh"), sys.modules]
    results = [shell.displayhook, shell.last_execution_result, shell.history_manager]
    return [*frames, *tables, *results]
