"""What a check says of the one before it."""

import pytest
from support import MODEL, needs_torch


@pytest.mark.mechanism
def test_edited_cell_shows_what_moved_what_remains_and_what_was_fixed(check):
    cell = "size = 5000\ndata = bytes(size)\nsecond.append(bytes(size))\n{}"
    check("first, second, third = [], [], []", cell.format("first.append(data)"))

    edited = str(check("", cell.format("third.append(data)")))
    unrelated = str(check("", "x = 1"))
    fixed = str(check("", cell.format("").replace("second.append", "len")))

    assert all(text in edited for text in ("Moved: first keeps", "Now third keeps", "Remains: second keeps"))
    assert "Fixed" not in edited
    assert "Was" not in unrelated
    assert "Was 10.1 kB per run, now clean.\nFixed" in fixed


@pytest.mark.parametrize("beside", ["", "other.append(bytes(9000))"])
def test_leak_behind_a_limit_is_not_fixed(check, beside):
    cell = f"kept.append(bytes(200))\n{beside}"
    check("from collections import deque; kept, other = [], []", cell)

    limited = str(check("kept = deque(maxlen=10**5)", cell))

    assert "Behind a limit: kept keeps" in limited
    assert "Now kept fills up to its limit of 100,000 entries, about 2" in limited
    assert "Fixed" not in limited


@needs_torch
@pytest.mark.parametrize("loop", ["", "for _ in range(40): "])
def test_storing_the_number_is_a_fix(check, loop):
    check(MODEL + "history = []", f"{loop}history.append(get_loss())", "-n 5")

    fixed = check("history = []", f"{loop}history.append(get_loss().item())", "-n 5")

    assert fixed._changes[1].startswith("Fixed: history keeps an autograd graph each run. What is left: history")
