"""Facts about a class, read past its metaclass."""

from collections.abc import Mapping
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

_TYPE = vars(type)


def mro(cls: type) -> tuple[type, ...]:
    return _TYPE["__mro__"].__get__(cls) or (cls,)


def members(cls: type) -> Mapping[str, Any]:
    return _TYPE["__dict__"].__get__(cls) or {}


def class_name(cls: type) -> str:
    return str.__str__(_TYPE["__name__"].__get__(cls))


def class_flags(cls: type) -> int:
    return int(_TYPE["__flags__"].__get__(cls))


def class_module(cls: type) -> str:
    try:
        module = _TYPE["__module__"].__get__(cls)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def is_a(obj: object, base: type) -> bool:
    """`isinstance`, without the `__class__` lookup that mocks and proxies answer."""
    return type.__subclasscheck__(base, type(obj))


def attributes(obj: object) -> dict[Any, Any]:
    """The object's own `__dict__`, or an empty one if only its code could supply it."""
    for cls in mro(type(obj)):
        slot = members(cls).get("__dict__")
        if type(slot) is GetSetDescriptorType or type(slot) is MemberDescriptorType:
            try:
                found = slot.__get__(obj)
            except (AttributeError, TypeError):
                break
            if type(found) is dict:
                return found
            break
    return {}
