"""The errors of torch's allocators. Only their text gives the size and the device."""

import re

from leakmagic.heap.kinds import FailedAllocation

_FAILED = re.compile(
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|std::bad_alloc|C10 Out of Memory"
    r"|\b(?P<device>CUDA|HIP|XPU|MPS)(?: backend| error:)? out of memory"
)
# The second is cudaMallocAsync's. Older releases spell MPS's binary units as KB, MB and GB.
_SIZE = re.compile(r"(?:[Tt]r(?:ied|ying) to allocate|Requested +:) (\d+(?:\.\d+)?) ?(?:bytes|([KMG])i?B)")
_INDEX = re.compile(r"\b(?:GPU|on device) (\d+)")


def failed_allocation(message: str, is_out_of_memory: bool) -> FailedAllocation | None:
    """Return the size and the device in an allocator's error message, or None for another message.

    `is_out_of_memory` says that the error's class is torch's own, which only a device's allocator raises.
    """
    failed, size, index = _FAILED.search(message), _SIZE.search(message), _INDEX.search(message)
    if not (failed or is_out_of_memory):
        return None
    requested = round(float(size[1]) * 1024 ** " KMG".index(size[2] or " ")) if size else None
    device = ((failed["device"] or "cpu") if failed else "cuda").lower().replace("hip", "cuda")
    return FailedAllocation(requested, f"{device}:{index[1]}" if index and device != "cpu" else device)
