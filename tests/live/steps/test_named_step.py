import argparse
import dis
import functools
import gc
import inspect
import json
import linecache
import pickle
import sys
import textwrap
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import CodeType

import pytest
from support import needs_torch

from leakmagic.heap.roots import frame_roots
from leakmagic.runtime.faults import Faults
from leakmagic.steps.named.bytecode import with_test
from leakmagic.steps.named.place import body
from leakmagic.steps.named_step import NamedStep
from leakmagic.steps.target import Target

pytestmark = pytest.mark.versions
before_monitoring = pytest.mark.skipif(sys.version_info >= (3, 12), reason="sys.monitoring does the work")


class Job:
    """A script's namespace, and a count of its steps."""

    def __init__(self, folder):
        self.folder, self.names, self.steps, self.faults = folder, {"__name__": "__main__"}, 0, Faults()
        self.target = Target("step", list, [self.names], lambda frame: False)

    def compiled(self, source, name="job.py"):
        path = self.folder / name
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return compile(path.read_text(), str(path), "exec")

    def run(self, source, name="job.py"):
        exec(self.compiled(source, name), self.names)

    def count(self):
        self.steps += 1

    def step(self, step):
        return NamedStep(step, lambda: self.count(), self.target, self.faults)

    @contextmanager
    def following(self, step):
        self.named = self.step(step)
        del step
        self.named.start()
        try:
            yield self.named
        finally:
            self.named.stop()


def hooks():
    return sys.gettrace(), sys.getprofile(), threading.gettrace(), threading.getprofile()


@contextmanager
def traced_by(function):
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = Job(tmp_path)
    monkeypatch.setattr(threading, "_trace_hook", None)  # coverage's, like the one below
    with traced_by(None):
        before = hooks()
        yield job
        assert (hooks(), job.faults.causes) == (before, {})


DEFINITIONS = """
import asyncio, functools

def plain(x=0): return x
def decorate(function):
    @functools.wraps(function)
    def wrapper(*args): return function(*args)
    return wrapper
def carelessly(function):
    def wrapper(*args): return function(*args)
    return wrapper
@decorate
def decorated(): pass
@decorate
def decorated_too(): pass
@carelessly
def careless(): pass
@carelessly
def careless_too(): pass
def outer():
    def nested(): pass
    nested()
def make(n):
    return lambda: n
made, made_too = make(1), make(2)
def generator():
    yield 1
    yield 2
async def coroutine():
    await asyncio.sleep(0)
    await asyncio.sleep(0)
def spin(n=3):
    while n:
        n -= 1
class Service:
    def handle(self): pass
    def plain(self): pass
    def __call__(self): pass
    @decorate
    def wrapped(self): pass
    @classmethod
    def build(cls): pass
    @staticmethod
    def static(): pass
class Child(Service): pass
class Other:
    def handle(self): pass
service, child, alias = Service(), Child(), plain

def everything():
    plain(), decorated(), decorated_too(), careless(), careless_too(), outer(), made(), made_too(), spin()
    list(generator()), asyncio.run(coroutine()), Other().handle(), Service.build(), Service.static()
    for one in (service, child):
        one.handle(), one.plain(), one.wrapped(), one()
"""
NAMES = {
    **dict.fromkeys(["plain", "alias", "decorated", "careless", "nested", "outer.<locals>.nested", "made", "spin"], 1),
    **dict.fromkeys(["generator", "coroutine", "Service.build", "Service.static", "job.plain"], 1),
    **dict.fromkeys(["Child.handle", "child.handle", "child.wrapped", "service"], 1),
    **dict.fromkeys(["Service.handle", "Service.wrapped"], 2),
    "absent": 0,
}


@pytest.mark.parametrize("is_defined", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_each_call_of_a_name_counts_once(job, name, is_defined):
    if is_defined:
        job.run(DEFINITIONS)

    with job.following(name):
        if not is_defined:
            job.run(DEFINITIONS)
        job.run("everything(); everything(); everything()", "main.py")
    job.names["everything"]()

    assert job.steps == 3 * NAMES[name]


@pytest.mark.mechanism
@pytest.mark.parametrize(
    "step",
    ["plain", "decorated", "careless", "made", "child.handle", "child.wrapped", "child", "functools.partial(plain, 1)"],
)
def test_each_call_of_a_callable_counts_once(job, step):
    job.run(DEFINITIONS)

    with job.following(eval(step, job.names)):
        job.run("everything(); everything()", "main.py")

    assert job.steps == 2


@pytest.mark.parametrize("step", ["step", "job.py:2"])
def test_code_before_the_first_step_is_not_traced(job, step):
    job.names["hooks"] = hooks
    code = job.compiled("def step():\n    pass\nseen = hooks()\nstep()")

    with job.following(step):
        exec(code, job.names)

    assert (job.names["seen"], job.steps) == ((None,) * 4, 1)


def test_step_that_is_defined_anew(job):
    job.run("def step(): pass", "old.py")

    with job.following("step"):
        job.run("def step(): pass\nstep(); step()")

    assert job.steps == 2


@pytest.mark.mechanism
@pytest.mark.parametrize("name", ["shop.till.Till.ring", "Till.ring", "t.Till.ring"])
def test_step_that_is_imported_later(job, monkeypatch, name):
    (job.folder / "shop").mkdir()
    (job.folder / "shop" / "till.py").write_text("class Till:\n    def ring(self): pass\n")
    monkeypatch.syspath_prepend(job.folder)

    with job.following(name):
        assert "shop" not in sys.modules
        job.run("import shop.till as t\nt.Till().ring(); t.Till().ring()")
    del sys.modules["shop"], sys.modules["shop.till"]

    assert job.steps == 2


def test_a_bare_name_is_not_a_librarys_function_unless_it_was_imported(job):
    with job.following("dumps"):
        json.dumps(1)
    with job.following("json.dumps"):
        job.count = lambda: Job.count(job) or json.dumps(1)
        json.dumps(1)

    assert job.steps == 1


@pytest.mark.mechanism
@pytest.mark.parametrize("is_defined", [True, False])
@pytest.mark.parametrize("step", ["step", "job.py:2"])
def test_threads_old_and_new(job, step, is_defined):
    code, threads = job.compiled("def step():\n    pass"), []
    job.count = lambda: threads.append(threading.get_ident())
    if is_defined:
        exec(code, job.names)
    with ThreadPoolExecutor(1) as old, ThreadPoolExecutor(1) as new:
        old.submit(int).result()

        with job.following(step):
            if not is_defined:
                exec(code, job.names)
            for pool in (old, new):
                pool.submit(job.names["step"]).result()

        assert threads == [pool.submit(threading.get_ident).result() for pool in (old, new)]


LINES = """
import contextlib
total = 0
for i in range(3):
    total += max(
        i,
        1,
    )
    with contextlib.nullcontext():
        squares = [n * n for n in range(5)]
    try:
        if i == 1:
            continue
    finally:
        total += 1
    n = 2
    while n:
        n -= 1
for epoch in range(2):
    # a comment
    for batch in range(4):
        pass
"""
PASSES = {2: 1, 3: 3, 4: 3, 5: 3, 8: 3, 9: 3, 12: 1, 14: 3, 16: 4, 17: 4, 18: 2, 20: 8}


@pytest.mark.parametrize("form", ["module", "prepared", "function"])
@pytest.mark.parametrize("line", PASSES)
def test_each_pass_through_a_line_counts_once(job, line, form):
    source = f"def main():{textwrap.indent(LINES, '    ')}main()" if form == "function" else LINES
    code = job.compiled(source, "my job.py")

    with job.following(f"my job.py:{line + (form == 'function')}") as named:
        exec(named.prepared(code) if form == "prepared" else code, job.names)

    assert job.steps == PASSES[line]


RUNNING = """
def main():
    kept = 0
    with job.following("job.py:5"):
        for i in range(6):
            kept += step()
    return kept
def step():
    return 1
"""


@pytest.mark.mechanism
def test_line_of_a_running_frame_keeps_its_variables_through_a_snapshot(job):
    job.names["job"] = job
    job.count = lambda: Job.count(job) or frame_roots()
    job.run(RUNNING)

    assert (job.names["main"](), job.steps) == (6, 6)


def test_first_call_keeps_its_arguments_through_a_snapshot(job):
    job.count = lambda: Job.count(job) or frame_roots()

    with job.following("step"):
        job.run("step = lambda x: x\nresult = step(5)")

    assert (job.names["result"], job.steps) == (5, 1)


def test_steps_count_once_while_a_tracer_takes_over(job):
    saved = []

    def tracer(frame, event, argument):
        if frame.f_code.co_filename.endswith("job.py"):
            job.named.on_traced(frame, event)
            return tracer if event == "call" else None
        return None

    def on_step():
        job.steps += 1
        frame = next(frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "main")
        if job.steps == 2:
            saved[:] = sys.gettrace(), frame.f_trace
            frame.f_trace = tracer
            sys.settrace(tracer)
        elif job.steps == 4:
            sys.settrace(saved[0])
            frame.f_trace = saved[1]
            job.named.resume()

    job.names["job"], job.count = job, on_step
    job.run(RUNNING)

    assert (job.names["main"](), job.steps) == (6, 6)


@pytest.mark.mechanism
def test_line_of_a_cell(job):
    source = "# the magic\nfor i in range(3):\n    pass\n"
    linecache.cache["<cell>"] = (len(source), None, source.splitlines(keepends=True), "<cell>")
    job.target = Target("cell", list, [job.names], lambda frame: False, tuple(source.splitlines()), "<cell>")

    with job.following("3") as named:
        exec(compile(source, "<cell>", "exec"), job.names)

    assert (job.steps, named.description) == (3, "a pass through this cell, line 3")


def test_descriptions(job):
    job.run(DEFINITIONS, "C:job.py")

    assert job.step("C:job.py:3").description == "a pass through C:job.py, line 3"
    assert job.step("Service.handle").description == "a call of Service.handle"
    assert job.step(job.names["child"].handle).description == "a call of Service.handle"


@pytest.mark.parametrize(
    ("step", "error", "cause"),
    [
        ("", ValueError, "is not a step"),
        ("step()", ValueError, "is not a step"),
        ("job.py:", ValueError, "is not a step"),
        ("absent.py:3", ValueError, "absent.py cannot be read"),
        ("broken.py:1", ValueError, "not valid Python"),
        ("job.py:2", ValueError, "no code on line 2"),
        ("job.py:99", ValueError, "no code on line 99"),
        ("3", ValueError, "FILE:3"),
        ("time.sleep", TypeError, "not written in Python"),
        (time.sleep, TypeError, "written in Python"),
        (functools.partial(len), TypeError, "written in Python"),
        (Job, TypeError, "not the class Job"),
        (3, TypeError, "written in Python"),
    ],
)
def test_bad_step_is_refused(job, step, error, cause):
    job.compiled("x = 1\n# nothing\ny = 2")
    (job.folder / "broken.py").write_text("def")

    with pytest.raises(error, match=cause):
        job.step(step)


def test_finding_the_step_runs_no_code_of_the_users(job):
    job.run("""
        asked = []
        class Proxy:
            def __getattribute__(self, name): asked.append(name)
            inner = property(asked.append)
        proxy = Proxy()
        def step(): pass
    """)

    for name in ("proxy", "proxy.step", "proxy.inner.step"):
        with job.following(name):
            job.names["step"]()

    assert (job.names["asked"], job.steps) == ([], 0)


def test_step_keeps_nothing_alive(job):
    job.run(DEFINITIONS)
    references = [weakref.ref(job.names["child"]), weakref.ref(job.names["Child"])]

    with job.following(job.names["child"].handle):
        job.names.pop("child").handle()
        del job.names["Child"]
        gc.collect()

        assert (job.steps, [one() for one in references]) == (1, [None, None])


FAILING = """
def step(x: int, *, y=2):
    "Divides."
    try:
        return y / x
    finally:
        del y
"""


@pytest.mark.mechanism
def test_function_looks_the_same_and_gets_its_own_code_back(job):
    def looks():
        with pytest.raises(ZeroDivisionError) as caught:
            job.names["step"](0)
        shown = traceback.format_tb(caught.tb.tb_next)
        return shown, inspect.signature(job.names["step"]), job.names["step"].__doc__

    code = job.compiled(FAILING)
    constants = code.co_consts[::-1]

    with job.following("step"):
        exec(code, job.names)
        followed = looks()
        assert hooks() == (None,) * 4

    assert followed == looks()
    assert code.co_consts[::-1] == constants
    assert any(job.names["step"].__code__ is one for one in constants)


def test_step_can_be_pickled_by_value(job):
    cloudpickle = pytest.importorskip("cloudpickle")
    job.run(FAILING)

    with job.following("step"):
        pickled = cloudpickle.dumps(job.names["step"])

        assert (pickle.loads(pickled)(2), job.steps, b"leakmagic" in pickled) == (1, 0, False)


@pytest.mark.mechanism
@pytest.mark.parametrize("step", ["step", "job.py:4"])
def test_a_debugger_sees_the_same_events(job, step):
    def events():
        seen = []

        def tracer(frame, event, argument):
            if frame.f_code.co_filename.endswith("job.py"):
                seen.append((event, frame.f_lineno))
            return tracer

        with traced_by(tracer):
            with job.following(step):
                job.run(FAILING + "step(1); step(2)")
            followed, seen[:] = seen[:], []
            job.run(FAILING + "step(1); step(2)")
        return followed, seen

    job.compiled(FAILING)
    followed, plain = events()

    assert (followed, job.steps) == (plain, 2)


@pytest.mark.parametrize("step", ["step", "job.py:4"])
@pytest.mark.parametrize("from_thread", [False, True])
def test_stop_from_inside_a_step(job, step, from_thread):
    def on_step():
        job.steps += 1
        with ThreadPoolExecutor(1) as pool:
            pool.submit(job.named.stop).result() if from_thread else job.named.stop()

    job.count = on_step
    code = job.compiled("def step():\n    pass\nfor i in range(3):\n    step()")

    with job.following(step):
        exec(code, job.names)
        assert (job.steps, hooks()) == (1, (None,) * 4)


def instructions(code):
    """With each jump and handler named by the index of its instruction."""
    listed = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
    tests = [i for i, one in enumerate(listed) if one.opname == "LOAD_CONST" and one.argval is NotImplemented]
    listed = [one for i, one in enumerate(listed) if not any(0 <= i - test < 3 for test in tests)]

    def index(offset):
        return sum(one.offset < offset for one in listed)

    jumps = dis.hasjrel + dis.hasjabs
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())
    return [
        (one.opname, index(one.argval) if one.opcode in jumps else one.arg, lines[one.offset], *one[8:])
        for one in listed
    ], [(*map(index, one[:3]), *one[3:]) for one in handlers]


def codes_in(code):
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from codes_in(constant)


@before_monitoring
def test_insertion_changes_nothing_else():
    gap = "def f():\n    x = 1" + "\n" * 300 + "    while x:" + "\n" * 300 + "        x = 0\n"

    for code in codes_in(compile(inspect.getsource(argparse) + gap, "file", "exec")):
        offsets = {body(code)[0].offset, body(code)[-1].offset}
        assert instructions(with_test(code, offsets, NotImplemented, on_jumps=True)) == instructions(code)


MODELS = """
import torch
from torch import nn
model = nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.ReLU())
"""


@pytest.mark.mechanism
@needs_torch
@pytest.mark.parametrize(
    ("step", "steps"), [("model", 2), ("model.forward", 2), (None, 2), ("nn.Sequential.forward", 4)]
)
def test_a_module_means_its_forward(job, step, steps):
    job.run(MODELS)

    with job.following(step or job.names["model"]):
        job.run("for i in range(2): model(torch.ones(2))", "main.py")

    assert job.steps == steps


COMPILED = """
import torch
graphs = []
def backend(graph, inputs):
    graphs.append(graph)
    return graph.forward
def inner(x):
    return x.sin()
def step(x):
    return inner(x) + 1
def loop():
    for i in range(3):
        fast(x)
x, fast = torch.ones(2), torch.compile(step, backend=backend, fullgraph=True)
"""


@needs_torch("2.1")
@pytest.mark.parametrize("history", ["", "loop()", "eager"])
@pytest.mark.parametrize(("name", "steps"), [("step", 3), ("fast", 3), ("inner", 0), ("job.py:12", 3)])
@pytest.mark.compiles
def test_compiled_code_neither_recompiles_nor_breaks(job, name, steps, history):
    job.run(COMPILED)
    job.names["torch"]._dynamo.reset()
    if history == "loop()":
        job.names["loop"]()

    with job.following(name):
        if history == "eager":
            job.names["step"](job.names["x"])
            job.steps = 0
        job.names["loop"]()
    job.names["loop"]()

    assert (len(job.names["graphs"]), job.steps) == (1, steps)


def test_no_function_keeps_a_hook(job):
    with job.following("nested"):
        job.run("def outer():\n    def nested(): pass\n    return nested\nmade = [outer(), outer()]")

    made = [*job.names["made"], job.names["outer"]()]
    assert [one.__code__.co_consts for one in made] == [(None,)] * 3
