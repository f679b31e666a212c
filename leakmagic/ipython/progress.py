"""Shows that a slow check is getting on."""

import sys
import time
import uuid

from IPython.display import display

_QUIET_SECONDS = 1.0


class Progress:
    """One line that is rewritten, and removed at the end."""

    def __init__(self, in_notebook: bool) -> None:
        self._in_notebook = in_notebook
        self._started = time.monotonic()
        self._next = _QUIET_SECONDS
        self._display_id = uuid.uuid4().hex
        self._width = 0

    def update(self, stage: str, execution: int, of: int | None) -> None:
        elapsed = time.monotonic() - self._started
        if elapsed >= self._next:
            # Ever more rarely, since the kernel keeps a record of each message.
            self._next = elapsed + max(_QUIET_SECONDS, elapsed / 10)
            self._show(f"leakcheck: {stage}, run {execution}{f' of {of}' if of else ''}, {elapsed:.0f} s")

    def close(self) -> None:
        if self._width:
            self._show("")

    def _show(self, text: str) -> None:
        if not self._in_notebook:
            print(f"\r{text:{self._width}}\r", end="", file=sys.stderr, flush=True)
        else:
            display({"text/plain": text}, raw=True, display_id=self._display_id, update=bool(self._width))
        self._width = len(text)
