"""Top-level `await` under the magic. IPython calls a magic synchronously, so such a cell is rewritten to await us."""

import ast
from collections.abc import Coroutine
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from leakmagic.steps.carried import CarriedError, as_raised

_CALL = "get_ipython().run_cell_magic('leakcheck', "
_AWAIT = "await get_ipython().find_cell_magic('leakcheck').__self__.leakcheck_awaiting("


class AwaitTransformer:
    """An input transformer of the shell."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell

    def __call__(self, lines: list[str]) -> list[str]:
        if len(lines) != 1 or not lines[0].startswith(_CALL) or not ("await" in lines[0] or "async" in lines[0]):
            return lines
        arguments = lines[0].removeprefix(_CALL)
        try:
            _, body = ast.literal_eval(f"({arguments}")
            awaits = self._shell.should_run_async(body, transformed_cell=self._shell.transform_cell(body))
        except (SyntaxError, ValueError):  # the magic will report it
            return lines
        return [_AWAIT + arguments] if awaits else lines


def finish(coroutine: Coroutine[Any, Any, object]) -> object:
    """Run a coroutine that never suspends. This needs no event loop, so the cell finds the loop as it would be."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    except CarriedError as carrier:
        carried = [as_raised(carrier)]
    else:
        raise RuntimeError("the cell suspended, though it has no await")
    raise carried.pop()  # out here it gains no context, and no variable ties it to this frame
