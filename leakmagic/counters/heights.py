"""How high memory stands in each interval of a run, on the host and on each device."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from leakmagic import adapters
from leakmagic.analysis.peak import Heights
from leakmagic.counters import malloc, pymalloc
from leakmagic.counters.marks import KernelMark, Mark, MemrayMark
from leakmagic.heap.kinds import DeviceMark
from leakmagic.units import spell_bytes

_OWN_ALLOCATORS = "It can miss what a library with an allocator of its own, such as polars, takes"


def _host_level() -> int:
    """Where malloc keeps no count, the system's includes Python's objects."""
    return malloc.rough_bytes() + (pymalloc.in_use() if malloc.is_exact() else 0)


def _device_marks() -> dict[str, DeviceMark]:
    return {device: mark for adapter in adapters.loaded() for device, mark in adapter.device_marks().items()}


class HeightMeter:
    """Measures runs, one at a time. What is taken or freed between an `end` and the next `begin` does not count."""

    def __init__(self) -> None:
        """A device on which nothing is allocated from now on keeps its peak statistics."""
        self._idle = {device: mark.taken for device, mark in _device_marks().items() if mark.taken}
        self._lost_peaks: dict[str, int] = {}
        self._has_reset_host = self._shuns_memray = False
        self._mark, self._has_mark = Mark(), False
        self._host, self._devices = 0, dict[str, DeviceMark]()
        self._changes: list[int] = []
        self._on_devices: list[dict[str, tuple[int, int]]] = []
        """For each interval, the change and the rise."""

    def open(self, may_capture: bool) -> None:
        """Before a run. Whatever happens, call `close` afterwards."""
        self._mark, self._changes, self._on_devices = Mark(), [], []
        _host_level()  # the first reading makes objects
        if may_capture and not self._shuns_memray:
            with suppress(ImportError, RuntimeError, OSError):
                self._mark = MemrayMark()
                return
        with suppress(OSError):
            self._mark, self._has_reset_host = KernelMark(), True

    def close(self) -> None:
        self._mark.close()

    def begin(self) -> None:
        self._devices = _device_marks()
        for device, mark in self._devices.items():
            if mark.reset and mark.peak > mark.used and mark.taken != self._idle.get(device):
                self._lost_peaks.setdefault(device, mark.peak)
                mark.reset()
                self._devices[device] = mark._replace(peak=mark.used)
        self._mark.begin()
        self._host = _host_level()

    def end(self) -> None:
        level = _host_level()
        self._mark.end()
        self._changes.append(level - self._host)
        self._on_devices.append(
            {device: _moved(self._devices.get(device, DeviceMark()), mark) for device, mark in _device_marks().items()}
        )

    def heights(self) -> list[Heights]:
        """After the run's last `end`."""
        rises = self._mark.rises(self._changes)
        self._has_mark, self._shuns_memray = rises is not None, self._shuns_memray or rises is None
        found, level = [], Counter[str]()
        for index, (change, on_devices) in enumerate(zip(self._changes, self._on_devices, strict=True)):
            start, high = dict(level), {}
            for device, (moved, rise) in {"cpu": (change, rises[index] if rises else 0), **on_devices}.items():
                high[device] = level[device] + max(0, moved, rise)
                level[device] += moved
            found.append(Heights(start, high, dict(level)))
        return found

    @property
    def is_at_its_best(self) -> bool:
        """If not, the last run's capture failed, and the next will have the kernel's mark."""
        return self._has_mark or not isinstance(self._mark, MemrayMark)

    def notes(self, devices: list[str]) -> Iterator[str]:
        """Which marks gave the last run's heights on the host and these devices, and what was not left as it was."""
        if not self._has_mark:
            yield (
                "On the host there was no high-water mark to read, so memory was counted between lines, and what "
                "lives only inside one was missed. On Linux and macOS, memray gives one: install leakmagic[native]."
            )
        elif isinstance(self._mark, MemrayMark):
            yield f"The height on the host is by memray's high-water mark. {_OWN_ALLOCATORS}."
        else:
            yield f"The height on the host is by the kernel's high-water mark, VmHWM. {_OWN_ALLOCATORS}."
        for device in devices:
            if self._devices.get(device, DeviceMark()).reset:
                yield f"The height on {device} is by its allocator's high-water mark."
            else:
                yield f"{device} keeps no high-water mark, so what lives there only inside one line was missed."
        if self._has_reset_host:
            yield "The process's peak resident set, which ru_maxrss gives too, had to be reset and cannot be put back."
        for device, peak in self._lost_peaks.items():
            yield (
                f"The peak statistics of {device} had to be reset and cannot be put back: "
                f"max_memory_allocated was {spell_bytes(peak)}."
            )


def _moved(before: DeviceMark, after: DeviceMark) -> tuple[int, int]:
    """The change and the rise. A mark that stood higher already tells nothing, unless it was passed."""
    is_telling = before.peak <= before.used or after.peak > before.peak
    return after.used - before.used, after.peak - before.used if is_telling else 0
