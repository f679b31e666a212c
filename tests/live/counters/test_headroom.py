"""No run starts that could exhaust the host's memory, a container's or a device's."""

import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import needs_torch, run_script

import leakmagic
from leakmagic.counters import headroom

GB = 10**9


@pytest.fixture
def container():
    """A real control group of 2 GB, below this process's own."""
    membership = Path("/proc/self/cgroup").read_text() if sys.platform == "linux" else ""
    if own := re.search(r":memory:/(.*)", membership):
        parent, limit = Path("/sys/fs/cgroup/memory", own[1]), "memory.limit_in_bytes"
    elif own := re.search(r"0::/(.*)", membership):
        parent, limit = Path("/sys/fs/cgroup", own[1]), "memory.max"
    if not own or not os.access(parent, os.W_OK) or headroom.host_free() < 4 * GB:
        pytest.skip("needs 4 GB free, and the right to make a control group")
    group = parent / f"leakmagic-test-{os.getpid()}"
    group.mkdir()
    try:
        if not (group / limit).exists():
            pytest.skip("needs the memory controller in a child control group")
        (group / limit).write_text(str(2 * GB))
        yield group
    finally:
        group.rmdir()


def test_large_leak_is_reported_before_a_container_runs_out(tmp_path, container):
    source = f"""
        import os, pathlib
        pathlib.Path({str(container)!r}, "cgroup.procs").write_text(str(os.getpid()))
        import leakmagic
        kept = []
        print(leakmagic.check(lambda: kept.append(b"x" * {GB // 5}), runs=50))
    """

    printed = run_script(tmp_path, source)

    assert printed.startswith("LEAK  200 MB per run")
    assert "1. kept keeps one bytes each run" in printed
    assert "stored by line" in printed
    assert "Stopped early" in printed


@pytest.mark.mechanism
@pytest.mark.parametrize("runs", [None, 50])
def test_large_leak_is_reported_before_memory_runs_out(monkeypatch, runs):
    kept, size = [], 40_000_000
    monkeypatch.setattr(headroom, "host_free", lambda: (10 - len(kept)) * size)

    report = leakmagic.check(lambda: kept.append(b"x" * size), runs=runs)

    assert len(kept) < 10
    assert (report.verdict, report.findings[0].path) == ("leak", "kept[-1]")
    assert report.findings[0].cell_line
    assert "Stopped early" in str(report)


@pytest.mark.mechanism
def test_snapshot_that_would_not_fit_is_not_taken(monkeypatch):
    monkeypatch.setattr("leakmagic.heap.snapshot.BYTES_PER_NODE", GB)

    report = leakmagic.check(lambda: None)

    assert (report.verdict, report.executions) == ("inconclusive", 2)
    assert "memory ran short" in str(report)


@pytest.mark.mechanism
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells mapped files apart")
def test_reading_a_mapped_file_needs_no_room(monkeypatch, tmp_path):
    np.ones(25_000_000).tofile(tmp_path / "data")
    data = np.memmap(tmp_path / "data", mode="r")
    monkeypatch.setattr(headroom, "host_free", lambda: 150_000_000)

    assert leakmagic.check(lambda: data[::4096].sum()).verdict == "clean"


@pytest.fixture
def card(monkeypatch):
    """A device of 16 GB. torch's own Python runs; only its calls into CUDA are stood in for."""
    import torch

    if torch.cuda.is_available():
        pytest.skip("a stand-in would disturb the real device")
    card = SimpleNamespace(used=2 * GB, peak=2 * GB, counts=True)

    def run(keeps, borrows):
        assert keeps + borrows <= 16 * GB, "out of memory"
        card.used, card.peak = keeps, max(card.peak, keeps + borrows)

    def stats(device):
        if not card.counts:
            raise RuntimeError("this allocator keeps no counts")
        filler = {f"other{n}": {"all": {"current": n, "peak": n}} for n in range(60)}
        allocated, reserved = {"current": card.used, "peak": card.peak}, {"current": card.peak, "peak": card.peak}
        return {"allocated_bytes": {"all": allocated}, "reserved_bytes": {"all": reserved}, **filler}

    card.run, card.cuda = run, torch.cuda
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (16 * GB - card.peak, 16 * GB))
    monkeypatch.setattr(torch._C, "_cuda_memoryStats", stats, raising=False)
    return card


@needs_torch
@pytest.mark.parametrize(("keeps", "borrows"), [(2, 0), (8, 3), (2, 13)])
def test_training_that_fits_its_device_is_checked_whole(card, keeps, borrows):
    assert leakmagic.check(lambda: card.run(keeps * GB, borrows * GB)).verdict == "clean"


@pytest.mark.mechanism
@needs_torch
def test_leak_on_a_device_is_reported_before_it_is_full(card):
    report = leakmagic.check(lambda: card.run(card.used + GB // 2, 8 * GB))

    assert (report.verdict, report.bytes_by_device) == ("leak", {"cuda:0": GB // 2})
    assert "running out of memory on cuda:0" in str(report)


@needs_torch
def test_asking_torch_for_its_counts_is_no_cycle(card):
    assert leakmagic.check(lambda: [card.cuda.memory_allocated(0) for _ in range(4)]).verdict == "clean"


@needs_torch
def test_allocator_without_counts_is_reported_as_not_measured(card):
    card.counts = False

    report = leakmagic.check(lambda: None)

    assert report.verdict == "clean"
    assert "Not measured, since this torch does not tell: the CUDA allocator's own count" in str(report)
