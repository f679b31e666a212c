"""What we saw of one cause of growth, as plain values. The advice is chosen from these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from leakmagic.blame.bytecode import Pattern
from leakmagic.explain.tree import Branch
from leakmagic.heap.handle import Handle
from leakmagic.heap.kinds import Family, Trait
from leakmagic.heap.labels import SHOWN_BYTES
from leakmagic.heap.links import Step, Via
from leakmagic.heap.names import Names
from leakmagic.heap.paths import Path
from leakmagic.report import ChainRow, Graph

CauseManner = Literal[
    "entries", "larger", "chain", "structure", "scattered", "ring", "hook", "lost", "native", "resource", "unknown"
]
"""How it grows. A holder gains entries, is larger each run, keeps its old value, or grows at its tips."""
NAMED = ("entries", "larger", "chain", "structure")
PINNING = 2
"""A view pins a storage that is more than this many times its own size."""
_NO_PATH = Path("")


@dataclass
class Facts:
    """What we saw of one cause."""

    manner: CauseManner
    path: str = ""
    holder: str = ""
    """The path up to the reference that grows."""
    chain: Sequence[ChainRow] = ()
    graph: Graph = field(default_factory=Graph)
    remarks: list[str] = field(default_factory=list)
    handles: Sequence[Handle] = ()
    patterns: list[Pattern] = field(default_factory=list)
    """Bytecode patterns of the line that makes it, for when no probe can watch for that line."""

    name: Path = _NO_PATH
    """The holder as the code that has it spells it, starting from a function's own variable if it is under one."""
    holder_name: str = ""
    holder_steps: tuple[Step, ...] = ()
    holder_classes: frozenset[str] = frozenset()
    """The classes of all objects on the way to the holder, with their bases, as `module.name`."""
    is_in_library: bool = False
    is_in_history: bool = False
    is_held_from_c: bool = False
    is_appended: bool = False
    owns_threads: bool = False
    """Whether what is kept owns the threads that grow with it, and is not merely a record of them."""
    stored: str = ""
    """The class or function name of what is kept."""
    stored_classes: frozenset[str] = frozenset()
    """The classes of what is kept, and of the first objects on the way from it to the memory."""
    ring_modules: frozenset[str] = frozenset()
    """The modules that define the objects on a ring."""
    families: tuple[Family, ...] = ()
    steps: tuple[Step, ...] = ()
    """The references on the way from what is kept to the memory. `families` has the objects on that way."""
    function: str = ""
    captured: str = ""
    """The variable through which that way leaves its first closure. `function` names the closure."""
    captured_signature: int | None = None
    has_entry: bool = False
    """Whether what is kept is an entry of the holder. If not, it is the holder itself."""
    below: tuple[Step, ...] = ()
    """The references from a holder that each run replaces to the object in it that grows."""
    is_in_tuple: bool = False
    """Whether that holder is a plain tuple of tensors."""
    kept: Branch | None = None
    """The tree of an entry, or of a holder that is a tensor with a graph. A fix may store a lighter form of it."""
    latest: str = ""
    """Source code for the latest part of a tensor or an array that grows along one axis."""
    share: float | None = None
    """For memory with no name, the share that is freed with this ring or this reference."""
    first_on_ring: str = ""
    """The dtype and shape of a ring's first object, if that is a tensor."""
    is_in_shared_memory: bool = False
    pinned: tuple[int, int] | None = None
    """A view's own bytes, and the bytes that it keeps alive."""
    largest_node: int | None = None
    newest_node: int | None = None
    """The number of the last autograd node made on a ring. `largest_node` is that of the node that saves most."""
    has_pack_hook: bool = False
    may_be_saved: bool = False
    """Whether it is a lost tensor, on a release of torch that does not show what a node saves."""
    culprits: Sequence[str] = ()
    """The native functions that allocate it, the outermost first."""
    library: str = ""
    """The library that allocates it or that took the reference, with its version."""
    hiding: str = ""
    """The extension class whose instances refer back to what is lost, unseen by the collector."""
    native_bytes: int = 0
    """The native memory per run that the kept objects pin, if that is far more than they show."""
    is_cut_out: bool = False
    """Whether that native memory was allocated by another line than the one that stores."""
    source: str = ""
    place: str = ""
    """The name of the counter in which it shows. `source` is that counter's kind."""

    def note_contents(self, names: Names, line: Sequence[Branch]) -> None:
        """Record what is kept and how it holds the memory. `line` leads from what is kept to that memory."""
        self.stored = names.name(line[0].node)
        self.stored_classes = names.classes([branch.node for branch in line[:4]])
        self.families = tuple(branch.family for branch in line)
        self.steps = tuple(branch.step for branch in line[1:] if branch.step)
        for branch in line[1:]:
            if branch.step and branch.parent and branch.step.via is Via.CLOSURE and not self.captured:
                self.function, self.captured = names.name(branch.parent.node), branch.step.key
                self.captured_signature = int(names.snapshot.nodes["signature"][branch.node])
        numbers = (names.node_number(branch.node) for branch in line[::-1] if branch.family is Family.NODE)
        self.largest_node = next((number for number in numbers if number is not None), None)
        views = [branch for branch in line if branch.family in (Family.TENSOR, Family.ARRAY)]
        self.is_in_shared_memory = any(Trait.SHARED_MEMORY in names.traits(view.node) for view in views)
        if views:
            own, held = names.element_bytes(views[0].node), line[-1].size
            if not views[0].nodes and held >= SHOWN_BYTES and 0 < own * PINNING < held - SHOWN_BYTES / 2:
                self.pinned = own, held
