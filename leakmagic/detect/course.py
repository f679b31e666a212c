"""Series that are read at nearly every step of a long job, in constant memory."""

from dataclasses import replace

from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth
from leakmagic.detect.sparse import sparse_trend
from leakmagic.detect.trend import Points, Shape, Trend, deepest_fall, rate_between

Point = tuple[int, int]


class Envelope:
    """The lowest and the highest point in each of a few stretches, which widen as the series goes on."""

    def __init__(self) -> None:
        self._width = 1
        self._stretches: dict[int, tuple[Point, Point]] = {}

    def add(self, run: int, value: int) -> None:
        point = run, value
        low, high = self._stretches.get(run // self._width, (point, point))
        self._stretches[run // self._width] = point if value < low[1] else low, point if value >= high[1] else high
        if len(self._stretches) > limits.CHART_POINTS:
            points, self._stretches = self.points(), {}
            self._width *= 2
            for point in points:
                self.add(*point)

    def points(self) -> Points:
        return sorted({point for ends in self._stretches.values() for point in ends})


class Course:
    """The length of a container that has grown. It shows the period, the falls and the end that snapshots miss."""

    def __init__(self, run: int, length: int, noise: int = 1) -> None:
        """A fall by `noise` or less is none."""
        self._noise = noise
        self.envelope = Envelope()
        self.envelope.add(run, length)
        self.first = self.last = self._trough = self._peak = run, length
        self._readings = self._rises = self._falls = self._wait = 0
        self._first_rise = self._first_trough = self.first
        self._climb = self.first, self.first
        """From a trough to its peak: the highest that has ended."""
        self._gap = self.tooth = 0
        """Runs between the last two rises, and on average between two falls."""

    def add(self, run: int, length: int) -> None:
        point = run, length
        self.envelope.add(*point)
        self._readings += 1
        if length > self._peak[1]:
            self._gap = run - self._peak[0]
            self._wait = max(self._wait, self._gap * (self._peak != self._trough))
            self._first_rise = self._first_rise if self._rises else point
            self._rises += 1
            self._peak = point
        elif length < self._trough[1] and self._peak == self._trough:  # it is still falling
            self._trough = self._peak = self._trough[0], length
        elif self._peak[1] - length > max(self._noise, (self._peak[1] - self._trough[1]) / 2):
            self._note_fall(point)
        self.last = point

    def _note_fall(self, point: Point) -> None:
        if self._peak[1] - self._trough[1] >= self._climb[1][1] - self._climb[0][1]:
            self._climb = self._trough, self._peak
        self.tooth = round((point[0] - self._first_trough[0]) / self._falls) if self._falls else 0
        self._first_trough = self._first_trough if self._falls else point
        self._falls += 1
        self._trough = self._peak = point

    @property
    def steady_runs(self) -> int:
        """For how long it has been read, if it has risen at every reading; else 0."""
        return self.last[0] - self.first[0] if self._rises == self._readings else 0

    @property
    def next_rise(self) -> int | None:
        """The run in which it should rise again, if it comes at a period."""
        if self._gap <= 1:
            return None
        return self._peak[0] + self._gap * (1 + (self.last[0] - self._peak[0]) // self._gap)

    def trend(self) -> tuple[Trend, float] | None:
        """With its entries per run while it grew. None if it has shown too little."""
        (_, low), (_, top) = self._climb
        if self._falls and self._peak[1] - top <= top - low:
            if self._falls >= limits.FEWEST_RUNS and self._trough[1] - self._first_trough[1] > top - low:
                return Trend(Shape.GROWING, False, 0, self.tooth, self._falls), rate_between(
                    self._first_trough, self._trough
                )
            if top == low or self.last[0] - self.first[0] < limits.SAWTOOTH_RUNS * (self._falls - 1):
                return Trend(), 0.0
            pace = rate_between(*self._climb)
            return Trend(Shape.SAWTOOTH, True, self.tooth, max(1, self.tooth), self._rises), pace
        quiet = self.last[0] - self._peak[0]
        if self._rises < 2 or self._peak[0] == self._first_rise[0]:
            return None
        start = self._trough if self._falls else self._first_rise
        if start[0] == self._peak[0]:
            return None
        period = round((self._peak[0] - self._first_rise[0]) / (self._rises - 1))
        if self._rises > self._readings / 2:  # runs that were not read would pass for pauses
            period = min(period, max(1, round(1 / max(rate_between(start, self._peak), 1 / period))))
        found = Trend(Shape.GROWING, False, period, self._wait, self._rises)
        if quiet > max(3 * self._wait, limits.LONG_QUIET, limits.PLATEAU_SHARE * (self._peak[0] - start[0])):
            found = found._replace(shape=Shape.PLATEAU, is_settled=True)
        elif self._rises < (limits.SURE_RISES if period == 1 else 2):
            return None
        return found, rate_between(start, self._peak)


def with_course(growth: Growth, course: Course) -> Growth:
    """Its entries are counted by the course, and weighed by the snapshots."""
    figures, known = growth.figures, course.trend()
    if figures is None:
        return growth
    if known is None:
        return _with_latest(growth, figures.points(figures.entries), course)
    (found, pace), low, high = known, int(figures.entries.argmin()), int(figures.entries.argmax())
    before = [point for point in figures.points(figures.entries) if point[0] <= course.first[0]]
    if found.shape is Shape.GROWING:
        record = max(count for _, count in before)
        has_fallen = deepest_fall(before) > limits.NOISE_SHARE * record
        if has_fallen and before[-1][1] + course.last[1] - course.first[1] <= 2 * record:  # it has seen only one tooth
            return growth
        # The later entries are those that the next will be like.
        halfway = (figures.entries[low] + figures.entries[high]) / 2
        low = max((at for at in range(low, high) if figures.entries[at] <= halfway), default=low)
    entries = int(figures.entries[high] - figures.entries[low])
    is_slowing = growth.shape is Shape.DOUBTFUL and growth.trend.rises >= limits.SURE_RISES
    if entries <= 0 or (found.shape is Shape.GROWING and is_slowing and found.wait > 2 * found.period):
        return growth
    each = {device: max(0, int(sizes[high] - sizes[low])) / entries for device, sizes in figures.by_device.items()}
    # The course starts at a snapshot, which gives the level.
    level = next((size for run, size in growth.points if run >= course.first[0]), 0)
    later = [
        (run, level + round(sum(each.values()) * (length - course.first[1])))
        for run, length in course.envelope.points()
    ]
    return replace(
        growth,
        trend=found,
        points=[*(point for point in growth.points if point[0] < course.first[0]), *later],
        by_device={device: size * pace for device, size in each.items() if size},
        count=pace,
        nodes=pace * int(figures.nodes[high] - figures.nodes[low]) / entries,
    )


def _with_latest(growth: Growth, entries: Points, course: Course) -> Growth:
    """A course that has shown little can still say whether the last rise has gone on. It makes nothing sure."""
    level = next((count for run, count in entries if run >= course.first[0]), None)
    if level is None or course.last[0] <= entries[-1][0] or growth.shape is Shape.GROWING:
        return growth
    found = sparse_trend([*entries, (course.last[0], level + course.last[1] - course.first[1])])
    return replace(growth, trend=found._replace(shape=min(found.shape, Shape.DOUBTFUL)))
