"""Whether there is memory for one more run, on the host and on each device."""

import os
import sys
from collections import Counter, defaultdict
from os import R_OK, access
from typing import NamedTuple

from psutil import Process, virtual_memory

from leakmagic import libraries
from leakmagic.counters import private
from leakmagic.counters.files import read_text
from leakmagic.counters.limits import UNLIMITED, free_addresses
from leakmagic.report import StrPath
from leakmagic.runtime.faults import Tolerating

_MARGIN = 1.2
_RESERVE = 64 << 20
# For cgroups v2 and v1: the folder, the limit, the use, and the prefix of the counts that include children.
_CGROUPS = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class Pool(NamedTuple):
    """The bytes of the host or of a device."""

    used: int
    peak: int
    free: int
    mapped: int = 0
    """Pages of files, which the system can drop. They are in `peak`, but not in `used`."""


class Shortage(NamedTuple):
    """Memory that would not last."""

    device: str
    needed: int
    free: int


class Headroom:
    """Learns what a run keeps and borrows."""

    def __init__(self) -> None:
        self._before: dict[str, Pool] = {}
        self._after = _pools()
        self._kept: dict[str, int] = defaultdict(int)
        self._runs: Counter[str] = Counter()
        self._borrowed: dict[str, int] = defaultdict(int)

    def before_run(self) -> None:
        self._before = _pools(with_free=False)

    def after_run(self) -> None:
        self._after = _pools()
        for device, after in self._after.items():
            before = self._before.get(device, Pool(0, 0, 0))
            self._runs[device] += 1
            # A first run also makes gradients and caches. On the host, where running out kills, it counts while alone.
            if self._runs[device] > 1 or device == "cpu":
                earlier = self._kept[device] if self._runs[device] > 2 else 0
                self._kept[device] = max(earlier, after.used - before.used)
            # The peak is the process's own record, so it tells of this run only if this run broke it.
            if after.peak > before.peak:
                self._borrowed[device] = max(self._borrowed[device], after.peak - after.used - after.mapped)

    @property
    def borrowed(self) -> int:
        """The most, on any one device."""
        return max(self._borrowed.values(), default=0)

    def shortage(self, runs: int = 1) -> Shortage | None:
        """The device that this many more runs could exhaust, judged by the most that one has borrowed and kept."""
        for device, pool in self._after.items():
            growth = self._kept[device]
            needed = self._borrowed[device] + int(growth * runs * _MARGIN) + min(growth, _RESERVE)
            if needed > pool.free:
                return Shortage(device, needed, pool.free)
        return None


def _pools(with_free: bool = True) -> dict[str, Pool]:
    devices = {name: Pool(*pool) for adapter in libraries.loaded() for name, pool in adapter.device_memory().items()}
    return {"cpu": _host_pool(host_free() if with_free else 0), **devices}


def free_bytes() -> dict[str, int]:
    return {device: pool.free for device, pool in _pools().items()}


def _host_pool(free: int) -> Pool:
    if "RssFile" in (sizes := private.sizes()):
        return Pool(sizes["VmRSS"] - sizes["RssFile"], sizes["VmHWM"], free, sizes["RssFile"])
    memory = Process().memory_info()
    if sys.platform == "win32":
        peak = getattr(memory, "peak_rss", 0) or memory.peak_wset  # renamed in psutil 8
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    used = min(memory.rss, private.private_bytes() or memory.rss)
    return Pool(used, peak, free, memory.rss - used)


def host_free() -> int:
    return min([virtual_memory().available, *container_free("/proc/self/cgroup", "/sys/fs/cgroup")])


def spare_bytes(is_guarded: bool = False) -> int:
    """Return how much of the host's memory our own work may take: half of what is free, above a reserve for the job.

    Where `Headroom` decides whether the code runs again, that reserve is needed only under a limit on addresses.
    """
    free = host_free()
    memory, addresses = (max(0, room - _RESERVE) // 2 for room in (free, free_addresses()))
    return min(free if is_guarded else memory, addresses)


def container_free(membership: StrPath, mount: StrPath) -> list[int]:
    """The room under each memory limit that applies: a container's, a batch job's, and their parents'."""
    if not access(membership, R_OK):
        return []
    groups = dict(line.split(":", 2)[1:] for line in read_text(membership).splitlines())
    room = []
    for controller, limit, usage, prefix in _CGROUPS:
        parts = list(filter(None, groups.get(controller, "/").split("/")))
        for depth in range(len(parts), -1, -1):
            folder = os.path.join(mount, controller, *parts[:depth])
            with Tolerating(OSError, ValueError):  # no such controller here, or the limit is "max"
                most = int(read_text(f"{folder}/{limit}"))
                # The topmost folder tells of the limits of parents that a container hides.
                counts = _counts(f"{folder}/memory.stat") if most < UNLIMITED or not depth else {}
                most = min(most, counts.get("hierarchical_memory_limit", most))
                cached = sum(counts.get(f"{prefix}{state}_file", 0) for state in ("active", "inactive"))
                if most < UNLIMITED:
                    room.append(most - int(read_text(f"{folder}/{usage}")) + cached)
    return room


def _counts(file: str) -> dict[str, int]:
    """Some sandboxes have no such file."""
    lines = read_text(file).splitlines() if access(file, R_OK) else []
    return {name: int(count) for name, count in map(str.split, lines)}
