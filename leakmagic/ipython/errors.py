"""Makes a cell's error look as it would without the magic."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from types import CodeType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from leakmagic.targets.mute import overridden

_pending: dict[int, ExitStack] = {}
"""By shell, what undoes our change to it."""


def show_from_cell(shell: InteractiveShell, error: BaseException, codes: Sequence[CodeType]) -> None:
    """Call before raising `error` on. IPython will then leave out the frames above those of `codes`."""
    if earlier := _pending.pop(id(shell), None):  # the cell caught an error of ours before this one
        earlier.close()
    original, address = shell.showtraceback, id(error)
    cleanup = _pending[id(shell)] = ExitStack()

    def show(*args: Any, **kwargs: Any) -> None:
        _, value, traceback = sys.exc_info()
        if value is None or id(value) != address:
            original(*args, **kwargs)
            return
        while traceback is not None and not any(traceback.tb_frame.f_code is code for code in codes):
            traceback = traceback.tb_next
        if traceback is not None:
            value.__traceback__ = traceback
            original((type(value), value, traceback), tb_offset=0, running_compiled_code=True)
        elif isinstance(value, SyntaxError):
            shell.showsyntaxerror()
        else:
            original(*args, **{**kwargs, "exception_only": isinstance(value, KeyboardInterrupt)})

    def restore(_: object) -> None:
        _pending.pop(id(shell)).close()

    cleanup.enter_context(overridden(shell, "showtraceback", show))
    shell.events.register("post_run_cell", restore)
    cleanup.callback(shell.events.unregister, "post_run_cell", restore)
