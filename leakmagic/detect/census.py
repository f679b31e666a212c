"""What the snapshots of a check showed of the signatures that changed, as plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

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
    """The name that a path starts from."""

    name: str
    is_users: bool = True
    is_unnamed: bool = False
    """C code holds it, and `name` only says what it is like."""
    is_plumbing: bool = False
    is_ours: bool = False
    is_rebound: bool = False
    """Each run assigns the variable before it reads it."""
    is_local: bool = False
    """It is a variable of a running function."""


@dataclass(frozen=True)
class Census:
    """Counts, bytes and lengths by signature, at each snapshot. Runs are counted from the end of the warm-up."""

    runs: Sequence[int]
    objects: Sequence[int]
    """How many more objects the whole heap had than at the first snapshot."""

    # One row for each signature that changed, and for each of their ancestors. See `heap.walk`.
    signatures: np.ndarray
    parents: np.ndarray
    """Rows; -1 for a root."""
    labels: np.ndarray
    groups: np.ndarray
    """Positions in `types`, or `NAMESPACE`."""
    depths: np.ndarray
    is_recursive: np.ndarray
    counts: np.ndarray
    """At the last snapshot."""
    roots: Mapping[int, RootInfo]
    """By row."""
    types: Sequence[TypeInfo]

    # One row for each change.
    who: np.ndarray
    """The row of its signature."""
    when: np.ndarray
    """The position in `runs` of the snapshot that showed it."""
    deltas: np.ndarray
    """In `COUNT`, `BYTES` and `LENGTH`."""

    def until(self, run: int) -> "Census":
        """Return the census as it was after that run."""
        snapshots = sum(taken <= run for taken in self.runs)
        kept = self.when < snapshots
        later = np.bincount(self.who[~kept], self.deltas[~kept, COUNT], len(self.counts)).astype(np.int64)
        return replace(
            self,
            runs=self.runs[:snapshots],
            objects=self.objects[:snapshots],
            counts=self.counts - later,
            who=self.who[kept],
            when=self.when[kept],
            deltas=self.deltas[kept],
        )
