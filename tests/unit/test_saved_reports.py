"""Reports that earlier releases saved, and files that are no reports."""

import pickle

import pytest
from support import PNG_SIGNATURE, ROOT

import leakmagic

SAVED = ROOT / "tests" / "reports"


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "verd', PNG_SIGNATURE, b"[]", b"[" * 100_000])
def test_load_refuses_what_is_no_report(tmp_path, content):
    (tmp_path / "a.json").write_bytes(content)

    with pytest.raises(ValueError, match="not a leakmagic report"):
        leakmagic.load(tmp_path / "a.json")


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.pickle")), ids=lambda path: path.stem)
def test_saved_pickle_opens_whole(path):
    report = pickle.loads(path.read_bytes())

    assert report == leakmagic.load(path.with_suffix(".json"))
    assert report.findings[0].summary in str(report)
    assert report._repr_html_()
    assert {(finding._rule, finding._subject, finding._resource_counts) for finding in report.findings} == {
        ("", "", ())
    }
