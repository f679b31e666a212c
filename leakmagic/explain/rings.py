"""Explains a ring of references, from the object on it that the user knows best."""

import enum
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from leakmagic.blame.bytecode import Pattern
from leakmagic.explain.drawing import Drawing
from leakmagic.explain.facts import Facts
from leakmagic.explain.tree import Tree, spine
from leakmagic.heap.graph import search, trail
from leakmagic.heap.kinds import Family, Trait
from leakmagic.heap.labels import one_line
from leakmagic.heap.links import Step, Via
from leakmagic.heap.names import Names
from leakmagic.heap.paths import join_path, label, spell_step
from leakmagic.heap.reach import origins, rings
from leakmagic.heap.region import Region
from leakmagic.report import ChainRow


class _Familiarity(enum.IntEnum):
    """How well the user knows an object, the best known first. A ring is spelled from its best known object."""

    USERS_OBJECT = enum.auto()
    USERS_FUNCTION = enum.auto()
    CLASS = enum.auto()
    LIBRARY_OBJECT = enum.auto()
    TENSOR = enum.auto()
    LIBRARY_FUNCTION = enum.auto()
    BUILT_IN = enum.auto()


def _familiarity(names: Names, node: int) -> _Familiarity:
    family = names.snapshot.family(node)
    if family in (Family.FUNCTION, Family.FRAME):
        return _Familiarity.USERS_FUNCTION if names.is_users(node) else _Familiarity.LIBRARY_FUNCTION
    if family is Family.CLASS:
        return _Familiarity.CLASS
    if family is not Family.METHOD and names.is_users(node):
        return _Familiarity.USERS_OBJECT
    if family is Family.TENSOR:
        return _Familiarity.TENSOR
    if names.is_built_in(node) or family in (Family.NODE, Family.ARRAY):
        return _Familiarity.BUILT_IN
    return _Familiarity.LIBRARY_OBJECT


def shortest_ring(names: Names, region: Region, component: Sequence[int]) -> list[tuple[int, Step]]:
    """Return a ring's nodes, each with its step to the next, or [] if there is none.

    `component` has positions in the region.
    """
    start = min(component, key=lambda at: _familiarity(names, int(region.nodes[at])))
    before = search(region.edges, [start])
    last = next((at for at in before if start in region.edges[at]), None)
    if last is None:
        return []
    nodes = region.nodes[[*trail(before, last), start]].tolist()
    steps, reached = zip(*names.steps_along(nodes), strict=True)
    return list(zip([nodes[0], *reached], steps, strict=False))


def describe_ring(names: Names, region: Region, ring: list[tuple[int, Step]], is_garbage: bool) -> Facts:
    """Return the facts of a ring, as `shortest_ring` gives it."""
    nodes, steps = [node for node, _ in ring], [step for _, step in ring]
    drawing, name = Drawing(names), names.name(nodes[0])
    facts = Facts("ring", join_path([name, *(_spell_in_ring(names, *link) for link in ring), f" → {name}"]), name)

    # The ring as the first branches of a tree, so that what hangs from it can be drawn around it.
    reached = region.from_node(nodes[0])
    builder = Tree(names, reached)
    tree = builder.grow(nodes[0])
    line = spine(tree)
    on_ring = [builder.branch(node, step) for node, step in zip(nodes, [None, *steps], strict=False)]
    for parent, branch in pairwise(on_ring):
        branch.parent, branch.nodes = parent, tree.nodes
    facts.note_contents(names, on_ring)
    facts.steps, facts.pinned, facts.stored_classes = tuple(steps), None, names.classes(nodes)
    facts.ring_modules = names.modules(nodes)
    facts.is_in_library = _familiarity(names, nodes[0]) is _Familiarity.LIBRARY_OBJECT
    if steps[-1].via is Via.CLOSURE and not facts.captured:
        facts.function, facts.captured = names.name(nodes[-1]), steps[-1].key
    facts.share = _share_freed(reached, nodes, steps, is_garbage)
    if names.snapshot.family(nodes[0]) is Family.TENSOR:
        facts.first_on_ring = names.spell(nodes[0])
    facts.patterns = [pattern for link in ring for pattern in reference_patterns(names, *link)]
    if in_graph := [branch.node for branch in on_ring if branch.family is Family.NODE]:
        facts.newest_node = max(names.node_number(node) or 0 for node in in_graph)
        facts.has_pack_hook = any(Trait.PACK_HOOK in names.traits(node) for node in in_graph)

    last = drawing.add_line(drawing.hops(on_ring), None, grows=True)
    assert last is not None
    drawing.connect(last, 0, label(steps[-1]), grows=True)
    drawing.add_tree(tree)
    facts.graph = drawing.graph(is_ring=True)
    first = ChainRow(name, one_line(names.describe(nodes[0], on_ring[0].size)))
    facts.chain = [first, *drawing.rows(on_ring[1:]), ChainRow(label(steps[-1]) or "→", f"{name} again", grows=True)]
    facts.handles = names.handles([(label(branch.step) or name, branch.node) for branch in on_ring])
    if line[-1].node not in nodes and line[-1].family in (Family.TENSOR, Family.ARRAY, Family.BUFFER):
        way = join_path([name, *(spell_step(branch.step) for branch in line[1:] if branch.step)])
        facts.remarks.append(f"it keeps {one_line(names.describe(line[-1].node, line[-1].size))}, at {way}")
    return facts


def _share_freed(region: Region, nodes: Sequence[int], steps: Sequence[Step], is_garbage: bool) -> float:
    """Return the share of the region that is freed by cutting the reference that the advice would name."""

    def urgency(at: int) -> tuple[int, ...]:
        via, key = steps[at]
        return key == "grad", str(key).endswith("_hooks"), via is Via.CLOSURE, via in (Via.SAVED, Via.LOCAL), at

    at = max(range(len(steps)), key=urgency)
    start, end = (region.position(node) for node in (nodes[at], nodes[(at + 1) % len(nodes)]))
    last = next(
        position for position in search(region.edges, [start]) if end in region.edges[position]
    )  # such as a dict or a cell
    return _share_unlinked(region, last, end, is_garbage)


def _share_unlinked(region: Region, source: int, target: int, is_garbage: bool) -> float:
    """Return the share of a region that no ring holds, once the edges like `source` → `target` are cut."""
    count, kinds, sizes = len(region.nodes), region.rows["kind"], region.rows["size"]
    sources, targets = region.inner_edges
    numbers = rings(count, sources, targets)
    is_on_ring = (numbers[sources] == numbers[targets]) & (numbers[sources] >= 0)
    is_cut = is_on_ring & (kinds[sources] == kinds[source])
    is_cut &= kinds[targets] == kinds[target]
    numbers = rings(count, sources[is_on_ring & ~is_cut], targets[is_on_ring & ~is_cut])
    # Of what the collector could not free, it will take the rings that it can see.
    lasting = numbers if is_garbage else numbers[region.are(Family.NODE, Family.TENSOR, Family.ARRAY)]
    left = np.flatnonzero((numbers >= 0) & np.isin(numbers, lasting))
    return float(sizes[origins(count, sources[~is_cut], targets[~is_cut], left) < 0].sum() / max(1, sizes.sum()))


def _spell_in_ring(names: Names, node: int, step: Step) -> str:
    """Return a step as text. Autograd nodes are named, since `next_functions[0][0]` tells nobody where they are."""
    if names.snapshot.family(node) is not Family.NODE:
        return spell_step(step)
    is_input = step.via is Via.ATTRIBUTE and step.key.startswith("next_functions")
    packed = " (by saved_tensors_hooks)" if step.via is Via.SAVED and Trait.PACK_HOOK in names.traits(node) else ""
    return f" → {names.name(node)}" + ("" if is_input else spell_step(step)) + packed


def reference_patterns(names: Names, node: int, step: Step) -> Iterator[Pattern]:
    """Yield bytecode patterns of the line that makes this reference."""
    family = names.snapshot.family(node)
    if family is Family.FUNCTION and (code := names.code(node)):
        yield Pattern("LOAD_CONST", code)
    elif step.via is Via.LOCAL:
        yield Pattern("STORE_", step.key, within=names.code(node))
    elif step.via is Via.KEY and type(step.key) is str:
        yield Pattern("LOAD_CONST", step.key, then="STORE_SUBSCR")
    elif step.via is Via.ATTRIBUTE and (family is not Family.TENSOR or names.has_attribute(node, step.key)):
        yield Pattern("STORE_ATTR", step.key, library_files=names.class_files(node))
