"""The snapshots of a job that is being followed, and what they show."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from leakmagic import libraries
from leakmagic.blame.lines import MOST_TRACED, Lines, most_telling
from leakmagic.blame.steps import StepLines
from leakmagic.counters import headroom, malloc
from leakmagic.counters.sources import Counters
from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.history import COUNT, History
from leakmagic.detect.ledger import Ledger, sparse_growths
from leakmagic.detect.signatures import Changes
from leakmagic.detect.trend import Shape
from leakmagic.detect.verdict import (
    Assessment,
    is_suspect,
    is_worth_settling,
    is_worth_telling,
    may_go_on,
    uncollected_growth,
)
from leakmagic.engine.follow.gauges import Gauges
from leakmagic.engine.holders import Holders
from leakmagic.engine.outcome import Outcome
from leakmagic.explain.explanation import Explanation, restated
from leakmagic.explain.facts import Facts
from leakmagic.explain.findings import Explainer
from leakmagic.explain.unnamed import describe_unnamed
from leakmagic.features.workers.watch import ChildWatch
from leakmagic.heap.names import Names
from leakmagic.heap.reader import Reader
from leakmagic.heap.rebound import LoopVariables
from leakmagic.heap.region import regions, tier_region
from leakmagic.heap.roots import Root, Tier
from leakmagic.heap.snapshot import Heap, Snapshot
from leakmagic.runtime.frames import own_stack, variables_along


class Survey:
    """Keeps `outcome` up to date."""

    def __init__(self, outcome: Outcome, owner: object) -> None:
        """What `owner` holds is ours, and not the user's."""
        self._outcome, self._owner = outcome, owner
        self._variables = LoopVariables()
        self._heap = Heap(Reader(libraries.loaded, outcome.faults), self._variables.ranked)
        self.counters, self.gauges, self._holders = Counters(), Gauges(self._heap.reader), Holders(outcome)
        self.lines = Lines(outcome.target, self.counters, outcome.faults, outcome.clock)
        self.step_lines = StepLines(self.lines)
        self.children = ChildWatch(outcome, self.counters.children)
        self._growths: list[Growth] = []
        self._returned: list[Growth] = []
        """As they last were, those in the locals of functions that were not running at the last snapshot."""
        self._explained: list[Explanation] = []
        self._garbage: dict[int, int] = {}
        self._before_naming: tuple[np.ndarray, np.ndarray] | None = None
        self._level, self.is_rising, self.is_in_doubt = 0, False, False

    def snapshot(self, run: int, since: list[object], then: Callable[[Names], None]) -> None:
        """Call with the collector paused; see `Heap.look` for `since`. `then` is called while the snapshot lasts."""
        self._level = self.counters.rough_total()
        self.counters.record_resources(run)
        self.counters.record_memory(run, with_children=True)

        def use(names: Names) -> None:
            self._record(names.snapshot, run)
            self._assess(names, run)
            if self._before_naming is None and self._opens_dicts(names):
                self._before_naming = names.snapshot.addresses.copy(), names.snapshot.nodes["signature"].copy()
            else:
                self._before_naming = None
                self._explain(names, run)
                then(names)

        with self.counters.excluded(symmetric=True):
            self._variables.learn()
            try:
                self._look(use, since)
                if self._before_naming is not None:
                    self._look(use, since)
            finally:
                self._before_naming = None
                variables_along(own_stack())  # a copy of them that the walk held could not be dropped until now

    def _look(self, use: Callable[[Names], None], since: list[object]) -> None:
        target = self._outcome.target
        self._heap.look(
            lambda: [*target.roots(), Root("ours", Tier.OURS, self._owner)],
            lambda snapshot: use(Names(snapshot, target.cell_name)),
            room=headroom.host_free(),
            barriers=target.namespaces,
            since=since,
        )

    def _record(self, snapshot: Snapshot, run: int) -> None:
        history = self._outcome.history
        if history is None:
            self._outcome.history = History(snapshot.totals, is_sparse=True)
            self.counters.resident.old_buffers = snapshot.large_buffers()
        elif self._before_naming is not None:
            self._rename(history, snapshot, *self._before_naming)
        else:
            history.add(run, snapshot.totals)
            history.thin(limits.MOST_SNAPSHOTS)
            self.counters.resident.old_buffers &= snapshot.large_buffers()
        self.counters.devices_in_use = {info.device for info in self._heap.reader.types}

    def _opens_dicts(self, names: Names) -> bool:
        """Naming a holder can change its signature. We then look again at once, and match the nodes by address."""
        named = [one for one in self._suspects() if one.place is Place.NAMED]
        members = (region.members[:MOST_TRACED] for region in regions(names.snapshot, [one.anchors for one in named]))
        opened = sum(names.open_dicts(node) for nodes in members for node in nodes.tolist())
        return self.children.open_dicts(names, self._suspects()) or opened > 0

    def _rename(self, history: History, snapshot: Snapshot, addresses: np.ndarray, signatures: np.ndarray) -> None:
        _, before, now = np.intersect1d(addresses, snapshot.addresses, assume_unique=True, return_indices=True)
        old, new = signatures[before], snapshot.nodes["signature"][now]
        counts = np.zeros(len(snapshot.totals.table), np.int64)
        counts[: len(snapshot.totals.by_signature)] = snapshot.totals.by_signature[:, COUNT]
        has_moved = (old != new) & (counts[old] == 0)
        history.rename(snapshot.totals, old[has_moved], new[has_moved])
        moves = dict(zip(old[has_moved].tolist(), new[has_moved].tolist(), strict=True))
        self.gauges.rename(moves)
        self.lines.rename(lambda one: replace(one, anchors=tuple(moves.get(anchor, anchor) for anchor in one.anchors)))

    def _assess(self, names: Names, run: int) -> None:
        history = self._outcome.history
        assert history
        changes = Changes(history)
        is_distributed = any(adapter.is_distributed() for adapter in libraries.loaded())
        ledger = Ledger(self.counters.readings(), {}, malloc.quality(), is_distributed)
        garbage = tier_region(names.snapshot, Tier.UNCOLLECTED).bytes_by_device()
        self._garbage = {one: self._garbage[one] for one in history.runs if one in self._garbage}
        self._garbage[run] = garbage.total()
        counts = history.latest.by_signature[:, COUNT]
        if self._before_naming is None:
            self._returned = [
                one
                for one in (*self._growths, *self._returned)
                if one.root and one.root.is_local and not counts[one.anchors[0] : one.anchors[0] + 1].any()
                if self.gauges.refined(one).shape in (Shape.GROWING, Shape.SAWTOOTH)
            ][:MOST_TRACED]
        self._growths = [
            *changes.growths(),
            *self._outcome.compilations.set_apart(list(sparse_growths(ledger, changes.explained()))),
            *self.children.look(names.snapshot, run),
            *uncollected_growth(list(self._garbage.items()), garbage),
        ]

    def is_over(self, growth: Growth) -> bool:
        """Whether it is a leak into a local whose function has returned."""
        has_returned = self.gauges.is_absent(growth) if self.gauges.course(growth) else growth in self._returned
        return has_returned and growth.shape is Shape.GROWING

    def _suspects(self) -> list[Growth]:
        """Those that may come to be reported before the next snapshot. What grows comes first."""
        suspects = most_telling([one for one in map(self.gauges.refined, self._growths) if is_suspect(one)], most=None)
        return sorted(suspects, key=lambda one: one.shape is not Shape.GROWING)[:MOST_TRACED]

    def _explain(self, names: Names, run: int) -> None:
        outcome = self._outcome
        with outcome.faults.losing("the period of growth"):
            self.gauges.choose(names, self._suspects(), run, self._level)
        unread = [one for one in self._growths if not self.gauges.course(one)]
        self.is_in_doubt = any(map(is_worth_settling, unread))
        self.is_rising = any(one.root and one.root.is_users and may_go_on(one) for one in unread)
        self._holders.examine(names, self._suspects())
        self.judge()
        self._holders.find_enforced_limits(names, self.lines)
        explainer = Explainer(
            outcome.target, outcome.unit, outcome.warmups, self.lines, self._holders, outcome.features
        )
        if outcome.assessment.cycle:
            explainer.garbage = Facts("unknown")
            with outcome.faults.losing("the cycle that holds the garbage"):
                region = tier_region(names.snapshot, Tier.UNCOLLECTED)
                explainer.garbage = describe_unnamed(names, region, is_garbage=True)
        suspects = list(map(self._holders.with_limit, self._suspects()))
        leaks = [one for one in suspects if one.shape is Shape.GROWING]
        others = [one for one in suspects if one not in leaks]  # which must not be taken for a leak's effects
        recompilation = self._holders.recompilation(names, self.lines)
        found = [*recompilation.explain(explainer, leaks), *recompilation.explain(explainer, others)]
        found = self.children.explain(names, found)
        kept = [one for one in self._explained if _among(self._returned, one)]
        self._explained = [*map(self._with_earlier_lines, found), *kept]
        self.judge()

    def _with_earlier_lines(self, one: Explanation) -> Explanation:
        """Some lines are known only for the objects of the steps that were traced."""
        earlier = next((other.finding for other in self._explained if _among(one.growths[:1], other)), None)
        if earlier is None:
            return one
        finding = replace(one.finding, _built_by=one.finding._built_by or earlier._built_by)
        if not (finding.cell_line or finding.source_line):
            finding = replace(finding, cell_line=earlier.cell_line, source_line=earlier.source_line)
        return one._replace(finding=finding)

    def judge(self) -> None:
        """By the last snapshot, and by the gauges since."""
        outcome = self._outcome
        growths = (self._holders.with_limit(self.gauges.refined(one)) for one in (*self._growths, *self._returned))
        assessment = Assessment(list(filter(is_worth_telling, growths)))
        outcome.assessment = assessment.ignoring(self._holders.is_ignored)
        left, explained = outcome.assessment.to_explain, []
        for one in self._explained:
            if its_own := _among(left, one):
                left = [growth for growth in left if growth not in its_own]
                explained.append(restated(one, its_own, outcome.warmups))
        outcome.explained = sorted(explained, key=lambda one: -one.finding.bytes_per_run)

    def untraced(self) -> list[Growth]:
        verdict, growths = self._outcome.heeded().judge()
        wanted = [one for one in growths if verdict in ("leak", "cycle") and not self.is_over(one)]
        # A store that may come once an epoch is traced on suspicion, since the job may have few epochs left.
        rare = (one for one in self._suspects() if self.gauges.next_rise(one))
        wanted += (one for one in rare if one.shape is Shape.DOUBTFUL and is_worth_telling(one))
        # Tracing a compiler is slow, and its line is known.
        compiled = [growth for one in self._explained if one.as_bounded for growth in _among(wanted, one)]
        wanted = [one for one in wanted if one.source or one not in compiled]
        return [one for one in most_telling(wanted) if self.lines.of(one).site is None and not one.is_out_of_step]


def _among(growths: Sequence[Growth], one: Explanation) -> list[Growth]:
    """Those that it explains, in its own order."""
    return list(dict.fromkeys(growth for known in one.growths for growth in growths if known.is_like(growth)))
