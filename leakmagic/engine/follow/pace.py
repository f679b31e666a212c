"""When following may work: each kind of work gets a share of the job's time."""

import math
from collections import deque
from collections.abc import Sequence

from leakmagic.analysis import thresholds as limits
from leakmagic.analysis.growth import Growth
from leakmagic.analysis.trend import Shape

_FIRST_GAP, _GAP_FACTOR = 2, 3
# The counters weigh a small object as a number, so they can be this far from a snapshot's figure.
_LEAST_SHARE, _MOST_SHARE = 0.2, 2


class Budget:
    """A share of the time that passes, and some seconds to begin with."""

    def __init__(self, now: float, share: float, spare: float = 0.0) -> None:
        self._share = share
        self.opens_at = now - spare / share

    def charge(self, seconds: float) -> None:
        self.opens_at += seconds / self._share


class Pace:
    """Decides after which runs to take a snapshot."""

    def __init__(self, now: float) -> None:
        self._budget = Budget(now, limits.SNAPSHOT_SHARE)
        self._least_cost, self._spare = math.inf, limits.SPARE_SNAPSHOTS
        self._cost = self._routine_at = 0.0
        self._routine_run, self._gap = 0, _FIRST_GAP
        self._doubt_run = math.inf

    @property
    def next_run(self) -> float:
        return min(self._routine_run, self._doubt_run)

    def is_due(self, run: int, now: float, is_called_for: bool) -> bool:
        """Routine ones are few, so they need no budget until a leak has made the heap much larger."""
        if run >= self._routine_run and self._cost <= 2 * self._least_cost:
            return True
        is_wanted = is_called_for or run >= self.next_run or now >= self._routine_at
        return is_wanted and (self._spare > 0 or now >= self._budget.opens_at)

    def note_snapshot(self, run: int, now: float, seconds: float, is_rising: bool, is_in_doubt: bool) -> None:
        if run < self._routine_run or self._cost > 2 * self._least_cost:
            self._budget.charge(max(0.0, seconds - self._least_cost * (self._spare > 0)))
            self._spare -= 1
        self._cost, self._least_cost = seconds, min(self._least_cost, seconds)
        self._routine_at = now + seconds / limits.ROUTINE_SHARE
        following = max(limits.USUAL_RUNS, run * (limits.RISING_SPACING if is_rising else limits.QUIET_SPACING))
        stands_for_routine = run >= max(limits.USUAL_RUNS, self._routine_run / 2) or not run
        self._routine_run = following if stands_for_routine else min(following, self._routine_run)
        self._doubt_run = run + self._gap if is_in_doubt else math.inf
        self._gap = self._gap * _GAP_FACTOR if is_in_doubt else _FIRST_GAP


class Expectation:
    """What the counters should do after a snapshot. If they do otherwise, that calls for the next."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=limits.RISE_READINGS)
        self._record = -math.inf
        self._margin = limits.RISE_BYTES
        self._run = self._peak = self._wait = self._unread_height = 0
        self._rose = 0, 0
        """The run in which they were last seen to have risen, and their level then."""
        self._rate = self._unread_rate = 0.0
        self.excess = 0
        """How far they have stayed above it, if that is beyond their noise."""
        self.is_unmet = False

    def reset(self, run: int, level: int, growths: Sequence[Growth], unread: Sequence[Growth]) -> None:
        """`unread` are those of `growths` that have no gauge, so that only the counters can show them stop or fall."""
        if self.is_unmet and not any(one.shape >= Shape.DOUBTFUL for one in growths):
            self._margin = max(2 * self._margin, self.excess)
        growing = [one for one in growths if one.shape is Shape.GROWING]
        self._rate = sum(one.bytes_per_run for one in growing)
        self._unread_rate = sum(one.bytes_per_run for one in growing if one in unread)
        self._unread_height = sum(one.height for one in unread if one.shape >= Shape.DOUBTFUL)
        self._wait = max((max(one.trend.wait, one.trend.period) for one in growing), default=0)
        teeth = sum(one.height for one in growths if one.shape is Shape.SAWTOOTH)
        self._record = max(self._record, level + teeth, min(self._recent, default=level))
        self._run, self._rose, self._peak, self.excess, self.is_unmet = run, (run, level), level, 0, False
        self._recent.clear()

    def note(self, run: int, level: int) -> None:
        self._recent.append(level)
        if len(self._recent) < limits.RISE_READINGS:
            return
        runs, floor, ceiling = run - self._run, min(self._recent), max(self._recent)
        self._peak = max(self._peak, floor)
        excess = floor - self._record - _MOST_SHARE * self._rate * (runs + self._wait)
        self.excess = round(excess) if excess > self._margin else 0
        is_pressing = run >= limits.SNAPSHOT_SPACING * self._run or self.excess >= limits.IRREGULAR_BYTES
        least = _LEAST_SHARE * self._unread_rate * (run - self._rose[0] - 2 * self._wait)
        has_stopped = least > limits.RISE_BYTES and ceiling - self._rose[1] < least
        if ceiling - self._rose[1] > max(limits.RISE_BYTES, least):
            self._rose = run, ceiling
        height = self._unread_height + self._unread_rate * runs
        has_fallen = self._unread_height > 0 and self._peak - ceiling > max(limits.RISE_BYTES, height) / 3
        self.is_unmet = (bool(self.excess) and is_pressing) or has_stopped or has_fallen
