"""The room under the process's own limits on addresses and open files, as `ulimit` sets them."""

import sys

from leakmagic.counters import private, process

UNLIMITED = 1 << 62
_ROOM_FOR_THREADS = 2 << 30
"""Each thread reserves 72 MB of addresses that the process never gets back, and we start up to three."""
_ROOM_FOR_FILES = 80
"""memray keeps up to four open while the job runs."""

if sys.platform == "linux":
    from resource import RLIM_INFINITY, RLIMIT_AS, RLIMIT_DATA, RLIMIT_NOFILE, getrlimit

    def free_addresses() -> int:
        """Return how many more bytes the process may map."""
        limits = {"VmSize": getrlimit(RLIMIT_AS)[0], "VmData": getrlimit(RLIMIT_DATA)[0]}
        rooms = (limit - private.sizes().get(count, 0) for count, limit in limits.items() if limit != RLIM_INFINITY)
        return min(rooms, default=UNLIMITED)

    def _free_descriptors() -> int:
        return getrlimit(RLIMIT_NOFILE)[0] - process.descriptors()

else:

    def free_addresses() -> int:
        """These limits are read only on Linux."""
        return UNLIMITED

    _free_descriptors = free_addresses


def has_room_for_threads() -> bool:
    return free_addresses() >= _ROOM_FOR_THREADS


def has_room_for_memray() -> bool:
    return has_room_for_threads() and _free_descriptors() >= _ROOM_FOR_FILES
