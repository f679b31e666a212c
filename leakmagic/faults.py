"""Failures of our own code. Each costs one detail of the report, and none reaches the user's code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
_LONGEST_MESSAGE = 120


class Faults:
    """What a check could not measure because we failed, and how."""

    def __init__(self) -> None:
        self.causes: dict[str, str] = {}

    def note(self, detail: str, error: Exception) -> None:
        # Another class's __str__ may be the user's code.
        message = next((part for part in error.args[:1] if type(part) is str), "")[:_LONGEST_MESSAGE]
        self.causes.setdefault(detail, f"{type(error).__name__}: {message}".removesuffix(": "))

    @contextmanager
    def losing(self, detail: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note(detail, error)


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
