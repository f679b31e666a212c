"""Growth by path signature.

A signature is *fixed* if it has had the same number of objects all along. The lowest fixed signature on a path is its
*anchor*: the holder, which answers for every change below it. So a list, a tree and a rebound string are one case.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Figures, Growth, Limit, Place, measured
from leakmagic.detect.history import BYTES, COUNT, KEY_BIT, LENGTH, NAMESPACE, OWN_DICT, History, TypeInfo
from leakmagic.detect.trend import Shape, Trend, may_be_random

# With fewer intervals than this, one change in a count could as well be the first of many.
_SETTLED_INTERVALS = 4


class Explained(NamedTuple):
    """What the snapshots account for, at each of them, less what they did at the first."""

    runs: Sequence[int]
    data: Any
    estimated: Any
    """Host bytes whose size is known, and the rest."""
    objects: Any
    by_device: dict[str, tuple[Any, Any]]
    """Bytes and blocks."""


def merged(growths: Sequence[Growth]) -> Growth:
    """Holders that have one cause, judged as one."""
    lead = max(growths, key=lambda growth: growth.height)
    figures = reduce(Figures.plus, (growth.figures for growth in growths if growth.figures))
    anchors = tuple(dict.fromkeys(anchor for growth in (lead, *growths) for anchor in growth.anchors))
    return replace(lead, anchors=anchors, **measured(figures))


class Changes:
    """A history's changed signatures and their ancestors, numbered from 0, with the anchor of each."""

    def __init__(self, history: History) -> None:
        self._history, totals = history, history.latest
        table = totals.table
        changed = np.concatenate([np.zeros(0, np.int64), *(ids for _, ids, _ in history.changes)])
        ids = above = np.unique(changed)
        while len(above := np.setdiff1d(table["parent"][above], np.append(ids, -1))):
            ids = np.union1d(ids, above)
        self._ids, self._rows = ids, table[ids]
        self._parents = np.where(self._rows["parent"] < 0, -1, ids.searchsorted(self._rows["parent"]))
        self._is_recursive = np.bincount(table["target"], minlength=len(table))[ids] > 1
        self._types = [*totals.types, TypeInfo("module")]  # so that NAMESPACE finds the last
        # One row for each change: whose it is, when, and by how much.
        self._who = ids.searchsorted(changed)
        self._when = np.repeat(
            [at for at, _, _ in history.changes], [len(one) for _, one, _ in history.changes]
        ).astype(int)
        self._deltas = np.concatenate([np.zeros((0, 3), np.int64), *(deltas for _, _, deltas in history.changes)])
        self._roots, self._anchors = self._find_anchors()
        is_ours = np.array([totals.roots[root].is_ours for root in ids[self._parents < 0].tolist()], bool)
        kept = ~np.isin(self._roots[self._who], np.flatnonzero(self._parents < 0)[is_ours])
        self._who, self._when, self._deltas = self._who[kept], self._when[kept], self._deltas[kept]

    def _have(self, flag: str) -> Any:
        return np.array([getattr(info, flag) for info in self._types])[self._rows["group"]]

    def _times(self, happened: Any) -> Any:
        return np.bincount(self._who[happened], minlength=len(self._ids))

    def _find_anchors(self) -> tuple[Any, Any]:
        # An attribute that is set late, or an instance that gets its dict, changes a count once.
        allowed = int(len(self._history.runs) > _SETTLED_INTERVALS)
        changes = self._times(self._deltas[:, COUNT] != 0)
        is_fixed = (changes <= allowed) & ~self._have("is_node") & ~self._have("is_storage")
        is_gaining = self._have("is_container") & (self._times(self._deltas[:, LENGTH] > 0) > allowed)
        is_fixed &= ~(is_gaining[self._parents] & ((changes > 0) | self._have("is_in_c")[self._parents]))
        is_fixed &= (changes == 0) | ((self._rows["label"] != 0) & ~self._is_recursive)
        roots, anchors = np.arange(len(self._ids)), np.arange(len(self._ids))
        for depth in range(1, int(self._rows["depth"].max(initial=0)) + 1):
            level = np.flatnonzero(self._rows["depth"] == depth)
            parents = self._parents[level]
            roots[level] = roots[parents]
            stands_alone = is_fixed[level] & (anchors[parents] == parents)
            anchors[level] = np.where(stands_alone, level, anchors[parents])
        return roots, anchors

    def _series(self, rows: Any, column: int) -> Any:
        return (
            np.bincount(self._when[rows], self._deltas[rows, column], len(self._history.runs)).cumsum().astype(np.int64)
        )

    def _devices(self) -> dict[str, Any]:
        names = np.array([info.device for info in self._types])
        return {str(name): (names == name)[self._rows["group"]] for name in np.unique(names)}

    def explained(self) -> Explained:
        devices, is_data = self._devices(), self._have("is_data")[self._who]
        on_host = devices.pop("cpu")[self._who]
        by_device = {
            name: (self._series(on[self._who], BYTES), self._series(on[self._who], COUNT))
            for name, on in devices.items()
        }
        objects = np.array(self._history.objects) - self._history.objects[0]
        data, estimated = self._series(on_host & is_data, BYTES), self._series(on_host & ~is_data, BYTES)
        return Explained(self._history.runs, data, estimated, objects, by_device)

    def growths(self) -> list[Growth]:
        """Each holder that is not plainly flat. Those that seem to be parts of one are pooled."""
        by_shape: dict[object, list[Growth]] = defaultdict(list)
        for anchor, growth in self._by_anchor():
            by_shape[self._shape(anchor)].append(growth)
        found = [one for alike in by_shape.values() for one in _pooled(alike, lambda growth: growth.trend.wait == 1)]
        # Each run may also pick another variable.
        by_type: dict[object, list[Growth]] = defaultdict(list)
        for growth in found:
            is_variable = (
                growth.root and growth.root.is_users and not self._history.latest.table["depth"][growth.anchors[0]]
            )
            by_type[growth.manner if is_variable else id(growth)].append(growth)
        found = [one for alike in by_type.values() for one in _pooled(alike, lambda growth: True)]
        found = [self._with_moves(one) for one in map(_weighed_up, found) if one.trend != Trend()]
        # One ring or one lost object has several members that C code holds.
        lost = [one for one in found if one.place is Place.UNNAMED and one.shape is Shape.GROWING]
        return [one for one in found if one not in lost] + [merged(lost)] if lost else found

    def _by_anchor(self) -> Iterator[tuple[int, Growth]]:
        totals, anchors = self._history.latest, self._anchors[self._who]
        rose = (self._deltas > 0).any(axis=1)
        gains = np.bincount(anchors[rose], np.abs(self._deltas[rose, BYTES]) + 1, len(self._ids))
        order = anchors.argsort(kind="stable")
        is_node, is_container, devices = self._have("is_node"), self._have("is_container"), self._devices()
        is_fixed_size = self._have("is_fixed_size")
        ranked = np.flatnonzero(gains)[np.argsort(-gains[gains > 0], kind="stable")]
        starts, ends = (anchors[order].searchsorted(ranked, side) for side in ("left", "right"))
        groups = [order[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        if len(groups) > limits.MOST_HOLDERS:
            groups[limits.MOST_HOLDERS - 1 :] = [np.concatenate(groups[limits.MOST_HOLDERS - 1 :])]
        for anchor, rows in zip(ranked.tolist(), groups, strict=False):
            signature, who = int(self._ids[anchor]), self._who[rows]
            root = totals.roots[int(self._ids[self._roots[anchor]])]
            is_gone = signature >= len(totals.by_signature) or not totals.by_signature[signature, COUNT]
            if root.is_plumbing or is_gone:
                continue
            is_own_dict = (
                self._rows["label"][anchor] == OWN_DICT and not self._deltas[rows[who == anchor], LENGTH].any()
            )
            if (is_fixed_size[anchor] or is_own_dict) and self._parents[anchor] >= 0:
                # Its own bytes move only as numbers fill its fields.
                rows, who = rows[who != anchor], who[who != anchor]
            if not len(rows):
                continue
            own = rows[who == anchor]
            multiplies = self._deltas[own, COUNT].sum() > 0 and totals.by_signature[signature, COUNT] > 1
            multiplies &= self._parents[anchor] < 0
            entries = self._series(own if is_container[anchor] and not multiplies else own[:0], LENGTH)
            by_device = {name: self._series(rows[on[who]], BYTES) for name, on in devices.items() if on[who].any()}
            figures = Figures(
                tuple(self._history.runs),
                entries,
                self._series(rows, COUNT),
                self._series(rows[is_node[who]], COUNT),
                by_device,
                self._history.is_sparse,
            )
            children = rows[self._parents[who] == anchor]
            counts = np.bincount(self._who[children], self._deltas[children, COUNT], 1)
            yield (
                anchor,
                Growth(
                    Place.UNNAMED if root.is_unnamed and multiplies else Place.NAMED,
                    anchors=(signature,),
                    root=root,
                    gained=int(self._ids[counts.argmax()]) if counts.max() > 0 else None,
                    is_recursive=bool(self._is_recursive[np.flatnonzero(counts > 0)].any()),
                    **measured(figures),
                ),
            )

    def _shape(self, anchor: int) -> tuple[int, frozenset[tuple[int, int]]]:
        """Its root, and the steps on its path with keys and recursion erased, in any order and number."""
        steps, at = set(), anchor
        while self._parents[at] >= 0:
            label = int(self._rows["label"][at])
            is_key = label & KEY_BIT and self._rows["group"][self._parents[at]] != NAMESPACE
            if not self._is_recursive[at]:
                steps.add((0 if is_key else label, int(self._rows["group"][at])))
            at = int(self._parents[at])
        return at, frozenset(steps)

    def _with_moves(self, growth: Growth) -> Growth:
        """A holder that takes its objects from another makes the heap no larger. More runs may show a refill."""
        if growth.shape < Shape.DOUBTFUL:
            return growth
        groups = self._rows["group"][self._who]
        own = np.isin(self._anchors[self._who], self._ids.searchsorted(growth.anchors))
        heaviest = np.bincount(groups[own] + 1, self._deltas[own, BYTES]).argmax() - 1
        is_alike = (groups == heaviest) | (growth.gained is None and self._types[heaviest].is_container)
        gains, overall = (np.diff(self._series(rows, BYTES)) for rows in (own & is_alike, is_alike))
        is_moved = np.abs(overall[gains > 0]) < limits.MOVED * gains[gains > 0]
        if len(is_moved) and is_moved.mean() > 1 - limits.MOVED and overall.sum() < limits.MOVED * gains.sum():
            return replace(growth, trend=growth.trend._replace(shape=Shape.PLATEAU), limit=Limit("moved"))
        return growth


def _pooled(alike: list[Growth], is_regular: Any) -> list[Growth]:
    """Stores that go now to one of several holders and now to another show as growth only in the sum."""
    is_sparse = bool(alike[0].figures and alike[0].figures.is_sparse)
    rising = [one for one in alike if one.shape >= Shape.PLATEAU]
    unsure = [one for one in rising if one.shape is not Shape.GROWING or not is_regular(one)]
    is_crowd = len(rising) > limits.MOST_APART and len({one.root for one in rising}) == 1
    # Between snapshots that are far apart each of a few holders shows its own growth, and a sum would hide a sawtooth.
    parts = rising if is_crowd else [] if is_sparse else unsure
    if len(parts) < 2 or (whole := merged(parts)).shape < max(one.shape for one in parts):
        return alike
    return [whole, *(one for one in alike if one not in parts)]


def _weighed_up(growth: Growth) -> Growth:
    """Small changes that are not steady growth decide no verdict, and earn few more runs."""
    assert growth.root
    found, is_counted = growth.trend, growth.manner == "entries"
    is_notable = growth.height > limits.NOTABLE_BYTES
    is_the_users = is_counted and growth.root.is_users
    if found.shape is Shape.GROWING:
        if is_notable or growth.manner != "larger" or not may_be_random(growth.points):
            return growth
        found = found._replace(shape=Shape.DOUBTFUL)  # such as the last message of a queue
    if is_notable or (is_the_users and found.shape is Shape.DOUBTFUL):
        is_by_chance = growth.root.is_rebound and found.shape is Shape.DOUBTFUL  # each run makes it afresh
        return replace(growth, trend=found._replace(shape=Shape.FLAT)) if is_by_chance else growth
    # One small step is worth more runs only in the user's own container, or until we have seen a flat stretch.
    # After the usual runs, which have three snapshots, the flat stretch before it will do.
    is_latest = len(growth.points) != 3 and growth.points[-1][1] > growth.points[-2][1]
    is_latest &= len(growth.points) > 2 or growth.count >= 1
    is_one_step = found.rises < 2 and not is_latest
    could_go_on = is_the_users or not (is_one_step or found.shape is Shape.PLATEAU or growth.manner == "larger")
    could_go_on |= found.shape is Shape.DOUBTFUL and not is_one_step
    return replace(growth, trend=found._replace(shape=Shape.FLAT) if could_go_on and not found.is_settled else Trend())
