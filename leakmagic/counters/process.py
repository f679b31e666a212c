"""The process's descriptors and threads."""

import os

from psutil import Process


def descriptors() -> int:
    return int(getattr(Process(), "num_fds" if os.name == "posix" else "num_handles")())


def threads() -> int:
    return Process().num_threads()
