"""Patterns for growth that the user intends."""

from collections.abc import Iterable, Sequence

DOUBLE_QUOTES, SINGLE_QUOTES = '"“”„‟«»', "'\u2018\u2019\u201a\u201b"
QUOTES = DOUBLE_QUOTES + SINGLE_QUOTES
"""Text that has been through a word processor or a chat has the curly ones."""
_PLAIN = str.maketrans({**dict.fromkeys(QUOTES, "'"), "\N{NO-BREAK SPACE}": " "})


def as_patterns(ignore: Iterable[str]) -> list[str]:
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError("ignore takes paths as text, such as 'history'")
    return patterns


def matches(patterns: Sequence[str], path: str) -> bool:
    """Only `*` is special, and a name also matches every path below it. All quotation marks are alike."""
    plain = (pattern.translate(_PLAIN).strip() for pattern in patterns)
    # A shell leaves curly ones around a word.
    bare = (pattern[1:-1] if pattern[:1] == pattern[-1:] == "'" else pattern for pattern in plain)
    return bool(path) and any(_matches(pattern.split("*"), path.translate(_PLAIN)) for pattern in bare)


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
