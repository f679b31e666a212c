"""A path that can be followed again between snapshots."""

from collections.abc import Sequence
from types import CellType
from typing import Any

from leakmagic.heap.links import Step, follow
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import Root
from leakmagic.runtime.interpreter import referents


class Trail:
    """A root and the steps from it. It keeps the root's scope alive or, if the root has none, its value."""

    def __init__(self, reader: Reader, root: Root, steps: Sequence[Step]) -> None:
        """Remember the path. `steps` are those of `links.bare_links`."""
        self._reader, self._name, self.steps = reader, root.variable or root.name, steps
        self._is_bound = root.scope is not None
        self._scope = root.scope if self._is_bound else root.value

    def objects(self) -> list[Any]:
        """Return the root's value, and where each step leads now. From where the path ends, they are None."""
        objects = [self._scope]
        if self._is_bound:
            objects = (
                referents(self._scope) or [None] if type(self._scope) is CellType else [self._scope.get(self._name)]
            )
        for step in self.steps:
            objects.append(None if objects[-1] is None else follow(self._reader, objects[-1], step))
        return objects
