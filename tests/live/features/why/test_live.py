"""%leakwhy: its paths, and what its statements free."""

import re

import pytest
from IPython.core.error import UsageError
from support import PNG_SIGNATURE, needs_torch


def paths(text):
    return re.findall(r"^\d+\. (.*)$", text, re.MULTILINE)


@pytest.fixture
def why(shell, capsys):
    def why(setup, expression=""):
        shell.run_cell(setup).raise_error()
        capsys.readouterr()
        shell.run_line_magic("leakwhy", expression)
        return capsys.readouterr().out

    return why


HOLDERS = """
import logging, weakref
class Thing: pass
thing = Thing()
box = Thing(); box.a = [thing]; box.b = {"k": thing}
getter = (lambda held: lambda: held)(thing)
logging._test_registry = [thing]
probe = weakref.ref(thing)
del thing
"""


@pytest.mark.mechanism
def test_every_independent_path_is_shown_and_cutting_them_frees_it(shell, why, tmp_path):
    text = why(HOLDERS, "probe()")
    shell.run_line_magic("leakexport", "why.png")

    assert set(paths(text)) == {"box.a[0]", "box.b['k']", "getter → closure 'held'", "logging._test_registry[0]"}
    assert (tmp_path / "why.png").read_bytes().startswith(PNG_SIGNATURE)
    shell.run_cell("del box, getter, logging._test_registry")
    assert shell.user_ns["probe"]() is None


def test_temporary_and_bad_expressions(shell, why):
    assert "No name leads to it" in why("", "[1, 2]")
    shell.run_cell("def broken(): return nope")
    for expression, error in (("broken()", "NameError"), ("broken.nope", "AttributeError"), ("1 +", "SyntaxError")):
        with pytest.raises(UsageError, match=error):
            shell.run_line_magic("leakwhy", expression)


@needs_torch
def test_deleted_model_is_held_by_its_optimizer_a_graph_and_a_shared_storage(why):
    setup = """
import torch
model = torch.nn.Linear(500, 500)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loss = model.weight.sum()
backup = model.state_dict()
del model
"""

    text = why(setup, "optimizer.param_groups[0]['params'][0]")

    assert set(paths(text)) == {
        "optimizer.param_groups[0]['params'][0]",
        "loss.grad_fn → AccumulateGrad.variable",
        "backup['weight']",
    }
    assert "shares its storage" in text


@pytest.mark.mechanism
def test_largest_holders_and_the_statements_that_free_them(kernel):
    kernel.ok("""
import numpy as np, weakref
alive = weakref.WeakValueDictionary()
def make(megabytes):
    alive[megabytes] = array = np.ones(megabytes * 125_000)
    return array
def fail():
    workspace = make(30)
    raise ValueError
alone = [make(50)]
shared = make(40)
alias = {"view": shared[:1]}
""")
    kernel.ok("make(20)")
    kernel.run("fail()")

    text = kernel.ok("%leakwhy").displays[0]["text/plain"]

    rows = re.findall(r"^\d+\. (.*)\n +(\S+ MB).*((?:\n +to let go: .*)+)", text, re.MULTILINE)
    assert [row[:2] for row in rows[:4]] == [
        ("alone", "50 MB"),
        ("shared, alias", "40 MB"),
        ("last traceback → fail() → local 'workspace'", "30 MB"),
        ("Out[3]", "20 MB"),
    ]
    for left, (*_, statement) in zip(([20, 30, 40], [20, 30], [20], []), rows, strict=False):
        kernel.ok("\n".join(re.findall(r"to let go: +(.*)", statement)))
        assert kernel.ok("print(sorted(alive))").stdout == f"{left}\n"


MAKE = """
import weakref
class Big: pass
def make():
    global probe
    probe = weakref.ref(big := Big())
    return big
"""


@pytest.mark.parametrize(
    ("cells", "path"),
    [
        (["def items():\n    big = make()\n    yield 1 / 0\nnext(items())"], "last traceback → items() → Big"),
        (
            ["def inner():\n    big = make()\n    1 / 0\ntry: inner()\nexcept Exception as e: raise ValueError from e"],
            "last traceback → inner() → local 'big'",
        ),
        (["make()", "%reset -f out"], "get_ipython().user_ns_hidden['_']"),
    ],
)
def test_holder_in_the_shells_own_state_is_named_and_can_be_released(kernel, cells, path):
    kernel.ok(MAKE)
    for cell in cells:
        kernel.run(cell)

    text = kernel.ok("%leakwhy probe()").displays[0]["text/plain"]
    for statement in re.findall(r"to let go: +(.*)", text):
        kernel.ok(statement)

    assert path in paths(text)
    assert kernel.ok("print(probe())").stdout == "None\n"
