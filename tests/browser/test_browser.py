"""The panel in real JupyterLab, and the HTML export. The tests share a server and a browser, in any order."""

import itertools
import os
import xml.etree.ElementTree as ET

import pytest
from lab import CHROMIUM, PATIENCE_MS, running_lab
from support import PNG_SIGNATURE, has_torch

pytestmark = [
    pytest.mark.skipif(
        not (CHROMIUM and has_torch()) and not os.environ.get("CI"), reason="needs torch, and Chromium on the PATH"
    ),
    pytest.mark.xdist_group("panel"),
]
AWKWARD = """</script><b id="x">'$x$'</b>"""
SETUP = f"""
%load_ext leakmagic
rows, probes = [], []
Odd = type({AWKWARD!r}, (), {{"__init__": lambda self, size: setattr(self, "data", bytearray(size))}})
def probe(data): return lambda: data
def row(): return [[bytearray(18_000)] for _ in range(5)]
"""
TWO_LEAKS = f"""
%%leakcheck -n 8 --export report.html
rows.append(row())  # {"wide " * 40}
probes.append(probe(Odd(30_000)))  # {AWKWARD}
"""
MODELS = """
import torch
from torch import nn
heads, gru, kept = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(20)], nn.GRU(16, 64), []
"""
CELLS = {
    "setup": SETUP,
    "two leaks": TWO_LEAKS,
    "why": "%leakwhy probes[0]",
    "models": MODELS,
    "heads": "%%leakcheck -n 4\nkept.append(torch.stack([head(torch.randn(64, 64)).mean() for head in heads]))",
    "gru": "%%leakcheck -n 4\nkept.append(gru(torch.randn(30, 32, 16))[0].sum())",
}
COUNT = "len(__import__('ipywidgets').widgets.widget._instances)"
LABEL_SIZES = "texts => texts.map(text => text.getAttribute('font-size') * text.getScreenCTM().a)"
PLACE = "svg => { const {a, e, f} = new DOMMatrix(svg.style.transform); return [a, e, f] }"
FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(() => requestAnimationFrame(done))))"
WHITE, BLACK = "rgb(255, 255, 255)", "rgb(0, 0, 0)"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.open("shared.ipynb", CELLS.values())
        lab.run_all()
        output(lab, "gru").locator(".lm-panel .lm-stage svg").wait_for()
        yield lab


@pytest.fixture
def lab(server):
    """With every finding's list and diagram as they began."""
    server.page.bring_to_front()
    resize(server, 1280)
    yield server
    for fold in reversed(server.page.locator(".lm-fold[aria-expanded=true]").all()):
        fold.dispatch_event("click")
    panel(server, "two leaks").get_by_role("option", name="1. rows").first.click()
    for reset in server.page.get_by_role("button", name="Reset").all():
        reset.dispatch_event("click")


@pytest.fixture
def own_lab(server, request):
    """A notebook and a kernel that the test may change."""
    with server.another_tab() as lab:
        lab.open(f"{request.node.name}.ipynb", [SETUP, TWO_LEAKS.replace(" --export report.html", "")])
        lab.run_all()
        panel(lab, "two leaks").locator(".lm-stage svg").first.wait_for()
        yield lab


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE_MS / 3)
    return expect


def output(lab, name):
    return lab.page.locator(".jp-Cell").nth(list(CELLS).index(name)).locator(".jp-OutputArea")


def panel(lab, name):
    return output(lab, name).locator(".lm-panel")


def shown(within, selector):
    return within.locator(f"{selector}:visible")


def resize(lab, width):
    lab.page.set_viewport_size({"width": width, "height": 1400})
    lab.page.wait_for_function("w => Math.abs(document.querySelector('.jp-Notebook').clientWidth - w) < 150", arg=width)
    lab.page.evaluate(FRAMES)


def edges(locator):
    box = locator.bounding_box()
    return box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]


def is_inside(inner, outer):
    return all(inner[at] >= outer[at] - 1 and inner[at + 2] <= outer[at + 2] + 1 for at in (0, 1))


def overlap(one, other):
    return all(one[at] < other[at + 2] and other[at] < one[at + 2] for at in (0, 1))


def clipped(within):
    """What is wider than its room."""
    script = "all => all.filter(one => one.scrollWidth > one.clientWidth + 1).map(one => one.textContent)"
    return within.locator("pre, .lm-chain, .lm-fix, .lm-finding").evaluate_all(script)


def tab_to(lab, target):
    for _ in range(40):
        lab.page.keyboard.press("Tab")
        if target.evaluate("node => node == document.activeElement"):
            return
    pytest.fail("Tab does not reach it")


@pytest.mark.parametrize("width", [800, 1280, 1920])
def test_nothing_overlaps_and_labels_can_be_read(lab, width):
    resize(lab, width)

    for name in ("two leaks", "heads", "gru"):
        report = panel(lab, name)
        parts = [edges(shown(report, part)) for part in (".lm-blamed", ".lm-fix", ".lm-chain", ".lm-diagram")]
        assert not any(itertools.starmap(overlap, itertools.combinations(parts, 2))), name
        assert all(is_inside(part, edges(report)) and part[2] <= width for part in parts), name
        assert clipped(report) == []
        assert min(shown(report, ".lm-stage text").evaluate_all(LABEL_SIZES)) >= 9.99
        assert is_inside(edges(shown(report, ".lm-stage .lm-name")), edges(shown(report, ".lm-stage")))


def test_twenty_heads_are_folded_and_open_on_a_click_at_a_readable_size(lab, expect):
    stage = panel(lab, "heads").locator(".lm-stage")
    expect(stage.get_by_text("TanhBackward0")).to_have_count(1)

    stage.get_by_text("MeanBackward0 × 20").click()

    expect(stage.get_by_text("TanhBackward0")).to_have_count(20)
    assert min(stage.locator("text").evaluate_all(LABEL_SIZES)) >= 9.99
    assert not is_inside(edges(stage.locator("svg")), edges(stage))
    panel(lab, "heads").get_by_role("button", name="Fit").click()
    assert is_inside(edges(stage.locator("svg")), edges(stage))
    panel(lab, "heads").get_by_role("button", name="Reset").click()
    stage.get_by_role("button", expanded=True).click()
    expect(stage.get_by_text("TanhBackward0")).to_have_count(1)


def test_smaller_objects_are_counted_and_shown_on_request(lab, expect):
    report = panel(lab, "gru")
    boxes, count = report.locator(".lm-stage .node"), report.get_by_text("not drawn:")
    usual, left_out = boxes.count(), int(count.inner_text().split()[2])

    report.get_by_text("Show more").click()
    assert usual < boxes.count() <= usual + left_out
    report.get_by_text("Show less").click()
    expect(boxes).to_have_count(usual)


def test_drag_pans_and_the_wheel_scrolls_the_notebook_until_the_diagram_is_clicked(lab):
    stage, mouse = panel(lab, "heads").locator(".lm-stage"), lab.page.mouse
    svg = stage.locator("svg")
    stage.evaluate("stage => stage.scrollIntoView({block: 'center'})")
    stage.hover(position={"x": 10, "y": 200})
    (scale, x, y), top = svg.evaluate(PLACE), edges(stage)[1]

    mouse.wheel(0, -50)
    lab.page.wait_for_function("([at, y]) => at.getBoundingClientRect().y > y + 49", arg=[stage.element_handle(), top])
    assert svg.evaluate(PLACE) == [scale, x, y]

    left, top, *_ = edges(stage)
    mouse.move(left + 10, top + 100)
    mouse.down()
    mouse.move(left + 50, top + 130, steps=2)
    mouse.up()
    assert svg.evaluate(PLACE) == pytest.approx([scale, x + 40, y + 30], abs=1)

    mouse.wheel(0, -100)
    lab.page.wait_for_function(f"([svg, scale]) => ({PLACE})(svg)[0] > scale", arg=[svg.element_handle(), scale])
    assert edges(stage)[1] == top


def test_keyboard_alone_reaches_and_works_everything(own_lab, expect):
    lab, press = own_lab, own_lab.page.keyboard.press
    report = panel(lab, "two leaks")
    rows, stage = report.get_by_role("listbox", name="Findings").get_by_role("option"), shown(report, ".lm-stage")
    lab.page.locator(".jp-Cell .jp-InputPrompt").nth(1).click()
    rows.first.focus()

    for _ in range(3):
        press("ArrowDown")
    expect(rows.last).to_be_focused()
    expect(shown(report, ".lm-blamed")).to_contain_text("probes.append")
    press("ArrowUp")
    expect(shown(report, ".lm-blamed")).to_contain_text("rows.append")

    tab_to(lab, stage)
    scale, x, y = stage.locator("svg").evaluate(PLACE)
    press("ArrowDown")
    press("ArrowLeft")
    assert stage.locator("svg").evaluate(PLACE) == pytest.approx([scale, x + 60, y - 60], abs=0.1)
    press("+")
    assert stage.locator("svg").evaluate(PLACE)[0] == pytest.approx(scale * 1.25, abs=0.01)
    press("1")  # which would make the cell a heading
    assert stage.locator("svg").evaluate(PLACE) == [scale, x, y]

    tab_to(lab, stage.get_by_role("button"))
    press("Enter")
    expect(stage.get_by_text("bytearray")).to_have_count(5)

    tab_to(lab, report.locator("summary"))
    press("Enter")
    press("Tab")
    lab.page.keyboard.type("ARRAY")
    expect(shown(report, ".lm-types td:first-child")).to_have_text(["bytearray"])

    inspector = report.get_by_role("button", name="Inspect the live heap")
    tab_to(lab, inspector)
    press("Enter")
    expect(report.locator(".lm-needs-kernel").last).to_contain_text("list, 10 items")
    press("Space")
    expect(report.locator(".lm-needs-kernel").last).to_have_text("Inspect the live heap", use_inner_text=True)
    active = lab.page.locator(".jp-CodeCell.jp-mod-active")
    expect(active.locator(".lm-panel")).to_have_count(1)
    press("Escape")
    press("ArrowUp")
    expect(active).to_contain_text("%load_ext")


def test_choosing_a_finding_moves_the_inspector_and_its_picture_is_saved(lab, expect):
    report = panel(lab, "two leaks")
    expect(report.locator(".lm-verdict")).to_have_text("LEAK")
    expect(report.locator(".lm-chart circle title", has_text="rows, run 10: 72")).to_have_count(1)
    expect(shown(output(lab, "two leaks"), ".lm-verdict")).to_have_count(1)

    report.get_by_role("option", name="2. probes").first.click()
    report.get_by_role("button", name="Inspect the live heap").click()

    expect(shown(report, ".lm-blamed")).to_contain_text(AWKWARD)
    expect(shown(report, ".lm-stage")).to_contain_text(AWKWARD)
    expect(lab.page.locator("#x")).to_have_count(0)
    expect(shown(report, ".lm-needs-kernel")).to_contain_text("probes")
    report.get_by_role("button", name="Inspect the live heap").click()
    saved = {}
    for name in ("SVG", "PNG"):
        with lab.page.expect_download() as download:
            report.get_by_role("button", name=f"Save as {name}").click()
        saved[name] = download.value.path().read_bytes()
    text = "".join(ET.fromstring(saved["SVG"]).itertext())
    assert all(words in text for words in ("probes keeps a closure", "Fix:", "captures data", AWKWARD))
    assert saved["PNG"].startswith(PNG_SIGNATURE)


def test_leakwhy_has_the_viewer(lab, expect):
    expect(output(lab, "why").locator(".lm-stage .lm-name")).to_have_text("probes")


def inks(report):
    """Of the text, of an arrow's label and of a chart."""
    colours = {".lm-fix": "color", ".lm-stage .edge text[fill='#1f2329']": "fill", ".lm-chart text": "fill"}
    script = "(node, name) => getComputedStyle(node)[name]"
    return {shown(report, part).first.evaluate(script, name) for part, name in colours.items()}


def test_ink_follows_jupyterlabs_theme(lab):
    try:
        lab.use_theme("Dark")
        assert inks(panel(lab, "heads")) == {"rgba(255, 255, 255, 0.87)"}
    finally:
        lab.use_theme("Light")
    assert inks(panel(lab, "heads")) == {"rgba(0, 0, 0, 0.87)"}


@pytest.mark.parametrize("variable", ["--vscode-editor-foreground", "--colab-primary-text-color"])
def test_another_hosts_ink_goes_before_jupyterlabs(lab, expect, variable):
    style = lab.page.add_style_tag(content=f":root {{ {variable}: white }}")
    try:
        assert inks(panel(lab, "heads")) == {WHITE}
        expect(panel(lab, "heads").get_by_role("button", name="Inspect the live heap")).to_have_css("color", WHITE)
    finally:
        style.evaluate("style => style.remove()")


def test_export_has_the_viewer_follows_the_colour_scheme_and_fetches_nothing(server, expect):
    url, requests = (server.folder / "report.html").as_uri(), []
    with server.page.context.new_page() as page:
        page.on("request", lambda request: requests.append(request.url))
        page.set_viewport_size({"width": 420, "height": 900})
        page.goto(url)

        expect(shown(page, ".lm-stage")).to_have_count(2)
        page.get_by_text("list × 5").click()
        expect(page.locator(".lm-stage").first.get_by_text("bytearray")).to_have_count(5)
        expect(page.locator(".lm-stage").last).to_contain_text(AWKWARD)
        assert clipped(page) == []
        for scheme, ink in (("dark", WHITE), ("light", BLACK)):
            page.emulate_media(color_scheme=scheme)
            assert inks(page) == {ink}
    assert requests == [url]


def test_inspector_says_so_while_the_kernel_does_not_answer(lab, expect):
    report, flag = panel(lab, "gru"), lab.folder / "go on"
    waiting = f"import os, time\nwhile not os.path.exists({str(flag)!r}): time.sleep(0.05)"
    start = "code => void window.jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({code})"
    lab.page.evaluate(start, waiting)
    try:
        report.get_by_role("button", name="Inspect the live heap").click()
        expect(report).to_contain_text("The kernel has not answered")
    finally:
        flag.touch()
    expect(report).not_to_contain_text("The kernel has not answered")


def test_edited_cell_replaces_its_panel_and_says_what_changed(own_lab, expect):
    lab = own_lab
    assert lab.execute(f"widgets_at_first = {COUNT}")

    edit = "text => window.jupyterapp.shell.currentWidget.content.model.cells.get(1).sharedModel.setSource(text)"
    lab.page.evaluate(edit, "%%leakcheck -n 8\nrows += [b'x' * (len(rows) + 5000)]\nprobes += [probe([])]")
    lab.page.locator(".jp-Cell .jp-InputPrompt").nth(1).click()
    lab.command("notebook:run-cell")

    expect(lab.page.locator(".lm-panel")).to_contain_text("Was 121 kB per run, now")
    assert lab.execute(f"assert {COUNT} == widgets_at_first")


def test_without_its_kernel_a_report_says_so_and_works_on_and_so_does_a_saved_one(own_lab, expect):
    lab, report = own_lab, output(own_lab, "two leaks")
    warning, inspector = report.get_by_text("has gone"), report.get_by_role("button", name="Inspect the live heap")

    def choose_and_open():
        report.get_by_role("option", name="2. probes").click()
        expect(shown(report, ".lm-stage")).to_contain_text("captures data")
        report.get_by_role("option", name="1. rows").click()
        shown(report, ".lm-fold").click()
        expect(shown(report, ".lm-stage").get_by_text("bytearray")).to_have_count(5)

    expect(warning).to_be_hidden()
    expect(inspector).to_be_visible()
    lab.command("docmanager:save")
    lab.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(warning).to_be_visible()
    expect(inspector).to_be_hidden()
    choose_and_open()

    # Jupyter trusts a notebook only if it has saved those very contents itself.
    saved = next(lab.folder.glob("test_without_its_kernel*")).read_text("utf-8")
    (lab.folder / "trusted.ipynb").write_text(saved, "utf-8")
    (lab.folder / "untrusted.ipynb").write_text(saved.replace("rows, probes", "rows,  probes"), "utf-8")

    lab.open("trusted.ipynb")
    expect(report).to_contain_text("model not found")
    assert report.inner_text().split()[0] == "LEAK"
    choose_and_open()

    lab.open("untrusted.ipynb")
    expect(report.get_by_alt_text("referrer diagram")).to_have_count(2)
    assert report.inner_text().split()[0] == "LEAK"
    assert "Viewer" not in report.inner_text()
    for name in ("growth chart", "referrer diagram"):
        image = report.get_by_alt_text(name).last
        expect(image).to_be_visible()
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") > 100
