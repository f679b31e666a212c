"""%leakwhy's statements, run as printed and in order."""

import gc
import json
import random
import re
import weakref
from itertools import cycle

import pytest
from support import needs_torch

from leakmagic.frontends.ipython.leakwhy import largest_holders, why_alive
from leakmagic.units import parse_bytes

BLOBS = """
import weakref
class Blob(bytearray):
    def __repr__(self): return 'blob'
probes = []
def blob(megabytes=1):
    probes.append(weakref.ref(made := Blob(megabytes * 1_000_000)))
    return made
def alive():
    return sum(len(probe() or b"") for probe in probes)
"""


@pytest.fixture
def run(shell):
    """Runs a cell as a kernel does. Only the statements collect."""
    shell.run_cell(BLOBS, store_history=True)
    gc.collect()
    gc.disable()
    yield lambda cell: shell.run_cell(cell, store_history=True).success
    gc.enable()


def random_cells(seed):
    """Lists that share data and hold each other, under names, results, closures, classes and an error."""
    pick = random.Random(seed)
    count = pick.randint(3, 8)
    yield f"parts = [[blob(n % 3 + 1)] for n in range({count})]"
    for _ in range(pick.randint(0, count + 2)):
        yield f"parts[{pick.randrange(count)}].append(parts[{pick.randrange(count)}])"
    holders = [
        "name{0} = parts[{1}]",
        "name{0} = {{'key': parts[{1}]}}",
        "name{0} = (lambda held: lambda: held)(parts[{1}])",
        "class Class{0}: held = parts[{1}]\nname{0} = Class{0}()",
        "globals()['odd name {0}'] = parts[{1}]",
        "parts[{1}]",
        "name{0} = [parts[{1}]]\nname{0}",
        "_ = parts[{1}]",
        "def fail(held): [held.nope for n in 'a']\nfail(parts[{1}])",
    ]
    for number in range(pick.randint(2, 7)):
        yield pick.choice(holders).format(number, pick.randrange(count))
    yield "root = parts[0]; del parts"


def said(pattern, holding):
    found = re.search(pattern + r"([\d.]+ [kM]?B)", holding.detail)
    return parse_bytes(found[1]) if found else 0


@pytest.mark.parametrize("seed", range(12))
def test_each_row_frees_what_it_says(shell, run, seed):
    for cell in random_cells(seed):
        run(cell)
    run("__import__('gc').collect();")
    alive = shell.user_ns["alive"]

    for row in largest_holders(shell).holdings:
        before = alive()
        assert run(row.release), row
        assert before - alive() == pytest.approx(said("^", row) * bool(row.release), abs=200_000), row

    assert alive() == 0


@pytest.mark.parametrize("seed", range(20, 28))
def test_all_the_memory_under_an_object_is_freed(shell, run, seed):
    for cell in random_cells(seed):
        run(cell)
    run("""
def under(start):
    found = [start]
    for part in found:
        found += [one for one in part[1:] if not any(one is known for known in found)]
    return [weakref.ref(part[0]) for part in found]
wanted, bystander = under(root), blob()""")
    probes = shell.user_ns["wanted"]

    for row in why_alive(shell, "root").holdings:
        before = sum(len(probe() or b"") for probe in probes)
        assert run(row.release), row
        after = sum(len(probe() or b"") for probe in probes)
        assert before - after >= said("frees ", row) - 200_000, row

    assert [probe() is None for probe in probes] == [True] * len(probes)
    assert "bystander" in shell.user_ns


@pytest.mark.mechanism
def test_name_is_deleted_once_and_a_later_row_says_what_it_needs(shell, run):
    run("weights = blob(3); model, optimizer = [weights], [weights, blob(5)]; del weights")

    # What libraries hold in this process has rows too, with no statement.
    rows = {number: row for number, row in enumerate(largest_holders(shell).holdings, 1) if row.release}

    assert [(row.path, row.detail.split(";")[0], row.release) for row in rows.values()] == [
        ("optimizer", "5 MB", "del optimizer"),
        ("model, optimizer", f"3 MB after row {min(rows)}", "del model"),
    ]


@pytest.mark.mechanism
def test_garbage_is_shown_and_not_collected(shell, run):
    assert not any("garbage" in row.path for row in largest_holders(shell).holdings)
    run("ring = [blob(9)]; ring.append(ring); del ring; gc = 'mine'")

    answer = why_alive(shell, "ring[0]")

    (row,) = [row for row in answer.holdings if row.release]
    assert answer.title.startswith("ring is not defined")
    assert row.path.startswith("garbage")
    assert said("^", row) == pytest.approx(shell.user_ns["alive"](), abs=300_000)
    assert run(row.release)
    assert (shell.user_ns["alive"](), shell.user_ns["gc"]) == (0, "mine")


def test_garbage_weighs_no_more_for_all_the_live_objects_that_the_walk_passes_over(shell, run):
    run("""
import ctypes
Message = type("Message", (), {"__module__": "ipykernel.test"})
held = [Message()]; held[0].parts = [[] for _ in range(100_000)]
ctypes.pythonapi.Py_IncRef(ctypes.py_object(held)); address = id(held); del held
ring = [blob(9)]; ring.append(ring); del ring""")

    rows = largest_holders(shell).holdings
    run("ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address));")

    assert [said("^", row) for row in rows if "garbage" in row.path] == [pytest.approx(9_000_000, abs=300_000)]


NESTED_MESSAGES = """
import ctypes
Message = type("Message", (), {{"__module__": "ipykernel.test"}})
Ours = type("Ours", (), {{"__module__": "leakmagic.test"}})
def wrapped(cls, held):
    outer = cls(); outer.parts = [held]
    return outer
held = [blob(9)]
for cls in {}:
    held = [wrapped(cls, held)]
"""
NESTINGS = ["[Message]", "[Message] * 3", "[Ours, Message, Ours]"]


@pytest.mark.parametrize("classes", NESTINGS)
def test_what_c_code_holds_through_the_kernels_own_classes_is_no_garbage(shell, run, classes):
    run(NESTED_MESSAGES.format(classes))
    run("ctypes.pythonapi.Py_IncRef(ctypes.py_object(held)); address = id(held); del held")

    rows = largest_holders(shell).holdings

    run("ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address));")
    assert [row.path for row in rows if row.release] == []
    assert shell.user_ns["alive"]() == 0


@pytest.mark.parametrize("classes", NESTINGS)
def test_what_a_lost_cycle_holds_through_the_kernels_own_classes_is_garbage(shell, run, classes):
    run(NESTED_MESSAGES.format(classes))
    run("held.append(held); del held")

    (row,) = [row for row in largest_holders(shell).holdings if row.release]

    assert said("^", row) == pytest.approx(9_000_000, abs=20_000)
    assert run(row.release)
    assert shell.user_ns["alive"]() == 0


def test_statements_cover_the_paths_that_are_not_listed(shell, run):
    run("data = blob(); globals().update({f'name{n}': [data] for n in range(30)})")

    rows = why_alive(shell, "data").holdings

    assert rows[-1].path == "and 11 more paths"
    assert run("\n".join(row.release for row in rows))
    assert shell.user_ns["alive"]() == 0


def test_variables_of_a_script_that_was_run(shell, run, tmp_path):
    (tmp_path / "job.py").write_text("data = get_ipython().user_ns['blob'](); alias = [data]")
    assert run("%run job.py")
    run("del alias")

    assert run("\n".join(row.release for row in why_alive(shell, "data").holdings))
    assert shell.user_ns["alive"]() == 0


def test_cycle_that_the_collector_cannot_see_is_not_promised(shell, run):
    run("import numpy as np; ring, plain = np.empty(2, object), np.empty(2, object)")
    run("ring[0], ring[1], plain[0] = ring, blob(2), blob(1)")

    details = {row.path: row.detail for row in largest_holders(shell).holdings}

    assert "2 MB may stay" in details["ring"]
    assert "may stay" not in details["plain"]
    run("ring[0] = None")


@pytest.mark.parametrize(
    ("cell", "part"),
    [
        ("class Net: pass\nnet = Net(); net.weight = blob(4); net.cache = [blob() for n in range(20)]", "net.cache"),
        ("net = {'weight': blob(4), 'a': [blob() for n in range(9)], 'b': [blob() for n in range(8)]}", "net['a']"),
        ("net = {'parts': [blob(9), blob()]}", "net['parts'][0]"),
        ("net = [blob() for n in range(20)]", "list, 20 items, 20 MB"),
    ],
)
def test_largest_part_is_weighed_with_what_it_holds(shell, run, cell, part):
    run(cell)

    assert next(row for row in largest_holders(shell).holdings if "net" in row.path).detail.endswith(f" {part}")


def test_one_smaller_holder_is_counted_in_the_singular(kernel):
    kernel.ok("globals().update({f'name{n}': bytes(1_000_000) for n in range(13)})")

    assert kernel.ok("%leakwhy").displays[0]["text/plain"].endswith("1 MB more, in 1 smaller holder.")


def release(kernel, expression=""):
    """Runs the exported statements, each line as a cell. Gives the rows."""
    kernel.ok(f"%leakwhy {expression}")
    kernel.ok("%leakexport why.json")
    rows = json.loads((kernel.folder / "why.json").read_text("utf-8"))["holdings"]
    for line in (line for row in rows for line in row["release"].splitlines()):
        result = kernel.ok(line)
        assert (result.stdout, result.displays) == ("", [])
    return rows


FAILURES = [
    "def f():\n    data = blob()\n    def inner(): return data.nope()\n    inner()\nf()",
    "def f():\n    data = blob()\n    return [len(data) / n for n in (1, 0)]\nf()",
    "def f():\n    data = blob()\n    return sum(len(data) / n for n in (1, 0))\nf()",
    "def hook(data): return lambda: len(data) / 0\nhook(blob())()",
    "blob().nope",
    "raise KeyError(type('Key', (), {'data': blob()})())",
    "def f(data): 1 / 0\ntry: f(blob())\nexcept Exception: raise ValueError from None",
    "def f(data): 1 / 0\ntry: f(blob())\nexcept Exception as error: kept = error; raise ValueError from error",
    "async def f(data): 1 / 0\nawait f(blob())",
    "def f(data): eval('1 +')\nf(blob())",
]


def test_what_a_failed_cell_holds_is_freed(kernel):
    kernel.ok(BLOBS + "import gc; gc.disable()")
    for cell, expression in zip(FAILURES, cycle(["", "probes[-1]()"])):
        assert kernel.run(cell).error
        assert kernel.ok("print(alive())").stdout == "1000000\n", cell

        rows = release(kernel, expression)

        assert kernel.ok("print(alive())").stdout == "0\n", (cell, rows)
    assert kernel.run("1 / 0").error == "ZeroDivisionError"


def test_results_are_freed_wherever_ipython_keeps_them(kernel):
    kernel.ok(BLOBS)
    for then in (
        "",
        "named = _",
        "Out.clear()",
        "del globals()[f'_{max(Out)}']",
        "for _ in 'a': pass",
        "%reset -f out",
    ):
        for cell in ("blob()", "[blob()]", then):
            kernel.ok(cell)

        rows = release(kernel)

        assert kernel.ok("print(alive(), '_held' in globals())").stdout == "0 False\n", (then, rows)


@pytest.mark.versions
@pytest.mark.parametrize(
    "cells",
    [
        ["blob()"],
        ["blob()", "Out.clear(); del globals()[max(filter(re.compile(r'_\\d+').fullmatch, globals()))]"],
        ["blob()", "%reset -f out"],
        ["_ = blob()"],
        ["__ = blob()"],
        ["_ = named = blob()"],
        ["_ = globals()['odd name'] = blob()"],
        ["_ = blob()", "_"],
    ],
    ids="; ".join,
)
def test_statements_spare_a_result_that_is_shown_before_they_run(shell, run, cells):
    for cell in ("import re; bystander = [0]", *cells):
        assert run(cell)
    statements = "\n".join(row.release for row in largest_holders(shell).holdings)

    run("bystander")

    assert not re.search(r"\b_{1,3}\b", statements)
    assert run(statements)
    assert (shell.user_ns["alive"](), shell.user_ns["bystander"]) == (0, [0])


def test_forgetting_spares_the_value_that_has_taken_the_name(shell, run):
    run("_ = blob()")
    (statement,) = [row.release for row in largest_holders(shell).holdings if row.release]
    run("_ = 'mine'")

    assert run(statement)
    assert shell.user_ns["_"] == "mine"


@pytest.mark.parametrize("words", ["", "_", "0x1 0x2"])
def test_forgetting_needs_one_address(run, capsys, words):
    assert not run(f"%leakwhy --forget {words}")
    assert "--forget takes one address" in capsys.readouterr().err


TRAINED = """
model = torch.nn.Sequential(torch.nn.Linear(500, 500), torch.nn.BatchNorm1d(500), torch.nn.Linear(500, 10))
model[0].register_forward_hook(lambda module, inputs, output, kept=model: None)
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
loss = model(batch).sum(); loss.backward(); optimizer.step()
out, bias = model(batch), model[2].bias.detach()
probes = [weakref.ref(tensor.untyped_storage()) for tensor in model.state_dict().values()]
model
"""


@needs_torch("2.2")
def test_weights_are_freed_by_asking_about_the_model(kernel):
    kernel.ok("import gc, torch, weakref; gc.disable(); batch = torch.ones(1, 500).expand(8, 500)")
    for before in ("", "del model"):
        kernel.ok(TRAINED)
        kernel.ok(before)

        rows = release(kernel, "model")

        # A deleted name gets the list of what is large, and the bias is not.
        assert kernel.ok("print(sum(probe() is not None for probe in probes))").stdout == f"{int(bool(before))}\n", rows


@needs_torch
@pytest.mark.parametrize("expression", ["", "values", "tensor"])
def test_tensor_keeps_the_array_that_it_is_made_from(shell, run, expression):
    run("import numpy, torch; values = numpy.ones(500_000); tensor = torch.from_numpy(values[1:]); other = values + 1")
    probe = weakref.ref(shell.user_ns["values"])

    rows = (why_alive(shell, expression) if expression else largest_holders(shell)).holdings

    assert run("\n".join(row.release for row in rows))
    assert probe() is None
    assert ("other" in shell.user_ns) is bool(expression)


@needs_torch
def test_output_is_not_asked_to_take_the_model_with_it(shell, run):
    run("import torch; model = torch.nn.Linear(500, 500); out = model(torch.ones(100, 500))")

    assert [row.release for row in why_alive(shell, "out").holdings] == ["del out"]


@needs_torch
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "how", ["trace(layers, torch.ones(500))", "script(layers)", "freeze(torch.jit.script(layers))"]
)
def test_torchscript_module_weighs_its_weights(shell, run, how):
    run("import gc, torch; layers = torch.nn.Sequential(torch.nn.Linear(500, 500), torch.nn.Linear(500, 1000)).eval()")
    assert run(f"model = torch.jit.{how}; del layers; gc.collect();")

    row = next(row for row in largest_holders(shell).holdings if row.path == "model")

    assert said("^", row) == pytest.approx(3_000_000, rel=0.03)
