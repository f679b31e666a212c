"""The rows in which an edit is shown."""

from types import SimpleNamespace

import pytest

from leakmagic.render.diff import changed_lines


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ("a b c", "a B c", ["  3 - b", "    + B"]),
        ("a b c d e", "A b c d e f", ["  2 - a", "    + A", "    ⋮ 3 unchanged lines", "  6   e", "    + f"]),
        ("a b c", "A b c d", ["  2 - a", "    + A", "  3   b", "  4   c", "    + d"]),
        ("a b", "A b c", ["  2 - a", "    + A", "  3   b", "    + c"]),
        ("a b c d", "a b x c d", ["  3   b", "    + x"]),
        ("a b c d", "x a b c d y", ["    + x", "  2   a", "    ⋮ 2 unchanged lines", "  5   d", "    + y"]),
        ("a", "x a y", ["    + x", "  2   a", "    + y"]),
        ("a b c d e", "a B c d E", ["  3 - b", "    + B", "    ⋮ 2 unchanged lines", "  6 - e", "    + E"]),
    ],
)
def test_lines_are_numbered_as_in_the_editor_and_none_seem_adjacent_that_are_not(old, new, shown):
    finding = SimpleNamespace(fixed_cell=new.replace(" ", "\n") + "\n")
    report = SimpleNamespace(_source=("%%leakcheck", *old.split()))

    assert [row.margin + row.code for row in changed_lines(finding, report)] == shown
