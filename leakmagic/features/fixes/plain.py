"""The objects that do nothing behind the back of the code that uses them. A subclass of any of them could."""

from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

from leakmagic.runtime.classes import class_module, class_name, mro
from leakmagic.runtime.origin import is_users_class

_CONTAINERS = frozenset(map(id, (list, tuple, deque, dict, defaultdict, OrderedDict)))


def is_plain_container(obj: object) -> bool:
    return id(type(obj)) in _CONTAINERS


def is_plain_data(obj: object) -> bool:
    """Return whether it is a tensor or an array."""
    return (class_module(type(obj)), class_name(type(obj))) in (("torch", "Tensor"), ("numpy", "ndarray"))


def is_plain_owner(obj: object) -> bool:
    """Return whether all that the object does with its attributes is in methods that the user wrote."""
    bases = mro(type(obj))[:-1]
    return bool(bases) and all(base is SimpleNamespace or is_users_class(base) for base in bases)
