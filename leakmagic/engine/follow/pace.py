"""When following may work: each kind of work gets a share of the job's time."""

import math

from leakmagic.detect import thresholds as limits

_FIRST_GAP, _GAP_FACTOR = 2, 3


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
        self._doubt_run, self._last_run = math.inf, 0
        self.is_leaking = False

    @property
    def next_run(self) -> float:
        return min(self._next_routine, self._doubt_run)

    @property
    def _next_routine(self) -> float:
        return math.inf if self.is_leaking and self._last_run >= limits.LEAKING_ROUTINE_RUNS else self._routine_run

    def is_due(self, run: int, now: float, is_called_for: bool) -> bool:
        """Routine ones are few, so they need no budget until a leak has made the heap much larger."""
        if run >= self._next_routine and self._cost <= 2 * self._least_cost:
            return True
        is_wanted = is_called_for or run >= self.next_run or now >= self._routine_at
        return is_wanted and (self._spare > 0 or now >= self._budget.opens_at)

    def note_snapshot(self, run: int, now: float, seconds: float, is_rising: bool, is_in_doubt: bool) -> None:
        if run < self._next_routine or self._cost > 2 * self._least_cost:
            self._budget.charge(max(0.0, seconds - self._least_cost * (self._spare > 0)))
            self._spare -= 1
        self._cost, self._least_cost, self._last_run = seconds, min(self._least_cost, seconds), run
        self._routine_at = now + seconds / limits.ROUTINE_SHARE
        following = max(limits.USUAL_RUNS, run * (limits.RISING_SPACING if is_rising else limits.QUIET_SPACING))
        stands_for_routine = run >= max(limits.USUAL_RUNS, self._routine_run / 2) or not run
        self._routine_run = following if stands_for_routine else min(following, self._routine_run)
        self._doubt_run = run + self._gap if is_in_doubt else math.inf
        self._gap = self._gap * _GAP_FACTOR if is_in_doubt else _FIRST_GAP
