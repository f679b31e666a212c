"""The limit that a line's bytecode shows is the same on every version of Python."""

import pytest

from leakmagic.blame import capacity
from leakmagic.blame.bytecode import instructions


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("del rows[500:]", 500),
        ("del rows[:-500]", 500),
        ("del rows[MOST:]", 700),
        ("rows = rows[:500]", 500),
        ("rows = rows[-500:]", 500),
        ("rows[:] = rows[:500]", 500),
        ("rows[:] = rows[-500:]", 500),
        ("if len(rows) > 50: rows.pop()", 50),
        ("rows[at % 500] = row", 500),
        ("first = rows[:500]", 0),
        ("rows[500:] = [row]", 0),
        ("rows[:] = [*rows, bytes(500)]", 0),
        ("del others[500:]", 0),
        ("rows.append(row[:500])", 0),
    ],
)
def test_limit_is_read_from_a_line(source, limit):
    lines = list(instructions(compile(source, "<cell>", "exec")).values())

    limiting = capacity._limiting_lines(lines, [], "rows")

    assert max((size for line in limiting for size in capacity._numbers(line, {}, {"MOST": 700})), default=0) == limit
