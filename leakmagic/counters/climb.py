"""Memory that climbs inside a loop or a call, though the run as a whole may give it back."""

from leakmagic.counters import sources
from leakmagic.counters.sampler import Sampler
from leakmagic.detect import thresholds as limits
from leakmagic.detect.noise import Noise, counter_trend
from leakmagic.detect.series import Points, rise_of
from leakmagic.detect.trend import Shape

_NOISE = Noise(total=limits.STEP_BYTES, per_run=0, drift=0, step=limits.STEP_BYTES)
_BYTES_PER_BLOCK = 48
_MOST_SAMPLES, _FIRST_INTERVAL = 64, 0.01


def _level() -> int:
    return sum(sources.rough_bytes(_BYTES_PER_BLOCK).values())


def _steady_rise(points: Points) -> int:
    return rise_of(points) if counter_trend(points, _NOISE).shape is Shape.GROWING else 0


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
        """Return the bytes of the largest steady climb, or 0. A loop may start with a set-up, and be emptied later."""
        points, length = [(1 << doublings, level) for doublings, level in enumerate(self._levels)], limits.SURE_RISES
        return max((_steady_rise(points[at : at + length]) for at in range(len(points) - length + 1)), default=0)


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
        """Return the least that the run took and gave back. Call it just after the run."""
        return max(0, max(self._levels) - _level()) if self._levels else 0


def steady_climb(levels: list[int]) -> int:
    """Return the bytes that the samples rose by, or 0. They must rise for most of the run, unlike activations."""
    rising = list(enumerate(levels))[: levels.index(max(levels)) + 1] if levels else []
    if len(rising) < max(limits.SHORT_QUIET, len(levels) / 2):
        return 0
    return _steady_rise(rising[len(rising) // 3 :])  # the first third may be a set-up
