"""A run's memory along its lines: where it is highest, and which lines are worth showing."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from statistics import median

from leakmagic.blame.source import Site
from leakmagic.features.peak.intervals import START, Event, Interval, place_of
from leakmagic.features.peak.levels import Heights, highest_by_device, leading_device, summit, telling
from leakmagic.features.peak.thresholds import PEAK_NOISE

MOST_STAGES = 24
_DENSE_ROUNDS = 4
_LIKE_BYTES, _LIKE_SHARE = 1_000_000, 0.2


class Profile:
    """The intervals of one run."""

    def __init__(self, intervals: Sequence[Interval], heights: Sequence[Heights], expected: Sequence[Event]) -> None:
        """`expected` is where the last run had its peak."""
        self.intervals, self.heights = intervals, heights
        self.highest = highest_by_device(heights)
        self.device = leading_device(self.highest)
        self._highs = [one.high.get(self.device, 0) for one in heights]
        self.expected = [at for at, one in enumerate(intervals) if one.after in expected]
        lines = groupby(range(len(intervals)), lambda at: place_of(intervals[at].site))
        self._lines = [list(group) for _, group in lines]
        """The intervals of each visit to a line of the user's."""
        top = summit(self._highs, self.expected)
        self.peak_line = set(next(line for line in self._lines if top in line))
        self._keeping = {line[-1]: line for line in self._lines if self._keeps(line)}
        """By their last intervals. What a line builds and keeps has a name only at its end."""
        last = max(self.peak_line)
        self.peak = last if last in self._keeping and top not in self.expected else top
        self.around_peak = {intervals[top].after, intervals[self.peak].before, intervals[self.peak].after}
        """Where to stop the next run. Its line may let go of this run's result, and be highest before that."""

    def _highest_of(self, line: list[int]) -> int:
        return max(line, key=self._highs.__getitem__)

    def _keeps(self, line: list[int]) -> bool:
        first, highest, last = (self.heights[at] for at in (line[0], self._highest_of(line), line[-1]))
        return Heights(first.start, highest.high, last.end).is_like_its_end(self.device)

    def is_like_its_end(self, at: int) -> bool:
        return at in self._keeping or self.heights[at].is_like_its_end(self.device)

    def at_stage(self, at: int) -> dict[str, int]:
        return self.at_peak() if at == self.peak else self.heights[self._highest_of(self._keeping.get(at, [at]))].high

    def at_peak(self) -> dict[str, int]:
        """Each device's height at the peak of the leading one."""
        heights = {device: max(0, self.heights[self.peak].high.get(device, 0)) for device in self.highest}
        return heights | {self.device: self.highest[self.device]}

    def dip(self) -> int:
        """How far below its start the run has been before its peak."""
        return -min([0, *(one.end.get(self.device, 0) for one in self.heights[: self.peak])])

    def is_like(self, later: "Profile") -> bool:
        """In its height. A later run need not take what a first one keeps, and may begin by freeing what it left."""
        height, kept = sum(self.highest.values()), max(0, sum(self.heights[-1].end.values()))
        margin = max(_LIKE_BYTES, _LIKE_SHARE * height)
        return height - kept - later.dip() - margin <= sum(later.highest.values()) <= height + margin

    def stages(self) -> list[int]:
        """The interval that stands for each of the telling lines, the peak's first."""
        tops = [self._highest_of(line) for line in self._lines]
        peak = next(at for at, line in enumerate(self._lines) if self.peak in line)
        others = telling([self._highs[at] for at in tops], peak, MOST_STAGES)[1:]
        return [self.peak, *(last if (last := self._lines[at][-1]) in self._keeping else tops[at] for at in others)]

    def distance_to_peak(self, intervals: int) -> tuple[bool, int]:
        """Of a snapshot. The peak's line counts first, in any of its visits, and then the level."""
        around = range(max(0, intervals - 1), min(intervals + 1, len(self.intervals)))
        is_there = any(place_of(self.intervals[at].site) == place_of(self.site()) for at in around)
        return not is_there, -(self.heights[intervals - 1].end.get(self.device, 0) if intervals else 0)

    def dense_from(self) -> Event | None:
        """Where the next run should measure each line, if need be. A loop must go round a few times from there."""
        peak = self.intervals[self.peak]
        too_late = range(peak.after[-1] - _DENSE_ROUNDS, peak.after[-1] + 1) if peak.is_in_long_loop else ()
        earlier = (one.after for one in reversed(self.intervals[: self.peak]) if one.after[-1] not in too_late)
        return next(earlier, START) if peak.may_creep else None

    def site(self) -> Site | None:
        """Where memory creeps up in a quick loop, the loop's line that adds the most."""
        changes: dict[Site, list[int]] = defaultdict(list)
        for one, (start, _, end) in zip(self.intervals[: self.peak], self.heights, strict=False):
            if one.is_dense and one.site:
                changes[one.site].append(end.get(self.device, 0) - start.get(self.device, 0))
        # Measuring moves the count by as much as such a line does, but alike for each.
        gains = {site: median(sizes) for site, sizes in changes.items() if len(sizes) > 1}
        rise = self._highs[self.peak] - self.heights[min(self.peak_line)].start.get(self.device, 0)
        if self.peak in self.expected and gains and rise < PEAK_NOISE:
            return max(gains, key=gains.__getitem__)
        return self.intervals[self.peak].site
