"""Shows that a check is getting on."""

import sys
import uuid

from IPython.display import display

from leakmagic.runtime import clock

_QUIET_SECONDS = 1.0


class Progress:
    """One line that is rewritten between runs, and removed at the end. A thread of its own would be measured."""

    def __init__(self, in_notebook: bool, is_quiet: bool) -> None:
        self._in_notebook = in_notebook
        self._is_shown = not is_quiet and (in_notebook or sys.stderr.isatty())
        self._now = clock.system.now
        self._started = self._now()
        self._next = _QUIET_SECONDS
        self._display_id = uuid.uuid4().hex
        self._width = 0

    def start(self, of: int | None) -> None:
        """Show the line at once, since nothing tells how long the first run will take."""
        text = f"leakcheck: {_run(1, of)}"
        if self._is_shown and self._in_notebook:
            self._show(text)
        elif self._is_shown:  # the run's own output would overwrite a line that was left open
            print(text, file=sys.stderr, flush=True)

    def update(self, stage: str, execution: int, of: int | None) -> None:
        elapsed = self._now() - self._started
        if self._is_shown and elapsed >= self._next:
            # Ever more rarely, since the kernel keeps a record of each message.
            self._next = elapsed + max(_QUIET_SECONDS, elapsed / 10)
            self._show(f"leakcheck: {stage}, {_run(execution, of)}, {elapsed:.0f} s")

    def close(self) -> None:
        if self._width:
            self._show("")

    def _show(self, text: str) -> None:
        if not self._in_notebook:
            print(f"\r{text:{self._width}}\r", end="", file=sys.stderr, flush=True)
        else:
            display({"text/plain": text}, raw=True, display_id=self._display_id, update=bool(self._width))
        self._width = len(text)


def _run(execution: int, of: int | None) -> str:
    return f"run {execution}{f' of {of}' if of else ''}"
