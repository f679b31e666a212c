"""Where a run is highest, and which of its lines tell its course."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from leakmagic.features.peak import thresholds as limits


class Heights(NamedTuple):
    """Of an interval of a run: bytes above the run's start, by device."""

    start: dict[str, int]
    high: dict[str, int]
    end: dict[str, int]

    def is_like_its_end(self, device: str) -> bool:
        """Whether its highest point is better described by what is alive after it, than before it."""
        start, high, end = (levels.get(device, 0) for levels in self)
        return end - start + limits.PEAK_NOISE > limits.PEAK_KEPT_SHARE * (high - start)


class Reading(NamedTuple):
    """Of the host's memory."""

    level: int
    """By the allocators' counts."""
    resident: int = 0
    highest_resident: int = 0
    """Since the first reading."""


class Ascent:
    """How far the level has risen above a first reading, at the later ones or between them."""

    def __init__(self, first: Reading, unfilled: int = 0) -> None:
        self.start, self._last, self.rise = first.level, first, 0
        self.unfilled = unfilled
        """What is allocated, and not yet resident. To fill it is no rise."""
        self._balance = unfilled
        """The same, less what is resident and free."""

    def add(self, reading: Reading) -> None:
        last, self._last = self._last, reading
        change, gain = reading.level - last.level, reading.resident - last.resident
        unseen = reading.highest_resident - last.resident - self.unfilled
        # Linux resets its mark to a count that lags, so one that has not moved may never have been reached.
        is_real = reading.highest_resident > last.highest_resident and unseen > max(0, change) + limits.PEAK_MARK_NOISE
        self.rise = max(self.rise, (last.level + unseen if is_real else reading.level) - self.start)
        self.unfilled = max(0, self.unfilled + change - gain)
        self._balance += change - gain

    def is_overdue(self, highest_resident: int) -> bool:
        """Whether to read now. Holes that are made between two readings pass for a rise."""
        known = max(self._last.highest_resident, self._last.resident + self.unfilled)
        return highest_resident - known > max(limits.PEAK_STEP, limits.PEAK_STEP_SHARE * self.rise)

    def unfilled_after(self, trimmed: int) -> int:
        """A hole that is used again looks unfilled too. What malloc then gives back tells which holes were not."""
        return max(0, min(self.unfilled, self._balance + trimmed))


def highest_by_device(heights: Sequence[Heights]) -> dict[str, int]:
    """The host, and each device on which memory rose."""
    devices = dict.fromkeys(device for one in heights for device in one.high)
    highest = {device: max(one.high.get(device, 0) for one in heights) for device in devices}
    return {device: size for device, size in highest.items() if size > 0 or device == "cpu"}


def leading_device(highest: dict[str, int]) -> str:
    """An accelerator's memory is the scarcer, so it goes first unless it hardly rose."""
    return max(highest, key=lambda device: (device != "cpu" and highest[device] >= limits.PEAK_DEVICE, highest[device]))


def summit(highs: Sequence[int], expected: Collection[int] = ()) -> int:
    """The first that comes close to the top.

    A run that first frees what the last one left has it where it comes back. Noise does not unseat the expected.
    """
    top = max(highs)
    margin = min(max(limits.PEAK_TIE * top, limits.PEAK_NOISE), (top - min(0, *highs)) / 8)
    close = [at for at, high in enumerate(highs) if high >= top - margin]
    returns = [at for at in close if at > highs.index(min(highs))] if top <= margin else []
    still_high = [at for at in expected if highs[at] >= top - 3 * margin]
    return min(still_high or returns or close)


def telling(highs: Sequence[int], peak: int, most: int) -> list[int]:
    """The peak, the ends, and then each time the one that a line through those so far misses by most."""
    chosen, values, places = list(dict.fromkeys([peak, 0, len(highs) - 1])), np.array(highs), np.arange(len(highs))
    while len(chosen) < min(most, len(highs)):
        known = sorted(chosen)
        misses = abs(values - np.interp(places, known, values[known]))
        misses[known] = -1
        chosen.append(int(misses.argmax()))
    return chosen[:most]
