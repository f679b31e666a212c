"""Facts about a class, read past its metaclass."""

import ctypes
from collections.abc import Mapping
from types import ModuleType
from typing import Any

_TYPE = vars(type)
_generic_get_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def mro(cls: type) -> tuple[type, ...]:
    return _TYPE["__mro__"].__get__(cls) or (cls,)


def members(cls: type) -> Mapping[str, Any]:
    return _TYPE["__dict__"].__get__(cls) or {}


def class_name(cls: type) -> str:
    return str.__str__(_TYPE["__name__"].__get__(cls))


def class_flags(cls: type) -> int:
    return int(_TYPE["__flags__"].__get__(cls))


def class_sizes(cls: type) -> tuple[int, int]:
    """The bytes of an instance, and of each item that it has inline."""
    return _TYPE["__basicsize__"].__get__(cls), _TYPE["__itemsize__"].__get__(cls)


def takes_weak_references(cls: type) -> bool:
    return bool(_TYPE["__weakrefoffset__"].__get__(cls))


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
    """The object's own `__dict__`, or an empty one. Asking for it by name would let a proxy forward the question."""
    if type(obj) is ModuleType:
        return obj.__dict__
    offset = _TYPE["__dictoffset__"].__get__(type(obj))
    if not offset or is_a(obj, type) or (offset > 0 and not ctypes.c_void_p.from_address(id(obj) + offset).value):
        return {}  # asking would give it an empty dict, which changes what the collector sees of it
    found = _generic_get_dict(ctypes.py_object(obj), None)  # wrapped here, or ctypes would ask for its __class__
    return found if type(found) is dict else {}
