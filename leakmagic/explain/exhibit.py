"""What we saw of one cause of growth, as plain values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from leakmagic.explain.clues import Clue
from leakmagic.explain.labels import NOTABLE_BYTES, short_name
from leakmagic.explain.retained import Branch
from leakmagic.heap.classes import class_module, class_name, mro
from leakmagic.heap.handle import Handle
from leakmagic.heap.links import Step, Via
from leakmagic.heap.reader import Family, Reader, array_field
from leakmagic.report import ChainRow, Graph

Manner = Literal[
    "entries", "larger", "chain", "ring", "hook", "scattered", "unseen", "lost", "native", "resource", "unknown"
]
"""How it grows. The first three have a named holder: it gains entries, is larger each run, or keeps its old value."""

# A view pins a storage that is this many times its own size.
_PINNING = 2


@dataclass
class Exhibit:
    manner: Manner
    path: str = ""
    holder: str = ""
    """The path up to the reference that grows."""
    chain: Sequence[ChainRow] = ()
    graph: Graph = field(default_factory=Graph)
    remarks: list[str] = field(default_factory=list)
    handles: Sequence[Handle] = ()
    clues: list[Clue] = field(default_factory=list)

    holder_classes: frozenset[str] = frozenset()
    """As `module.name`, with their bases: of all objects on the way to the holder."""
    is_in_library: bool = False
    stored: str = ""
    """The class or function name of what is kept."""
    stored_classes: frozenset[str] = frozenset()
    """As `holder_classes`: of what is kept, and of the first objects on the way from it to the memory."""
    families: tuple[Family, ...] = ()
    steps: tuple[Step, ...] = ()
    """Both along the way from what is kept to the memory."""
    function: str = ""
    captured: str = ""
    """The first closure on that way, and its variable."""
    is_scalar: bool = False
    is_in_shared_memory: bool = False
    pinned: tuple[int, int] | None = None
    """A view's own bytes, and those that it keeps alive."""
    largest_node: int | None = None
    newest_node: int | None = None
    """Numbers of autograd nodes: the one that saves most, and the last made on a ring."""
    has_pack_hook: bool = False
    operator: str = ""
    gauge: str = ""
    place: str = ""
    """The kind and the name of a `Gauge`."""

    def note_contents(self, reader: Reader, line: Sequence[Branch]) -> None:
        """`line` leads from what is kept to the memory."""
        self.stored = short_name(reader, line[0].obj)
        self.stored_classes = class_names([branch.obj for branch in line[:4]])
        self.families = tuple(reader.family(branch.obj) for branch in line)
        self.steps = tuple(branch.step for branch in line[1:] if branch.step)
        for branch in line[1:]:
            if branch.step and branch.parent and branch.step.via is Via.CLOSURE and not self.captured:
                self.function, self.captured = short_name(reader, branch.parent.obj), branch.step.key
        if reader.torch and Family.NODE in self.families:
            numbers = map(reader.torch.node_number, reader.select([branch.obj for branch in line[::-1]], Family.NODE))
            self.largest_node = next((number for number in numbers if number is not None), None)
        if reader.torch:
            storages = (storage for branch in line for storage in reader.storages(branch.obj))
            self.is_in_shared_memory = any(map(reader.torch.is_in_shared_memory, storages))
        views = [branch for branch in line if reader.family(branch.obj) in (Family.TENSOR, Family.ARRAY)]
        if views:
            own = _element_bytes(reader, views[0].obj)
            self.is_scalar = bool(
                reader.torch and self.families[0] is Family.TENSOR and reader.torch.is_scalar(line[0].obj)
            )
            held = line[-1].size
            if not views[0].nodes and held >= NOTABLE_BYTES and 0 < own * _PINNING < held - NOTABLE_BYTES / 2:
                self.pinned = own, held


def _element_bytes(reader: Reader, view: object) -> int:
    if reader.torch and reader.family(view) is Family.TENSOR:
        return reader.torch.element_bytes(view)
    return 0 if reader.is_container(view) else int(array_field(view, "nbytes"))


def class_names(objects: Sequence[object]) -> frozenset[str]:
    return frozenset(f"{class_module(cls)}.{class_name(cls)}" for obj in objects for cls in mro(type(obj)))
