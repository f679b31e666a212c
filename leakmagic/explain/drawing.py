"""Builds the plain boxes, arrows and rows of a report from the nodes of a snapshot."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from leakmagic.explain.tree import Branch
from leakmagic.heap.kinds import Family
from leakmagic.heap.labels import SHOWN_BYTES, one_line
from leakmagic.heap.links import Via
from leakmagic.heap.names import Names
from leakmagic.heap.paths import label
from leakmagic.report import Arrow, Box, ChainRow, Graph
from leakmagic.units import plural, spell_bytes

_MOST_BOXES = 120
_LONGEST_LINE = 9
_LOOKALIKES = 3
_TELLING_SHARE = 0.02


Stop = tuple[str, int | None, Box]
"""An arrow's label, and the node and the box that it leads to."""


class Drawing:
    """One diagram, as it is built."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._boxes: list[Box] = []
        self._arrows: list[Arrow] = []
        self._drawn: dict[int | None, int] = {}  # each drawn node, and its box
        self._essential = self._telling = 0
        self._omitted = 0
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
        """Hang the rest of a tree from those of its branches that are drawn, the heaviest first."""
        pending: list[tuple[int, int, list[Branch], int]] = []
        order = count()
        one_period = root.weight - sum(c.weight for branch in root.visible() for c in branch.children if c.repeats)
        self._telling = len(self._boxes)
        opened, self._omitted = [root], root.objects - 1
        while opened or (pending and len(self._boxes) < _MOST_BOXES):
            if not opened:
                *_, group, source = heapq.heappop(pending)
                opened = self._add_group(group, source)
                if group[0].repeats or sum(member.size for member in group) >= _TELLING_SHARE * one_period:
                    self._telling = len(self._boxes)
                continue
            branch = opened.pop()
            for group in self._groups(branch):
                if group[0].node in self._drawn:
                    self._omitted -= 1
                    opened += group
                else:
                    weight = sum(member.weight for member in group)
                    heapq.heappush(pending, (-weight, next(order), group, self._drawn[branch.node]))

    def _groups(self, branch: Branch) -> Iterator[list[Branch]]:
        alike: dict[object, list[Branch]] = defaultdict(list)
        for child in branch.children:
            if child.node in self._drawn or child.repeats or child.family is Family.NODE:
                yield [child]
            elif self._is_worth_a_box(child):
                alike[self._names.name(child.node), child.size].append(child)
        for group in alike.values():
            yield from [group] if len(group) >= _LOOKALIKES else ([member] for member in group)

    def _is_worth_a_box(self, branch: Branch) -> bool:
        is_telling = branch.family in (Family.TENSOR, Family.ARRAY, Family.FUNCTION, Family.METHOD)
        is_named = branch.step is not None and branch.step.via is Via.CLOSURE
        return is_telling or is_named or branch.weight >= SHOWN_BYTES

    def _add_group(self, group: list[Branch], source: int) -> list[Branch]:
        first = group[0]
        box = self._names.describe(first.node, first.size)
        if first.repeats:
            title = f"{box.title} × {first.repeats:,}" if first.period == 1 else f"the same again × {first.repeats:,}"
            details = (
                "from earlier runs" if self.is_a_chain else plural(first.objects, "object"),
                spell_bytes(first.weight),
            )
            self.add(Box("repeat", title, details), source, label(first.step), grows=self.is_a_chain)
            self._omitted -= first.objects
            return []
        if len(group) > 1:
            box = replace(box, title=f"{box.title} × {len(group):,}")
        self._drawn[first.node] = self.add(box, source, label(first.step) + (", …" if len(group) > 1 else ""))
        self._omitted -= len(group)
        return [first]

    def graph(self, is_ring: bool = False) -> Graph:
        return Graph(
            tuple(self._boxes), tuple(self._arrows), self._essential, self._telling, max(0, self._omitted), is_ring
        )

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
