"""The counters of an old glibc, and those of macOS and Windows against stand-ins."""

import ctypes
import ctypes.util
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from support import needed

from leakmagic.counters import allocators, headroom, malloc, private
from leakmagic.counters.allocators.darwin import Darwin
from leakmagic.counters.allocators.glibc import Counts, Glibc, OldGlibc, unwrapped
from leakmagic.counters.resident import Resident
from leakmagic.detect.ledger import Quality

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="stands in for other systems")
MB, GIB = 10**6, 1 << 30

MACOS = """
#include <stddef.h>
#include <stdint.h>
static size_t used = (size_t)5 << 32;
void *malloc(size_t size) { used += size; return (void *)size; }
void free(void *block) { used -= (size_t)block; }
typedef struct { unsigned blocks_in_use; size_t size_in_use, max_size_in_use, size_allocated; } statistics;
void malloc_zone_statistics(void *zone, statistics *out) { if (!zone) *out = (statistics){~0u, used, 1, 2 * used}; }
typedef struct {
    uint8_t uuid[16];
    uint64_t user, system, idle_wakeups, interrupt_wakeups, pageins, wired, resident, phys_footprint, start, exit;
} usage;
int proc_pid_rusage(int pid, int flavor, usage *out) {
    *out = (usage){.resident = 3 * used, .phys_footprint = used + pid};
    return flavor ? -1 : 0;
}
"""


def test_old_mallinfo_is_right_past_its_wraps():
    library = ctypes.PyDLL(None)
    if not isinstance(allocators.find(library), Glibc) or not hasattr(library, "mallinfo2"):
        pytest.skip("needs glibc's malloc, from 2.33")
    old, new = OldGlibc(library), Glibc(library)
    start, blocks, errors = old.in_use() - new.in_use(), [], []

    for count in (1, 1, 1, 1, 1, 3, 4, 9):
        blocks += [library.malloc(GIB) for _ in range(count)]  # never touched
        errors.append(old.in_use() - new.in_use() - start)
    for block in blocks:
        library.free(block)
    errors.append(old.in_use() - new.in_use() - start)

    assert all(blocks)
    assert max(map(abs, errors)) < 10 * MB


@pytest.mark.parametrize(
    ("taken", "mapped"),
    [(MB, MB), (-MB, 0), (3 * GIB, 3 * GIB + MB), (-9 * GIB, -9 * GIB), (MB, 7 * GIB), (0, 8 * GIB)],
)
def test_mappings_tell_how_often_a_count_has_wrapped(taken, mapped):
    last = Counts(12 * GIB - 100, 50, 20 * GIB)

    now = unwrapped(last, Counts((last.footprint + taken) % (4 * GIB), 70 - 4 * GIB, last.mapped + mapped))

    assert now == (last.footprint + taken, 70, last.mapped + mapped)


@pytest.fixture
def macos(tmp_path):
    command = [needed(shutil.which("cc"), "a compiler"), "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "system.so"]
    subprocess.run(command, input=MACOS, text=True, check=True)
    return ctypes.PyDLL(str(tmp_path / "system.so"))


def test_macos_counts_are_read_from_their_structures(macos):
    allocator = allocators.find(macos)
    macos.malloc(300_000)
    used = (5 << 32) + 300_000

    assert isinstance(allocator, Darwin)
    assert (allocator.in_use(), allocator.footprint()) == (used, 2 * used)
    assert private.physical_footprint(macos) == used + os.getpid()


def system(monkeypatch, platform, **memory):
    """One whose malloc keeps no count, and of which psutil tells these figures."""
    monkeypatch.setattr(allocators, "current", lambda: None)
    monkeypatch.setattr(private, "sizes", dict)
    for module in (private, headroom):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(**memory))


@pytest.mark.parametrize("peak", ["peak_wset", "peak_rss"])
def test_windows_counts_private_bytes_whether_or_not_they_are_filled(monkeypatch, peak):
    system(monkeypatch, "win32", rss=900 * MB, vms=200 * MB, **{peak: 950 * MB})
    resident, filled = Resident(), ctypes.create_string_buffer(b"x" * MB)
    resident.old_buffers = {(ctypes.addressof(filled), MB)}

    assert (malloc.quality(), malloc.rough_bytes(), resident.read()) == (Quality.COMMITTED, 200 * MB, 200 * MB)
    assert headroom._host_pool(1) == (200 * MB, 950 * MB, 1, 700 * MB)


@pytest.mark.parametrize(
    ("shared", "quality", "size"), [(700 * MB, Quality.RESIDENT, 200 * MB), (0, Quality.NONE, None)]
)
def test_resident_set_is_used_only_if_files_can_be_left_out(monkeypatch, shared, quality, size):
    system(monkeypatch, "linux", rss=900 * MB, shared=shared)

    assert (malloc.quality(), private.private_bytes()) == (quality, size)
