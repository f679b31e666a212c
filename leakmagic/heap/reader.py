"""An object's size, length and entries, read through the built-in types' own slots.

`isinstance`, `len`, `hash`, `getattr` and `sys.getsizeof` can all run a user's code, so objects and
their classes are only ever compared by address.
"""

import array
import functools
import io
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import (
    AsyncGeneratorType,
    BuiltinFunctionType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

from leakmagic.detect.census import TypeInfo
from leakmagic.heap.kinds import CONTAINERS, Adapter, Family, Layout, Mode, Parts, Trait, WalkRule
from leakmagic.heap.roots import Tier
from leakmagic.runtime.classes import attributes, class_flags, class_module, class_name, class_sizes, is_a, members, mro
from leakmagic.runtime.collector import collector_paused
from leakmagic.runtime.faults import Faults
from leakmagic.runtime.interpreter import HAS_MANAGED_DICT, dict_offset, item_at, items, referents, stream_length
from leakmagic.runtime.origin import is_our_module, is_plumbing

LRU_CACHE: Any = functools._lru_cache_wrapper
_FULLY_SEEN = sys.stdlib_module_names - {"mmap", "sqlite3", "_ssl", "_lzma", "_bz2"}
_IS_ON_HEAP, _HAS_GC = 1 << 9, 1 << 14
_GC_HEADER = 16
# From 3.11 an instance's attributes lie in an array that no size includes. This is one of a typical length.
_MANAGED_DICT = 56
_AUTOGRAD = "autograd", "node"


def _array_length(items: Any) -> int:
    return array.array.__len__(items) * int(members(array.array)["itemsize"].__get__(items))


def _buffer(base: type, length: Callable[[Any], int], mode: Mode = Mode.FIELDS) -> Layout:
    return Layout(Family.BUFFER, mode, base, length, unit=1)


def _exact_size(atom: Any) -> tuple[int, int]:
    return len(atom) if type(atom) is str else 0, atom.__sizeof__()


_ATOMS = {
    id(float): Layout(mode=Mode.NUMBER),
    id(complex): Layout(mode=Mode.NUMBER),
    id(bool): Layout(mode=Mode.INT),
    id(int): Layout(mode=Mode.INT, extra=4, measure=_exact_size),
    id(str): _buffer(str, len, Mode.TEXT)._replace(extra=sys.getsizeof("") - class_sizes(str)[0], measure=_exact_size),
    id(bytes): _buffer(bytes, len, Mode.BYTES),
}
# A container resizes in jumps, so it is charged evenly for each entry: a slot at a typical load.
_BUILT_IN = {
    id(layout.base): layout
    for layout in (
        Layout(Family.LIST, Mode.LIST, list, list.__len__, unit=8),
        Layout(Family.TUPLE, Mode.TUPLE, tuple, tuple.__len__, unit=8),
        Layout(Family.DEQUE, Mode.ITEMS, deque, deque.__len__, unit=8, extra=528),
        Layout(Family.DICT, Mode.DICT, dict, dict.__len__, unit=36, least=120),
        Layout(Family.SET, Mode.SET, set, set.__len__, unit=32),
        Layout(Family.SET, Mode.SET, frozenset, frozenset.__len__, unit=32),
        Layout(Family.C_CONTAINER, Mode.ITEMS, LRU_CACHE, lambda cache: LRU_CACHE.cache_info(cache).currsize, unit=56),
        _buffer(str, str.__len__),
        _buffer(bytes, bytes.__len__),
        _buffer(bytearray, bytearray.__len__),
        _buffer(array.array, _array_length),
        # What a stream shows the collector differs by release, and is part of it.
        _buffer(io.BytesIO, functools.partial(stream_length, io.BytesIO), Mode.LEAF),
        _buffer(io.StringIO, functools.partial(stream_length, io.StringIO), Mode.LEAF),
        Layout(Family.FUNCTION, base=FunctionType),
        Layout(Family.METHOD, base=MethodType),
        Layout(Family.CLASS, base=type),
        # Tracing shifts the positions of a generator's locals. Before 3.11 they are its frame's.
        Layout(Family.FRAME, Mode.FIELDS if sys.version_info >= (3, 11) else Mode.ITEMS, FrameType),
        *(Layout(mode=Mode.ITEMS, base=base) for base in (GeneratorType, CoroutineType, AsyncGeneratorType)),
        Layout(Family.WEAKREF, base=weakref.ref),
        Layout(mode=Mode.LEAF, base=CodeType, is_opaque=True),
        Layout(base=ContextVar, parts=lambda variable: [("get()", variable.get(None))]),
        # Traversing `_asyncio` corrupts the heap in some releases: see `interpreter.referents`.
        Layout(Family.MODULE, Mode.LEAF, ModuleType, parts=lambda module: [("__dict__", attributes(module))]),
    )
}


class Kind(NamedTuple):
    """One class, as the reader knows it. It does not hold the class."""

    name: str
    layout: Layout
    rule: WalkRule
    adapter: Adapter | None


def _is_an_extensions(cls: type) -> bool:
    module = class_module(cls).partition(".")[0]
    # Rust's bindings leave their classes in "builtins", where Python's own are all static.
    is_misfiled = module == "builtins" and class_flags(cls) & _IS_ON_HEAP
    if module in _FULLY_SEEN and not is_misfiled:
        return False
    own = members(cls)
    return type(own.get("__new__")) is BuiltinFunctionType or any(type(m) is MethodDescriptorType for m in own.values())


def _is_a_c_container(cls: type) -> bool:
    """Return whether the class is a container written in C, such as an XML element.

    We do not call its `__len__`, which could pass the question on to Python code.
    """
    own = members(cls)
    is_sized = type(own.get("__len__")) is WrapperDescriptorType
    return is_sized and type(own.get("clear")) is MethodDescriptorType and bool(class_flags(cls) & _HAS_GC)


def _is_a_c_cache(cls: type) -> bool:
    """Return whether the class has the interface of `functools.lru_cache`, while an extension keeps its entries."""
    return "cache_clear" in members(cls) and _is_an_extensions(cls)


class Reader:
    """Reads objects for one check, and remembers what it has learned of their classes."""

    def __init__(self, adapters: Callable[[], Sequence[Adapter]], faults: Faults) -> None:
        """`adapters` gives those of the libraries that are imported now."""
        self._adapters, self.faults = adapters, faults
        self.adapters = adapters()
        self.types: list[TypeInfo] = []
        self.families: list[Family] = []
        """Both by a rule's number, which classes of one name share: a cell may define its class anew each run."""
        self.text_streams: set[int] = set()
        """The numbers of `StringIO` and its subclasses."""
        self._numbers: dict[tuple[str, str, Family], int] = {}
        self._kinds: dict[int, tuple[Callable[[], type | None], Kind]] = {}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Return a context in which the collector is paused, so that our allocations trigger no finalizer."""
        self.adapters = self._adapters()
        with collector_paused(), ExitStack() as stack:
            for adapter in self.adapters:
                stack.enter_context(adapter.quiet())
                stack.callback(adapter.forget)
            yield

    def kind(self, obj: object) -> Kind:
        return self._kind_of_class(type(obj))

    def rule(self, cls: type) -> WalkRule:
        return self._kind_of_class(cls).rule

    def family(self, obj: object) -> Family:
        return self.kind(obj).layout.family

    def length(self, obj: object) -> int:
        """Return the number of a container's entries or of a string's characters, or else 0."""
        length = self.kind(obj).layout.length
        return length(obj) if length else 0

    def is_container(self, obj: object) -> bool:
        layout = self.kind(obj).layout
        return layout.family in CONTAINERS or (layout.family is Family.ARRAY and self.length(obj) > 0)

    def entries(self, container: Any) -> list[Any]:
        """Return a container's items, or a dict's values. Each copy is one C call, so no thread can interfere."""
        layout = self.kind(container).layout
        if layout.entries:
            return layout.entries(container) or []
        if type(container) is list or type(container) is tuple:
            return items(container)
        if layout.family is Family.DICT:
            return list(dict.values(container))
        return referents(container) if layout.family is Family.C_CONTAINER else list(layout.base.__iter__(container))

    def entry_at(self, container: Any, index: int) -> Any:
        """Return an item of a list, a tuple or a deque."""
        is_plain = type(container) is list or type(container) is tuple
        return item_at(container, index) if is_plain else self.kind(container).layout.base.__getitem__(container, index)

    def parts(self, obj: object) -> Parts:
        parts = self.kind(obj).layout.parts
        return [(name, part) for name, part in parts(obj) if part is not None] if parts else []

    def traits(self, obj: object) -> set[Trait]:
        kind, found = self.kind(obj), {trait for adapter in self.adapters for trait in adapter.traits(obj)}
        is_foreign = kind.layout.family in (Family.OTHER, Family.C_CONTAINER) and not kind.adapter
        if kind.layout.is_opaque or (is_foreign and any(map(_is_an_extensions, mro(type(obj))))):
            found.add(Trait.OPAQUE)
        return found

    def _kind_of_class(self, cls: type) -> Kind:
        known = self._kinds.get(id(cls))
        if known is None or known[0]() is not cls:
            known = self._kinds[id(cls)] = weakref.ref(cls), self._classify(cls)
        return known[1]

    def _layout(self, cls: type) -> tuple[Layout, Adapter | None]:
        lineage = mro(cls)
        if layout := _ATOMS.get(id(cls)) or next(filter(None, map(_BUILT_IN.get, map(id, lineage))), None):
            return layout, None
        with self.faults.losing("what some objects hold in C"):
            for adapter in self.adapters:
                if layout := adapter.layout(cls):
                    return layout, adapter
        if any(map(_is_a_c_container, lineage)):
            return Layout(Family.C_CONTAINER, Mode.ITEMS, length=lambda container: len(referents(container))), None
        # A hash table shows its entries in an order that shifts, so a position is no field.
        return Layout(mode=Mode.ITEMS if any(map(_is_a_c_cache, lineage)) else Mode.FIELDS), None

    def _classify(self, cls: type) -> Kind:
        (layout, adapter), flags, module = self._layout(cls), class_flags(cls), class_module(cls)
        name = layout.name or class_name(cls)
        header = _GC_HEADER if flags & _HAS_GC else 0
        if flags & HAS_MANAGED_DICT:
            header += _MANAGED_DICT
        size = class_sizes(cls)[0] + header + layout.extra
        measure = layout.measure or _measurer(cls, layout, size, header)
        hidden = _hidden(layout, self.faults) if layout.parts or layout.entries else None
        tier = Tier.USER
        if is_our_module(module) and not adapter:
            tier = Tier.OURS
        elif is_plumbing(cls):
            tier = Tier.PLUMBING
        elif layout.family is Family.CLASS:
            tier = Tier.LIBRARY  # any object leads to its class, and so into a library, which has shorter names
        has_finalizer = any(type(members(base).get("__del__")) is FunctionType for base in mro(cls))
        is_fixed_size = layout.mode is Mode.FIELDS and not measure
        number = self._number(module, name, layout, has_finalizer=has_finalizer, is_fixed_size=is_fixed_size)
        group = self._number(*_AUTOGRAD, layout) if layout.family is Family.NODE else number
        if layout.base is io.StringIO:
            self.text_streams.add(number)
        dict_at = dict_offset(cls) if layout.mode is Mode.FIELDS and layout.family is not Family.CLASS else 0
        rule = WalkRule(number, group, layout.mode, tier, size, layout.unit, layout.least, dict_at, measure, hidden)
        return Kind(name, layout, rule, adapter)

    def _number(self, module: str, name: str, layout: Layout, **flags: bool) -> int:
        family = layout.family
        number = self._numbers.setdefault((module, name, family), len(self.types))
        if number == len(self.types):
            self.families.append(family)
            self.types.append(
                TypeInfo(
                    name,
                    layout.device,
                    is_container=family in CONTAINERS or family is Family.ARRAY,
                    is_in_c=family is Family.C_CONTAINER,
                    is_data=family in (Family.BUFFER, Family.ARRAY, Family.STORAGE),
                    is_storage=family is Family.STORAGE,
                    is_node=family is Family.NODE,
                    is_function=family is Family.FUNCTION,
                    is_weak=family is Family.WEAKREF,
                    **flags,
                )
            )
        return number


def _measurer(cls: type, layout: Layout, size: int, header: int) -> Callable[[Any], tuple[int, int]] | None:
    """Return a function that measures instances, for a class whose length or size the walk cannot read itself."""
    length, unit = layout.length, layout.unit
    if layout.mode not in (Mode.LEAF, Mode.FIELDS, Mode.ITEMS):
        return None
    if length and unit:
        return lambda obj: (entries := length(obj), size + unit * entries)
    if layout.base is CodeType or layout.family in (Family.CLASS, Family.MODULE):
        return None  # they are many, and their bytes matter little
    in_c = (found for base in mro(cls) if type(found := members(base).get("__sizeof__")) is MethodDescriptorType)
    sizeof: Any = next(in_c, object.__sizeof__)
    if sizeof is object.__sizeof__ and not length:
        return None

    def measure(obj: object) -> tuple[int, int]:
        try:
            return length(obj) if length else 0, sizeof(obj) + header + layout.extra
        except Exception:  # an extension's __sizeof__ may refuse
            return 0, size

    return measure


def _hidden(layout: Layout, faults: Faults) -> Callable[[Any], list[Any]]:
    parts, entries = layout.parts, layout.entries

    def hidden(obj: object) -> list[Any]:
        try:
            return ([part for _, part in parts(obj)] if parts else []) + ((entries and entries(obj)) or [])
        except Exception as error:
            faults.note("what some objects hold in C", error)
            return []

    return hidden


def is_lru_cache(obj: object) -> bool:
    return is_a(obj, LRU_CACHE)
