"""References with the names that source code gives them."""

import enum
import gc
import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress
from types import FrameType, MemberDescriptorType, TracebackType
from typing import Any, NamedTuple

from leakmagic.heap.classes import attributes, class_name, is_a, members, mro
from leakmagic.heap.interpreter import local_variables, referents
from leakmagic.heap.reader import Family, Reader, array_field

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_EXCEPTION_FIELDS = ("__traceback__", "__cause__", "__context__", "args")
_LONGEST_KEY = 200
# A named reference can pass through this many objects: a function's closure tuple, a cell, the value.
LONGEST_LINK = 3


class Via(enum.Enum):
    ATTRIBUTE = enum.auto()
    INDEX = enum.auto()
    KEY = enum.auto()
    OBJECT_KEY = enum.auto()  # a key that we may not hold or compare; the step has its address
    CLOSURE = enum.auto()
    LOCAL = enum.auto()
    SAVED = enum.auto()  # by an autograd node, for backward
    EACH = enum.auto()  # every entry of a container
    MEMBER = enum.auto()  # by address: a set's member, a dict's key, or an entry that moves
    UNNAMED = enum.auto()  # a reference that C code keeps; the step has its class, and its rank among those or address


class Step(NamedTuple):
    """One reference. It holds no user object, so it can be kept between runs."""

    via: Via
    key: Any = None


ENTRY_VIAS = (Via.INDEX, Via.KEY, Via.OBJECT_KEY, Via.MEMBER, Via.EACH)
OWN_DICT = Step(Via.ATTRIBUTE, "__dict__")
Link = tuple[Step, Any]


def links(reader: Reader, obj: Any) -> Iterator[Link]:
    """Every reference from `obj`, the best name first. Instance dicts and closure cells are looked through."""
    yield from _fields(reader, obj)
    if reader.is_container(obj):
        yield from _entries(reader, obj)
    yield from _unnamed(obj)


def follow(reader: Reader, obj: Any, step: Step) -> list[Any]:
    """Where a step leads now: nowhere if the reference is gone, and to many objects for `EACH`."""
    family = reader.family(obj)
    if step.via is Via.EACH:
        return reader.entries(obj) if reader.is_container(obj) else []
    if step.via is Via.MEMBER and reader.is_container(obj):
        entries = reader.entries(obj) + (list(dict.keys(obj)) if family is Family.DICT else [])
        return list(compress(entries, map(step.key.__eq__, map(id, entries))))[:1]
    if step.via is Via.UNNAMED:
        name, place = step.key
        alike = [child for child in referents(obj) if class_name(type(child)) == name]
        return [child for rank, child in enumerate(alike) if place in (rank, id(child))][:1]
    try:
        if step.via is Via.KEY:
            return (
                [dict.__getitem__(obj, step.key)] if family is Family.DICT and dict.__contains__(obj, step.key) else []
            )
        if step.via is Via.INDEX and family in (Family.LIST, Family.TUPLE, Family.DEQUE):
            return [reader.kind(obj).base.__getitem__(obj, step.key)]
        if step.via is Via.ATTRIBUTE and step.key in (own := attributes(obj)):
            return [own[step.key]]
    except LookupError:
        return []
    return next(([child] for link, child in links(reader, obj) if link == step), [])


def _entries(reader: Reader, container: Any) -> Iterator[Link]:
    family = reader.family(container)
    if family is Family.DICT:
        for key, value in list(dict.items(container)):
            plain = type(key) is int or (type(key) is str and len(key) <= _LONGEST_KEY)
            yield Step(Via.KEY, key) if plain else Step(Via.OBJECT_KEY, id(key)), value
            if not plain:
                yield Step(Via.MEMBER, id(key)), key
    elif family is Family.SET:
        yield from ((Step(Via.MEMBER, id(member)), member) for member in reader.entries(container))
    elif family is not Family.C_CONTAINER:
        yield from ((Step(Via.INDEX, index), item) for index, item in enumerate(reader.entries(container)))


def _fields(reader: Reader, obj: Any) -> Iterator[Link]:
    family = reader.family(obj)
    if family is Family.FUNCTION:
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=False):
            yield from ((Step(Via.CLOSURE, name), value) for value in referents(cell))
    elif family is Family.FRAME and _has_returned(obj):
        yield from ((Step(Via.LOCAL, name), value) for name, value in local_variables(obj))
    for name, value in _named_fields(reader, obj):
        if type(name) is str and value is not None:
            yield Step(Via.ATTRIBUTE, name), value


def _named_fields(reader: Reader, obj: Any) -> Iterator[tuple[Any, Any]]:
    family = reader.family(obj)
    if family is Family.CLASS:
        yield from list(members(obj).items())
        return
    if family is Family.FUNCTION:
        yield from ((name, getattr(obj, name)) for name in ("__defaults__", "__kwdefaults__", "__globals__"))
    elif family is Family.FRAME:
        yield "f_back", obj.f_back
        return
    elif family is Family.ARRAY:
        yield "base", array_field(obj, "base")
    elif family is Family.TENSOR and reader.torch:
        yield from reader.torch.parts(obj)
    elif is_a(obj, BaseException):
        yield from ((name, members(BaseException)[name].__get__(obj)) for name in _EXCEPTION_FIELDS)
    elif type(obj) is TracebackType:
        yield from ((name, getattr(obj, name)) for name in ("tb_frame", "tb_next"))
    if own := attributes(obj):
        yield from list(own.items())
        yield "__dict__", own
    if gc.is_tracked(obj):
        for cls in mro(type(obj)):
            for name, slot in list(members(cls).items()):
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError, TypeError):
                        yield name, slot.__get__(obj)
    yield "__class__", type(obj)


def _unnamed(obj: object) -> Iterator[Link]:
    ranks: dict[str, int] = {}
    for child in referents(obj):
        name = class_name(type(child))
        ranks[name] = rank = ranks.get(name, -1) + 1
        yield Step(Via.UNNAMED, (name, rank)), child


def _has_returned(frame: FrameType) -> bool:
    """Reading the locals of a frame that can still run would keep their present values alive."""
    flags = frame.f_code.co_flags
    if flags & _SUSPENDABLE or not flags & inspect.CO_OPTIMIZED:
        return False
    tops = sys._current_frames()
    tops[threading.get_ident()] = sys._getframe(1)  # a frame that holds itself would keep all its callers' objects
    for top in tops.values():
        running: FrameType | None = top
        while running is not None:
            if running is frame:
                return False
            running = running.f_back
    return True
