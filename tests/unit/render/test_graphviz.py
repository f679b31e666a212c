"""Where pygraphviz has no wheel, the package installs without it, and draws with the system's dot if there is one."""

import runpy
import shutil
import struct
import sys
from types import SimpleNamespace

import pytest
from packaging import tags
from support import PNG_SIGNATURE, ROOT

import leakmagic
from leakmagic.render import layout

STARTS = {"svg": b"<?xml", "png": PNG_SIGNATURE, "pdf": b"%PDF"}
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs the system's Graphviz")


def linux(glibc, machine="x86_64"):
    return [f"manylinux_2_{minor}_{machine}" for minor in range(glibc, 16, -1)]


@pytest.mark.parametrize(
    ("platforms", "abi", "is_required"),
    [
        (linux(28), "cp313", True),
        (linux(39, "aarch64"), "cp313", True),
        (tags.mac_platforms((15, 0), "arm64"), "cp313", True),
        (tags.mac_platforms((11, 0), "x86_64"), "cp313", True),
        (["win_amd64"], "cp313", True),
        (linux(27), "cp313", False),
        (linux(39, "ppc64le"), "cp313", False),
        (linux(39), "cp313t", False),
        (["musllinux_1_2_x86_64"], "cp313", False),
        (tags.mac_platforms((10, 15), "x86_64"), "cp313", False),
        (["win_arm64"], "cp313", False),
    ],
)
def test_pygraphviz_is_required_only_where_it_has_a_wheel(monkeypatch, platforms, abi, is_required):
    given = {}
    monkeypatch.setitem(sys.modules, "setuptools", SimpleNamespace(setup=given.update, Extension=lambda *_, **__: None))
    monkeypatch.setattr(tags, "sys_tags", lambda: tags.cpython_tags((3, 13), [abi], platforms))

    runpy.run_path(str(ROOT / "setup.py"))

    assert ("pygraphviz>=2" in given["install_requires"]) is is_required


@pytest.fixture
def report(tmp_path, monkeypatch):
    """With no pygraphviz."""
    (tmp_path / "pygraphviz.py").write_text("raise ModuleNotFoundError('pygraphviz')")
    monkeypatch.setattr(layout, "_FIRST_PATH", [str(tmp_path)])
    layout.draw.cache_clear()
    yield leakmagic.load(ROOT / "tests" / "reports" / "format1_graph.json")
    layout.draw.cache_clear()


@needs_dot
@pytest.mark.parametrize("suffix", STARTS)
def test_system_dot_draws(report, tmp_path, suffix):
    report.export(tmp_path / f"leak.{suffix}")

    assert (tmp_path / f"leak.{suffix}").read_bytes().startswith(STARTS[suffix])


@needs_dot
def test_system_dot_draws_several_diagrams_at_once(report):
    first, second = layout.draw_each(["digraph { one }", "digraph { two }"])

    assert (">one<" in first, ">two<" in first, ">two<" in second) == (True, False, True)


@needs_dot
def test_system_dot_draws_as_finely_and_its_errors_are_told(report):
    png = layout.draw("digraph { pad=0; a [shape=box, width=2, fixedsize=true] }", "png")

    assert struct.unpack(">I", png[16:20])[0] == pytest.approx(2 * 144, abs=4)
    with pytest.raises(layout.DrawingError, match="syntax error"):
        layout.draw("digraph {", "svg")


def test_without_any_graphviz_only_the_diagram_is_missing_and_that_is_said(report, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(layout.DrawingError, match=r"Diagrams need Graphviz.*dot is on the PATH"):
        report.export(tmp_path / "leak.png")
    report.export(tmp_path / "leak.dot")
    report.export(tmp_path / "leak.html")

    page = (tmp_path / "leak.html").read_text("utf-8")
    assert "Diagrams need Graphviz" in page
    assert "keeps an autograd graph each run" in page
    assert (tmp_path / "leak.dot").read_text("utf-8").startswith("digraph")
    assert not (tmp_path / "leak.png").exists()
