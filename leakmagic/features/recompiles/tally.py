"""Which lines keep compiling, and how much of the native heap's growth that accounts for."""

from collections import Counter, deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from statistics import median

from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Limit
from leakmagic.detect.trend import Shape

_LATEST = 32
"""So many of a line's latest compilations tell what each takes, and whether it stays."""


@dataclass(eq=False)
class Tally:
    """The compilations of one line. It takes no more room as they go on."""

    first: int
    last: int = 0
    """Runs."""
    runs: int = 0
    count: int = 0
    limit: int = 0
    """The most versions that the compiler makes of the function; 0 if it has no such limit."""
    sizes: deque[int] = field(default_factory=lambda: deque(maxlen=_LATEST))
    """For each of the latest runs, what the native heap gained meanwhile. Empty if that was not measured."""
    programs: deque[tuple[Hashable, ...]] = field(default_factory=lambda: deque(maxlen=_LATEST))
    functions: Counter[tuple[bool, str]] = field(default_factory=Counter)
    """By whether it is one of the library's operations, and its name."""

    def add(self, run: int, size: int | None, limit: int) -> None:
        if run != self.last:
            self.last, self.runs, self.limit = run, self.runs + 1, 0
            self.sizes.extend([] if size is None else [0])
        if self.sizes:
            self.sizes[-1] += size or 0
        self.count += 1
        self.limit = max(self.limit, limit)

    @property
    def gap(self) -> float:
        """Runs from one that compiles to the next."""
        return (self.last - self.first) / max(1, self.runs - 1) or 1

    @property
    def size(self) -> float:
        """In a run that compiles. A collection may free something else in any one of them."""
        return max(0, median(self.sizes or [0]))

    def has_stopped(self, run: int) -> bool:
        """Return whether two compilations in a row have failed to come."""
        return run > self.last + 2 * self.gap

    def is_kept(self, alive: Collection[Hashable]) -> bool:
        """Return whether what it makes stays. A function that is dropped takes its programs with it."""
        kept = {keys for keys in self.programs if all(key in alive for key in keys)}
        return 2 * len(kept) > len(self.programs)

    def bytes_between(self, start: int, end: int) -> float:
        return self.size * max(0, min(self.last, end) - max(self.first - self.gap, start)) / self.gap


def may_explain(tallies: Sequence[Tally], growth: Growth) -> bool:
    """Return False if it went on growing after these lines had all stopped compiling."""
    later = [value for run, value in growth.points if all(tally.has_stopped(run + 1) for tally in tallies)]
    return not later or later[-1] - later[0] <= limits.DATA_ERROR * growth.height


def share_of(growth: Growth, tallies: Sequence[Tally]) -> float:
    """Return the share of malloc's growth that they may have taken: all, if the rest is too little to be sure of."""
    (start, low), (end, high) = growth.points[0], growth.points[-1]
    if not tallies or not may_explain(tallies, growth) or high <= low:
        return 0
    if not any(tally.sizes for tally in tallies):
        return 1
    rise, taken = float(high - low), sum(tally.bytes_between(start, end) for tally in tallies)
    if growth.shape is Shape.GROWING and not any(tally.has_stopped(end) for tally in tallies):
        # By the rates, since the counter leaves out some of the runs that are traced.
        rise, taken = (
            growth.bytes_per_run * (end - start),
            sum(line.size / line.gap for line in tallies) * (end - start),
        )
    error = max(limits.DATA_ERROR * taken, limits.NATIVE_TOTAL, limits.NATIVE_DRIFT * (end - start))
    error += sum(tally.size for tally in tallies if tally.gap > 1)  # one more may lie between the ends
    return 1 if taken and rise - taken <= error else taken / max(rise, 1)


def limit_of(tallies: Sequence[Tally], growth: Growth) -> Limit | None:
    """Return the limit of one of their growths, if the compiler stops them all."""
    if not all(tally.limit for tally in tallies):
        return None
    last = max(tallies, key=lambda tally: tally.limit * tally.gap)
    return Limit("slots", last.limit, round(growth.bytes_per_run * last.gap * last.limit))
