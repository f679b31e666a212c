"""Reads the system's files between runs."""

from leakmagic.report import StrPath


def read_text(path: StrPath) -> str:
    """Not through pathlib, which interns each part. Now and then that resizes Python's table, by megabytes."""
    with open(path, "rb", buffering=0) as file:  # from Python 3.14 a buffer is 128 kB, which would show in a peak
        return file.readall().decode("utf-8", "replace")
