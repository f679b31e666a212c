"""Silences the repeats of a cell."""

import builtins
import getpass
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from leakmagic.libraries import hidden_from_compilers

_ABSENT = object()
_ASKS_AGAIN = "[%%leakcheck repeats the cell, so it asks again; to answer once, ask in a cell above] "


@contextmanager
def overridden(obj: object, name: str, value: object) -> Iterator[None]:
    own = vars(obj)
    before = own.get(name, _ABSENT)
    own[name] = value
    try:
        yield
    finally:
        if own.get(name) is value and before is _ABSENT:
            del own[name]
        elif own.get(name) is value:
            own[name] = before


@contextmanager
def muted(shell: InteractiveShell) -> Iterator[None]:
    """The streams themselves are muted, since log handlers and progress bars keep their own references to them."""
    bystanders = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
    is_over = False

    def quiet(original: Callable[..., Any], result: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            is_heard = is_over or threading.get_ident() in bystanders
            return (original if is_heard else result)(*args, **kwargs)

        return hidden_from_compilers(call)

    def explained(ask: Callable[..., str]) -> Callable[..., str]:
        """With the output hidden, a question that comes again looks like a fault."""

        def call(prompt: object = "", *args: Any, **kwargs: Any) -> str:
            is_own = not is_over and threading.get_ident() not in bystanders
            return ask(f"{_ASKS_AGAIN}{prompt}" if is_own else prompt, *args, **kwargs)

        return hidden_from_compilers(call)

    with ExitStack() as stack:
        for module, name in ((builtins, "input"), (getpass, "getpass")):
            stack.enter_context(overridden(module, name, explained(getattr(module, name))))
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "__dict__"):
                stack.enter_context(overridden(stream, "write", quiet(stream.write, len)))
        for name in ("publish", "clear_output"):
            silent = quiet(getattr(shell.display_pub, name), lambda *args, **kwargs: None)
            stack.enter_context(overridden(shell.display_pub, name, silent))
        # In a terminal, `!` commands would write past the streams.
        stack.enter_context(overridden(shell, "system", shell.system_piped))
        try:
            yield
        finally:
            is_over = True  # for a cell that kept `sys.stdout.write` itself
