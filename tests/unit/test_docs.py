"""The links in the docs lead somewhere, and their lists are whole."""

import re

import pytest
from doc_pages import EXAMPLE, PAGES, mismatch
from support import ROOT

from leakmagic.explain.advice import RULES
from leakmagic.frontends.cli import RUN
from leakmagic.frontends.ipython.options import PARSER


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


@pytest.mark.parametrize("page", sorted(PAGES))
def test_each_output_has_its_example_and_each_link_its_target(page):
    text = PAGES[page]

    assert text.count("```text") == sum(bool(excerpt) for _, excerpt in EXAMPLE.findall(text))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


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


def test_reasons_for_inconclusive_are_those_that_a_report_gives():
    engine = " ".join(
        path.read_text("utf-8") for part in ("engine", "features") for path in (ROOT / "leakmagic" / part).rglob("*.py")
    )
    reasons = re.findall(r"^\| ([^|]+) \|", PAGES["docs/inconclusive.md"], re.MULTILINE)[1:]

    assert len(reasons) > 10
    assert [reason for reason in reasons if reason.removeprefix("the cell") not in engine] == []
