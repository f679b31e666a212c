"""Explains memory that no name reaches: garbage, rings that the collector cannot free, hooks and lost references."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from leakmagic.blame.bytecode import Pattern
from leakmagic.explain.drawing import Drawing
from leakmagic.explain.facts import Facts
from leakmagic.explain.rings import describe_ring, reference_patterns, shortest_ring
from leakmagic.explain.tree import NEARLY_AS_HEAVY, Branch, Tree, spine
from leakmagic.heap.graph import components
from leakmagic.heap.kinds import Family, Trait
from leakmagic.heap.links import Via
from leakmagic.heap.names import Names
from leakmagic.heap.paths import join_path, label, spell_step
from leakmagic.heap.region import Region
from leakmagic.report import Box, ChainRow

_MOST_OF_IT = 0.7
"""If the objects that are described are less than this share of the memory, a remark says so."""
_MOST_COMPARED = 100
"""The example is chosen among this many of the latest."""


@dataclass
class _Alike:
    """Components that look alike, and that none of the other objects holds."""

    examples: list[list[int]] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)


def describe_unnamed(names: Names, region: Region, is_garbage: bool) -> Facts:
    """Return the facts of a region that no name reaches, going by the heaviest sort of object in it."""
    sorts = _sorts(region)
    if not is_garbage:  # a leak leaves one each run, or one long chain
        sorts = [sort for sort in sorts if len(sort.examples) > 1] or sorts
    if not sorts:
        return Facts("unknown")
    sort = max(sorts, key=lambda alike: sum(alike.weights))
    least = NEARLY_AS_HEAVY * max(sort.weights)
    heaviest = [example for example, weight in zip(sort.examples, sort.weights, strict=True) if weight >= least]
    # Only for an autograd node of a measured run can we tell the line.
    in_graph = region.are(Family.NODE)
    component = max(
        heaviest[-_MOST_COMPARED:],
        key=lambda example: next((names.node_number(region.nodes[at]) or 0 for at in example if in_graph[at]), 0),
    )
    # The collector would have freed a ring that it can see, so something outside holds such a one.
    may_be_ring = is_garbage or region.are(Family.NODE, Family.TENSOR, Family.ARRAY)[component].any()
    if may_be_ring and (ring := shortest_ring(names, region, component)):
        facts = describe_ring(names, region, ring, is_garbage)
    else:
        facts = _describe_lost(names, region, int(region.nodes[min(component)]))
    share = sum(sort.weights) / max(1, sum(sum(other.weights) for other in sorts))
    facts.share = share if facts.share is None else share * facts.share
    if share < _MOST_OF_IT:
        facts.remarks.append(f"objects like this are {share:.0%} of the memory; the rest is in others with no name")
    return facts


def _sorts(region: Region) -> list[_Alike]:
    """Return the region's topmost components, grouped by what they look like."""
    edges = [region.edges[at] for at in range(len(region.nodes))]
    component, kinds, sizes = components(edges), region.rows["kind"].tolist(), region.rows["size"].tolist()
    held = {component[child] for at, row in enumerate(edges) for child in row if component[child] != component[at]}
    sources: dict[int, list[int]] = defaultdict(list)
    for at, number in enumerate(component):
        if number not in held:
            sources[number].append(at)

    sorts: dict[object, _Alike] = defaultdict(_Alike)
    seen: set[int] = set()
    for source in sources.values():
        reached = source[:]
        seen.update(source)
        for at in reached:
            fresh = set(edges[at]) - seen
            seen |= fresh
            reached += fresh
        sort = sorts[region.rows["signature"][source[0]] if len(source) == 1 else frozenset(kinds[at] for at in source)]
        sort.examples.append(source)
        sort.weights.append(sum(sizes[at] for at in reached))
    return list(sorts.values())


def _describe_lost(names: Names, region: Region, node: int) -> Facts:
    """Return the facts of an object that only C code holds, or of an autograd hook that holds its own graph."""
    drawing = Drawing(names)
    reached = region.from_node(node)
    tree = start = Tree(names, reached).grow(node)
    line = spine(tree)
    graphs = [branch for branch in tree.visible() if branch.family is Family.NODE]
    if graphs and Trait.HOOK_TABLE in names.traits(node):
        line = graphs[0].lineage()[1:]
        start = line[0]
        start.step = None
        holder = f"autograd hook {names.name(start.node)}"
        facts = Facts("hook", join_path([holder, *_spelled(names, line)]), holder)
        origin = Box("name", "an autograd node's hooks", ("held from C++",))
    else:
        facts = Facts("lost", may_be_saved=Trait.MAY_BE_SAVED in names.traits(node))
        origin = Box("native", "no Python object holds it", ("C code has a reference",))
        if (owner := names.find_untraversed_c_owner(node, reached.nodes)) is not None:
            facts.hiding, facts.library = names.name(owner), names.library(owner)
            origin = Box("native", f"the {facts.hiding} below", ("refers back to it, unseen by the collector",))
    facts.note_contents(names, line)
    facts.patterns = list(_hook_patterns(names, line) if facts.manner == "hook" else _making_patterns(names, line[0]))
    source = drawing.add_line(drawing.hops(line[:1]), drawing.add(origin), grows=True)
    last = drawing.add_line(drawing.hops(line[1:]), source)
    if facts.manner == "hook" and last is not None:
        drawing.connect(last, 0, "its graph has the hook", grows=True)
    drawing.add_tree(start)
    facts.graph = drawing.graph()
    facts.chain = [ChainRow(origin.title, origin.details[0], grows=True), *drawing.rows(line)]
    facts.handles = names.handles([(label(branch.step) or facts.stored, branch.node) for branch in line])
    return facts


def _spelled(names: Names, line: Sequence[Branch]) -> Iterator[str]:
    """Yield the steps of a hook's path, naming the classes of the instances that it captures."""
    for branch in line[1:]:
        assert branch.step
        is_instance = branch.step.via is Via.CLOSURE or branch.step.key == "__self__"
        shows_class = is_instance and branch.family is Family.OTHER
        yield spell_step(branch.step) + (f" → {names.name(branch.node)}" if shows_class else "")


def _hook_patterns(names: Names, line: Sequence[Branch]) -> Iterator[Pattern]:
    """Yield bytecode patterns of the line that makes the hook or registers it."""
    for branch in line[1:]:
        if branch.parent and branch.step:
            yield from reference_patterns(names, branch.parent.node, branch.step)
    if (code := names.code(line[0].node)) and names.is_users(line[0].node):
        yield Pattern("LOAD_", code.co_name, beside="CALL")


def _making_patterns(names: Names, branch: Branch) -> Iterator[Pattern]:
    """Yield bytecode patterns of the line that makes a lost object."""
    code = names.code(branch.node)
    if code and branch.family is Family.FUNCTION:
        yield Pattern("LOAD_CONST", code)
    elif code and branch.family is Family.METHOD:
        yield Pattern("LOAD_ATTR", code.co_name, beside="CALL")
    elif names.is_users(branch.node):
        yield Pattern("LOAD_", names.name(branch.node), beside="CALL")
