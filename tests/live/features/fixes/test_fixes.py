"""What a fix says that it frees, and the cell that it offers: each is followed, and measured again."""

import re
import textwrap

import pytest
from support import SHOWS_SAVED, needs_torch

from leakmagic.units import parse_bytes

PLAIN = """
import logging, os, tempfile, threading
import numpy as np
kept, others, log = [], [], logging.Logger("a")
def fail():
    data = bytes(50_000)
    raise ValueError("no")
"""
TORCH = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
x, kept, others, table, total = torch.ones(128, 64), [], [], {}, 0
rnn, h = nn.RNNCell(64, 64), torch.zeros(128, 64)
class Meter:
    total = 0
    def update(self, value, n=1):
        self.total += value * n
meter = Meter()
"""
WORKER = """
class Worker:
    def __init__(self):
        self.done, self.data = threading.Event(), bytes(50_000)
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()
    def run(self): self.done.wait(20)
    def send(self): pass
    def stop(self): self.done.set(); self.thread.join()
"""
LOSS = "out = model(x)\nloss = out.pow(2).mean()\n"
with_torch = needs_torch(SHOWS_SAVED)
mechanism = pytest.mark.mechanism


def claimed(finding):
    """What its first fix is said to free."""
    return parse_bytes(re.search(r"frees (?:only )?([\d.]+ [kMG]?B) of the", finding.advice)[1])


def cell_of(rows):
    """Lines that start with - are only in the cell, and those with + only in its fix."""
    lines = textwrap.dedent(rows).strip("\n").split("\n")
    return [
        "".join(f"{line.removeprefix(own)}\n" for line in lines if line[:1] != other) for own, other in ("-+", "+-")
    ]


def edit(rows, setup="", options="-n 6", marks=()):
    return pytest.param(setup, *cell_of(rows), options, id=cell_of(rows)[0][-45:], marks=marks)


def torch_edit(rows, setup="", options="-n 6"):
    return edit(rows, TORCH + setup, options, with_torch)


EDITS = [
    edit(
        "row = np.ones(50_000)\n-kept.append(('é', row[:8]))  # début\n+kept.append(('é', row[:8].copy()))  # début",
        marks=mechanism,
    ),
    edit("try:\n\tfail()\nexcept ValueError as error:\n-\tkept.append(error)\n+\tkept.append(str(error))"),
    edit("fd, path = tempfile.mkstemp()\nos.remove(path)\n+os.close(fd)\n\n# done", marks=mechanism),
    edit(
        LOSS + "-kept.append(loss)  # for the plot\n+kept.append(loss.item())  # for the plot\nprint(len(kept))",
        TORCH,
        marks=(with_torch, mechanism),
    ),
    torch_edit(LOSS + "loss.backward()\n-table[len(table)] = loss / 2\n+table[len(table)] = (loss / 2).item()"),
    torch_edit(LOSS + "-kept.append(loss)\n+kept.append(loss.detach())\nmean = torch.stack(kept).mean()"),
    torch_edit(LOSS + "-kept += [loss]\n+kept += [loss.detach()]\nwith torch.no_grad(): loss /= 2"),
    torch_edit(
        LOSS + "kept.append({\n-  'loss': loss,\n-  'out': out})\n+  'loss': loss.item(),\n+  'out': out.detach()})"
    ),
    torch_edit(
        LOSS + "-kept.append(loss)\n-others.append(out)\n+kept.append(loss.item())\n+others.append(out.detach())"
    ),
    torch_edit("-kept.append(model[0](x)[0])\n+kept.append(model[0](x)[0].detach().clone())"),
    torch_edit(LOSS + "loss.backward()\ntotal += loss * 2\n+total = total.detach()"),
    torch_edit(LOSS + "-total = 0.9 * total + 0.1 * loss\n+total = (0.9 * total + 0.1 * loss).detach()"),
    torch_edit(
        "for k, p in model.named_parameters():\n-    ema[k] = ema[k] + p / 9\n+    ema[k] = (ema[k] + p / 9).detach()",
        "ema = dict(model.state_dict())",
    ),
    torch_edit(
        "for k in 'ab':\n-    table[k].append(model(x).sum())\n+    table[k].append(model(x).sum().item())",
        "table = dict(a=[], b=[])",
    ),
    torch_edit("-h = rnn(x, h)\n+h = rnn(x, h).detach()"),
    torch_edit("h, n = rnn(x, h), 1\n+h = h.detach()"),
    torch_edit(
        "state = lstm(x, state)\n+state = tuple(part.detach() for part in state)",
        "lstm, state = nn.LSTMCell(64, 64), None",
    ),
    torch_edit(LOSS + "-meter.update(loss, len(x))\n+meter.update(loss.detach(), len(x))\nloss.backward()"),
    torch_edit("def step():\n-    kept.append(model(x).sum())\n+    kept.append(model(x).sum().item())\nstep()"),
    torch_edit(
        """
        +handles = []
        for layer in model:
        -    layer.register_forward_hook(lambda *_, data=bytes(9000): None)
        +    handles.append(layer.register_forward_hook(lambda *_, data=bytes(9000): None))
        out = model(x)
        +for handle in handles:
        +    handle.remove()
        out.shape
        """
    ),
    torch_edit(
        "leaf = torch.randn(4096, 3, requires_grad=True)\n(leaf.tanh() ** 2).sum().backward(create_graph=True)\n"
        "+leaf.grad = leaf.grad.detach()",
        options="-n 8",
    ),
    torch_edit(
        LOSS + "scaler.scale(loss).backward()\n-kept.append(loss)\n+kept.append(loss.item())",
        "scaler = torch.cuda.amp.GradScaler(enabled=False)",
    ),
    edit(
        "slider = ipywidgets.IntSlider(value=3)\nslider.close()\n+slider.layout.close()\n+slider.style.close()",
        "import ipywidgets",
    ),
    torch_edit(
        "total = 0\nfor step in range(500):\n-    total += model(x).sum()\n+    total += model(x).sum().detach()",
        options="--loop",
    ),
    torch_edit(
        "for step in range(60):\n-    kept.append(model(x).sum())\n+    kept.append(model(x).sum().item())",
        options="--follow",
    ),
]


@pytest.mark.parametrize(("setup", "cell", "fixed", "options"), EDITS)
def test_offered_cell_ends_the_leak(kernel, setup, cell, fixed, options):
    kernel.ok(PLAIN + setup)

    before = kernel.check(cell, options)
    assert before.findings[0].fixed_cell == fixed, before

    # A holder that the cell does not reset keeps the graph that it has, as the advice says.
    if "meter." in cell:
        kernel.ok("meter = Meter()")
    after = kernel.check(fixed, options)
    assert after.verdict in ("clean", "bounded") or after.bytes_per_run < before.bytes_per_run / 10, after


def refusal(cell, setup="", marks=()):
    return pytest.param(setup, cell, id=cell[-45:], marks=marks)


def torch_refusal(cell, setup=""):
    return refusal(cell, TORCH + setup, with_torch)


@pytest.mark.parametrize(
    ("setup", "cell"),
    [
        refusal("row = np.ones(50_000)\nkept.append(row[:8])\nrow *= 2", marks=mechanism),
        refusal("row = np.ones(50_000)\nstart = row[:8]\nkept.append(start)\nrow[0] = 2"),
        refusal("kept.append(np.ones(50_000)[:8])\nothers.append(bytes(90_000))"),
        refusal("try: fail()\nexcept ValueError as error: kept.append(error)\nwhy = kept[-1].args"),
        refusal("log.addHandler(logging.StreamHandler())"),
        # Each handler writes the line once more, so the cell's output depends on the leak.
        refusal("log.addHandler(logging.FileHandler(os.devnull))\nlog.warning('starting')"),
        refusal("worker = Worker()\nworker.send()", WORKER),
        refusal("fd, path = tempfile.mkstemp()\nos.remove(path)\nkept.append(fd)"),
        refusal(LOSS + "kept.append(loss)\nsum(kept).backward(retain_graph=True)", TORCH, (with_torch, mechanism)),
        torch_refusal(LOSS + "total += loss\nmean = total / 2\nmean.backward(retain_graph=True)"),
        torch_refusal(LOSS + "kept.append(loss)", "def finish_episode(): torch.stack(kept).sum().backward()"),
        torch_refusal(LOSS + "total += loss\nlearn(total)", "def learn(value): value.backward(retain_graph=True)"),
        torch_refusal("state = (rnn(x, state[0]), 1)", "state = (h, 1)"),
        torch_refusal("last = total.add_(model(x).sum())", "total = torch.zeros(())"),
        torch_refusal("h = rnn(x, h)\nh.sum().backward(retain_graph=True)"),
        torch_refusal(LOSS + "kept.append(loss)\nkept.append(model(x).sum())"),
        torch_refusal("model[0].register_forward_hook(lambda *_, data=bytes(9000): None)"),
    ],
)
def test_no_cell_is_offered_that_computes_something_else_or_still_leaks(kernel, setup, cell):
    kernel.ok(PLAIN + setup)

    report = kernel.check(cell, "-n 5")

    assert report.verdict == "leak", report
    assert [finding.fixed_cell for finding in report.findings] == [None] * len(report.findings), report


@with_torch
def test_detach_that_frees_little_is_not_the_fix(check):
    cell = "out = model[0](torch.ones(2000, 64))\nout.sum().backward()\nkept.append({})"

    (finding,) = check(TORCH, cell.format("out"), "-n 6").findings
    detached = check("kept.clear()", cell.format("out.detach()"), "-n 6")

    assert finding.advice.startswith("empty kept when you have used it")
    assert claimed(finding) == pytest.approx(finding.bytes_per_run, rel=0.01)
    little = re.search(r"not enough to store out.detach\(\), which frees only (.*)", finding.advice)[1]
    assert parse_bytes(little) == pytest.approx(finding.bytes_per_run - detached.bytes_per_run, rel=0.2)
    assert finding.fixed_cell is None


@with_torch
def test_weights_that_the_graphs_refer_to_change_no_figure(check):
    setup = TORCH + "deep = [[[[[[[[nn.Linear(64, 50_000)]]]]]]]]"  # so that the graph is the shorter way to them

    (finding,) = check(
        setup, "kept.append(deep[0][0][0][0][0][0][0][0](x[:1] * h[:1].requires_grad_()).exp().sum())"
    ).findings

    assert claimed(finding) == pytest.approx(finding.bytes_per_run, rel=0.01)
    assert "same memory" not in finding.advice


@with_torch
def test_state_that_holds_the_same_graph_is_named(check):
    cell = "h = rnn(x, h)\nkept.append(h.sum())"

    before = check(TORCH, cell, "-n 8")
    half_done = check("kept.clear()", cell.replace("sum()", "sum().item()"), "-n 8")

    assert "store h.sum().item(); h holds the same memory, so detach it too" in before.findings[0].advice
    assert before.findings[0].fixed_cell is None
    assert half_done.bytes_per_run > 0.9 * before.bytes_per_run


@pytest.mark.mechanism
def test_second_container_of_the_same_objects_is_named(check):
    report = check(PLAIN, "row = np.ones(9000)\nkept.append(row)\nothers.append(row)")
    alone = check("", "kept.append(np.ones(9000))\nothers.append(np.ones(9))")

    assert re.search(r"from (kept|others) .*; (?!\1)(kept|others) holds the same memory", report.findings[0].advice)
    assert claimed(report.findings[0]) == pytest.approx(72_000, rel=0.02)
    assert "same memory" not in str(alone)


@pytest.mark.mechanism
def test_cycle_that_is_one_of_two_is_not_said_to_free_all(check):
    setup = """
        class Inner:
            def __init__(self): self.me, self.data = [self], bytes(90_000)
        class Outer:
            def __init__(self): self.me, self.inner = self, Inner()
    """

    (finding,) = check(setup, "outer = Outer()").findings

    assert "frees only" in finding.advice
    assert claimed(finding) < 1000


@pytest.mark.parametrize(
    ("setup", "cell", "latest"),
    [
        ("rows = np.ones((4, 1))", "rows = np.hstack([rows, np.ones((4, 900))])", "rows[:, -n:].copy()"),
        pytest.param(
            "import torch; cache = {'k': torch.ones(2, 4, 0, 64)}",
            "cache['k'] = torch.cat([cache['k'], torch.ones(2, 4, 8, 64)], dim=2)",
            "cache['k'][:, :, -n:].clone()",
            marks=needs_torch,
        ),
        ("rows = np.ones((1, 1))", "rows = np.pad(rows, 30)", None),
    ],
)
def test_slice_is_along_the_axis_that_grew(check, setup, cell, latest):
    advice = check(PLAIN + setup, cell).findings[0].advice

    assert f"as in {latest}," in advice if latest else "-n:" not in advice


def test_advice_has_a_functions_own_name_for_its_variable(check):
    setup = "def make():\n    seen = []\n    return lambda: seen.append(bytes(9000))\nhandle = make()"

    (finding,) = check(setup, "handle()").findings

    assert finding.advice.startswith("remove entries from seen when")


@pytest.mark.mechanism
def test_periodic_store_is_not_titled_each_run(check):
    report = check(PLAIN + "n = 0", "n += 1\nif n % 3 == 0: kept += [bytes(9000), bytes(9000)]", "-n 24")

    assert [one.summary for one in report.findings] == ["kept keeps 2 bytes objects every 3 runs"], report
    assert "2 more items every 3 runs" in str(report)


def test_figure_is_closed_and_collected(kernel):
    pytest.importorskip("matplotlib")
    kernel.ok("import matplotlib; matplotlib.use('Agg'); import matplotlib.pyplot as pl")

    fixed = kernel.check("ax = pl.figure(figsize=(1, 1)).gca()\nax.plot([1, 2])", "-n 5").findings[0].fixed_cell

    assert "pl.close(ax.figure)" in fixed
    assert kernel.check(fixed, "-n 5").verdict in ("clean", "bounded")


@pytest.mark.parametrize(
    "typed",
    [
        "row = np.ones(50_000)\r\n\r\nkept.append(row[:8])\r\n",
        "\n\n  row = np.ones(50_000)\n  kept.append(row[:8])  # é\n",
        "%pwd\nété = row = np.ones(50_000); kept.append(row[:8])\n",
    ],
)
def test_leakfix_puts_the_cell_below_as_it_was_typed_and_runs_nothing(shell, capsys, typed):
    shell.run_cell(PLAIN)
    shell.run_cell_magic("leakcheck", "-n 5", typed)
    shown, runs = capsys.readouterr().out, len(shell.user_ns["kept"])

    shell.run_cell("%leakwhy\n%leakfix").raise_error()

    expected = typed.replace("\r", "").replace("[:8]", "[:8].copy()").rstrip("\n")
    assert shell.rl_next_input == f"%%leakcheck -n 5\n{expected}"
    assert len(shell.user_ns["kept"]) == runs
    assert re.search(r"\n +\d - .*row\[:8\]\).*\n +\+ .*row\[:8\]\.copy\(\)\).*\n +%leakfix", shown)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [(None, "no report yet"), ("pass", "was clean"), ("kept.append(bytes(9000))", "The fix: remove entries from kept")],
)
@pytest.mark.mechanism
def test_leakfix_says_why_it_has_no_cell(shell, check, capsys, cell, cause):
    if cell:
        check(PLAIN, cell, "-n 5")

    shell.run_cell("%leakfix")

    assert cause in capsys.readouterr().err
    assert getattr(shell, "rl_next_input", None) is None
