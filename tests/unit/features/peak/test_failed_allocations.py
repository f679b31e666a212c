"""Reading the errors of allocators."""

import pytest

from leakmagic.libraries.torch.errors import failed_allocation

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30


@pytest.mark.parametrize(
    ("message", "is_own_class", "expected"),
    [
        (
            "CUDA out of memory. Tried to allocate 2.50 GiB. GPU 1 has a total capacity of 8 GiB",
            True,
            (2.5 * GiB, "cuda:1"),
        ),
        (
            "CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 4.00 GiB total capacity;",
            False,
            (20 * MiB, "cuda:0"),
        ),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", True, (None, "cuda")),
        ("HIP out of memory. Tried to allocate 512 bytes. GPU 0 has", True, (512, "cuda:0")),
        ("CUDA error: out of memory", False, (None, "cuda")),
        ("Allocation on device 2 would exceed allowed memory.\nRequested      : 1.00 GiB", True, (GiB, "cuda:2")),
        ("XPU out of memory. Tried to allocate 58.00 KiB. GPU 0 has a total", True, (58 * KiB, "xpu:0")),
        ("MPS backend out of memory (MPS allocated: 9.00 GB). Tried to allocate 3.00 MB on", False, (3 * MiB, "mps")),
        ("MPS backend out of memory (MPS allocated: 9.00 GiB). Tried to allocate 1.00 GiB on", False, (GiB, "mps")),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 400 bytes.", False, (400, "cpu")),
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 400 bytes.", False, (400, "cpu")),
        ("std::bad_alloc", False, (None, "cpu")),
        ("CUDA error: an illegal memory access was encountered", False, None),
        ("the server is out of memory", False, None),
    ],
)
def test_torchs_errors_give_the_size_and_the_device(message, is_own_class, expected):
    assert failed_allocation(message, is_own_class) == expected
