"""What a report says of the one before it."""

from dataclasses import replace

import pytest

from leakmagic.explain.advice import PLAIN_NUMBERS
from leakmagic.frontends.ipython.changes import changes
from leakmagic.frontends.ipython.comparison import Comparisons
from leakmagic.report import Finding, Report, ResourceCount


def grows(holder, size, what="a tensor", kind="container", **fields):
    summary = f"{holder or 'the cell'} keeps {what}"
    return Finding(kind, summary, holder, size, {"cpu": size}, "", None, None, holder, **fields)


def report(*findings, verdict="leak", body="", **fields):
    size = sum(finding.bytes_per_run for finding in findings)
    source = ("%%leakcheck", *body.splitlines())
    return Report(verdict if findings else "clean", 7, size, {"cpu": size}, findings, 2, _source=source, **fields)


def takes(resource):
    return {"_resources": f"1 {resource}", "_resource_counts": (ResourceCount(resource, 1),)}


A, B = grows("a", 100_000), grows("b", 5000)
FILES = grows("a", 9000, **takes("descriptor"))


@pytest.mark.parametrize(
    ("before", "after", "fates"),
    [
        (report(A), report(), ["Fixed"]),
        (report(A), report(grows("a", 500)), ["Fixed"]),
        (report(A), report(grows("a", 4000, "plain numbers", _rule=PLAIN_NUMBERS)), ["Fixed"]),
        (report(A), report(grows("a", 400_000, "plain numbers", _rule=PLAIN_NUMBERS)), ["Grown"]),
        (report(A), report(grows("a", 4000)), ["Reduced"]),
        (report(A), report(grows("a", 4000, "a class named plain numbers")), ["Reduced"]),
        (report(grows("", 9000, _subject="Node")), report(grows("", 9000, "reworded", _subject="Node")), ["Remains"]),
        (report(grows("", 9000, _subject="Net1")), report(grows("", 9000, _subject="Net2")), ["Moved"]),
        (report(A), report(grows("a", 97_000)), ["Remains"]),
        (report(grows("a", 40)), report(grows("a", 40)), ["Remains"]),
        (report(A), report(grows("c", 100_000)), ["Moved"]),
        (report(A), report(grows("c", 50_000), grows("d", 50_000)), ["Moved"]),
        (report(A), report(grows("a", 50_000), grows("c", 50_000)), ["Moved"]),
        (report(A), report(grows("c", 40)), ["Fixed", "New"]),
        (report(A, B), report(B), ["Fixed", "Remains"]),
        (report(A, B), report(grows("c", 5000)), ["Fixed", "Moved"]),
        (report(A, B), report(grows("c", 105_000)), ["Moved", "Moved"]),
        (report(A, B), report(grows("b", 105_000)), ["Moved", "Grown"]),
        (report(A), report(A, B), ["Remains", "New"]),
        (report(A), report(A, verdict="bounded"), ["Behind a limit"]),
        (report(A, B), report(B, _unlisted=(grows("c", 100_000, kind="limited"),)), ["Behind a limit", "Remains"]),
        (report(A, B), report(B, _unlisted=(grows("", 100_000, kind="garbage"),)), ["Moved", "Remains"]),
        (
            report(A, _unlisted=(grows("c", 90_000, kind="limited"),)),
            report(grows("c.cache", 90_000), verdict="bounded"),
            ["Fixed"],
        ),
        (report(A, verdict="bounded"), report(A), ["New"]),
        (report(A), report(grows("", 100_000), verdict="cycle"), ["Moved"]),
        (report(grows("", 100_000), verdict="cycle"), report(A), ["Moved"]),
        (report(grows("", 100_000), verdict="cycle"), report(), ["Fixed"]),
        (report(A), report(_ignored=(A,)), ["Remains"]),
        (report(A), report(_ignored=(grows("c", 100_000),)), ["Moved"]),
        (report(B, _ignored=(A,)), report(_ignored=(A,)), ["Fixed"]),
        (report(_ignored=(A,)), report(A), ["Remains"]),
        (report(FILES), report(grows("a", 100, **takes("descriptor"))), ["Remains"]),
        (report(FILES), report(grows("", 0, **takes("descriptor"))), ["Moved"]),
        (report(FILES), report(grows("", 0, **takes("thread"))), ["Fixed", "New"]),
        (report(FILES), report(grows("a", 950)), ["Fixed"]),
        (report(FILES), report(grows("a", 8000)), ["Reduced"]),
        (report(replace(A, _period=10)), report(), ["Not seen"]),
    ],
)
def test_fate_goes_by_what_still_grows(before, after, fates):
    lines = changes(before, replace(after, _source=("%%leakcheck", "edited")))

    assert [line.partition(":")[0] for line in lines[1:]] == fates, lines


def test_unedited_cell_is_compared_only_if_its_answer_changed():
    assert changes(report(A), report(grows("a", 99_000))) == ()
    assert changes(report(A), report(grows("a", 50_000)))[1].startswith("Reduced")


@pytest.mark.parametrize(
    ("body", "is_compared"),
    [
        ("with torch.no_grad():\n    a.append(f())", True),
        ("with torch.no_grad():  # better\r\n    a.append(f())\n", True),
        ("a.append(f().item())", True),
        ("a.count(f())", False),
    ],
)
def test_new_cell_is_compared_with_the_one_that_it_is_an_edit_of(body, is_compared):
    comparisons = Comparisons()
    offered = replace(A, fixed_cell="with torch.no_grad():\n    a.append(f())\n")
    comparisons.add(report(offered, body="a.append(f())"), "first")
    comparisons.add(report(B, body="b.append(g())"), "other")

    edit = comparisons.add(report(body=body), "new")
    first = comparisons.add(report(body="pass"), "first")

    assert ("Fixed: a keeps a tensor." in edit._changes) == is_compared
    assert "Fixed: a keeps a tensor." in first._changes
