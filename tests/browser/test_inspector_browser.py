"""The inspector, in real JupyterLab, from the keyboard."""

import os

import pytest
from lab import CHROMIUM, PATIENCE_MS, running_lab

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on the PATH")
NAME = "a_store_with_a_name_so_long_that_it_would_push_the_buttons_aside_" * 3
CELLS = [
    f"%load_ext leakmagic\nclass Row: pass\n{NAME} = rows = []\n"
    "def row(size):\n    made = Row(); made.data = bytearray(size); return made\n"
    "rows += [row(10_000), row(5_000_000)]",
    "%%leakcheck -n 12\nrows.append(row(90_000))",
]


def test_sort_go_down_refresh_and_go_back_with_keys(tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE_MS / 3)
    with running_lab(tmp_path, width=800) as lab:
        lab.open("inspect.ipynb", CELLS)
        lab.run_all()
        lab.page.get_by_text("Inspect the live heap").click()
        inspector = lab.page.locator(".lm-inspector")
        status, refresh = inspector.get_by_role("status"), inspector.get_by_role("button", name="Refresh")
        contents = inspector.locator(".lm-row:visible", has_text="B [")

        def press(button, key="Tab"):
            """Reach it with Tab or Shift+Tab, and press the space bar."""
            for _ in range(40):
                if button.evaluate("button => button === document.activeElement"):
                    return lab.page.keyboard.press("Space")
                lab.page.keyboard.press(key)
            raise AssertionError(f"{key} does not reach {button}")

        expect(status).to_contain_text("list, 16 items")
        expect(contents.first).to_contain_text("5 MB  [1]")
        refresh.focus()
        press(inspector.get_by_role("button", name="Position"))
        expect(contents.first).to_contain_text("[0]")
        press(contents.nth(1))
        expect(status).to_contain_text("[1]: Row")
        expect(status).to_contain_text("It alone keeps 5 MB alive")

        back, frame = inspector.get_by_role("button", name="Back"), inspector.bounding_box()
        for button in (back, refresh, inspector.locator("select")):
            box = button.bounding_box()
            assert frame["x"] <= box["x"] < box["x"] + box["width"] <= frame["x"] + frame["width"] <= 800

        assert lab.execute("rows[1] = row(10)")
        press(refresh, "Shift+Tab")
        expect(status).to_contain_text("has been freed")
        press(back, "Shift+Tab")
        expect(status).to_contain_text("list, 16 items")
