"""A peak in every format, from plain values."""

import dataclasses
import re
from xml.etree import ElementTree

import pytest
from support import PNG_SIGNATURE

import leakmagic
from leakmagic.render import peak
from leakmagic.render.chart import peak_svg
from leakmagic.report import THIS_CELL, CellLine, Peak, PeakPart, PeakStage, SourceLine

MB = 10**6
HOSTILE = "y = '</script><b>\\N é' & x"
PEAK = Peak(
    90 * MB,
    {"cpu": 90 * MB},
    CellLine(3, "loss.backward()"),
    SourceLine("train.py", 7, HOSTILE),
    (
        PeakPart("activations", "loss", 60 * MB, "24 Tanh"),
        PeakPart("temporary", "", 30 * MB),
        PeakPart("parameters", HOSTILE, 10 * MB),
        PeakPart("other", "n", 32),
    ),
    ("halve `batch`, which saves up to 45 MB",),
    _stages=(
        PeakStage(SourceLine("train.py", 7, HOSTILE), {"parameters": 10 * MB, "activations": 40 * MB}),
        PeakStage(SourceLine(THIS_CELL, 3, "loss.backward()"), {"activations": 70 * MB, "temporary": 30 * MB}, True),
    ),
)
REPORT = leakmagic.Report("clean", 7, 0, {"cpu": 0}, (), 2, peak=PEAK)


def test_text():
    assert (
        str(REPORT).partition("\n\n")[2]
        == f"""PEAK  90 MB above the start of the run
   at line 3:  loss.backward()
   in train.py, line 7:  {HOSTILE}
   100 MB is alive there, old and new: activations 60 MB, temporaries 30 MB, parameters 10 MB
       60 MB  activations      loss (24 Tanh)
       30 MB  temporaries
       10 MB  parameters       {HOSTILE}
     and 32 B in 1 smaller part
   to lower it: halve `batch`, which saves up to 45 MB"""
    )


def test_height_that_was_not_measured_is_not_zero():
    failed = Peak(None, {}, None, None, (), requested=8 * 10**9, _error="MemoryError")

    text = str(dataclasses.replace(REPORT, peak=failed))

    assert "OUT OF MEMORY  8 GB more was asked for (MemoryError)\n   line not found" in text
    assert "0 B" not in text


def test_bars_are_to_scale_and_stacked():
    svg = ElementTree.fromstring(peak_svg(peak.bars(PEAK), "black"))

    blocks = {one[0].text: (float(one.get("x")), float(one.get("width"))) for one in svg.findall("{*}rect[{*}title]")}

    assert [width for _, width in blocks.values()] == pytest.approx([30, 120, 210, 90])
    assert sum(blocks["activations: 70 MB"]) == pytest.approx(blocks["temporaries: 30 MB"][0])
    assert any(HOSTILE in (one.text or "") for one in svg.findall("{*}text"))


def test_exports_have_it_and_keep_text_as_text(tmp_path):
    for suffix in ("svg", "png", "html", "json"):
        REPORT.export(tmp_path / f"a.{suffix}")

    drawn, page = (
        "".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext()),
        (tmp_path / "a.html").read_text("utf-8"),
    )

    assert HOSTILE in drawn
    assert "100 MB peak" in drawn
    assert len(re.findall("</script>", page)) == 1
    assert "activations: 70 MB" in page
    assert "halve <code>batch</code>" in page
    assert (tmp_path / "a.png").read_bytes().startswith(PNG_SIGNATURE)
    assert leakmagic.load(tmp_path / "a.json") == REPORT
