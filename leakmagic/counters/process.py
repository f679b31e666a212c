"""Descriptors, threads and child processes."""

import os
from contextlib import suppress

import psutil


def descriptors() -> int:
    return int(getattr(psutil.Process(), "num_fds" if os.name == "posix" else "num_handles")())


def threads() -> int:
    return psutil.Process().num_threads()


def children() -> dict[str, int]:
    """Their unique memory, which also rises as a forked worker copies the pages that it shared."""
    found = {}
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # it has ended, or is not ours to read
            found[f"child process {child.pid} ({child.name()})"] = child.memory_full_info().uss
    return found
