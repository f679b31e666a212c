"""An object's references, with the names that source code gives them. The walk finds them; this only names them."""

import enum
import gc
import inspect
from collections.abc import Iterator
from types import FrameType, MemberDescriptorType, TracebackType
from typing import Any, NamedTuple

from leakmagic.heap.kinds import Family
from leakmagic.heap.reader import Reader
from leakmagic.runtime.classes import attributes, class_name, is_a, members, mro
from leakmagic.runtime.faults import Tolerating
from leakmagic.runtime.frames import local_variables, running_stacks
from leakmagic.runtime.interpreter import referents
from leakmagic.runtime.origin import is_our_code

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_EXCEPTION_FIELDS = ("__traceback__", "__cause__", "__context__", "args")
_LONGEST_KEY = 200
# A named reference can pass through this many objects: a function's closure tuple, a cell, the value.
LONGEST_LINK = 3


class Via(enum.Enum):
    """The sort of a reference."""

    ATTRIBUTE = enum.auto()
    INDEX = enum.auto()
    KEY = enum.auto()
    CLOSURE = enum.auto()
    LOCAL = enum.auto()
    SAVED = enum.auto()  # by an autograd node, for backward
    EACH = enum.auto()  # every entry of a container
    MEMBER = enum.auto()  # an entry with no key that we may spell
    UNNAMED = enum.auto()  # a reference that C code keeps; the step has its class, and its rank among those


class Step(NamedTuple):
    """One reference. It holds no user object, so it can be kept between runs."""

    via: Via
    key: Any = None


ENTRY_VIAS = (Via.INDEX, Via.KEY, Via.MEMBER, Via.EACH)
NAMED_VIAS = (Via.ATTRIBUTE, Via.CLOSURE, Via.LOCAL)
OWN_DICT = Step(Via.ATTRIBUTE, "__dict__")
Link = tuple[Step, Any]


def links(reader: Reader, obj: Any) -> Iterator[Link]:
    """Yield the object's references, the best name first.

    Closure cells are looked through, and so is an instance's dict, which that may create.
    """
    yield from _parts(reader, obj)
    if reader.family(obj) is not Family.NODE or referents(obj):  # only a custom Function's node has more
        yield from _fields(reader, obj)
    yield from _entries(reader, obj)
    yield from _unnamed(obj)


def bare_links(reader: Reader, obj: Any) -> Iterator[Link]:
    """Yield steps that are to be followed and not shown.

    Reading them changes nothing, so later snapshots are as they would have been.
    """
    yield from _parts(reader, obj)
    yield from (link for link in _entries(reader, obj) if link[0].via is not Via.MEMBER)
    yield from _unnamed(obj)


def follow(reader: Reader, obj: Any, step: Step) -> Any:
    """Return where one of `bare_links` leads now, or None if it leads nowhere."""
    layout = reader.kind(obj).layout
    with Tolerating(LookupError):
        if step.via is Via.KEY:
            return dict.get(obj, step.key) if layout.family is Family.DICT else None
        if step.via is Via.INDEX and layout.family in (Family.LIST, Family.TUPLE, Family.DEQUE):
            return reader.entry_at(obj, step.key)
        if step.via is Via.UNNAMED:
            return [child for child in referents(obj) if class_name(type(child)) == step.key[0]][step.key[1]]
    return next((child for link, child in bare_links(reader, obj) if link == step), None)


def _parts(reader: Reader, obj: object) -> Iterator[Link]:
    for name, part in reader.parts(obj):
        yield (
            Step(Via.SAVED, name.removeprefix("saved_")) if name.startswith("saved_") else Step(Via.ATTRIBUTE, name),
            part,
        )


def _entries(reader: Reader, container: Any) -> Iterator[Link]:
    family = reader.family(container)
    if family is Family.DICT:
        for key, value in list(dict.items(container)):
            plain = type(key) is int or (type(key) is str and len(key) <= _LONGEST_KEY)
            yield Step(Via.KEY, key) if plain else Step(Via.MEMBER), value
            yield Step(Via.MEMBER), key
    elif family is Family.SET:
        yield from ((Step(Via.MEMBER), member) for member in reader.entries(container))
    elif reader.is_container(container) and family is not Family.C_CONTAINER:
        yield from ((Step(Via.INDEX, index), item) for index, item in enumerate(reader.entries(container)))


def _fields(reader: Reader, obj: Any) -> Iterator[Link]:
    family = reader.family(obj)
    if family is Family.FUNCTION:
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=False):
            yield from ((Step(Via.CLOSURE, name), value) for value in referents(cell))
    elif family is Family.FRAME and _has_returned(obj):
        yield from ((Step(Via.LOCAL, name), value) for name, value in local_variables(obj).items())
    for name, value in _named_fields(family, obj):
        if type(name) is str and value is not None:
            yield Step(Via.ATTRIBUTE, name), value


def _named_fields(family: Family, obj: Any) -> Iterator[tuple[Any, Any]]:
    if family is Family.CLASS:
        yield from list(members(obj).items())
        return
    if family is Family.FUNCTION:
        yield from ((name, getattr(obj, name)) for name in ("__defaults__", "__kwdefaults__", "__globals__"))
    elif family is Family.FRAME:
        yield "f_back", obj.f_back
        return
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
                    with Tolerating(AttributeError, TypeError):
                        yield name, slot.__get__(obj)
    yield "__class__", type(obj)


def _unnamed(obj: object) -> Iterator[Link]:
    ranks: dict[str, int] = {}
    for child in referents(obj):
        name = class_name(type(child))
        ranks[name] = rank = ranks.get(name, -1) + 1
        yield Step(Via.UNNAMED, (name, rank)), child


def _has_returned(frame: FrameType) -> bool:
    flags = frame.f_code.co_flags
    if flags & _SUSPENDABLE or not flags & inspect.CO_OPTIMIZED or is_our_code(frame.f_code):
        return False
    return not any(frame in stack for _, stack in running_stacks())
