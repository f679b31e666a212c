"""Where a run is highest, and which of its lines tell its course."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from leakmagic.features.peak import thresholds as limits


class Heights(NamedTuple):
    """The bytes above the run's start during one interval, by device."""

    start: dict[str, int]
    high: dict[str, int]
    end: dict[str, int]
    gain: dict[str, int]
    """What the interval kept, finely enough to show one small object."""

    def is_like_its_end(self, device: str) -> bool:
        """Return whether the highest point is better described by what is alive after the interval than before it."""
        start, high, end = (levels.get(device, 0) for levels in (self.start, self.high, self.end))
        return end - start + limits.NOISE > limits.KEPT_SHARE * (high - start)


def highest_by_device(heights: Sequence[Heights]) -> dict[str, int]:
    """Return the run's height on the host, and on each device on which memory rose."""
    devices = dict.fromkeys(device for interval in heights for device in interval.high)
    highest = {device: max(interval.high.get(device, 0) for interval in heights) for device in devices}
    return {device: size for device, size in highest.items() if size > 0 or device == "cpu"}


def leading_device(highest: dict[str, int]) -> str:
    """Return the device whose peak to explain. An accelerator leads, unless its memory hardly rose."""
    notable = [device for device, size in highest.items() if device != "cpu" and size >= limits.NOTABLE_ON_DEVICE]
    return max(notable or highest, key=highest.__getitem__)


def summit(highs: Sequence[int], expected: Collection[int] = ()) -> int:
    """Return the index of the first interval that comes close to the top.

    A run that first frees what the last one left has its summit where it comes back. Noise does not move the summit
    from where it is `expected`.
    """
    top = max(highs)
    margin = min(max(limits.TIE * top, limits.NOISE), (top - min(0, *highs)) / 8)
    close = [index for index, high in enumerate(highs) if high >= top - margin]
    lowest = highs.index(min(highs))
    returns = [index for index in close if index > lowest] if top <= margin else []
    still_high = [index for index in expected if highs[index] >= top - 3 * margin]
    return min(still_high or returns or close)


def turning_points(highs: Sequence[int], peak: int, most: int) -> list[int]:
    """Return the indices that best outline the curve.

    They are the peak, the ends, and then each time the one that a line through those so far misses by most.
    """
    chosen, values, indices = list(dict.fromkeys([peak, 0, len(highs) - 1])), np.array(highs), np.arange(len(highs))
    while len(chosen) < min(most, len(highs)):
        known = sorted(chosen)
        misses = abs(values - np.interp(indices, known, values[known]))
        misses[known] = -1
        chosen.append(int(misses.argmax()))
    return chosen[:most]
