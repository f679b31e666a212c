"""What one node retains, as a tree with named branches and their weights. Only what can be drawn is built."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from leakmagic.heap.kinds import Family
from leakmagic.heap.labels import SHOWN_BYTES
from leakmagic.heap.links import Step, Via
from leakmagic.heap.names import Names
from leakmagic.heap.region import Region

NEARLY_AS_HEAVY = 0.9
"""An object is as good an example as the heaviest of its kind if it has this share of that weight."""
_MOST_OPENED, _MOST_CHILDREN = 400, 5_000
"""Naming a branch is slow, so only the heaviest are opened, and only their heaviest children are kept."""
_LONGEST_PERIOD, _FEWEST_REPEATS = 24, 4
"""A pattern of up to so many branches is folded if it comes so many times in a row."""


@dataclass(eq=False)
class Branch:
    """A node, and what hangs from it."""

    node: int
    family: Family
    step: Step | None
    """The reference from the parent to this node."""
    size: int
    """The node's own bytes or, for a tensor, those of its data."""
    parent: "Branch | None" = None
    children: list["Branch"] = field(default_factory=list)
    """The heaviest first."""
    weight: int = 0
    objects: int = 0
    nodes: int = 0
    """The number of autograd nodes. Like `weight` and `objects`, it includes all that hangs below."""
    repeats: int = 0
    """Set where a pattern above goes on repeating: this branch stands for that many more of it."""
    period: int = 0

    def lineage(self) -> list["Branch"]:
        """Return the branches from the root to this one."""
        line: list[Branch] = [self]
        while line[-1].parent is not None:
            line.append(line[-1].parent)
        return line[::-1]

    def unfold(self) -> None:
        """Open a branch that stands for repeats, by moving its mark some periods down."""
        periods, later = min(self.repeats, _LONGEST_PERIOD // self.period), self
        for _ in range(periods * self.period):
            if not later.children:
                break
            later = later.children[0]
        later.repeats, later.period = self.repeats - periods, self.period
        self.repeats = 0

    def visible(self) -> Iterator["Branch"]:
        """Yield this branch and those below it, nearest first, without what repeats."""
        level = [self]
        while level:
            yield from level
            level = [child for branch in level for child in branch.children if not child.repeats]


class Tree:
    """Builds branches from a region."""

    def __init__(self, names: Names, region: Region) -> None:
        self._names, self._region = names, region

    def branch(self, node: int, step: Step | None = None, parent: Branch | None = None) -> Branch:
        """Return a branch for the node, without its children."""
        region, family = self._region, self._names.snapshot.family(node)
        at = region.position(node)
        size = int(region.rows["size"][at])
        storages = self._storages_below(node) if family in (Family.TENSOR, Family.ARRAY) else []
        if storages or family is Family.TENSOR:
            storages += [inner for storage in storages for inner in self._storages_below(storage)]
            size = sum(map(self._names.data_bytes, storages))
        totals = (int(values[at]) for values in (region.weights, region.objects, region.graph_nodes))
        return Branch(node, family, step, size, parent, [], *totals)

    def grow(self, start: int) -> Branch:
        """Return the tree below a node.

        Its heaviest line is opened first, to see if it repeats, and then the rest by weight.
        """
        line = [self.branch(start)]
        while len(line) < (_FEWEST_REPEATS + 2) * _LONGEST_PERIOD and self._open(line[-1]):
            line.append(line[-1].children[0])
        end = self._fold_repeats(line)
        pending = [
            turn
            for at, branch in enumerate(line[: end + _LONGEST_PERIOD])
            for turn in islice(_turns(branch.children, in_copy=at >= end), 1, None)
        ]
        heapq.heapify(pending)
        for _ in range(_MOST_OPENED):
            if not pending:
                break
            is_copy, *_, branch = heapq.heappop(pending)
            for turn in _turns(self._open(branch), is_copy):
                heapq.heappush(pending, turn)
        return line[0]

    def _is_storage(self, node: int) -> bool:
        return self._names.snapshot.family(node) is Family.STORAGE

    def _storages_below(self, node: int) -> list[int]:
        return list(filter(self._is_storage, self._below(node)))

    def _below(self, node: int) -> list[int]:
        region = self._region
        children = region.children[region.position(node)]
        heaviest = (-region.weights[children]).argsort(kind="stable")[:_MOST_CHILDREN]
        return list(region.nodes[children][heaviest].tolist())

    def _open(self, branch: Branch) -> list[Branch]:
        """Set the branch's children and return them.

        An instance's dict and a closure's cells are skipped, as in source.
        """
        children = [child for child in self._below(branch.node) if not self._is_storage(child)]
        steps = self._names.steps_to(branch.node, children) if children else {}
        while tables := [child for child in children if self._names.is_seen_through(child, steps.get(child))]:
            inner = [entry for table in tables for entry in self._below(table)]
            children = [child for child in children if child not in tables] + inner
            steps |= self._names.steps_to(branch.node, inner)
        branch.children = [self.branch(child, steps.get(child, Step(Via.MEMBER)), branch) for child in children]
        branch.children.sort(key=lambda child: -child.weight)
        return branch.children

    def _fold_repeats(self, line: list[Branch]) -> int:
        """Mark the first stretch that keeps repeating, as a chain of sums or of layers does, and return its end."""
        kinds = [self._names.snapshot.nodes["kind"][branch.node] for branch in line]
        for start in range(min(len(line), _LONGEST_PERIOD)):
            for period in range(1, _LONGEST_PERIOD):
                end = start + period
                while end < len(kinds) and kinds[end] == kinds[end - period]:
                    end += 1
                if (repeats := (end - start) // period) >= _FEWEST_REPEATS:
                    marker, second = line[start + period], line[start + 2 * period]
                    is_cut_off = end == len(line) and line[-1].objects > 1
                    marker.repeats = marker.objects // (marker.objects - second.objects) if is_cut_off else repeats - 1
                    marker.period = period
                    return start + period
        return len(line)


def _turns(siblings: list[Branch], in_copy: bool) -> Iterator[tuple[bool, int, int, Branch]]:
    """Yield keys for the order of opening. Copies of a sibling wait, so that one of many heads is seen to its end."""
    seen = set()
    for branch in siblings:
        totals = (branch.family, branch.weight, branch.objects)
        yield in_copy or totals in seen, -branch.weight, branch.node, branch
        seen.add(totals)


def spine(root: Branch) -> list[Branch]:
    """Return the way to the largest object or, if all are small, to the first autograd node or function."""
    visible = list(root.visible())
    largest = max(visible, key=lambda branch: branch.size)
    if largest.size >= SHOWN_BYTES and (largest is not root or largest.size >= root.weight / 2):
        return largest.lineage()
    telling = (Family.NODE, Family.FUNCTION, Family.METHOD, Family.FRAME)
    return next((branch for branch in visible if branch.family in telling), root).lineage()
