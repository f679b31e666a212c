"""The examples in the docs run, and print what the text shows. Its links lead somewhere, and its lists are whole."""

import re

import pytest
from support import ROOT, SHOWS_SAVED, needs_torch

from leakmagic.explain.advice import RULES
from leakmagic.frontends.cli import RUN
from leakmagic.frontends.ipython.options import PARSER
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


@pytest.mark.fast
@pytest.mark.parametrize(
    ("excerpt", "wrong"),
    [
        ("LEAK 100 kB …\n\n  fix: …item()", None),
        ("CLEAN …", "CLEAN …"),
        ("LEAK 1.1 MB per run", "LEAK 1.1 MB per run"),
        ("stored by line 2", "stored by line 2"),
        ("fix: store\nLEAK", "LEAK"),
    ],
)
def test_wrong_output_is_noticed(excerpt, wrong):
    assert mismatch(excerpt, "LEAK  110 kB per run\n stored by line 3\n fix: store loss.item()") == wrong


@needs_torch(SHOWS_SAVED)
@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if "```python" in text))
def test_examples(kernel, page):
    for code, excerpt in EXAMPLE.findall(PAGES[page]):
        result = kernel.run(code)
        assert result.error is None or result.error in excerpt, result.traceback
        shown = result.stdout + "\n".join(data["text/plain"] for data in result.displays)
        assert mismatch(excerpt, shown) is None, shown


@pytest.mark.fast
@pytest.mark.parametrize("page", sorted(PAGES))
def test_each_output_has_its_example_and_each_link_its_target(page):
    text = PAGES[page]

    assert text.count("```text") == sum(bool(excerpt) for _, excerpt in EXAMPLE.findall(text))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


@pytest.mark.fast
@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("docs/reference.md", {*PARSER._option_string_actions, *RUN._option_string_actions} - {"-h", "--help"}),
        ("docs/reports.md", {f"`{rule.kind}`" for rule in RULES}),
        ("README.md", set(PAGES) - {"README.md"}),
    ],
)
def test_page_is_complete(page, words):
    assert [word for word in words if word not in PAGES[page]] == []


@pytest.mark.fast
def test_reasons_for_inconclusive_are_those_that_a_report_gives():
    engine = " ".join(path.read_text("utf-8") for path in (ROOT / "leakmagic" / "engine").rglob("*.py"))
    reasons = re.findall(r"^\| ([^|]+) \|", PAGES["docs/inconclusive.md"], re.MULTILINE)[1:]

    assert len(reasons) > 10
    assert [reason for reason in reasons if reason.removeprefix("the cell") not in engine] == []
