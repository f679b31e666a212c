"""Explains growth that has a holder with a path."""

from collections.abc import Collection, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from leakmagic.blame.lines import Blamed
from leakmagic.detect.growth import Growth
from leakmagic.explain.axis import Sizes, grown_axis
from leakmagic.explain.drawing import Drawing, Hop
from leakmagic.explain.facts import CauseManner, Facts
from leakmagic.explain.tree import NEARLY_AS_HEAVY, Branch, Tree, spine
from leakmagic.heap.graph import Integers
from leakmagic.heap.kinds import Family
from leakmagic.heap.labels import one_line
from leakmagic.heap.links import OWN_DICT, Step, Via
from leakmagic.heap.names import LAST_ENTRIES, Entry, Names, Route
from leakmagic.heap.paths import Path, common_path, join_path, label, spell_step
from leakmagic.heap.region import Region
from leakmagic.heap.roots import Tier
from leakmagic.report import Box, ChainRow
from leakmagic.units import spell_rate

_MOST_ROUTES = 6
"""The common path of many holders is taken from this many of them."""
_TYPICAL = 0.6
"""The example of what a container keeps must weigh at least this share of the mean growth per entry."""
_PATH_STEPS = 4
"""A finding's path goes at most this far below the holder."""
_MOST_COUNTED, _MOST_CLASSES = 10_000, 4
"""The remark on a container of mixed entries counts so many of them, and names so many classes."""


class Holder(NamedTuple):
    """The objects that grew, among all those that have a growth's signatures."""

    route: Route
    """The route to the one object that is shown."""
    path: Path
    """The path that all of them share."""
    number: int
    """How many they are."""


def locate(names: Names, region: Region, earlier: Integers | None) -> Holder:
    """Return which of the region's holders grew. `earlier` has what the same holders weighed some runs ago."""
    members, weights = region.members, region.member_weights()
    if earlier is not None and len(earlier) == len(weights):
        # If some weigh less, they have changed places, and one that has grown is one with a new weight.
        has_grown = weights > earlier if (weights >= earlier).all() else ~np.isin(weights, earlier)
        if has_grown.any():
            members, weights = members[has_grown], weights[has_grown]
    spread = members[np.linspace(0, len(members) - 1, min(len(members), _MOST_ROUTES)).astype(int)]
    routes = [names.route(node) for node in dict.fromkeys([int(members[weights.argmax()]), *spread.tolist()])]
    return Holder(routes[0], common_path([route.path for route in routes]), len(members))


def _as_traced(names: Names, holder: Holder, growth: Growth, blamed: Blamed) -> tuple[Path, CauseManner]:
    """Return the holder's path and its manner of growth, corrected by what the traced run saw.

    If that run replaced an object on the path, then either the object moved, or its successor took over.
    """
    path, nodes = holder.path, holder.route.nodes
    if path.root != holder.route.path.root:
        return path, "scattered"
    lineage = names.snapshot.lineage(nodes[-1])
    if blamed.replaced is None or blamed.replaced >= len(lineage):
        return path, growth.manner
    taken = min(len(path.steps), sum(node < lineage[blamed.replaced] for node in nodes))
    if blamed.is_in_place:
        if taken and path.steps[taken - 1].via in (Via.INDEX, Via.KEY):  # its index or key changes
            path = path._replace(steps=(*path.steps[: taken - 1], Step(Via.MEMBER), *path.steps[taken:]))
        return path, growth.manner
    if taken == len(path.steps) and growth.manner == "entries" and names.snapshot.family(nodes[-1]) is not Family.TUPLE:
        return path, "entries"
    is_chain = growth.manner == "structure" and growth.is_recursive
    return path._replace(steps=path.steps[:taken]), "chain" if is_chain else "larger"


def _example(names: Names, region: Region, container: int, growth: Growth) -> Entry | None:
    """Return the container's latest entry that is typical of the growth."""
    children = region.children[region.position(container)]
    weighed = (
        (entry, entry.size if entry.node is None else int(region.weights[region.position(entry.node)]))
        for entry in names.entries(container, region.nodes[children])
    )
    latest = list(islice(weighed, LAST_ENTRIES))
    typical = _TYPICAL * growth.bytes_per_run / growth.count if growth.count > 0 else 0
    least = NEARLY_AS_HEAVY * max((weight for _, weight in latest), default=0)
    candidates = chain(latest, weighed if typical <= region.weights[children].max(initial=0) else ())
    found = next((entry for entry, weight in candidates if weight >= max(least, typical)), None)
    return found or next((entry for entry, weight in latest if weight >= least), None)


def describe_holder(
    names: Names,
    region: Region,
    holder: Holder,
    growth: Growth,
    blamed: Blamed,
    shapes: Collection[Sizes],
    run_noun: str,
) -> Facts:
    """Return the facts of a growth that has a holder. `shapes` are those that its tensors had some runs ago."""
    path, manner = _as_traced(names, holder, growth, blamed)
    route, target = holder.route, holder.route.nodes[-1]
    facts = _holder_facts(names, route, path, manner)
    entry = _example(names, region, target, growth) if growth.manner == "entries" and manner != "larger" else None
    kept = target if entry is None else entry.node
    tree = None if kept is None else Tree(names, region).grow(kept)
    line = spine(tree) if tree else []
    if tree:
        tree.step = entry.step if entry else None
        facts.note_contents(names, line)
        if entry or (growth.nodes and tree.family is Family.TENSOR):
            facts.kept, facts.has_entry = tree, entry is not None
        if manner == "larger":
            facts.latest = _latest_part(names, route, shapes)
    is_whole = len(path.steps) == len(route.path.steps)
    facts.below = route.path.steps[len(path.steps) :]
    facts.is_in_tuple = len(facts.below) == 1 and _has_only_tensors(names, route.nodes[-2])
    if entry:
        facts.stored, facts.is_appended = entry.name, entry.step == Step(Via.INDEX, -1)
    elif not is_whole and not growth.nodes:
        facts.families = ()
    if manner == "structure" and not growth.nodes:
        gained = region.nodes[region.rows["signature"] == growth.gained]
        is_own_class = not len(gained) or not names.is_built_in(target)
        facts.stored = names.name(target if is_own_class else int(gained[0]))
    elif is_whole:
        steps = [entry.step] if entry and not tree else _telling_steps(line)
        facts.path = join_path([facts.path, *map(spell_step, steps)])
    _draw(facts, names, region, holder._replace(path=path if is_whole else route.path), growth, entry, line, run_noun)
    return facts


def _has_only_tensors(names: Names, node: int) -> bool:
    """Return whether the node is a plain tuple of tensors."""
    snapshot = names.snapshot
    if snapshot.family(node) is not Family.TUPLE or not names.is_built_in(node):
        return False
    entries = list(names.entries(node, np.flatnonzero(snapshot.nodes["parent"] == node)))
    is_all = len(entries) == snapshot.nodes["length"][node]
    return is_all and all(entry.name == "Tensor" for entry in entries)


def _latest_part(names: Names, route: Route, earlier: Collection[Sizes]) -> str:
    """Return source code for the newest part of a growing tensor or array, or "" if we cannot write it."""
    node, path = route.nodes[-1], names.as_written(route, route.path)
    family = names.snapshot.family(node)
    axis = grown_axis(names.shape(node), earlier) if family in (Family.TENSOR, Family.ARRAY) else None
    spelled = path.spell()
    # A library's private array, such as a frame's block, is not the user's to slice.
    if axis is None or "→" in spelled or ("._" in spelled and not names.is_users(route.nodes[0])):
        return ""
    copy = "clone" if family is Family.TENSOR else "copy"
    return f"{spelled}[{':, ' * axis}-n:].{copy}()"


def _holder_facts(names: Names, route: Route, path: Path, manner: CauseManner) -> Facts:
    """Return the facts that follow from the holder's path alone."""
    steps = list(path.steps)
    tier = names.snapshot.roots[names.snapshot.lineage(route.nodes[0])[0]].tier
    while steps and (steps[-1].via is Via.UNNAMED or steps[-1] == OWN_DICT) and tier is not Tier.UNNAMED:
        steps.pop()
    return Facts(
        manner,
        path.spell(),
        Path(path.root, tuple(steps)).spell(),
        name=names.as_written(route, Path(path.root, tuple(steps))),
        holder_name=str(steps[-1].key) if steps else path.root,
        holder_steps=tuple(steps),
        holder_classes=names.classes(route.nodes),
        is_in_library=not route.is_users,
        is_in_history=tier is Tier.HISTORY or (tier is Tier.SHOWN and path.root != "_"),
        is_held_from_c=tier is Tier.UNNAMED and not route.is_users,
    )


def _draw(
    facts: Facts,
    names: Names,
    region: Region,
    holder: Holder,
    growth: Growth,
    entry: Entry | None,
    line: Sequence[Branch],
    run_noun: str,
) -> None:
    """Add the diagram, the rows of the text report and the inspector's handles to `facts`."""
    drawing, target = Drawing(names), holder.route.nodes[-1]
    drawing.is_a_chain = facts.manner in ("chain", "structure")
    segments = [(text, holder.route.nodes[taken]) for text, taken in holder.path.segments()]
    hops: list[Hop] = []
    for text, node in segments:
        weight = line[0].weight if line and node == line[0].node else 0
        hops.append(Hop(text.removeprefix(" → "), node, names.describe(node, weight)))
    description, root = one_line(hops[-1].box), hops[0]
    hops[0] = root._replace(box=Box("name", root.label, (one_line(root.box),)))
    source = drawing.add_line(hops, None)
    below = line if entry else line[1:]
    rows = drawing.rows(below)
    if entry:
        rate = spell_rate(growth.count, names.entry_noun(target), run_noun, growth.trend.period)
        description = f"{names.describe(target).title}, {rate}"
        hop = drawing.hops(line[:1])[0] if line else Hop(label(entry.step), None, Box("object", entry.name))
        source = drawing.add_line([hop._replace(label=f"{hop.label}\n{rate}")], source, grows=True)
        rows = rows or [ChainRow(hop.label, entry.name)]
        facts.remarks += _mixture(names, region, target)
    else:
        ways = {"chain": "holds its last value", "larger": f"larger each {run_noun}"}
        how = ways.get(facts.manner, f"reaches more each {run_noun}")
        description += f", {how}"
        drawing.mark_growing(how)
    if holder.number > 1:
        description += f", over {holder.number:,} of them"
    drawing.add_line(drawing.hops(line[1:]), source)
    if line:
        drawing.add_tree(line[0])
    facts.graph = drawing.graph()
    facts.chain = [ChainRow(holder.path.spell(), description, grows=True), *rows]
    facts.handles = names.handles([*segments, *((label(branch.step), branch.node) for branch in below)])


def _telling_steps(line: Sequence[Branch]) -> list[Step]:
    """Return the steps that a finding's path shows. It ends at the first autograd node: the diagram has the rest."""
    steps = []
    for branch in line[:_PATH_STEPS]:
        if branch.step:
            steps.append(branch.step)
        if branch.family is Family.NODE:
            break
    return steps


def _mixture(names: Names, region: Region, container: int) -> list[str]:
    """Return a remark on the classes of the container's entries, if they are mixed."""
    if names.snapshot.family(container) not in (Family.LIST, Family.DEQUE, Family.SET):
        return []
    counts = names.type_counts(region.nodes[region.children[region.position(container)][:_MOST_COUNTED]], _MOST_CLASSES)
    return ["its entries: " + ", ".join(f"{count:,} {name}" for name, count in counts)] if len(counts) > 1 else []
