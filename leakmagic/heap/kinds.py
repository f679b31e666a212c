"""What we know of a class, and what a library's adapter adds to that."""

import enum
from collections.abc import Callable, Collection, Hashable
from contextlib import AbstractContextManager, nullcontext
from types import CodeType
from typing import Any, NamedTuple

from leakmagic.runtime.faults import Faults


class Family(enum.Enum):
    """What an object is to its user."""

    OTHER = enum.auto()
    LIST = enum.auto()
    TUPLE = enum.auto()
    DEQUE = enum.auto()
    DICT = enum.auto()
    SET = enum.auto()
    C_CONTAINER = enum.auto()  # its entries are whatever it shows the collector
    BUFFER = enum.auto()
    ARRAY = enum.auto()
    TENSOR = enum.auto()
    STORAGE = enum.auto()
    NODE = enum.auto()  # of an autograd graph
    FUNCTION = enum.auto()
    METHOD = enum.auto()
    CLASS = enum.auto()
    MODULE = enum.auto()
    FRAME = enum.auto()
    WEAKREF = enum.auto()


CONTAINERS = (Family.LIST, Family.TUPLE, Family.DEQUE, Family.DICT, Family.SET, Family.C_CONTAINER)


class Mode(enum.IntEnum):
    """How the walk reads an object. Those before `LEAF` are atoms; those after it are traversed."""

    NUMBER = 0
    INT = 1
    TEXT = 2
    BYTES = 3
    LEAF = 4
    FIELDS = 5
    ITEMS = 6
    LIST = 7
    TUPLE = 8
    SET = 9
    DICT = 10


class Trait(enum.Enum):
    """Something that an adapter knows of one object, and that decides the advice."""

    SCALAR = enum.auto()
    NEEDS_GRAD = enum.auto()
    NEVER_WRITTEN = enum.auto()  # its memory counts the writes in place, and has had none
    SHARED_MEMORY = enum.auto()  # it keeps a file descriptor open
    PACK_HOOK = enum.auto()  # a hook chose what this node saves
    HOOK_TABLE = enum.auto()  # C++ keeps it for an autograd node
    MAY_BE_SAVED = enum.auto()  # an autograd node may hold this tensor without showing it
    OPAQUE = enum.auto()  # it may own memory that we cannot weigh


class WalkRule(NamedTuple):
    """All that the walk needs of a class. The C reads these fields by position."""

    number: int
    group: int
    """Classes with one group share signatures."""
    mode: int
    tier: int
    """The first that may enter it."""
    size: int
    unit: int
    least: int
    """Bytes are `size` plus `unit` for each entry, but for any entries at least `least`."""
    dict_at: int
    """The bytes from an instance's address to the pointer to its dict; 0 if it has none, or we cannot tell."""
    measure: Callable[[Any], tuple[int, int]] | None
    """Gives length and bytes where that formula will not do."""
    hidden: Callable[[Any], list[Any]] | None
    """Gives the children that the collector cannot see."""


Parts = list[tuple[str, Any]]


class Layout(NamedTuple):
    """How to read the instances of a class without running their code."""

    family: Family = Family.OTHER
    mode: Mode = Mode.FIELDS
    base: Any = object
    """The built-in class whose slots we call."""
    length: Callable[[Any], int] | None = None
    unit: int = 0
    least: int = 0
    extra: int = 0
    """Native bytes besides the object's own."""
    measure: Callable[[Any], tuple[int, int]] | None = None
    parts: Callable[[Any], Parts] | None = None
    """Named references that the collector cannot see; None where one is absent. A name may start with `saved_`."""
    entries: Callable[[Any], list[Any] | None] | None = None
    """The same for items; None if this instance is no container."""
    device: str = "cpu"
    is_opaque: bool = False
    name: str = ""
    """What its users call the class, if that is not its own name."""


OnOptimizerStep = Callable[[object, Hashable, bool], None]
"""Gets the optimizer, a key for what it optimizes, and whether this is inside a backward pass."""
OnModuleCall = Callable[[object, str], None]
"""Gets the module or the compiled function, and its name."""


class StepHooks:
    """Sees a library's outermost optimizer steps and module calls, on every thread."""

    def open(self) -> None:
        raise NotImplementedError

    def watch_modules(self, on: bool) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class FailedAllocation(NamedTuple):
    """What an error says of it."""

    bytes: int | None
    device: str = "cpu"
    """With no index if it gives none."""


class Models:
    """Says what a library's objects are to a training loop."""

    def is_module(self, cls: type) -> bool:
        raise NotImplementedError

    def is_sequence(self, module: object) -> bool:
        """Whether it only calls its parts in order."""
        raise NotImplementedError

    def is_training(self, module: object) -> bool:
        raise NotImplementedError

    def is_optimizer(self, cls: type) -> bool:
        raise NotImplementedError

    def members(self, module: object) -> list[tuple[Any, Any]]:
        """Its own modules and tensors, each after the `Step` by which source code names it."""
        raise NotImplementedError

    def is_parameter(self, tensor: object) -> bool:
        raise NotImplementedError

    def gradient(self, tensor: object) -> object:
        raise NotImplementedError

    def storages(self, tensor: object) -> list[Any]:
        """Those that are charged for its data, through any wrapper."""
        raise NotImplementedError


class Compiler(NamedTuple):
    """What we know of a library that compiles functions, and caches the results."""

    name: str
    modules: tuple[str, ...]
    """Those that have its caches."""
    products: tuple[str, ...]
    """The names of the classes that hold compiled code."""
    advice: str
    borrowed: tuple[str, ...] = ()
    """How the names of other roots start, if it fills them too."""
    held: tuple[str, ...] = ()
    """The sorts of built-in object that C code holds for it, as a snapshot names them."""
    leaves_garbage: bool = False
    programs: Callable[[], Collection[Hashable]] | None = None
    """Gives keys for the compiled programs that are alive."""


class Compiled(NamedTuple):
    """One compilation."""

    compiler: Compiler
    function: str
    is_operation: bool = False
    """The function is one of the library's own."""
    limit: int = 0
    """The most versions of it that the compiler will make; 0 if there is no such limit."""
    programs: tuple[Hashable, ...] = ()
    """The result is alive for as long as these are among the compiler's."""


class CompileListener:
    """Hears of each stage of a compilation, on the thread that compiles."""

    def begin(self) -> None:
        raise NotImplementedError

    def end(self, describe: Callable[[], Compiled | None]) -> None:
        """`describe` gives None unless the stage has finished a compilation."""
        raise NotImplementedError


class DeviceMark(NamedTuple):
    """The bytes that a device's allocator has handed out: now, at most, and in all, which is 0 if it does not say."""

    used: int = 0
    peak: int = 0
    taken: int = 0
    reset: Callable[[], None] | None = None
    """Lowers `peak` to `used`; None if it keeps no peak."""


class Adapter:
    """All that is known of one library. An adapter overrides what its library has."""

    def layout(self, cls: type) -> Layout | None:
        return None

    def quiet(self) -> AbstractContextManager[object]:
        """Entered while we read, so that no hook or mode of the library runs."""
        return nullcontext()

    def forget(self) -> None:
        """Called when a snapshot ends."""

    def is_incidental(self, obj: object) -> bool:
        """Whether an object that no name reaches exists only because we looked, or is part of one that we counted."""
        return False

    def is_unavoidable_garbage(self, obj: object) -> bool:
        return False

    def traits(self, obj: object) -> Collection[Trait]:
        return ()

    def hidden_from_compiler(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For our callbacks, which Python may call inside a compiled function."""
        return function

    # Of the objects whose layout this adapter gave:

    def spell(self, obj: object) -> str:
        """Such as its dtype and shape. Never its values."""
        return ""

    def shape(self, obj: object) -> tuple[int, ...]:
        """Empty if it has none that we may read."""
        return ()

    def element_bytes(self, obj: object) -> int:
        """Of a view's own elements; 0 if that means nothing."""
        return 0

    def host_buffer(self, obj: object) -> tuple[int, int, bool] | None:
        """The address and bytes of the data that it is charged for, and whether those are surely its own."""
        return None

    def sharers(self, obj: object) -> list[Any]:
        """The storages through which others can keep its memory."""
        return []

    def state(self, obj: object) -> tuple[Hashable, int] | None:
        """Its identity, and a number that rises when it grows in place."""
        return None

    def node_number(self, node: object) -> int | None:
        """Autograd nodes are numbered in the order in which they are made."""
        return None

    # Of the process:

    def versions(self) -> dict[str, str]:
        """For the report."""
        return {}

    def next_node_number(self) -> int | None:
        return None

    def native_bytes(self) -> int:
        """What the library's own host allocator has handed out."""
        return 0

    def allocated(self, in_use: Collection[str]) -> dict[str, int]:
        """The same by device. `in_use` are those known to hold tensors."""
        return {}

    def device_memory(self) -> dict[str, tuple[int, int, int]]:
        """Used, peak and free bytes by device."""
        return {}

    def device_marks(self) -> dict[str, DeviceMark]:
        return {}

    def is_distributed(self) -> bool:
        return False

    def native_names(self, functions: list[str]) -> list[str]:
        """For each function on a native stack, the innermost first, the name to show; empty if it says nothing."""
        return functions

    def native_culprits(self, functions: list[str]) -> list[str]:
        """The operator on such a stack, and then any function of another library in which it loses the memory."""
        return []

    def step_hooks(self, on_step: OnOptimizerStep, on_call: OnModuleCall | None, faults: Faults) -> StepHooks | None:
        """`on_step` is called after a step, and `on_call` before a call."""
        return None

    def failed_allocation(self, error: BaseException, message: str) -> FailedAllocation | None:
        """None unless it is the library's way to say that memory ran out."""
        return None

    def models(self) -> Models | None:
        return None

    def watch_compiler(self, listener: CompileListener) -> Callable[[], None]:
        """Gives the function that stops it."""
        return lambda: None

    def frees_graphs(self, code: CodeType) -> bool:
        """Whether a thread that waits in this function may be freeing parts of an autograd graph."""
        return False

    def passes_held_back(self) -> AbstractContextManager[Collection[int]]:
        """Return a context in which a thread that would start a backward pass waits. It gives those threads."""
        return nullcontext(())

    def has_own_threads(self) -> bool:
        """Whether it calls the user's hooks on threads that Python did not start."""
        return False

    def on_own_threads(self, errand: Callable[[], None]) -> None:
        """Runs `errand` on each of those, if it safely can."""

    def unmeasured(self, has_nodes: bool) -> str:
        """A sentence on what this release of the library does not tell, of a report that has such findings."""
        return ""
