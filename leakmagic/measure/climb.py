"""Memory that climbs inside a loop, though the cell as a whole may give it back."""

import sys
from itertools import pairwise

from leakmagic.heap import pytorch
from leakmagic.measure import process

_NOTABLE_CLIMB = 1_000_000
_BYTES_PER_BLOCK = 48


class ClimbMeter:
    """Sees memory climb inside a loop, at next to no cost: it reads counters at iterations 1, 2, 4, 8 and so on."""

    def __init__(self) -> None:
        self._iteration = 0
        self._levels: list[int] = []

    def tick(self) -> None:
        self._iteration += 1
        if self._iteration == 1 << len(self._levels):
            torch = pytorch.loaded()
            on_devices = sum(torch.allocated([]).values()) if torch else 0
            self._levels.append(process.rough_native_bytes() + _BYTES_PER_BLOCK * sys.getallocatedblocks() + on_devices)

    def climb(self) -> int:
        """Bytes, or 0. Steady growth doubles with the iterations, and first-use costs do not."""
        rises = [after - before for before, after in pairwise(self._levels)]
        triples = zip(rises, rises[1:], rises[2:], strict=False)
        steady = [a + b + c for a, b, c in triples if 0 < 1.5 * a < b < 2.5 * a and 1.5 * b < c < 2.5 * b]
        return max(steady) if steady and max(steady) >= _NOTABLE_CLIMB else 0
