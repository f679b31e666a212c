"""Series that are read at nearly every step of a long job, in constant memory."""

from collections import defaultdict
from dataclasses import replace

from leakmagic.detect.growth import Growth
from leakmagic.detect.series import Point, Points
from leakmagic.detect.trend import Shape, count_trend, growth_rate

_MOST_POINTS = 256


class Gauge:
    """Keeps the latest readings and the turning points of a series, and fewer of the others as it goes on."""

    def __init__(self, run: int, value: int) -> None:
        self.points: list[Point] = [(run, value)]
        self._last_rise, self._gap, self._has_always_risen = run, 0, True

    def add(self, run: int, value: int) -> bool:
        """Add a reading. Return whether the series has turned: between rising, standing still and falling."""
        points, (_, previous) = self.points, self.points[-1]
        has_turned = len(points) < 2 or _is_turn(points[-2], points[-1], (run, value))
        if value > previous:
            self._last_rise, self._gap = run, run - self._last_rise
        else:
            self._has_always_risen = False
        if value == previous and not has_turned:
            points.pop()
        points.append((run, value))
        if len(points) > _MOST_POINTS:
            self.points = _thinned(points)
        return has_turned

    @property
    def steady_runs(self) -> int:
        """For how many runs it has been read, if it has risen at every reading; else 0."""
        return self.points[-1][0] - self.points[0][0] if self._has_always_risen else 0

    @property
    def next_rise(self) -> int | None:
        """The run in which it should rise again, if it rises at a period."""
        if self._gap <= 1:
            return None
        return self._last_rise + self._gap * (1 + (self.points[-1][0] - self._last_rise) // self._gap)


def _is_turn(before: Point, point: Point, after: Point) -> bool:
    return (point[1] > before[1], point[1] < before[1]) != (after[1] > point[1], after[1] < point[1])


def _thinned(points: Points) -> list[Point]:
    """Return fewer points. The latest stay, and the turning points if they are few; else each stretch's extremes."""
    older, latest = points[: -_MOST_POINTS // 8], points[-_MOST_POINTS // 8 :]
    turns = [
        point
        for before, point, after in zip(older, older[1:], points[2:], strict=False)
        if _is_turn(before, point, after)
    ]
    first, runs = older[0][0], older[-1][0] - older[0][0] + 1
    stretches: dict[int, list[Point]] = defaultdict(list)
    for point in older:
        stretches[(point[0] - first) * (_MOST_POINTS // 8) // runs].append(point)
    extremes = [pick(stretch, key=lambda point: point[1]) for stretch in stretches.values() for pick in (min, max)]
    return sorted({older[0], *extremes, *turns[-_MOST_POINTS // 4 :], *latest})


def with_lengths(growth: Growth, lengths: Points) -> Growth:
    """Return a container's growth with its entries counted by a gauge, and weighed by the snapshots.

    `lengths` are less the container's length at the first snapshot, as the growth's figures are.
    """
    figures = growth.figures
    if figures is None:
        return growth
    start = lengths[0][0]
    entries = [*(point for point in figures.points(figures.entries) if point[0] < start), *lengths]
    trend = count_trend(entries, is_followed=True)
    low, high = int(figures.entries.argmin()), int(figures.entries.argmax())
    if trend.shape is Shape.GROWING:  # the later entries are those that the next will be like
        halfway = (figures.entries[low] + figures.entries[high]) / 2
        low = max((index for index in range(low, high) if figures.entries[index] <= halfway), default=low)
    weighed = int(figures.entries[high] - figures.entries[low])
    if weighed <= 0:
        return growth
    pace = growth_rate(entries, trend)
    each = {device: max(0, int(sizes[high] - sizes[low])) / weighed for device, sizes in figures.by_device.items()}
    known = next(index for index, run in enumerate(figures.runs) if run >= min(start, figures.runs[-1]))
    level, length = growth.points[known][1], int(figures.entries[known])
    later = [(run, level + round(sum(each.values()) * (count - length))) for run, count in lengths]
    return replace(
        growth,
        trend=trend._replace(rises=max(1, trend.rises)) if trend.shape is Shape.SAWTOOTH else trend,
        points=[*(point for point in growth.points if point[0] < start), *later],
        by_device={device: size * pace for device, size in each.items() if size},
        count=pace,
        nodes=pace * int(figures.nodes[high] - figures.nodes[low]) / weighed,
    )
