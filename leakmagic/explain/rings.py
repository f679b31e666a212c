"""Explains a ring of references, from the object on it that the user knows best."""

import sys
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from leakmagic.explain.clues import Clue
from leakmagic.explain.exhibit import Exhibit, class_names
from leakmagic.explain.labels import one_line, short_name
from leakmagic.explain.retained import Branch, dismantle, grow, named_edges, spine
from leakmagic.explain.sketch import Sketch, label
from leakmagic.heap.classes import attributes, class_module, mro
from leakmagic.heap.handle import handles_along
from leakmagic.heap.links import Step, Via
from leakmagic.heap.origin import is_library, is_users_class
from leakmagic.heap.reader import Family, Reader
from leakmagic.heap.route import join_path, spell_step
from leakmagic.measure.scale import Scale
from leakmagic.report import ChainRow
from leakmagic.run.subject import Subject

_LIBRARY_OBJECT = 3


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


def shortest_ring(reader: Reader, component: list[Any]) -> list[tuple[Any, Step]]:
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


def exhibit_ring(scale: Scale, subject: Subject, ring: list[tuple[Any, Step]]) -> Exhibit:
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
    exhibit.clues = [clue for obj, step in ring for clue in reference_clues(reader, obj, step)]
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


def reference_clues(reader: Reader, obj: Any, step: Step) -> Iterator[Clue]:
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
