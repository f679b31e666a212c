"""What the snapshots of a check showed, by signature. It keeps only what changed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

COUNT, BYTES, LENGTH = range(3)
NAMESPACE = -1
"""The group of a signature that stands for a module's variables."""


class TypeInfo(NamedTuple):
    """A class, by its name."""

    name: str
    device: str = "cpu"
    is_container: bool = False
    is_data: bool = False
    """Its size is measured, and not estimated."""
    is_storage: bool = False
    is_node: bool = False
    is_function: bool = False


class RootInfo(NamedTuple):
    """Whose name a path starts from."""

    name: str
    is_users: bool = True
    is_unnamed: bool = False
    """C code holds it, and `name` only says what it is like."""
    is_plumbing: bool = False
    is_ours: bool = False
    is_rebound: bool = False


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
        self.by_type = [baseline.by_type]
        self.objects = [baseline.objects]

    def add(self, run: int, totals: Totals) -> None:
        """A second snapshot after the same run replaces the first."""
        if run == self.runs[-1]:
            del self.runs[-1], self.by_type[-1], self.objects[-1]
        before, after = self.latest.by_signature, totals.by_signature
        shared = min(len(before), len(after))
        longer, sign = (after, 1) if len(after) > shared else (before, -1)
        differing = np.unique(np.flatnonzero(before[:shared].ravel() != after[:shared].ravel()) // 3)
        added = shared + np.flatnonzero(longer[shared:, COUNT])
        deltas = np.concatenate([after[differing] - before[differing], sign * longer[added]])
        self.changes.append((len(self.runs), np.concatenate([differing, added]), deltas))
        self.runs.append(run)
        self.by_type.append(totals.by_type)
        self.objects.append(totals.objects)
        self.latest = totals
