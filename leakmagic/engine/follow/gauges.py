"""The lengths of the containers that have grown, read between snapshots."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace

from leakmagic.detect import thresholds as limits
from leakmagic.detect.course import Course, with_course
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.trend import Shape
from leakmagic.heap.names import Names
from leakmagic.heap.reader import Reader
from leakmagic.heap.region import regions
from leakmagic.heap.trail import Trail

_LONGEST_PATH = 40


class Gauges:
    """It finds each container anew by its path, so that it keeps none alive. Both tables are by signature."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._trails: dict[int, Trail] = {}
        self._courses: dict[int, Course] = {}
        self._teeth: dict[int, Course] = {}
        """For a sawtooth that has no length to read: the counters, which fall with it."""
        self._absent: dict[int, int] = {}
        """Since which run a path has led nowhere, as a local's does between two calls of its function."""
        self._thread = 0
        self._shapes: list[object] = []
        self._last_run = 0
        self.next_run = math.inf
        """The next in which they are worth reading."""

    def __bool__(self) -> bool:
        return bool(self._trails)

    def choose(self, names: Names, growths: Sequence[Growth], run: int, level: int) -> None:
        """The first few that are one container each, with a path that can be followed."""
        wanted = [one for one in growths if one.place is Place.NAMED and len(one.anchors) == 1 and _has_gained(one)]
        earlier, self._trails, self._thread = self._trails, {}, threading.get_ident()
        for growth, region in zip(wanted, regions(names.snapshot, [one.anchors for one in wanted]), strict=True):
            if len(region.members) == 1 and len(self._trails) < limits.MOST_GAUGES:
                nodes = names.snapshot.lineage(int(region.members[0]))
                root, container = names.snapshot.roots[nodes[0]], names.snapshot.objects[nodes[-1]]
                if len(nodes) <= _LONGEST_PATH and (root.scope is not None or root.is_namespace):
                    trail = Trail(self._reader, root, names.bare_steps(nodes))
                    if trail.objects()[-1] is container:
                        self._trails[growth.anchors[0]] = trail
                        self._courses.setdefault(growth.anchors[0], Course(run, self._reader.length(container)))
        for anchor, trail in earlier.items():
            if anchor in self._courses and len(self._trails) < limits.MOST_GAUGES and trail.objects()[-1] is None:
                self._trails.setdefault(anchor, trail)
                self._absent.setdefault(anchor, run)
        self._courses = {anchor: self._courses[anchor] for anchor in self._trails}
        self._absent = {anchor: since for anchor, since in self._absent.items() if anchor in self._trails}
        self._last_run, self._shapes = run, self._present_shapes()
        self._plan()
        teeth = [one for one in growths if one.shape is Shape.SAWTOOTH and one.anchors and not self.course(one)]
        self._teeth = {
            one.anchors[0]: self._teeth.get(one.anchors[0]) or Course(run, level, one.height // 2)
            for one in teeth[: limits.MOST_GAUGES]
        }

    def note_level(self, run: int, level: int) -> None:
        for course in self._teeth.values():
            course.add(run, level)

    def rename(self, signatures: Mapping[int, int]) -> None:
        self._courses = {signatures.get(anchor, anchor): course for anchor, course in self._courses.items()}

    def read(self, run: int, rises_only: bool = False) -> bool:
        """Whether a trend has changed its shape, or has just begun."""
        self._last_run = run
        with self._reader.reading():
            for anchor, trail in self._trails.items():
                container, course = trail.objects()[-1], self._courses[anchor]
                if not self._reader.is_container(container):
                    if threading.get_ident() == self._thread:
                        self._absent.setdefault(anchor, run)
                elif run > course.last[0]:
                    # It has fallen only if it comes back. If not, it has leaked until its function returned.
                    if course.last[0] < (since := self._absent.pop(anchor, run)) < run:
                        course.add(since, 0)
                    length = self._reader.length(container)
                    if not rises_only or length > course.last[1]:
                        course.add(run, length)
        before, self._shapes = self._shapes, self._present_shapes()
        self._plan()
        return self._shapes != before

    def _plan(self) -> None:
        gaps = (course.steady_runs // limits.STEADY_READINGS for course in self._courses.values())
        self.next_run = self._last_run + max(1, min(gaps, default=math.inf))

    def _present_shapes(self) -> list[object]:
        return [
            (known[0].shape, bool(course.tooth), anchor in self._absent and known[0].shape is Shape.GROWING)
            if (known := course.trend())
            else course.next_rise is None
            for anchor, course in self._courses.items()
        ]

    def course(self, growth: Growth) -> Course | None:
        """None too if it has not been read for long, as when another thread takes the steps."""
        course = self._courses.get(growth.anchors[0]) if len(growth.anchors) == 1 else None
        is_read = course and (self._last_run - course.last[0] <= limits.LONG_QUIET or self.is_absent(growth))
        return course if is_read else None

    def is_absent(self, growth: Growth) -> bool:
        return any(anchor in self._absent for anchor in growth.anchors)

    def next_rise(self, growth: Growth) -> int | None:
        course = self.course(growth)
        return course.next_rise if course else None

    def refined(self, growth: Growth) -> Growth:
        if course := self.course(growth):
            return with_course(growth, course)
        if growth.shape is Shape.SAWTOOTH and (course := self._teeth.get(next(iter(growth.anchors), -1))):
            return replace(growth, trend=growth.trend._replace(period=course.tooth))
        return growth


def _has_gained(growth: Growth) -> bool:
    figures = growth.figures
    return figures is not None and growth.manner == "entries" and figures.entries.max() > figures.entries.min()
