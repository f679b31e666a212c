"""Explains growth that has a named holder."""

from collections import Counter
from typing import Any

from leakmagic.diff.growth import Growth
from leakmagic.explain.exhibit import Exhibit, Manner, class_names
from leakmagic.explain.labels import entry_noun, one_line
from leakmagic.explain.retained import Branch, dismantle, grow, spine
from leakmagic.explain.sketch import Sketch, label
from leakmagic.heap.handle import handles_along
from leakmagic.heap.links import Step, Via, links
from leakmagic.heap.reader import Family, Reader
from leakmagic.heap.route import Route, Tier, join_path, spell_step
from leakmagic.measure.holders import Holder, mark_of, new_entries
from leakmagic.measure.scale import Scale, Weight
from leakmagic.report import Box, ChainRow
from leakmagic.run.subject import Subject
from leakmagic.units import spell_rate

_CANDIDATES = 4
_MOST_RIVALS = 20
_PATH_STEPS = 4


def _weighed(whole: Scale, objects: list[Any]) -> tuple[Scale, int]:
    scale, weight = Scale(whole.reader, whole.census, whole.sizes), Weight()
    scale.weigh(objects, 0, weight)
    return scale, weight.total


def _growing_part(scale: Scale, holder: Holder) -> Route:
    """In a container of fixed length, the entry that grows, or all if none stands out."""
    targets = holder.route.resolve(scale.reader)
    if len(targets) != 1 or not scale.reader.is_container(targets[0]):
        return holder.route
    # An old dict of plain values looks new once the collector starts to track it.
    is_the_same_dict = type(targets[0]) is dict and len({sample.address for sample in holder.samples}) == 1
    if scale.is_new(targets[0]) and not is_the_same_dict:
        return holder.route
    if holder.samples[-1].largest_entry < holder.samples[-1].total / 2:
        return holder.route.then(Step(Via.EACH))
    for step, entry in links(scale.reader, targets[0]):
        if step.via in (Via.KEY, Via.INDEX) and mark_of(scale.reader, entry) == holder.samples[-1].mark:
            return holder.route.then(step)
    return holder.route


def _carried_weight(scale: Scale, holder: Holder) -> int:
    """What the holder's value weighs if it holds the value of the run before; else 0."""
    if len(holder.samples) < 2 or (earlier := holder.samples[-2].mark) in (None, holder.samples[-1].mark):
        return 0
    alone, weight = _weighed(scale, _growing_part(scale, holder).resolve(scale.reader))
    nodes = scale.reader.select(alone.kept, Family.NODE)
    return weight if earlier in alone.owners or any(mark_of(scale.reader, node) == earlier for node in nodes) else 0


def locate(scale: Scale, holders: list[Holder], growth: Growth) -> tuple[Route, Manner]:
    """Where to watch for the store. `scale` has just weighed `holders`.

    Many variables can reach a growing chain, such as every result that was computed from a hidden state.
    The one to blame carries it from run to run: it holds its own last value, and most else.
    """
    assert growth.holder
    if growth.count > 0:
        return growth.holder.route, "entries"
    owner = holders.index(growth.holder)
    rivals = [
        holder
        for other, holder in enumerate(holders)
        if not holder.is_plumbing and any(scale.owners[address] == owner for address in scale.met.get(other, ()))
    ]
    weights = {holder: _carried_weight(scale, holder) for holder in [growth.holder, *rivals[:_MOST_RIVALS]]}
    carrier = max(weights, key=weights.__getitem__)
    return _growing_part(scale, carrier), "chain" if weights[carrier] else "larger"


def _example(scale: Scale, container: Any) -> tuple[Step, Any, list[Any]] | None:
    """The latest entry that is typical of the growth, how to spell it, and all the new entries."""
    reader = scale.reader
    new = new_entries(scale, container)
    entries = reader.entries(container)
    candidates = (new or entries)[-_CANDIDATES:]
    if reader.family(container) is Family.DICT:
        candidates = list(dict.keys(container))[-_CANDIDATES:] + candidates
    if not candidates:
        return None
    weights = [_weighed(scale, [one])[1] if id(one) in scale.sizes else 0 for one in candidates]
    entry = next(
        one for one, weight in reversed(list(zip(candidates, weights, strict=True))) if weight >= 0.9 * max(weights)
    )
    step = Step(Via.MEMBER)
    if reader.family(container) in (Family.LIST, Family.TUPLE, Family.DEQUE, Family.ARRAY):
        step = next((Step(Via.INDEX, -back) for back, one in enumerate(reversed(entries), 1) if one is entry), step)
    values = set(map(id, entries))
    return step, entry, [one for one in new if id(one) in values]


def exhibit_holder(scale: Scale, subject: Subject, route: Route, manner: Manner, growth: Growth) -> Exhibit:
    reader = scale.reader
    segments = route.segments()
    on_the_way = [Route(route.root, route.steps[:taken]).resolve(reader) for _, taken in segments]
    named = list(segments)
    while len(named) > 1 and named[-1][1] and route.steps[named[-1][1] - 1].via is Via.UNNAMED:
        named.pop()
    exhibit = Exhibit(manner, route.spell(), join_path([text for text, _ in named]))
    exhibit.is_in_library = route.root.tier is not Tier.USER
    if not all(on_the_way):  # the traced run dropped it
        return exhibit
    objects = [max(found, key=reader.length) for found in on_the_way]
    exhibit.holder_classes = class_names(objects)

    sketch = Sketch(reader, subject.cell_name)
    sketch.is_a_chain = manner == "chain"
    target = objects[-1]
    example = _example(scale, target) if manner == "entries" and reader.is_container(target) else None
    step, kept, siblings = example or (None, target, [])
    alone = _weighed(scale, [kept] if example is None or id(kept) in scale.sizes else [])[0]
    tree = grow(alone, kept)
    tree.step = step
    line = spine(reader, tree)
    exhibit.note_contents(reader, line)
    exhibit.path = join_path([exhibit.path, *map(spell_step, _telling_steps(reader, line))])

    boxes = [sketch.describe(obj, tree.size if obj is kept else 0) for obj in objects]
    description = one_line(boxes[-1])
    boxes[0] = Box("name", segments[0][0], (one_line(boxes[0]),))
    stops = [(text.removeprefix(" → "), obj, box) for (text, _), obj, box in zip(segments, objects, boxes, strict=True)]
    source = sketch.add_line(stops, None)
    if example:
        rate = spell_rate(growth.count, entry_noun(reader, target))
        description = f"{sketch.describe(target).title}, {rate}"
        (text, obj, box), *_ = sketch.stops(line[:1])
        source = sketch.add_line([(f"{text}\n{rate}", obj, box)], source, grows=True)
        exhibit.remarks += _mixture(reader, target, siblings)
    else:
        description += ", holds its last value" if manner == "chain" else ", larger each run"
        sketch.mark_growing("holds its last value" if manner == "chain" else "larger each run")
    if len(on_the_way[-1]) > 1:
        description += f", over {len(on_the_way[-1]):,} of them"
    sketch.add_line(sketch.stops(line[1:]), source)
    sketch.add_tree(tree)
    exhibit.graph = sketch.graph()
    exhibit.chain = [ChainRow(route.spell(), description, grows=True), *sketch.rows(line if example else line[1:])]
    below = [(label(branch.step), branch.obj) for branch in (line if example else line[1:])]
    exhibit.handles = handles_along([*((text, obj) for text, obj, _ in stops), *below], route.root.obj)
    dismantle(tree)
    return exhibit


def _telling_steps(reader: Reader, line: list[Branch]) -> list[Step]:
    """A path ends at the first tensor's graph: the rest is for the diagram."""
    steps = []
    for branch in line[:_PATH_STEPS]:
        if branch.step:
            steps.append(branch.step)
        if reader.family(branch.obj) is Family.NODE:
            break
    return steps


def _mixture(reader: Reader, container: object, entries: list[Any]) -> list[str]:
    counts = Counter(reader.kind(entry).name for entry in entries)
    if len(counts) < 2 or reader.family(container) is Family.C_CONTAINER:
        return []
    return ["its new entries: " + ", ".join(f"{count:,} {name}" for name, count in counts.most_common(4))]
