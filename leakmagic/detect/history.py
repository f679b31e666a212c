"""Sums up the snapshots of a check by signature, and keeps only what changed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from leakmagic.detect.census import COUNT, Census, RootInfo, TypeInfo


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

    def __init__(self, baseline: Totals) -> None:
        self.latest = baseline
        self.runs = [0]
        self.changes: list[tuple[int, Any, Any]] = []
        """A position in `runs`, the signatures that had changed by then, and by how much."""
        self.by_type = {0: baseline.by_type}
        """By run."""
        self.objects = [baseline.objects]

    def census(self) -> Census:
        """Return the signatures that have changed, with their ancestors. It is a small part of a large heap."""
        totals, table = self.latest, self.latest.table
        changed = np.concatenate([np.zeros(0, np.int64), *(ids for _, ids, _ in self.changes)])
        ids = above = np.unique(changed)
        while len(above := np.setdiff1d(table["parent"][above], np.append(ids, -1))):
            ids = np.union1d(ids, above)
        rows = table[ids]
        groups = np.unique(rows["group"][rows["group"] >= 0])
        counts = np.zeros(len(ids), np.int64)
        is_counted = ids < len(totals.by_signature)
        counts[is_counted] = totals.by_signature[ids[is_counted], COUNT]
        return Census(
            runs=tuple(self.runs),
            objects=tuple(count - self.objects[0] for count in self.objects),
            signatures=ids,
            parents=np.where(rows["parent"] < 0, -1, ids.searchsorted(rows["parent"])),
            labels=rows["label"],
            groups=np.where(rows["group"] < 0, rows["group"], groups.searchsorted(rows["group"])),
            depths=rows["depth"],
            is_recursive=np.bincount(table["target"], minlength=len(table))[ids] > 1,
            counts=counts,
            roots={int(at): totals.roots[int(ids[at])] for at in np.flatnonzero(rows["parent"] < 0)},
            types=tuple(totals.types[group] for group in groups.tolist()),
            who=ids.searchsorted(changed),
            when=np.repeat([at for at, _, _ in self.changes], [len(ids) for _, ids, _ in self.changes]).astype(int),
            deltas=np.concatenate([np.zeros((0, 3), np.int64), *(deltas for _, _, deltas in self.changes)]),
        )

    def has_more_weak_references(self) -> bool:
        first, last = self.by_type[0], self.by_type[max(self.by_type)]
        weak = [number for number, info in enumerate(self.latest.types[: len(last)]) if info.is_weak]
        return bool(last[weak, COUNT].sum() > first[[number for number in weak if number < len(first)], COUNT].sum())

    def gains(self) -> Any:
        """Return what each signature has gained since the first snapshot."""
        sums = np.zeros((len(self.latest.table), 3), np.int64)
        for _, ids, deltas in self.changes:
            sums[ids] += deltas
        return sums

    def add(self, run: int, totals: Totals) -> None:
        """Add a snapshot. A second one after the same run replaces the first."""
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
        """Replace the latest snapshot with one in which the objects with signatures `old` have `new`."""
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
    """Return one row for each signature that has changed in all."""
    unique, positions = np.unique(ids, return_inverse=True)
    sums = np.zeros((len(unique), 3), np.int64)
    np.add.at(sums, positions, deltas)
    return unique[sums.any(axis=1)], sums[sums.any(axis=1)]
