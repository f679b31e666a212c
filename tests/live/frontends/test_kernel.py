"""The magic as a notebook user meets it."""

import pytest
from support import MODEL, PNG_SIGNATURE, needs_torch, wait_until

import leakmagic

WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.mark.mechanism
@needs_torch
def test_stored_loss_is_explained_and_drawn(kernel):
    kernel.ok(MODEL + "history = []")

    result = kernel.ok(
        "%%leakcheck --export a.json --export a.png --export a.dot\nloss = get_loss()\nhistory.append(loss)"
    )

    report = leakmagic.load(kernel.folder / "a.json")
    (finding,) = report.findings
    assert (report.verdict, finding.kind, finding.path) == ("leak", "autograd-graph", "history[-1].grad_fn")
    assert (finding.cell_line.line, finding.cell_line.code) == (3, "history.append(loss)")
    saved = 4 * 128 * (64 + 128 + 10) + 8 * 128  # the input, the activation, the log-probabilities, the targets
    assert saved < report.bytes_per_run < saved + 10_000
    assert report.executions <= 60
    dot = (kernel.folder / "a.dot").read_text()
    assert all(name in dot for name in ("history", "NllLossBackward0", "ReluBackward0"))
    shows_saved = kernel.ok("print(hasattr(torch._C._autograd.SavedTensor, 'data'))").stdout == "True\n"
    assert ("float32[128, 128]" in dot) == shows_saved
    assert (kernel.folder / "a.png").read_bytes().startswith(PNG_SIGNATURE)
    assert WIDGET in result.displays[-2]
    assert result.displays[-1]["text/plain"].startswith("LEAK")


@pytest.mark.mechanism
@needs_torch
def test_loss_values_in_a_bounded_deque_are_no_leak(kernel):
    kernel.ok(MODEL + "from collections import deque\nhistory = deque(maxlen=100)")

    assert kernel.check("history.append(get_loss().item())").verdict == "bounded"


def test_pass_is_clean_twenty_times_in_a_row(kernel):
    shown = [kernel.ok("%%leakcheck\npass").displays[-1]["text/plain"] for _ in range(20)]

    assert [text.split()[0] for text in shown] == ["CLEAN"] * 20, shown


@pytest.mark.mechanism
def test_output_is_shown_once_and_stays_out_of_the_history(kernel):
    kernel.ok("import logging, sys; logging.basicConfig(format='%(message)s'); runs = 0")
    cell = "runs += 1\nprint('out', runs)\nlogging.warning('err')\n!echo shell\n%pwd\ndisplay('shown')\nruns * 100"

    result = kernel.ok(f"%%leakcheck -q -n 4\n{cell}")

    assert result.stdout.split() == ["out", "1", "shell"]
    assert result.stderr == "err\n"
    assert [data["text/plain"] for data in result.displays] == ["'shown'", "100"]
    assert kernel.ok("print(runs, Out, repr(_))").stdout == "6 {} ''\n"


@pytest.mark.versions
def test_semicolon_hides_the_last_value(kernel):
    assert kernel.ok("%%leakcheck -q -n 3\n('é' * 2) ; # no output").displays == []


@pytest.mark.versions
def test_inline_plot_is_shown_once_and_closed_each_run(kernel):
    pytest.importorskip("matplotlib")
    kernel.ok("%matplotlib inline\nimport matplotlib.pyplot as plt")

    result = kernel.ok("%%leakcheck -q -n 5 -o report\nplt.figure(figsize=(1, 1))\nplt.plot([1, 2]);")

    assert ["image/png" in data for data in result.displays] == [True]
    assert kernel.ok("print(report.verdict == 'leak', plt.get_fignums())").stdout == "False []\n"


@pytest.mark.mechanism
def test_top_level_await(kernel):
    kernel.ok("import asyncio\nkept = []\nasync def store():\n    await asyncio.sleep(0)\n    kept.append(bytes(5000))")

    finding = kernel.check("await asyncio.sleep(0)\nawait asyncio.gather(store())", "-n 8").findings[0]

    assert (finding.path, finding.cell_line.line, finding.source_line.code) == (
        "kept[-1]",
        3,
        "kept.append(bytes(5000))",
    )


@pytest.mark.mechanism
def test_progress_shows_from_the_first_run_and_is_then_removed(kernel):
    result = kernel.ok("%%leakcheck -n 3 --text\ndisplay('ran')\nimport simulated_clock; simulated_clock.sleep(0.6)")

    assert [data["text/plain"] for data in result.displays] == ["leakcheck: run 1 of 5", "'ran'"]
    assert result.updates[0]["text/plain"].startswith("leakcheck: ")
    assert result.updates[-1]["text/plain"] == ""
    assert result.stdout.startswith("CLEAN")


@pytest.mark.mechanism
@pytest.mark.parametrize("wait", ["", "await asyncio.sleep(0)"])
def test_error_shows_only_the_cells_frames_after_a_partial_report(kernel, wait):
    kernel.ok("import asyncio\nleft = [1, 2, 3, 4]")

    result = kernel.run(f"%%leakcheck --text --export partial.json\n\n{wait}\nleft.pop()")

    assert result.error == "IndexError"
    assert "----> 4 left.pop()" in result.traceback
    assert "leakmagic" not in result.traceback
    assert "run_cell_magic" not in result.traceback
    assert result.stdout.startswith("INCONCLUSIVE  the cell raised IndexError in run 5")
    partial = leakmagic.load(kernel.folder / "partial.json")
    assert (partial.verdict, partial.executions, partial.bytes_per_run) == ("inconclusive", 5, None)
    assert "----> 1 1 / 0" in kernel.run("1 / 0").traceback


@pytest.mark.versions
def test_syntax_error_has_the_cells_line_number(kernel):
    result = kernel.run("%%leakcheck\nx = 1\ny = = 2")

    assert result.error == "SyntaxError"
    assert "line 3" in result.traceback or ":3" in result.traceback
    assert "leakmagic" not in result.traceback


WAITING = """
import asyncio, os, time
def announce():
    print('started', flush=True)
    os.mkdir('waiting')
def wait():
    announce()
    while True: time.sleep(0.05)
def wait_once():
    get_ipython().events.unregister('post_execute', wait_once)
    wait()
"""


@pytest.mark.mechanism
@pytest.mark.parametrize(
    ("cell", "errors"),
    [
        ("wait()", ["KeyboardInterrupt"]),
        ("get_ipython().events.register('post_execute', wait_once)", ["KeyboardInterrupt"]),  # as when a plot is drawn
        (
            "announce()\nwhile True: await asyncio.sleep(0.05)",
            ["CancelledError", "KeyboardInterrupt"],
        ),
    ],
)
def test_interrupt_gives_a_partial_report(kernel, cell, errors):
    def interrupt_once(result):
        if result.stdout == "started\n":
            result.stdout = ""
            wait_until((kernel.folder / "waiting").exists)  # so that the interrupt does not come inside `print`
            kernel.interrupt()

    kernel.ok(WAITING)

    result = kernel.run(f"%%leakcheck --text\n{cell}", interrupt_once)

    assert result.error in errors
    assert result.stdout.startswith("INCONCLUSIVE  interrupted at run 1")


@pytest.mark.versions
def test_stop_iteration_is_the_cells_own_error(kernel):
    kernel.ok("batches = iter(range(3))")

    result = kernel.run("%%leakcheck --text\nbatch = next(batches)")

    assert result.error == "StopIteration"
    assert result.stdout.startswith("INCONCLUSIVE  the cell raised StopIteration in run 4")
    assert "----> 2 batch = next(batches)" in result.traceback
    assert "leakmagic" not in result.traceback


@pytest.mark.versions
def test_function_from_another_cell_is_named_by_its_prompt(kernel):
    kernel.ok("kept = []\ndef store():\n    kept.append(bytes(5000))")

    deeper = kernel.check("store()", "-n 5").findings[0].source_line

    assert (deeper.file, deeper.line) == ("In[2]", 3)


@pytest.mark.mechanism
def test_fail_raises_on_a_leak_only(kernel):
    kernel.ok("kept = []")

    assert kernel.run("%%leakcheck --fail -q -n 5\nkept.append([])").error == "LeakError"
    assert kernel.run("%%leakcheck --fail -q -n 5\nkept = [[]]").error is None


def test_repeated_checks_of_a_cell_leave_one_panel(kernel):
    kernel.ok("import ipywidgets.widgets.widget as registry\nkept = []")
    count = "print(len(getattr(registry, '_instances', None) or registry.Widget.widgets))"
    cell = "%%leakcheck -n 4 -w 0\nkept.append(bytes(2000))"
    kernel.ok(cell)
    after_one = kernel.ok(count).stdout

    for _ in range(49):
        kernel.ok(cell)

    assert kernel.ok(count).stdout == after_one
