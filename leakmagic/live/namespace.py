"""The places where a kernel keeps things, by the names that its user knows."""

import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from IPython.core.interactiveshell import InteractiveShell

from leakmagic.heap.classes import attributes
from leakmagic.heap.links import Via, links
from leakmagic.heap.reader import Family, Reader
from leakmagic.heap.route import Root, Tier, module_roots

# Showing a traceback copies each frame's variables into f_locals. Reading that again drops the copies.
CLEAR_TRACEBACK = (
    "import sys, traceback; traceback.clear_frames(sys.last_traceback); "
    "[frame.f_locals for frame, _ in traceback.walk_tb(sys.last_traceback)];"
)
_DUNDER = re.compile(r"__\w+__")
_HISTORY_NAME = re.compile(r"_{1,3}|_\d+")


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
        if not _HISTORY_NAME.fullmatch(name):
            if not is_ipythons:
                yield Start(Root(name, value, Tier.USER), f"del {name}")
        elif id(value) not in shown:
            yield Start(Root(name, value, Tier.USER), f"%xdel {name}" if is_ipythons else f"del {name}")
    for number, value in list(outputs.items()):
        yield Start(Root(f"Out[{number}]", value, Tier.USER), f"%xdel _{number}")  # %reset would leave a hidden copy
    for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None)):
        for step, value in links(reader, frame):
            if step.via is Via.LOCAL:
                name = f"last traceback → {frame.f_code.co_name}() → local {step.key!r}"
                yield Start(Root(name, value, Tier.USER), CLEAR_TRACEBACK)
    for root in module_roots():
        if attributes(root.obj) is not shell.user_ns and not root.name.startswith("leakmagic"):
            yield Start(root, "")
    yield Start(Root("get_ipython()", shell, Tier.SHELL), "")


def fences(shell: InteractiveShell) -> list[Any]:
    """Objects that only lead to what `starts` has better names for."""
    frames = [frame for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None))]
    tables = [shell.user_ns, shell.user_ns_hidden, shell.user_ns.get("_oh"), sys.modules]
    ours = [attributes(root.obj) for root in module_roots() if root.name.startswith("leakmagic")]
    results = [shell.displayhook, shell.last_execution_result, shell.history_manager]
    return [*frames, *tables, *ours, *results]
