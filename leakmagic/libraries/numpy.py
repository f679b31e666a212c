"""Arrays, whose bases and items the collector cannot see. They are read through `ndarray`'s own descriptors."""

import math
from collections.abc import Callable, Collection
from ctypes import PYFUNCTYPE, c_char_p, c_int, py_object, pythonapi
from typing import Any

from leakmagic.heap.kinds import Adapter, FailedAllocation, Family, Layout, Mode, Trait
from leakmagic.runtime.classes import attributes, class_module, class_name, is_a, members

_is_capsule_named = PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_IsValid", pythonapi))


class Numpy(Adapter):
    """Reads `ndarray` and its subclasses."""

    def __init__(self, module: Any) -> None:
        self._class = module.ndarray
        self._fields = members(module.ndarray)
        self.lent: Callable[[int, int], object] | None = None
        """Returns the stand-in for the buffer at an address. It is set by a library whose buffers arrays can use."""

    def _field(self, values: object, name: str) -> Any:
        return self._fields[name].__get__(values)

    def layout(self, cls: type) -> Layout | None:
        if type.__subclasscheck__(self._class, cls):
            return Layout(Family.ARRAY, Mode.ITEMS, length=self._length, parts=self._parts, entries=self._entries)
        return Layout() if class_module(cls).partition(".")[0] == "numpy" else None  # such as a scalar: not opaque

    def _length(self, values: object) -> int:
        return int(self._field(values, "size")) if self._field(values, "dtype").kind == "O" else 0

    def _parts(self, values: object) -> list[tuple[str, Any]]:
        base = self._field(values, "base")
        return [("base", (self.lent and self._foreign_buffer(values, base)) or base)]

    def _foreign_buffer(self, values: object, base: object) -> object:
        """Return the stand-in for another library's buffer that the array uses, or None.

        Such an array is read-only, and its base is a capsule with no name, which leads nowhere.
        """
        if class_name(type(base)) != "PyCapsule" or not _is_capsule_named(py_object(base), None):
            return None
        address, is_read_only = self._field(values, "__array_interface__")["data"]
        return self.lent(address, self._field(values, "nbytes")) if self.lent and is_read_only else None

    def _entries(self, values: object) -> list[Any] | None:
        return list(self._field(values, "flat")) if self._field(values, "dtype").kind == "O" else None

    def is_incidental(self, obj: object) -> bool:
        """Return whether `obj` is a dtype's table of casts, which our own arithmetic adds to.

        Such a table has at most one entry for each other dtype. The collector lists it only from Python 3.14.
        """
        if type(obj) is not dict:
            return False
        cls = type(next(iter(obj.values()), None))
        return class_name(cls) == "_ArrayMethod" and class_module(cls) == "numpy"

    def traits(self, obj: object) -> Collection[Trait]:
        dtype = self._field(obj, "dtype") if is_a(obj, self._class) else None
        return [Trait.OPAQUE] if dtype is not None and dtype.hasobject and dtype.kind != "O" else []

    def failed_allocation(self, error: BaseException, message: str) -> FailedAllocation | None:
        if not (is_a(error, MemoryError) and class_module(type(error)).startswith("numpy.")):
            return None
        own = attributes(error)
        return FailedAllocation(math.prod(map(int, own["shape"])) * own["dtype"].itemsize if "shape" in own else None)

    def spell(self, obj: object) -> str:
        return f"{self._field(obj, 'dtype').name}{list(self._field(obj, 'shape'))}"

    def shape(self, obj: object) -> tuple[int, ...]:
        return tuple(self._field(obj, "shape"))

    def element_bytes(self, obj: object) -> int:
        return 0 if self._length(obj) else int(self._field(obj, "nbytes"))

    def sharers(self, obj: object) -> list[Any]:
        buffer = self._foreign_buffer(obj, self._field(obj, "base")) if self.lent and is_a(obj, self._class) else None
        return [buffer] if buffer else []

    def host_buffer(self, obj: object) -> tuple[int, int, bool] | None:
        if self._field(obj, "base") is not None:
            return None
        return int(self._field(obj, "__array_interface__")["data"][0]), int(self._field(obj, "nbytes")), True
