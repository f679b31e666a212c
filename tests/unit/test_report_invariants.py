"""Each invariant can fail."""

from dataclasses import replace

import pytest
from report_invariants import violations
from support import ROOT

import leakmagic
from leakmagic.report import Peak, PeakPart

REPORT = leakmagic.load(ROOT / "tests" / "reports" / "format1_graph.json")


def finding(size, **by_device):
    return replace(REPORT.findings[0], bytes_per_run=size, bytes_by_device=by_device)


@pytest.mark.parametrize("path", sorted((ROOT / "tests" / "reports").glob("*.json")), ids=lambda path: path.name)
def test_saved_report_keeps_the_invariants(path):
    assert list(violations(leakmagic.load(path))) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"findings": (finding(1, cpu=1), finding(2, cpu=2))}, "not sorted"),
        ({"findings": (finding(10**12, cpu=10**5),)}, "not the sum"),
        ({"_ignored": (finding(2, cpu=1),)}, "not the sum"),
        ({"findings": (finding(1, cpu=2, mps=-1),)}, "negative"),
        ({"bytes_per_run": 1}, "not the sum"),
        ({"bytes_per_run": None, "bytes_by_device": {}}, "no size"),
        ({"findings": ()}, "no finding"),
        ({"findings": (), "verdict": "cycle"}, "no finding"),
        ({"verdict": "inconclusive"}, "with the reason ''"),
        ({"_reason": "too few runs"}, "with the reason 'too few runs'"),
        ({"_warmups": 1000}, "warm-ups"),
        ({"peak": Peak(-1, {"cpu": -1}, None, None, ())}, "negative"),
        ({"peak": Peak(2, {"cpu": 1}, None, None, ())}, "not the sum"),
        ({"peak": Peak(None, {}, None, None, (PeakPart("other", "a", -1),))}, "negative"),
        ({"peak": Peak(None, {}, None, None, (PeakPart("other", "a", 1), PeakPart("other", "b", 2)))}, "not sorted"),
        ({"verdict": "clean"}, "clean, with a finding"),
        ({"findings": (replace(REPORT.findings[0], advice=""),)}, "lacks"),
        ({"_notes": ["a list"]}, "not the same"),
        ({"executions": 100.5}, "cannot be saved"),
    ],
)
def test_broken_invariant_is_named(changes, expected):
    (violation,) = violations(replace(REPORT, **changes))

    assert expected in violation
