"""A list that its own cell cuts to a length is bounded. From Python 3.14, a slice of numbers is one constant."""

import pytest


@pytest.mark.mechanism
@pytest.mark.parametrize(("cut", "verdict"), [("del rows[500:]", "bounded"), ("len(rows[500:])", "leak")])
def test_list_that_is_cut_by_a_constant_slice_is_bounded(check, cut, verdict):
    report = check("rows = []", f"rows.insert(0, bytes(9000))\n{cut}", "-n 5")

    assert report.verdict == verdict, report
    assert ("limit of 500 entries" in str(report)) is (verdict == "bounded")
