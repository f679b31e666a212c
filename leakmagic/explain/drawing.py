"""Builds the plain boxes, arrows and rows of a report from the nodes of a snapshot."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from leakmagic.explain.tree import Branch, spine
from leakmagic.heap.kinds import Family
from leakmagic.heap.labels import SHOWN_BYTES, one_line
from leakmagic.heap.links import Via
from leakmagic.heap.names import Names
from leakmagic.heap.paths import label
from leakmagic.report import Arrow, Box, ChainRow, Fold, Graph
from leakmagic.units import plural, spell_bytes

_MOST_BOXES = 120
_LONGEST_LINE = 9
"""A longer row of boxes keeps only its ends."""
_FEWEST_LOOKALIKES = 3
"""From this many, sibling objects of one class and size share a box."""
_MOST_FOLDS = 6
"""Each fold that can open costs a layout."""
_MOST_MEMBERS = 31
"""The lookalikes that an open fold adds to the one that is drawn already."""
_TELLING_SHARE = 0.02
"""An object with this share of the memory is in the diagram's first view."""


class Hop(NamedTuple):
    """An arrow's label, and the node and the box that it leads to."""

    label: str
    node: int | None
    box: Box


class _Lookalikes(NamedTuple):
    """Branches that one box stands for. Only the first is drawn with what is below it."""

    members: list[Branch]
    source: int
    """The box that they hang from."""
    times: float
    """How often they occur, given the groups above."""

    @property
    def weight(self) -> float:
        return self.times * sum(member.weight for member in self.members)


def _box_of_many(box: Box, members: Sequence[Branch]) -> Box:
    weight = sum(member.weight for member in members)
    total = [f"together they hold {spell_bytes(weight)}"] if weight >= SHOWN_BYTES else []
    return Box(box.kind, f"{box.title} × {len(members):,}", (*box.details, *total, "one of them is drawn"))


class Drawing:
    """One diagram, as it is built."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._boxes: list[Box] = []
        self._arrows: list[Arrow] = []
        self._drawn: dict[int | None, int] = {}  # each drawn node, and its box
        self._essential = self._telling = 0
        self._omitted = 0
        self._least_telling = 0.0
        self._folded: dict[int, _Lookalikes] = {}  # each box that stands for many, and those
        self._folds: list[Fold] = []
        self.is_a_chain = False
        """Whether what repeats is the growth itself."""

    def add(self, box: Box, source: int | None = None, text: str = "", grows: bool = False) -> int:
        """Add a box, with an arrow to it from `source` if that is given. Return its position."""
        self._boxes.append(box)
        if source is not None:
            self.connect(source, len(self._boxes) - 1, text, grows)
        return len(self._boxes) - 1

    def add_object(self, node: int, box: Box, source: int | None = None, text: str = "", grows: bool = False) -> int:
        """Add an object's box as `add` does, unless another path has drawn it already. Return its position."""
        if node not in self._drawn:
            self._drawn[node] = self.add(box)
        if source is not None and Arrow(source, self._drawn[node], text, grows) not in self._arrows:
            self.connect(source, self._drawn[node], text, grows)
        return self._drawn[node]

    def connect(self, source: int, target: int, text: str, grows: bool = False) -> None:
        self._arrows.append(Arrow(source, target, text, grows))

    def add_line(self, hops: Sequence[Hop], source: int | None, grows: bool = False) -> int | None:
        """Add boxes in a row, leaving out the middle of a long one. Return the position of the last."""
        keep = _LONGEST_LINE // 2
        for index, (text, node, box) in enumerate(hops):
            if len(hops) <= _LONGEST_LINE or index < keep or index >= len(hops) - keep:
                source = self.add(box, source, text, grows)
            elif index == keep:
                source = self.add(Box("repeat", plural(len(hops) - 2 * keep, "more step")), source, text, grows)
            assert source is not None
            self._drawn[node] = source
        self._essential = len(self._boxes)
        return source

    def mark_growing(self, text: str) -> None:
        """Add `text` to the last box, and stress the arrow to it."""
        self._boxes[-1] = replace(self._boxes[-1], details=(*self._boxes[-1].details, text))
        self._arrows[-1:] = [replace(arrow, grows=True) for arrow in self._arrows[-1:]]

    def hops(self, branches: Sequence[Branch]) -> list[Hop]:
        """Return a hop to each of the branches."""
        return [
            Hop(label(branch.step), branch.node, self._names.describe(branch.node, branch.size)) for branch in branches
        ]

    def add_tree(self, root: Branch) -> None:
        """Hang the rest of a tree from those of its branches that are drawn. This ends the drawing."""
        repeated = sum(child.weight for branch in root.visible() for child in branch.children if child.repeats)
        one_period = root.weight - repeated
        self._least_telling, self._omitted = _TELLING_SHARE * one_period, root.objects - 1
        self._hang(list(self._groups(root, 1)), _MOST_BOXES)
        heaviest = sorted(self._folded, key=lambda box: (box >= self._telling, -self._folded[box].weight))
        self._folds = [self._open(box, self._folded[box]) for box in heaviest[:_MOST_FOLDS]]

    def _hang(self, groups: list[_Lookalikes], most: int) -> None:
        """Draw the groups and what is below them, the heaviest first, until there are `most` boxes."""
        pending: list[tuple[float, int, _Lookalikes]] = []
        order = count()
        self._telling = len(self._boxes)
        while groups or (pending and len(self._boxes) < most):
            if not groups:
                group = heapq.heappop(pending)[2]
                groups = self._add_group(group)
                size = group.times * sum(member.size for member in group.members)
                if group.members[0].repeats or size >= self._least_telling:
                    self._telling = len(self._boxes)
            elif (group := groups.pop(0)).members[0].node in self._drawn:
                groups += self._add_group(group)
            else:
                heapq.heappush(pending, (-group.weight, next(order), group))

    def _groups(self, branch: Branch, times: float) -> Iterator[_Lookalikes]:
        """Yield the branches that hang from a branch's box, with those that are alike together."""
        source = self._drawn[branch.node]
        alike: dict[object, list[Branch]] = defaultdict(list)
        children = list(branch.children)
        for child in children:
            box = self._drawn.get(child.node)
            if box == source:  # one box stands for the middle of a long line
                self._omitted -= 1
                children += child.children
            elif child.repeats or (box is not None and self._boxes[box].kind == "repeat"):
                yield _Lookalikes([child], source, times)
            elif box is not None or self._is_worth_a_box(child):
                alike[self._names.name(child.node), child.size].append(child)
        for members in alike.values():
            members.sort(key=lambda member: (member.node not in self._drawn, -member.weight))
            if len(members) >= _FEWEST_LOOKALIKES and members[1].node not in self._drawn:
                yield _Lookalikes(members, source, times)
            else:
                yield from (_Lookalikes([member], source, times) for member in members)

    def _is_worth_a_box(self, branch: Branch) -> bool:
        is_telling = branch.family in (Family.NODE, Family.TENSOR, Family.ARRAY, Family.FUNCTION, Family.METHOD)
        is_named = branch.step is not None and branch.step.via is Via.CLOSURE
        return is_telling or is_named or branch.weight >= SHOWN_BYTES

    def _add_group(self, group: _Lookalikes) -> list[_Lookalikes]:
        """Draw the group's box, and return the groups below it."""
        first, *others = group.members
        if first.node not in self._drawn:
            box = self._names.describe(first.node, first.size)
            if first.repeats:
                at = self.add(self._repeat_box(first, box.title), group.source, label(first.step), self.is_a_chain)
                self._folded[at] = group
                self._omitted -= first.objects
                return []
            self._drawn[first.node] = self.add(box, group.source, label(first.step))
        self._omitted -= 1 + sum(member.objects for member in others)
        if others:
            at = self._drawn[first.node]
            self._boxes[at], self._folded[at] = _box_of_many(self._boxes[at], group.members), group
        return list(self._groups(first, group.weight / max(1, first.weight)))

    def _repeat_box(self, first: Branch, name: str) -> Box:
        """Return the box that stands for the rest of a repeating pattern."""
        title = f"{name if first.period == 1 else 'the same again'} × {first.repeats:,}"
        origin = "from earlier runs" if self.is_a_chain else plural(first.objects, "object")
        return Box("repeat", title, (origin, spell_bytes(first.weight)))

    def _open(self, at: int, group: _Lookalikes) -> Fold:
        """Return what a box opens into: the other members of its group, or more of its chain."""
        first, *others = group.members
        inner, start = Drawing(self._names), len(self._boxes)
        inner._boxes, inner._least_telling = list(self._boxes), self._least_telling
        if others:
            inner._add_members(others, group.source)
        else:
            inner._drawn, inner._omitted = {first.node: at}, first.objects - 1
            first.unfold()
            inner._hang(list(inner._groups(first, group.times)), start + _MOST_BOXES)
        arrows = tuple(arrow for arrow in inner._arrows if arrow.target < inner._telling)
        omitted = max(0, inner._omitted) + len(inner._boxes) - inner._telling
        return Fold(at, self._weighed_box(first), tuple(inner._boxes[start : inner._telling]), arrows, omitted)

    def _add_members(self, members: list[Branch], source: int) -> None:
        """Draw each member with only the way to its largest object, which keeps the members close together."""
        for member in members[:_MOST_MEMBERS]:
            below = spine(member)[len(member.lineage()) :]
            hops = [Hop(label(member.step), member.node, self._weighed_box(member)), *self.hops(below)]
            self.add_line(hops, source)
            self._omitted += member.objects - len(hops)
        if rest := members[_MOST_MEMBERS:]:
            self.add(
                Box("repeat", f"{len(rest):,} more", (spell_bytes(sum(member.weight for member in rest)),)), source
            )
        self._telling = len(self._boxes)

    def _weighed_box(self, branch: Branch) -> Box:
        """Return the branch's box, which also says how much the branch holds."""
        box = self._names.describe(branch.node, branch.size)
        if branch.weight - branch.size < SHOWN_BYTES:
            return box
        return replace(box, details=(*box.details, f"holds {spell_bytes(branch.weight)}"))

    def graph(self, is_ring: bool = False) -> Graph:
        """Return the diagram, whose less telling boxes a renderer may leave out."""
        boxes, arrows, omitted = tuple(self._boxes), tuple(self._arrows), max(0, self._omitted)
        return Graph(boxes, arrows, self._essential, self._telling, omitted, is_ring, tuple(self._folds))

    def whole(self) -> Graph:
        """Return the diagram, marked so that no box is left out."""
        return Graph(tuple(self._boxes), tuple(self._arrows), len(self._boxes))

    def rows(self, branches: Sequence[Branch]) -> list[ChainRow]:
        """Return the branches as rows of the text report.

        An autograd graph takes one row, however many nodes it has.
        """
        rows = []
        for branch in branches:
            description = one_line(self._names.describe(branch.node, branch.size))
            parent = branch.parent
            follows_node = parent is not None and parent.family is Family.NODE
            if branch.family is Family.NODE:
                if follows_node:
                    continue
                description += f", {plural(branch.nodes, 'node')}"
            elif follows_node and parent is not None:
                description += f", in {self._names.name(parent.node)}"
            rows.append(ChainRow(label(branch.step) or "→", description))
        if len(rows) > _LONGEST_LINE:
            keep = _LONGEST_LINE // 2
            rows[keep:-keep] = [ChainRow("…", plural(len(rows) - 2 * keep, "more step"))]
        return rows
