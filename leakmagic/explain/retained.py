"""What one object retains, as a tree with named branches and their weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from leakmagic.explain.labels import NOTABLE_BYTES
from leakmagic.heap.interpreter import referents
from leakmagic.heap.links import OWN_DICT, Link, Step, Via, links
from leakmagic.heap.reader import Family, Reader
from leakmagic.measure.scale import Scale

_MOST_BRANCHES = 100_000
_LONGEST_PERIOD = 24
_FEWEST_REPEATS = 4


@dataclass(eq=False)
class Branch:
    obj: Any
    step: Step | None
    """From the parent."""
    size: int
    parent: "Branch | None" = None
    children: list["Branch"] = field(default_factory=list)
    """The heaviest first."""
    weight: int = 0
    objects: int = 0
    nodes: int = 0
    """These three include all that hangs below."""
    repeats: int = 0
    """Set where a pattern above goes on repeating: this branch stands for that many more of it."""
    period: int = 0

    def lineage(self) -> list["Branch"]:
        """From the root to here."""
        line: list[Branch] = [self]
        while line[-1].parent is not None:
            line.append(line[-1].parent)
        return line[::-1]

    def visible(self) -> Iterator["Branch"]:
        """This branch and those below it, nearest first, without what repeats."""
        level = [self]
        while level:
            yield from level
            level = [child for branch in level for child in branch.children if not child.repeats]


def named_edges(reader: Reader, obj: Any) -> Iterator[Link]:
    """`links`, and those of the autograd graph."""
    for name, child in reader.graph_edges(obj):
        yield (
            Step(Via.SAVED, name.removeprefix("saved_")) if name.startswith("saved_") else Step(Via.ATTRIBUTE, name),
            child,
        )
    if reader.family(obj) is not Family.NODE or referents(obj):  # only a custom Function's has more
        yield from links(reader, obj)


def grow(scale: Scale, start: Any) -> Branch:
    """`scale` must have weighed `start`. Each object hangs from the nearest one that holds it."""
    root = Branch(start, None, scale.sizes.get(id(start), 0))
    branches, seen = [root], {id(start)}
    for branch in branches:
        if len(branches) >= _MOST_BRANCHES:
            break
        for step, child in named_edges(scale.reader, branch.obj):
            if id(child) in scale.sizes and id(child) not in seen:
                seen.add(id(child))
                if step == OWN_DICT and branch.children:  # its entries are there already, as attributes
                    branch.weight += scale.sizes[id(child)]
                else:
                    branch.children.append(Branch(child, step, scale.sizes[id(child)], branch))
        branches += branch.children
    for branch in reversed(branches):
        branch.children.sort(key=lambda child: -child.weight)
        branch.weight += branch.size + sum(child.weight for child in branch.children)
        branch.objects = 1 + sum(child.objects for child in branch.children)
        branch.nodes = (scale.reader.family(branch.obj) is Family.NODE) + sum(child.nodes for child in branch.children)
    _fold_repeats(scale.reader, root)
    return root


def dismantle(root: Branch) -> None:
    """A tree is a cycle, which would keep its objects alive until the next collection."""
    branches = [root]
    for branch in branches:
        branches += branch.children
        branch.children, branch.parent, branch.obj = [], None, None


def _fold_repeats(reader: Reader, root: Branch) -> None:
    """Find the first stretch of the heaviest line that keeps repeating, as a chain of sums or of layers does."""
    line = [root]
    while line[-1].children:
        line.append(line[-1].children[0])
    names = [reader.kind(branch.obj).name for branch in line]
    for start in range(min(len(line), _LONGEST_PERIOD)):
        for period in range(1, _LONGEST_PERIOD):
            end = start + period
            while end < len(names) and names[end] == names[end - period]:
                end += 1
            if (repeats := (end - start) // period) >= _FEWEST_REPEATS:
                line[start + period].repeats, line[start + period].period = repeats - 1, period
                return


def spine(reader: Reader, root: Branch) -> list[Branch]:
    """The way to the largest object or, if all are small, to the first node or function."""
    visible = list(root.visible())
    largest = max(visible, key=lambda branch: branch.size)
    if largest.size >= NOTABLE_BYTES and (largest is not root or largest.size >= root.weight / 2):
        return largest.lineage()
    telling = (Family.NODE, Family.FUNCTION, Family.METHOD, Family.FRAME)
    return next((branch for branch in visible if reader.family(branch.obj) in telling), root).lineage()
