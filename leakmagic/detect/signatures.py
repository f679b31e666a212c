"""Growth by path signature.

A signature is *fixed* if it has had the same number of objects all along. The lowest fixed signature on a path is its
*anchor*: the holder, which answers for every change below it. So a list, a tree and a rebound string are one case.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from leakmagic.detect import thresholds as limits
from leakmagic.detect.census import BYTES, COUNT, KEY_BIT, LENGTH, NAMESPACE, OWN_DICT, Census, TypeInfo
from leakmagic.detect.growth import Figures, Growth, Limit, Place, with_figures
from leakmagic.detect.ledger import Accounted
from leakmagic.detect.notable import discard_small_changes
from leakmagic.detect.trend import Shape, Trend


def merged(growths: Sequence[Growth]) -> Growth:
    """Return one growth for several holders that have one cause."""
    lead = max(growths, key=lambda growth: growth.height)
    figures = reduce(Figures.plus, (growth.figures for growth in growths if growth.figures))
    anchors = tuple(dict.fromkeys(anchor for growth in (lead, *growths) for anchor in growth.anchors))
    return with_figures(replace(lead, anchors=anchors), figures)


class Changes:
    """Finds the holders in a census. It numbers the signatures from 0, as the census does."""

    def __init__(self, census: Census, is_followed: bool = False) -> None:
        self._census, self._is_followed = census, is_followed
        self._ids, self._parents, self._is_recursive = census.signatures, census.parents, census.is_recursive
        self._types = [*census.types, TypeInfo("module")]  # so that NAMESPACE finds the last
        self._who, self._when, self._deltas = census.who, census.when, census.deltas
        self._roots, self._anchors = self._find_anchors()
        kept = ~np.isin(self._roots[self._who], [at for at, root in census.roots.items() if root.is_ours])
        self._who, self._when, self._deltas = self._who[kept], self._when[kept], self._deltas[kept]

    def _have(self, flag: str) -> Any:
        return np.array([getattr(info, flag) for info in self._types])[self._census.groups]

    def _times(self, happened: Any) -> Any:
        return np.bincount(self._who[happened], minlength=len(self._ids))

    def _find_anchors(self) -> tuple[Any, Any]:
        # An attribute that is set late, or an instance that gets its dict, changes a count once.
        # With few snapshots, that change could as well be the first of many.
        allowed = 1 if len(self._census.runs) > limits.SURE_RISES else 0
        changes = self._times(self._deltas[:, COUNT] != 0)
        is_fixed = (changes <= allowed) & ~self._have("is_node") & ~self._have("is_storage")
        is_gaining = self._have("is_container") & (self._times(self._deltas[:, LENGTH] > 0) > allowed)
        is_fixed &= ~(is_gaining[self._parents] & ((changes > 0) | self._have("is_in_c")[self._parents]))
        is_fixed &= (changes == 0) | ((self._census.labels != 0) & ~self._is_recursive)
        roots, anchors = np.arange(len(self._ids)), np.arange(len(self._ids))
        for depth in range(1, int(self._census.depths.max(initial=0)) + 1):
            level = np.flatnonzero(self._census.depths == depth)
            parents = self._parents[level]
            roots[level] = roots[parents]
            stands_alone = is_fixed[level] & (anchors[parents] == parents)
            anchors[level] = np.where(stands_alone, level, anchors[parents])
        return roots, anchors

    def _series(self, rows: Any, column: int) -> Any:
        return (
            np.bincount(self._when[rows], self._deltas[rows, column], len(self._census.runs)).cumsum().astype(np.int64)
        )

    @cached_property
    def _is_node(self) -> Any:
        return self._have("is_node")

    @cached_property
    def _devices(self) -> dict[str, Any]:
        names = np.array([info.device for info in self._types])
        return {str(name): (names == name)[self._census.groups] for name in np.unique(names)}

    def accounted(self) -> Accounted:
        """Return what all the objects together have gained, for the ledger."""
        devices, is_data = dict(self._devices), self._have("is_data")[self._who]
        on_host = devices.pop("cpu")[self._who]
        by_device = {
            name: (self._series(on[self._who], BYTES), self._series(on[self._who], COUNT))
            for name, on in devices.items()
        }
        objects = np.array(self._census.objects)
        data, estimated = self._series(on_host & is_data, BYTES), self._series(on_host & ~is_data, BYTES)
        return Accounted(self._census.runs, data, estimated, objects, by_device)

    def growths(self) -> list[Growth]:
        """Return each holder whose changes are large or regular enough to matter."""
        notable = (growth for growth in map(discard_small_changes, self.holders()) if growth.trend != Trend())
        found = list(map(self._with_moves, notable))
        # One ring or one lost object has several members that C code holds.
        lost = [growth for growth in found if growth.place is Place.UNNAMED and growth.shape is Shape.GROWING]
        return [*(growth for growth in found if growth not in lost), merged(lost)] if lost else found

    def holders(self) -> list[Growth]:
        """Return each holder below which anything rose. Those that seem to be parts of one are pooled."""
        by_shape: dict[object, list[Growth]] = defaultdict(list)
        for anchor, rows in self._changes_by_anchor():
            if growth := self._growth(anchor, rows):
                by_shape[self._shape(anchor)].append(growth)
        # Each run may store under another key, or in another variable.
        by_manner: dict[object, list[Growth]] = defaultdict(list)
        for alike in by_shape.values():
            for growth in self._pooled(alike, pools_periodic=True):
                by_manner[growth.manner if self._is_variable(growth) else id(growth)].append(growth)
        return [growth for alike in by_manner.values() for growth in self._pooled(alike, pools_periodic=False)]

    def _is_variable(self, growth: Growth) -> bool:
        return growth.is_users and self._parents[self._ids.searchsorted(growth.anchors[0])] < 0

    def _changes_by_anchor(self) -> Iterator[tuple[int, Any]]:
        """Yield each anchor below which something rose, the largest gain first, with its rows of the changes."""
        anchors, rose = self._anchors[self._who], (self._deltas > 0).any(axis=1)
        gains = np.bincount(anchors[rose], np.abs(self._deltas[rose, BYTES]) + 1, len(self._ids))
        order = anchors.argsort(kind="stable")
        ranked = np.flatnonzero(gains)[np.argsort(-gains[gains > 0], kind="stable")]
        starts, ends = (anchors[order].searchsorted(ranked, side) for side in ("left", "right"))
        groups = [order[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        if len(groups) > limits.MOST_HOLDERS:
            groups[limits.MOST_HOLDERS - 1 :] = [np.concatenate(groups[limits.MOST_HOLDERS - 1 :])]
        return zip(ranked.tolist(), groups, strict=False)

    def _growth(self, anchor: int, rows: Any) -> Growth | None:
        """Return what one holder has gained, or None if it is gone or is the kernel's own."""
        census, who = self._census, self._who[rows]
        root, kind = census.roots[int(self._roots[anchor])], self._types[census.groups[anchor]]
        if root.is_plumbing or not census.counts[anchor]:
            return None
        is_root = self._parents[anchor] < 0
        is_own_dict = census.labels[anchor] == OWN_DICT and not self._deltas[rows[who == anchor], LENGTH].any()
        if (kind.is_fixed_size or is_own_dict) and not is_root:  # its own bytes move only as numbers fill its fields
            rows, who = rows[who != anchor], who[who != anchor]
        if not len(rows):
            return None
        own = rows[who == anchor]
        multiplies = is_root and self._deltas[own, COUNT].sum() > 0 and census.counts[anchor] > 1
        figures = Figures(
            runs=census.runs,
            entries=self._series(own if kind.is_container and not multiplies else own[:0], LENGTH),
            objects=self._series(rows, COUNT),
            nodes=self._series(rows[self._is_node[who]], COUNT),
            by_device={name: self._series(rows[on[who]], BYTES) for name, on in self._devices.items() if on[who].any()},
            is_followed=self._is_followed,
        )
        children = rows[self._parents[who] == anchor]
        counts = np.bincount(self._who[children], self._deltas[children, COUNT], 1)
        holder = Growth(
            Place.UNNAMED if root.is_unnamed and multiplies else Place.NAMED,
            anchors=(int(self._ids[anchor]),),
            root=root,
            gained=int(self._ids[counts.argmax()]) if counts.max() > 0 else None,
            is_recursive=bool(self._is_recursive[np.flatnonzero(counts > 0)].any()),
        )
        return with_figures(holder, figures)

    def _pooled(self, alike: list[Growth], pools_periodic: bool) -> list[Growth]:
        """Merge holders that take turns. Stores that go now to one and now to another are steady only in the sum."""
        rising = [growth for growth in alike if growth.shape >= Shape.PLATEAU]
        if len(rising) > limits.MOST_APART and len({growth.root for growth in rising}) == 1:
            parts = rising
        elif self._is_followed:  # between its snapshots each of a few shows its own growth; a sum could hide a sawtooth
            parts = []
        else:
            parts = [
                growth
                for growth in rising
                if growth.shape < Shape.GROWING or (pools_periodic and growth.trend.wait > 1)
            ]
        if len(parts) < 2 or (whole := merged(parts)).shape < max(part.shape for part in parts):
            return alike
        return [whole, *(growth for growth in alike if growth not in parts)]

    def _shape(self, anchor: int) -> tuple[int, frozenset[tuple[int, int]]]:
        """Return its root, and the steps on its path with keys and recursion erased, in any order and number."""
        steps, at = set(), anchor
        while self._parents[at] >= 0:
            label = int(self._census.labels[at])
            is_key = label & KEY_BIT and self._census.groups[self._parents[at]] != NAMESPACE
            if not self._is_recursive[at]:
                steps.add((0 if is_key else label, int(self._census.groups[at])))
            at = int(self._parents[at])
        return at, frozenset(steps)

    def _with_moves(self, growth: Growth) -> Growth:
        """Mark a holder as limited if it takes its objects from another, so that the heap is no larger."""
        if growth.shape < Shape.DOUBTFUL:
            return growth
        groups = self._census.groups[self._who]
        own = np.isin(self._anchors[self._who], self._ids.searchsorted(growth.anchors))
        heaviest = np.bincount(groups[own] + 1, self._deltas[own, BYTES]).argmax() - 1
        is_alike = (groups == heaviest) | (growth.gained is None and self._types[heaviest].is_container)
        gains, overall = (np.diff(self._series(rows, BYTES)) for rows in (own & is_alike, is_alike))
        is_moved = np.abs(overall[gains > 0]) < limits.SMALL_SHARE * gains[gains > 0]
        if (
            len(is_moved)
            and is_moved.mean() > 1 - limits.SMALL_SHARE
            and overall.sum() < limits.SMALL_SHARE * gains.sum()
        ):
            return replace(growth, trend=growth.trend._replace(shape=Shape.PLATEAU), limit=Limit("moved"))
        return growth
