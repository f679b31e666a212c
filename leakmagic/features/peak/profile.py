"""A run's memory along its lines: where it is highest, and which lines are worth showing."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise
from statistics import median, median_low

from leakmagic.blame.listeners import can_store
from leakmagic.blame.source import Site
from leakmagic.features.peak.intervals import Interval, users_line
from leakmagic.features.peak.levels import Heights, highest_by_device, leading_device, summit, turning_points
from leakmagic.features.peak.thresholds import NOISE

MOST_STAGES = 24
_LIKE_BYTES, _LIKE_SHARE = 1_000_000, 0.2
"""Two runs are alike if their heights differ by less than either of these."""


class Profile:
    """The intervals of one run, with their heights. Its methods take and return indices of intervals."""

    def __init__(self, intervals: Sequence[Interval], heights: Sequence[Heights], last: "Profile | None") -> None:
        """`last` is the profile of the run before this one."""
        self.intervals, self.heights = intervals, heights
        self.highest = highest_by_device(heights)
        self.device = leading_device(self.highest)
        self._highs = [interval.high.get(self.device, 0) for interval in heights]
        last_peak = last.intervals[last.peak].after if last else None
        self.expected = [index for index, interval in enumerate(intervals) if interval.after == last_peak]
        """Where the last run had its peak."""
        by_line = groupby(range(len(intervals)), lambda index: users_line(intervals[index].site))
        self._visits = [list(indices) for _, indices in by_line]
        """The intervals of each visit to a line of the user's."""
        top = summit(self._highs, self.expected)
        self.peak_line = set(next(visit for visit in self._visits if top in visit))
        self._keeping = {visit[-1]: visit for visit in self._visits if self._keeps(visit)}
        """The visits that keep what they take, by their last intervals. What a line builds is named only at its end."""
        line_end = max(self.peak_line)
        self.peak: int = line_end if line_end in self._keeping and top not in self.expected else top
        end = intervals[self.peak].after  # what follows the last line has that line's moment too
        self.around_peak = {
            intervals[top].after,
            end,
            *(interval.before for interval in intervals if interval.after == end),
        }
        """Where to pause the next run. Its line may let go of this run's result, and be highest before that."""
        # A run with no snapshots shows a small object best: they leave Python freed objects to reuse.
        self._loop: dict[Site, float] = last._loop if last and self.peak in self.expected else self._sample_loop()

    def _highest_of(self, visit: list[int]) -> int:
        return max(visit, key=self._highs.__getitem__)

    def _keeps(self, visit: list[int]) -> bool:
        first, highest, last = (self.heights[index] for index in (visit[0], self._highest_of(visit), visit[-1]))
        return last._replace(start=first.start, high=highest.high).is_like_its_end(self.device)

    def is_like_its_end(self, index: int) -> bool:
        """Return whether a snapshot after this interval describes it better than one before it."""
        return index in self._keeping or self.heights[index].is_like_its_end(self.device)

    def at_stage(self, index: int) -> dict[str, int]:
        """Return each device's height at one of the `stages`."""
        if index == self.peak:
            return self.at_peak()
        return self.heights[self._highest_of(self._keeping.get(index, [index]))].high

    def at_peak(self) -> dict[str, int]:
        """Return each device's height at the peak of the leading one."""
        heights = {device: max(0, self.heights[self.peak].high.get(device, 0)) for device in self.highest}
        return heights | {self.device: self.highest[self.device]}

    def dip(self) -> int:
        """Return how far below its start the run has been before its peak."""
        return -min([0, *(interval.end.get(self.device, 0) for interval in self.heights[: self.peak])])

    def is_like(self, later: "Profile") -> bool:
        """Return whether a later run rose as high.

        It need not take what a first run keeps, and it may begin by freeing what that one left.
        """
        height, kept = sum(self.highest.values()), max(0, sum(self.heights[-1].end.values()))
        margin = max(_LIKE_BYTES, _LIKE_SHARE * height)
        return height - kept - later.dip() - margin <= sum(later.highest.values()) <= height + margin

    def stages(self) -> list[int]:
        """Return the interval that stands for each line that is worth showing, the peak's first."""
        tops = [self._highest_of(visit) for visit in self._visits]
        peak = next(number for number, visit in enumerate(self._visits) if self.peak in visit)
        stages = [self.peak]
        for number in turning_points([self._highs[index] for index in tops], peak, MOST_STAGES)[1:]:
            line_end = self._visits[number][-1]
            stages.append(line_end if line_end in self._keeping else tops[number])
        return stages

    def distance_to_peak(self, intervals: int) -> tuple[bool, int]:
        """Rank a snapshot that was taken after so many intervals.

        One on the peak's line comes first, in any of that line's visits. After that, the higher the better.
        """
        around = range(max(0, intervals - 1), min(intervals + 1, len(self.intervals)))
        is_there = any(users_line(self.intervals[index].site) == users_line(self.site()) for index in around)
        return not is_there, -(self.heights[intervals - 1].end.get(self.device, 0) if intervals else 0)

    def site(self) -> Site | None:
        """Return the peak's line. Where memory creeps up in a quick loop, that is the line that keeps the most."""
        peak = self.intervals[self.peak]
        rise = self._highs[self.peak] - self.heights[min(self.peak_line)].start.get(self.device, 0)
        is_in_loop = users_line(peak.site) in map(users_line, self._loop)
        if is_in_loop and (rise < NOISE or peak.is_mixed):
            # Without memray all small objects seem to have one size, and a loop's variable ties with what is stored.
            return max(self._loop, key=lambda site: (self._loop[site], can_store(site)))
        return peak.site

    def _sample_loop(self) -> dict[Site, float]:
        """Return what each line keeps in a round, of the last loop that was sampled before the peak."""
        sample: list[list[int]] = []
        for is_sampled, group in groupby(self._visits, self._is_sampled):
            visits = list(group)
            if visits[0][0] > self.peak:
                break
            if is_sampled:
                sample = visits
        # A line that calls a function of the user's is visited twice in a round, after different lines.
        gains: dict[tuple[Site | None, Site], list[int]] = defaultdict(list)
        for earlier, visit in pairwise(sample):
            site = self.intervals[visit[-1]].site
            if site and not _is_on_def(site):
                key = self.intervals[earlier[-1]].site, site
                if visit[0] <= self.peak or key in gains:  # the sample may go on into the next loop
                    gains[key].append(sum(self.heights[index].gain.get(self.device, 0) for index in visit))
        typical = {key: median(sizes) for key, sizes in gains.items() if len(sizes) > 1}
        ours = median_low(typical.values()) if typical else 0  # measuring takes as much on each line
        by_line: dict[Site, float] = defaultdict(float)
        for (_, site), gain in typical.items():
            by_line[site] += gain - ours
        return dict(by_line)

    def _is_sampled(self, visit: list[int]) -> bool:
        return all(self.intervals[index].is_sampled for index in visit)


def _is_on_def(site: Site) -> bool:
    """Return whether a function has only been entered. What that takes is the tracer's."""
    if not site.calls:
        return False
    code, line = site.calls[-1]
    return line == code.co_firstlineno and not code.co_name.startswith("<")
