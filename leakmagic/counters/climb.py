"""Memory that climbs inside a loop or a call, though the run as a whole may give it back."""

from itertools import pairwise

from leakmagic.counters import sources
from leakmagic.counters.sampler import Sampler

_NOTABLE_CLIMB = 1_000_000
_BYTES_PER_BLOCK = 48
_MOST_SAMPLES, _FIRST_INTERVAL = 64, 0.01
_PARTS = 6


def _level() -> int:
    return sum(sources.rough_bytes(_BYTES_PER_BLOCK).values())


class ClimbMeter:
    """Sees memory climb inside a loop, at next to no cost: it reads counters at iterations 1, 2, 4, 8 and so on."""

    def __init__(self) -> None:
        self._iteration = 0
        self._levels: list[int] = []

    def tick(self) -> None:
        self._iteration += 1
        if self._iteration == 1 << len(self._levels):
            self._levels.append(_level())

    def climb(self) -> int:
        """Bytes, or 0. Steady growth doubles with the iterations, and first-use costs do not."""
        rises = [after - before for before, after in pairwise(self._levels)]
        triples = zip(rises, rises[1:], rises[2:], strict=False)
        steady = [a + b + c for a, b, c in triples if 0 < 1.5 * a < b < 2.5 * a and 1.5 * b < c < 2.5 * b]
        return max(steady) if steady and max(steady) >= _NOTABLE_CLIMB else 0


class ClimbSampler:
    """Sees the same in code that has no loop of ours, by reading the counters from a thread while it runs."""

    def __init__(self) -> None:
        self._levels: list[int] = []
        self._sampler = Sampler(_FIRST_INTERVAL)

    def __enter__(self) -> None:
        self._sampler.start(self._read)

    def __exit__(self, *error: object) -> None:
        self._sampler.stop()

    def _read(self) -> None:
        self._levels.append(_level())
        if len(self._levels) == _MOST_SAMPLES:
            self._levels = self._levels[::2]
            self._sampler.slow_down()

    def climb(self) -> int:
        return steady_climb(self._levels)

    def borrowed(self) -> int:
        """Call just after the run. It is a lower bound."""
        return max(0, max(self._levels) - _level()) if self._levels else 0


def steady_climb(levels: list[int]) -> int:
    """Bytes, or 0. The floor must rise evenly for most of the time, as it does not in a forward and backward pass."""
    rising = levels[: levels.index(max(levels)) + 1] if levels else []
    if len(rising) < max(_PARTS, len(levels) / 2):
        return 0
    cuts = (len(rising) * part // _PARTS for part in range(2, _PARTS + 1))  # the first parts may be a set-up
    rises = [late - early for early, late in pairwise(min(rising[start:end]) for start, end in pairwise(cuts))]
    return sum(rises) if sum(rises) >= _NOTABLE_CLIMB and min(rises) >= max(rises) / 4 else 0
