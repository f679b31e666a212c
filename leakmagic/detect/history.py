"""What the snapshots of a check showed, by signature. It keeps only what changed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

COUNT, BYTES, LENGTH = range(3)
NAMESPACE = -1
"""The group of a signature that stands for a module's variables."""
KEY_BIT, OWN_DICT = 1 << 31, 65
"""In a signature's label: the step is by a string key, or leads to an instance's `__dict__`."""


class TypeInfo(NamedTuple):
    """A class, by its name."""

    name: str
    device: str = "cpu"
    is_container: bool = False
    is_in_c: bool = False
    """A container whose own tables are among its referents."""
    is_data: bool = False
    """Its size is measured, and not estimated."""
    is_fixed_size: bool = False
    is_storage: bool = False
    is_node: bool = False
    is_function: bool = False
    is_weak: bool = False
    has_finalizer: bool = False


class RootInfo(NamedTuple):
    """Whose name a path starts from."""

    name: str
    is_users: bool = True
    is_unnamed: bool = False
    """C code holds it, and `name` only says what it is like."""
    is_plumbing: bool = False
    is_ours: bool = False
    is_rebound: bool = False
    is_local: bool = False
    """A running function's."""


class Totals(NamedTuple):
    """One snapshot, summed up. Rows are counts, bytes and lengths."""

    by_signature: Any
    table: Any
    """For each signature its parent, label, group, target and depth: see `heap.walk`."""
    roots: Mapping[int, RootInfo]
    types: Sequence[TypeInfo]
    by_type: Any
    """Without plumbing."""
    objects: int
    """With it."""


class History:
    """The snapshots so far. Runs are counted from the end of the warm-up."""

    def __init__(self, baseline: Totals, is_sparse: bool = False) -> None:
        self.latest = baseline
        self.is_sparse = is_sparse
        """The snapshots lie so far apart that what happens between them is not known."""
        self.runs = [0]
        self.changes: list[tuple[int, Any, Any]] = []
        """A position in `runs`, the signatures that had changed by then, and by how much."""
        self.by_type = {0: baseline.by_type}
        """By run."""
        self.objects = [baseline.objects]

    def has_more_weak_references(self) -> bool:
        first, last = self.by_type[0], self.by_type[max(self.by_type)]
        weak = [number for number, info in enumerate(self.latest.types[: len(last)]) if info.is_weak]
        return bool(last[weak, COUNT].sum() > first[[number for number in weak if number < len(first)], COUNT].sum())

    def gains(self) -> Any:
        """By signature, since the first snapshot."""
        sums = np.zeros((len(self.latest.table), 3), np.int64)
        for _, ids, deltas in self.changes:
            sums[ids] += deltas
        return sums

    def add(self, run: int, totals: Totals) -> None:
        """A second snapshot after the same run replaces the first."""
        self.by_type[run] = totals.by_type
        if run == self.runs[-1]:
            del self.runs[-1], self.objects[-1]
        before, after = self.latest.by_signature, totals.by_signature
        shared = min(len(before), len(after))
        longer, sign = (after, 1) if len(after) > shared else (before, -1)
        differing = np.unique(np.flatnonzero(before[:shared].ravel() != after[:shared].ravel()) // 3)
        added = shared + np.flatnonzero(longer[shared:, COUNT])
        deltas = np.concatenate([after[differing] - before[differing], sign * longer[added]])
        self.changes.append((len(self.runs), np.concatenate([differing, added]), deltas))
        self.runs.append(run)
        self.objects.append(totals.objects)
        self.latest = totals

    def rename(self, totals: Totals, old: Any, new: Any) -> None:
        """`totals` are of the latest moment too, but the objects with signatures `old` now have `new`."""
        names = np.arange(len(totals.table))
        names[old] = new
        self.changes = [(at, *_summed(names[ids], deltas)) for at, ids, deltas in self.changes]
        self.objects = [count + totals.objects - self.objects[-1] for count in self.objects]
        self.latest = totals

    def thin(self, most: int) -> None:
        """Forget the snapshots that lie closest to their neighbours, for their age. The last few stay."""
        while len(self.runs) > most:
            runs = np.array(self.runs)
            spans = (runs[2:] - runs[:-2]) / np.sqrt(runs[-1] - runs[1:-1])
            gone = 1 + int(spans[: -most // 4].argmin())
            joined = [change[1:] for change in self.changes if change[0] in (gone, gone + 1)]
            self.changes = [
                *(change for change in self.changes if change[0] < gone),
                (gone, *_summed(*map(np.concatenate, zip(*joined, strict=True)))),
                *((at - 1, ids, deltas) for at, ids, deltas in self.changes if at > gone + 1),
            ]
            del self.by_type[self.runs[gone]], self.runs[gone], self.objects[gone]


def _summed(ids: Any, deltas: Any) -> tuple[Any, Any]:
    """One row for each signature that has changed in all."""
    unique, positions = np.unique(ids, return_inverse=True)
    sums = np.zeros((len(unique), 3), np.int64)
    np.add.at(sums, positions, deltas)
    return unique[sums.any(axis=1)], sums[sums.any(axis=1)]
