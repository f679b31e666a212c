"""Mechanisms of growth, each beside a look-alike that must stay quiet."""

import keyword
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import MODEL, SHOWS_SAVED, needs_torch

# Each wraps `inner` in one more holder, and says how source reaches it from the outside.
WRAPPERS = {
    "list": ("[None, inner]", "[1]"),
    "tuple": ("(inner,)", "[0]"),
    "deque": ("collections.deque([inner])", "[0]"),
    "dict": ("{'key': inner}", "['key']"),
    "numbered": ("{7: inner}", "[7]"),
    "attribute": ("types.SimpleNamespace(part=inner)", ".part"),
    "instance": ("Plain(inner)", ".part"),
    "slot": ("Slotted(inner)", ".slot"),
    "class": ("type('Made', (), {'shared': inner})", ".shared"),
    "closure": ("(lambda held: lambda: held)(inner)", " → closure 'held'"),
    "partial": ("functools.partial(print, inner)", ".args[0]"),
    "array": ("boxed(inner)", "[0]"),
    "method": ("Plain(inner).__init__", ".__self__.part"),
}
CHAIN_SETUP = """
import collections, functools, types, weakref, numpy
class Plain:
    def __init__(self, part): self.part = part
class Slotted:
    __slots__ = ("slot",)
    def __init__(self, slot): self.slot = slot
class Sink(list): pass
def boxed(item):
    array = numpy.empty(1, object)
    array[0] = item
    return array
inner = Sink()
sink = weakref.ref(inner)
"""


@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    chain=st.lists(st.sampled_from(sorted(WRAPPERS)), min_size=1, max_size=8),
    name=st.from_regex(r"v[a-zé]{1,8}", fullmatch=True).filter(lambda name: not keyword.iskeyword(name)),
)
def test_path_leads_through_a_random_chain_of_holders(check, chain, name):
    setup = CHAIN_SETUP + "".join(f"inner = {WRAPPERS[kind][0]}\n" for kind in chain) + f"{name} = inner\ndel inner"

    (finding,) = check(setup, "sink().append(bytes(3000))", "-n 5").findings

    assert finding.path == name + "".join(WRAPPERS[kind][1] for kind in reversed(chain)) + "[-1]"
    assert finding.cell_line.line == 2


@pytest.mark.parametrize(
    ("setup", "leaky", "quiet", "path", "size"),
    [
        ("rows = []", "rows = rows + [bytes(4000)]", "rows = rows[-1:] + [bytes(4000)]", "rows[-1]", 4000),
        ("text = ''", "text += 'x' * 4000", "text = text[:9] + 'x' * 4000", "text", 4000),
        ("head = None", "head = (head, bytes(4000))", "head = (None, bytes(4000))", "head[1]", 4000),
        ("d = {'s': b''}", "d['s'] += bytes(4000)", "d['s'] = bytes(4000)", "d['s']", 4000),
        ("d = {'t': ()}", "d['t'] += (1.5,) * 500", "d['t'] = d['t'][:1] + (1.5,) * 500", "d['t']", 4000),
        (
            "d = dict.fromkeys('abcd', b'')",
            "for k in d: d[k] += bytes(1000)",
            "for k in d: d[k] = bytes(1000)",
            "d[*]",
            4000,
        ),
        ("one = []; refs = []", "refs.extend([one] * 500)", "refs[:] = [one] * 500", "refs[-1]", 4000),
        ("import io; log = io.StringIO()", "log.write('x' * 4000)", "log.seek(0); log.write('x' * 4000)", "log", 4000),
        (
            "import io; log = io.BytesIO(bytes(100_000))",
            "log.seek(0, 2); log.write(bytes(4000)); log.seek(0)",
            "log.read(4000)",
            "log",
            4000,
        ),
        (
            "class P:\n    def __init__(self): self.trail = []\nps = [P() for _ in range(10)]",
            "for p in ps: p.trail.append(bytes(400))",
            "for p in ps: p.trail[:] = [bytes(400)]",
            "ps[*].trail[-1]",
            4500,
        ),
    ],
)
def test_growth(check, setup, leaky, quiet, path, size):
    report = check(setup, leaky)

    assert (report.verdict, [finding.path for finding in report.findings]) == ("leak", [path])
    assert report.bytes_per_run == pytest.approx(size, rel=0.05)
    assert check(setup, quiet).verdict == "clean"


@pytest.mark.parametrize(("setup", "name"), [("text = ''", "text"), ("d = {'text': ''}", "d['text']")])
def test_value_that_grows_and_then_stops_is_bounded(check, setup, name):
    report = check(setup, f"{name} = ({name} + 'x' * 10_000)[-90_000:]", "-n 16")

    assert (report.verdict, [finding.path for finding in report.findings]) == ("bounded", [name])


@pytest.mark.mechanism
def test_small_cycle_is_clean_and_a_large_one_is_not(check):
    cell = "ring = {{'data': bytes({})}}\nring['self'] = ring\ndel ring"

    large = check("", cell.format(40_000))

    assert (large.verdict, large.findings[0].path, large.findings[0].cell_line.line) == (
        "cycle",
        "dict['self'] → dict",
        3,
    )
    assert check("", cell.format(20_000)).verdict == "clean"


def test_garbage_is_not_charged_for_what_it_shares_with_a_variable(check):
    assert check("", "data = bytes(10**6)\nring = [data]\nring.append(ring)\ndel ring").verdict == "clean"


@pytest.mark.mechanism
def test_cache_that_levels_off_is_bounded(check):
    report = check("cache = {}; n = 0", "n += 1\ncache[n % 20] = bytes(9000)", "")

    assert (report.verdict, report.findings[0].path) == ("bounded", "cache[…]")


CACHE = """
class Cache:
    def __init__(self, capacity, evicts):
        self.capacity, self.evicts, self.items = capacity, evicts, []
    def add(self):
        self.items.append(bytes(9000))
        if self.evicts:
            del self.items[: -self.capacity]
"""


def test_declared_capacity_counts_until_it_is_passed(check):
    assert check(CACHE + "cache = Cache(1000, True)", "cache.add()").verdict == "bounded"
    assert check(CACHE + "cache = Cache(8, False)", "cache.add()").verdict == "leak"
    assert check(CACHE + "cache = Cache(1000, True); cache.log = []", "cache.log.append([])").verdict == "leak"


def test_dead_weak_references_count_in_the_users_list_but_not_in_one_that_c_code_sweeps(check):
    setup = "import sqlite3, weakref; db = sqlite3.connect(':memory:'); mine = []"

    assert check(setup, "db.execute('select 1');", "").verdict in ("bounded", "clean")
    assert check(setup, "mine.append(weakref.ref(set()))").verdict == "leak"


def test_growth_that_keeps_slowing_is_inconclusive(check):
    report = check("kept = []; n = 0", "n += 1\nkept.extend([n] * int(1e5 * 0.9**n))", "-n 40")

    assert report.verdict == "inconclusive"
    assert "try more runs" in str(report)


@pytest.mark.mechanism
def test_two_causes_are_two_findings_with_the_larger_first(check):
    report = check("small, large = [], []", "small.append(bytes(100))\nlarge.append(bytes(90_000))")

    assert [(one.path, one.cell_line.line) for one in report.findings] == [("large[-1]", 3), ("small[-1]", 2)]
    assert report.bytes_per_run == sum(one.bytes_per_run for one in report.findings)


@pytest.mark.parametrize("name", ["history", "run.log.history", "logging.root.filters"])
@pytest.mark.parametrize("later_results", [0, 4])
def test_result_that_was_shown_is_named_as_the_user_knows_it(shell, check, name, later_results):
    shell.run_cell("import logging, types; history = []; run = types.SimpleNamespace(log=lambda: 0)")
    for cell in ["run.log.history = []", name, *["1"] * later_results]:
        shell.run_cell(cell, store_history=True).raise_error()
    try:
        (finding,) = check("", f"{name}.append(bytes(4000))").findings
    finally:
        shell.run_cell(f"{name}.clear()")

    assert finding.path.endswith(name.removeprefix("logging.") + "[-1]")
    assert finding.kind != "notebook"


@pytest.mark.parametrize("move", ["pass", "jobs.reverse()"])
@pytest.mark.mechanism
def test_loop_variable_is_not_the_holder(check, move):
    setup = "import types; jobs = [types.SimpleNamespace(log=[]) for _ in range(2)]"

    report = check(setup, f"{move}\nfor n, job in enumerate(jobs): job.log.append(bytes(4000))")

    assert [finding.path[:5] for finding in report.findings] == ["jobs["]
    assert report.bytes_per_run == pytest.approx(8000, rel=0.05)


def test_throwaway_name_is_a_holder_if_no_other_is(check):
    assert [finding.path for finding in check("_ = []", "_.append(bytes(4000))").findings] == ["_[-1]"]


@pytest.mark.parametrize(
    ("setup", "move", "path"),
    [
        ("jobs = collections.deque([Job(), Job(), Job(), job])", "jobs.rotate()", "jobs[…].log[-1]"),
        ("jobs = [job]", "jobs.insert(0, None)", "jobs[…].log[-1]"),
        ("jobs = {0: job}", "jobs[key + 1] = jobs.pop(key := min(jobs))", "jobs[…].log[-1]"),
        ("jobs = {0: job.log}", "jobs[key + 1] = jobs.pop(key := min(jobs))", "jobs[…][-1]"),
    ],
)
def test_holder_is_followed_as_it_moves_in_its_container(check, setup, move, path):
    setup = f"""
        import collections, weakref
        class Log(list): pass
        class Job:
            def __init__(self): self.log = Log()
        job = Job(); log = weakref.ref(job.log)
        {setup}
        del job
    """

    first = check(setup, f"{move}\nlog().append(bytes(4000))").findings[0]
    quiet = check(setup, f"{move}\nlog()[:] = [bytes(4000)]")

    assert (first.path, first.cell_line.line) == (path, 3)
    assert first.bytes_per_run == pytest.approx(4000, rel=0.05)
    assert quiet.bytes_per_run < 100


def test_entry_put_at_the_front_is_the_one_shown(check, shell):
    (finding,) = check("rows = [bytes(n) for n in range(2000, 2100)]", "rows.insert(0, bytes(4000))").findings

    assert len(shell.ev(finding.path)) == 4000
    assert finding.bytes_per_run == pytest.approx(4000, rel=0.05)


@pytest.mark.parametrize(
    ("module", "making", "adding"),
    [
        ("xml.etree.ElementTree", "Element('root')", "append(library.Element('row', data=bytes(4000)))"),
        ("multidict", "MultiDict()", "add('key', bytes(4000))"),
    ],
)
def test_container_written_in_c_is_a_holder(check, module, making, adding):
    pytest.importorskip(module)
    setup = f"import {module} as library; table = library.{making}"

    (finding,) = check(setup, f"n = 1\ntable.{adding}").findings

    assert (finding.path[:8], finding.cell_line.line) == ("table[…]", 3)
    assert finding.bytes_per_run == pytest.approx(4000, rel=0.15)
    assert check(setup, f"table.clear()\ntable.{adding}").verdict == "clean"


def test_method_that_only_c_code_holds_is_traced_to_where_it_was_passed(kernel):
    kernel.ok("""
import atexit
class Writer:
    def __init__(self):
        self.buffer = bytes(50_000)
        atexit.register(self.flush)
        self.flush()
    def flush(self): pass
""")

    (finding,) = kernel.check("n = 1\nwriter = Writer()").findings

    assert (finding.cell_line.line, finding.source_line.code) == (3, "atexit.register(self.flush)")
    assert kernel.check("writer = Writer()\natexit.unregister(writer.flush)").verdict == "clean"


def test_partial_that_gathers_arguments_is_larger_each_run(check):
    report = check("from functools import partial; call = partial(print)", "call = partial(call, bytes(4000))")

    assert [finding.summary for finding in report.findings] == ["call is larger each run"]


def test_attribute_of_a_container_is_a_cause_apart_from_its_entries(check):
    setup = """
        class Particle:
            def __init__(self): self.trail = []
        class Swarm(list):
            def __init__(self):
                self += [Particle() for _ in range(5)]
                self.log = []
            def step(self):
                for particle in self: particle.trail.append(bytes(2000))
                self.log.append(bytes(4000))
        swarm = Swarm()
    """

    found = [(finding.path, finding.source_line.code) for finding in check(setup, "swarm.step()").findings]

    assert found == [
        ("swarm[*].trail[-1]", "for particle in self: particle.trail.append(bytes(2000))"),
        ("swarm.log[-1]", "self.log.append(bytes(4000))"),
    ]


@pytest.mark.parametrize("cls", ["bytes", "bytearray"])
def test_longer_value_at_a_dead_ones_address_is_no_finding_of_its_own(check, cls):
    setup = f"""
        d, runs = dict.fromkeys("abcd", b"") | {{"a": {cls}()}}, 0
        shorter = [bytes(length) for length in range(16, 256, 16) for _ in range(5000)]
        shorter += [bytearray() for _ in range(20_000)]
    """
    cell = """
        runs += 1
        if runs == 3: del shorter[::2]
        for k in d: d[k] = d[k] + bytes(17 if k == "a" else 1000)
    """

    assert [finding.path for finding in check(setup, cell).findings] == ["d[*]"]


@pytest.mark.parametrize(
    ("make", "longer"),
    [
        ("bytes(length)", "d['a'] + bytes(17)"),
        ("bytearray()", "d['a'] + bytes(4000)"),
        ("numpy.zeros(0)", "numpy.append(d['a'], numpy.zeros(500))"),
    ],
)
def test_entry_is_still_weighed_when_it_moves_to_a_dead_ones_address(check, make, longer):
    setup = f"""
        import numpy
        shorter = [{make} for length in range(0, 256, 16) for _ in range(5000)]
        d, runs = {{"a": shorter[0]}}, 0
    """
    cell = "runs += 1\nif runs == 7: del shorter[::2]\nd['a'] = "

    assert [finding.path for finding in check(setup, cell + longer, "-n 9").findings] == ["d['a']"]
    assert check(setup, cell + "shorter[1][:]", "-n 9").verdict == "clean"


def test_line_whose_entries_stay_is_blamed(check):
    cell = "jobs.extend([[], []]); jobs.append([])\njobs.append(bytes(5000))\ndel jobs[-4:-1]"

    assert check("jobs = []", cell).findings[0].cell_line.line == 3


BACKLOG = """
    import ctypes
    addresses, runs = (ctypes.c_void_p * 14)(), 0
    def step(drained_at):
        global runs
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(job := [runs]))
        addresses[runs], runs = id(job), runs + 1
        for address in addresses if runs == drained_at else ():
            ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))
"""


@pytest.mark.parametrize(("drained_at", "verdict"), [(14, "clean"), (0, "leak")])
@pytest.mark.mechanism
def test_backlog_with_no_holder_is_no_leak_if_it_has_gone_by_the_last_run(check, drained_at, verdict):
    assert check(BACKLOG, f"step({drained_at})").verdict == verdict


@pytest.mark.parametrize(("keep", "verdict"), [("get_ipython().kernel.timers.append", "clean"), ("lose", "leak")])
def test_what_the_kernel_takes_in_the_last_runs_is_no_leak(kernel, keep, verdict):
    kernel.ok("import ctypes\nclass Timer: pass\nget_ipython().kernel.timers, runs = [], 0")
    kernel.ok("def lose(obj): ctypes.pythonapi.Py_IncRef(ctypes.py_object(obj))")

    report = kernel.check(f"runs += 1\nif runs >= 10: {keep}(Timer())", "-n 12")

    assert report.verdict == verdict, str(report)


def test_what_a_backlog_hid_is_explained_once_it_has_gone(check):
    setup = BACKLOG + "    import collections; recent = collections.deque(maxlen=100)"

    report = check(setup, "step(14)\nrecent.append(bytes(10_000))")

    assert (report.verdict, [finding.path[:6] for finding in report.findings]) == ("bounded", ["recent"])


def test_list_that_only_a_running_thread_holds_is_named_by_its_function(shell, check):
    setup = """
        import queue, threading
        jobs = queue.Queue()
        def work():
            done = []
            for job in iter(jobs.get, None):
                done.append(job)
                jobs.task_done()
        worker = threading.Thread(target=work)
        worker.start()
    """

    report = check(setup, "jobs.put([bytes(5000)]); jobs.join()", "")
    shell.run_cell("jobs.put(None); worker.join()")

    assert report.findings[0].path == "work() → local 'done'[-2][0]"  # `job` has the last
    assert report.findings[0].source_line.code == "done.append(job)"


@needs_torch
@pytest.mark.mechanism
def test_each_storage_counts_once(check):
    cell = "t = torch.ones(25_000)\nfirst.append((t, t[1:], t.numpy()))\nsecond.append(t.detach())"

    report = check("import torch; first, second = [], []", cell)

    assert report.bytes_per_run == pytest.approx(100_000, rel=0.03)


@needs_torch
@pytest.mark.parametrize(
    "kept",
    [
        "base[:10]",
        "torch.ones(10**6, device='meta')",
        "torch.ones(1).expand(10**6)",
        "torch.from_numpy(rows[len(kept)])",
    ],
)
def test_tensor_with_no_storage_of_its_own_weighs_little(check, kept):
    setup = "import numpy, torch; kept = []; base = torch.ones(10**6); rows = numpy.ones((20, 200_000))"

    assert 0 < check(setup, f"kept.append({kept})").bytes_per_run < 1000


HIDERS = """
import numpy, torch
w, kept = torch.ones(250_000, requires_grad=True), []
def in_place_on_a_view():
    out = w + 1
    out[:].mul_(w)
    return out.sum()
def hook_that_captures():
    out, scale = w.sum(), torch.ones(250_000)
    out.register_hook(lambda grad: grad * scale[0])
    return out
def future():
    result = torch.futures.Future()
    result.set_result(torch.ones(250_000))
    return result
def slice_of_an_array():
    return torch.from_numpy(numpy.ones(250_000, "float32")[:10])
def record():
    rows = numpy.zeros(1, [("data", "O")])
    rows["data"][0] = b"x" * 10**6
    return rows
"""


@needs_torch
@pytest.mark.parametrize("make", ["in_place_on_a_view", "hook_that_captures", "future", "slice_of_an_array", "record"])
def test_memory_that_a_kept_object_hides_is_credited_to_its_holder(kernel, make):
    kernel.ok(HIDERS)

    report = kernel.check(f"kept.append({make}())", "-n 8")

    assert [finding.path[:8] for finding in report.findings] == ["kept[-1]"], report
    assert report.bytes_per_run == pytest.approx(10**6, rel=0.05)
    assert kernel.check(f"last = {make}()").verdict == "clean"


@needs_torch
def test_hidden_memory_names_its_suspects_if_several_holders_could_have_it(kernel):
    kernel.ok(HIDERS + "others = []")

    report = kernel.check("kept.append(future())\nothers.append(future())", "-n 12")

    assert report.findings[0].kind == "native", report
    assert re.search(r"kept in (kept or others|others or kept) may hold this", str(report))


@needs_torch
@pytest.mark.parametrize(
    ("kept", "other", "kinds"),
    [
        # Older releases do not tell whether a tensor's memory is its own.
        pytest.param("w.sum()", "libc.malloc(100_000)", ["native", "autograd-graph"], marks=needs_torch("2.6")),
        ("(lambda rows: lambda: rows)([])", "libc.malloc(100_000)", ["native", "closure"]),
        ("torch.ones(4).numpy()", "libc.malloc(100_000)", ["native", "container"]),
        ("w.sum()", "ring = numpy.full(2, None); ring[0] = [ring, bytes(100_000)]", ["cycle", "autograd-graph"]),
    ],
)
def test_holder_is_not_credited_with_another_lines_leak(kernel, kept, other, kinds):
    kernel.ok(HIDERS + "import ctypes; libc = ctypes.CDLL(None)")

    report = kernel.check(f"kept.append({kept})\n{other}", "-n 12")

    assert [one.kind for one in report.findings] == kinds, report
    assert report.findings[0].bytes_per_run == pytest.approx(100_000, rel=0.05)


@needs_torch
@pytest.mark.parametrize(
    ("store", "advice"),
    [
        ("kept.append(x)", ["a DataLoader"]),
        pytest.param("kept.append((x * w[0]).sum())", ["store (x * w"], marks=needs_torch(SHOWS_SAVED)),
        ("kept.append(x.clone()); os.open(os.devnull, 0)", ["empty or res", "close what t"]),
    ],
)
def test_descriptors_of_a_workers_batches_go_with_their_holder(kernel, store, advice):
    kernel.ok(HIDERS + "import os; batches = iter(torch.utils.data.DataLoader(torch.ones(99, 999), num_workers=1))")

    report = kernel.check(f"x = next(batches)\n{store}", "-n 14")

    assert [one.advice[:12] for one in report.findings] == advice, report


@needs_torch
def test_tensor_where_an_old_array_was_is_weighed(kernel):
    kernel.ok(HIDERS + "numpy.ones(3_500_000);  # from now on, malloc reuses blocks of this size")
    kernel.ok("old = [numpy.ones(3_000_000)]; above = [numpy.ones(200_000) for _ in range(3)]")

    report = kernel.check("if len(kept) == 2: old.clear()\nkept.append(torch.from_numpy(numpy.ones(125_000)))", "-n 12")

    assert report.bytes_per_run == pytest.approx(10**6, rel=0.05)


@needs_torch
@pytest.mark.parametrize(
    ("kept", "advice"),
    [
        ("w.exp()[:2].exp()", "store w.exp()[:2].exp().detach()"),
        ("torch.ones(250_000)[:10].numpy()", "store torch.ones(250000)[:10].numpy().copy()"),
        ("torch.ones(256, 256).to_sparse()", "empty or reset"),
        ("[torch.ones(9000), open(torch.__file__, 'rb', 0)]", "close it when you are done"),
    ],
)
def test_advice_is_one_that_the_kept_object_takes(check, kept, advice):
    assert check(HIDERS, f"kept.append({kept})").findings[0].advice.startswith(advice)


@needs_torch
def test_the_variable_that_carries_a_graph_is_blamed_and_not_those_that_only_reach_it(check):
    setup = "import torch; loss = gates = None; cell = torch.nn.Linear(64, 64); hidden = torch.zeros(64, 64)"
    cell = "gates = cell(hidden)\nhidden = gates.tanh(){}\nloss = hidden.sum()"

    (finding,) = check(setup, cell.format("")).findings

    assert (finding.path, finding.cell_line.line) == ("hidden.grad_fn", 3)
    assert check(setup, cell.format(".detach()")).verdict == "clean"


@needs_torch(SHOWS_SAVED)
@pytest.mark.mechanism
def test_line_that_built_the_graph_is_given(check):
    report = check(MODEL + "kept = []", "out = model(torch.randn(128, 64))\nscore = out.mean()\nkept.append(score)")

    assert "graph built by line 2:  out = model(" in str(report)
