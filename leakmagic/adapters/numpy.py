"""Arrays, whose bases and items the collector cannot see. They are read through `ndarray`'s own descriptors."""

from collections.abc import Collection
from typing import Any

from leakmagic.heap.classes import class_module, is_a, members
from leakmagic.heap.kinds import Adapter, Family, Layout, Mode, Trait


class Numpy(Adapter):
    """Reads `ndarray` and its subclasses."""

    def __init__(self, module: Any) -> None:
        self._class = module.ndarray
        self._fields = members(module.ndarray)

    def _field(self, values: object, name: str) -> Any:
        return self._fields[name].__get__(values)

    def layout(self, cls: type) -> Layout | None:
        if type.__subclasscheck__(self._class, cls):
            return Layout(Family.ARRAY, Mode.ITEMS, length=self._length, parts=self._parts, entries=self._entries)
        return Layout() if class_module(cls).partition(".")[0] == "numpy" else None  # such as a scalar: not opaque

    def _length(self, values: object) -> int:
        return int(self._field(values, "size")) if self._field(values, "dtype").kind == "O" else 0

    def _parts(self, values: object) -> list[tuple[str, Any]]:
        return [("base", self._field(values, "base"))]

    def _entries(self, values: object) -> list[Any] | None:
        return list(self._field(values, "flat")) if self._field(values, "dtype").kind == "O" else None

    def traits(self, obj: object) -> Collection[Trait]:
        dtype = self._field(obj, "dtype") if is_a(obj, self._class) else None
        return [Trait.OPAQUE] if dtype is not None and dtype.hasobject and dtype.kind != "O" else []

    def spell(self, obj: object) -> str:
        return f"{self._field(obj, 'dtype').name}{list(self._field(obj, 'shape'))}"

    def element_bytes(self, obj: object) -> int:
        return 0 if self._length(obj) else int(self._field(obj, "nbytes"))

    def host_buffer(self, obj: object) -> tuple[int, int, bool] | None:
        if self._field(obj, "base") is not None:
            return None
        return int(self._field(obj, "__array_interface__")["data"][0]), int(self._field(obj, "nbytes")), True
