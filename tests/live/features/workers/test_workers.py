"""Child processes: a DataLoader's workers, and pools."""

import asyncio
import json
from pathlib import Path

import pytest
from support import needs_torch, run_script

import leakmagic

MB = 1_000_000
needs_fork = pytest.mark.skipif(not Path("/proc/self/pagemap").exists(), reason="needs Linux's view of pages")


@needs_fork
def test_shared_memory_and_mapped_files_are_not_a_childs_own(tmp_path):
    """In a process of its own, since pytest's may free what earlier tests left at any time."""
    source = """
import json, mmap, os
from leakmagic.features.workers import pages
size, sizes = 64_000_000, [pages.child_memory(os.getpid())]
with open("data", "w+b") as file:
    file.truncate(size)
    for arguments in [(file.fileno(), size), (-1, size), (-1, size, mmap.MAP_PRIVATE)]:
        with mmap.mmap(*arguments) as mapping:
            for at in range(0, size, mmap.PAGESIZE):
                mapping[at] = 1
            sizes.append(pages.child_memory(os.getpid()))
print(json.dumps([[round((now - then) / size) for now, then in zip(one, sizes[0], strict=True)] for one in sizes[1:]]))
"""

    assert json.loads(run_script(tmp_path, source)) == [[0, 0], [0, 0], [1, 1]]


DATA = """
import numpy as np, torch
from torch.utils.data import DataLoader, Dataset

class Images(Dataset):
    def __init__(self, names):
        self.names, self.seen = names, []
    def __len__(self):
        return len(self.names)
    def __getitem__(self, index):
        self.note(self.names[index])
        return str(index)
    def note(self, name):
        pass

class Leaky(Images):
    def note(self, name):
        self.seen.append(np.ones(62_500))
"""
STORE = "self.seen.append(np.ones(62_500))"


@needs_torch
@needs_fork
def test_a_leak_in_workers_names_the_loader_and_the_call_that_finds_it(kernel):
    make = "loaders = {'train': DataLoader(Leaky('ab'), num_workers=2, persistent_workers=True)}"
    cell = "for batch in loaders['train']: pass"
    kernel.ok(DATA + make)

    first = kernel.check(cell, "-n 16")
    kernel.ok(make)
    again = kernel.check(cell, "-n 16")

    (finding,) = again.findings
    assert (first.verdict, again.verdict, finding.path) == ("leak", "leak", "loaders['train']"), again
    assert again.bytes_per_run == pytest.approx(MB, rel=0.2)
    pids = kernel.ok("print(*(one.pid for one in loaders['train']._iterator._workers))").stdout.split()
    assert f"worker 0 (pid {pids[0]}), worker 1 (pid {pids[1]})" in repr(again)
    assert "Fixed" not in repr(again)
    assert "New" not in repr(again)
    pasted = kernel.ok(finding.advice.partition("run: ")[2].replace("(its_batches)", "(its_batches), runs=6")).stdout
    assert pasted.startswith("LEAK")
    assert "its_dataset.seen" in pasted
    assert STORE in pasted


@needs_torch
@needs_fork
@pytest.mark.parametrize(("store", "verdict"), [("list", "bounded"), ("np.array", "clean")])
@pytest.mark.mechanism
def test_reading_a_long_list_is_bounded_and_an_array_ends_it(kernel, store, verdict):
    kernel.ok(DATA + f"data = Images({store}([b'%0300d' % n for n in range(100_000)]))")
    kernel.ok("torch.manual_seed(0)\nbatches = iter(DataLoader(data, 256, shuffle=True, num_workers=2))")

    report = kernel.check("batch = next(batches)", "-n 16")

    assert report.verdict == verdict, report
    if verdict == "bounded":
        assert report.findings[0].path == "data.names"
        assert "copy data.names on reading it, up to 6" in report.findings[0].summary
        assert "numpy array" in report.findings[0].advice


SCRIPT = """
def train():
    loader = DataLoader(Leaky('a' * 240), 4, num_workers=1, prefetch_factor=1)
    pass
    for epoch in range(2):
        for batch in loader:
            step()

def step():
    pass
"""


@needs_torch
@needs_fork
@pytest.mark.mechanism
def test_workers_that_start_anew_each_epoch_are_followed(kernel):
    def run(script):
        kernel.ok(DATA + script)
        return kernel.check("train()", "--follow step")

    report = run(SCRIPT)

    (finding,) = report.findings
    assert (report.verdict, finding.path) == ("leak", "train() → local 'loader'"), report
    assert report.bytes_per_run == pytest.approx(2 * MB, rel=0.3)
    advised = run(SCRIPT.replace("pass", finding.advice.rpartition(": ")[2], 1))
    assert advised.findings[0].path.startswith("train() → local 'loader'.dataset.seen"), advised
    assert STORE in repr(advised)


@needs_fork
@pytest.mark.parametrize(("keeps", "verdict"), [("kept.append", "leak"), ("len", "clean")])
@pytest.mark.mechanism
def test_a_pool_is_one_cause_with_its_own_name(kernel, keeps, verdict):
    kernel.ok(f"""
import multiprocessing
context, kept = multiprocessing.get_context("fork"), []
both = context.Barrier(2)
def work(_):
    {keeps}(b'x' * 2_000_000)
    both.wait()
pool = context.Pool(2)
""")

    report = kernel.check("pool.map(work, range(2));", "-n 16")

    assert report.verdict == verdict, report
    assert [one.path for one in report.findings] == ["pool"] * (verdict == "leak")
    assert verdict == "clean" or report.bytes_per_run == pytest.approx(4 * MB, rel=0.2)


@pytest.mark.parametrize("is_coroutine", [False, True])
def test_a_leak_in_a_generator_outlasts_its_tracing(is_coroutine):
    """As in the `__iter__` of a dataset that is run without its workers."""

    def stream():
        seen = []
        while True:
            seen.append(bytearray(50_000))
            yield

    async def task():
        seen = []
        while True:
            seen.append(bytearray(50_000))
            await asyncio.sleep(0)

    batches = task() if is_coroutine else stream()

    report = leakmagic.check(lambda: batches.send(None), runs=6)

    assert report.verdict == "leak", report
    assert "seen.append(bytearray(50_000))" in repr(report)
