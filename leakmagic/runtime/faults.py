"""Failures of our own code. Each costs one detail of the report, and none reaches the user's code."""

import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType, MethodType
from typing import TypeVar

T = TypeVar("T")
_LONGEST_MESSAGE = 120


class Faults:
    """What a check could not measure because we failed, and how."""

    def __init__(self) -> None:
        self.causes: dict[str, str] = {}

    def note(self, detail: str, error: Exception) -> None:
        """Raises it again if it is not ours."""
        if is_from_a_signal(error):
            raise error
        # Another class's __str__ may be the user's code.
        message = next((part for part in error.args[:1] if type(part) is str), "")[:_LONGEST_MESSAGE]
        self.causes.setdefault(detail, f"{type(error).__name__}: {message}".removesuffix(": "))

    @contextmanager
    def losing(self, detail: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note(detail, error)


def is_from_a_signal(error: Exception) -> bool:
    """The user's signal handler may run in the middle of our work. What it raises, such as a timeout, is theirs."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return any(runs_one_of(frame, handlers) for frame, _ in traceback.walk_tb(error.__traceback__))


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
