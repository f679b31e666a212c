"""Explains memory that no name reaches: garbage, rings that the collector cannot free, and lost references."""

import gc
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from types import FunctionType
from typing import Any

from leakmagic.explain.clues import Clue
from leakmagic.explain.components import components
from leakmagic.explain.exhibit import Exhibit, class_names
from leakmagic.explain.labels import one_line, short_name
from leakmagic.explain.retained import Branch, dismantle, grow, named_edges, spine
from leakmagic.explain.sketch import Sketch, label
from leakmagic.heap.classes import attributes, class_module, class_name, members, mro
from leakmagic.heap.handle import handles_along
from leakmagic.heap.interpreter import referents
from leakmagic.heap.links import Step, Via
from leakmagic.heap.origin import is_library, is_users_class
from leakmagic.heap.reader import Family, Reader
from leakmagic.heap.route import join_path, spell_step
from leakmagic.measure.census import youngest_addresses
from leakmagic.measure.recorder import GARBAGE
from leakmagic.measure.scale import Scale
from leakmagic.report import Box, ChainRow
from leakmagic.run.subject import Subject

_MOST_OF_IT = 0.7
_FEWEST = 3
_LIBRARY_OBJECT = 3


@dataclass
class _Clump:
    """Components that look alike, and that none of the other objects holds."""

    examples: list[list[Any]] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)
    kinds: Counter[str] = field(default_factory=Counter)
    """The classes of all that they reach."""


def exhibit_unnamed(scale: Scale, subject: Subject, owner: int, kinds: frozenset[str] | None = None) -> Exhibit:
    """Of the heaviest sort of object among those that `scale` has credited to `owner`, and that have one of `kinds`."""
    clumps = _clumps(scale, [obj for obj in scale.kept if scale.owners[id(obj)] == owner and id(obj) in scale.sizes])
    if kinds is not None:
        # A leak leaves one each run, or one long chain. The rest is other threads' work in progress.
        clumps = [
            clump for clump in clumps if any(count >= _FEWEST for kind, count in clump.kinds.items() if kind in kinds)
        ]
        clumps = [clump for clump in clumps if len(clump.examples) > 1] or clumps
    if not clumps:
        return Exhibit("unknown")
    clump = max(clumps, key=lambda clump: sum(clump.weights))
    component = clump.examples[clump.weights.index(max(clump.weights))]
    # The collector would have freed a ring that it can see, so something outside holds such a one.
    may_be_ring = owner == GARBAGE or scale.reader.select(component, Family.NODE, Family.TENSOR, Family.ARRAY)
    if may_be_ring and (ring := _shortest_ring(scale.reader, component)):
        exhibit = _exhibit_ring(scale, subject, ring)
    else:
        exhibit = _exhibit_loose(scale, subject, _held_from_outside(component))
    share = sum(clump.weights) / sum(sum(other.weights) for other in clumps)
    if share < _MOST_OF_IT:
        exhibit.remarks.append(f"objects like this are {share:.0%} of the memory; the rest is in others with no name")
    return exhibit


def _held_from_outside(component: list[Any]) -> Any:
    explained = Counter(map(id, referents(*component)))
    return max(component, key=lambda obj: sys.getrefcount(obj) - explained[id(obj)])


def _clumps(scale: Scale, objects: list[Any]) -> list[_Clump]:
    reader = scale.reader
    positions = {id(obj): position for position, obj in enumerate(objects)}
    edges = [
        [positions[id(child)] for child in reader.referents(obj) + reader.storages(obj) if id(child) in positions]
        for obj in objects
    ]
    component = components(edges)
    held = {
        component[child] for parent, row in enumerate(edges) for child in row if component[child] != component[parent]
    }
    sources: dict[int, list[int]] = defaultdict(list)
    for position, number in enumerate(component):
        if number not in held:
            sources[number].append(position)

    clumps: dict[frozenset[str], _Clump] = defaultdict(_Clump)
    seen: set[int] = set()
    for source in sources.values():
        reached = source[:]
        seen.update(source)
        for position in reached:
            fresh = set(edges[position]) - seen
            seen |= fresh
            reached += fresh
        clump = clumps[frozenset(short_name(reader, objects[position]) for position in source)]
        clump.examples.append([objects[position] for position in source])
        clump.kinds.update(reader.sort_of(objects[position]) for position in reached)
        clump.weights.append(sum(scale.sizes[id(objects[position])] for position in reached))
    return list(clumps.values())


def _familiarity(reader: Reader, obj: Any) -> int:
    """A ring is spelled from the object that the user knows best, which ranks lowest."""
    family = reader.family(obj)
    if family in (Family.FUNCTION, Family.FRAME):
        code = obj.__code__ if family is Family.FUNCTION else obj.f_code
        return 5 if is_library(code.co_filename) else 1
    if family is Family.CLASS:
        return 2
    if is_users_class(type(obj)):
        return 0
    if family is Family.TENSOR:
        return 4
    return (
        6
        if class_module(type(obj)) in ("builtins", "collections", "numpy") or family is Family.NODE
        else _LIBRARY_OBJECT
    )


def _shortest_ring(reader: Reader, component: list[Any]) -> list[tuple[Any, Step]]:
    """Objects, each with its step to the next."""
    inside = set(map(id, component))
    start = min(component, key=lambda obj: _familiarity(reader, obj))
    came_from: dict[int, tuple[Any, Step]] = {}
    pending = deque([start])
    while pending and id(start) not in came_from:
        obj = pending.popleft()
        for step, child in named_edges(reader, obj):
            if id(child) in inside and id(child) not in came_from:
                came_from[id(child)] = obj, step
                pending.append(child)
    if id(start) not in came_from:
        return []
    ring = [came_from[id(start)]]
    while ring[-1][0] is not start:
        ring.append(came_from[id(ring[-1][0])])
    return ring[::-1]


def _exhibit_ring(scale: Scale, subject: Subject, ring: list[tuple[Any, Step]]) -> Exhibit:
    reader, sketch = scale.reader, Sketch(scale.reader, subject.cell_name)
    objects, steps = [obj for obj, _ in ring], [step for _, step in ring]
    name = short_name(reader, objects[0])
    pieces = [_spell_in_ring(reader, obj, step) for obj, step in ring]
    exhibit = Exhibit("ring", join_path([name, *pieces, f" → {name}"]), name)

    # The ring as the first branches of a tree, so that what hangs from it can be drawn around it.
    tree = grow(scale, objects[0])
    line = spine(reader, tree)
    on_ring = [
        Branch(obj, step, scale.sizes.get(id(obj), 0)) for obj, step in zip(objects, [None, *steps], strict=False)
    ]
    for parent, branch in pairwise(on_ring):
        branch.parent, branch.nodes = parent, tree.nodes
    exhibit.note_contents(reader, on_ring)
    exhibit.steps, exhibit.pinned = tuple(steps), None
    exhibit.stored_classes = class_names(objects)
    exhibit.is_in_library = _familiarity(reader, objects[0]) == _LIBRARY_OBJECT
    if steps[-1].via is Via.CLOSURE and not exhibit.captured:
        exhibit.function, exhibit.captured = short_name(reader, objects[-1]), steps[-1].key
    exhibit.clues = [clue for obj, step in ring for clue in _clues(reader, obj, step)]
    if reader.torch and (nodes := reader.select(objects, Family.NODE)):
        exhibit.newest_node = max(reader.torch.node_number(node) or 0 for node in nodes)
        exhibit.has_pack_hook = any(map(reader.torch.has_pack_hook, nodes))

    last = sketch.add_line(sketch.stops(on_ring), None, grows=True)
    assert last is not None
    sketch.connect(last, 0, label(steps[-1]), grows=True)
    sketch.add_tree(tree)
    exhibit.graph = sketch.graph(is_ring=True)
    first = ChainRow(name, one_line(sketch.describe(objects[0], on_ring[0].size)))
    exhibit.chain = [first, *sketch.rows(on_ring[1:]), ChainRow(label(steps[-1]) or "→", f"{name} again", grows=True)]
    exhibit.handles = handles_along([(label(branch.step) or name, branch.obj) for branch in on_ring])
    if len(line) > 1 and not any(line[-1].obj is obj for obj in objects):
        way = join_path([name, *(spell_step(branch.step) for branch in line[1:] if branch.step)])
        if reader.family(line[-1].obj) in (Family.TENSOR, Family.ARRAY, Family.BUFFER):
            exhibit.remarks.append(f"it keeps {one_line(sketch.describe(line[-1].obj, line[-1].size))}, at {way}")
    dismantle(tree)
    return exhibit


def _spell_in_ring(reader: Reader, obj: Any, step: Step) -> str:
    """Nodes are named, since `next_functions[0][0]` tells nobody where they are."""
    if reader.family(obj) is not Family.NODE:
        return spell_step(step)
    is_input = step.via is Via.ATTRIBUTE and step.key.startswith("next_functions")
    packed = (
        " (by saved_tensors_hooks)"
        if step.via is Via.SAVED and reader.torch and reader.torch.has_pack_hook(obj)
        else ""
    )
    return f" → {reader.kind(obj).name}" + ("" if is_input else spell_step(step)) + packed


def _clues(reader: Reader, obj: Any, step: Step) -> Iterator[Clue]:
    family = reader.family(obj)
    if family is Family.FUNCTION:
        yield Clue("LOAD_CONST", obj.__code__)
    elif step.via is Via.LOCAL:
        yield Clue("STORE_", step.key, within=obj.f_code)
    elif step.via is Via.KEY and type(step.key) is str:
        yield Clue("LOAD_CONST", step.key, then="STORE_SUBSCR")
    elif step.via is Via.ATTRIBUTE and (family is not Family.TENSOR or step.key in attributes(obj)):
        files = [attributes(sys.modules.get(class_module(cls))).get("__file__") for cls in mro(type(obj))]
        yield Clue("STORE_ATTR", step.key, library_files=tuple(name for name in files if type(name) is str))


def _is_hook_table(reader: Reader, obj: Any) -> bool:
    """torch keeps a node's hooks in a dict, by handle number, and holds that dict from C++."""
    if reader.torch is None or reader.family(obj) is not Family.DICT or not reader.length(obj):
        return False
    is_callable = (any("__call__" in members(cls) for cls in mro(type(hook))) for hook in reader.entries(obj))
    return all(type(key) is int for key in dict.keys(obj)) and all(is_callable)


def _exhibit_loose(scale: Scale, subject: Subject, obj: Any) -> Exhibit:
    reader, sketch = scale.reader, Sketch(scale.reader, subject.cell_name)
    tree = start = grow(scale, obj)
    line = spine(reader, tree)
    if _is_hook_table(reader, obj) and tree.nodes:
        line = _way_to_graph(reader, tree)
        start = line[0]
        start.step = None
        holder = f"autograd hook {short_name(reader, start.obj)}"
        exhibit = Exhibit("hook", join_path([holder, *_spelled(reader, line)]), holder)
        origin = Box("name", "an autograd node's hooks", ("held from C++",))
    elif referrer := _old_referrer(scale, obj):
        exhibit = Exhibit("unseen", f"{referrer} → {short_name(reader, obj)}", referrer)
        origin = Box("name", referrer, ("held by a running function or by C code",))
    else:
        exhibit = Exhibit("lost")
        origin = Box("native", "no Python object holds it", ("C code, or a running function, has a reference",))
    exhibit.note_contents(reader, line)
    exhibit.clues = _loose_clues(reader, line, is_hook=exhibit.manner == "hook")
    source = sketch.add_line(sketch.stops(line[:1]), sketch.add(origin), grows=True)
    last = sketch.add_line(sketch.stops(line[1:]), source)
    if exhibit.manner == "hook" and last is not None:
        sketch.connect(last, 0, "its graph has the hook", grows=True)
    sketch.add_tree(start)
    exhibit.graph = sketch.graph()
    exhibit.chain = [ChainRow(origin.title, origin.details[0], grows=True), *sketch.rows(line)]
    exhibit.handles = handles_along([(label(branch.step) or exhibit.stored, branch.obj) for branch in line])
    dismantle(tree)
    return exhibit


def _way_to_graph(reader: Reader, table: Branch) -> list[Branch]:
    """From a hook to the nearest graph that it holds."""
    level = [table]
    while not (nodes := [branch for branch in level if reader.family(branch.obj) is Family.NODE]):
        level = [child for branch in level for child in branch.children if child.nodes]
    return nodes[0].lineage()[1:]


def _spelled(reader: Reader, line: Sequence[Branch]) -> Iterator[str]:
    for branch in line[1:]:
        assert branch.step
        is_instance = branch.step.via is Via.CLOSURE or branch.step.key == "__self__"
        shows_class = is_instance and reader.family(branch.obj) is Family.OTHER
        yield spell_step(branch.step) + (f" → {short_name(reader, branch.obj)}" if shows_class else "")


def _loose_clues(reader: Reader, line: Sequence[Branch], is_hook: bool) -> list[Clue]:
    first = line[0].obj
    if not is_hook:
        return [Clue("LOAD_CONST", first.__code__)] if type(first) is FunctionType else _constructor_clues(first)
    clues = [
        clue
        for branch in line[1:]
        if branch.parent and branch.step
        for clue in _clues(reader, branch.parent.obj, branch.step)
    ]
    function = first.__func__ if reader.family(first) is Family.METHOD else first
    if type(function) is FunctionType and not is_library(function.__code__.co_filename):
        clues.append(Clue("LOAD_", function.__code__.co_name, beside="CALL"))
    return clues


def _constructor_clues(obj: object) -> list[Clue]:
    return [Clue("LOAD_", class_name(type(obj)), beside="CALL")] if is_users_class(type(obj)) else []


def _old_referrer(scale: Scale, obj: object) -> str:
    scale.census.retire(youngest_addresses())  # or our own lists could pass for old ones
    old = [referrer for referrer in gc.get_referrers(obj) if scale.census.length_of(referrer) is not None]
    return f"a {short_name(scale.reader, old[0])} with no name" if old else ""
