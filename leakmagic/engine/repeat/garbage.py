"""Weighs the garbage that each run leaves, before it is collected."""

from leakmagic.counters import malloc
from leakmagic.counters.crowding import crowding
from leakmagic.counters.sources import CounterSeries, rough_bytes
from leakmagic.detect.garbage import Garbage
from leakmagic.detect.thresholds import CYCLE_BYTES
from leakmagic.engine.observer import Observer
from leakmagic.explain.facts import Facts
from leakmagic.explain.unnamed import describe_unnamed
from leakmagic.heap.names import Names
from leakmagic.heap.region import tier_region
from leakmagic.heap.roots import Tier
from leakmagic.heap.snapshot import Snapshot
from leakmagic.runtime.collector import Collector

_MOST_WEIGHINGS, _RECENT_RUNS = 3, 8
"""Each takes a snapshot. There are twice as many if one of so many recent runs has left much."""
_BYTES_PER_BLOCK = 200
"""More than a small object takes on average, so that no garbage worth weighing is passed over."""


class GarbageScale:
    """The counters estimate each run's garbage. If that may be much, a snapshot weighs it and finds its cycle."""

    def __init__(self, observer: Observer, collector: Collector) -> None:
        self._observer, self._collector, self._counters = observer, collector, observer.session.counters
        self._freed, self._level, self._weighings = CounterSeries(), 0, 0
        self._by_device: dict[str, int] = {}
        self._objects = 0
        self.facts: Facts | None = None
        """The description of the heaviest garbage so far."""

    def before_run(self) -> None:
        self._level = _bytes_in_use()
        self._collector.hold_garbage(crowding(self._counters.devices_in_use))

    def after_run(self, run: int) -> None:
        """Weigh the run's garbage if need be, and collect it."""
        freed = 0
        if garbage := self._collector.take_garbage():
            held = _bytes_in_use()
            if self._is_worth_weighing(run, held):
                self._weighings += 1
                with self._counters.excluded():
                    self._observer.look(self._weigh, garbage)
                held = _bytes_in_use()
            garbage.clear()
            self._collector.collect()
            freed = held - _bytes_in_use() if malloc.is_exact() else sum(self._by_device.values())
        self._freed.add(run, freed)

    def evidence(self, snapshot: Snapshot) -> Garbage:
        """Return what has been weighed so far. The snapshot itself has no garbage."""
        if self.facts and any(feature.excuses_garbage(self.facts.ring_modules) for feature in self._observer.features):
            return Garbage()
        return Garbage(self._freed.points(), self._by_device, self._objects)

    def _is_worth_weighing(self, run: int, held: int) -> bool:
        if self.facts and run > 2:  # part of the first run's garbage may be frozen, so the second's is weighed too
            return False
        if any(size >= CYCLE_BYTES for _, size in self._freed.points(last=_RECENT_RUNS)):
            return self._weighings < 2 * _MOST_WEIGHINGS
        return self._weighings < _MOST_WEIGHINGS and (held - self._level >= CYCLE_BYTES or not malloc.is_exact())

    def _weigh(self, names: Names) -> None:
        region = tier_region(names.snapshot, Tier.GARBAGE)
        by_device = region.bytes_by_device()
        if by_device.total() >= max(CYCLE_BYTES, sum(self._by_device.values())):
            self._by_device, self._objects, self.facts = dict(by_device), len(region.nodes), Facts("unknown")
            with self._observer.session.faults.losing("the cycle that holds the garbage"):
                self.facts = describe_unnamed(names, region, is_garbage=True)


def _bytes_in_use() -> int:
    return sum(rough_bytes(_BYTES_PER_BLOCK).values())
