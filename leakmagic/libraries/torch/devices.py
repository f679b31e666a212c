"""The counters of torch's device allocators. Reading them never initialises a device."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

from leakmagic.heap.kinds import DeviceMark
from leakmagic.libraries.torch.tensors import REFUSALS
from leakmagic.runtime.faults import Tolerating, pass_on_if_the_jobs

# These have caching allocators with one interface.
_KINDS = ("cuda", "xpu")
_MPS = "mps:0"
_LAZY = ("hpu", "lazy", "xla")


class _Counts(NamedTuple):
    """An allocator's counts, in bytes.

    `used` and `peak` are of whole blocks: rounded up to 512, and up to 1 MB more if not worth splitting.
    """

    requested: int
    used: int
    peak: int
    reserved: int
    taken: int
    """The sum of all allocations since the process began."""


def _initialised(torch: Any) -> Iterator[tuple[str, Any, int]]:
    """Yield each initialised device's name, module and index."""
    for kind in _KINDS:
        api: Any = vars(torch).get(kind)
        if hasattr(api, "is_initialized") and api.is_initialized():
            yield from ((f"{kind}:{index}", api, index) for index in range(api.device_count()))


def _counts(api: Any, index: int) -> _Counts | None:
    """Return the device allocator's counts; None for a pluggable allocator, which keeps none."""
    try:
        stats = api.memory_stats_as_nested_dict(index)  # the usual calls each leave a cycle
        blocks = stats["allocated_bytes"]["all"]
        requested = used = blocks["current"]
        # Old releases lack this count, and cudaMallocAsync leaves it at 0.
        if "requested_bytes" in stats and (asked := stats["requested_bytes"]["all"]["current"]):
            # It includes what has been freed, for as long as another stream may be using that.
            requested = asked - (stats["active_bytes"]["all"]["current"] - used)
        reserved = stats["reserved_bytes"]["all"]["current"]
        return _Counts(requested, used, blocks["peak"], reserved, blocks.get("allocated", 0))
    except (*REFUSALS, KeyError) as error:
        pass_on_if_the_jobs(error)
        return None


def memory(torch: Any) -> dict[str, tuple[int, int, int]]:
    """Return the used, peak and free bytes of each device in use. Asking another device would initialise it."""
    found = {}
    for name, api, index in _initialised(torch):
        if (counts := _counts(api, index)) and counts.reserved:
            with Tolerating(*REFUSALS):
                found[name] = (counts.used, counts.peak, api.mem_get_info(index)[0] + counts.reserved - counts.used)
    return found


def allocated(torch: Any, in_use: Collection[str]) -> dict[str, int]:
    """Return the bytes requested on each device, which is what storages show.

    MPS cannot say whether it is in use, so it is read only if it has held a tensor.
    """
    counted = ((name, _counts(api, index)) for name, api, index in _initialised(torch))
    found = {name: counts.requested for name, counts in counted if counts and counts.reserved}
    if _MPS in in_use:
        with Tolerating(*REFUSALS):
            found[_MPS] = int(torch._C._mps_currentAllocatedMemory())
    return found


def marks(torch: Any, in_use: Collection[str]) -> dict[str, DeviceMark]:
    """Return each device's `memory_allocated` and `max_memory_allocated`. No peak is read for MPS."""
    found = {
        name: DeviceMark(counts.used, counts.peak, counts.taken, partial(api.reset_peak_memory_stats, index))
        for name, api, index in _initialised(torch)
        if (counts := _counts(api, index)) and counts.reserved
    }
    if _MPS in in_use and (used := allocated(torch, in_use).get(_MPS)) is not None:
        found[_MPS] = DeviceMark(used, used)
    return found


def hides_counts(torch: Any) -> list[str]:
    """Return the kinds of device that are initialised, and whose allocators do not count."""
    return sorted({name.partition(":")[0] for name, api, index in _initialised(torch) if not _counts(api, index)})


def unread(torch: Any, in_use: Collection[str]) -> list[str]:
    """Return the devices of other kinds that have held tensors, and whose allocators we cannot read."""
    return sorted(name for name in {*in_use} - {*allocated(torch, in_use)} if not name.startswith(_KINDS))


def with_threads(torch: Any, in_use: Collection[str]) -> list[str]:
    """Return the devices in use, less those on which even an empty tensor is recorded for a compiler."""
    return [name for name in (*allocated(torch, in_use), *unread(torch, in_use)) if not name.startswith(_LAZY)]


def may_use_mps_unseen(torch: Any, in_use: Collection[str]) -> bool:
    """Return whether torch was built for MPS, and no tensor was seen there. Asking more would start Metal."""
    return _MPS not in in_use and hasattr(torch.backends, "mps") and bool(torch.backends.mps.is_built())


def can_pin(torch: Any) -> bool:
    """Return whether CUDA has a context. Asking if a tensor is pinned would make one otherwise."""
    cuda = torch.cuda
    with Tolerating(*REFUSALS):
        return bool(cuda.is_initialized()) and any(map(torch._C._cuda_hasPrimaryContext, range(cuda.device_count())))
    return False
