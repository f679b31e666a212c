"""An edit is offered only with evidence that it is safe. Each cell that tempts one has a look-alike that gets it."""

import contextlib
import io
import re
import textwrap

import pytest
from support import SHOWS_SAVED, needs_torch

PLAIN = """
import collections, functools, os, tempfile, weakref
import numpy as np
kept, seen, n = [], {}, 0
"""
TORCH = """
import torch
from torch import nn
torch.manual_seed(0)
model, x = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 1)), torch.randn(128, 64)
total = 0
"""
PYPLOT = "import matplotlib; matplotlib.use('Agg'); import matplotlib.pyplot as plt; plt.close('all')\n"
FAIL = "def fail():\n    data = bytes(90_000)\n    raise ValueError('no')\n"
CATCH = "try: fail()\nexcept ValueError as error: kept.append(error)\n"
BIG, VIEW = "big = np.zeros((300, 300))\n", "kept.append(big[0, :4])\n"
MAKE = "def make():\n    made = np.zeros((300, 300))\n!    {}\n    return made\n"
LOSS = "loss = model(x).mean()\n"
KEEP = LOSS + "kept.append(loss)\n"
OWNER = "class Log:\n    def __init__(self):\n        self.views = []\n"
OWNED = BIG + "log.views.append(big[0, :4])\n"
TEMPORARY = "fd, path = tempfile.mkstemp()\nos.remove(path)\n"
RNN = "rnn, h = nn.RNNCell(64, 64), torch.zeros(128, 64)\n"
HOOK = "model[0].register_forward_hook(lambda layer, given, out, data=bytes(9000): {})\n"
RECORD = HOOK.format("seen.update(out=out.sum().item())")
LEAF = "leaf = torch.randn(4096, 3, requires_grad=True)\n(leaf.tanh() ** 2).sum().backward(create_graph=True)\n"
LEARN = ".backward(retain_graph=True)"


def pair(name, cell, setup="", marks=()):
    """Lines that start with ! are only in the cell that must get no edit, and those with = only in its look-alike."""
    return pytest.param(PLAIN + setup, cell, id=name, marks=marks)


def torch_pair(name, cell, setup="", marks=()):
    return pair(name, cell, TORCH + setup, (needs_torch(SHOWS_SAVED), *marks))


def with_only(sign, text):
    lines = textwrap.dedent(text).strip("\n").split("\n")
    return "\n".join(line.removeprefix(sign) for line in lines if line[:1] not in {"!", "="} - {sign}) + "\n"


EVERYWHERE = (pytest.mark.mechanism, pytest.mark.versions)
ANOTHER_WAY_TO_THE_HOLDER = [
    pair("variable", BIG + VIEW + "!other[-1][:] = 1\n=print(len(other))", "other = kept", EVERYWHERE),
    pair("passing variable", "other = kept\n" + BIG + VIEW + "!other[-1][:] = 1\nother = None"),
    pair("stored through a variable", BIG + "!other = kept\n!other.append(big[0, :4])\n!del other\n=" + VIEW),
    pair("dict", BIG + VIEW, "!box = {'a': kept}\n=box = {'a': []}", EVERYWHERE),
    pair(
        "used up",
        BIG + VIEW + "while once: once.pop()[-1][:] = 1",
        "!once = [kept]\n=once = [[np.ones(1)]]",
        EVERYWHERE,
    ),
    pair("dropped variable", BIG + VIEW + "if once: once[-1][:] = 1\nonce = None", "!once = kept\n=once = []"),
    pair("second key", BIG + "seen['a'].append(big[0, :4])", "seen['a'] = []\n!seen['b'] = seen['a']", EVERYWHERE),
    pair("defaultdict", BIG + "seen['a'].append(big[0, :4])\n!print(seen)", "seen = collections.defaultdict(list)"),
    pair("default argument", BIG + VIEW, "!def last(views=kept): pass\n=def last(views=()): pass"),
    pair("bound method", BIG + VIEW, "!last = kept.__getitem__"),
    pair("iterator", BIG + VIEW, "!views = iter(kept)"),
    pair("partial", BIG + VIEW, "!last = functools.partial(max, kept)"),
    pair("class", BIG + VIEW, "class Log:\n!    views = kept\n=    views = []"),
    pair("generator", BIG + VIEW, "def each(views): yield from views\n!run = each(kept)\n=run = each([])"),
    pair("unused function", BIG + VIEW, "def last():\n!    kept[-1][:] = 1\n=    return len(kept)", EVERYWHERE),
    pair("local of that name", BIG + VIEW, "!def last(): kept[-1][:] = 1\n=def last(kept): kept[-1][:] = 1"),
    pair("comprehension", BIG + VIEW + "![kept[0] for _ in 'a'][0][:] = 1\n=[kept for kept in 'a'];", "", EVERYWHERE),
    pair("globals", BIG + VIEW + "!globals()['ke' + 'pt'][-1][:] = 1"),
    pair("eval", BIG + VIEW + "!eval('kept')[-1][:] = 1"),
    pair("namespace", BIG + VIEW + "!names['kept'][-1][:] = 1", "names = globals()"),
    pair("method", OWNED, OWNER + "!    def reset(self): self.views[-1][:] = 0\nlog = Log()", EVERYWHERE),
    pair(
        "property",
        OWNED,
        OWNER + "    @property\n!    def last(s): return s.views[-1]\n=    def last(s): pass\nlog = Log()",
    ),
    pair("vars", OWNED + "!vars(log)['views'][-1][:] = 1", OWNER + "log = Log()"),
    pair("owner's dict", OWNED, OWNER + "log = Log()\n!table = vars(log)", EVERYWHERE),
    pair("weak reference", OWNED, OWNER + "log = Log()\n!weak = weakref.ref(log)"),
    pair("subclass", BIG + VIEW, "class Views(list): pass\n!kept = Views()\n=kept = collections.deque()"),
    pair(
        "other key",
        BIG + "kept['a'].append(big[0, :4])\n!print(kept['a'])\n=print(kept['b'])",
        "kept = dict(a=[], b=[])",
    ),
]
A_LATER_WRITE = [
    pair("in place", "=" + BIG + "=big += 1\n!" + BIG + VIEW + "!big += 1", marks=EVERYWHERE),
    pair("rare branch", "n += 1\n" + BIG + VIEW + "if n % 1000 == 0:\n!    big[:] = 1\n=    print(big.sum())"),
    pair("next iteration", BIG + "for step in range(2):\n!    big += 1\n    if not step: " + VIEW),
    pair("next run", "if kept:\n!    big += 1\n=    pass\n" + BIG + VIEW),
    pair("other view", BIG + "column = big[:, 0]\n" + VIEW + "!column += 1\ncolumn = None"),
    pair("later argument", BIG + VIEW + "!np.add(1, 1, big)\n=np.add(big, 1)"),
    pair("function", BIG + VIEW + "use(big)", "def use(values):\n!    values[:] = 1\n=    print(values.sum())"),
    pair(
        "another holder",
        "big = make()\n" + VIEW,
        MAKE.format("seen['last'] = made"),
    ),
    pair(
        "holder for a while",
        "big = make()\n" + VIEW + "!flush()",
        MAKE.format("queue.append(made)") + "queue = []\ndef flush(): queue.pop()[:] = 1",
    ),
    torch_pair("layer", "big = torch.randn(300, 300)\n" + VIEW + "act(big)", "!act = nn.ReLU(True)\n=act = nn.ReLU()"),
    torch_pair("through numpy", "big = torch.zeros(300, 300)\n" + VIEW + "!big.numpy()[:] = 1"),
    torch_pair("from numpy", BIG + "kept.append(torch.from_numpy(big)[0, :4])\n!big[:] = 1"),
    torch_pair(
        "optimizer",
        "weight = torch.ones(300, 300, requires_grad=True)\nkept.append(weight.detach()[0, :4])\n"
        "weight.sum().backward()\n!torch.optim.SGD([weight], lr=1).step()",
    ),
    torch_pair("new data", KEEP + "!loss.data = loss.data * 2\nprint(float(kept[-1].detach()))"),
    torch_pair(
        "new data by a model",
        KEEP + "head(loss)\nprint(kept[-1].shape)",
        "class Head(nn.Module):\n    def forward(self, value):\n"
        "!        value.data = x\n=        return value + 1\nhead = Head()",
    ),
    torch_pair("new shape", KEEP + "!loss.unsqueeze_(0)\nprint(kept[-1].shape)"),
]
A_USE_OF_THE_GRAPH = [
    torch_pair("backward", KEEP + f"!kept[-1]{LEARN}\n=loss.backward()", marks=[pytest.mark.mechanism]),
    torch_pair("rare", "n += 1\n" + KEEP + f"if n % 99 == 0:\n!    sum(kept){LEARN}\n=    print(sum(kept).item())"),
    torch_pair("earlier entry", KEEP + "!print(kept[0].requires_grad)\n=print(kept[0].dtype)"),
    torch_pair("derived", KEEP + f"mean = torch.stack(kept).mean()\n!mean{LEARN}\n=print(f'{{mean:.3f}}')"),
    torch_pair(
        "renamed",
        KEEP + "!slope(kept[-1], model[0].weight, retain_graph=True)\n=slope(kept[-1]).item()",
        "!from torch.autograd import grad as slope\n=from torch import abs as slope",
    ),
    torch_pair(
        "argument",
        LOSS + "record(loss)",
        "def record(value):\n    kept.append(value)\n!    seen['last'] = value\n!def learn(): seen['last'].backward()",
    ),
    torch_pair(
        "meter",
        LOSS + "meter.add(loss)",
        "class Meter:\n    total = 0\n    def add(self, value):\n        self.total += value\n"
        f"    def use(self):\n!        self.total{LEARN}\n=        print(float(self.total))\nmeter = Meter()",
    ),
    torch_pair("shared sum", LOSS + "total += loss", "total = torch.zeros(())\n!seen['loss'] = total"),
    torch_pair(
        "sum's last value", LOSS + "!before = total\n=before = total + 0\ntotal += loss", "total = torch.zeros(())"
    ),
    torch_pair("state", f"h = rnn(x, h)\n!h.sum(){LEARN}\n=print(h.sum().item())", RNN),
    torch_pair("hooked layer", "h = rnn(x, h)", RNN + "!rnn.register_forward_hook(lambda *given: None)"),
]
ANOTHER_KIND_OF_VALUE = [
    pair("error", CATCH + "!print(kept[-1].args)\n=print(len(kept))", FAIL, EVERYWHERE),
    pair(
        "error's own text", CATCH, "class ValueError(Exception):\n!    def __str__(self): return 1\n=    pass\n" + FAIL
    ),
    pair("finalizer", CATCH, "class Data(bytearray):\n!    def __del__(self): pass\n=    pass\nbytes = Data\n" + FAIL),
    pair("base", BIG + VIEW + "!print(kept[-1].base.shape)"),
    pair("mixed entries", BIG + VIEW, "!kept.append(None)"),
    torch_pair("identity", KEEP + "!print(kept[-1] is loss)\n=print(kept[-1] == loss)"),
    torch_pair("address as key", LOSS + "!seen[id(loss)] = loss\n=seen[len(seen)] = loss"),
    torch_pair("text", KEEP + "!print(len('%s' % kept[-1]))\n=print(f'{kept[-1]:.2f}')"),
    torch_pair("saved tensor", "out = model[:2](x)\n!weak = weakref.ref(out)\nkept.append(out.pow(2).mean())\ndel out"),
    torch_pair("number at first", "n += 1\n!total += [0.5, model(x).mean()][n > 1]\n=total += model(x).mean()"),
    torch_pair("set", LOSS + "!unique.add(loss)\n=kept.append(loss)", "unique = set()"),
    torch_pair("rare number", "n += 1\n" + LOSS + "!if n % 99 == 0: loss = 0.0\nkept.append(loss)"),
    torch_pair("rare None", "kept.append(step())", "def step():\n!    if n: return None\n    return model(x).mean()"),
]
A_USE_AFTER_THE_RUN = [
    pair("descriptor", "!if fd: os.write(fd, b'a')\n" + TEMPORARY + "=os.write(fd, b'a')", "fd = 0", EVERYWHERE),
    pair("passed descriptor", TEMPORARY + "!last.update(fd=fd)", "last = {}"),
    pair("descriptor in a function", TEMPORARY, "!def poke(): os.write(fd, b'a')\n=def poke(fd): os.write(fd, b'a')"),
    pair("figure", "!plt.gca().plot([3])\nfigure, axes = plt.subplots(figsize=(1, 1))\naxes.plot([1, 2])", PYPLOT),
    pair("open figures", "plt.figure(figsize=(1, 1))\nplt.plot([1, 2])\n!print(plt.get_fignums())", PYPLOT),
    torch_pair("hook that prints", "!" + HOOK.format("print(1)") + "=" + RECORD + "model(x);"),
    torch_pair("hook that scales", "!" + HOOK.format("out * 2") + "=" + RECORD + "print(model(x).sum().item())"),
    torch_pair("model before the hook", "!model(x * 2)\nprint(len(seen))\n" + RECORD + "model(x);"),
    torch_pair(
        "hook on each layer in turn", "n += 1\n!" + RECORD.replace("[0]", "[n // 99]") + "=" + RECORD + "model(x);"
    ),
    torch_pair(
        "hook's key",
        "!model[0].register_forward_hook(saving(n))\n=model[0].register_forward_hook(saving('a'))\nmodel(x);",
        "def saving(key):\n    def hook(layer, given, out, data=bytes(9000)):\n"
        "        seen[key] = out.detach()\n    return hook",
    ),
    torch_pair("gradient", LEAF, "!def last(): return leaf.grad"),
]


def results(setup, cell):
    """What three runs print, and what they leave in `kept`. A tensor counts the same with and without its graph."""
    names, printed = {"__name__": "__main__"}, io.StringIO()
    with contextlib.redirect_stdout(printed):
        exec(setup, names)
        for _ in range(3):
            exec(cell, names)
    values = [item.tolist() if hasattr(item, "tolist") else item for item in names["kept"]]
    return re.sub(r", grad_fn=<\w+>", "", printed.getvalue()), list(map(str, values))


@pytest.mark.filterwarnings("ignore:Using backward", "ignore:More than 20 figures")
@pytest.mark.parametrize(
    ("setup", "cell"),
    [*ANOTHER_WAY_TO_THE_HOLDER, *A_LATER_WRITE, *A_USE_OF_THE_GRAPH, *ANOTHER_KIND_OF_VALUE, *A_USE_AFTER_THE_RUN],
)
def test_only_the_look_alike_gets_an_edit_and_it_computes_the_same(shell, check, setup, cell):
    if "plt." in cell:
        pytest.importorskip("matplotlib")
    safe_setup, safe = with_only("=", setup), with_only("=", cell)

    tempting = check(with_only("!", setup), with_only("!", cell), "-n 8")
    shell.reset(new_session=False)
    fixed = check(safe_setup, safe, "-n 8").findings[0].fixed_cell

    assert tempting.verdict == "leak", tempting
    assert [finding.fixed_cell for finding in tempting.findings] == [None] * len(tempting.findings), tempting
    assert fixed
    assert results(safe_setup, fixed) == results(safe_setup, safe)


@pytest.mark.versions
def test_holder_that_a_cell_has_shown_still_gets_its_edit(kernel):
    kernel.ok(PLAIN)
    kernel.ok("kept")

    assert ".copy()" in kernel.check(BIG + VIEW, "-n 5").findings[0].fixed_cell
    assert kernel.check(BIG + VIEW + "for shown in Out.values(): pass", "-n 5").findings[0].fixed_cell is None


@pytest.mark.parametrize(("magic", "is_edited"), [("%time kept[-1][:] = 1", False), ("%time n = 1", True)])
def test_magic_that_names_the_holder_rules_the_edit_out(check, magic, is_edited):
    assert bool(check(PLAIN, BIG + VIEW + magic, "-n 5").findings[0].fixed_cell) is is_edited


@pytest.mark.parametrize(("name", "is_edited"), [("kept", False), ("other", True)])
def test_function_with_no_source_that_names_the_holder_rules_the_edit_out(check, name, is_edited):
    report = check(PLAIN + f"exec('def count(): return len({name}) + np.pi')", BIG + VIEW, "-n 5")

    assert bool(report.findings[0].fixed_cell) is is_edited
