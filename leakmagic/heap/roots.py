"""Where walks start, in the order in which they name things."""

import asyncio
import contextvars
import enum
import re
import sys
import threading
import warnings
from collections.abc import Collection, Iterable, Iterator
from itertools import compress, repeat
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from leakmagic.runtime.classes import attributes, class_module, is_a
from leakmagic.runtime.frames import Locals, has_plumbing, local_variables, module_name, running_stacks
from leakmagic.runtime.origin import MIRRORS, is_library, is_our_code, is_our_module, is_plumbing_module
from leakmagic.runtime.own_thread import job_thread

RESULT_NAME = re.compile(r"_{1,3}|_\d+")
"""IPython's names for what cells have shown."""
_INPUT_NAME = re.compile(r"_i{1,3}|_i\d+|_[iod]h")


class Tier(enum.IntEnum):
    """An object's path comes from the first tier that reaches it."""

    USER = 0
    FRAME = 1  # of the user's running functions
    CALLED = 2  # of the libraries' functions through which those have come to us, such as `fit`
    LIBRARY = 3
    REBOUND = 4  # names that each run assigns before it reads them, and that so carry nothing over
    HISTORY = 5  # Out and In
    SHOWN = 6  # _ and _7
    SHELL = 7
    PLUMBING = 8
    OURS = 9
    GARBAGE = 10
    UNNAMED = 11  # what C code holds, or has lost
    UNCOLLECTED = 12  # garbage that waits for the user's own collections


class Root(NamedTuple):
    """A name and its value."""

    name: str
    tier: Tier
    value: Any
    scope: Any = None
    """The dict, the cell or the `Locals` in which the name is bound, if it can be read again."""
    code: CodeType | None = None
    variable: str = ""
    """For a running function's local."""
    is_namespace: bool = False
    """The value is a module's dict."""
    is_barrier: bool = False
    """No earlier tier's path may lead through it."""
    is_on_another_thread: bool = False
    """It is a local of another thread than the one that ran the step."""


def variables(namespace: dict[Any, Any], rebound: Collection[str] = (), in_shell: bool = False) -> Iterator[Root]:
    for name, value in list(namespace.items()):
        if type(name) is str:
            tier = Tier.REBOUND if name in rebound else Tier.USER
            if in_shell and name in ("In", "Out"):
                tier = Tier.HISTORY
            elif in_shell and (RESULT_NAME.fullmatch(name) or _INPUT_NAME.fullmatch(name)):
                tier = Tier.SHOWN
            yield Root(name, tier, value, namespace)


def modules() -> dict[str, ModuleType]:
    return {
        name: module for name, module in sys.modules.copy().items() if type(name) is str and is_a(module, ModuleType)
    }


def module_roots(imported: dict[str, ModuleType]) -> Iterator[Root]:
    """Plumbing's classes come first, since some keep its state."""
    tables = {name: attributes(module) for name, module in imported.items()}
    for name in filter(is_plumbing_module, tables):
        values = list(tables[name].values())
        classes = (
            cls
            for cls in compress(values, map(type.__subclasscheck__, repeat(type), map(type, values)))
            if class_module(cls) == name
        )
        yield from (Root("plumbing", Tier.PLUMBING, cls, is_barrier=True) for cls in classes)
    # The list of a `catch_warnings(record=True)` around the whole check, such as pytest's.
    log = getattr(vars(warnings).get("_showwarnmsg_impl"), "__self__", None)
    if type(log) is list:
        yield Root("plumbing", Tier.PLUMBING, log, is_barrier=True)
    for name, table in tables.items():
        tier = Tier.OURS if is_our_module(name) else Tier.PLUMBING if name in MIRRORS else Tier.LIBRARY
        yield Root(name, tier, table, is_namespace=True, is_barrier=True)


def context_roots() -> Iterator[Root]:
    """The walk goes from a variable to its value. These are for the variables that no name reaches."""
    return (Root(f"ContextVar({variable.name!r})", Tier.SHELL, variable) for variable in contextvars.copy_context())


def frame_roots() -> list[Root]:
    """The locals of every thread's running functions. The outermost come first, since they last longest."""
    roots: list[Root] = []
    for thread, stack in running_stacks():
        is_plumbing, is_called_by_user = has_plumbing(stack), False
        is_this_thread = thread == job_thread()
        for frame in reversed(stack):
            code, found = frame.f_code, local_variables(frame).items()
            is_users = not is_library(code.co_filename)
            is_called_by_user = is_users or (is_called_by_user and not is_plumbing_module(module_name(frame)))
            tier = Tier.PLUMBING if is_plumbing and not is_called_by_user else Tier.SHELL
            tier = Tier.FRAME if is_users else Tier.CALLED if is_called_by_user and is_this_thread else tier
            if tier is Tier.PLUMBING:
                roots += (Root("plumbing", tier, value, is_barrier=True) for _, value in found if _is_side_loop(value))
            scope = Locals(code, thread)
            roots += (_local(code, name, tier, value, scope, not is_this_thread) for name, value in found)
    return roots


def returned_roots(frames: Iterable[FrameType]) -> Iterator[Root]:
    """The locals of the functions that an error has ended. Those that still run are among `frame_roots`."""
    running = {id(frame) for _, stack in running_stacks() for frame in stack}
    for frame in frames:
        code = frame.f_code
        if id(frame) not in running and not is_our_code(code):
            tier = Tier.CALLED if is_library(code.co_filename) else Tier.FRAME
            yield from (_local(code, name, tier, value) for name, value in local_variables(frame).items())


def _local(
    code: CodeType, name: str, tier: Tier, value: object, scope: Locals | None = None, is_elsewhere: bool = False
) -> Root:
    return Root(f"{code.co_name}() → local {name!r}", tier, value, scope, code, name, is_on_another_thread=is_elsewhere)


def _is_side_loop(obj: object) -> bool:
    """An event loop that runs no cells. Libraries' tables lead to the kernel's, and to the timers that it sets."""
    running_cells = (job_thread(), threading.main_thread().ident)
    return is_a(obj, asyncio.BaseEventLoop) and attributes(obj).get("_thread_id") not in running_cells
