"""All counters behind one interface, and their readings over a check."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import numpy as np

from leakmagic import libraries
from leakmagic.counters import malloc, process
from leakmagic.counters.resident import Resident
from leakmagic.detect.growth import Source
from leakmagic.detect.ledger import BLOCKS, GROSS, MALLOC, RESIDENT
from leakmagic.detect.series import Points
from leakmagic.detect.thresholds import BLOCK_BYTES
from leakmagic.runtime.interpreter import clear_type_cache

_RESOURCES = {Source("resource", "descriptor"): process.descriptors, Source("resource", "thread"): process.threads}
_FIRST_CAPACITY = 1024
Levels = dict[Source, int]


def _blocks() -> int:
    clear_type_cache()
    return sys.getallocatedblocks()


def _devices(in_use: Collection[str]) -> dict[Source, int]:
    counts = libraries.allocated(in_use).items()
    return {Source("device", f"{device} allocator", device): used for device, used in counts}


def rough_bytes(per_block: int) -> dict[str, int]:
    """Return the bytes in use by device, at next to no cost."""
    return {"cpu": malloc.rough_bytes() + per_block * sys.getallocatedblocks(), **libraries.allocated(())}


class CounterSeries:
    """One counter's readings. Their room is taken ahead, since a list would grow with each run, just as a leak does."""

    def __init__(self) -> None:
        self._rows, self._used = np.zeros((_FIRST_CAPACITY, 2), np.int64), 0

    def add(self, run: int, value: int) -> None:
        if self._used == len(self._rows):
            self._rows = np.concatenate([self._rows, self._rows])
        if self._used and self._rows[self._used - 1, 0] == run:  # the new reading replaces that one
            self._used -= 1
        self._rows[self._used] = run, value
        self._used += 1

    def points(self, last: int = 0) -> Points:
        return list(map(tuple, self._rows[max(0, self._used - last) if last else 0 : self._used].tolist()))


class Counters:
    """Reads the counters, less what our own work has added to them."""

    def __init__(self, is_followed: bool = False) -> None:
        """To read malloc exactly we fill its cache, which leaves holes in the job's arena. Following does without."""
        self.resident = Resident()
        self.read_elsewhere: Callable[[Source], int] = lambda source: 0
        """Reads a counter of another process. The feature that measures those sets it."""
        self.devices_in_use: Collection[str] = ()
        self._series: dict[Source, CounterSeries] = {}
        self._offsets = Counter[Source]()
        self._recorded_offsets = Counter[Source]()
        self.unseen_falls = Counter[Source]()
        self.released: Levels = {}
        """See `Ledger` for both."""
        self._latest: tuple[Levels, Counter[Source]] = {}, Counter()
        self._disturbed: dict[Source, Callable[[], int]] = {
            MALLOC: malloc.rough_bytes if is_followed else malloc.exact_bytes,
            BLOCKS: _blocks,
        }
        if self.resident.is_available:
            self._disturbed[RESIDENT] = self.resident.read
        elif not malloc.is_exact():
            self._disturbed[MALLOC] = self.resident.read

    def reader(self, source: Source, is_precise: bool = True) -> Callable[[], int]:
        if source == MALLOC and (malloc.is_exact() or not is_precise):
            return malloc.exact_bytes if is_precise else malloc.rough_bytes
        if source.is_childs:
            return lambda: self.read_elsewhere(source)
        if source.kind == "device":
            return lambda: _devices([source.device])[source]
        return (self._disturbed | _RESOURCES)[source]

    def levels(self) -> Levels:
        return {source: read() for source, read in self._disturbed.items()} | _devices(self.devices_in_use)

    def rough_total(self) -> int:
        """Return the bytes in all heaps, at next to no cost. The size of Python's small blocks is a guess."""
        ours = self._offsets[MALLOC] + BLOCK_BYTES * self._offsets[BLOCKS]
        return sum(rough_bytes(BLOCK_BYTES).values()) - ours

    def slow_levels(self, left_out: Collection[Source | None]) -> Levels:
        """Return the counters that `rough_total` does not show."""
        readers = _RESOURCES | ({RESIDENT: self.resident.read} if self.resident.is_available else {})
        return {source: read() - self._offsets[source] for source, read in readers.items() if source not in left_out}

    def record_resources(self, run: int) -> None:
        self._record(run, {source: read() for source, read in _RESOURCES.items()})

    def record_memory(self, run: int) -> None:
        self._latest = (levels := self.levels()), self._offsets.copy()
        self._record(run, {source: value - self._offsets[source] for source, value in levels.items()})
        for source in levels:
            if run > 1:  # growth is judged from the first run's reading
                self.unseen_falls[source] += max(0, self._recorded_offsets[source] - self._offsets[source])
            self._recorded_offsets[source] = self._offsets[source]
        if not malloc.is_exact():
            self._record(run, {GROSS: levels[MALLOC]})

    def _record(self, run: int, values: dict[Source, int]) -> None:
        if not values.keys() <= self._series.keys():
            with self.excluded():
                self._series |= {source: CounterSeries() for source in values.keys() - self._series.keys()}
        for source, value in values.items():
            self._series[source].add(run, value)

    def readings(self, last: int = 0) -> dict[Source, Points]:
        """Return all the readings, or the last so many."""
        return {source: series.points(last) for source, series in self._series.items()}

    @contextmanager
    def excluded(self, symmetric: bool = False) -> Iterator[None]:
        """Leave out of later readings what the block adds. What it frees may be the job's, unless `symmetric`."""
        before = self.levels(), self._offsets.copy()
        try:
            yield
        finally:  # a followed job goes on after its timeout has cut our work short
            self._exclude(*before, self.levels(), symmetric)

    def exclude_since_last_reading(self, symmetric: bool) -> None:
        """Do as `excluded`, but exactly between two collections: no object of ours lives across just one reading."""
        self._exclude(*self._latest, levels := self.levels(), symmetric)
        self._latest = levels, self._offsets.copy()

    def _exclude(self, before: Levels, offsets: Counter[Source], after: Levels, symmetric: bool) -> None:
        for source, value in after.items():
            change = value - before.get(source, value)
            if source == RESIDENT:
                # We cannot give back more than we took. The rest is what a library's allocator purged while we worked.
                self._offsets[source] = max(0, offsets[source] + change)
            else:
                self._offsets[source] = offsets[source] + (change if symmetric else max(0, change))
