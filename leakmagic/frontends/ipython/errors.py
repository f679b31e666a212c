"""Makes a cell's error look as it would without the magic."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from leakmagic.runtime.origin import is_library, is_our_code
from leakmagic.steps.mute import overridden

_pending: dict[int, tuple[int, ExitStack]] = {}
"""By shell: the error's address, and what undoes our change to the shell."""


@contextmanager
def plain_interrupts(shell: InteractiveShell) -> Iterator[None]:
    """Return a context in which an interrupt's traceback shows none of our frames."""
    try:
        yield
    except KeyboardInterrupt as error:
        if _pending.get(id(shell), [None])[0] != id(error):
            show_from_cell(shell, error, [])
        raise


def show_from_cell(shell: InteractiveShell, error: BaseException, codes: Sequence[CodeType]) -> None:
    """Make IPython leave out the frames above those of `codes`. Call this before raising `error` on."""
    if earlier := _pending.pop(id(shell), None):  # the cell caught an error of ours before this one
        earlier[1].close()
    original, address = shell.showtraceback, id(error)
    _pending[id(shell)] = address, (cleanup := ExitStack())

    def show(*args: Any, **kwargs: Any) -> None:
        _, value, traceback = sys.exc_info()
        if value is None or id(value) != address:
            original(*args, **kwargs)
            return
        while traceback is not None and not any(traceback.tb_frame.f_code is code for code in codes):
            traceback = traceback.tb_next
        if traceback is not None:
            value.__traceback__ = traceback
            if isinstance(value, KeyboardInterrupt):
                _cut_our_frames(value)
            original((type(value), value, traceback), tb_offset=0, running_compiled_code=True)
        elif isinstance(value, SyntaxError):
            shell.showsyntaxerror()
        else:
            original(*args, **{**kwargs, "exception_only": isinstance(value, KeyboardInterrupt)})

    def restore(_: object) -> None:
        _pending.pop(id(shell))[1].close()

    cleanup.enter_context(overridden(shell, "showtraceback", show))
    shell.events.register("post_run_cell", restore)
    cleanup.callback(shell.events.unregister, "post_run_cell", restore)


def _cut_our_frames(error: BaseException) -> None:
    """Take our frames out of a traceback.

    We also work inside the cell: at a traced line, at a loop's iteration and at a job's step.
    """
    last, entry = None, error.__traceback__
    while entry and (below := entry.tb_next):
        if is_our_code(below.tb_frame.f_code):
            last = last or entry
        elif not is_library(below.tb_frame.f_code.co_filename):
            last = None
        entry = below
    if last:
        last.tb_next, error.__suppress_context__ = None, True
