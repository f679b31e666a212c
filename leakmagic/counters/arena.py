"""Keeps our heavier work out of the job's part of malloc's heap, where that can be done without blurring a counter."""

from collections.abc import Callable
from typing import TypeVar

from leakmagic.counters import malloc
from leakmagic.counters.limits import has_room_for_threads
from leakmagic.runtime.own_thread import in_own_thread
from leakmagic.runtime.pause import while_paused

T = TypeVar("T")


def in_own_arena(work: Callable[[], T]) -> T:
    """Call `work` on a thread of our own, to which malloc gives an arena, and return its result.

    Where malloc keeps no count, just call it. The resident set then stands in for the count, and would show the free
    pages that each thread leaves behind: megabytes of them under mimalloc. Do so under a tight `ulimit -v` too.
    """
    return in_own_thread(work) if malloc.is_exact() and has_room_for_threads() else while_paused(work)
