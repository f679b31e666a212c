"""The room under the process's own limits on its address space, as `ulimit -v` and `ulimit -d` set them."""

import sys

from leakmagic.counters import private

UNLIMITED = 1 << 62
_ROOM_FOR_THREADS = 2 << 30
"""Each thread reserves 72 MB of addresses that the process never gets back, and we start up to three."""

if sys.platform == "linux":
    from resource import RLIM_INFINITY, RLIMIT_AS, RLIMIT_DATA, getrlimit

    def free_addresses() -> int:
        """Return how many more bytes the process may map."""
        limits = {"VmSize": getrlimit(RLIMIT_AS)[0], "VmData": getrlimit(RLIMIT_DATA)[0]}
        rooms = (limit - private.sizes().get(count, 0) for count, limit in limits.items() if limit != RLIM_INFINITY)
        return min(rooms, default=UNLIMITED)

else:

    def free_addresses() -> int:
        """Other systems do not enforce these limits."""
        return UNLIMITED


def has_room_for_threads() -> bool:
    return free_addresses() >= _ROOM_FOR_THREADS
