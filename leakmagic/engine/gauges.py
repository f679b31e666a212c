"""Reads the lengths of the containers that have grown, between a followed job's snapshots."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from leakmagic.detect import thresholds as limits
from leakmagic.detect.gauge import Gauge
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.trend import Shape, count_trend
from leakmagic.heap.names import Names
from leakmagic.heap.reader import Reader
from leakmagic.heap.region import regions
from leakmagic.heap.trail import Trail
from leakmagic.runtime.own_thread import job_thread

_MOST_GAUGES, _LONGEST_PATH = 8, 40
_STEADY_READINGS = 128
"""A container that has grown in every run is read at gaps of its age divided by this."""


@dataclass
class _Container:
    """A container that is found anew by its path for each reading, so that we do not keep it alive."""

    trail: Trail
    gauge: Gauge
    first_length: int
    """At the first snapshot. The gauge counts from there, as a growth's figures do."""
    absent_since: int | None = None
    """The run since which its path has led nowhere, as a local's does between two calls of its function."""
    state: object = None
    """What its gauge showed when it was last judged."""
    judged_at: int = 0

    @property
    def last_run(self) -> int:
        return self.gauge.points[-1][0]

    def judge(self) -> bool:
        """Return whether its trend has changed its shape, or has just begun."""
        trend, before = count_trend(self.gauge.points, is_followed=True), self.state
        has_returned = self.absent_since is not None and trend.shape is Shape.GROWING
        self.state = trend.shape, trend.period > 0, has_returned, self.gauge.next_rise is None
        self.judged_at = self.last_run
        return self.state != before


class Gauges:
    """Shows the periods, the falls and the end of growth that snapshots miss. Its tables are by signature."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._containers: dict[int, _Container] = {}
        self._teeth: dict[int, tuple[Gauge, int]] = {}
        """For a sawtooth that has no length to read: the counters, which fall with it, and their least move."""
        self._thread = self._last_run = self._level = 0
        self.next_run = math.inf
        """The next run in which the containers are worth reading."""

    def __bool__(self) -> bool:
        return bool(self._containers)

    def evidence(self) -> dict[str, Any]:
        """Return the readings so far, as fields of `Evidence`."""
        lengths = {
            anchor: tuple(known.gauge.points) for anchor, known in self._containers.items() if self._is_read(known)
        }
        return {
            "lengths": lengths,
            "levels": {anchor: tuple(gauge.points) for anchor, (gauge, _) in self._teeth.items()},
        }

    def choose(self, names: Names, growths: Sequence[Growth], run: int) -> None:
        """From now on, read the first few of these that are one container each, with a path that can be followed."""
        wanted = [growth for growth in growths if growth.place is Place.NAMED and _has_gained_entries(growth)]
        earlier, self._containers, self._thread = self._containers, {}, job_thread()
        for growth, region in zip(wanted, regions(names.snapshot, [growth.anchors for growth in wanted]), strict=True):
            is_wanted = len(region.members) == 1 and len(self._containers) < _MOST_GAUGES
            if is_wanted and growth.figures and (trail := self._trail_to(names, int(region.members[0]))):
                entries = int(growth.figures.entries[-1])
                new = _Container(trail, Gauge(run, entries), self._reader.length(trail.objects()[-1]) - entries)
                known = self._containers[growth.anchors[0]] = earlier.get(growth.anchors[0], new)
                known.trail = trail
        for anchor, known in earlier.items():
            if len(self._containers) < _MOST_GAUGES and known.trail.objects()[-1] is None:
                self._containers.setdefault(anchor, known)
                known.absent_since = known.absent_since or run
        self.read(run)
        teeth = (growth for growth in growths if growth.shape is Shape.SAWTOOTH and growth.anchors)
        self._teeth = {
            growth.anchors[0]: self._teeth.get(growth.anchors[0]) or (Gauge(run, self._level), growth.height // 8)
            for growth in [growth for growth in teeth if not self.is_read(growth)][:_MOST_GAUGES]
        }

    def note_level(self, run: int, level: int) -> None:
        """Take a reading of the counters."""
        self._level = level
        for gauge, least in self._teeth.values():
            last_run, last = gauge.points[-1]
            if run > last_run:
                gauge.add(run, level if abs(level - last) > least else last)

    def rename(self, signatures: Mapping[int, int]) -> None:
        self._containers = {signatures.get(anchor, anchor): known for anchor, known in self._containers.items()}

    def read(self, run: int, rises_only: bool = False) -> bool:
        """Read each container, and return whether the trend of any has changed."""
        self._last_run = run
        with self._reader.reading():
            due = [known for known in self._containers.values() if self._read(known, run, rises_only)]
        gaps = (known.gauge.steady_runs // _STEADY_READINGS for known in self._containers.values())
        self.next_run = run + max(1, min(gaps, default=math.inf))
        return sum(known.judge() for known in due) > 0

    def is_read(self, growth: Growth) -> bool:
        return self._of(growth) is not None

    def is_absent(self, growth: Growth) -> bool:
        known = self._of(growth)
        return known is not None and known.absent_since is not None

    def next_rise(self, growth: Growth) -> int | None:
        known = self._of(growth)
        return known.gauge.next_rise if known else None

    def _of(self, growth: Growth) -> _Container | None:
        known = self._containers.get(growth.anchors[0]) if len(growth.anchors) == 1 else None
        return known if known and self._is_read(known) else None

    def _is_read(self, known: _Container) -> bool:
        """A local variable is not, while another thread takes the steps."""
        return self._last_run - known.last_run <= limits.LONG_QUIET or known.absent_since is not None

    def _trail_to(self, names: Names, node: int) -> Trail | None:
        nodes = names.snapshot.lineage(node)
        root = names.snapshot.roots[nodes[0]]
        if len(nodes) > _LONGEST_PATH or root.is_on_another_thread or (root.scope is None and not root.is_namespace):
            return None
        trail = Trail(self._reader, root, names.bare_steps(nodes))
        return trail if trail.objects()[-1] is names.snapshot.objects[node] else None

    def _read(self, known: _Container, run: int, rises_only: bool) -> bool:
        """Return whether it is worth judging again."""
        container, gauge = known.trail.objects()[-1], known.gauge
        if not self._reader.is_container(container):
            is_new = known.absent_since is None and job_thread() == self._thread
            if is_new:
                known.absent_since = run
            return is_new
        if run <= known.last_run:
            return known.state is None
        since, known.absent_since = known.absent_since, None
        if since is not None and known.last_run < since < run:
            gauge.add(since, -known.first_length)  # it has fallen only now that it is back; else it leaked to the end
        entries = self._reader.length(container) - known.first_length
        if rises_only and entries <= gauge.points[-1][1]:
            return False
        has_turned = gauge.add(run, entries)
        return has_turned or run - known.judged_at > (run - gauge.points[0][0]) * limits.PAUSE_SHARE


def _has_gained_entries(growth: Growth) -> bool:
    figures = growth.figures
    is_one_container = len(growth.anchors) == 1 and growth.manner == "entries"
    return is_one_container and figures is not None and figures.entries.max() > figures.entries.min()
