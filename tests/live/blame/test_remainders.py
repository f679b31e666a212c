"""Memory that C code loses or hides is traced to its function, its line and its library."""

import os
import shutil
import subprocess
import sysconfig

import pytest
from support import ROOT, run_script

THEIRS = "the bug is probably theirs"


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    if not shutil.which("cc") and not os.environ.get("CI"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("site-packages", numbered=False)
    options = ["-shared", "-fPIC", "-O0", "-Wall", "-Werror", f"-I{sysconfig.get_path('include')}"]
    subprocess.run(["cc", *options, ROOT / "tests" / "leaky.c", "-o", folder / "leaky.so"], check=True)
    return f"import sys; sys.path.append({str(folder)!r}); import leaky, numpy"


@pytest.fixture
def notebook(kernel, installed):
    kernel.ok(installed)
    return kernel


@pytest.mark.mechanism
def test_native_stack_names_what_is_lost_and_not_what_is_held_or_replaced(notebook, tmp_path):
    pytest.importorskip("memray")
    notebook.ok("kept = []\ndef work(frees):\n    leaky.scratch(100_000, frees)")
    cell = "latest = leaky.Handle(None, 100_000)\nkept.append(numpy.ones(12_500))\nwork({})"

    report, healthy = (notebook.check(cell.format(frees), "-n 18") for frees in (False, True))

    (lost,) = (one for one in report.findings if not one.path)
    assert [(one.function, one.library) for one in lost.native_stack] == [
        ("fill_scratch", "leaky.so"),
        ("scratch", "leaky.so"),
    ]
    assert (lost.cell_line.line, lost.source_line.code) == (4, "leaky.scratch(100_000, frees)")
    assert lost.summary.startswith("native memory grows in scratch,")
    assert "leaky 1.2" in lost.advice
    assert "fill_scratch  leaky.so" in str(report)
    for suffix in (".dot", ".html"):
        lost.export(tmp_path / f"lost{suffix}")
        assert "fill_scratch" in (tmp_path / f"lost{suffix}").read_text("utf-8")
    assert [(one.path, one.native_stack) for one in healthy.findings] == [("kept[-1]", ())]


def test_without_memray_there_is_the_line_and_how_to_get_more(notebook):
    notebook.ok("sys.modules['memray'] = None")

    report = notebook.check("x = 1\nleaky.scratch(100_000, False)", "-n 12")

    assert (report.findings[0].cell_line.line, report.findings[0].native_stack) == (3, ())
    assert "pip install memray" in str(report)
    assert "memray" not in str(notebook.check("leaky.scratch(100_000, True)"))


@pytest.mark.parametrize(
    ("setup", "options", "remedy"),
    [
        ("", "-n 5", "give it more runs"),
        ("import threading; threading.setprofile(lambda *event: None)", "-n 9", "stop the profiler"),
        ("sys.modules['leakmagic.blame.remainders'].SLOWEST_TRACED_SECONDS = 0", "-n 9", "a part that takes under"),
    ],
)
def test_report_says_why_it_has_no_stack(notebook, setup, options, remedy):
    pytest.importorskip("memray")
    notebook.ok(setup)

    report = notebook.check("leaky.scratch(100_000, False)", options)

    assert (report.findings[0].cell_line.line, report.findings[0].native_stack) == (2, ())
    assert remedy in str(report)


@pytest.mark.mechanism
def test_small_objects_that_c_loses_get_their_true_size_line_and_library(notebook):
    notebook.ok("def work(releases):\n    leaky.labels(500, releases)")

    report = notebook.check("rows = [str(n) for n in range(500)]\nwork(False)", "-n 12")

    (finding,) = report.findings
    assert report.bytes_per_run == finding.bytes_per_run == pytest.approx(500 * 160, rel=0.05)
    assert (finding.cell_line.line, finding.source_line.code) == (3, "leaky.labels(500, releases)")
    assert finding.advice.startswith("C code in leaky 1.2 made them")
    assert notebook.check("work(True)").verdict == "clean"


@pytest.mark.parametrize(
    ("making", "name"),
    [
        pytest.param("numpy.ones(20_000)", "ndarray", marks=pytest.mark.mechanism),
        ("bytes(90_000)", "bytes"),
        ("[bytes(90_000)]", "list"),
    ],
)
def test_lost_reference_is_blamed_on_the_line_that_took_it(notebook, making, name):
    notebook.ok("state = {}")
    cell = f"data = {making}\nstate['data'] = pair = [data, data]\nleaky.look_at(\n    data,\n    True,\n)\n"

    report = notebook.check(cell + "leaky.look_at(\n    data, False)\nalias = data", "-n 18")

    (finding,) = report.findings
    assert finding.summary == f"each run leaves one {name} that no Python object holds"
    assert finding.cell_line.line == 8, report
    assert "reference taken by line 8" in str(report)
    assert "also rose" not in str(report)
    assert "taken by leaky 1.2" in finding.advice
    assert THEIRS in finding.advice
    assert notebook.check(cell).verdict == "clean"


def test_lost_reference_to_an_attribute_inside_a_function(notebook):
    notebook.ok(
        "class Batch:\n    def __init__(self): self.pixels = numpy.ones(20_000)\n"
        "def show(batch):\n    leaky.look_at(batch.pixels, False)\n    return batch, batch.pixels\n"
        "def step():\n    batch = Batch()\n    return len(show(batch))"
    )

    (finding,) = notebook.check("n = step()", "-n 18").findings

    assert finding.source_line.code == "leaky.look_at(batch.pixels, False)"


def test_library_that_made_an_array_is_not_blamed_for_losing_it(notebook):
    unnamed = notebook.check("leaky.look_at(numpy.ones(9000), False)", "-n 18")
    rare = notebook.check("for n in range(8):\n    row = numpy.ones(9000)\n    leaky.look_at(row, n != 5)", "-n 18")

    for report, line in ((unnamed, 2), (rare, 4)):
        assert report.findings[0].cell_line.line == line, report
        assert "leaky 1.2" in report.findings[0].advice
        assert "numpy" not in report.findings[0].advice


def test_cycle_through_a_class_with_no_tp_traverse(notebook):
    notebook.ok("class Model:\n    def __init__(self): self.weights = bytes(90_000)")
    cell = "model = Model()\nmodel.handle = leaky.Handle(model)\nsize = len(model.weights)"

    (finding,) = notebook.check(cell, "-n 12").findings

    assert finding.summary.startswith("each run leaves Model in a cycle through Handle")
    assert finding.cell_line.line == 3
    assert "tp_traverse" in finding.advice
    assert "leaky 1.2" in finding.advice
    assert notebook.check(cell + "\ndel model.handle").verdict == "clean"


def test_small_object_that_pins_a_large_native_one(notebook):
    notebook.ok("titles = []")
    cell = "document = leaky.Handle(None, 500_000)\ntitles.append({})"

    report = notebook.check(cell.format("leaky.Handle(document)"), "-n 18")

    (finding,) = report.findings
    assert (finding.kind, finding.path, finding.cell_line.line) == ("tensor-view", "titles[-1]", 3)
    assert finding.summary.startswith("titles keeps one Handle each run, which pins 50")
    assert "store a copy" in finding.advice
    assert "it is allocated by line 2" in str(report)
    assert notebook.check(cell.format("str(id(document))")).bytes_per_run < 1000
    (whole,) = notebook.check("titles.append(leaky.Handle(None, 500_000))", "-n 18").findings
    assert whole.advice.startswith("drop entries from titles")


@pytest.mark.parametrize("ending", ["", "raise KeyboardInterrupt"])
def test_tracing_tools_are_left_as_they_were(tmp_path, installed, ending):
    source = f"""
        {installed}
        import contextlib, tempfile, threading, tracemalloc, os, leakmagic
        tempfile.tempdir = os.getcwd()
        def state(): return tracemalloc.is_tracing(), sys.getprofile(), threading.getprofile(), os.listdir()
        def step():
            leaky.scratch(100_000, False)
            if is_traced(): {ending or "pass"}
        def check():
            before = state()
            with contextlib.suppress(KeyboardInterrupt): leakmagic.check(step, runs=18)
            print(state() == before)
        for is_traced in (sys.getprofile, tracemalloc.is_tracing): check()
        tracemalloc.start(3); early = bytes(9000); sys.setprofile(lambda *event: None); is_traced = bool
        check()
        print(tracemalloc.get_traceback_limit(), tracemalloc.get_object_traceback(early) is not None)
    """

    assert run_script(tmp_path, source) == "True\nTrue\nTrue\n3 True\n"


def test_check_at_a_debuggers_prompt_does_without_stacks(tmp_path, installed):
    pytest.importorskip("memray")
    source = f"""
        {installed}
        import leakmagic
        def prompt(frame, event, argument):
            report = leakmagic.check(lambda: leaky.scratch(100_000, False), runs=18, peak=True)
            print(report.verdict, "leave the debugger" in str(report), "not be traced" in str(report))
        sys.settrace(prompt)
        (lambda: sys.settrace(None))()
    """

    assert run_script(tmp_path, source, PYTHONMALLOC="debug").startswith("leak True True\n")


def test_a_failure_to_read_the_capture_costs_only_the_stack(tmp_path, installed):
    pytest.importorskip("memray")
    source = f"""
        {installed}
        import leakmagic
        sys.executable = "/bin/false"
        report = leakmagic.check(lambda: leaky.scratch(100_000, False), runs=18)
        print(report.findings[0].cell_line.line, str(report).endswith("the native stack."))
    """

    assert run_script(tmp_path, source) == "5 True\n"
