"""What is alive at a peak, by path and by role, and the advice that is worked out from it."""

import re
import textwrap
from collections import Counter

import pytest
from support import SHOWS_SAVED, needs_torch

import leakmagic
from leakmagic import libraries
from leakmagic.features.peak.parts import TIERS, alive
from leakmagic.heap.names import Names
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import Tier, variables
from leakmagic.heap.snapshot import Heap
from leakmagic.runtime.faults import Faults
from leakmagic.units import parse_bytes

MiB = 1 << 20
TORCH = "import torch\nfrom torch import nn\ntorch.set_num_threads(1)\n"


def alive_after(source):
    namespace, faults = {"__name__": "__main__"}, Faults()
    exec(textwrap.dedent(source), namespace)
    del namespace["__builtins__"]
    found = Heap(Reader(libraries.loaded, faults)).look(
        lambda: variables(namespace),
        lambda snapshot: alive(Names(snapshot, lambda filename: None)),
        room=1 << 32,
        tiers=[tier for tier in TIERS if tier is Tier.USER],  # the frames are pytest's
        barriers=[namespace],
    )
    by_role = Counter()
    for part in found.parts:
        by_role[part.role] += part.bytes
    assert (by_role, faults.causes) == (found.bytes_by_role, {})
    return found


def large_parts(source):
    """In whole MiB."""
    parts = alive_after(TORCH * ("torch" in source) + textwrap.dedent(source)).parts
    return {(part.role, part.path): round(part.bytes / MiB) for part in parts if part.bytes > MiB / 2}


@pytest.mark.mechanism
def test_plain_data_is_other_and_counts_once():
    source = """
        import numpy as np
        table = {"columns": [np.ones(1 << 17) for _ in range(3)]}
        view, text = table["columns"][0][:5], "x" * (2 << 20)
        records = [[n + 0.5] for n in range(44_000)]
    """

    found = large_parts(source)

    assert (found.pop(("other", "text")), found.pop(("other", "records"))) == (2, 4)
    assert {role for role, _ in found} == {"other"}
    assert sum(found.values()) == 3


@needs_torch(SHOWS_SAVED)
@pytest.mark.mechanism
def test_each_storage_has_the_role_that_says_most():
    source = """
        model = nn.ModuleDict({"body": nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh())})
        optimizer = torch.optim.Adam(model.parameters())
        weights, batch = [one.detach() for one in model.parameters()], torch.ones(1536, 512)
        model["body"](batch).sum().backward()
        optimizer.step()
        loss = model["body"](batch).sum()
    """

    assert large_parts(source) == {
        ("parameters", "model.body[*].weight"): 2,
        ("gradients", "model.body[*].weight.grad"): 2,
        ("optimizer", "optimizer.state[*]['exp_avg']"): 2,
        ("optimizer", "optimizer.state[*]['exp_avg_sq']"): 2,
        ("activations", "model.body[*]"): 6,
        ("other", "batch"): 3,
    }


@needs_torch(SHOWS_SAVED)
def test_leaf_tensors_are_parameters_and_a_wrapper_is_an_optimizer():
    source = """
        class Averaging:
            def __init__(self, inner, owner):
                self.inner, self.owner, self.slow = inner, owner, [w.detach().clone()]
            def step(self): self.inner.step()
            def zero_grad(self): self.inner.zero_grad()
        class Trainer: pass
        w, trainer = torch.ones(1 << 18, requires_grad=True), Trainer()
        trainer.data = torch.ones(1 << 19)
        optimizer = Averaging(torch.optim.SGD([w], lr=0.1, momentum=0.9), trainer)
        w.exp().sum().backward()
        optimizer.step()
        loss = w.exp().sum()
    """

    assert large_parts(source) == {
        ("parameters", "w"): 1,
        ("gradients", "w.grad"): 1,
        ("optimizer", "optimizer.slow[*]"): 1,
        ("optimizer", "optimizer.inner.state[*]['momentum_buffer']"): 1,
        ("activations", "loss.grad_fn"): 1,
        ("other", "trainer.data"): 2,
    }


@needs_torch(SHOWS_SAVED)
def test_activations_go_to_the_module_that_saves_them_even_if_it_is_frozen():
    source = """
        model = nn.ModuleDict({"a": nn.Linear(64, 256), "b": nn.Linear(256, 512).requires_grad_(False)})
        loss = model["b"](model["a"](torch.ones(1024, 64)).relu()).relu().sum()
    """

    found = large_parts(source)

    assert (found["activations", "model.a"], found["activations", "model.b"]) == (1, 2)


DEEP = """
model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.Tanh())))
x = torch.randn(8192, 64)
"""
BLOCKS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.call = lambda block, x: block(x)
        parts = lambda: (nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))
        self.blocks = nn.ModuleList(nn.Sequential(*parts()) for _ in range(8))
    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return x
model, x = Net(), torch.randn(2048, 32)
"""
WIDE = """
model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(512, 512), nn.Tanh())))
optimizer, x = torch.optim.SGD(model.parameters(), lr=0), torch.randn(1024, 512)
"""
TRAIN = "model.zero_grad()\nloss = model(x).mean()\nloss.backward()"
NUMPY = "import numpy as np\nx = np.ones(1 << 20)\n"
FUNCTION = (
    NUMPY
    + """
def work():
    first = x + 1
    total = first.sum()
    pass
    return total + np.tile(x, 3).sum()
"""
)
GLOBAL = "a = x + 1\nn = a.sum()\nnp.tile(x, 3).sum()"
CHECKPOINT = "torch.utils.checkpoint.checkpoint"
IMPORTS = "import torch.utils.checkpoint, torch._dynamo"  # the first call would import it, and slowly if traced
# The words of the advice, the set-up and the cell, and the edit that takes it.
ADVICE = {
    "batch": ("Halve the batch", TORCH + DEEP, TRAIN, ("model(x)", "model(x[:4096])")),
    "no_grad": ("torch.no_grad()", TORCH + DEEP, "s = model(x).mean().item()", ("s =", "with torch.no_grad(): s =")),
    "sequence": (
        "Run `model` with `torch.utils.checkpoint.checkpoint_sequential`",
        TORCH + DEEP + IMPORTS,
        TRAIN,
        ("model(x)", f"{CHECKPOINT}_sequential(model, 4, x, use_reentrant=False)"),
    ),
    "blocks": (
        "each of `model.blocks[*]`",
        TORCH + BLOCKS + IMPORTS,
        TRAIN,
        ("block, x: block(x)", f"block, x: {CHECKPOINT}(block, x, use_reentrant=False)"),
    ),
    "gradients": ("set_to_none=True", TORCH + WIDE, TRAIN.replace("()", "(False)", 1), ("(False)", "(True)")),
    "fused": (
        "fused=True",
        TORCH + "w = torch.ones(1 << 21, requires_grad=True)\nw.sum().backward()\no = torch.optim.Adam([w])",
        "o.step()",
        ("[w]", "[w], fused=True"),
    ),
    "local": ("Put `del first` before line", FUNCTION, "work()", ("pass", "del first")),
    "global": ("Put `del a` before line 4", NUMPY, GLOBAL, ("np.tile", "del a; np.tile")),
    "last result": ("Put `out = None` before line 2", NUMPY, "out = np.tile(x, 3)", ("out =", "out = None\nout =")),
    "line": ("half of the data", NUMPY, "n = np.tile(x, 4).sum()", ("np.tile(x, 4)", "np.tile(x[::2], 4)")),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[needs_torch(SHOWS_SAVED)] * ("torch" in row[1])) for name, row in ADVICE.items()],
)
def test_taking_the_advice_saves_about_what_it_says(check, name):
    words, setup, cell, edit = ADVICE[name]

    before = check(setup, cell, "-n 3 --peak").peak
    after = check(setup.replace(*edit), cell.replace(*edit), "-n 3 --peak").peak

    (advice,) = (one for one in before.advice if words in one)
    promised = parse_bytes(re.search(r"up to ([\d.]+ \w+)", advice)[1])
    # Not the heights: what a run no longer leaves behind lowers the start of the next, too.
    saved = sum(part.bytes for part in before.parts) - sum(part.bytes for part in after.parts)
    assert 0.7 * promised < saved < 1.3 * promised
    assert name in ("batch", "line") or not any(words in one for one in after.advice)


@pytest.mark.parametrize(
    ("setup", "cell"),
    [
        (NUMPY, "a = x + 1\nn = np.tile(x, 3).sum()\na.sum();"),
        (NUMPY, "a = x + 1\nn = np.tile(x, 3).sum()\na.sum()"),
        (NUMPY + "def last(): return a[0]", "a = x + 1\nn = np.tile(x, 3).sum()\nn = last()"),
        (NUMPY + "kept = {}", "a = kept['a'] = x + 1\nn = np.tile(x, 3).sum()"),
        (NUMPY + "a = x + 1", "a = a + 1\nn = np.tile(x, 3).sum()"),
        (NUMPY + "def work():\n  a = np.tile(x, 3)\n  return 1", "work()"),
    ],
)
def test_variable_that_is_needed_or_held_besides_is_not_to_be_dropped(check, setup, cell):
    peak = check(setup, cell, "-n 3 --peak").peak

    assert peak.bytes > 20e6
    assert not any("`a`" in advice for advice in peak.advice)


@pytest.mark.mechanism
def test_no_more_is_promised_than_the_next_highest_line_allows(check):
    peak = check(
        NUMPY, "a = np.tile(x, 4)\nn = np.tile(a[::2], 1).sum()\nn = np.tile(x, 3).sum()\ndel a", "-n 3 --peak"
    ).peak

    (advice,) = (one for one in peak.advice if "del a" in one)
    assert parse_bytes(re.search(r"up to ([\d.]+ \w+)", advice)[1]) == pytest.approx(8 * MiB, rel=0.2)


@needs_torch(SHOWS_SAVED)
def test_no_grad_is_not_advised_where_a_function_calls_backward(check):
    peak = check(TORCH + DEEP + "def finish(loss): loss.backward()", "finish(model(x).mean())", "-n 3 --peak").peak

    assert any("Halve the batch" in advice for advice in peak.advice)
    assert not any("no_grad" in advice for advice in peak.advice)


EARLIER = """
other = nn.Sequential(nn.Linear(64, 2048), nn.Tanh(), nn.Linear(2048, 2048), nn.Tanh(), nn.Linear(2048, 2048))
other(torch.ones(2, 64)).sum().backward()
earlier = other(torch.ones(1024, 64))
"""


def savings(peak):
    """By each advice's words, but for those that drop a variable."""
    found = (re.match(r"(.*)saves up to ([\d.]+ \w+)", one) for one in peak.advice if "`del " not in one)
    return {re.sub(r"[\d.]+ \w?B", "", one[1]): parse_bytes(one[2]) for one in found}


@needs_torch(SHOWS_SAVED)
@pytest.mark.parametrize(
    ("setup", "cell"),
    [
        (NUMPY, "n = np.tile(x, 4).sum()"),
        (DEEP, "s = model(x).mean().item()"),
        (DEEP, "out = model(x)"),
        (DEEP, TRAIN),
    ],
)
def test_graph_and_gradients_of_an_earlier_cell_change_no_advice(check, setup, cell):
    alone = savings(check(TORCH + setup, cell, "-n 3 --peak").peak)
    beside = savings(check(TORCH + setup + EARLIER, cell, "-n 3 --peak").peak)

    assert alone
    assert beside == pytest.approx(alone, rel=0.15)


@needs_torch(SHOWS_SAVED)
@pytest.mark.parametrize(("value", "is_own"), [("earlier", False), ("other(torch.ones(1024, 64))", True)])
def test_failed_allocation_is_put_down_only_to_the_runs_own_graph(capsys, value, is_own):
    namespace = {}
    exec(TORCH + EARLIER + f"def step():\n    out = {value}\n    bytearray(1 << 60)", namespace)

    with pytest.raises(MemoryError):
        leakmagic.check(namespace["step"])

    told = capsys.readouterr().err
    assert "activations" in told
    assert ("Halve the batch" in told) is is_own


@needs_torch(SHOWS_SAVED)
def test_graph_that_another_thread_built_for_the_run_is_the_runs(check):
    setup = TORCH + DEEP + "from concurrent.futures import ThreadPoolExecutor\nmodel(x[:1])"
    cell = "with ThreadPoolExecutor(1) as pool:\n    out = pool.submit(model, x).result()\n"
    cell += "loss = out.repeat(9, 1).mean()\nloss.backward()"

    assert savings(check(setup, cell, "-n 3 --peak").peak)["Halve the batch: "] > 16 * MiB


@needs_torch(SHOWS_SAVED)
@pytest.mark.parametrize(("cell", "is_advised"), [("world.step()", False), ("adam.step()", True)])
def test_fused_is_advised_only_for_adams_own_step(check, cell, is_advised):
    setup = """
        import torch, types
        w = torch.ones(1 << 21, requires_grad=True)
        w.sum().backward()
        adam, world = torch.optim.Adam([w]), types.SimpleNamespace(step=torch.ones(1 << 22).exp)
    """

    assert any("fused" in one for one in check(setup, cell + ";", "-n 3 --peak").peak.advice) is is_advised
