"""Each piece of advice, followed once: the leak goes."""

import re

import pytest
from support import SHOWS_SAVED, needs_torch

from leakmagic.explain.advice import RULES
from leakmagic.units import parse_bytes

PLAIN = """
import asyncio, collections, ctypes, functools, gc, itertools, logging, os, threading, warnings, weakref
import numpy as np
kept, n = [], itertools.count(1000)
class Box:
    def __init__(self): self.data = bytes(50_000)
    def method(self): pass
def fail():
    data = bytes(50_000)
    raise ValueError
"""
TORCH = PLAIN + "import torch\nw = torch.ones(20_000, requires_grad=True)\n"
LIBC = "libc = ctypes.CDLL(None); libc.malloc.restype = ctypes.c_void_p; libc.free.argtypes = [ctypes.c_void_p]"
FUNCTION = """
class F(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, keep):
        out = x.exp()
        keep(ctx, out)
        return out
"""

# The start of the advice; set-up; the leaky cell; the cell with the advice followed.
WITHOUT_TORCH = [
    (
        "drop the parts of that structure",
        "days = globals(); days.update({f'day{n}': [] for n in range(99)}); n = 0",
        "n += 1; days[f'day{n}'].append([bytes(9000)])",
        "n += 1; days[f'day{n}'].append([bytes(9000)]); days[f'day{n - 1}'].clear()",
    ),
    ("C or C++ code keeps", LIBC, "p = libc.malloc(90_000)", "libc.free(libc.malloc(90_000))"),
    ("close what the line opens", "", "fd = os.open(os.devnull, 0)", "os.close(os.open(os.devnull, 0))"),
    (
        "no Python object holds it",
        "take, drop = ctypes.pythonapi.Py_IncRef, ctypes.pythonapi.Py_DecRef",
        "take(ctypes.py_object(lambda: 0))",
        "f = ctypes.py_object(lambda: 0); take(f); drop(f)",
    ),
    (
        "C code or a running function",
        "take, drop = ctypes.pythonapi.Py_IncRef, ctypes.pythonapi.Py_DecRef",
        "take(ctypes.py_object(Box()))",
        "f = ctypes.py_object(Box()); take(f); drop(f)",
    ),
    (
        "keep str(error) instead",
        "def retry(keep):\n    try: fail()\n    except ValueError as error: last = keep(error)",
        "retry(lambda error: error)",
        "retry(str)",
    ),
    (
        "the collector cannot see into",
        "",
        "b = Box(); b.parts = np.empty(1, object); b.parts[0] = b",
        "b = Box(); b.parts = np.empty(1, object); b.parts[0] = weakref.ref(b)",
    ),
    (
        "move {function} to the top",
        "def run(tidy):\n    data = bytes(50_000)\n    def walk(k): return k and walk(k - 1) + len(data)\n"
        "    walk(2)\n    if tidy: del walk",
        "run(False)",
        "run(True)",
    ),
    (
        "{function} captures {captured}",
        "def attach(box, held): box.call = lambda: held",
        "b = Box(); attach(b, b)",
        "b = Box(); attach(b, weakref.ref(b))",
    ),
    ("make one of these references", "", "b = Box(); b.me = b", "b = Box(); b.me = weakref.ref(b)"),
    (
        "the cycle is a library's",
        "from xml.dom.minidom import parseString; xml = '<a>' + '<b/>' * 500 + '</a>'; shared = parseString(xml)",
        "page = parseString(xml)",
        "page = shared",
    ),
    (
        "end the cell with ;",
        "",
        "get_ipython().run_cell('Box()', store_history=True);",
        "get_ipython().run_cell('Box();');",
    ),
    (
        "raise a new exception",
        "ERROR = ValueError()",
        "try: raise ERROR\nexcept ValueError: pass",
        "try: raise ERROR.with_traceback(None)\nexcept ValueError: pass",
    ),
    (
        "store str(e)",
        "",
        "try: fail()\nexcept ValueError as e: kept.append(e)",
        "try: fail()\nexcept ValueError as e: kept.append(str(e))",
    ),
    (
        "stop and join the thread",
        "",
        "threading.Thread(target=threading.Event().wait, args=[20], daemon=True).start()",
        "e = threading.Event(); t = threading.Thread(target=e.wait); t.start(); e.set(); t.join()",
    ),
    (
        "call plt.close",
        "import matplotlib; matplotlib.use('Agg'); import matplotlib.pyplot as plt",
        "fig = plt.figure()",
        "plt.close(plt.figure())",
    ),
    (
        "make the widget once",
        "import ipywidgets",
        "s = ipywidgets.IntSlider()",
        "s = ipywidgets.IntSlider(); s.close(); s.layout.close(); s.style.close()",
    ),
    (
        "cancel the tasks",
        "never = asyncio.Event()",
        "t = asyncio.create_task(never.wait()); await asyncio.sleep(0)",
        "t = asyncio.create_task(never.wait()); t.cancel(); await asyncio.sleep(0)",
    ),
    (
        "close it when you have read",
        "def rows():\n    data = bytes(50_000)\n    yield 1",
        "g = rows(); next(g); kept.append(g)",
        "g = rows(); next(g); g.close()",
    ),
    (
        "add the handler once",
        "log = logging.Logger('a')",
        "log.addHandler(logging.StreamHandler())",
        "h = logging.StreamHandler(); log.addHandler(h); log.removeHandler(h); h.close()",
    ),
    ("close it when you are done", "", "kept.append(open(os.devnull))", "with open(os.devnull): pass"),
    (
        "it keeps every argument",
        "Box.cached = functools.cache(Box.method)\n"
        "class Tidy(Box):\n    @functools.cached_property\n    def cached(self): pass",
        "Box().cached()",
        "Tidy().cached",
    ),
    (
        "if a value refers",
        "table = weakref.WeakKeyDictionary()",
        "b = Box(); table[b] = [b]",
        "b = Box(); table[b] = [weakref.ref(b)]",
    ),
    ("use one fixed text", "warnings.simplefilter('default')", "warnings.warn(f'{next(n)}')", "warnings.warn('same')"),
    (
        "loop instead",
        "source = (Box() for _ in n); cycled = itertools.cycle(source)\n"
        "def repeat():\n    while True: yield from source\nlooped = repeat()",
        "b = next(cycled)",
        "b = next(looped)",
    ),
    (
        "make the default None",
        "def add(rows=[]): rows.append(Box())\ndef tidy(rows=None): (rows or []).append(Box())",
        "add()",
        "tidy()",
    ),
    ("register it once", "", "kept.append(Box().method)", "m = Box().method; kept.append(m); kept.remove(m)"),
    (
        "capture the value",
        "f = int\ndef wrap(inner): return lambda: inner",
        "f = wrap(f)",
        "f = wrap(next(n))",
    ),
    (
        "remove the closure from",
        "def probe(box): return lambda: box",
        "kept.append(probe(Box()))",
        "kept.append(probe(Box())); kept.pop()",
    ),
    ("remove it from {name} after use, or make", "", "kept.append(lambda: 0)", "kept.append(lambda: 0); kept.pop()"),
    (
        "store np.ones(50000)[:2].copy()",
        "",
        "kept.append(np.ones(50_000)[:2])",
        "kept.append(np.ones(50_000)[:2].copy())",
    ),
    (
        "nothing, if you want them all",
        "recent = collections.deque(maxlen=5)",
        "kept.append(next(n) / 7)",
        "recent.append(next(n) / 7)",
    ),
    ("carry over only", "b = None", "c = Box(); c.last = b; b = c; del c", "c = Box(); c.last = len(b.data); b = c"),
    (
        "unlink the parts",
        "top = Box()\ndef last(box): return last(box.next) if hasattr(box, 'next') else box",
        "last(top).next = Box()",
        "top.next = Box()",
    ),
    (
        "C code made them",
        "take, drop = ctypes.pythonapi.Py_IncRef, ctypes.pythonapi.Py_DecRef",
        "for k in range(900): take(ctypes.py_object(k / 7))",
        "for k in range(900): x = ctypes.py_object(k / 7); take(x); drop(x)",
    ),
    (
        "C code or an iterator holds",
        "rows = ctypes.py_object([0]); ctypes.pythonapi.Py_IncRef(rows); at = id(rows.value); del rows\n"
        "def rows(): return ctypes.cast(at, ctypes.py_object).value",
        "rows().append(Box())",
        "rows().append(Box()); rows().pop();",
    ),
    ("drop the part", "text = ''", "text += 'x' * 9000", "text = text[-100:] + 'x' * 9000"),
    ("make that call once", "import sys", "sys.path.append(str(next(n)))", "sys.path.append('x'); sys.path.pop()"),
    ("remove entries from", "", "kept.append(Box())", "kept.append(Box()); kept.pop()"),
]
WITH_TORCH = [
    (
        "the collector cannot see this cycle",
        "def hooked(keep):\n    h = w * 2\n    out = keep(h.exp())\n    h.register_hook(lambda g: g * out)",
        "hooked(lambda t: t)",
        "hooked(torch.Tensor.detach)",
    ),
    (
        "return tensor.detach()",
        "hooks = torch.autograd.graph.saved_tensors_hooks",
        "with hooks(lambda t: t, lambda t: t): y = w.exp()",
        "with hooks(lambda t: t.detach(), lambda t: t): y = w.exp()",
    ),
    (
        "backward(create_graph=True)",
        "",
        "x = torch.ones(9000, requires_grad=True); x.sin().sum().backward(create_graph=True)",
        "x = torch.ones(9000, requires_grad=True); g = torch.autograd.grad(x.sin().sum(), x, create_graph=True)",
    ),
    (
        "backward(create_graph=True)",
        "",
        "w.sin().sum().backward(create_graph=True)",
        "w.sin().sum().backward(create_graph=True); w.grad = None",
    ),
    (
        "call remove() on the hook's handle",
        "def hooked():\n    p = torch.ones(20_000, requires_grad=True)\n"
        "    return p.register_post_accumulate_grad_hook(lambda _: p)",
        "handle = hooked()",
        "hooked().remove()",
    ),
    (
        "let {function} capture only",
        "from torch.utils.checkpoint import checkpoint\n"
        "def forward(pick):\n    parts = {'scale': 2}\n    held = pick(parts)\n    def block(x): return x * len(held)\n"
        "    parts['out'] = checkpoint(block, w * 1, use_reentrant=True).exp()",
        "forward(lambda parts: parts)",
        "forward(lambda parts: [parts['scale']])",
    ),
    (
        "pass the output itself",
        FUNCTION,
        "y = F.apply(w, lambda ctx, out: ctx.save_for_backward(out.view(-1)))",
        "y = F.apply(w, lambda ctx, out: ctx.save_for_backward(out))",
    ),
    (
        "keep tensors with ctx",
        FUNCTION,
        "y = F.apply(w, lambda ctx, out: setattr(ctx, 'out', out))",
        "y = F.apply(w, lambda ctx, out: ctx.save_for_backward(out))",
    ),
    (
        "register the hook once",
        "layer = torch.nn.ReLU()",
        "layer.register_forward_hook(lambda *args: None)",
        "layer.register_forward_hook(lambda *args: None).remove()",
    ),
    ("store w.exp().sum().item()", "", "kept.append(w.exp().sum())", "kept.append(w.exp().sum().item())"),
    ("store (w.exp()[:4] * 2).detach()", "", "kept.append(w.exp()[:4] * 2)", "kept.append((w.exp()[:4] * 2).detach())"),
    (
        "update total with w.exp().sum().detach()",
        "total = fresh = 0",
        "total += w.exp().sum()",
        "fresh += w.exp().sum().detach()",
    ),
    (
        "a DataLoader's workers",
        "batches = iter(torch.utils.data.DataLoader(torch.ones(200, 20_000), 2, num_workers=1))",
        "kept.append(next(batches)[0, :2])",
        "kept.append(next(batches)[0, :2].clone())",
    ),
    (
        "store torch.ones(50000)[:2].clone()",
        "",
        "kept.append(torch.ones(50_000)[:2])",
        "kept.append(torch.ones(50_000)[:2].clone())",
    ),
    (
        "a sparse gradient grows",
        "table = torch.nn.Embedding(99, 64, sparse=True)",
        "table(torch.arange(99)).sum().backward()",
        "table.zero_grad(); table(torch.arange(99)).sum().backward()",
    ),
    (
        "reset it between uses",
        "keys = torch.ones(1)",
        "keys = torch.cat([keys, torch.ones(9000)])",
        "keys = torch.cat([keys, torch.ones(9000)])[-9000:].clone()",
    ),
    ("empty {name} when", "", "kept.append(w.exp())", "kept.append(w.exp()); kept.clear()"),
    ("empty or reset", "", "kept.append(torch.ones(9000))", "kept.append(torch.ones(9000)); kept.clear()"),
]
# These say where to look, and name no edit. test_native.py, test_faults.py and test_cases.py meet them.
POINTERS = ("check the code that it runs", "C++ code holds these", "check smaller parts", "free the graphs that other")
# test_remainders.py and test_threads.py follow these, which need an extension or a library.
ELSEWHERE = (
    "C code in {library}",
    "native code in {library}",
    "a reference to the {stored} is taken",
    "unlink the {hiding}",
    "if it is a slice",
    "drop entries from",
    "remove and close each",
)
# These stand behind a lighter form of what is stored, which the rows above follow, and say to drop it instead.
BEHIND_LIGHTER = ("keep the text of the error", "keep no graph in", "remove the views from")
NOT_IN_THE_SNAPSHOT = ("C or C++ code keeps", "close what the line opens", "C code made them", "a DataLoader's workers")
# One row for each way of explaining: a counter, a lost object and a ring.
MECHANISMS = ("C or C++ code keeps", "C code or a running function", "the collector cannot see into")
ROWS = [
    pytest.param(start, PLAIN + setup, *cells, id=start, marks=pytest.mark.mechanism if start in MECHANISMS else ())
    for start, setup, *cells in WITHOUT_TORCH
]
SINCE = {
    "the collector cannot see this cycle": "2.0",
    "call remove() on the hook's handle": "2.1",
    "return tensor.detach()": SHOWS_SAVED,
    "pass the output itself": SHOWS_SAVED,
    "let {function} capture only": SHOWS_SAVED,  # half of what it frees is the input that `checkpoint` saves
}
ROWS += [
    pytest.param(start, TORCH + setup, *cells, id=start, marks=needs_torch(SINCE.get(start, "0")))
    for start, setup, *cells in WITH_TORCH
]


@pytest.mark.parametrize(("start", "setup", "leaky", "followed"), ROWS)
def test_following_the_advice_ends_the_leak(kernel, start, setup, leaky, followed):
    if "matplotlib" in setup:
        pytest.importorskip("matplotlib")
    kernel.ok(setup)

    before, after = kernel.check(leaky, "-n 14"), kernel.check(followed, "-n 14")

    assert before.verdict in ("leak", "cycle"), before
    assert before.findings[0].advice.startswith(start.partition("{")[0]), before
    assert start.rpartition("}")[2] in before.findings[0].advice
    claim = re.search(r"frees ([\d.]+ [kM]?B) of the", before.findings[0].advice)
    assert claim or start in NOT_IN_THE_SNAPSHOT, before
    assert not claim or parse_bytes(claim[1]) > 0.8 * before.findings[0].bytes_per_run or "likely" in str(before), (
        before
    )
    # Where the user still keeps something small each run, as they meant to, that is all that is left.
    keeps_a_summary = "kept.append" in followed and not any(word in followed for word in ("pop", "remove", "clear"))
    if keeps_a_summary:
        assert after.bytes_per_run < before.bytes_per_run / 20, after
    else:
        assert after.verdict != "leak", after
        assert after.verdict not in (before.verdict, "inconclusive"), after


@pytest.mark.mechanism
def test_every_rule_is_followed_above():
    starts = (*POINTERS, *ELSEWHERE, *BEHIND_LIGHTER, *(row[0] for row in WITHOUT_TORCH + WITH_TORCH))

    assert [rule.advice for rule in RULES if not rule.advice.startswith(starts)] == []
