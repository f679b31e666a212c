"""Following real training, from a notebook. The `follow_` cases have Lightning and Trainer."""

import re

import pytest
from support import MODEL, needs_torch, run_script

import leakmagic

WIDGET = "application/vnd.jupyter.widget-view+json"
TRAINING = f"""{MODEL}
import time
def train(steps, keep, optimizers=1, accumulate=1):
    parts = list(model.parameters())
    steppers, kept = [torch.optim.Adam(parts[at::optimizers]) for at in range(optimizers)], []
    for step in range(steps):
        for _ in range(accumulate):
            loss = get_loss()
            loss.backward()
        for one in steppers:
            one.step()
            one.zero_grad()
        if keep:
            kept.append(torch.randn(5000))
    return steps
"""


@pytest.mark.mechanism
def test_cell_keeps_its_output_and_its_result_and_the_report_is_live(kernel):
    kernel.ok("def handle(seen): seen.append(bytes(5000))")

    result = kernel.ok("%%leakcheck --follow handle\nseen = []\nfor n in range(100): handle(seen)\nprint('done')\nn")

    live = [data["text/plain"] for data in result.updates]
    assert result.stdout == "done\n"
    assert re.match(r"LEAK  5.0\d kB per step \(\d+ steps so far .*\nAt this rate", live[-2])
    assert ("image/svg+xml" in result.updates[-2]["text/html"], live[-1]) == (True, "")
    assert WIDGET in result.displays[-3]
    assert "1. seen keeps one bytes each step" in result.displays[-2]["text/plain"]
    assert kernel.ok("print(_, len(seen))").stdout == "99 100\n"


def test_line_of_a_cell_that_awaits_is_a_step(kernel):
    cell = "import asyncio\nseen = []\nfor n in range(100):\n    await asyncio.sleep(0)\n    seen.append(bytes(5000))"

    report = kernel.check(cell, "--follow 5")

    assert (report.verdict, report.executions, report.findings[0].cell_line.line) == ("leak", 100, 6)


@pytest.mark.mechanism
def test_stop_leaves_the_evidence(kernel):
    kernel.ok("import time\ndef handle(): seen.append(bytes(5000)); time.sleep(0.002)\nseen = []")
    sent = []

    def interrupt(result):
        if not sent and any("stored by" in data["text/plain"] for data in result.updates):
            sent.append(kernel.interrupt())

    result = kernel.run("%%leakcheck --follow handle --export a.json\nwhile True: handle()", interrupt)

    report = leakmagic.load(kernel.folder / "a.json")
    assert (result.error, report.verdict, report.findings[0].path) == ("KeyboardInterrupt", "leak", "seen[-1]")
    assert "ended with KeyboardInterrupt" in result.displays[-1]["text/plain"]
    assert kernel.ok("import sys; print(sys.gettrace(), sys.getprofile())").stdout == "None None\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [("--follow -n 5", "does not go with -n"), ("--follow --loop", "with --loop"), ("--follow absent.py:3", "absent")],
)
def test_bad_flags_are_refused_before_the_cell_runs(shell, capsys, options, message):
    shell.run_cell(f"%%leakcheck {options}\nhas_run = True")

    assert (message in capsys.readouterr().err, "has_run" in shell.user_ns) == (True, False)


@pytest.mark.parametrize(("budget", "error"), [("0", "LeakError"), ("4kB", "LeakError"), ("6kB", None)])
def test_budget_decides_whether_it_fails(kernel, budget, error):
    kernel.ok("seen = []\ndef handle(): seen.append(bytes(5000))")

    result = kernel.run(f"%%leakcheck --follow handle --fail --max-bytes={budget} --text\nfor _ in range(30): handle()")

    assert (result.error, result.stdout.split()[0]) == (error, "LEAK")


@needs_torch("2.0")
@pytest.mark.mechanism
def test_iteration_is_one_step_with_several_optimizers_and_with_accumulation(kernel):
    kernel.ok(TRAINING)

    leak, twin = (kernel.check(f"train(60, {keep}, optimizers=2, accumulate=3)", "--follow") for keep in (True, False))

    assert (leak.executions, leak.findings[0].path) == (60, "train() → local 'kept'[-1]")
    assert leak.bytes_per_run == pytest.approx(20_000, rel=0.05)
    assert (twin.executions, twin.verdict) == (60, "clean")


@needs_torch("2.0")
@pytest.mark.parametrize(("mode", "verdict"), [("torch.enable_grad()", "inconclusive"), ("torch.no_grad()", "clean")])
def test_evaluation_that_climbs_after_healthy_training_is_not_called_clean(kernel, mode, verdict):
    kernel.ok(f"""{TRAINING}
def evaluate():
    total = 0
    for _ in range(500):
        total = total + get_loss()
        time.sleep(0.01)
""")

    report = kernel.check(f"train(30, False)\nwith {mode}: evaluate()", "--follow")

    assert (report.verdict, "name Sequential.forward as the step" in str(report)) == (verdict, verdict != "clean")


@needs_torch("2.0")
def test_leak_before_the_first_optimizer_step_is_not_forgotten(kernel):
    kernel.ok(TRAINING)

    report = kernel.check(
        "features = []\nfor _ in range(100): features.append(get_loss())\ntrain(30, False)", "--follow"
    )

    assert (report.verdict, report.executions) == ("clean", 30)
    assert re.search(r"Before that, features\[-1\].* grew by 1\d\d kB for each of 10\d steps", str(report)), report


@needs_torch
def test_weights_and_random_state_are_those_of_a_plain_run(tmp_path):
    source = f"""{TRAINING}
import contextlib, copy, random, numpy, leakmagic
model.insert(1, nn.Dropout()) if hasattr(model, "insert") else None
start = copy.deepcopy(model.state_dict())
def outcome(context):
    model.load_state_dict(start)
    torch.manual_seed(1), random.seed(1), numpy.random.seed(1)
    with context:
        train(100, True)
    states = [one.detach().numpy().tobytes() for one in (*model.parameters(), torch.get_rng_state())]
    return states, random.random(), numpy.random.rand()
job = leakmagic.follow(export="a.html")
print(outcome(contextlib.nullcontext()) == outcome(job), job.report.findings[0].source_line.code)
"""
    assert run_script(tmp_path, source) == "True kept.append(torch.randn(5000))\n"


@needs_torch("2.6")
def test_compiled_model_is_followed_and_traced_with_no_new_graph(tmp_path):
    source = f"""{TRAINING}
import leakmagic
graphs = []
model = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(1) or graph.forward)
with leakmagic.follow() as job:
    train(60, True)
train(2, False)
print(len(graphs), job.report.executions, job.report.findings[0].source_line.code)
"""
    assert run_script(tmp_path, source) == "1 60 kept.append(torch.randn(5000))\n"
