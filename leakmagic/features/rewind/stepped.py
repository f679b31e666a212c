"""The optimizers that step during the first run. Some may be those of a thread that trains beside the check."""

import sys
import threading
import traceback
import weakref
from collections.abc import Callable

from leakmagic.runtime.frames import module_name
from leakmagic.runtime.origin import is_our_code
from leakmagic.runtime.own_thread import job_thread

_MOST_OPTIMIZERS = 10_000


class SteppedOptimizers:
    """Keeps none of them alive."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Callable[[], object], int]] = {}

    @property
    def has_any(self) -> bool:
        return bool(self._found)

    def note(self, optimizer: object) -> None:
        if len(self._found) < _MOST_OPTIMIZERS:
            self._found[id(optimizer)] = weakref.ref(optimizer), threading.get_ident()

    def sort_out(self) -> tuple[list[object], bool]:
        """Return those whose work ended with the run, and whether another's goes on. Call it just after the run."""
        found = list(self._found.values())
        busy = {thread for thread in {thread for _, thread in found} - {job_thread()} if _is_busy(thread)}
        return [find() for find, thread in found if thread not in busy], bool(busy)


def _is_busy(thread: int) -> bool:
    """Return whether the thread is in any code but Python's own, where a pool's idle worker waits."""
    top = sys._current_frames().get(thread)
    frames = [frame for frame, _ in traceback.walk_stack(top)] if top and thread != threading.get_ident() else []
    packages = {module_name(frame).partition(".")[0] for frame in frames if not is_our_code(frame.f_code)}
    return not packages <= sys.stdlib_module_names
