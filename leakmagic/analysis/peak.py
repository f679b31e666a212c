"""Where a run is highest, and which of its lines tell its course."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from leakmagic.analysis import thresholds as limits


class Heights(NamedTuple):
    """Of an interval of a run: bytes above the run's start, by device."""

    start: dict[str, int]
    high: dict[str, int]
    end: dict[str, int]

    def is_like_its_end(self, device: str) -> bool:
        """Whether its highest point is better described by what is alive after it, than before it."""
        start, high, end = (levels.get(device, 0) for levels in self)
        return end - start > limits.PEAK_KEPT_SHARE * (high - start)


def resident_rises(ends: Sequence[tuple[int, int]], highs: Sequence[int], changes: Sequence[int]) -> list[int]:
    """Filling what an earlier interval allocated makes it resident, and is no rise. `ends` are resident bytes."""
    rises, unfilled = [], 0
    for (start, end), high, change in zip(ends, highs, changes, strict=True):
        excess = end - start - change
        rises.append(high - start - max(0, min(unfilled, excess, end - start)))
        unfilled = max(0, unfilled - excess)
    return rises


def highest_by_device(heights: Sequence[Heights]) -> dict[str, int]:
    """The host, and each device on which memory rose."""
    devices = dict.fromkeys(device for one in heights for device in one.high)
    highest = {device: max(one.high.get(device, 0) for one in heights) for device in devices}
    return {device: size for device, size in highest.items() if size > 0 or device == "cpu"}


def leading_device(highest: dict[str, int]) -> str:
    """An accelerator's memory is the scarcer, so it goes first unless it hardly rose."""
    return max(highest, key=lambda device: (device != "cpu" and highest[device] >= limits.PEAK_DEVICE, highest[device]))


def summit(highs: Sequence[int], expected: Collection[int] = ()) -> int:
    """The first that comes close to the top: the lines after it only stay there. Noise does not unseat the expected."""
    top = max(highs)
    margin = min(max(limits.PEAK_TIE * top, limits.PEAK_NOISE), top / 8)
    still_high = [index for index in expected if highs[index] >= top - 3 * margin]
    return min(still_high, default=next(index for index, high in enumerate(highs) if high >= top - margin))


def telling(highs: Sequence[int], peak: int, most: int) -> list[int]:
    """The peak, the ends, and then each time the one that a line through those so far misses by most."""
    chosen, values, places = list(dict.fromkeys([peak, 0, len(highs) - 1])), np.array(highs), np.arange(len(highs))
    while len(chosen) < min(most, len(highs)):
        known = sorted(chosen)
        misses = abs(values - np.interp(places, known, values[known]))
        misses[known] = -1
        chosen.append(int(misses.argmax()))
    return chosen[:most]
