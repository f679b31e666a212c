import ast
import inspect
import textwrap

import pytest
from IPython.core.error import UsageError
from support import needs_torch

from leakmagic.steps.loop_choice import chosen_loop

LEAK = "kept.append(bytes(50_000))"


def notes(report):
    return " ".join(report.to_dict()["notes"])


@pytest.mark.parametrize(
    ("cell", "line"),
    [
        (f"for i in range(10**6):\n    {LEAK}", 3),
        (f"while True:\n    {LEAK}", 3),
        (f"for i in range(10**6): {LEAK}", 2),
        (f"for epoch in range(10**6):\n    for i in range(3):\n        x = i\n        {LEAK}", 5),
        (f"for i in range(10**6):\n    {LEAK}\n    if i % 2:\n        continue\n    if i < 0:\n        break", 3),
        (f"for i in range(10**6):\n    try:\n        {LEAK}\n    except Exception:\n        pass", 4),
        ("for i in range(10**6):\n    (kept\n        .append(bytes(50_000)))", 4),
    ],
)
@pytest.mark.mechanism
def test_each_iteration_is_a_run(shell, check, cell, line):
    report = check("kept = []", f"{cell}\nafter = True", "--loop")

    assert (report.verdict, report.findings[0].path, report.findings[0].cell_line.line) == ("leak", "kept[-1]", line)
    assert report.bytes_per_run == pytest.approx(50_000, rel=0.01)
    assert len(shell.user_ns["kept"]) == report.executions <= 60
    assert "after" not in shell.user_ns
    assert "code after it did not run" in notes(report)


@pytest.mark.mechanism
def test_loop_that_keeps_nothing_is_clean(check):
    assert check("", "for i in range(10**6):\n    batch = bytes(50_000)", "--loop").verdict == "clean"


def test_stopping_runs_finally_and_exit_and_leaves_no_name(shell, check):
    setup = "import contextlib; log = []; stack = contextlib.ExitStack(); stack.callback(log.append, 'exit');"
    cell = "try:\n    with stack:\n        for i in range(99):\n            pass\nfinally:\n    log.append('finally')"
    shell.run_cell(setup)
    before = set(shell.user_ns)

    check("", cell, "--loop -n 4")

    assert shell.user_ns["log"] == ["exit", "finally"]
    assert {name for name in set(shell.user_ns) - before if not name.startswith("_i")} == {"i"}


def test_a_bare_except_around_the_loop_cannot_keep_the_check_going(check):
    cell = f"for epoch in range(3):\n    try:\n        for i in range(99):\n            {LEAK}\n    except: pass"

    assert check("kept = []", cell, "--loop 4 -n 5").executions == 7


NESTED = """
for epoch in range(10**6):
    a = b = c = 1
    a += 1
    for i in range(5):
        {}
"""


@pytest.mark.parametrize(("body", "options", "line"), [("pass", "", 2), ("loss.backward()", "", 5), ("pass", "5", 5)])
def test_report_names_the_loop_it_chose(check, body, options, line):
    report = check("class loss: backward = int", NESTED.format(body), f"-n 3 --loop {options}")

    assert f"loop on line {line}: for" in notes(report)


@pytest.mark.parametrize(
    ("options", "cell", "cause"),
    [
        ("--loop", "x = [i for i in range(9)]", "has none"),
        ("--loop 2", "for i in range(9): pass", "no loop starts on line 2; loops start on: 3"),
        ("--loop 0", "for i in range(9): pass", "no loop starts on line 0"),
        ("--loop", "@numba.njit\ndef f():\n    for i in range(9): pass\nf()", "inside a compiled function"),
    ],
)
def test_cell_with_no_such_loop_is_refused_before_it_runs(shell, options, cell, cause):
    with pytest.raises(UsageError, match=cause):
        shell.run_cell_magic("leakcheck", options, f"ran = True\n{cell}")

    assert "ran" not in shell.user_ns


@pytest.mark.parametrize("iterations", [0, 4])
@pytest.mark.mechanism
def test_loop_that_ends_too_soon_is_inconclusive(check, iterations):
    report = check("kept = []", f"for i in range({iterations}):\n    {LEAK}", "--loop")

    assert report.verdict == "inconclusive"
    assert f"the loop ended after {iterations} iterations" in str(report)


def test_short_loop_that_was_long_enough_is_explained(shell, check):
    report = check("kept = []", f"for i in range(15):\n    {LEAK}\nafter = True", "--loop")

    assert (report.verdict, report.findings[0].cell_line.line, shell.user_ns["after"]) == ("leak", 3, True)


@pytest.mark.parametrize("iterations", [25, 10**6])
def test_growth_that_stops_is_not_reported_as_a_leak(check, iterations):
    report = check("kept = []", f"for i in range({iterations}):\n    if i < 12: kept.append(i / 7)", "--loop")

    assert (report.verdict, report.findings) == ("clean", ())


IN_FUNCTION = "def train():\n    kept = []\n    for i in range({}):\n        {}\ntrain()"
IN_METHOD = f"""
class Trainer:
    def fit(self, kept):
        for i in range(10**6):
            {LEAK}
Trainer().fit([])
"""
IN_NESTED = f"""
def main():
    def epoch(kept):
        for i in range(10**6):
            {LEAK}
    epoch([])
main()
"""
REBOUND = "def train():\n    kept = b''\n    for i in range(10**6):\n        kept += bytes(50_000)\ntrain()"


@pytest.mark.parametrize(
    ("cell", "path"),
    [
        (IN_FUNCTION.format(10**6, LEAK), "train() → local 'kept'[-1]"),
        (IN_FUNCTION.format(15, LEAK), "train() → local 'kept'[-1]"),
        (IN_METHOD, "fit() → local 'kept'[-1]"),
        (IN_NESTED, "epoch() → local 'kept'[-1]"),
        (REBOUND, "train() → local 'kept'"),
    ],
)
def test_local_of_the_function_that_has_the_loop_is_a_holder(check, cell, path):
    report = check("", cell, "--loop")

    assert (report.verdict, report.findings[0].path, report.findings[0].source_line.line) == ("leak", path, 5)
    assert report.bytes_per_run == pytest.approx(50_000, rel=0.01)


def test_function_whose_loop_keeps_nothing_is_clean(check):
    report = check("", IN_FUNCTION.format(10**6, "kept = [bytes(50_000)]"), "--loop")

    assert report.verdict == "clean", str(report)


DEFINES = """
def outer(n):
    @functools.cache
    def inner():
        "Counts."
        total = 0
        for i in range(n):
            total += 1
        return total
    return inner
made = outer({})
made()
"""


@pytest.mark.parametrize("iterations", [4, 999])
def test_functions_are_ordinary_after_the_check(shell, check, iterations):
    check("import functools", DEFINES.format(iterations), "--loop -n 4")
    made, outer = shell.user_ns["made"], shell.user_ns["outer"]

    assert (made(), outer(500)(), made.__doc__) == (iterations, 500, "Counts.")
    for function in (inspect.unwrap(made), outer, inspect.unwrap(outer(1))):
        assert not any(type(constant).__name__ == "Ticker" for constant in function.__code__.co_consts)


def test_iterations_on_another_thread_are_not_runs_and_are_not_stopped(shell, check):
    cell = """
    def count(n, in_thread):
        for i in range(n):
            if in_thread:
                done.append(pool.submit(count, 50, False).result())
        return n
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        count(99, True)
    """

    report = check("import concurrent.futures; done = []", cell, "--loop -n 4")

    assert shell.user_ns["done"] == [50] * report.executions == [50] * 6


EARLIER = """
import functools
def learn(loss): loss.backward()
def step(): learn(None)
@functools.wraps(step)
def wrapped(): pass
def idle(): idle()
class Agent:
    def update(self): self.learn()
    def learn(self): self.loss.backward()
agent = Agent()
"""
EPOCHS = "for epoch in epochs:\n    a = 1\n    b = 2\n    for batch in data:  # batches\n        {}\n"


@pytest.mark.parametrize(
    ("cell", "comment"),
    [
        (EPOCHS.format("step()"), "batches"),
        (EPOCHS.format("wrapped()"), "batches"),
        (EPOCHS.format("agent.update()"), "batches"),
        (EPOCHS.format("idle()"), "epochs"),
        (EPOCHS.format("optimizer.step()"), "epochs"),
        ("def step(): pass\n" + EPOCHS.format("step()"), "epochs"),
        ("def one(): two()\ndef two(): loss.backward()\n" + EPOCHS.format("one()"), "batches"),
        ("class A:\n    def go(self): loss.backward()\n" + EPOCHS.format("a.go()"), "batches"),
        (f"def fit():\n{textwrap.indent(EPOCHS.format('step()'), '  ')}fit()", "batches"),
        ("def run():\n    for x in data: step()  # batches\nfor epoch in epochs:\n    run()\n    a = 1", "batches"),
        ("def unused():\n    for x in data: step()\nfor epoch in epochs: pass", "epochs"),
        ("def log():\n    for x in data: a; b; c\nfor epoch in epochs: log()", "epochs"),
        ("def again():\n    for x in data: again(); step()  # batches\nagain()", "batches"),
        ("@torch.compile\ndef run():\n    for x in data: step()\nfor epoch in epochs: run()", "epochs"),
    ],
)
def test_default_loop_follows_calls_to_backward(cell, comment):
    namespace = {}
    exec(compile(EARLIER, "earlier.py", "exec"), namespace)

    assert comment in cell.splitlines()[chosen_loop(ast.parse(cell), None, namespace) - 1]


@pytest.mark.mechanism
def test_cell_that_climbs_only_inside_gets_a_hint(check):
    climbs = check("", f"kept = []\nfor i in range(200):\n    {LEAK}", "-n 4")
    flat = check("", "for i in range(200):\n    kept = [bytes(50_000)]", "-n 4")

    assert (climbs.verdict, flat.verdict) == ("clean", "clean")
    assert "line 3" in notes(climbs)
    assert "--loop" in notes(climbs)
    assert "--loop" not in notes(flat)


@needs_torch
def test_training_loop_with_workers_and_a_progress_bar(kernel):
    pytest.importorskip("tqdm")
    kernel.ok("""
import torch
from tqdm import tqdm
model, history = torch.nn.Linear(64, 1), []
loader = torch.utils.data.DataLoader(torch.randn(8000, 64), batch_size=32, num_workers=1)
""")
    cell = """for epoch in range(5):
    for x in tqdm(loader):
        loss = model(x).sum()
        loss.backward(retain_graph=True)
        {}
"""

    leaky = kernel.check(cell.format("history.append(loss)"), "--loop")
    healthy = kernel.check(cell.format("last = loss.item()"), "--loop")

    assert (leaky.verdict, leaky.findings[0].path, leaky.findings[0].cell_line.line) == (
        "leak",
        "history[-1].grad_fn",
        6,
    )
    assert healthy.verdict in ("clean", "bounded"), healthy


@needs_torch("2.1")
@pytest.mark.compiles
def test_loop_in_a_function_that_is_compiled_later(check):
    cell = "def f(x):\n    for i in range(50):\n        kept.append(x.sin())\ntorch.compile(f, backend='eager')(x)"

    assert check("import torch; kept, x = [], torch.ones(10_000)", cell, "--loop -n 6").verdict == "leak"


def test_function_can_be_pickled_during_and_after_the_check(shell, check):
    cloudpickle = pytest.importorskip("cloudpickle")
    cell = "def f(n):\n    for i in range(n): pass\n    return n\nearly = cloudpickle.dumps(f)\nf(99)"

    check("import cloudpickle", cell, "--loop -n 3")

    assert cloudpickle.loads(shell.user_ns["early"])(99) == 99
    assert b"leakmagic" not in cloudpickle.dumps(shell.user_ns["f"].__code__)


def test_what_the_kernel_keeps_of_a_loops_output_is_no_leak(kernel):
    cell = "for i in range(10**6):\n    print('step', i, flush=True)\n    display({'step': i})"

    assert kernel.check(cell, "--loop").verdict == "clean"


@pytest.mark.parametrize(
    ("loop", "verdict"),
    [("get_ipython().kernel.iopub_thread.io_loop.asyncio_loop", "clean"), ("asyncio.get_running_loop()", "leak")],
)
def test_timers_count_only_on_the_loop_that_runs_the_cells(kernel, loop, verdict):
    kernel.ok("import asyncio")

    assert kernel.check(f"{loop}.call_later(3600, int);", "-n 12").verdict == verdict


def test_async_loop(kernel):
    kernel.ok(
        "import asyncio\nkept = []\nasync def items():\n    while True:\n        await asyncio.sleep(0)\n        yield"
    )

    assert kernel.check(f"async for _item in items():\n    {LEAK}", "--loop -n 8").findings[0].cell_line.line == 3
