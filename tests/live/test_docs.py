"""The examples in the docs run, and print what the text shows."""

import pytest
from doc_pages import EXAMPLE, PAGES, mismatch
from support import SHOWS_SAVED, needs_torch


@needs_torch(SHOWS_SAVED)
@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if "```python" in text))
def test_examples(kernel, page):
    for code, excerpt in EXAMPLE.findall(PAGES[page]):
        result = kernel.run(code)
        assert result.error is None or result.error in excerpt, result.traceback
        shown = result.stdout + "\n".join(data["text/plain"] for data in result.displays)
        assert mismatch(excerpt, shown) is None, shown
