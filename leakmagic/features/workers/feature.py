"""Connects child processes to a check: when they are read, and who explains their growth."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

from leakmagic.blame.lines import Lines
from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Source
from leakmagic.engine.feature import Explain, Feature
from leakmagic.engine.policies.follow import Budget
from leakmagic.engine.policies.runs import SPACING
from leakmagic.engine.session import Session
from leakmagic.explain.explanation import Explanation
from leakmagic.features.workers.lives import Children
from leakmagic.features.workers.watch import ChildWatch
from leakmagic.heap.names import Names
from leakmagic.heap.snapshot import Snapshot

_ALWAYS_READ = 64
"""A reading takes milliseconds. After so many runs of a check, it is taken only once in as many."""
_AGE_SHARE, _SPARE_SECONDS = 1 / 4, 0.6
"""A followed job's children are read at gaps of this share of their age, since they may live for only one epoch."""


class WorkersFeature(Feature):
    """Measures the memory of child processes, and names the object that started those that grow."""

    def start(self, session: Session) -> None:
        super().start(session)
        self.restart()

    def restart(self) -> None:
        self._children = Children()
        self._watch = ChildWatch(self.session, self._children)
        self.session.counters.read_elsewhere = self._children.level
        self._budget = Budget(self.session.clock.now(), spare=_SPARE_SECONDS)
        self._known: set[int] = set()
        self._born = self._next_run = self._last_run = self._snapshot_run = 0
        self._has_news = False

    def read_counters(self, run: int, is_at_snapshot: bool) -> None:
        if is_at_snapshot:
            self._read(run, everywhere=True)
        elif self.session.is_followed:
            self._read_between_snapshots(run)
        elif run == 0 or (run - 1) % self._spacing(run) == 0:
            self._read(run, everywhere=True)

    @property
    def wants_snapshot(self) -> bool:
        return self._has_news

    def observe(self, snapshot: Snapshot, run: int) -> Sequence[Growth]:
        if run == 0:
            self._children.find(everywhere=False)
        self._snapshot_run, self._has_news = run, False
        return self._watch.look(snapshot, run)

    def open_dicts(self, names: Names, suspects: Sequence[Growth]) -> bool:
        return self._watch.open_dicts(names, suspects)

    def least_shown(self) -> Mapping[Source, float]:
        return dict.fromkeys(self._watch.loaders, (1 + limits.ESTIMATE_ERROR) * limits.WORKER_PER_RUN)

    def explain(self, names: Names, lines: Lines, growths: Sequence[Growth], otherwise: Explain) -> list[Explanation]:
        return self._watch.explain(names, otherwise(growths))

    def _spacing(self, run: int) -> int:
        """Return the runs between two readings in a check that repeats. Looking for children is slow too."""
        if run > _ALWAYS_READ:
            return _ALWAYS_READ
        return 1 if self._children.lives else limits.USUAL_RUNS

    def _read(self, run: int, everywhere: bool) -> None:
        counters, children = self.session.counters, self._children
        with counters.excluded() if run and children.has_newcomers else nullcontext():
            children.find(everywhere)
            if children.lives:
                children.read(run, counters.rough_total())

    def _read_between_snapshots(self, run: int) -> None:
        children, clock = self._children, self.session.clock
        if not (children.has_newcomers or (children.lives and run >= self._next_run)):
            return
        is_owed = run >= SPACING * self._last_run  # these are few, however long the job
        if not is_owed and clock.now() < self._budget.opens_at:
            return
        started = clock.busy()
        self._read(run, everywhere=False)
        if not children.lives.keys() <= self._known:
            self._born = run
        self._known, self._last_run = set(children.lives), run
        self._next_run = run + max(1, int((run - self._born) * _AGE_SHARE))
        is_spaced = run >= SPACING * self._snapshot_run or not self._watch.is_known_to_grow
        self._has_news = is_spaced and run - self._born >= limits.COARSE_RUNS and self._watch.has_news()
        self._budget.charge(clock.busy() - started)
