"""The places where a kernel keeps things, by the names that its user knows."""

import inspect
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from IPython.core.interactiveshell import InteractiveShell

from leakmagic.heap.classes import attributes, is_a, members
from leakmagic.heap.links import Via, links
from leakmagic.heap.origin import is_our_module
from leakmagic.heap.reader import Family, Reader
from leakmagic.heap.route import RESULT_NAME, Root, Tier, module_roots, spell_step

# Showing a traceback copies each frame's variables into f_locals. Reading that again drops the copies.
_CLEAR_TRACEBACK = (
    "import sys, traceback; traceback.clear_frames({0}); [frame.f_locals for frame, _ in traceback.walk_tb({0})];"
)
_DUNDER = re.compile(r"__\w+__")


class Start(NamedTuple):
    root: Root
    release: str
    """The statement that lets go of it; empty for a library's."""


def starts(shell: InteractiveShell, reader: Reader) -> Iterator[Start]:
    """The user's own come first."""
    outputs = shell.user_ns.get("_oh", {})
    shown = set(map(id, outputs.values()))
    for name, value in list(shell.user_ns.items()):
        if type(name) is not str or reader.family(value) is Family.MODULE or _DUNDER.fullmatch(name):
            continue
        is_ipythons = name in shell.user_ns_hidden and shell.user_ns_hidden[name] is value
        if not RESULT_NAME.fullmatch(name):
            if not is_ipythons:
                yield Start(Root(name, value, Tier.USER), f"del {name}")
        elif id(value) not in shown:
            yield Start(Root(name, value, Tier.USER), f"%xdel {name}" if is_ipythons else f"del {name}")
    for number, value in list(outputs.items()):
        yield Start(Root(f"Out[{number}]", value, Tier.USER), f"%xdel _{number}")  # %reset would leave a hidden copy
    for name, value in list(shell.user_ns_hidden.items()):
        is_forgotten = RESULT_NAME.fullmatch(name) and shell.user_ns.get(name) is not value and id(value) not in shown
        if is_forgotten:  # as after %reset out
            hidden = f"get_ipython().user_ns_hidden[{name!r}]"
            yield Start(Root(hidden, value, Tier.USER), f"del {hidden}")
    for source, frame in _last_errors_frames():
        where, release = f"last traceback → {frame.f_code.co_name}()", _CLEAR_TRACEBACK.format(source)
        held = list(links(reader, frame))
        named = [(step, value) for step, value in held if step.via is Via.LOCAL]
        # A generator's variables cannot be named safely.
        unnamed = [(step, value) for step, value in held if step.via is Via.UNNAMED]
        for step, value in named or (unnamed if frame.f_code.co_flags & inspect.CO_OPTIMIZED else []):
            if value is not frame.f_globals and reader.family(value) is not Family.FRAME:
                yield Start(Root(where + spell_step(step), value, Tier.USER), release)
    for root in module_roots():
        if attributes(root.obj) is not shell.user_ns and not is_our_module(root.name):
            yield Start(root, "")
    yield Start(Root("get_ipython()", shell, Tier.SHELL), "")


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


def fences(shell: InteractiveShell) -> list[Any]:
    """Objects that only lead to what `starts` has better names for."""
    frames = [frame for _, frame in _last_errors_frames()]
    tables = [shell.user_ns, shell.user_ns_hidden, shell.user_ns.get("_oh"), sys.modules]
    ours = [attributes(root.obj) for root in module_roots() if is_our_module(root.name)]
    results = [shell.displayhook, shell.last_execution_result, shell.history_manager]
    return [*frames, *tables, *ours, *results]
