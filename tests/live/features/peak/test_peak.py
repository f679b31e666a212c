"""The height of a run and its line, from each way in, with memray and without."""

import gc
import json
import pickle
import queue
import re
import subprocess
import sys
import threading
import weakref
from collections import Counter
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pytest
import simulated_clock
from support import SHOWS_SAVED, needs_torch, run_script, without_faults

import leakmagic
from leakmagic import libraries
from leakmagic.features.peak import marks
from leakmagic.features.peak.heights import HeightMeter
from leakmagic.heap.kinds import Adapter, DeviceMark

MB = 1_000_000
NUMPY = "import numpy as np\nx = np.ones(1_000_000)\n"
PEAK = "-n 3 --peak"
pytestmark = pytest.mark.skipif(not find_spec("memray"), reason="needs memray")


@pytest.fixture(params=["measured by memray", "approximate"])
def method(request, monkeypatch):
    """Gives the words with which the report names the way in which the host is measured."""
    if request.param == "approximate":
        monkeypatch.setitem(sys.modules, "memray", None)
    return request.param


@pytest.fixture
def quick_lines(monkeypatch):
    """By the usual simulated clock each line is slow, and so is measured by itself."""
    monkeypatch.setattr(simulated_clock, "SECONDS_PER_NOW", 1e-6)
    simulated_clock.reset()


def by_role(peak):
    return sum((Counter({part.role: part.bytes}) for part in peak.parts), Counter())


@pytest.mark.mechanism
def test_memory_inside_one_line_counts_and_is_temporary(check):
    setup = NUMPY + "def spread(x):\n    total = np.abs(np.tile(x, 5) - 1).sum()\n    return total"

    report = check(setup + "\ndef work(): return spread(x)", "n = 1\nn = work()\nn = 2", PEAK)

    peak = report.peak
    assert report.verdict == "clean"
    assert peak.bytes_by_device == {"cpu": pytest.approx(80 * MB, rel=0.05)}
    assert (peak.cell_line.line, peak.source_line.line) == (3, 4)
    assert by_role(peak)["temporary"] == pytest.approx(80 * MB, rel=0.05)
    assert [(one.role, one.bytes) for one in peak.parts if one.path == "x"] == [
        ("other", pytest.approx(8 * MB, rel=0.01))
    ]
    assert "measured by memray" in str(report)


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param("rows = [(n, str(n)) for n in range(50_000)]", marks=pytest.mark.mechanism),
        "rows = []\n    for n in range(50_000):\n        rows.append((n, str(n)))",
    ],
)
def test_small_objects_go_to_their_variable(check, quick_lines, lines):
    peak = check(f"def parse():\n    {lines}\n    return len(rows)", "parse();", PEAK).peak

    size = 8.4 * MB if sys.version_info < (3, 12) else 7.6 * MB  # a short string has become 16 bytes smaller
    assert peak.bytes == pytest.approx(size, rel=0.05)
    assert "str(n)" in peak.source_line.code
    assert (peak.parts[0].role, peak.parts[0].path) == ("other", "parse() → local 'rows'")


@pytest.mark.parametrize(
    "row",
    [
        pytest.param("(m, m)", marks=pytest.mark.mechanism),
        "(m, m, m)",
        "(m, m, m, m)",
        "(m, m, m, m, m)",
        "[]",
        "{'m': m}",
        "str(m)",
    ],
)
def test_quick_loop_is_blamed_on_the_line_that_keeps_the_most(check, quick_lines, row):
    setup = f"""
        def parse():
            rows, m = [], 10**30
            for n in range(10_000):
                rows.append(n)
                rows.append({row})
                last = n
            return len(rows)
    """

    assert check(setup, "parse();", PEAK).peak.source_line.code == f"rows.append({row})"


@pytest.mark.parametrize(
    ("own", "blamed"), [("rows.append(bytes(400))", "rows.append(bytes(400))"), ("last = n", "rows.append((n + 0.5,))")]
)
def test_quick_loop_that_calls_a_function_is_blamed_by_bytes_and_not_by_objects(check, quick_lines, own, blamed):
    setup = f"""
        def keep(rows, n):
            rows.append((n + 0.5,))
        def parse():
            rows = []
            for n in range(10_000):
                {own}
                keep(rows, n)
    """

    assert check(setup, "parse();", PEAK).peak.source_line.code == blamed


def test_line_in_a_quick_loop_is_blamed_for_what_it_takes_only_once(check, quick_lines):
    setup = """
        def parse():
            rows = []
            for n in range(10_000):
                rows.append(bytes(400))
                size = len([bytes(20_000_000 if n == 7000 else 0), pause(n == 7000)])
        from simulated_clock import sleep as pause
    """

    assert "20_000_000" in check(setup, "parse();", PEAK).peak.source_line.code


def test_run_that_first_frees_the_last_runs_small_objects_has_no_height(check, quick_lines):
    report = check("", "rows = []\nfor n in range(20_000):\n    rows.append(bytes(400))", PEAK)

    assert report.peak.bytes < MB
    assert float(re.search(r"first frees ([\d.]+) MB", str(report))[1]) == pytest.approx(9.1, rel=0.1)


@pytest.mark.versions
@pytest.mark.parametrize("earlier", ["pass", "numbers = list(map(float, range(2000)))"], ids=["first", "after smaller"])
def test_small_objects_that_no_longer_fit_in_the_capture_are_counted(check, quick_lines, monkeypatch, earlier):
    monkeypatch.setattr(
        marks.MemrayMark, "is_full", property(lambda mark: mark._sees_objects and mark._intervals > 250)
    )
    setup = f"""
        def parse():
            {earlier}
            rows = []
            for n in range(50_000):
                rows.append(bytes(400))
            return len(bytes(10_000_000))
    """

    report = check(setup, "parse();", PEAK)

    assert report.peak.bytes == pytest.approx(32.8 * MB, rel=0.05)
    assert "measured by memray" in str(report)


@pytest.mark.parametrize("callback", ["Clock.tick", "Clock().tock"])
def test_collectors_callback_does_not_shift_the_stop_at_a_lines_end(check, callback):
    setup = f"""
        import gc, itertools
        class Clock:
            def tick(phase, info): pass
            def tock(self, phase, info): pass
        callback, runs = {callback}, itertools.count()
        def parse():
            gc.callbacks.append(callback)
            rows = [*map(gc.collect, [0] * next(runs)), *map(bytes, [400] * 20_000)]
            gc.callbacks.remove(callback)
            return len(rows)
    """

    peak = check(setup, "parse();", PEAK).peak

    assert (peak.parts[0].role, peak.parts[0].path) == ("other", "parse() → local 'rows'")
    assert "peak moves" not in " ".join(peak._notes)


def test_loops_header_is_not_blamed_for_a_pause_in_its_last_round(check, quick_lines, monkeypatch):
    monkeypatch.setattr("leakmagic.features.peak.intervals._LONGEST_INTERVAL", float("inf"))  # only the pause ends one
    setup = """
        import itertools, simulated_clock
        def parse():
            rows = []
            for n in itertools.chain(range(10_000), map(simulated_clock.sleep, [5])):
                rows.append(bytes(400))
            return len(rows)
    """

    assert check(setup, "parse();", PEAK).peak.source_line.code == "rows.append(bytes(400))"


def test_quick_line_after_a_quick_loop_is_blamed_for_what_it_takes(check, quick_lines, method):
    cell = "sizes = []\nfor n in range(300):\n    sizes.append([n])\nblock = np.empty(4_000_000)\ndel block"

    assert check(NUMPY, cell, PEAK).peak.cell_line.code == "block = np.empty(4_000_000)"


@needs_torch(SHOWS_SAVED)
def test_holes_that_a_backward_pass_leaves_do_not_count(check):
    setup = """
        import torch
        torch.set_num_threads(1)
        model = torch.nn.Sequential(*(one for _ in range(16) for one in (torch.nn.Linear(64, 64), torch.nn.Tanh())))
        x = torch.randn(8192, 64)
    """

    peak = check(setup, "loss = model(x).mean()\nloss.backward()", PEAK).peak

    assert peak.bytes == pytest.approx(18 * 8192 * 64 * 4, rel=0.03)
    assert (peak.parts[0].role, peak.parts[0].path) == ("activations", "model[*]")


@needs_torch(SHOWS_SAVED)
def test_picture_has_each_line_once_with_what_it_has_built(check):
    setup = """
        import torch
        model = torch.nn.Sequential(*(one for _ in range(8) for one in (torch.nn.Linear(64, 64), torch.nn.Tanh())))
        x = torch.randn(8192, 64)
    """
    cell = "loss = (model(x) + x + x).mean()\nn = x.repeat(9, 1).sum()\nloss.backward()\nmodel.zero_grad()"

    stages = check(setup, cell, PEAK).peak._stages

    assert [(stage.line.line, stage.is_peak) for stage in stages] == [(2, False), (3, True), (4, False), (5, False)]
    assert [round(stage.bytes_by_role.get("activations", 0) / MB) for stage in stages] == [17, 17, 17, 0]


@pytest.mark.parametrize("last", ["m = len(x + x)", "len(x + x)", "for _ in range(2): m = len(x + x)"])
def test_picture_has_a_last_line_that_keeps_nothing(check, last):
    stages = check(NUMPY, f"n = np.tile(x, 6).sum()\n{last}", PEAK).peak._stages

    assert [(stage.line.line, round(stage.bytes_by_role["temporary"] / MB)) for stage in stages] == [(2, 48), (3, 8)]


def test_what_another_thread_takes_counts(check):
    setup = NUMPY + "from concurrent.futures import ThreadPoolExecutor"
    cell = "with ThreadPoolExecutor(1) as pool:\n    list(pool.map(lambda n: np.tile(x, 6).sum(), range(3)))"

    assert check(setup, cell, PEAK).peak.bytes == pytest.approx(48 * MB, rel=0.2)


def test_what_another_thread_takes_as_an_interval_begins_counts_once(tmp_path):
    source = """
        import sys, threading, time, numpy as np
        from leakmagic.features.peak.heights import HeightMeter
        def borrow():
            while meter:
                block = np.empty(48_000_000, np.uint8)
                time.sleep(0)
                del block
                time.sleep(0)
        sys.setswitchinterval(1000)  # the thread runs only when we let go of the GIL
        meter = HeightMeter()
        meter.open()
        threading.Thread(target=borrow).start()
        for _ in range(2000):
            meter.begin()
            time.sleep(0)
            meter.end()
        heights, meter = meter.heights(), meter.close()
        print(max(one.high["cpu"] for one in heights) - min(one.end["cpu"] for one in heights))
    """

    assert int(run_script(tmp_path, source)) == pytest.approx(48 * MB, rel=0.1)


def test_what_only_the_first_run_takes_is_not_put_down_to_other_threads(check, monkeypatch):
    monkeypatch.setattr("leakmagic.features.peak.study._OTHERS_SECONDS", -1)  # as if a kernel's threads had been busy
    cell = "if table is None:\n    table = np.tile(x, 10)\nn = np.tile(x, 3).sum()"

    report = check(NUMPY + "table = None", cell, PEAK)

    assert report.peak.bytes == pytest.approx(24 * MB, rel=0.05)
    assert "Other threads" not in str(report)


def test_run_that_frees_first_has_its_peak_where_it_comes_back(check):
    report = check(NUMPY + "a = 0", "del a\nn = 1\na = x + 1\nn = 2", PEAK)

    assert (report.peak.bytes < MB, report.peak.cell_line.code) == (True, "a = x + 1")
    assert float(re.search(r"first frees ([\d.]+) MB", str(report))[1]) == pytest.approx(8, rel=0.01)


@pytest.mark.mechanism
def test_run_that_takes_nothing_gets_no_advice(check):
    peak = check("", "n = 1", PEAK).peak

    assert (peak.bytes < 100_000, peak.cell_line.line, peak.source_line, peak.advice) == (True, 2, None, ())


@pytest.mark.mechanism
def test_without_memray_it_samples_inside_a_line_and_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "memray", None)
    sample, seen_by, was_seen = marks.SampledMark._sample, weakref.WeakSet(), queue.SimpleQueue()

    def sample_and_tell(mark):
        sample(mark)
        with mark._lock:
            if mark._high - mark._start > 30 * MB and mark not in seen_by:
                seen_by.add(mark)
                was_seen.put(True)

    def step():
        len([np.empty(40 * MB, np.uint8), sys.gettrace() and was_seen.get(timeout=60)])

    monkeypatch.setattr(marks.SampledMark, "_sample", sample_and_tell)

    report = without_faults(leakmagic.check(step, runs=3, peak=True))

    assert report.peak.bytes == pytest.approx(40 * MB, rel=0.05)
    assert "approximate, since memray is not installed" in str(report)


def test_without_memray_small_objects_are_counted(check, quick_lines, monkeypatch):
    monkeypatch.setitem(sys.modules, "memray", None)
    setup = "def parse():\n    rows = []\n    for n in range(50_000):\n        rows.append((n, str(n)))"

    peak = check(setup, "parse();", PEAK).peak

    assert peak.bytes == pytest.approx(8.4 * MB, rel=0.15)
    assert (peak.source_line.code, peak.parts[0].path) == ("rows.append((n, str(n)))", "parse() → local 'rows'")


def test_without_mallocs_count_the_resident_set_is_sampled(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "memray", None)
    monkeypatch.setattr("leakmagic.counters.allocators.current", lambda: None)

    report = check(NUMPY, "a = np.ones(10_000_000)\ndel a", PEAK)

    assert report.peak.bytes == pytest.approx(80 * MB, rel=0.1)
    assert "approximate" in str(report)


def test_profiler_is_left_running_and_the_peak_is_approximate():
    def step():
        table = np.ones(1_000_000)
        del table

    sys.setprofile(profiler := lambda frame, event, argument: None)
    try:
        report = without_faults(leakmagic.check(step, runs=3, peak=True))
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)

    assert report.peak.bytes == pytest.approx(8 * MB, rel=0.05)
    assert "approximate, since a profiler is running" in str(report)


@pytest.mark.parametrize("is_started_by_the_run", [False, True])
def test_tracemalloc_goes_on_working(tmp_path, is_started_by_the_run):
    source = f"""
        import tracemalloc, leakmagic
        if not {is_started_by_the_run}: tracemalloc.start()
        def step():
            tracemalloc.start()
            len(bytes(20_000_000))
        height = leakmagic.check(step, runs=3, peak=True).peak.bytes
        is_traced = tracemalloc.get_object_traceback(bytes(100)) is not None
        tracemalloc.stop()
        later = leakmagic.check(lambda: len(bytes(20_000_000)), runs=3, peak=True).peak.bytes
        print(round(height / 1e6), is_traced, round(later / 1e6))
    """

    assert run_script(tmp_path, source) == "20 True 20\n"


def test_captures_that_fill_up_give_way_to_samples(check, monkeypatch):
    monkeypatch.setattr(marks, "_FULL_CAPTURE", 0)
    monkeypatch.setattr(marks, "_LARGEST_CAPTURE", 0)

    report = check(NUMPY, "n = 1\nn = 2\na = np.tile(x, 5)\ndel a", "--peak")

    assert report.peak.bytes == pytest.approx(40 * MB, rel=0.05)
    assert "approximate, since the code allocates too often" in str(report)


def test_capture_is_cut_short_inside_a_long_interval_and_the_next_run_captures_less(monkeypatch):
    meter, is_cut = HeightMeter(), threading.Event()
    cut_short = marks.MemrayMark._cut_short_if_too_large
    monkeypatch.setattr(marks, "_WATCH_SECONDS", 0.001)
    monkeypatch.setattr(
        marks.MemrayMark, "_cut_short_if_too_large", lambda mark: (cut_short(mark), mark._is_stopped and is_cut.set())
    )

    with closing(meter), monkeypatch.context() as patch:
        meter.open()
        meter.begin()
        patch.setattr(marks, "_LARGEST_CAPTURE", 0)
        kept = bytes(10 * MB)
        assert is_cut.wait(60)
        meter.end()
        (first,), notes = meter.heights(), list(meter.notes([]))
    with closing(meter):
        meter.open()
        meter.begin()
        len(bytes(10 * MB))
        meter.end()
        (second,) = meter.heights()

    assert [first.high["cpu"], second.high["cpu"]] == pytest.approx([len(kept)] * 2, rel=0.1)
    assert ("cut short" in notes[0], meter.is_complete) == (True, True)


@pytest.mark.parametrize(
    "options", ["--peak", "--loop --peak", pytest.param("--follow work --peak", marks=pytest.mark.mechanism)]
)
def test_leak_and_peak_are_both_told(check, options):
    setup = NUMPY + "kept = []\ndef work():\n    kept.append(np.ones(10_000))\n    np.tile(x, 3).sum()"

    report = check(setup, "work()" if options == "--peak" else "for _ in range(200):\n    work()", options)

    assert (report.verdict, report.bytes_per_run) == ("leak", pytest.approx(80_000, rel=0.05))
    assert (report.peak.bytes, report.peak.source_line.line) == (pytest.approx(24 * MB, rel=0.05), 6)


def test_capture_that_starts_in_a_named_steps_callback_reads_no_freed_frame(tmp_path):
    source = """
        import leakmagic, numpy
        def work(): numpy.ones(3_000_000).sum()
        with leakmagic.follow(work, peak=True) as job:
            for _ in range(12): work()
        print(round(job.report.peak.bytes / 1e6))
    """

    assert run_script(tmp_path, source, PYTHONMALLOC="debug") == "24\n"


def test_cell_that_awaits(kernel):
    kernel.ok(NUMPY + "import asyncio\nasync def work():\n    a = np.tile(x, 3)\n    await asyncio.sleep(0)")

    peak = kernel.check("await asyncio.gather(work(), work())", PEAK).peak

    assert (peak.bytes, peak.source_line.code) == (pytest.approx(48 * MB, rel=0.05), "a = np.tile(x, 3)")


@pytest.mark.mechanism
def test_check_keeps_nothing_alive_and_leaves_nothing_on(method):
    late, calls, threads = [], [], threading.active_count()

    def step():
        table = np.ones(1_000_000)
        reference = weakref.ref(table)
        calls.append(None)
        del table
        late.extend([1] * (reference() is not None))

    gc.disable()
    try:
        report = without_faults(leakmagic.check(step, runs=5, peak=True))
        assert not gc.isenabled()
    finally:
        gc.enable()

    assert (late, len(calls), report.executions) == ([], 7, 7)
    assert (sys.gettrace(), sys.getprofile(), threading.active_count()) == (None, None, threads)
    assert report.peak.parts[0].path == "step() → local 'table'"
    assert pickle.loads(pickle.dumps(report)).peak == report.peak


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_error_in_a_run_that_is_measured_leaves_nothing_on(method, error):
    def step():
        if sys.gettrace():
            raise error

    with pytest.raises(error):
        leakmagic.check(step, peak=True)

    assert (sys.gettrace(), sys.getprofile()) == (None, None)
    assert method in str(leakmagic.check(lambda: None, runs=3, peak=True))


def test_too_few_runs_are_refused():
    with pytest.raises(ValueError, match="the peak takes 2 executions"):
        leakmagic.check(lambda: None, runs=3, warmup=1, peak=True)


def test_job_that_ends_first_says_why_it_has_none():
    with leakmagic.follow(peak=True) as run:
        run.tick()

    assert run.report.peak is None
    assert "The peak was not measured" in str(run.report)


@pytest.mark.parametrize(("copies", "is_pointed"), [(20, True), (1, False)])
def test_clean_run_that_borrows_much_points_to_the_flag(kernel, copies, is_pointed):
    kernel.ok(NUMPY + "import time")

    report = kernel.check(f"a = np.tile(x, {copies})\ntime.sleep(0.1)\ndel a", "-n 3")

    assert (report.verdict, report.peak, "--peak" in str(report)) == ("clean", None, is_pointed)


@needs_torch(SHOWS_SAVED)
def test_script_trains_as_it_would_have(tmp_path):
    (tmp_path / "job.py").write_text("""
import torch
torch.manual_seed(0)
def train():
    nn = torch.nn
    blocks = (nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 32)) for _ in range(6))
    model = torch.nn.Sequential(*blocks)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(20):
        loss = model(torch.randn(1024, 32)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(loss.item())
train()
""")

    plain, followed = (
        subprocess.run([sys.executable, *way, "job.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
        for way in ([], ["-m", "leakmagic", "run", "--peak", "--export", "report.json"])
    )

    peak = json.loads((tmp_path / "report.json").read_text("utf-8"))["peak"]
    assert followed.stdout == plain.stdout
    assert peak["bytes"] == pytest.approx(13 * 1024 * 512 * 4, rel=0.15)
    assert (peak["source_line"]["code"], peak["parts"][0]["role"]) == ("loss.backward()", "activations")
    assert "each of `model[*]`" in followed.stderr


class Card(Adapter):
    """A device's allocator, with a peak that the user has not yet read."""

    used, peak, taken = 0, 900 * MB, 900 * MB

    def borrow(self, size):
        self.peak, self.taken = max(self.peak, self.used + size), self.taken + size

    def device_marks(self):
        return {"card:0": DeviceMark(self.used, self.peak, self.taken, lambda: setattr(self, "peak", self.used))}


@pytest.mark.mechanism
@pytest.mark.parametrize("size", [50 * MB, 0])
def test_devices_mark_is_reset_only_if_the_run_uses_it(monkeypatch, size):
    card, loaded = Card(), libraries.loaded
    monkeypatch.setattr(libraries, "loaded", lambda only="": [*loaded(only), card])

    def step():
        np.ones(10_000_000).sum()
        card.borrow(size)

    report = without_faults(leakmagic.check(step, runs=3, peak=True))

    assert report.peak.bytes_by_device.get("card:0", 0) == size
    assert report.peak.bytes_by_device["cpu"] == pytest.approx(80 * MB, rel=0.05)
    assert ("max_memory_allocated was 900 MB" in str(report)) == (card.peak != 900 * MB) == bool(size)
    assert ("np.ones" in report.peak.cell_line.code) == (not size)
