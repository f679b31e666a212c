"""The pages of the docs, and the examples in them."""

import re

import pytest
from support import ROOT

from leakmagic.units import parse_bytes

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
SIZE = re.compile(r"(\d[\d.]* [kMGT]?B)\b")


def mismatch(excerpt, shown):
    """The first line that is not in `shown`, after the lines before it. `…` is any text, and sizes may be 15% off."""
    rest = " ".join(shown.split())
    for line in excerpt.splitlines():
        pieces = SIZE.split(" ".join(line.split()))
        words = (".*?".join(map(re.escape, piece.split("…"))) for piece in pieces[::2])
        sizes = pytest.approx(list(map(parse_bytes, pieces[1::2])), rel=0.15)
        matches = re.finditer(r"(\d[\d.]* [kMGT]?B)".join(words), rest)
        if not (found := next((one for one in matches if list(map(parse_bytes, one.groups())) == sizes), None)):
            return line
        rest = rest[found.end() :]
    return None
