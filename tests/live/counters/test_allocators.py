"""Other mallocs, preloaded."""

import ctypes.util
import json
import re
import sys

import pytest
from support import needed, run_script

import leakmagic
from leakmagic.counters import allocators, private

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="preloads libraries")
MB = 10**6

STEPS = """
import ctypes, itertools, json, mmap, tempfile, numpy, leakmagic
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.mmap.restype = ctypes.c_void_p
libc.free.argtypes = [ctypes.c_void_p]
def take(size):
    block = libc.malloc(size)
    ctypes.memset(block, 1, size)
    return block
def map_pages(size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    ctypes.memset(libc.mmap(None, ctypes.c_size_t(size), 3, flags, -1, ctypes.c_long(0)), 1, size)
def filler(rows):
    numbers = itertools.count()
    return lambda: rows[next(numbers)].fill(1)
def memmap():
    file = tempfile.TemporaryFile(dir="/var/tmp")  # /tmp may be a tmpfs, whose files are memory
    return numpy.memmap(file, numpy.uint8, "w+", shape=(26, 4_000_000))
kept = []
def show(**steps):
    def describe(step, runs):
        report = leakmagic.check(step, runs=runs)
        return report.verdict, {one.path: one.bytes_per_run for one in report.findings}, str(report)
    print(json.dumps({name: describe(*step) for name, step in steps.items()}))
"""

OLD_GLIBC = """
from leakmagic.counters import allocators
allocators._KINDS = (allocators.OldGlibc,)
allocators.current.cache_clear()
"""


def preloading(name):
    return {"LD_PRELOAD": needed(ctypes.util.find_library(name), f"lib{name}")}


def checked(folder, source, **environment):
    """The verdicts, the findings' bytes and the texts, each by the step's name."""
    results = json.loads(run_script(folder, STEPS + source, **environment))
    return ({name: result[part] for name, result in results.items()} for part in range(3))


@pytest.mark.mechanism
@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc_minimal", "old glibc"])
def test_mallocs_own_count_finds_a_small_leak_and_no_other(tmp_path, name):
    source = """show(
        lost=(lambda: take(300_000), 12),
        lost_in_pieces=(lambda: [take(1000) for _ in range(300)], 12),
        mapped=(lambda: map_pages(5_000_000), 12),
        kept=(lambda: kept.append(numpy.ones(263_000, numpy.uint8)), 12),  # just above a size class
        freed=(lambda: [libc.free(block) for block in [take(size) for size in range(100, 30_000, 100)]], 12),
        memmap=(filler(memmap()), 12),
        old_array=(filler(numpy.zeros((14, 4_000_000), numpy.uint8)), 12),
    )"""
    prelude, environment = (OLD_GLIBC, {}) if name == "old glibc" else ("", preloading(name))

    verdicts, findings, texts = checked(tmp_path, prelude + source, **environment)

    assert list(verdicts.values()) == 4 * ["leak"] + 3 * ["clean"], texts
    assert findings["lost"] == {"": pytest.approx(300_000, rel=0.1)}
    assert findings["lost_in_pieces"] == {"": pytest.approx(300_000, rel=0.1)}
    assert findings["mapped"] == {"": pytest.approx(5 * MB, rel=0.1)}
    assert findings["kept"] == {"kept[-1]": pytest.approx(263_000, rel=0.01)}
    assert "made by line" in texts["lost"]
    assert "coarse" not in texts["freed"]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        (None, "measure()"),
        (None, "pool.submit(measure).result()"),
        (None, "libc.malloc(ctypes.c_size_t(1 << 50)) or measure()"),
        ("jemalloc", "measure()"),
        ("tcmalloc_minimal", "measure()"),
    ],
)
def test_peak_in_pages_that_malloc_held_free_is_seen(tmp_path, name, call):
    source = f"""
import sys
from concurrent.futures import ThreadPoolExecutor
def measure():
    libc.free(take(30_000_000))  # glibc now keeps twice that
    holes = [take(3_000_000) for _ in range(6)]
    for block in holes[::2]: libc.free(block)
    for size in (2_000_000, 7_000_000):
        print(leakmagic.check(lambda: len(b"x" * size), runs=3, peak=True).peak.bytes)
pool = ThreadPoolExecutor(1)
pool.submit(int).result()
{call}
"""

    heights = run_script(tmp_path, STEPS + source, **(preloading(name) if name else {}))

    assert list(map(int, heights.split())) == pytest.approx([2 * MB, 7 * MB], abs=MB)


def test_jemallocs_count_is_fresh_and_leaves_out_every_threads_cache(tmp_path):
    source = """
from concurrent.futures import ThreadPoolExecutor
from leakmagic.counters import malloc
pool = ThreadPoolExecutor(1)
def churn():
    for block in [take(size) for size in range(1000, 30_000, 50)]: libc.free(block)
pool.submit(churn).result()  # the thread takes what it needs for itself
levels = []
for action in (int, lambda: pool.submit(churn).result(), lambda: take(8192)):
    action()
    levels.append(malloc.rough_bytes())
print(*numpy.diff(levels))
"""

    cached, taken = map(int, run_script(tmp_path, STEPS + source, **preloading("jemalloc")).split())

    assert abs(cached) < 20_000
    assert taken == pytest.approx(8192, abs=2000)


@pytest.mark.mechanism
def test_resident_set_alone_claims_only_what_it_shows(tmp_path):
    source = """show(
        brief=(lambda: take(2_000_000), 12),
        lost=(lambda: take(2_000_000), 50),
        few_pages=(lambda: take(20_000), 24),
        freed=(lambda: libc.free(take(2_000_000)), 24),
        memmap=(filler(memmap()), 24),
        old_array=(filler(numpy.zeros((26, 4_000_000), numpy.uint8)), 24),
        kept=(lambda: kept.append(numpy.ones(250_000)), 12),
    )"""

    verdicts, findings, texts = checked(tmp_path, source, **preloading("mimalloc"))

    assert list(verdicts.values()) == ["inconclusive", "leak", *4 * ["clean"], "leak"], texts
    assert "too little to tell a leak from its allocator; try more runs, with runs=48" in texts["brief"]
    assert findings["lost"] == {"": pytest.approx(2 * MB, rel=0.25)}
    assert findings["kept"] == {"kept[-1]": pytest.approx(2 * MB, rel=0.01)}
    # It claims less where the resident set wanders. test_ledger.py has the exact figures.
    assert float(re.search(r"native growth from ([\d.]+) MB per run", texts["few_pages"])[1]) >= 1.5
    assert "resident set, which is coarse" in texts["few_pages"]


def test_report_says_when_native_memory_was_not_measured(monkeypatch):
    monkeypatch.setattr(private, "private_bytes", lambda: None)
    with_count = str(leakmagic.check(lambda: None, runs=6))
    monkeypatch.setattr(allocators, "current", lambda: None)
    without = str(leakmagic.check(lambda: None, runs=6))

    assert "but memory outside malloc was not measured" in with_count
    assert "but native growth was not measured" in without
