"""Many objects at once, with as few Python calls for each as can be."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leakmagic.heap.reader import Family, Kind, Reader

Integers = NDArray[np.int64]
Objects = NDArray[np.object_]
CHUNK = 1 << 15
HIDES_REFERENCES = (Family.ARRAY, Family.TENSOR)
_SEPARATOR = object()


def object_array(objects: Iterable[object], count: int) -> Objects:
    return np.fromiter(objects, object, count)


def addresses_of(objects: Objects) -> Integers:
    """The array's own bytes are its objects' addresses."""
    return np.frombuffer(objects.tobytes(), np.uintp).astype(np.int64)


def first_of_each(values: Integers) -> Integers:
    """For each distinct value in rising order, where it first is."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    return order[np.concatenate(([True], ordered[1:] != ordered[:-1]))] if len(order) else order


class Batch:
    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.addresses = addresses_of(objects)
        self.classes = addresses_of(object_array(map(type, objects.tolist()), len(objects)))

    @classmethod
    def of(cls, objects: Sequence[object]) -> "Batch":
        return cls(object_array(objects, len(objects)))

    def keep(self, wanted: NDArray[np.bool_]) -> None:
        self.objects, self.addresses, self.classes = self.objects[wanted], self.addresses[wanted], self.classes[wanted]

    def by_class(self, reader: Reader) -> Iterator[tuple[Kind, Integers]]:
        order = np.argsort(self.classes, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(self.classes[order])) + 1) if len(order) else ():
            yield reader.kind(self.objects[group[0]]), group

    def lengths(self, kind: Kind, group: Integers) -> Integers:
        """Of the objects of one class."""
        if kind.length is None:
            return np.zeros(len(group), np.int64)
        return np.fromiter(map(kind.length, self.objects[group].tolist()), np.int64, len(group))


def referents_of(objects: Objects) -> tuple[Objects, Integers]:
    """What the collector sees them hold, and for each which of them holds it."""
    marked: list[Any] = [(_SEPARATOR,)] * (2 * len(objects))
    marked[::2] = objects.tolist()
    found = gc.get_referents(*marked)
    children = object_array(found, len(found))
    is_child = addresses_of(children) != id(_SEPARATOR)
    return children[is_child], np.cumsum(~is_child)[is_child]
