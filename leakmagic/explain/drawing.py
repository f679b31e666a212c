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
_LOOKALIKES = 3
# Each fold that opens costs a layout.
_MOST_FOLDS, _MOST_MEMBERS = 6, 31
_TELLING_SHARE = 0.02


Stop = tuple[str, int | None, Box]
"""An arrow's label, and the node and the box that it leads to."""


class _Group(NamedTuple):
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
    total = [f"together they hold {spell_bytes(weight)}"] * (weight >= SHOWN_BYTES)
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
        self._folded: dict[int, _Group] = {}  # each box that stands for many, and those
        self._folds: list[Fold] = []
        self.is_a_chain = False
        """Whether what repeats is the growth itself."""

    def add(self, box: Box, source: int | None = None, text: str = "", grows: bool = False) -> int:
        self._boxes.append(box)
        if source is not None:
            self.connect(source, len(self._boxes) - 1, text, grows)
        return len(self._boxes) - 1

    def add_object(self, node: int, box: Box, source: int | None = None, text: str = "", grows: bool = False) -> int:
        """One box for each object, however many paths lead through it."""
        if node not in self._drawn:
            self._drawn[node] = self.add(box)
        if source is not None and Arrow(source, self._drawn[node], text, grows) not in self._arrows:
            self.connect(source, self._drawn[node], text, grows)
        return self._drawn[node]

    def connect(self, source: int, target: int, text: str, grows: bool = False) -> None:
        self._arrows.append(Arrow(source, target, text, grows))

    def add_line(self, stops: Sequence[Stop], source: int | None, grows: bool = False) -> int | None:
        """Labels, objects and boxes in a row. A long row keeps its ends. Returns the last box."""
        keep = _LONGEST_LINE // 2
        for index, (text, node, box) in enumerate(stops):
            if len(stops) <= _LONGEST_LINE or index < keep or index >= len(stops) - keep:
                source = self.add(box, source, text, grows)
            elif index == keep:
                source = self.add(Box("repeat", plural(len(stops) - 2 * keep, "more step")), source, text, grows)
            assert source is not None
            self._drawn[node] = source
        self._essential = len(self._boxes)
        return source

    def mark_growing(self, text: str) -> None:
        """Say of the last box that it grows, and stress the arrow to it."""
        self._boxes[-1] = replace(self._boxes[-1], details=(*self._boxes[-1].details, text))
        self._arrows[-1:] = [replace(arrow, grows=True) for arrow in self._arrows[-1:]]

    def stops(self, branches: Sequence[Branch]) -> list[Stop]:
        return [
            (label(branch.step), branch.node, self._names.describe(branch.node, branch.size)) for branch in branches
        ]

    def add_tree(self, root: Branch) -> None:
        """Hang the rest of a tree from those of its branches that are drawn. This ends the drawing."""
        one_period = root.weight - sum(c.weight for branch in root.visible() for c in branch.children if c.repeats)
        self._least_telling, self._omitted = _TELLING_SHARE * one_period, root.objects - 1
        self._hang(list(self._groups(root, 1)), _MOST_BOXES)
        heaviest = sorted(self._folded, key=lambda box: (box >= self._telling, -self._folded[box].weight))
        self._folds = [self._open(box, self._folded[box]) for box in heaviest[:_MOST_FOLDS]]

    def _hang(self, groups: list[_Group], most: int) -> None:
        """Draws the groups and what is below them, the heaviest first, until there are `most` boxes."""
        pending: list[tuple[float, int, _Group]] = []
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

    def _groups(self, branch: Branch, times: float) -> Iterator[_Group]:
        """The branches that hang from a branch's box, with those that are alike together."""
        source = self._drawn[branch.node]
        alike: dict[object, list[Branch]] = defaultdict(list)
        children = list(branch.children)
        for child in children:
            box = self._drawn.get(child.node)
            if box == source:  # one box stands for the middle of a long line
                self._omitted -= 1
                children += child.children
            elif child.repeats or (box is not None and self._boxes[box].kind == "repeat"):
                yield _Group([child], source, times)
            elif box is not None or self._is_worth_a_box(child):
                alike[self._names.name(child.node), child.size].append(child)
        for members in alike.values():
            members.sort(key=lambda member: (member.node not in self._drawn, -member.weight))
            is_folded = len(members) >= _LOOKALIKES and members[1].node not in self._drawn
            yield from (_Group(some, source, times) for some in ([members] if is_folded else ([m] for m in members)))

    def _is_worth_a_box(self, branch: Branch) -> bool:
        is_telling = branch.family in (Family.NODE, Family.TENSOR, Family.ARRAY, Family.FUNCTION, Family.METHOD)
        is_named = branch.step is not None and branch.step.via is Via.CLOSURE
        return is_telling or is_named or branch.weight >= SHOWN_BYTES

    def _add_group(self, group: _Group) -> list[_Group]:
        """Gives the groups below it."""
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
        title = f"{name if first.period == 1 else 'the same again'} × {first.repeats:,}"
        origin = "from earlier runs" if self.is_a_chain else plural(first.objects, "object")
        return Box("repeat", title, (origin, spell_bytes(first.weight)))

    def _open(self, at: int, group: _Group) -> Fold:
        """The other members of a group, or more of a chain."""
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
        """Each with the way to its largest object, which keeps them close together."""
        for member in members[:_MOST_MEMBERS]:
            below = spine(member)[len(member.lineage()) :]
            stops = [(label(member.step), member.node, self._weighed_box(member)), *self.stops(below)]
            self.add_line(stops, source)
            self._omitted += member.objects - len(stops)
        if rest := members[_MOST_MEMBERS:]:
            self.add(Box("repeat", f"{len(rest):,} more", (spell_bytes(sum(one.weight for one in rest)),)), source)
        self._telling = len(self._boxes)

    def _weighed_box(self, branch: Branch) -> Box:
        box = self._names.describe(branch.node, branch.size)
        holds = [f"holds {spell_bytes(branch.weight)}"] * (branch.weight - branch.size >= SHOWN_BYTES)
        return replace(box, details=(*box.details, *holds))

    def graph(self, is_ring: bool = False) -> Graph:
        boxes, arrows, omitted = tuple(self._boxes), tuple(self._arrows), max(0, self._omitted)
        return Graph(boxes, arrows, self._essential, self._telling, omitted, is_ring, tuple(self._folds))

    def whole(self) -> Graph:
        """For a diagram of which no part may be left out."""
        return Graph(tuple(self._boxes), tuple(self._arrows), len(self._boxes))

    def rows(self, branches: Sequence[Branch]) -> list[ChainRow]:
        """A graph takes one row, however many of its nodes are on the way."""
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
