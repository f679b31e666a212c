"""The counters of torch's device allocators. Reading them never initialises a device."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from leakmagic.adapters.torch.tensors import REFUSALS


def _cuda_counts(torch: Any) -> Iterator[tuple[int, int, int] | None]:
    """For each device its used, peak and reserved bytes, or None: a pluggable allocator keeps no counts."""
    cuda = torch.cuda
    for index in range(cuda.device_count() if cuda.is_initialized() else 0):
        try:
            stats = cuda.memory_stats_as_nested_dict(index)  # the usual calls each leave a cycle
            allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            yield allocated["current"], allocated["peak"], reserved["current"]
        except (*REFUSALS, KeyError):
            yield None


def hides_counts(torch: Any) -> bool:
    return None in _cuda_counts(torch)


def cuda_memory(torch: Any, with_free: bool = True) -> dict[str, tuple[int, int, int]]:
    """Used, peak and free bytes of each CUDA device in use. Asking any other what is free would initialise it."""
    memory = {}
    for index, counts in enumerate(_cuda_counts(torch)):
        used, peak, reserved = counts or (0, 0, 0)
        if reserved:
            with suppress(*REFUSALS):
                free = torch.cuda.mem_get_info(index)[0] + reserved - used if with_free else 0
                memory[f"cuda:{index}"] = (used, peak, free)
    return memory


def allocated(torch: Any, in_use: Collection[str]) -> dict[str, int]:
    """MPS cannot say if it is in use, so it must hold one of our tensors."""
    counts = {device: used for device, (used, _, _) in cuda_memory(torch, with_free=False).items()}
    if "mps:0" in in_use:
        with suppress(*REFUSALS):
            counts["mps:0"] = int(torch._C._mps_currentAllocatedMemory())
    return counts
