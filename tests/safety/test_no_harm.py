"""A check must not crash the process, change its state, run its objects' code, or keep them alive."""

import gc
import itertools
import logging
import sys
import threading
import time
import traceback
import warnings
import weakref

import pytest
from support import SHOWS_SAVED, has_torch, needs_torch, run_script

import leakmagic
from leakmagic.counters import allocators
from leakmagic.runtime.collector import Collector
from leakmagic.steps.cell import Cell

traces_a_long_loop = pytest.mark.real_clock
"""By the simulated clock the tracer's readings are nearly free, and it would take them all, for minutes.

What these tests assert does not depend on how many it takes.
"""

SHELL = """
        from IPython.core.interactiveshell import InteractiveShell
        from leakmagic.heap.handle import Handle
        from leakmagic.features.inspector.pages import Query
        from leakmagic import libraries
        from leakmagic.features.inspector.views import Inspector
        shell = InteractiveShell.instance()
        shell.run_line_magic("load_ext", "leakmagic")

        def drill(name, levels):
            inspector = Inspector(lambda filename: None, shell.user_ns, libraries.loaded, lambda: 2**40)
            variables = inspector.look(Handle(), Query(text=name)).contents.rows
            handles = [next(one.handle for one in variables if one.reference == name)]
            for _ in range(levels):
                handles = [one.handle for handle in handles[:6] for one in inspector.look(handle).contents.rows]
"""


@traces_a_long_loop
@needs_torch
@pytest.mark.parametrize("stage", ["before", "during"])
def test_million_node_chain_can_be_freed_after_a_look(tmp_path, stage):
    source = f"""{SHELL}
        shell.run_cell("import torch; w = torch.ones((), requires_grad=True); total = w + 0")
        grow = "for _ in range({{}}): total = total + 1"
        shell.run_cell(grow.format({1_000_000 * (stage == "before")}))
        shell.run_cell("%%leakcheck -n 3 -w 1\\n" + grow.format({1 if stage == "before" else 250_000}))
        drill("total", 1)
        shell.run_cell("%leakwhy")
        shell.run_cell("del total; print('freed')")
    """

    printed = run_script(tmp_path, source)

    assert "total chains each run's autograd graph" in printed
    assert printed.endswith("freed\n")


@traces_a_long_loop
@needs_torch
def test_chain_that_another_thread_built_can_be_freed_after_a_look(tmp_path):
    source = """
        import concurrent.futures, torch, leakmagic
        w, history = torch.ones((), requires_grad=True), []
        total, pool = w + 0, concurrent.futures.ThreadPoolExecutor(1)
        def work():
            global total
            for _ in range(30_000):
                total = total + 1
                history.append(total)
        for _ in range(200_000): w + 1  # each thread numbers its own nodes, so now the other's look old
        print(leakmagic.check(lambda: pool.submit(work).result(), runs=3).verdict)
        history.clear(); del total; print("freed")
    """

    assert run_script(tmp_path, source) == "leak\nfreed\n"


@needs_torch
def test_context_that_outlives_its_node_can_be_looked_at(tmp_path):
    source = """
        import torch, leakmagic
        w, kept = torch.ones(3, requires_grad=True), []
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                kept.append(ctx)
                return x * 2
        print(leakmagic.check(lambda: Double.apply(w), runs=6).findings[0].path)
        print(leakmagic.check(lambda: kept.append(Double()), runs=6).findings[0].kind)
    """

    assert run_script(tmp_path, source) == "kept[-1]\ncontainer\n"


@pytest.mark.versions
def test_process_that_has_awaited_a_future_can_be_looked_at(tmp_path):
    """Python 3.12.0 to 3.12.5 list freed objects among the referents of `_asyncio`."""
    source = """
        import asyncio, faulthandler, leakmagic
        faulthandler.dump_traceback_later(60, exit=True)
        asyncio.run(asyncio.sleep(0.01))
        print(leakmagic.check(lambda: None).verdict)
        asyncio.run(asyncio.sleep(0.01))
    """

    assert run_script(tmp_path, source) == "clean\n"


@traces_a_long_loop
def test_list_nested_a_million_deep(tmp_path):
    source = f"""{SHELL}
        shell.run_cell("nest = []\\nfor _ in range(700_000): nest = [nest]")
        shell.run_cell("%%leakcheck -n 4 -w 0\\nfor _ in range(75_000): nest = [nest]")
        drill("nest", 1)
        shell.run_cell("%leakwhy")
        shell.run_cell("del nest; print('freed')")
    """

    printed = run_script(tmp_path, source)

    assert "1. each new nest holds the one before it" in printed
    assert printed.endswith("freed\n")


SPIES = """
import collections, functools, numpy
try:
    import torch
except ImportError:
    torch = None
calls = []
NAMES = "repr str len iter eq hash sizeof bool getitem contains reversed dir getattr getattribute".split()
def spying(name, real):
    def method(self, *args):
        if armed: calls.append(name)
        if real is None: raise AttributeError(name)
        return real(self, *args)
    return method
def spy_methods(base):
    found = {f"__{n}__": spying(n, getattr(base, f"__{n}__")) for n in NAMES if hasattr(base, f"__{n}__")}
    found["__getattr__"] = spying("getattr", None)
    found["__class__"] = property(spying("class", type))
    return found
armed = False
Meta = type("Meta", (type,), {k: v for k, v in spy_methods(type).items() if k not in ("__class__", "__getattr__")})
def spy(base, **more):
    methods = {k: v for k, v in spy_methods(base).items() if k != "__hash__" or base.__hash__}
    return (Meta if type(base) is type else type(base))("Spy", (base,), {**methods, **more})
classes = [spy(base) for base in (object, list, dict, set, tuple, str, bytes, int, collections.deque, Exception)]
Array = spy(numpy.ndarray)
makers = [*classes, lambda: numpy.ones(2000).view(Array)]
if torch:
    def observed(cls, func, types, args=(), kwargs=None):
        if armed: calls.append("torch function")
        with torch._C.DisableTorchFunction():
            return func(*args, **(kwargs or {}))
    Tensor = spy(torch.Tensor, __torch_function__=classmethod(observed))
    makers.append(lambda: (torch.ones(2000, requires_grad=True) * 2).as_subclass(Tensor))
old = [make() for make in makers]
kept, keyed, owner = classes[1](), classes[2](), classes[0]()
owner.rows = []
rows = owner.rows
"""
SPIED_CELL = """
armed = False
made = [make() for make in makers]
list.extend(kept, made)
dict.__setitem__(keyed, made[0], made)
rows.append(made[2])
ring = [made[:], bytes(50_000)]; ring.append(ring)
armed = True
"""


@pytest.mark.versions
def test_no_code_of_the_users_objects_runs(tmp_path):
    source = f"""{SHELL}
        shell.run_cell({SPIES!r}).raise_error()
        shell.run_cell_magic("leakcheck", "-n 8 --export a.html", {SPIED_CELL!r})
        for name in ("kept", "keyed", "owner", "old"):
            drill(name, 2)
            shell.run_line_magic("leakwhy", name)
        shell.run_line_magic("leakwhy", "")
        print(sorted(set(shell.user_ns["calls"])))
    """

    printed = run_script(tmp_path, source)

    assert printed.startswith("LEAK")
    assert printed.endswith("\n[]\n")


def test_proxy_written_in_c_is_not_asked_for_its_targets_dict():
    wrapt = pytest.importorskip("wrapt")
    asked = []

    class Remote:
        def __getattribute__(self, name):
            asked.append(name)
            return object.__getattribute__(self, name)

    proxy = wrapt.ObjectProxy(Remote())
    proxy.rows = rows = []
    asked.clear()

    leakmagic.check(lambda: rows.append([proxy]), runs=6)

    assert asked == []


@needs_torch("2.3")
def test_copy_on_write_tensor_is_not_copied():
    import torch

    snapshot = torch.ones(200_000)._lazy_clone()

    assert leakmagic.check(lambda: snapshot.shape).verdict == "clean"
    assert torch._C._is_cow_tensor(snapshot)


@needs_torch
def test_no_unpack_hook_or_recomputation_fires(shell, check):
    setup = """
        import torch
        from torch.utils.checkpoint import checkpoint
        w, kept, unpacked, computed = torch.ones(2000, requires_grad=True), [], [], [0]
        def block(x):
            computed[0] += 1
            return x.sin().cos()
    """
    cell = """
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: unpacked.append(1) or t):
            kept.append((w * w).exp())
        kept.append(checkpoint(block, w * 2, use_reentrant=False))
    """

    report = check(setup, cell)
    shell.run_line_magic("leakwhy", "w")

    assert report.findings[0].kind == "autograd-graph"
    assert (shell.user_ns["unpacked"], shell.user_ns["computed"]) == ([], [report.executions])


@needs_torch("2.1")
@pytest.mark.parametrize("compiled", [False, True])
def test_training_is_bit_identical_to_plain_runs(tmp_path, compiled):
    source = f"""
        import random, numpy, torch, leakmagic
        def train(run):
            torch.manual_seed(0); random.seed(0); numpy.random.seed(0)
            nn = torch.nn
            model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.ReLU(True), nn.Linear(32, 1))
            optimizer, history = torch.optim.Adam(model.parameters()), []
            def forward(x):
                x = x * 2
                torch._dynamo.graph_break()
                return model(x)
            if {compiled}:
                torch._dynamo.reset(); torch._dynamo.utils.counters.clear()
                forward = torch.compile(forward, backend="aot_eager")
            def step():
                optimizer.zero_grad()
                loss = forward(torch.randn(16, 8) * numpy.random.rand())[:, 0].mul_(0.5 + random.random()).pow(2).mean()
                loss.backward()
                optimizer.step()
                history.append(loss)
            run(step)
            tensors = [*model.state_dict().values(), torch.get_rng_state()]
            graphs = dict(torch._dynamo.utils.counters["frames"])
            return [t.tolist() for t in tensors], random.getstate(), numpy.random.get_state()[1].tolist(), graphs
        plain = train(lambda step: [step() for _ in range(12)])
        print(plain == train(lambda step: print(leakmagic.check(step, runs=10).findings[0].cell_line.code)))
    """

    assert run_script(tmp_path, source) == "history.append(loss)\nTrue\n"


def settings():
    gc.collect()  # Python 3.12 freezes its immortal objects here, and again after any unfreeze
    collector = (
        gc.isenabled(),
        gc.get_threshold(),
        gc.get_debug(),
        gc.get_freeze_count(),
        gc.callbacks[:],
        gc.garbage[:],
    )
    streams = sys.stdout, sys.stderr, dict(vars(sys.stdout)), dict(vars(sys.stderr))
    return collector, sys.gettrace(), sys.getprofile(), streams, warnings.filters[:], sys.excepthook, sys.displayhook


@pytest.fixture
def debugger():
    def trace(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(trace)
    yield
    sys.settrace(before)


@pytest.mark.versions
@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("run", [1, 3, 6, 8])  # warming up, the first measured, after a snapshot, traced
def test_settings_are_as_they_were(shell, debugger, error, run):
    shell.user_ns.update(kept=[], error=error, run=run)
    shell.run_cell("pass")  # IPython leaves marks of its own on the streams
    before = (
        settings(),
        dict(vars(shell.display_pub)),
        shell.system,
        {k: v[:] for k, v in shell.events.callbacks.items()},
    )

    shell.run_cell("%%leakcheck -q -n 6\nkept.append([])\nif error and len(kept) == run: raise error")

    assert len(shell.user_ns["kept"]) == (run if error else 8)
    assert (settings(), vars(shell.display_pub), shell.system, shell.events.callbacks) == before


@pytest.mark.versions
def test_interrupt_at_any_moment_leaves_the_settings(tmp_path):
    source = """
        import gc, signal, sys, timeit, leakmagic
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        def state():
            gc.collect()  # as in settings()
            return gc.isenabled(), gc.get_debug(), gc.get_freeze_count(), gc.callbacks[:], sys.gettrace()
        kept = []
        def step(): kept.append([kept])
        whole = min(timeit.repeat(lambda: leakmagic.check(step, runs=6), gc.enable, number=1, repeat=3))
        def is_interrupted_after(seconds):
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds)
                leakmagic.check(step, runs=6)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                return True
            return False
        before = state()
        for moment in range(1, 40):
            for attempt in range(40):
                is_interrupted = is_interrupted_after(whole * moment / 50)
                assert state() == before, (moment, state())
                if is_interrupted: break
                whole *= 0.8  # the machine has become faster
            assert is_interrupted
        print(leakmagic.check(step, runs=6).verdict)
    """

    assert run_script(tmp_path, source) == "leak\n"


@pytest.mark.versions
def test_collector_that_was_disabled_or_frozen_stays_so(tmp_path):
    source = """
        import gc, leakmagic
        kept = []
        gc.disable(); gc.freeze()
        frozen = gc.get_freeze_count()
        report = leakmagic.check(lambda: kept.append([]), runs=6)
        print(report.findings[0].path, gc.isenabled(), 0.99 * frozen < gc.get_freeze_count() <= frozen)
    """

    assert run_script(tmp_path, source) == "kept[-1] False True\n"


class Payload:
    pass


@pytest.mark.versions
def test_what_the_step_drops_or_collects_is_freed_at_once():
    plain, rings = [Payload() for _ in range(10)], [Payload() for _ in range(10)]
    for ring in rings:
        ring.itself = ring
    del ring
    survivors = []

    def step():
        probes = weakref.ref(plain.pop()), weakref.ref(rings.pop())
        survivors.append(probes[0]())
        gc.collect()
        survivors.append(probes[1]())

    leakmagic.check(step, runs=8)

    assert survivors == [None] * 20


@pytest.mark.versions
def test_report_and_panel_keep_nothing_alive(kernel):
    kernel.ok("import gc, weakref\nclass Big: pass\nkept = []\nwatched = [Big()]\ngc.disable()")
    kernel.ok("%%leakcheck -o report --watch watched\nkept.append([Big(), bytes(5000)])")
    kernel.ok("%leakwhy kept[-1]")

    alive = "probes = [weakref.ref(big) for big, _ in kept] + [weakref.ref(watched[0])]\ndel kept, watched\n"

    assert kernel.ok(alive + "print(sum(probe() is not None for probe in probes))").stdout == "0\n"


@pytest.mark.versions
@pytest.mark.parametrize(
    "store",
    [
        "kept.append([Big(), lambda: 0])",
        "kept.append(caught())",
        "kept[:] = [(kept[:], Big())]",
    ],
)
def test_check_leaves_no_cycle_that_holds_the_users_objects(tmp_path, store):
    source = f"""
        import gc, weakref, leakmagic
        alive, kept = weakref.WeakSet(), []
        class Big:
            def __init__(self): alive.add(self)
        def fail(big): raise ValueError
        def caught():
            try: fail(Big())
            except ValueError as error: return error
        def step(): {store}
        gc.disable()
        leakmagic.check(step, runs=8)
        kept.clear()
        print(len(alive))
    """

    assert run_script(tmp_path, source) == "0\n"


@pytest.mark.versions
def test_generator_that_was_traced_keeps_nothing_of_ours():
    def count():
        while True:
            yield

    counter, kept = count(), []
    leakmagic.check(lambda: (next(counter), kept.append(Payload())), runs=6)
    probe, kept = weakref.ref(kept[0]), None

    assert (probe(), counter.gi_frame.f_trace, counter.gi_frame.f_trace_lines) == (None, None, True)


@pytest.mark.versions
def test_frames_that_we_looked_at_can_still_be_cleared():
    errors, probes = [], []

    def fail():
        payload = Payload()
        payload.data = bytes(50_000)
        probes.append(weakref.ref(payload))
        raise ValueError

    def step():
        try:
            fail()
        except ValueError as error:
            errors.append(error)

    leakmagic.check(step, runs=8)
    for error in errors:
        traceback.clear_frames(error.__traceback__)

    # On 3.10 any trace function leaves each frame a copy of its variables, and the last run is traced.
    untraced = probes[:-1] if sys.version_info < (3, 11) else probes
    assert (len(probes), [probe() for probe in untraced]) == (10, [None] * len(untraced))


@pytest.mark.versions
def test_loop_check_and_caught_errors_leave_nothing_in_the_shell(shell):
    shell.run_cell("%%leakcheck -q --loop\nfor i in range(100):\n    x = i").raise_error()
    catching = "try: get_ipython().run_cell_magic('leakcheck', '-q', '1 / 0')\nexcept ZeroDivisionError: pass\n"
    shell.run_cell(catching * 2).raise_error()
    gc.collect()

    assert "showtraceback" not in vars(shell)
    assert [obj for obj in gc.get_objects() if type(obj) is Cell and obj.lines[-1] == "    x = i"] == []


@pytest.mark.versions
def test_tracing_undoes_no_other_threads_write_to_a_shared_variable():
    kept, counts = [], []

    def step():
        count = 0

        def work():
            nonlocal count
            for _ in range(20):
                count += 1
                time.sleep(0.0001)

        kept.append([])
        worker = threading.Thread(target=work)
        worker.start()
        while worker.is_alive():
            pass
        counts.append(count)

    leakmagic.check(step, runs=3)

    assert counts == [20] * 5


def test_chain_that_a_thread_keeps_extending_is_not_followed_for_ever(tmp_path):
    source = """
        import faulthandler, threading, time, leakmagic
        faulthandler.dump_traceback_later(300, exit=True)
        newest = [[]]
        def extend():
            while True:
                for _ in range(2000):
                    newest[0].append([])
                    newest[0] = newest[0][0]
                time.sleep(0.001)
        threading.Thread(target=extend, daemon=True).start()
        print(leakmagic.check(lambda: None, runs=3).executions)
    """

    assert run_script(tmp_path, source) == "5\n"


@pytest.mark.versions
def test_check_may_end_at_any_call_in_another_threads_collection():
    """A profiler is called where Python could switch threads."""
    for moment in itertools.count():
        collector, events = Collector(), itertools.count()
        collector.hold_garbage(lambda: False)

        def switch(*event, moment=moment, collector=collector, events=events):
            if next(events) == moment:
                collector.close()

        sys.setprofile(switch)
        try:
            collector.on_collection({"generation": 0})
        finally:
            sys.setprofile(None)
            collector.close()
        assert gc.get_debug() == 0
        if next(events) <= moment:
            break
    assert moment > 5


def test_busy_threads_get_no_error_and_no_blame(tmp_path):
    source = """
        import sys, threading, leakmagic
        errors, table, done = [], {}, threading.Event()
        threading.excepthook = errors.append
        def build_tuples():
            while not done.is_set():
                tuple([n] for n in range(3000))
        def churn():
            while not done.is_set():
                table.update({n: [n] for n in range(200)})
                table.clear()
        sys.setswitchinterval(1e-4)
        threads = [threading.Thread(target=work) for work in (build_tuples, churn)]
        for thread in threads: thread.start()
        kept = []
        try:
            leaky = [leakmagic.check(lambda: kept.append(bytes(50_000)), runs=14) for _ in range(3)]
            quiet = [leakmagic.check(lambda: None) for _ in range(3)]
        finally:
            done.set()
        print(errors, {report.findings[0].path for report in leaky}, [r for r in quiet if r.verdict == "leak"])
    """

    assert run_script(tmp_path, source) == "[] {'kept[-1]'} []\n"


@pytest.mark.versions
def test_snapshot_leaves_no_object_among_the_steps(tmp_path):
    source = """
        import json, leakmagic
        kept = []
        leakmagic.check(lambda: kept.append([]), runs=12).export("report.json")
        series = next(one for one in json.load(open("report.json"))["series"] if one["name"] == "list")
        print({count - run for run, count in zip(series["executions"], series["values"])})
    """

    assert run_script(tmp_path, source) == "{-2}\n"  # one for each run after the two warm-ups


def test_without_glibcs_counter_the_rest_works(monkeypatch):
    monkeypatch.setattr(allocators, "current", lambda: None)
    kept = []

    assert leakmagic.check(lambda: kept.append([]), runs=6).findings[0].path == "kept[-1]"
    assert "resident set" in str(leakmagic.check(lambda: None))


@needs_torch
def test_without_torchs_private_features_the_rest_works(monkeypatch):
    import torch

    monkeypatch.delattr(torch._C._autograd, "_get_sequence_nr", raising=False)
    weight, kept = torch.ones(5000, requires_grad=True), []

    report = leakmagic.check(lambda: kept.append(weight.exp().sum()), runs=6)

    assert (report.findings[0].kind, report.findings[0].path) == ("autograd-graph", "kept[-1].grad_fn")
    lacking = str(report).partition("Not measured, since this torch does not tell: ")[2].rstrip(".").split("; ")
    assert "the line that built the graph" in lacking
    assert len(lacking) == 1 or not has_torch(SHOWS_SAVED)


def test_pytests_capture_is_not_a_leak(capsys, caplog, recwarn):
    def step():
        print("x" * 500)
        print("y" * 500, file=sys.stderr)
        logging.getLogger("app").warning("step %s", "done")
        warnings.warn("old option", DeprecationWarning, stacklevel=1)

    warnings.simplefilter("always")
    leakmagic.assert_no_leaks(step)


@pytest.mark.versions
def test_pytests_capture_is_not_a_leak_without_its_fixtures():
    def step():
        print("x" * 5000)
        logging.getLogger("app").error("step %s", [0] * 500)
        warnings.warn("old option", DeprecationWarning, stacklevel=1)

    leakmagic.assert_no_leaks(step)


@pytest.mark.versions
def test_readings_between_runs_intern_no_strings(monkeypatch):
    """Each takes a slot of Python's table of them. Its next resize would pass for megabytes of native growth."""
    intern, interned, counts = sys.intern, [0], [0] * 42

    def counting(text):
        interned[0] += 1
        return intern(text)

    monkeypatch.setattr(sys, "intern", counting)
    runs = iter(range(42))

    leakmagic.check(lambda: counts.__setitem__(next(runs), interned[0]), runs=40)

    assert counts[-1] - counts[10] < 30
