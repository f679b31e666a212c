"""How high memory stands in each interval of a run, on the host and on each device."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from leakmagic import libraries
from leakmagic.counters import malloc
from leakmagic.features.peak.levels import Heights
from leakmagic.features.peak.marks import Mark, MemrayMark, SampledMark, host_level
from leakmagic.features.peak.pymalloc import fill_free_lists
from leakmagic.features.peak.thresholds import PEAK_NOISE
from leakmagic.heap.kinds import DeviceMark
from leakmagic.units import spell_bytes

_OWN_ALLOCATORS = "It can miss what a library with an allocator of its own, such as polars, takes"


def _device_marks() -> dict[str, DeviceMark]:
    return {device: mark for adapter in libraries.loaded() for device, mark in adapter.device_marks().items()}


def _fine_level() -> int:
    fill_free_lists()
    return host_level()


class _Move(NamedTuple):
    """Of one device, in one interval."""

    before: int
    """Since the end of the last interval."""
    change: int
    rise: int = 0


class HeightMeter:
    """Measures runs, one at a time. What we ourselves take between an `end` and the next `begin` does not count."""

    def __init__(self) -> None:
        """A device on which nothing is allocated from now on keeps its peak statistics."""
        self._idle = {device: mark.taken for device, mark in _device_marks().items() if mark.taken}
        self._lost_peaks: dict[str, int] = {}
        self._has_reset_host = self._shuns_memray = self.has_mark = self._is_fine = False
        self._mark: Mark | None = None
        self._host, self._devices = 0, dict[str, DeviceMark]()
        self._moves: list[dict[str, _Move]] = []
        self._ends: dict[str, int] = {}
        self._gaps: dict[str, int] = {}

    def open(self, may_capture: bool) -> None:
        """Before a run. Whatever happens, call `close` afterwards."""
        self._mark, self._moves, self._ends = None, [], {}
        host_level()  # the first reading makes objects
        if may_capture and not self._shuns_memray:
            with suppress(ImportError, RuntimeError, OSError):
                self._mark = MemrayMark()
                return
        self._mark = mark = SampledMark()
        self._has_reset_host |= mark.has_kernels

    def close(self) -> None:
        if self._mark:
            self._mark.close()

    def begin(self, after_snapshot: bool = False, is_fine: bool = False) -> None:
        """Other threads go on between two intervals. On the host, a snapshot hides what they have done.

        A fine interval takes longer, and its change shows a single small object.
        """
        assert self._mark
        is_gap_ours, self._is_fine = after_snapshot or (is_fine and not self._is_fine), is_fine
        if is_fine:
            fill_free_lists()
        self._devices = _device_marks()
        for device, mark in self._devices.items():
            if mark.reset and mark.peak > mark.used and mark.taken != self._idle.get(device):
                self._lost_peaks.setdefault(device, mark.peak)
                mark.reset()
                self._devices[device] = mark._replace(peak=mark.used)
        self._gaps = {name: mark.used - self._ends.get(name, mark.used) for name, mark in self._devices.items()}
        self._host = self._mark.begin()
        gap = self._host - self._ends.get("cpu", self._host)
        self._gaps["cpu"] = gap if abs(gap) > PEAK_NOISE and not is_gap_ours else 0

    def end(self) -> None:
        assert self._mark
        level, devices = self._mark.end(_fine_level if self._is_fine else host_level), _device_marks()
        moves = {"cpu": _Move(self._gaps["cpu"], level - self._host)}
        for name, mark in devices.items():
            moves[name] = _Move(self._gaps.get(name, 0), *_moved(self._devices.get(name, DeviceMark()), mark))
        self._moves.append(moves)
        self._ends = {"cpu": level} | {name: mark.used for name, mark in devices.items()}

    def rest(self) -> None:
        """Before a snapshot."""
        assert self._mark
        self._mark.rest()

    def heights(self) -> list[Heights]:
        """After the run's last `end`."""
        assert self._mark
        rises = self._mark.rises() or []
        self.has_mark = len(rises) == len(self._moves)
        self._shuns_memray |= not self.has_mark
        found, level = [], Counter[str]()
        for index, moves in enumerate(self._moves):
            moves["cpu"] = moves["cpu"]._replace(rise=rises[index] if self.has_mark else 0)
            level.update({device: move.before for device, move in moves.items()})
            start = dict(level)
            high = {device: level[device] + max(0, move.change, move.rise) for device, move in moves.items()}
            level.update({device: move.change for device, move in moves.items()})
            found.append(Heights(start, high, dict(level)))
        return found

    def notes(self, devices: list[str]) -> Iterator[str]:
        """Which marks gave the last run's heights on the host and these devices, and what was not left as it was."""
        if not self.has_mark:
            yield "memray's capture was cut short, so what lives on the host only inside one line was missed."
        elif isinstance(self._mark, MemrayMark):
            yield f"The height on the host is by memray's high-water mark. {_OWN_ALLOCATORS}."
        elif self._has_reset_host and not malloc.is_exact():
            yield (
                "The height on the host is by the kernel's high-water mark alone, since malloc keeps no count. It "
                "misses what fits in pages that malloc held free. memray does not: install leakmagic[native]."
            )
        elif self._has_reset_host:
            yield f"The height on the host is by malloc's count and the kernel's high-water mark. {_OWN_ALLOCATORS}."
        else:
            yield (
                "The host had no high-water mark to read, so it was sampled, and what lives only briefly inside one "
                "line may be missed. On Linux and macOS, memray gives a mark: install leakmagic[native]."
            )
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
