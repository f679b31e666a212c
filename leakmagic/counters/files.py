"""Reads the system's files between runs."""

from leakmagic.report import StrPath


def read_text(path: StrPath) -> str:
    """Not through pathlib, which interns each part. Now and then that resizes Python's table, by megabytes."""
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
