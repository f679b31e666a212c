"""One level around an object: what holds it, and what it holds."""

import gc
from collections.abc import Iterator
from itertools import islice
from types import CellType, FrameType
from typing import Any

from leakmagic.explain.labels import describe, one_line
from leakmagic.explain.retained import named_edges
from leakmagic.explain.sketch import label
from leakmagic.explain.source import CellNames
from leakmagic.heap.classes import attributes
from leakmagic.heap.handle import MOST_NEIGHBOURS, Handle, Neighbour, View
from leakmagic.heap.links import Step, Via
from leakmagic.heap.origin import is_our_code
from leakmagic.heap.reader import Family, Reader, reading
from leakmagic.heap.route import excerpt, join_path, spell_step
from leakmagic.heap.tracked import tracked_at

_PLAIN_STEPS = [Step(Via.ATTRIBUTE, name) for name in ("__class__", "__dict__", "__globals__", "__builtins__")]
_GONE = object()


class Inspector:
    def __init__(self, cell_names: CellNames) -> None:
        self._cell_names = cell_names

    def look(self, handle: Handle) -> View | None:
        """None if the object is gone, or no longer where it was."""
        with reading() as reader:
            obj = _find(reader, handle)
            if obj is _GONE:
                return None
            referrers = self._referrers(reader, obj)
            contents = list(islice(self._contents(reader, obj, handle), MOST_NEIGHBOURS + 1))
            return View(self._describe(reader, obj), referrers, contents)

    def _describe(self, reader: Reader, obj: Any) -> str:
        if reader.family(obj) is Family.MODULE:
            name = attributes(obj).get("__name__")
            return "the notebook" if name == "__main__" else f"module {excerpt(name) if type(name) is str else ''}"
        return one_line(describe(reader, self._cell_names, obj, reader.size_with_data(obj)))

    def _contents(self, reader: Reader, obj: Any, handle: Handle) -> Iterator[Neighbour]:
        seen = {id(None)}
        for step, child in named_edges(reader, obj):
            if id(child) not in seen and step not in _PLAIN_STEPS and type(child) is not CellType:
                text = f"{label(step) or '→'}  {self._describe(reader, child)}"
                yield Neighbour(text, handle.then(join_path([handle.name, spell_step(step)]), child))
            seen.add(id(child))

    def _referrers(self, reader: Reader, obj: Any) -> list[Neighbour]:
        address = id(obj)  # a closure over obj itself would be one more referrer
        direct = [one for one in gc.get_referrers(obj)[: MOST_NEIGHBOURS + 2] if not _is_our_frame(one)]
        # An instance's dict or a closure's cell means nothing by itself, so we look for its owner.
        tables = [one for one in direct if type(one) is dict or type(one) is CellType]
        owners = gc.get_referrers(*tables) if tables else []
        closures = [one for one in owners if type(one) is tuple and one and type(one[0]) is CellType]
        owners += reader.select(gc.get_referrers(*closures), Family.FUNCTION) if closures else []
        by_table = {id(attributes(owner)): owner for owner in owners}
        for function in reader.select(owners, Family.FUNCTION):
            by_table.update(dict.fromkeys(map(id, function.__closure__ or ()), function))
        found = []
        for holder in (by_table.get(id(one), one) for one in direct):
            step = next((step for step, child in named_edges(reader, holder) if id(child) == address), None)
            name = self._describe(reader, holder)
            found.append(Neighbour(f"{name}  {label(step)}".rstrip(), Handle("", ()).then(name, holder)))
        return found[: MOST_NEIGHBOURS + 1]


def _is_our_frame(obj: object) -> bool:
    return type(obj) is FrameType and is_our_code(obj.f_code)


def _find(reader: Reader, handle: Handle) -> Any:
    (address, cls), *rest = handle.trail
    found = [obj for obj in tracked_at(address) if id(type(obj)) == cls]
    for address, cls in rest:
        children = [child for obj in found for _, child in named_edges(reader, obj)]
        if address not in map(id, children):  # a path leaves out the dicts in which a torch module files its parts
            children = [entry for table in reader.select(children, Family.DICT) for entry in reader.entries(table)]
        found = [child for child in children if id(child) == address and id(type(child)) == cls][:1]
    return found[0] if found else _GONE
