"""Memory that climbs inside a loop, though the cell as a whole may give it back."""

from itertools import pairwise

from leakmagic.counters import sources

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
            self._levels.append(sum(sources.rough_bytes(_BYTES_PER_BLOCK).values()))

    def climb(self) -> int:
        """Bytes, or 0. Steady growth doubles with the iterations, and first-use costs do not."""
        rises = [after - before for before, after in pairwise(self._levels)]
        triples = zip(rises, rises[1:], rises[2:], strict=False)
        steady = [a + b + c for a, b, c in triples if 0 < 1.5 * a < b < 2.5 * a and 1.5 * b < c < 2.5 * b]
        return max(steady) if steady and max(steady) >= _NOTABLE_CLIMB else 0
