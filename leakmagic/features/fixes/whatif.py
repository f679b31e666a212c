"""How much of a holder's growth is unreachable once some edges are cut."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from leakmagic.detect.census import BYTES, COUNT
from leakmagic.features.fixes.fix import Keeper
from leakmagic.features.fixes.thresholds import FIX_LEAVES
from leakmagic.heap.graph import Integers, owners, positions
from leakmagic.heap.kinds import Family
from leakmagic.heap.names import Names
from leakmagic.heap.reach import origins
from leakmagic.heap.region import Region
from leakmagic.heap.roots import Tier

_MOST_KEEPERS = 4
"""The advice names at most this many other holders."""
# These tiers hold only the last run's objects, or hold nothing on the user's behalf.
_PASSING = (Tier.REBOUND, Tier.SHOWN, Tier.PLUMBING, Tier.OURS, Tier.GARBAGE, Tier.UNCOLLECTED)


class Replacement(NamedTuple):
    """Something lighter takes the place of the objects that have a signature."""

    signature: int
    size: float
    """The bytes of each new object."""
    keeps_data: bool = False
    """Whether the new object shares the old one's storage."""


class WhatIf:
    """Works out what a fix would free in the region of one finding.

    A node counts as far as its signature has grown, so what was there all along, such as a weight that a graph refers
    to, changes no figure.
    """

    def __init__(
        self, names: Names, region: Region, holders: Integers, gains: Any, is_excused: Callable[[int], bool]
    ) -> None:
        """Prepare for fixes that act on the nodes in `holders`. `is_excused` says if another node lets go with them."""
        snapshot = names.snapshot
        self._names, self._region, self._gains = names, region, gains
        self._holders = positions(region.nodes, holders)
        self._signatures, self._groups = np.unique(region.rows["signature"], return_inverse=True)
        self._gained = np.maximum(gains[self._signatures, BYTES], 0)
        if not self._gained.any():  # as after a sawtooth has fallen back
            self._gained = self._by_signature(np.ones(len(region.nodes), bool))

        sources, targets = region.incoming
        inner = positions(region.nodes, sources)
        is_held = ~np.isin(targets, self._holders)
        self._sources, self._targets = inner[is_held & (inner >= 0)], targets[is_held & (inner >= 0)]
        is_outer = is_held & (inner < 0)
        for span in filter(None, map(snapshot.spans.get, _PASSING)):
            is_outer &= (sources < span.start) | (sources >= span.stop)
        self._outer = sources[is_outer], targets[is_outer]
        self.keepers = tuple(self._take_out_keepers(is_excused))
        self._all = self._by_signature(self._reach() < 0)

    def _by_signature(self, is_counted: Any) -> Any:
        """Return the bytes of the counted nodes, summed by signature."""
        return np.bincount(self._groups, np.where(is_counted, self._region.rows["size"], 0), len(self._signatures))

    def _reach(self, starts: Sequence[Integers] = (), is_cut: Any = None) -> Integers:
        """Return for each node a start that reaches it, or -1 if it is freed. All outside references are starts."""
        kept = slice(None) if is_cut is None else ~is_cut
        every_start = np.concatenate([self._outer[1], *starts])
        return origins(len(self._region.nodes), self._sources[kept], self._targets[kept], every_start)

    def _share(self, freed: Any, most: Any) -> float:
        """Return the share of the growth that `freed` is.

        Both arguments are bytes by signature. `most` is all that could be freed: where that is more than was gained,
        the rest was there before.
        """
        parts = self._gained * freed / np.maximum(np.maximum(most, self._gained), 1)
        return float(np.clip(parts.sum() / max(1, self._gained.sum()), 0, 1))

    def _take_out_keepers(self, is_excused: Callable[[int], bool]) -> list[Keeper]:
        """Return the other holders of a good part of the growth, and suppose from here on that they let go."""
        snapshot, keepers = self._names.snapshot, list[Keeper]()
        for _ in range(4 * _MOST_KEEPERS):
            found = self._reach()
            freed = self._by_signature(found < 0)
            is_enough = 1 - self._share(freed, freed) < FIX_LEAVES or len(keepers) == _MOST_KEEPERS
            if is_enough or not (found >= 0).any():
                break
            missing = np.maximum(self._gained - freed, 0) / np.maximum(self._by_signature(found >= 0), 1)
            weights = (self._region.rows["size"] * missing[self._groups])[found >= 0]
            sources, targets = self._outer
            first = int((targets == np.bincount(found[found >= 0], weights).argmax()).argmax())
            way = [*snapshot.lineage(int(sources[first])), int(self._region.nodes[targets[first]])]
            keeper = self._holder_on(way)
            below = owners(snapshot.totals.table["parent"], [[int(snapshot.nodes["signature"][keeper])]]) == 0
            nodes = self._region.nodes[targets] if keeper == way[-1] else sources
            is_its = below[snapshot.nodes["signature"][nodes]]
            is_its[first] = True
            self._outer = sources[~is_its], targets[~is_its]
            if not is_excused(keeper):
                is_tensor = snapshot.family(keeper) is Family.TENSOR
                keepers.append(Keeper(self._names.route(keeper).path.spell(), is_tensor))
        return list(dict.fromkeys(keepers))

    def _holder_on(self, way: Sequence[int]) -> int:
        """Return the node to name on a way: its first tensor, or the last whose signature has not multiplied."""
        snapshot, region = self._names.snapshot, self._region
        at = region.position(way[-1])
        if region.is_member[at] and region.rows["parent"][at] == way[-2]:
            return way[-1]
        for node, following in pairwise(way[:-1]):
            if snapshot.family(node) is Family.TENSOR or self._gains[snapshot.nodes["signature"][following], COUNT] > 1:
                return node
        return way[-2]

    def emptied(self) -> float:
        """Return the share that is freed if the holders let go of everything."""
        return self._share(self._all, self._all)

    def _alike(self, signature: int) -> list[int]:
        """Return the signatures that lie below any of the holders as this one lies below its own."""
        table, found = self._names.snapshot.totals.table, np.unique(self._region.rows["signature"][self._holders])
        rows, steps = table[self._signatures], []
        while signature not in found and signature >= 0:
            steps.append(table[signature])
            signature = int(steps[-1]["parent"])
        for step in reversed(steps):
            is_same = (rows["label"] == step["label"]) & (rows["group"] == step["group"])
            found = self._signatures[is_same & np.isin(rows["parent"], found)]
        return list(found.tolist())

    def replaced(self, replacements: Sequence[Replacement]) -> tuple[float, float]:
        """Return the share of the growth that the replacements free, and the share of the autograd nodes."""
        region, signatures = self._region, self._region.rows["signature"]
        replacements = [
            replacement._replace(signature=other)
            for replacement in replacements
            for other in self._alike(replacement.signature)
        ]
        is_old = np.isin(signatures, [replacement.signature for replacement in replacements])
        shares_data = np.isin(
            signatures, [replacement.signature for replacement in replacements if replacement.keeps_data]
        )
        data = self._targets[shares_data[self._sources] & region.are(Family.STORAGE)[self._targets]]
        # A graph may hold such a tensor too, and that is not ours to replace.
        is_cut = is_old[self._targets] & ~region.are(Family.NODE, Family.TENSOR)[self._sources]
        is_freed = self._reach([self._holders[~is_old[self._holders]], data], is_cut) < 0
        freed = self._by_signature(is_freed)
        counts = np.bincount(self._groups)
        for replacement in replacements:
            at = self._signatures.searchsorted(replacement.signature)
            freed[at] -= replacement.size * counts[at]
        nodes = is_freed[region.are(Family.NODE)]
        return self._share(freed, self._all), float(nodes.mean()) if len(nodes) else 0.0
