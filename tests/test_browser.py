"""The panel, in real JupyterLab."""

import os
import xml.etree.ElementTree as ET

import pytest
from lab import CHROMIUM, PATIENCE_MS, running_lab
from support import PNG_SIGNATURE

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on the PATH")
CELLS = [
    "%load_ext leakmagic\nrows, probes = [], []\ndef probe(data): return lambda: data",
    f"%%leakcheck -n 8\nrows.append(bytearray(90_000))  # {'wide ' * 40}\n"
    "probes.append(probe(bytes(30_000)))  # <b>$x$</b>",
]
COUNT = "len(__import__('ipywidgets').widgets.widget._instances)"


@pytest.fixture
def lab(tmp_path):
    with running_lab(tmp_path) as lab:
        lab.open("check.ipynb", CELLS)
        lab.run_all()
        yield lab


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE_MS / 3)
    return expect


def test_choose_a_finding_drill_down_and_save_an_image(lab, expect):
    panel = lab.page.locator(".lm-panel")
    expect(panel.locator(".lm-verdict")).to_have_text("LEAK")
    expect(panel.locator(".lm-blamed")).to_contain_text("rows.append")
    # The 8 arrays of the measured runs, with their headers.
    expect(panel.locator(".lm-chart circle title").last).to_contain_text("rows, run 10: 721 kB")
    # A long line scrolls in its column, and does not run under the diagram.
    code, diagram = (panel.locator(part).first.bounding_box() for part in ("pre", ".lm-diagram"))
    assert code["x"] + code["width"] <= diagram["x"]

    panel.locator("select").first.select_option(index=1)
    expect(panel.locator(".lm-blamed")).to_contain_text("probes.append(probe(bytes(30_000)))  # <b>$x$</b>")
    expect(panel.locator(".lm-diagram svg")).to_contain_text("captures data")

    panel.get_by_text("Inspect the live heap").click()
    expect(panel).to_contain_text("probes is now list, 10 items")
    panel.locator("select").last.select_option(index=0)
    expect(panel).to_contain_text("probes[0] is now closure <lambda>")
    expect(panel.locator("select").last).to_contain_text("closure 'data'")
    assert lab.execute("probes.clear()")
    panel.locator("select").last.select_option(index=0)
    expect(panel).to_contain_text("is now gone")

    panel.get_by_text("Growth by type").click()
    panel.get_by_placeholder("Filter by type").fill("ARRAY")
    expect(panel.locator("table td:first-child")).to_have_text(["bytearray"])

    picture = panel.locator(".lm-diagram svg")
    width = picture.bounding_box()["width"]
    zoom = panel.locator(".widget-readout").last
    zoom.fill("200")
    zoom.press("Enter")
    expect(picture).not_to_have_css("width", f"{width:.10g}px")
    lab.page.wait_for_function(
        "w => document.querySelector('.lm-panel .lm-diagram svg').clientWidth > 1.8 * w", arg=width
    )

    panel.get_by_role("button", name="Save").click()
    saved = {}
    for name in ("SVG", "PNG"):
        with lab.page.expect_download() as download:
            panel.get_by_role("link", name=name).click()
        saved[name] = download.value.path().read_bytes()
    assert "probes" in "".join(ET.fromstring(saved["SVG"]).itertext())
    assert saved["PNG"].startswith(PNG_SIGNATURE)


def test_tall_diagram_scrolls_but_the_count_of_what_it_leaves_out_stays_in_sight(tmp_path, expect):
    setup = "%load_ext leakmagic\nkept, kinds = [], [type(f'Kind{n}', (), {}) for n in range(20)]"
    cell = "%%leakcheck -n 6\nkept.append([{'data': (bytearray(90_000),)}, *(kind() for kind in kinds)])"
    with running_lab(tmp_path) as lab:
        lab.open("tall.ipynb", [setup, cell])
        lab.run_all()
        panel = lab.page.locator(".lm-panel")
        zoom = panel.locator(".widget-readout").last
        zoom.fill("300")
        zoom.press("Enter")
        lab.page.wait_for_function("document.querySelector('.lm-panel .lm-diagram svg').clientHeight > 1000")

        frame = panel.locator(".lm-diagram").bounding_box()
        count = panel.get_by_text("not drawn:")
        expect(count).to_be_visible()
        assert frame["height"] < 1000
        assert 0 <= count.bounding_box()["y"] - (frame["y"] + frame["height"]) < 30


def test_edited_cell_replaces_its_panel_and_says_what_changed(lab, expect):
    expect(lab.page.locator(".lm-panel")).to_be_visible()
    assert lab.execute(f"widgets_at_first = {COUNT}")

    edit = "text => window.jupyterapp.shell.currentWidget.content.model.cells.get(1).sharedModel.setSource(text)"
    lab.page.evaluate(edit, "%%leakcheck -n 8\nrows += [b'x' * (len(rows) + 5000)]\nprobes += [probe([])]")
    lab.page.locator(".jp-Cell .jp-InputPrompt").nth(1).click()
    lab.command("notebook:run-cell")

    expect(lab.page.locator(".lm-panel")).to_contain_text("Was 120 kB per run, now")
    assert lab.execute(f"assert {COUNT} == widgets_at_first")


@pytest.mark.parametrize("is_trusted", [True, False])
def test_saved_notebook_shows_the_report_without_its_kernel(lab, expect, is_trusted):
    expect(lab.page.locator(".lm-panel")).to_be_visible()
    copy = lab.page.locator("details", has_text="Saved copy")
    expect(copy.locator("img").first).to_be_hidden()
    lab.command("docmanager:save")
    saved = (lab.folder / "check.ipynb").read_text("utf-8")
    # Jupyter trusts a notebook only if it has saved those very contents itself.
    (lab.folder / "copy.ipynb").write_text(
        saved if is_trusted else saved.replace("rows, probes", "rows,  probes"), "utf-8"
    )

    lab.open("copy.ipynb")
    lab.page.get_by_text("Saved copy: LEAK").click()

    expect(lab.page.locator(".lm-panel")).to_have_count(0)
    for name in ("growth chart", "referrer diagram"):
        image = lab.page.get_by_alt_text(name).first
        expect(image).to_be_visible()
        assert image.evaluate("image => image.naturalWidth") > 100
