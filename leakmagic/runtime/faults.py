"""Tells failures of our own code from the job's exceptions, which a signal handler can raise in the middle of it.

A failure of ours costs one detail of the report, and never reaches the job. An exception of the job's always does.
"""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from inspect import CO_VARARGS
from itertools import pairwise
from traceback import walk_tb
from types import FrameType, FunctionType, MethodType, TracebackType
from typing import TypeVar

from leakmagic.runtime.classes import class_module, is_a
from leakmagic.runtime.frames import local_variables
from leakmagic.runtime.origin import is_our_code, is_our_module, is_users_class
from leakmagic.runtime.own_thread import waiting_thread

T = TypeVar("T")
_LONGEST_MESSAGE = 120


class Faults:
    """What a check could not measure, and why."""

    def __init__(self) -> None:
        self.causes: dict[str, str] = {}
        """By detail, how we failed."""
        self.obstacles: dict[str, str] = {}
        """By detail, the harm that measuring it would have done."""

    def note(self, detail: str, error: Exception) -> None:
        """Record a failure of ours. Raises the error again if it is the job's."""
        pass_on_if_the_jobs(error)
        # Another class's __str__ may be the user's code.
        message = next((part for part in error.args[:1] if type(part) is str), "")[:_LONGEST_MESSAGE]
        self.causes.setdefault(detail, f"{type(error).__name__}: {message}".removesuffix(": "))

    @contextmanager
    def losing(self, detail: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note(detail, error)


class Tolerating:
    """`contextlib.suppress`, but for the job's exceptions. Use it wherever the job's thread may be the one at work."""

    def __init__(self, *classes: type[Exception]) -> None:
        self._classes = classes

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return error is not None and isinstance(error, self._classes) and not is_the_jobs(error)


def pass_on_if_the_jobs(error: BaseException) -> None:
    """Call this first in an `except` block."""
    if is_the_jobs(error):
        raise error


def is_the_jobs(error: BaseException) -> bool:
    """Return whether a signal handler raised the error, or another thread sent it, while our code was running."""
    if waiting_thread():
        return False
    # One that is sent has no frame to tell it by.
    if is_a(error, TimeoutError) or (is_users_class(type(error)) and not is_our_module(class_module(type(error)))):
        return True
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return any(_is_a_handler(frame, caller) for caller, frame in pairwise(frames) if not is_our_code(frame.f_code))


def _is_a_handler(frame: FrameType, caller: FrameType) -> bool:
    """A handler is given the frame that it interrupts, whatever wraps it. If it deletes that, it may be registered."""
    code, variables = frame.f_code, local_variables(frame)
    arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & CO_VARARGS:
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    if any(argument is caller for argument in arguments):
        return True
    return runs_one_of(frame, map(signal.getsignal, signal.valid_signals()))


def runs_one_of(frame: FrameType, callbacks: Iterable[object]) -> bool:
    """Only functions and their methods can be told."""
    for callback in callbacks:
        function = callback.__func__ if type(callback) is MethodType else callback
        if type(function) is FunctionType and function.__code__ is frame.f_code:
            return True
    return False


def pinning_nothing(look: Callable[[], T]) -> T:
    """Call a function that holds the user's objects. A saved traceback would keep its variables, so it gets none."""
    try:
        return look()
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            error.__traceback__ = error.__context__ = None
        entry = error.__traceback__
        while entry and (entry := entry.tb_next):
            entry.tb_frame.clear()
        del look
        raise error  # Python 3.10's bare `raise` would bring the traceback back
