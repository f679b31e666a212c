"""What is particular to a device, with stand-ins for torch's calls into its driver. `test_gpu.py` has real ones."""

import ctypes
import mmap
import sys

import pytest
from support import needs_torch, run_script, without_faults

import leakmagic
from leakmagic import libraries
from leakmagic.libraries.torch import devices

MB = 2**20


@pytest.mark.mechanism
@needs_torch("2.0")
def test_garbage_is_not_held_back_until_a_device_is_full(tmp_path):
    """The collector runs finalizers even on what it sets aside, so the memory must be a tensor's."""
    source = """
        import gc, torch, leakmagic
        from torch.multiprocessing.reductions import StorageWeakRef
        GB, blocks, peaks = 2**30, [], [0]
        def stats(device):
            blocks[:] = [block for block in blocks if not block.expired()]
            used = {"all": {"current": len(blocks) * GB, "peak": 0}}
            return {"allocated_bytes": used, "reserved_bytes": {"all": {"current": 16 * GB}}}
        torch.cuda.is_initialized, torch.cuda.device_count = lambda: True, lambda: 1
        torch.cuda.memory_stats_as_nested_dict, torch.cuda.mem_get_info = stats, lambda device: (0, 16 * GB)
        def step():
            for _ in range(40):
                ring = [torch.ones(1)]
                ring.append(ring)
                blocks.append(StorageWeakRef(ring[0].untyped_storage()))
                del ring
                peaks[0] = max(peaks[0], stats(0)["allocated_bytes"]["all"]["current"] // GB)
                _ = [[] for _ in range(2 * gc.get_threshold()[0])]
        leakmagic.check(step, runs=3)
        print(peaks[0])
    """

    assert int(run_script(tmp_path, source)) <= 3


@needs_torch("2.0")
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's resident set is read apart")
def test_pinned_tensor_counts_once_and_as_its_whole_block(monkeypatch):
    import torch

    libc, kept = ctypes.CDLL(None), []
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    monkeypatch.setattr(devices, "can_pin", lambda torch: True)
    (adapter,) = libraries.loaded("torch")
    monkeypatch.setitem(adapter._tensors._api, "is_pinned", lambda tensor: tensor.dtype is torch.uint8)
    data = ctypes.c_char * (4 * MB + 100_000)

    def step():
        flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        block = libc.mmap(None, 8 * MB, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        kept.append(torch.frombuffer(data.from_address(block), dtype=torch.uint8))

    report = without_faults(leakmagic.check(step, runs=8))
    while kept:
        libc.munmap(ctypes.c_void_p(kept.pop().data_ptr()), ctypes.c_size_t(8 * MB))

    assert len(report.findings) == 1
    assert report.bytes_per_run == pytest.approx(8 * MB, rel=0.01)


@pytest.mark.mechanism
@needs_torch("2.13")  # a device can be written in Python
def test_store_on_autograds_own_thread_gets_its_line_and_the_thread_is_left_as_it_was(tmp_path):
    source = """
        import sys, threading, torch, leakmagic
        torch.utils.backend_registration._setup_privateuseone_for_python_backend("toy")
        def empty(size, **options):
            return torch._C._acc.create_empty_tensor(size, torch.float32)
        torch.library.impl("aten::empty.memory_format", "privateuseone")(empty)
        weight, gradient, kept, seen = torch.ones(1, requires_grad=True), empty([1]), [], {}
        class ToDevice(torch.autograd.Function):
            @staticmethod
            def forward(ctx, tensor):
                return empty([1])
            @staticmethod
            def backward(ctx, gradient):
                seen.update(thread=threading.get_ident(), trace=sys.gettrace())
                if leaks:
                    kept.append(bytes(50_000))
                return torch.ones(1)
        def step():
            ToDevice.apply(weight).backward(gradient)

        leaks = True
        report = leakmagic.check(step, runs=5)
        assert seen["thread"] != threading.get_ident()
        assert "line 16:  kept.append" in str(report), report
        assert "itself failed" not in str(report), report
        with leakmagic.follow() as run:
            for _ in range(200):
                step()
                run.tick()
        assert "line 16:  kept.append" in str(run.report), run.report

        leaks = False
        step()
        assert seen["trace"] is None
        print(leakmagic.check(step, runs=5))
    """

    printed = run_script(tmp_path, source)

    assert printed.startswith("CLEAN")
    assert "Not measured, since this torch does not tell: memory on toy:0 that no tensor shows." in printed
