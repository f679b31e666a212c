"""The height of a run and its line, from each way in, with memray and without."""

import ctypes
import gc
import json
import pickle
import platform
import re
import subprocess
import sys
import threading
import time
import weakref
from collections import Counter
from contextlib import closing
from importlib.util import find_spec
from itertools import chain, repeat
from statistics import median

import numpy as np
import pytest
from support import SHOWS_SAVED, needs_torch, run_script, without_faults

import leakmagic
from leakmagic import libraries
from leakmagic.counters.sampler import Sampler
from leakmagic.features.peak import marks, pymalloc
from leakmagic.features.peak.heights import HeightMeter
from leakmagic.features.peak.levels import Ascent, Reading, summit, telling
from leakmagic.heap.kinds import Adapter, DeviceMark

MB = 1_000_000
NUMPY = "import numpy as np\nx = np.ones(1_000_000)\n"
PEAK = "-n 3 --peak"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets its mark be reset")


@pytest.fixture(autouse=True)
def small_pages():
    """Huge pages make the kernel's mark move by 2 MB at a time, which is coarse for peaks as low as these."""
    if sys.platform != "linux":
        yield
        return
    prctl, set_thp_disable, get_thp_disable = ctypes.CDLL(None).prctl, 41, 42
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    before = prctl(get_thp_disable, 0, 0, 0, 0)
    prctl(set_thp_disable, 1, 0, 0, 0)
    yield
    prctl(set_thp_disable, before, 0, 0, 0)


@pytest.fixture(params=["memray", pytest.param("kernel", marks=on_linux)])
def mark(request, monkeypatch):
    if request.param == "kernel":
        monkeypatch.setitem(sys.modules, "memray", None)
    elif not find_spec("memray"):
        pytest.skip("needs memray")
    return request.param


def by_role(peak):
    return sum((Counter({part.role: part.bytes}) for part in peak.parts), Counter())


@pytest.mark.fast
@pytest.mark.parametrize(
    ("readings", "rise"),
    [
        pytest.param([(10, 10, 50)], 50, id="between two readings"),
        pytest.param([(40, 0, 0), (40, 40, 40)], 40, id="filled after it was allocated"),
        pytest.param([(9, 9, 9), (0, 9, 9), (9, 18, 18), (0, 18, 18), (9, 27, 27)], 9, id="holes in the heap"),
        pytest.param([(30, 0, 0), (0, 0, 0)], 30, id="never touched"),
        pytest.param([(0, 0.1, 0.1)], 0, id="pages that a reading touches"),
        pytest.param([(2, 2.1, 2.2)], 2, id="a count that lags"),
        pytest.param([(0, 0, 0.5)], 0.5, id="small, and beyond that"),
    ],
)
def test_rise_is_of_the_level_and_not_of_the_resident_set(readings, rise):
    ascent = Ascent(Reading(0))
    for reading in readings:
        ascent.add(Reading(*(size * MB for size in reading)))

    assert ascent.rise == rise * MB


@pytest.mark.fast
@pytest.mark.parametrize(("highest", "rise"), [(2, 0), (3, 3)])
def test_mark_that_was_reset_too_high_counts_only_once_it_moves(highest, rise):
    ascent = Ascent(Reading(0, 0, 2 * MB))
    ascent.add(Reading(0, 0, highest * MB))

    assert ascent.rise == rise * MB


@pytest.mark.fast
@pytest.mark.parametrize(
    ("last", "highest", "is_overdue"),
    [
        pytest.param((5, 5, 5), 7, True, id="risen"),
        pytest.param((5, 5, 5), 5.5, False, id="hardly risen"),
        pytest.param((500, 500, 500), 507, False, id="hardly, for its height"),
        pytest.param((40, 0, 0), 30, False, id="being filled"),
        pytest.param((0, 0, 40), 40, False, id="an earlier peak"),
    ],
)
def test_reading_is_overdue_once_the_kernels_mark_has_risen(last, highest, is_overdue):
    ascent = Ascent(Reading(0))
    ascent.add(Reading(*(size * MB for size in last)))

    assert ascent.is_overdue(highest * MB) == is_overdue


@pytest.mark.parametrize("is_urgent", [True, False])
def test_sampler_cuts_its_pause_short_only_for_an_urgent_reading(monkeypatch, is_urgent):
    monkeypatch.setattr("leakmagic.counters.sampler._SHARE", 1e-12)  # each reading earns a pause of days
    sampler, readings, turns = Sampler(0.001), [], threading.Semaphore(0)

    sampler.start(lambda: readings.append(sum(range(10_000))), lambda: turns.release() or is_urgent)
    was_asked = all(turns.acquire(timeout=60) for _ in range(4))
    sampler.stop()

    assert (was_asked, len(readings) > 1) == (True, is_urgent)


@on_linux
@pytest.mark.parametrize(
    ("meanwhile", "later"), [("np.ones(size, np.uint8)", ""), ("old.clear()", "np.ones(size // 4)")]
)
def test_what_a_run_does_during_a_reading_hides_no_rise(tmp_path, meanwhile, later):
    source = f"""
        import numpy as np
        from leakmagic.features.peak import marks
        from leakmagic.counters import private
        marks._SAMPLE_SECONDS = 1000  # we take the samples
        size, sizes = 40_000_000, private.sizes
        def overtaken():
            private.sizes, found = sizes, sizes()
            {meanwhile}
            return found
        old, mark = [np.ones(size, np.uint8)], marks.SampledMark()
        mark.begin()
        private.sizes = overtaken
        mark._sample()
        {later}
        mark.end(marks.host_level)
        mark.close()
        print(mark.rises()[0] / 1e6)
    """

    assert float(run_script(tmp_path, source)) == pytest.approx(40, abs=5)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's malloc")
@pytest.mark.parametrize(("takes_hole", "expected"), [(True, 40), (False, 0)])
@pytest.mark.parametrize("snapshot", [0, 80_000_000])
def test_hole_that_is_used_again_hides_no_later_rise_and_filling_is_none(tmp_path, takes_hole, expected, snapshot):
    source = f"""
        import ctypes, numpy as np
        from leakmagic.features.peak import marks
        marks._SAMPLE_SECONDS = 1000  # we take the samples
        size, libc = 40_000_000, ctypes.CDLL(None)
        libc.mallopt(-4, 0), libc.mallopt(-1, 1 << 30)  # glibc maps no block, and trims only when it is told to
        mark = marks.SampledMark()
        mark.begin()
        freed, behind = np.ones(size, np.uint8), np.ones(size, np.uint8)
        del freed
        mark._sample()
        kept = np.ones(size, np.uint8) if {takes_hole} else np.empty(2 * size, np.uint8)
        mark.end(marks.host_level)
        np.ones({snapshot}, np.uint8)
        mark.begin()
        np.ones(size, np.uint8) if {takes_hole} else kept.fill(1)
        mark.end(marks.host_level)
        mark.close()
        print(mark.rises()[1] / 1e6)
    """

    assert float(run_script(tmp_path, source)) == pytest.approx(expected, abs=5)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("highs", "expected", "top"),
    [
        ([0, 50, 100, 100.1, 20], [], 2),
        ([0, 100, 20, 99], [3], 3),
        ([0, 100, 20, 50], [3], 1),
        ([0, -50, -50, 0, 0], [], 3),
    ],
)
def test_summit(highs, expected, top):
    assert summit([high * MB for high in highs], expected) == top


@pytest.mark.fast
def test_lines_that_are_shown_are_the_turning_points():
    assert sorted(telling([0, 1, 2, 3, 9, 6, 3, 0, 7, 7], peak=4, most=5)) == [0, 3, 4, 7, 9]


def test_memory_inside_one_line_counts_and_is_temporary(check, mark):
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
    assert f"{mark}'s high-water mark" in str(report)
    assert ("cannot be put back" in str(report)) == (mark == "kernel")


@pytest.mark.parametrize(
    "lines",
    [
        "rows = [(n, str(n)) for n in range(100_000)]",
        "rows = []\n    for n in range(100_000):\n        rows.append((n, str(n)))",
    ],
)
def test_small_objects_go_to_their_variable(check, mark, lines):
    peak = check(f"def parse():\n    {lines}\n    return len(rows)", "parse();", PEAK).peak

    assert peak.bytes == pytest.approx(15.5 * MB, rel=0.15)
    assert "str(n)" in peak.source_line.code
    assert (peak.parts[0].role, peak.parts[0].path) == ("other", "parse() → local 'rows'")


@pytest.mark.parametrize("row", ["(m, m)", "(m, m, m, m, m)", "[]", "{'m': m}", "str(m)"])
def test_quick_loop_is_blamed_on_the_line_that_keeps_the_most(check, mark, row):
    setup = f"""
        def parse():
            rows, m = [], 10**30
            for n in range(30_000):
                rows.append(n)
                rows.append({row})
                last = n
            return len(rows)
    """

    assert check(setup, "parse();", PEAK).peak.source_line.code == f"rows.append({row})"


def test_fine_interval_shows_one_tuple_however_slow_a_reading_is(mark, monkeypatch):
    in_use = pymalloc.in_use
    # As on a fragmented heap, where the sampler has its turn between any two of our readings.
    monkeypatch.setattr(pymalloc, "in_use", lambda: (time.sleep(0.002), in_use())[1])
    meter, kept = HeightMeter(), [None] * 100
    meter.open(may_capture=True)
    with closing(meter):
        for at in range(len(kept)):
            meter.begin(is_fine=True)
            kept[at] = (at, at) if at % 2 else None
            meter.end()
        changes = [one.end["cpu"] - one.start["cpu"] for one in meter.heights()]

    usual = median(changes[::2])
    assert sum(change - usual == at % 2 * 64 for at, change in enumerate(changes)) > 75


@pytest.mark.parametrize("callback", ["Clock.tick", "Clock().tock"])
def test_collectors_callback_does_not_shift_the_stop_at_a_lines_end(check, mark, callback):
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


def test_loops_header_is_not_blamed_for_a_pause_in_its_last_round(check, mark, monkeypatch):
    # So that the pause alone ends an interval.
    monkeypatch.setattr("leakmagic.features.peak.intervals._SLOW_LINE", 0.02)
    monkeypatch.setattr("leakmagic.features.peak.intervals._LONGEST_INTERVAL", float("inf"))
    setup = """
        import itertools, time
        def parse():
            rows = []
            for n in itertools.chain(range(10_000), map(time.sleep, [0.05])):
                rows.append(bytes(400))
            return len(rows)
    """

    assert check(setup, "parse();", PEAK).peak.source_line.code == "rows.append(bytes(400))"


def test_quick_line_after_a_quick_loop_is_blamed_for_what_it_takes(check, mark):
    cell = "sizes = []\nfor n in range(300):\n    sizes.append([n])\nblock = np.empty(4_000_000)\ndel block"

    assert check(NUMPY, cell, PEAK).peak.cell_line.code == "block = np.empty(4_000_000)"


@needs_torch(SHOWS_SAVED)
def test_holes_that_a_backward_pass_leaves_do_not_count(check, mark):
    setup = """
        import torch
        torch.set_num_threads(1)
        model = torch.nn.Sequential(*(one for _ in range(16) for one in (torch.nn.Linear(64, 64), torch.nn.Tanh())))
        x = torch.randn(8192, 64)
    """

    peak = check(setup, "loss = model(x).mean()\nloss.backward()", PEAK).peak

    # The kernel's mark alone gives 1.6, and still counts the holes that are made between two samples.
    assert 0.97 < peak.bytes / (18 * 8192 * 64 * 4) < (1.03 if mark == "memray" else 1.3)
    assert (peak.parts[0].role, peak.parts[0].path) == ("activations", "model[*]")


@needs_torch(SHOWS_SAVED)
def test_picture_has_each_line_once_with_what_it_has_built(check, every_stage):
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
def test_picture_has_a_last_line_that_keeps_nothing(check, every_stage, last):
    stages = check(NUMPY, f"n = np.tile(x, 6).sum()\n{last}", PEAK).peak._stages

    assert [(stage.line.line, round(stage.bytes_by_role["temporary"] / MB)) for stage in stages] == [(2, 48), (3, 8)]


def test_what_another_thread_takes_counts(check, mark):
    setup = NUMPY + "from concurrent.futures import ThreadPoolExecutor"
    cell = "with ThreadPoolExecutor(1) as pool:\n    list(pool.map(lambda n: np.tile(x, 6).sum(), range(3)))"

    assert check(setup, cell, PEAK).peak.bytes == pytest.approx(48 * MB, rel=0.2)


def test_what_another_thread_takes_as_an_interval_begins_counts_once(tmp_path, mark):
    source = f"""
        import sys, threading, time, numpy as np
        if {mark == "kernel"}: sys.modules["memray"] = None
        from leakmagic.features.peak.heights import HeightMeter
        def borrow():
            while meter:
                block = np.empty(48_000_000, np.uint8)
                time.sleep(0)
                del block
                time.sleep(0)
        sys.setswitchinterval(1000)  # the thread runs only when we let go of the GIL
        meter = HeightMeter()
        meter.open(may_capture=True)
        threading.Thread(target=borrow).start()
        for _ in range(2000):
            meter.begin()
            time.sleep(0)
            meter.end()
        heights, meter = meter.heights(), meter.close()
        print(max(one.high["cpu"] for one in heights) - min(one.end["cpu"] for one in heights))
    """

    assert int(run_script(tmp_path, source)) == pytest.approx(48 * MB, rel=0.1)


@on_linux
def test_rise_is_above_the_level_that_its_interval_begins_with(monkeypatch):
    levels = chain([0], repeat(48 * MB))  # another thread allocates just after the first reading
    monkeypatch.setattr(marks, "host_level", lambda: next(levels))

    with closing(marks.SampledMark()) as mark:
        start = mark.begin()
        mark.end(marks.host_level)

    assert start + mark.rises()[0] == 48 * MB


def test_what_only_the_first_run_takes_is_not_put_down_to_other_threads(check, monkeypatch):
    monkeypatch.setattr(
        "leakmagic.features.peak.intervals._OTHERS_SECONDS", -1
    )  # as if a kernel's own threads had been busy
    cell = "if table is None:\n    table = np.tile(x, 10)\nn = np.tile(x, 3).sum()"

    report = check(NUMPY + "table = None", cell, PEAK)

    assert report.peak.bytes == pytest.approx(24 * MB, rel=0.05)
    assert "Other threads" not in str(report)


def test_run_that_frees_first_has_its_peak_where_it_comes_back(check):
    report = check(NUMPY + "a = 0", "del a\nn = 1\na = x + 1\nn = 2", PEAK)

    assert (report.peak.bytes < MB, report.peak.cell_line.code) == (True, "a = x + 1")
    assert float(re.search(r"first frees ([\d.]+) MB", str(report))[1]) == pytest.approx(8, rel=0.01)


def test_run_that_takes_nothing_gets_no_advice(check):
    peak = check("", "n = 1", PEAK).peak

    assert (peak.bytes < 100_000, peak.cell_line.line, peak.source_line, peak.advice) == (True, 2, None, ())


def test_without_any_mark_it_samples_and_says_so(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "memray", None)
    monkeypatch.setattr(marks, "_CLEAR_REFS", "/no/such/file")

    report = check(NUMPY + "import time", "n = (np.tile(x, 5), time.sleep(0.3))[1]", PEAK)

    assert report.peak.bytes == pytest.approx(40 * MB, rel=0.05)
    assert "it was sampled" in str(report)


@on_linux
def test_without_mallocs_count_it_says_what_the_kernels_mark_misses(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "memray", None)
    monkeypatch.setattr("leakmagic.counters.allocators.current", lambda: None)

    assert "misses what fits in pages that malloc held free" in str(check("", "n = 1", PEAK))


@on_linux
def test_capture_that_grows_too_large_gives_way_to_the_kernels_mark(check, monkeypatch):
    monkeypatch.setattr(marks, "_LARGEST_CAPTURE", 0)

    report = check(NUMPY, "n = 1\nn = np.tile(x, 5).sum()", "--peak")

    assert report.peak.bytes == pytest.approx(40 * MB, rel=0.05)
    assert "kernel's high-water mark" in str(report)


@pytest.mark.parametrize("options", ["--peak", "--loop --peak", "--follow work --peak"])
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


def test_check_keeps_nothing_alive_and_leaves_nothing_on(mark):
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
def test_error_in_a_run_that_is_measured_leaves_nothing_on(mark, error):
    def step():
        if sys.gettrace():
            raise error

    with pytest.raises(error):
        leakmagic.check(step, peak=True)

    assert (sys.gettrace(), sys.getprofile()) == (None, None)
    assert f"{mark}'s high-water mark" in str(leakmagic.check(lambda: None, runs=3, peak=True))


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
