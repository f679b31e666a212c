"""Explains an object that no measured holder reaches: a hook, a lost reference, or one stored in a new place."""

import gc
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

from leakmagic.explain.clues import Clue
from leakmagic.explain.exhibit import Exhibit
from leakmagic.explain.labels import short_name
from leakmagic.explain.retained import Branch, dismantle, grow, spine
from leakmagic.explain.rings import reference_clues
from leakmagic.explain.sketch import Sketch, label
from leakmagic.heap.classes import class_name, members, mro
from leakmagic.heap.handle import handles_along
from leakmagic.heap.interpreter import referents
from leakmagic.heap.links import Via
from leakmagic.heap.origin import is_library, is_users_class
from leakmagic.heap.reader import Family, Reader
from leakmagic.heap.route import Route, join_path, spell_step
from leakmagic.heap.tracked import youngest_addresses
from leakmagic.measure.scale import Scale
from leakmagic.report import Box, ChainRow
from leakmagic.run.subject import Subject


def _is_hook_table(reader: Reader, obj: Any) -> bool:
    """torch keeps a node's hooks in a dict, by handle number, and holds that dict from C++."""
    if reader.torch is None or reader.family(obj) is not Family.DICT or not reader.length(obj):
        return False
    is_callable = (any("__call__" in members(cls) for cls in mro(type(hook))) for hook in reader.entries(obj))
    return all(type(key) is int for key in dict.keys(obj)) and all(is_callable)


def exhibit_loose(scale: Scale, subject: Subject, obj: Any, late_routes: Sequence[Route]) -> Exhibit:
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
    elif place := next((route.spell() for route in late_routes if _leads_to(reader, route, obj)), ""):
        exhibit = Exhibit("scattered", f"{place} → {short_name(reader, obj)}", place)
        origin = Box("name", place, ("one place of many",))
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


def _leads_to(reader: Reader, route: Route, obj: object) -> bool:
    targets = route.resolve(reader)
    return id(obj) in map(id, targets + referents(*targets))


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
        return _making_clues(first)
    clues = [
        clue
        for branch in line[1:]
        if branch.parent and branch.step
        for clue in reference_clues(reader, branch.parent.obj, branch.step)
    ]
    function = first.__func__ if reader.family(first) is Family.METHOD else first
    if type(function) is FunctionType and not is_library(function.__code__.co_filename):
        clues.append(Clue("LOAD_", function.__code__.co_name, beside="CALL"))
    return clues


def _making_clues(obj: object) -> list[Clue]:
    if type(obj) is FunctionType:
        return [Clue("LOAD_CONST", obj.__code__)]
    if type(obj) is MethodType and type(obj.__func__) is FunctionType:
        return [Clue("LOAD_ATTR", obj.__func__.__code__.co_name, beside="CALL")]
    return [Clue("LOAD_", class_name(type(obj)), beside="CALL")] if is_users_class(type(obj)) else []


def _old_referrer(scale: Scale, obj: object) -> str:
    scale.census.retire(youngest_addresses())  # or our own lists could pass for old ones
    old = [referrer for referrer in gc.get_referrers(obj) if scale.census.length_of(referrer) is not None]
    return f"a {short_name(scale.reader, old[0])} with no name" if old else ""
