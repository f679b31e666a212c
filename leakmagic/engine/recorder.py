"""What is done between runs: reading the counters, taking snapshots, and assessing both."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from leakmagic import libraries
from leakmagic.blame.lines import Lines
from leakmagic.counters import headroom, malloc
from leakmagic.counters.crowding import crowding
from leakmagic.counters.sources import Counters, rough_bytes
from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Place, Source
from leakmagic.detect.history import History
from leakmagic.detect.ledger import Ledger, balance
from leakmagic.detect.signatures import Changes
from leakmagic.detect.trend import Shape
from leakmagic.detect.verdict import Assessment, garbage_growth
from leakmagic.engine.holders import Holders
from leakmagic.engine.outcome import Outcome
from leakmagic.explain.facts import Facts
from leakmagic.explain.unnamed import describe_unnamed
from leakmagic.features.workers.watch import ChildWatch
from leakmagic.heap.names import Names
from leakmagic.heap.reader import Reader
from leakmagic.heap.region import tier_region
from leakmagic.heap.roots import Root, Tier
from leakmagic.heap.snapshot import Heap
from leakmagic.runtime.collector import Collector

_MOST_WEIGHINGS = 3


class Recorder:
    """Keeps `outcome` up to date."""

    def __init__(self, outcome: Outcome, collector: Collector, owner: object, is_distributed: bool) -> None:
        """What `owner` holds is ours, and not the user's."""
        self._outcome, self._collector, self._owner, self._is_distributed = outcome, collector, owner, is_distributed
        self.reader = Reader(libraries.loaded, outcome.faults)
        self._heap = Heap(self.reader)
        self.counters = Counters()
        self._released: dict[Source, int] = {}
        self.holders, self.children = Holders(outcome), ChildWatch(outcome, self.counters.children)
        self._level = 0
        self._measured: Sequence[Growth] = ()
        """What was growing before we traced."""
        self._weighings = 0
        self._garbage: tuple[dict[str, int], int] = {}, 0
        self.garbage_facts: Facts | None = None
        self.awaits_collection = False
        """Garbage that is frozen can keep a holder's entries, but only through weak references or finalizers."""
        self.probes: Sequence[object] = ()
        """They hold the user's containers, which must not pass for ours."""
        self.is_final = False
        """Tracing moves the counters, and fills caches. From then on we only follow what we have found."""

    def start(self) -> None:
        self.counters.levels()  # the first reading makes objects, which must not look new
        self._collector.start(libraries.hidden_from_compilers(self._collector.on_collection))
        while self._outcome.history is None:
            self.look(self._take_baseline)
            self._collector.collect()
        self.counters.record_resources(0)
        self.counters.record_memory(0, with_children=True)
        self.counters.record_memory(0, with_children=False)  # now that the series have their room

    def look(self, use: Callable[[Names], None], garbage: Sequence[object] = ()) -> None:
        target = self._outcome.target
        self._heap.look(
            lambda: [*target.roots(), Root("ours", Tier.OURS, self._owner)],
            lambda snapshot: use(Names(snapshot, target.cell_name)),
            room=headroom.host_free(),
            barriers=[*target.namespaces, *self.probes],
            garbage=garbage,
        )

    def _take_baseline(self, names: Names) -> None:
        snapshot = names.snapshot
        if not self.children.start(names):
            return
        self._outcome.history = History(snapshot.totals)
        self.counters.resident.old_buffers = snapshot.large_buffers()
        self.counters.devices_in_use = {info.device for info in self._heap.reader.types}
        self._collector.freeze([root.value for root in snapshot.roots.values() if root.tier is Tier.UNNAMED])

    @property
    def is_heavy(self) -> bool:
        history = self._outcome.history
        return history is not None and history.objects[-1] - history.objects[0] > limits.MANY_YOUNG_OBJECTS

    def before_run(self) -> None:
        self._level = _bytes_in_use()
        self._collector.hold_garbage(crowding(self.counters.devices_in_use))

    def after_run(self, run: int) -> None:
        self.counters.record_resources(run)
        freed = 0
        if garbage := self._collector.take_garbage():
            held = _bytes_in_use()
            had_garbage = any(size >= limits.CYCLE_BYTES for _, size in self.counters.garbage.points(last=8))
            may_be_much = held - self._level >= limits.CYCLE_BYTES or had_garbage or not malloc.is_exact()
            # Part of the first run's garbage may be frozen, so the second's is weighed too.
            if (
                may_be_much
                and self._weighings < _MOST_WEIGHINGS * (1 + had_garbage)
                and (run <= 2 or not self.garbage_facts)
            ):
                self._weighings += 1
                with self.counters.excluded():
                    self.look(self._weigh_garbage, garbage)
                held = _bytes_in_use()
            garbage.clear()
            self._collector.collect()
            freed = held - _bytes_in_use() if malloc.is_exact() else sum(self._garbage[0].values())
        self.counters.garbage.add(run, freed)
        spacing = (
            limits.ALWAYS_READ if run > limits.ALWAYS_READ else 1 if self.counters.has_children else limits.USUAL_RUNS
        )
        self.counters.record_memory(run, with_children=(run - 1) % spacing == 0)

    def _weigh_garbage(self, names: Names) -> None:
        region = tier_region(names.snapshot, Tier.GARBAGE)
        by_device = region.bytes_by_device()
        if by_device.total() >= max(limits.CYCLE_BYTES, sum(self._garbage[0].values())):
            self._garbage, self.garbage_facts = (dict(by_device), len(region.nodes)), Facts("unknown")
            with self._outcome.faults.losing("the cycle that holds the garbage"):
                self.garbage_facts = describe_unnamed(names, region, is_garbage=True)

    def is_event(self) -> bool:
        """Whether the last run moved the counters otherwise than the one before it."""
        steps = np.zeros(2)
        for source, points in self.counters.readings(last=3).items():
            if source.kind in ("malloc", "blocks", "device") and len(points) == 3 and points[0][0]:
                unit = limits.BLOCK_BYTES if source.kind == "blocks" else 1
                steps += [unit * (late[1] - early[1]) / (late[0] - early[0]) for early, late in pairwise(points)]
        return bool(np.ptp(steps) > max(limits.EVENT_BYTES, limits.EVENT_SHARE * abs(steps).max()))

    def snapshot_between_runs(self, run: int, then: Callable[[Names], None]) -> None:
        """Call just after reading the counters. What the snapshot takes and frees is not counted as the cell's."""
        earlier = self._outcome.assessment
        self.snapshot(run, then)
        self.counters.exclude_since_last_reading(symmetric=False)
        del earlier  # what we leave must not go during the next run, where it would hide as much growth
        self._collector.collect()
        self.counters.exclude_since_last_reading(symmetric=True)

    def snapshot(self, run: int, then: Callable[[Names], None]) -> None:
        """Call after a collection. `then` is called while the snapshot lasts, with the assessment up to date."""

        def use(names: Names) -> None:
            assert self._outcome.history
            self._outcome.history.add(run, names.snapshot.totals)
            self._assess(names, run)
            then(names)

        self.look(use)

    def release_old_garbage(self) -> bool:
        """What died while it was frozen can pass for growth. False if there was none."""
        before = self.counters.levels()
        with self.counters.excluded(symmetric=True):
            if not self._collector.thaw() or not self._collector.collect():
                return False
        self._released = {
            source: max(0, before.get(source, 0) - level) for source, level in self.counters.levels().items()
        }
        return True

    def find_enforced_limits(self, names: Names, lines: Lines) -> None:
        self.holders.find_enforced_limits(names, lines)
        assessment = self._outcome.assessment
        self._outcome.assessment = replace(assessment, growths=list(map(self.holders.with_limit, assessment.growths)))

    def _assess(self, names: Names, run: int) -> None:
        outcome, snapshot = self._outcome, names.snapshot
        assert outcome.history
        self.awaits_collection = outcome.history.has_more_weak_references() or snapshot.has_finalizers()
        changes, earlier = Changes(outcome.history), [*outcome.assessment.growths, *outcome.assessment.ignored]
        growths = changes.growths()
        if self.is_final:
            growths = [one for one in growths if _is_beyond_tracing(one) or any(map(one.is_like, earlier))]
        else:
            readings, falls = self.counters.readings(), self.counters.unseen_falls
            ledger = Ledger(readings, self._released, malloc.quality(), self._is_distributed, falls)
            outcome.balance = balance(ledger, changes.explained())
            self.children.enter(outcome.balance, snapshot, run)
            self.counters.devices_in_use = {info.device for info in self._heap.reader.types}
            if self.counters.resident.old_buffers:  # new ones may take the addresses of those that go
                self.counters.resident.old_buffers &= snapshot.large_buffers()

        self.holders.examine(names, growths)
        garbage = garbage_growth(self.counters.garbage.points(), *self._garbage)
        if garbage and self.garbage_facts and outcome.compilations.may_leave(self.garbage_facts.stored_classes):
            garbage = []
        counted = outcome.compilations.set_apart(outcome.balance.growths)
        assessment = Assessment([*map(self.holders.with_limit, growths), *counted, *garbage])
        assessment = assessment.ignoring(self.holders.is_ignored)
        if not self.is_final:
            # What only C code holds may be a backlog, such as the kernel's messages, which drains by itself.
            self._measured = [one for one in assessment.having(Shape.GROWING) if one.place is not Place.UNNAMED]
        gone = assessment.gone(self._measured)
        outcome.vanished = bool(gone)
        outcome.assessment = assessment.doubting(gone)


def _is_beyond_tracing(growth: Growth) -> bool:
    """Whether it grows by more than the libraries' caches do when we trace."""
    is_users = growth.root is not None and growth.root.is_users
    return growth.shape is Shape.GROWING and (is_users or growth.trend.rises >= limits.FEWEST_RUNS)


def _bytes_in_use() -> int:
    return sum(rough_bytes(limits.GARBAGE_BLOCK).values())
