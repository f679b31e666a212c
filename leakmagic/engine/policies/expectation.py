"""What the counters should do after a snapshot. If they do otherwise, that calls for the next."""

import math
from collections import deque
from collections.abc import Mapping, Sequence

from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Source
from leakmagic.detect.trend import Shape
from leakmagic.engine.policies.runs import SPACING

_READINGS = 3
"""The counters call for a snapshot once they have stayed above their record for so many readings."""
# The counters weigh a small object as a number, so they can be this far from a snapshot's figure.
_LEAST_SHARE, _MOST_SHARE = 0.2, 2


class _Troughs:
    """The lowest level in each period of a sawtooth, which shows a leak far below its peaks."""

    def __init__(self, run: int, period: int) -> None:
        self.period, self._end = period, run + period
        self._low = self._lowest = math.inf
        self.rise = 0.0

    def note(self, run: int, level: int) -> None:
        self._low = min(self._low, level)
        if self.period and run > self._end:
            self._lowest = min(self._lowest, self._low)
            self.rise, self._low, self._end = self._low - self._lowest, math.inf, run + self.period


class Expectation:
    """Predicts the bytes in all heaps, and the counters that are read less often, and notices when they differ."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=_READINGS)
        self._record = -math.inf
        self._margin = limits.NATIVE_TOTAL
        self._run = self._peak = self._wait = self._unread_height = self._teeth = 0
        self._rose = 0, 0
        """The run in which they were last seen to have risen, and their level then."""
        self._rate = self._unread_rate = 0.0
        self._troughs = _Troughs(0, 0)
        self._slow_records: dict[Source, int] = {}
        self._slow_rise = self._is_off_course = False
        self.excess = 0
        """How far they have stayed above it, if that is beyond their noise."""

    @property
    def is_unmet(self) -> bool:
        return self._is_off_course or self._slow_rise

    @property
    def blind_bytes(self) -> int:
        """The most by which they could rise in all without calling for a snapshot."""
        return limits.STEP_BYTES + 2 * self._margin

    def reset(self, run: int, level: int, growths: Sequence[Growth]) -> None:
        """Call after a snapshot, and after `expect`."""
        if self._is_off_course and not any(growth.shape >= Shape.DOUBTFUL for growth in growths):
            self._margin = max(2 * self._margin, min(self.excess, 8 * self._margin))
        self._record = max(self._record, level + self._teeth, min(self._recent, default=level))
        self._run, self._rose, self._peak, self.excess, self._is_off_course = run, (run, level), level, 0, False
        self._troughs = _Troughs(run, self._troughs.period)
        self._recent.clear()

    def expect(self, run: int, growths: Sequence[Growth], unread: Sequence[Growth]) -> None:
        """`unread` are the growths that have no gauge, so that only the counters can show them stop or fall."""
        growing = [growth for growth in growths if growth.shape is Shape.GROWING]
        self._rate = sum(growth.bytes_per_run for growth in growing)
        self._unread_rate = sum(growth.bytes_per_run for growth in growing if growth in unread)
        self._unread_height = sum(growth.height for growth in unread if growth.shape >= Shape.DOUBTFUL)
        self._wait = max((max(growth.trend.wait, growth.trend.period) for growth in growing), default=0)
        teeth = [growth for growth in growths if growth.shape is Shape.SAWTOOTH]
        self._teeth, earlier = sum(growth.height for growth in teeth), self._teeth
        self._record += max(0, self._teeth - earlier)
        if (period := max((growth.trend.period for growth in teeth), default=0)) != self._troughs.period:
            self._troughs = _Troughs(run, period)

    def note(self, run: int, level: int) -> None:
        self._recent.append(level)
        self._troughs.note(run, level)
        if len(self._recent) < _READINGS:
            return
        runs, floor, ceiling = run - self._run, min(self._recent), max(self._recent)
        self._peak = max(self._peak, floor)
        # What has been freed must not hide as much growth.
        self._record = min(self._record, ceiling + self._teeth + self.blind_bytes - self._margin)
        excess = max(floor - self._record, self._troughs.rise) - _MOST_SHARE * self._rate * (runs + self._wait)
        self.excess = round(excess) if excess > self._margin else 0
        is_pressing = run >= SPACING * self._run or self.excess >= limits.STEP_BYTES
        least = _LEAST_SHARE * self._unread_rate * (run - self._rose[0] - 2 * self._wait)
        has_stopped = least > limits.NATIVE_TOTAL and ceiling - self._rose[1] < least
        if ceiling - self._rose[1] > max(limits.NATIVE_TOTAL, least):
            self._rose = run, ceiling
        height = self._unread_height + self._unread_rate * runs
        has_fallen = self._unread_height > 0 and self._peak - ceiling > max(limits.NATIVE_TOTAL, height) / 3
        self._is_off_course = (bool(self.excess) and is_pressing) or has_stopped or has_fallen

    def note_slow(self, levels: Mapping[Source, int], is_at_snapshot: bool) -> None:
        """Take a reading of descriptors, threads and resident memory."""
        self._slow_rise = False
        for source, level in levels.items():
            record = self._slow_records.setdefault(source, level)
            margin = limits.FEWEST_RUNS if source.kind == "resource" else limits.LARGE_BYTES
            if is_at_snapshot:
                self._slow_records[source] = max(record, level)
            else:
                self._slow_rise |= level - record > margin
