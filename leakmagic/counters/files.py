"""Reads the system's files between runs."""

from io import FileIO

from leakmagic.report import StrPath


def read_text(path: StrPath) -> str:
    """Not through pathlib, which interns each part. Now and then that resizes Python's table, by megabytes."""
    with FileIO(path) as file:  # the job may have mocked `open`, whose buffer would also show in a peak
        return file.readall().decode("utf-8", "replace")
