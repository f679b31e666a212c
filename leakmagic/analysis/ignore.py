"""Patterns for growth that the user intends."""

from collections.abc import Iterable, Sequence


def as_patterns(ignore: Iterable[str]) -> list[str]:
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError("ignore takes paths as text, such as 'history'")
    return patterns


def matches(patterns: Sequence[str], path: str) -> bool:
    """Only `*` is special, and a name also matches every path below it."""
    return bool(path) and any(_matches(pattern.split("*"), path) for pattern in patterns)


def _matches(pieces: list[str], path: str) -> bool:
    *leading, last = pieces
    position = 0
    for index, piece in enumerate(leading):
        found = path.find(piece, position)
        if found < 0 or (index == 0 and found > 0):
            return False
        position = found + len(piece)
    rest = f"{path[position:]} "  # the path's end counts as a boundary too
    return any(last + boundary in rest if leading else rest.startswith(last + boundary) for boundary in ".[ ")
