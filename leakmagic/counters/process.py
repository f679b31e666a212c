"""The process's descriptors and threads."""

import os

import psutil


def descriptors() -> int:
    return int(getattr(psutil.Process(), "num_fds" if os.name == "posix" else "num_handles")())


def threads() -> int:
    return psutil.Process().num_threads()
