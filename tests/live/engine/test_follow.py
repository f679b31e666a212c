"""Following a job that runs once. Each leak has a look-alike that stays quiet."""

import json
import platform
import re
import textwrap

import pytest
from support import run_script, without_faults

import leakmagic
from leakmagic.detect import recording
from leakmagic.detect.verdict import decide

TRAIN = """
def train():
    {before}
    for step in range({steps}):
        job.tick()
        {body}
"""


@pytest.fixture
def followed(tmp_path):
    """In a process of its own, whose heap is small. `code` may define things; `call` is followed."""

    def followed(code, call="train()", arguments="", after=""):
        block = f"with leakmagic.follow({arguments}) as job:\n    {call}\njob.report.export('report.json')"
        run_script(tmp_path, "\n".join(["import leakmagic", textwrap.dedent(code), block, textwrap.dedent(after)]))
        return without_faults(leakmagic.load(tmp_path / "report.json"))

    return followed


def loop(before, body, steps=300):
    return TRAIN.format(before=before, body=body.replace("\n", "\n        "), steps=steps)


@pytest.mark.mechanism
def test_local_of_a_running_function_is_the_holder(followed):
    report = followed(loop("seen = []", "seen.append(bytes(5000))"))

    (finding,) = report.findings
    assert (report.verdict, report.executions, report.to_dict()["run_unit"]) == ("leak", 300, "step")
    assert (finding.path, finding.bytes_per_run) == ("train() → local 'seen'[-1]", pytest.approx(5048, rel=0.02))
    assert (finding.cell_line.code, finding.source_line.code) == ("train()", "seen.append(bytes(5000))")
    assert "per step" in str(report) and " run" not in str(report)  # noqa: PT018
    assert re.search(r"that is free lasts for [\d,]+ more steps, about \d+ \w+", str(report))


@pytest.mark.parametrize(
    ("before", "body"),
    [
        ("seen = []", "seen[:] = [bytes(5000)]"),
        ("import random; random.seed(1)", "batch = [bytes(1000) for _ in range(random.randrange(500))]"),
        ("import random; random.seed(2)", "batch = bytes(random.randrange(10**6))"),
        ("pass", "if step == 100: import decimal, unittest"),
    ],
)
def test_healthy_loop_is_quiet(followed, before, body):
    report = followed(loop(before, body))

    assert report.verdict in ("clean", "bounded"), report


@pytest.mark.mechanism
@pytest.mark.parametrize(
    ("body", "verdict"), [("seen.append(bytes(5000))", "leak"), ("seen[:] = [bytes(5000)]", "clean")]
)
def test_first_snapshot_that_other_threads_put_off_is_still_the_start(followed, body, verdict):
    put_off = """
from leakmagic.engine.follow import stepper
answers = [True] * 4
stepper.is_in_backward_elsewhere = lambda adapters: bool(answers and answers.pop())
"""

    report = followed(put_off + loop("seen = []", body))

    assert (report.verdict, report.executions) == (verdict, 300)
    assert "after 6 warm-ups" in str(report)


def test_rebound_local_has_its_line(followed):
    (finding,) = followed(loop("log = ''", "other = step\nlog = log + 'x' * 3000")).findings

    assert (finding.path, finding.source_line.code) == ("train() → local 'log'", "log = log + 'x' * 3000")


@pytest.mark.parametrize("start", [400, 950])
def test_leak_that_starts_late_is_found_with_its_own_rate(followed, start):
    report = followed(loop("seen = []", f"if step >= {start}: seen.append(bytes(50_000))", steps=1000))

    assert (report.verdict, report.bytes_per_run) == ("leak", pytest.approx(50_000, rel=0.05))
    assert "seen.append" in report.findings[0].source_line.code


@pytest.mark.parametrize(("period", "epochs"), [(50, 16), (700, 4)])
@pytest.mark.mechanism
def test_leak_once_an_epoch_has_its_period_and_line(followed, period, epochs):
    body = f"if step % {period} == {period - 1}: best[step] = bytes(2_000_000)"
    report = followed(loop("best = {}", body, steps=period * epochs))

    (finding,) = report.to_dict()["findings"]
    assert (report.verdict, finding["period"], finding["source_line"]["code"]) == ("leak", period, body)
    assert report.bytes_per_run == pytest.approx(2_000_000 / period, rel=0.05)


@pytest.mark.mechanism
def test_list_that_is_emptied_each_epoch_has_a_height_and_a_period(followed):
    report = followed(loop("pass", "if step % 70 == 0: outputs = []\noutputs.append(bytes(10_000))", steps=400))

    assert report.verdict == "bounded"
    assert re.search(r"'outputs' climbs by 69\d kB and falls back, every 70 steps", report.findings[0].summary)


def test_long_epochs_list_is_bounded_though_its_steady_climb_is_read_ever_more_seldom(followed):
    report = followed(loop("seen = []", "if step % 3000 == 0: seen.clear()\nseen.append(bytes(5000))", steps=10_000))

    (finding,) = report.findings
    assert (report.verdict, finding.path) == ("bounded", "train() → local 'seen'[-1]")
    assert int(re.search(r"every ([\d,]+) steps", str(report))[1].replace(",", "")) == pytest.approx(3000, rel=0.01)


def test_string_that_starts_again_each_epoch_is_bounded(followed):
    report = followed(loop("pass", "if step % 70 == 0: log = ''\nlog = log + 'x' * 10_000", steps=600))

    assert report.verdict == "bounded", report
    assert re.search(r"'log' climbs by \d\d\d kB or more and falls back, every 70 steps", report.findings[0].summary)


@pytest.mark.parametrize("store", ["cache[step % 500] = bytes(9000)", "if step < 500: log = log + 'x' * 9000"])
def test_growth_that_stops_after_the_last_routine_snapshot_is_bounded(followed, store):
    report = followed(loop("cache, log = {}, ''", store, steps=1000))

    assert report.verdict == "bounded", report
    assert "' grew by 4." in report.findings[0].summary


@pytest.mark.parametrize(("limit", "verdict"), [("len(self.items) < self.capacity", "bounded"), ("True", "leak")])
def test_limit_that_the_job_never_reaches(followed, limit, verdict):
    code = f"""
class Buffer:
    def __init__(self): self.items, self.capacity = [], 5000
    def push(self, item):
        if {limit}:
            self.items.append(item)
""" + loop("buffer = Buffer()", "buffer.push(bytes(4000))")

    report = followed(code)

    assert (report.verdict, report.findings[0].path) == (verdict, "train() → local 'buffer'.items[-1]"), report
    assert report.bytes_per_run == pytest.approx(4048, rel=0.05)


@pytest.mark.mechanism
def test_leak_stands_when_its_function_has_returned_and_another_takes_the_steps(followed):
    code = loop("seen = []", "seen.append(bytes(5000))") + "def test():\n    for _ in range(3000): job.tick()"

    report = followed(code, "train(); test()")

    assert (report.verdict, report.findings[0].path) == ("leak", "train() → local 'seen'[-1]")
    assert followed(code, "for _ in range(5): train()").verdict == "bounded"


def test_local_of_each_epochs_function_is_bounded_though_other_steps_lie_between(followed):
    code = loop("seen = []", "seen.append(bytes(16_000))", 200) + "def test():\n    for _ in range(122): job.tick()"

    report = followed(code, "for _ in range(4): train(); test()")

    assert report.verdict == "bounded", report
    assert re.search(r"'seen' climbs by 3.\d+ MB and falls back, every 32\d steps", report.findings[0].summary)


def test_each_function_in_turn_has_its_own_leak(followed):
    code = loop("seen = []", "seen.append(bytes(40_000))", 500)

    report = followed(code + code.replace("train", "tune"), "train(); tune()")

    assert sorted(one.path for one in report.findings) == [f"{name}() → local 'seen'[-1]" for name in ("train", "tune")]


@pytest.mark.parametrize(
    ("before", "noise"),
    [
        ("data = [bytes(16_000) for _ in range(3000)]", "if step == 300: del data"),
        ("pass", "if step % 200 == 0: outputs = []\noutputs.append(bytes(160_000))"),
    ],
    ids=["freed", "sawtooth"],
)
def test_late_leak_is_found_below_an_earlier_peak(followed, before, noise):
    report = followed(loop(f"seen = []; {before}", f"{noise}\nif step > 700: seen.append(bytes(8000))", steps=2400))

    assert (report.verdict, [one.path for one in report.findings]) == ("leak", ["train() → local 'seen'[-1]"]), report


def test_list_that_is_cleared_is_not_blamed_for_its_neighbour(followed):
    body = "model.outputs.append(bytes(100_000))\nif step % 250 == 249: model.outputs.clear(); model.means.append(0.5)"

    report = followed("import types" + loop("model = types.SimpleNamespace(outputs=[], means=[])", body, steps=1250))

    assert [(one.path, one.bytes_per_run) for one in report.findings] == [("train() → local 'model'.means[-1]", 1)]


def test_short_pause_at_the_end_is_no_limit(followed):
    assert followed(loop("seen = []", "if step < 1000: seen.append(bytes(9000))", steps=1030)).verdict == "leak"


@pytest.mark.parametrize(("close", "verdict"), [("os.close", "clean"), ("int", "leak")])
def test_descriptor_once_an_epoch(followed, close, verdict):
    report = followed(loop("import os", f"if step % 100 == 99: {close}(os.dup(1))", steps=3000))

    assert (report.verdict, "descriptor open" in str(report)) == (verdict, verdict == "leak"), report


def test_native_cache_that_takes_ever_less_is_bounded(followed):
    before = "import ctypes, random; libc, shapes = ctypes.CDLL(None), set(); random.seed(0)"
    body = "shape = int(random.expovariate(0.2))\nif shape not in shapes: shapes.add(shape); libc.malloc(500_000)"

    assert followed(loop(before, body, steps=1500), arguments="ignore='*shapes*'").verdict == "bounded"


def test_ignored_growth_leaves_the_verdict(followed):
    report = followed("losses = []" + loop("pass", "losses.append(step / 3)"), arguments="ignore='losses'")

    assert (report.verdict, "Ignored: losses[-1]" in str(report)) == ("clean", True)


@pytest.mark.parametrize(("free", "verdict"), [("pass", "leak"), ("libc.free(block)", "clean")])
@pytest.mark.mechanism
def test_native_memory(followed, free, verdict):
    before = "import ctypes; libc = ctypes.CDLL(None); libc.malloc.restype = ctypes.c_void_p"
    report = followed(loop(before, f"block = ctypes.c_void_p(libc.malloc(3000))\n{free}", steps=1000))

    assert report.verdict == verdict, report
    if verdict == "leak":
        assert (report.findings[0].kind, report.bytes_per_run) == ("native", pytest.approx(3000, rel=0.1))
        assert "libc.malloc(3000)" in report.findings[0].source_line.code


@pytest.mark.mechanism
def test_garbage_is_weighed_and_left_to_the_users_collector(followed):
    code = """
import gc
gc.disable()
freed, before = [], None
class Ring:
    def __init__(self): self.data, self.me = bytes(100_000), self
    def __del__(self): freed.append(1)
def state():
    return gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), gc.get_debug(), len(gc.callbacks), gc.get_stats()
""" + loop("global before; before = state()", "Ring(); assert state() == before")

    report = followed(code, after="assert not freed and state() == before")

    assert (report.verdict, report.bytes_per_run) == ("cycle", pytest.approx(100_000, rel=0.05))
    assert "Ring" in report.findings[0].summary


@pytest.mark.mechanism
def test_nothing_is_kept_alive(followed):
    code = """
import weakref
class Batch(list): pass
def train():
    for epoch in range(5):
        outputs = Batch()
        for step in range(40):
            batch = Batch()
            job.tick()
            outputs.append(bytes(5000))
            probe = weakref.ref(batch)
            del batch
            assert probe() is None, (epoch, step)
        probe = weakref.ref(outputs)
        del outputs
        assert probe() is None, epoch
"""
    report = followed(code, after="import sys; assert sys.gettrace() is sys.getprofile() is None")

    assert (report.verdict, report.findings[0].source_line.code) == ("bounded", "outputs.append(bytes(5000))")


def test_our_own_memory_is_flat_over_a_million_steps(followed):
    code = """
import gc, sys
from leakmagic.counters import malloc
levels = [0, 0]
def train():
    for step in range(1_400_000):
        job.tick()
        if step in (400_000, 1_399_999):
            gc.collect()  # this empties Python's free lists, which count as in use
            levels[step > 400_000] = malloc.exact_bytes() + 64 * sys.getallocatedblocks()
"""
    report = followed(code, after="assert levels[1] - levels[0] < 500_000, levels")

    assert (report.verdict, report.executions) == ("clean", 1_400_000)


SERVICE = """
import asyncio
from concurrent.futures import ThreadPoolExecutor
class Service:
    def __init__(self): self.sessions = {}
    def handle(self, request):
        self.sessions[request * STRIDE] = bytearray(6000)
    async def answer(self, request):
        await asyncio.sleep(0)
        self.sessions[request * STRIDE] = bytearray(6000)
async def serve(service):
    for request in range(600):
        await asyncio.create_task(service.answer(request))
service, pool = Service(), ThreadPoolExecutor(3)
pool.submit(int).result()
"""


@pytest.mark.parametrize(
    ("step", "call"),
    [
        ("'Service.answer'", "asyncio.run(serve(service))"),
        ("service.handle", "[pool.submit(service.handle, n).result() for n in range(600)][:0]"),
        ("'script.py:8'", "any(map(service.handle, range(600)))"),
    ],
    ids=["async", "thread", "line"],
)
def test_named_step(followed, step, call):
    report = followed(f"{SERVICE}STRIDE = 1", call, step)

    assert (report.verdict, report.executions, report.findings[0].path) == ("leak", 600, "service.sessions[…]"), report
    assert "self.sessions[request * STRIDE] =" in report.findings[0].source_line.code
    assert followed(f"{SERVICE}STRIDE = 0", call, step).verdict == "clean"


@pytest.mark.parametrize(
    ("arguments", "call", "reason"),
    [
        ("'Service.absent'", "pass", "a call of Service.absent, was not reached"),
        ("", "job.tick(); job.tick()", "2 steps are too few"),
        ("", "pass", "no optimizer stepped and no module was called"),
    ],
)
def test_too_little_evidence_is_inconclusive(followed, arguments, call, reason):
    report = followed("", call, arguments)

    assert (report.verdict, report.bytes_per_run, reason in str(report)) == ("inconclusive", None, True), report


@pytest.mark.parametrize(("store", "verdict"), [("seen.append(bytes(5000))", "leak"), ("seen[:] = [0]", "clean")])
def test_with_no_step_a_second_is_one(followed, store, verdict):
    code = f"""
import time
from leakmagic.steps.seconds import Seconds
Seconds.__init__.__defaults__ = (0.05,)  # less than a snapshot takes
def work():
    seen, session = [], job._follower._session
    while (second := session.executions) < 40:
        {store}
        while session.executions == second:  # one store a second, however slow the machine is
            time.sleep(0.001)
"""
    report = followed(code, "work()")

    assert (report.verdict, report.to_dict()["run_unit"]) == (verdict, "second"), report
    assert [one.source_line.code for one in report.findings] == [store] * (verdict == "leak")


@pytest.mark.mechanism
def test_exports_are_live_and_an_exception_leaves_the_evidence(tmp_path, capsys):
    seen, verdicts, file = [], [], tmp_path / "live.json"

    def train(job):
        for step in range(100):
            job.tick()
            seen.append(bytes(5000))
            if step in (0, 99):
                verdicts.append(json.loads(file.read_text())["verdict"])
        raise MemoryError

    with pytest.raises(MemoryError), leakmagic.follow(export=file) as job:
        train(job)

    assert verdicts == ["inconclusive", "leak"]
    assert leakmagic.load(file) == job.report
    assert "The job ended with MemoryError" in str(job.report)
    assert re.search(r"leakmagic: so far: LEAK .* stored by ", capsys.readouterr().err, re.DOTALL)


def test_slow_diagram_does_not_hold_the_live_report_still(tmp_path):
    """A step or a snapshot takes 0.1 s, and a diagram 1 s."""
    code = """
import os, subprocess, leakmagic, simulated_clock
seen, page, rewrites, run = [], 0, 0, subprocess.run
subprocess.run = lambda *arguments, **options: simulated_clock.sleep(1) or run(*arguments, **options)
with leakmagic.follow(export="live.html") as job:
    for step in range(300):
        simulated_clock.sleep(0.1)
        job.tick()
        seen.append(bytes(5000))
        page, earlier = os.stat("live.html").st_ino, page
        rewrites += step >= 100 and page != earlier
assert job.report.verdict == "leak"
assert 9 <= rewrites <= 12, rewrites
"""
    run_script(tmp_path, code)


@pytest.mark.mechanism
def test_fault_of_ours_stops_following_and_not_the_job(monkeypatch, capsys):
    monkeypatch.setattr("leakmagic.heap.snapshot.frame_roots", lambda: 1 / 0)

    with leakmagic.follow() as job:
        done = [job.tick() for _ in range(50)]

    assert (len(done), job.report.verdict) == (50, "inconclusive")
    assert "following stopped after 2 steps, since leakmagic itself failed" in capsys.readouterr().err


@pytest.mark.mechanism
def test_what_a_signal_handler_raises_in_our_work_reaches_the_job(followed):
    code = """
import signal
from leakmagic.heap import snapshot
def on_alarm(*_): raise TimeoutError
signal.signal(signal.SIGUSR1, on_alarm)
roots = snapshot.frame_roots
def interrupted():
    snapshot.frame_roots = roots
    signal.raise_signal(signal.SIGUSR1)
    return roots()
timeouts = []
def train():
    for step in range(100):
        if step == 6: snapshot.frame_roots = interrupted
        try: job.tick()
        except TimeoutError: timeouts.append(step)
"""
    assert followed(code, after="assert timeouts == [6], timeouts").verdict == "clean"


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"step": "not a name"}, ValueError), ({"export": "absent/a.json"}, OSError), ({"ignore": [1]}, TypeError)],
)
def test_bad_arguments_are_refused_at_once(arguments, error):
    with pytest.raises(error):
        leakmagic.follow(**arguments)


def test_following_cannot_be_nested_and_leaves_checks_possible():
    with leakmagic.follow(), pytest.raises(RuntimeError, match="cannot be nested"), leakmagic.follow():
        pass

    assert leakmagic.check(int).verdict == "clean"


@pytest.mark.mechanism
def test_full_deque_that_rarely_takes_a_heavy_entry_is_bounded(followed):
    before = "from collections import deque; window = deque([None] * 5000, maxlen=5000)"

    report = followed(loop(before, "window.append(bytes(200_000) if step % 400 == 3 else None)", steps=3000))

    assert report.verdict == "bounded", report


@pytest.mark.mechanism
def test_recording_gives_the_reports_verdict_again(followed, tmp_path, monkeypatch):
    monkeypatch.setenv(recording.VARIABLE, str(tmp_path / "job.json.xz"))

    report = followed(loop("seen = []", "seen.append(bytes(5000))"))

    decision = decide(recording.load(tmp_path / "job.json.xz"))
    assert (decision.verdict, round(decision.growths[0].bytes_per_run)) == ("leak", report.bytes_per_run)


@pytest.mark.mechanism
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads glibc's main arena")
def test_our_work_leaves_no_holes_for_the_jobs_small_blocks(tmp_path):
    """Small blocks that fill our holes would not split the job's large ones, and its fragmentation would not show."""
    source = """
        import _thread, ctypes, os, leakmagic
        libc, follow, kept = ctypes.PyDLL(None), leakmagic.follow, []
        libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
        if os.environ["INLINE"]:  # then we start no thread of our own
            _thread.start_new_thread = lambda *arguments, start=_thread.start_new_thread: start(*arguments)

        def fill_holes():
            count, end = 0, libc.sbrk(0)
            while libc.sbrk(0) == end:
                libc.malloc(2000)
                count += 1
            return count

        with follow() as job:
            fill_holes()
            for _ in range(100):
                kept.append(bytes(100))
                job.tick()
            print(fill_holes())
    """

    ours, inline = (int(run_script(tmp_path, source, INLINE=inline)) for inline in ("", "1"))

    assert inline > 1000
    assert ours < inline / 5, (ours, inline)
