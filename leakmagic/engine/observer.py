"""Gathers the evidence, for both drivers: takes a snapshot, adds it to the observations, and assesses them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from leakmagic import libraries
from leakmagic.blame.lines import MOST_TRACED, Lines, most_telling
from leakmagic.counters import headroom, malloc
from leakmagic.counters.arena import in_own_arena
from leakmagic.detect.assessment import Assessment, assess, measured_growths, refined
from leakmagic.detect.census import COUNT
from leakmagic.detect.evidence import Evidence, Observations
from leakmagic.detect.garbage import Garbage
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.history import History
from leakmagic.detect.ledger import Ledger
from leakmagic.detect.notable import may_come_to_matter
from leakmagic.detect.trend import Shape
from leakmagic.engine.feature import Feature
from leakmagic.engine.gauges import Gauges
from leakmagic.engine.holders import Holders
from leakmagic.engine.session import Session
from leakmagic.heap.names import Names
from leakmagic.heap.reader import Reader
from leakmagic.heap.rebound import LoopVariables
from leakmagic.heap.region import regions
from leakmagic.heap.roots import Root, Tier
from leakmagic.heap.snapshot import Heap, Snapshot
from leakmagic.runtime.collector import collector_paused

_MOST_SNAPSHOTS = 40
"""Of a followed job, however long it is, the history keeps so many."""
Use = Callable[[Names], None]
"""A function that is called while a snapshot lasts, on our own thread."""


class Observer:
    """Keeps `evidence` and `assessment` up to date."""

    def __init__(self, session: Session, features: Sequence[Feature], owner: object) -> None:
        """What `owner` holds is ours, and not the user's. Call `close` to let go of it."""
        self.session, self.features, self._owner = session, features, owner
        self.evidence, self.assessment = Evidence(session.is_followed), Assessment()
        self.history: History | None = None
        self.reader = Reader(libraries.loaded, session.faults)
        self.lines = Lines(session.target, session.counters, session.faults, session.clock)
        self.holders, self.gauges = Holders(session), Gauges(self.reader)
        self._variables = LoopVariables()
        self._heap = Heap(self.reader, self._variables.ranked)
        self._traced_after: int | None = None

    def close(self) -> None:
        self._owner = None

    def update(self, **facts: Any) -> None:
        """Replace these fields of the evidence, and assess it again."""
        self.evidence = replace(self.evidence, **facts)
        self.assessment = assess(self.evidence)

    def begin_tracing(self) -> None:
        """Judge the counters no further than the latest snapshot, since tracing will move them."""
        self._traced_after = self.evidence.measured_runs

    def observe(self, run: int, weigh_garbage: Callable[[Snapshot], Garbage], then: Use) -> Assessment:
        """Take a snapshot after that run, and return the new assessment. `then` is called once that is known.

        Read the counters first. In a check that repeats, collect garbage before that.
        """
        before_naming: list[np.ndarray] = []

        def use(names: Names) -> None:
            snapshot = names.snapshot
            if before_naming:
                self._rename(snapshot, *before_naming)
            else:
                self._add(snapshot, run)
            self._assess(names, run, weigh_garbage(snapshot), is_second_look=bool(before_naming))
            # Naming an object can give it a `__dict__`, which changes its signatures. We then look again at once.
            if not before_naming and self._open_dicts(names):
                before_naming.extend((snapshot.addresses.copy(), snapshot.nodes["signature"].copy()))
            else:
                self._examine(names)
                then(names)

        self.evidence = replace(self.evidence, free_bytes=headroom.free_bytes())
        with collector_paused() as since:
            self.look(use, since=since)
            if before_naming:
                self.look(use, since=since)
        return self.assessment

    def look(self, use: Use, garbage: Sequence[object] = (), since: list[object] | None = None) -> None:
        """Take a snapshot and `use` it, without adding it to the evidence. See `Heap.look` for the other arguments."""
        target, is_followed = self.session.target, self.session.is_followed

        def look() -> None:
            if is_followed:
                self._variables.learn()
            self._heap.look(
                lambda: [*target.roots(), Root("ours", Tier.OURS, self._owner)],
                lambda snapshot: use(Names(snapshot, target.cell_name)),
                room=headroom.spare_bytes(is_guarded=not is_followed),
                barriers=[*target.namespaces, *self.lines.probes],
                garbage=garbage,
                since=since if is_followed else None,
                waits=not is_followed,
            )

        in_own_arena(look)

    def suspects(self, most: int | None = MOST_TRACED) -> list[Growth]:
        """Return the growths whose holders are worth examining, before any limit. Sure growth comes first.

        A followed job can be reported on at any time, so these include what may be reported before its next snapshot.
        """
        growths = measured_growths(self.evidence)
        if self.session.is_followed:
            growths = list(filter(may_come_to_matter, growths))
        marked = [replace(growth, is_ignored=self.holders.is_ignored(growth)) for growth in growths]
        ranked = most_telling(marked, most=None)
        return sorted(ranked, key=lambda growth: (growth.is_ignored, growth.shape is not Shape.GROWING))[:most]

    def _to_examine(self) -> list[Growth]:
        """Any number of holders may be ignored, and they must not crowd out the one that is not."""
        suspects = self.suspects(most=None)
        if not self.session.is_followed:
            suspects = [growth for growth in suspects if growth.shape >= Shape.DOUBTFUL]
        named = [growth for growth in suspects if growth.place is Place.NAMED]
        return named if self.session.ignore else named[:MOST_TRACED]

    def _add(self, snapshot: Snapshot, run: int) -> None:
        counters = self.session.counters
        if self.history is None:
            self.history = History(snapshot.totals)
            counters.resident.old_buffers = snapshot.large_buffers()
        else:
            self.history.add(run, snapshot.totals)
            if counters.resident.old_buffers:  # new ones may take the addresses of those that go
                counters.resident.old_buffers &= snapshot.large_buffers()
        if self.session.is_followed:
            self.history.thin(_MOST_SNAPSHOTS)
        counters.devices_in_use = {info.device for info in self.reader.types}

    def _rename(self, snapshot: Snapshot, addresses: np.ndarray, signatures: np.ndarray) -> None:
        """Match the nodes of two looks at one moment by address, and carry over what is known of their signatures."""
        assert self.history
        _, before, now = np.intersect1d(addresses, snapshot.addresses, assume_unique=True, return_indices=True)
        old, new = signatures[before], snapshot.nodes["signature"][now]
        counts = np.zeros(len(snapshot.totals.table), np.int64)
        counts[: len(snapshot.totals.by_signature)] = snapshot.totals.by_signature[:, COUNT]
        has_moved = (old != new) & (counts[old] == 0)
        self.history.rename(snapshot.totals, old[has_moved], new[has_moved])
        moves = dict(zip(old[has_moved].tolist(), new[has_moved].tolist(), strict=True))
        self.gauges.rename(moves)
        self.lines.rename(lambda growth: replace(growth, anchors=tuple(moves.get(at, at) for at in growth.anchors)))

    def _assess(self, names: Names, run: int, garbage: Garbage, is_second_look: bool) -> None:
        assert self.history
        earlier, counters = self.evidence.observations, self.session.counters
        if earlier and self._traced_after is not None:
            ledger, elsewhere = earlier.ledger, earlier.elsewhere
        else:
            is_distributed = any(adapter.is_distributed() for adapter in libraries.loaded())
            falls = dict(counters.unseen_falls)
            readings = counters.readings()
            if self.session.is_followed:  # the history is thinned, and so is what we keep of the counters
                kept = set(self.history.runs)
                readings = {source: [at for at in points if at[0] in kept] for source, points in readings.items()}
            ledger = Ledger(readings, counters.released, malloc.quality(), is_distributed, falls)
            elsewhere = [growth for feature in self.features for growth in feature.observe(names.snapshot, run)]
        returned = earlier.returned if earlier and is_second_look else self._returned()
        observations = Observations(
            self.history.census(), ledger, garbage, self.session.is_followed, self._traced_after, elsewhere, returned
        )
        claimed = {
            growth.source: share
            for growth in observations.balance.growths
            for feature in self.features
            if growth.source and (share := feature.claim(growth))
        }
        self.evidence = replace(self.evidence, observations=observations, claimed=claimed, **self.gauges.evidence())

    def _returned(self) -> list[Growth]:
        """Return the growths in a followed job's local variables whose functions are not running now."""
        earlier = self.evidence.observations
        if not (earlier and self.history and self.session.is_followed):
            return []
        counts = self.history.latest.by_signature[:, COUNT]
        return [
            growth
            for growth in (*earlier.holders, *earlier.returned)
            if growth.root and growth.root.is_local and not counts[growth.anchors[0] : growth.anchors[0] + 1].any()
            if refined(self.evidence, growth).shape in (Shape.GROWING, Shape.SAWTOOTH)
        ][:MOST_TRACED]

    def _open_dicts(self, names: Names) -> bool:
        """Give a `__dict__` to the objects that may be named, and return whether any lacked one.

        A check that repeats names its holders last, so there only the features need this, at its first snapshot.
        """
        if not self.session.is_followed and self.evidence.measured_runs > 0:
            return False
        named, opened = self._to_examine(), 0
        for start in range(0, len(named), MOST_TRACED):
            for region in regions(names.snapshot, [growth.anchors for growth in named[start : start + MOST_TRACED]]):
                opened += sum(map(names.open_dicts, region.members[:MOST_TRACED].tolist()))
        opened += sum(feature.open_dicts(names, self.suspects()) for feature in self.features)
        return opened > 0

    def _examine(self, names: Names) -> None:
        """Ask the live heap what the numbers cannot tell: the holders' limits, their paths and their lengths."""
        if self.session.is_followed:
            with self.session.faults.losing("the period of growth"):
                self.gauges.choose(names, self.suspects(), self.evidence.measured_runs)
            self.evidence = replace(self.evidence, **self.gauges.evidence())
        self.holders.examine(names, self._to_examine())
        self.update(limits=self.holders.limits, ignored=self.holders.ignored)
