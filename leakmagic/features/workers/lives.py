"""The memory of child processes, each over its own life."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from leakmagic.detect.growth import Source
from leakmagic.features.workers import pages
from leakmagic.features.workers.growth import Readings

_MOST_READINGS = 64


class Life:
    """One process. Its room is taken ahead, and its readings are thinned to fit."""

    def __init__(self, pid: int) -> None:
        self.pid, self.name, self.is_over = pid, "", False
        self._rows, self._used = np.zeros((_MOST_READINGS, 4), np.int64), 0

    @property
    def rows(self) -> Any:
        """The columns of `Readings`. A process that has ended may have been ending at its last one."""
        return self._rows[: max(0, self._used - 1) if self.is_over else self._used]

    def gain_since(self, run: int) -> int:
        sizes = self.rows[self.rows[:, 0] >= run, 2]
        return int(sizes.max() - sizes[0]) if len(sizes) else 0

    def read(self, run: int, own_level: int) -> None:
        if (memory := pages.child_memory(self.pid)) is None:
            self.is_over = True
            return
        if self._used and self._rows[self._used - 1, 0] == run:  # the new reading replaces that one
            self._used -= 1
        if self._used == len(self._rows):
            self._used //= 2
            self._rows[: self._used] = self._rows[::2].copy()
        self._rows[self._used] = run, own_level, *memory
        self._used += 1


def together(lives: Sequence[Life]) -> Readings:
    """Return their sums, while all of them lived."""
    tables = [life.rows for life in lives if len(life.rows)]
    if not tables:
        return Readings([], [], [], [])
    youngest = max(tables, key=lambda rows: rows[0, 0])
    runs, own = youngest[youngest[:, 0] <= min(rows[-1, 0] for rows in tables), :2].T
    unique, mapped = (np.sum([np.interp(runs, rows[:, 0], rows[:, at]) for rows in tables], 0) for at in (2, 3))
    return Readings(runs.tolist(), own.tolist(), unique.astype(np.int64).tolist(), mapped.astype(np.int64).tolist())


class Children:
    """Those that live, by pid."""

    def __init__(self) -> None:
        self.lives: dict[int, Life] = {}
        self.members: dict[Source, Sequence[Life]] = {}
        """Those that each source stands for."""
        self._started: set[int] = set()

    @property
    def has_newcomers(self) -> bool:
        return not pages.started_children() <= self._started

    def life(self, pid: int) -> Life:
        if pid not in self.lives:
            self.lives[pid] = Life(pid)
        return self.lives[pid]

    def find(self, everywhere: bool) -> None:
        """Looking `everywhere` is slow. Otherwise only those of `multiprocessing` are found."""
        started = pages.started_children()
        for pid in started - self._started:
            self.life(pid)
        for pid, name in pages.children().items() if everywhere else ():
            self.life(pid).name = name
        self._started = started

    def read(self, run: int, own_level: int) -> None:
        for life in list(self.lives.values()):
            life.read(run, own_level)
            if life.is_over:
                del self.lives[life.pid]

    def level(self, source: Source) -> int:
        sizes = (pages.child_memory(life.pid) for life in self.members.get(source, ()) if not life.is_over)
        return sum(unique for unique, _ in filter(None, sizes))
