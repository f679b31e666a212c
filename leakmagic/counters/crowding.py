"""Whether a device has grown so much in a run that garbage must no longer be set aside."""

from collections.abc import Callable, Collection

from leakmagic import libraries

# The most that we may hold back on a device: as on the host, but never more than this share of what is free.
_MOST_HELD, _SHARE_OF_FREE = 256 << 20, 1 / 32


def crowding(in_use: Collection[str]) -> Callable[[], bool] | None:
    """Call before a run, with the devices known to hold tensors. None if there is only the host."""
    start = libraries.allocated(in_use)
    if {*in_use} - {"cpu", *start}:  # we could not tell
        return lambda: True
    if not start:
        return None
    free = {name: pool[2] for adapter in libraries.loaded() for name, pool in adapter.device_memory().items()}
    most = {name: used + min(_MOST_HELD, free.get(name, 0) * _SHARE_OF_FREE) for name, used in start.items()}
    return lambda: any(used > most.get(name, 0) for name, used in libraries.allocated(in_use).items())
