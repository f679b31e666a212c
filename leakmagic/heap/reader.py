"""An object's size, length and references, read through the built-in types' own slots.

`isinstance`, `len`, `hash`, `getattr` and `sys.getsizeof` can all run a user's code, so objects and
their classes are only ever compared by address.
"""

import array
import enum
import functools
import gc
import io
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import compress
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np

from leakmagic.heap import pytorch
from leakmagic.heap.classes import attributes, class_flags, class_module, class_name, is_a, members, mro
from leakmagic.heap.interpreter import referents, stream_length
from leakmagic.heap.origin import is_our_module, is_users_class


class Family(enum.Enum):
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
    NODE = enum.auto()
    FUNCTION = enum.auto()
    METHOD = enum.auto()
    CLASS = enum.auto()
    MODULE = enum.auto()
    FRAME = enum.auto()
    WEAKREF = enum.auto()


# A container resizes in jumps, so it is charged this much for each entry: a slot at a typical load.
_SLOT_BYTES = {Family.LIST: 8, Family.TUPLE: 8, Family.DEQUE: 8, Family.DICT: 48, Family.SET: 32}
_LRU_CACHE: Any = functools._lru_cache_wrapper
_ARRAY = members(np.ndarray)
_FULLY_SEEN = (sys.stdlib_module_names | {"numpy", "torch"}) - {"mmap", "sqlite3", "_ssl", "_lzma", "_bz2"}
_LIMIT_NAMES: tuple[str, ...] = ("maxsize", "max_size", "maxlen", "capacity")
_NO_LIMIT = 10**9
_IS_ON_HEAP = 1 << 9
_GC_HEADER = 16
_HAS_GC = 1 << 14


_BUILT_IN: list[tuple[type, Family, Callable[[Any], int] | None]] = [
    (list, Family.LIST, list.__len__),
    (tuple, Family.TUPLE, tuple.__len__),
    (deque, Family.DEQUE, deque.__len__),
    (dict, Family.DICT, dict.__len__),
    (set, Family.SET, set.__len__),
    (frozenset, Family.SET, frozenset.__len__),
    (_LRU_CACHE, Family.C_CONTAINER, lambda cache: _LRU_CACHE.cache_info(cache).currsize),
    (str, Family.BUFFER, str.__len__),
    (bytes, Family.BUFFER, bytes.__len__),
    (bytearray, Family.BUFFER, bytearray.__len__),
    (array.array, Family.BUFFER, lambda items: array.array.__len__(items) * array.array.itemsize.__get__(items)),
    (io.BytesIO, Family.BUFFER, functools.partial(stream_length, io.BytesIO)),
    (io.StringIO, Family.BUFFER, functools.partial(stream_length, io.StringIO)),
    (np.ndarray, Family.ARRAY, _ARRAY["size"].__get__),
    (FunctionType, Family.FUNCTION, None),
    (MethodType, Family.METHOD, None),
    (type, Family.CLASS, None),
    (ModuleType, Family.MODULE, None),
    (FrameType, Family.FRAME, None),
    (weakref.ref, Family.WEAKREF, None),
]


class Kind(NamedTuple):
    """How to read the instances of one class."""

    name: str
    family: Family
    base: Any  # the built-in class whose slots we call
    length: Callable[[Any], int] | None
    sizeof: Callable[[Any], int]
    header: int
    is_ours: bool

    @property
    def holds_others(self) -> bool:
        """As far as we can see."""
        return bool(self.header) or self.family is Family.ARRAY


def array_field(values: object, name: str) -> Any:
    return _ARRAY[name].__get__(values)


def array_address(values: object) -> int:
    return int(array_field(values, "__array_interface__")["data"][0])


def holds_objects(values: object) -> bool:
    return bool(array_field(values, "dtype").kind == "O")


def is_lru_cache(obj: object) -> bool:
    return is_a(obj, _LRU_CACHE)


def _is_an_extensions(cls: type) -> bool:
    module = class_module(cls).partition(".")[0]
    # Rust's bindings leave their classes in "builtins", where Python's own are all static.
    is_misfiled = module == "builtins" and class_flags(cls) & _IS_ON_HEAP
    if module in _FULLY_SEEN and not is_misfiled:
        return False
    own = members(cls)
    return type(own.get("__new__")) is BuiltinFunctionType or any(type(m) is MethodDescriptorType for m in own.values())


def _is_a_c_container(cls: type) -> bool:
    """Such as an XML element. We do not call its `__len__`, which could pass the question on to Python code."""
    own = members(cls)
    is_sized = type(own.get("__len__")) is WrapperDescriptorType
    return is_sized and type(own.get("clear")) is MethodDescriptorType and bool(class_flags(cls) & _HAS_GC)


class Reader:
    """Serves one look at the heap: what it learns of a class is void once the cell has run again."""

    def __init__(self) -> None:
        self.torch = pytorch.loaded()
        self._kinds: dict[int, Kind] = {}
        self._opaque: dict[int, bool] = {}
        self._bases = {id(base): (base, family, length) for base, family, length in _BUILT_IN}
        if self.torch:
            tensor, storage = self.torch.tensor_class, self.torch.storage_class
            self._bases[id(tensor)] = (tensor, Family.TENSOR, self.torch.extent)
            if storage:
                self._bases[id(storage)] = (storage, Family.STORAGE, None)

    def kind(self, obj: object) -> Kind:
        kind = self._kinds.get(id(type(obj)))
        if kind is None:
            kind = self._kinds[id(type(obj))] = self._classify(type(obj))
        return kind

    def family(self, obj: object) -> Family:
        return (self._kinds.get(id(type(obj))) or self.kind(obj)).family

    def wraps_torch(self, cls: type) -> bool:
        """Whether its instances stand for torch's C++ objects."""
        kind = self._kinds.get(id(cls)) or self._classify(cls)
        return kind.family in (Family.TENSOR, Family.STORAGE, Family.NODE)

    def sort_of(self, obj: Any) -> str:
        """Its class's name. Functions are told apart by their own names."""
        kind = self.kind(obj)
        return f"function {obj.__code__.co_name}" if kind.family is Family.FUNCTION else kind.name

    def select(self, objects: list[Any], *families: Family) -> list[Any]:
        """The objects of these families, with no Python call per object."""
        examples = dict(zip(map(id, map(type, objects)), objects, strict=True))
        wanted = {cls for cls, example in examples.items() if self.family(example) in families}
        return list(compress(objects, map(wanted.__contains__, map(id, map(type, objects))))) if wanted else []

    def _classify(self, cls: type) -> Kind:
        lineage = mro(cls)
        known = next(filter(None, map(self._bases.get, map(id, lineage))), None)
        if not known and any(map(_is_a_c_container, lineage)):
            known = object, Family.C_CONTAINER, lambda container: len(referents(container))
        is_node = not known and self.torch and self.torch.is_node_class(cls)
        base, family, length = known or (object, Family.NODE if is_node else Family.OTHER, None)
        if cls is base and type(length) is WrapperDescriptorType:
            length = len  # twice as quick as the slot, and no subclass is there to override it
        in_c = (m for b in lineage if type(m := members(b).get("__sizeof__")) is MethodDescriptorType)
        header = _GC_HEADER if class_flags(cls) & _HAS_GC else 0
        is_ours = is_our_module(class_module(cls))
        return Kind(class_name(cls), family, base, length, next(in_c, object.__sizeof__), header, is_ours)

    def is_opaque(self, obj: object) -> bool:
        """Whether it may own memory that we cannot weigh, as an extension's object does."""
        cls, family = type(obj), self.family(obj)
        if self.torch and family is Family.TENSOR:
            return self.torch.may_hide_data(obj)
        if family is Family.ARRAY:
            return array_field(obj, "dtype").hasobject and not holds_objects(obj)
        if id(cls) not in self._opaque:
            hides_saved = self.torch and family is Family.NODE and self.torch.may_hide_saved(obj)
            self._opaque[id(cls)] = bool(hides_saved) or (
                family in (Family.OTHER, Family.C_CONTAINER) and any(map(_is_an_extensions, mro(cls)))
            )
        return self._opaque[id(cls)]

    def length(self, obj: object) -> int:
        """Entries for a container, characters for a string, `Torch.extent` for a tensor; else 0."""
        length = self.kind(obj).length
        return length(obj) if length else 0

    def size(self, obj: object) -> int:
        """Host bytes of the object alone, as the allocator rounds them. A tensor's data is its storage's."""
        kind = self.kind(obj)
        try:
            size = kind.sizeof(obj) + kind.header
        except Exception:  # an extension's __sizeof__ may refuse
            size = object.__sizeof__(obj) + kind.header
        if kind.family is Family.TENSOR:
            size += pytorch.TENSOR_OVERHEAD
        elif kind.family is Family.NODE:
            size = pytorch.NODE_OVERHEAD
        elif kind.base is io.StringIO:
            size += self.length(obj)
        return (size + 15) & ~15

    def size_with_data(self, obj: object) -> int:
        """Like `size`, with a tensor's storages, whoever else shares them."""
        is_tensor = self.family(obj) is Family.TENSOR
        return self.size(obj) + (self.torch.storage_bytes(obj) if self.torch and is_tensor else 0)

    def steady_size(self, obj: object) -> int:
        """Like `size`, but rising evenly with the length, with no steps from resizing."""
        family = self.family(obj)
        if family is Family.BUFFER:
            return self.size(obj) if type(obj) is str else self.length(obj)
        return _SLOT_BYTES[family] * self.length(obj) if family in _SLOT_BYTES else self.size(obj)

    def is_container(self, obj: object) -> bool:
        family = self.family(obj)
        return family in _SLOT_BYTES or family is Family.C_CONTAINER or (family is Family.ARRAY and holds_objects(obj))

    def entries(self, container: Any) -> list[Any]:
        """A container's items, or a dict's values. Each copy is one C call, so no thread can interfere."""
        kind = self.kind(container)
        if kind.family is Family.DICT:
            return list(dict.values(container))
        if kind.family is Family.ARRAY:
            return list(array_field(container, "flat")) if holds_objects(container) else []
        if kind.family is Family.C_CONTAINER:
            return referents(container)
        return list(kind.base.__iter__(container))

    def limit(self, container: Any, owner: object) -> int | None:
        """The most entries that a container will take, if it or the object that owns it says so."""
        if is_a(container, deque) and (maxlen := members(deque)["maxlen"].__get__(container)) is not None:
            return int(maxlen)
        for candidate in (container, owner):
            if is_lru_cache(candidate):
                return _LRU_CACHE.cache_info(candidate).maxsize  # type: ignore[no-any-return]
        for candidate in (container, owner):
            own = list(attributes(candidate).items()) if self.family(candidate) is not Family.MODULE else []
            # An owner's limit may be for another of its containers. Libraries' queues and caches have no such other.
            is_sure = candidate is container or sum(self.is_container(value) for _, value in own) == 1
            endings = _LIMIT_NAMES if is_sure else () if is_users_class(type(candidate)) else _LIMIT_NAMES[:1]
            endings += ("limit",) if candidate is container else ()
            for name, value in own:
                if type(name) is str and name.endswith(endings) and type(value) is int:
                    return value if self.length(container) <= value < _NO_LIMIT else None
        return None

    def unseen(self, obj: Any) -> list[Any]:
        """What an array or a tensor holds that the collector cannot see, autograd graphs apart."""
        family = self.family(obj)
        if family is Family.ARRAY:
            base = array_field(obj, "base")
            return self.entries(obj) if base is None else [base]
        if family is Family.TENSOR and self.torch:
            return [part for _, part in self.torch.parts(obj)]
        return []

    def storages(self, obj: object) -> list[Any]:
        return self.torch.storages(obj) if self.torch and self.family(obj) is Family.TENSOR else []

    def graph_edges(self, obj: Any) -> pytorch.Named:
        """A tensor's node, or a node's saved tensors and inputs."""
        family = self.family(obj)
        if self.torch and family is Family.NODE:
            inputs = enumerate(self.torch.inputs(obj))
            return self.torch.saved(obj) + [(f"next_functions[{n}][0]", node) for n, node in inputs if node is not None]
        if self.torch and family is Family.TENSOR and (node := self.torch.grad_fn(obj)) is not None:
            return [("grad_fn", node)]
        return []

    def is_part_of(self, obj: object, child: object) -> bool:
        """From Python 3.13 a BytesIO shows the collector its buffer, which its own size and length count already."""
        return type(child) is bytes and self.kind(obj).base is io.BytesIO

    def all_held(self, obj: Any) -> list[Any]:
        """Every object that this one keeps alive, storages apart."""
        found = referents(obj)
        family = self.family(obj)
        if family is Family.DICT:
            found += dict.keys(obj)  # the collector skips keys that are all strings
        elif family is Family.BUFFER:
            found = [child for child in found if not self.is_part_of(obj, child)]
        elif family is Family.CLASS:
            found += weakref.getweakrefs(obj)  # its bases and the ABC caches keep these while it lives
        elif family is Family.NODE and self.torch:
            found += [saved for _, saved in self.torch.saved(obj)]
            found += [node for node in self.torch.inputs(obj) if node is not None]
        elif family is Family.ARRAY or family is Family.TENSOR:
            found += self.unseen(obj)
            found += [child for _, child in self.graph_edges(obj)]
        return found


@contextmanager
def reading() -> Iterator[Reader]:
    """Look at the heap with the collector paused, so that our allocations trigger no finalizer."""
    reader = Reader()
    enabled = gc.isenabled()
    try:
        gc.disable()
        with reader.torch.unobserved() if reader.torch else nullcontext():
            yield reader
    finally:
        if enabled:
            gc.enable()
