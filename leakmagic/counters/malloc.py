"""What malloc has handed out: by its own count if it keeps one, and else by the system's."""

from psutil import Process

from leakmagic import libraries
from leakmagic.counters import allocators, private
from leakmagic.detect.ledger import Quality


def is_exact() -> bool:
    return allocators.current() is not None


def quality() -> Quality:
    if allocator := allocators.current():
        return Quality.ROUNDED if allocator.has_size_classes else Quality.EXACT
    if private.private_bytes() is None:
        return Quality.NONE
    return Quality.COMMITTED if private.is_committed() else Quality.RESIDENT


def rough_bytes() -> int:
    """Return the bytes in use, with libraries' own pools. Where malloc will not say, return all private memory."""
    if allocator := allocators.current():
        return allocator.in_use() + _pools()
    return private.private_bytes() or int(Process().memory_info().rss)


def exact_bytes() -> int:
    """Return `rough_bytes` without the noise of malloc's caches."""
    allocator = allocators.current()
    return allocator.settled_in_use() + _pools() if allocator else rough_bytes()


def footprint() -> int:
    """What malloc has taken from the system, or 0 if it will not say."""
    allocator = allocators.current()
    return allocator.footprint() if allocator else 0


def _pools() -> int:
    return sum(adapter.native_bytes() for adapter in libraries.loaded())
