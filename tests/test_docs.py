"""The examples in the docs run, and give the verdicts that the text shows."""

import re

import pytest
from support import ROOT, needs_torch

from leakmagic.cli import RUN
from leakmagic.explain.advice import RULES
from leakmagic.ipython.options import PARSER

BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)


@needs_torch
def test_how_to(kernel):
    blocks = BLOCK.findall((ROOT / "docs" / "how-to.md").read_text("utf-8"))

    assert len(blocks) > 8
    for code, excerpt in blocks:
        result = kernel.ok(code)
        shown = result.stdout + "".join(data["text/plain"] for data in result.displays)
        for fragment in re.split(r"…|\n", excerpt):
            assert " ".join(fragment.split()) in " ".join(shown.split()), shown


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("reference.md", {*PARSER._option_string_actions, *RUN._option_string_actions} - {"-h", "--help"}),
        ("reports.md", {f"`{rule.kind}`" for rule in RULES}),
    ],
)
def test_page_is_complete(page, words):
    text = (ROOT / "docs" / page).read_text("utf-8")

    assert [word for word in words if word not in text] == []
