"""Exports, and loading them back."""

import dataclasses
import itertools
import json
import re
import xml.etree.ElementTree as ET
from html.parser import HTMLParser

import pytest
from support import PNG_SIGNATURE, ROOT, run_script

import leakmagic
from leakmagic.render import layout

AWKWARD = ["<b>&amp;\"x'</b>", "back\\slash \\N \\G \\", "日本語 é $x$", "{a|b} -> c; ]]>", "<script>alert(1)</script>"]
STARTS = {
    ".svg": b"<?xml",
    ".png": PNG_SIGNATURE,
    ".pdf": b"%PDF",
    ".dot": b"digraph",
    ".html": b"<!DOCTYPE",
    ".json": b"{",
}
STRAY_FOLD = {"box": 99, "alone": {"kind": "object", "title": "x"}, "boxes": [], "arrows": [], "omitted": 0}
SAVED = ROOT / "tests" / "reports"


@pytest.fixture(scope="module")
def report():
    first, second = [], []

    def step():
        first.append(bytes(5000))
        second.append(bytes(2000))

    return leakmagic.check(step, runs=6)


@pytest.mark.parametrize("suffix", STARTS)
@pytest.mark.mechanism
def test_every_format_works_with_an_empty_path(report, tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("PATH", "")

    report.export(tmp_path / f"report{suffix.upper()}")
    report.findings[1].export(str(tmp_path / f"finding{suffix}"))

    assert [file.read_bytes().startswith(STARTS[suffix]) for file in tmp_path.iterdir()] == [True, True]


def svg_text(path):
    return " ".join("".join(text.itertext()) for text in ET.parse(path).iter("{http://www.w3.org/2000/svg}text"))


@pytest.mark.mechanism
def test_reports_picture_has_all_findings_and_a_findings_only_its_own(report, tmp_path):
    report.export(tmp_path / "all.svg")
    report.findings[1].export(tmp_path / "one.svg")

    assert all(name in svg_text(tmp_path / "all.svg") for name in ("first", "second"))
    assert "first" not in svg_text(tmp_path / "one.svg")


def with_findings(report, count):
    """Of many shapes, and numbered."""
    saved = [one for path in sorted(SAVED.glob("*.json")) for one in leakmagic.load(path).findings]
    findings = zip(range(count), itertools.cycle([*saved, *report.findings]))
    return dataclasses.replace(report, findings=tuple(dataclasses.replace(one, summary=f"#{n}") for n, one in findings))


@pytest.mark.parametrize("count", [2, 3, 8])
@pytest.mark.mechanism
def test_pictures_findings_read_in_order_in_rows_of_three(report, tmp_path, count):
    with_findings(report, count).export(tmp_path / "all.svg")

    titles = [text for text in ET.parse(tmp_path / "all.svg").iterfind(".//{*}text") if "#" in (text.text or "")]
    titles.sort(key=lambda text: float(text.get("y")))
    rows = [sorted(titles[at : at + 3], key=lambda text: float(text.get("x"))) for at in range(0, count, 3)]
    assert [text.text for row in rows for text in row] == [f"{n + 1}. #{n}" for n in range(count)]
    assert "1 more item each run" in svg_text(tmp_path / "all.svg")


@pytest.mark.mechanism
def test_html_has_every_findings_diagram(report, tmp_path):
    with_findings(report, 9).export(tmp_path / "all.html")

    assert (tmp_path / "all.html").read_text("utf-8").count('<svg role="img" aria-label="referrer diagram"') == 9


def test_clean_chart_does_not_magnify_its_noise(tmp_path):
    leakmagic.check(lambda: None).export(tmp_path / "clean.html")

    assert ">100 kB</text>" in (tmp_path / "clean.html").read_text("utf-8")


@pytest.mark.mechanism
def test_clean_picture_says_so(tmp_path):
    leakmagic.check(lambda: None, runs=3).export(tmp_path / "clean.svg")

    assert svg_text(tmp_path / "clean.svg").startswith("CLEAN no growth")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("text", AWKWARD)
def test_users_text_stays_text(check, tmp_path, text):
    report = check(f"table = {{{text!r}: []}}", f"next(iter(table.values())).append(bytes(2000))  # {text}")

    for suffix in STARTS:
        report.export(tmp_path / f"a{suffix}")

    page = Page(tmp_path / "a.html")
    assert f"[{text!r}]" in report.findings[0].path
    assert text in page.text
    assert page.tags.count("script") == 1  # ours
    assert text in " ".join(svg_text(tmp_path / "a.svg").split())


@pytest.mark.mechanism
def test_control_characters_are_spelled_out(check, tmp_path):
    setup = r"Odd = type('Odd\x1b[31m\x07\u202e', (), {}); table = {'\0\ud800': []}"
    report = check(setup, "next(iter(table.values())).append(Odd())")

    for suffix in STARTS:
        report.export(tmp_path / f"a{suffix}")

    assert r"Odd\x1b[31m\x07\u202e" in str(report)
    assert r"Odd\x1b[31m\x07\u202e" in svg_text(tmp_path / "a.svg")
    assert leakmagic.load(tmp_path / "a.json") == report


@pytest.mark.mechanism
def test_html_fetches_nothing(report, tmp_path):
    report.export(tmp_path / "a.html")

    assert all(link.startswith("data:") for link in Page(tmp_path / "a.html").links)
    assert not re.search(r"url\(|@import", (tmp_path / "a.html").read_text("utf-8"))


@pytest.mark.mechanism
def test_report_holds_no_values_and_only_the_start_of_a_key(check):
    key = "k" * 40 + "secret"
    report = check(f"table = {{{key!r}: []}}; value = 'hun' + 'ter2'", "next(iter(table.values())).append(value * 500)")

    assert not re.search("secret|hunter2", json.dumps(report.to_dict()))


@pytest.mark.mechanism
def test_failed_drawing_leaves_the_old_file_alone(report, tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(b"old")
    monkeypatch.setattr(layout, "_SECONDS", 0)
    layout.draw.cache_clear()  # another test may have drawn this report

    with pytest.raises(layout.DrawingError, match="did not finish"):
        report.export(tmp_path / "a.png")

    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"a.png": b"old"}


@pytest.mark.mechanism
def test_export_writes_through_a_link_and_keeps_the_mode(report, tmp_path):
    real = tmp_path / "real.json"
    real.touch(0o600)
    (tmp_path / "link.json").symlink_to(real)

    report.export(tmp_path / "link.json")

    assert leakmagic.load(real) == report
    assert real.stat().st_mode & 0o777 == 0o600


@pytest.mark.mechanism
def test_json_has_the_fixed_fields(report):
    data = report.to_dict()

    assert {"format", "verdict", "executions", "bytes_per_run", "bytes_by_device", "findings", "watches"} <= set(data)
    public = {field.name for field in dataclasses.fields(leakmagic.Finding) if not field.name.startswith("_")}
    assert public == {
        "kind",
        "summary",
        "path",
        "bytes_per_run",
        "bytes_by_device",
        "advice",
        "cell_line",
        "source_line",
        "native_stack",
        "fixed_cell",
    }
    assert public <= set(data["findings"][0])
    assert data["format"] == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.mechanism
def test_load_reads_a_file_as_editors_save_it(report, tmp_path, encoding):
    text = json.dumps(report.to_dict(), indent=2, ensure_ascii=False).replace("\n", "\r\n") + "\r\n\r\n"
    (tmp_path / "a.json").write_bytes(text.encode(encoding))

    assert leakmagic.load(tmp_path / "a.json") == report


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.update(format=2), "has format 2.*upgrade"),
        (lambda data: data.pop("format"), "no format number"),
        (lambda data: data.update(format="1"), "format should be a whole number"),
        (lambda data: data.update(format=1.0), "format should be a whole number"),
        (lambda data: data.update(format=0), "format should be a whole number from 1"),
        (lambda data: data.pop("verdict"), "verdict is missing"),
        (lambda data: data.update(verdict="fine"), "verdict should be one of"),
        (lambda data: data["findings"][1].update(bytes_per_run="7"), r"findings\[1\].bytes_per_run should be a whole"),
        (lambda data: data["findings"][0]["graph"]["boxes"].clear(), "arrow points at"),
        (lambda data: data["findings"][0]["graph"].update(folds=[STRAY_FOLD]), "a fold is of a box that is not"),
        (lambda data: data["series"][0]["values"].pop(), "one value for each"),
        (lambda data: data["types"][0].update(bytes_per_run=float("nan")), "ordinary size"),
    ],
)
@pytest.mark.mechanism
def test_load_names_the_damage(report, tmp_path, damage, cause):
    data = report.to_dict()
    damage(data)
    (tmp_path / "a.json").write_text(json.dumps(data))

    with pytest.raises(ValueError, match=cause):
        leakmagic.load(tmp_path / "a.json")


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.json")), ids=lambda path: path.stem)
@pytest.mark.mechanism
def test_saved_report_opens_whole_and_renders_without_torch(path, tmp_path):
    source = f"""
        import sys
        sys.modules["torch"] = None
        import leakmagic
        report = leakmagic.load({str(path)!r})
        report.export("a.json")
        report.export("a.html")
    """

    run_script(tmp_path, source)

    saved = json.loads(path.read_text())
    for finding in saved["findings"] + saved["ignored"]:
        finding.setdefault("period", None)  # it was not measured then
        finding.setdefault("run_unit", "execution")
        finding.setdefault("native_stack", [])
        finding.setdefault("verb", "")
        finding.setdefault("fixed_cell", None)
        finding.setdefault("rule", "")
        finding.setdefault("subject", "")
        finding.setdefault("resource_counts", [])
        finding["graph"].setdefault("folds", [])
    saved = {"run_unit": "execution", "is_finished": True, "is_live": False, "unlisted": [], "forecast": "", **saved}
    saved.setdefault("peak", None)
    assert saved == json.loads((tmp_path / "a.json").read_text())
    assert saved["findings"][0]["summary"] in Page(tmp_path / "a.html").text
