"""When a followed job's child processes are read, between its snapshots."""

import time

from leakmagic.counters.sources import Counters
from leakmagic.detect import thresholds as limits
from leakmagic.engine.follow.pace import Budget
from leakmagic.features.workers.watch import ChildWatch


class WorkerPace:
    """Often while they are young, since a loader's workers may live for only one epoch."""

    def __init__(self, counters: Counters, watch: ChildWatch, now: float) -> None:
        self._counters, self._watch = counters, watch
        self._budget = Budget(now, limits.WORKER_SHARE, limits.SPARE_WORKER_SECONDS)
        self._born = self._next_run = self._last_run = self._snapshot_run = 0
        self._known: set[int] = set()
        self.calls_for_snapshot = False

    def read(self, run: int, now: float) -> None:
        children = self._counters.children
        is_owed = run >= limits.SNAPSHOT_SPACING * self._last_run  # these are few, however long the job
        if not (is_owed or now >= self._budget.opens_at):
            return
        if not (children.has_newcomers or (children.lives and run >= self._next_run)):
            return
        started = time.thread_time()
        self._counters.record_children(run, everywhere=False)
        if not children.lives.keys() <= self._known:
            self._born = run
        self._known, self._last_run = set(children.lives), run
        self._next_run = run + max(1, int((run - self._born) * limits.WORKER_SPACING))
        is_spaced = run >= limits.SNAPSHOT_SPACING * self._snapshot_run or not self._watch.is_known_to_grow
        is_old = run - self._born >= limits.DOUBT_RUNS
        self.calls_for_snapshot = is_spaced and is_old and self._watch.has_news()
        self._budget.charge(time.thread_time() - started)

    def note_snapshot(self, run: int) -> None:
        self._snapshot_run, self.calls_for_snapshot = run, False
