"""Whether there is memory for one more run, on the host and on each device."""

import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from leakmagic.heap import pytorch

_MARGIN = 1.2
_RESERVE = 64 << 20
_UNLIMITED = 1 << 62
# For cgroups v2 and v1: the folder, the limit, the use, and the cache that the kernel can drop.
_CGROUPS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class Pool(NamedTuple):
    used: int
    peak: int
    free: int


class Shortage(NamedTuple):
    device: str
    needed: int
    free: int


class Headroom:
    def __init__(self) -> None:
        self._before = _pools()
        self._needs: dict[str, int] = {}

    def before_run(self) -> None:
        self._before = _pools()

    def after_run(self) -> None:
        for device, after in _pools().items():
            before = self._before.get(device, Pool(0, 0, 0))
            # The peak is the process's own record, so it tells of this run only if this run broke it.
            highest = after.peak if after.peak > before.peak else after.used
            self._needs[device] = max(self._needs.get(device, 0), highest - before.used)

    def shortage(self, runs: int = 1) -> Shortage | None:
        """The device that this many more runs could exhaust, each needing as much as the hungriest so far."""
        for device, pool in _pools().items():
            need = self._needs.get(device, 0)
            needed = int(need * runs * _MARGIN) + min(need, _RESERVE)
            if needed > pool.free:
                return Shortage(device, needed, pool.free)
        return None


def _pools() -> dict[str, Pool]:
    memory = psutil.Process().memory_info()
    if sys.platform == "win32":
        peak = memory.peak_wset
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    torch = pytorch.loaded()
    devices = {name: Pool(*numbers) for name, numbers in torch.device_memory().items()} if torch else {}
    return {"cpu": Pool(memory.rss, peak, host_free()), **devices}


def host_free() -> int:
    return min([psutil.virtual_memory().available, *container_free(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def container_free(membership: Path, mount: Path) -> list[int]:
    """The room under each memory limit that applies: a container's, a batch job's, and their parents'."""
    if not membership.exists():
        return []
    groups = dict(line.split(":", 2)[1:] for line in membership.read_text(errors="replace").splitlines())
    room = []
    for controller, limit, usage, droppable in _CGROUPS:
        group = Path(groups.get(controller, "/").lstrip("/"))
        for folder in (mount / controller / part for part in (group, *group.parents)):
            try:
                if (most := int((folder / limit).read_text())) >= _UNLIMITED:
                    continue
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(stat.get(droppable, 0))
                room.append(most - used)
            except (OSError, ValueError):  # no such controller here, or the limit is "max"
                continue
    return room
