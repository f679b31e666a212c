"""Keeps a deep autograd graph safe to free after we have looked at it.

torch frees a chain of nodes in a loop, unless they have Python wrappers: then it recurses, and a
long chain overflows the C stack. Looking at a node makes its wrapper. So at intervals along the
graph we give a node a `Relay`, which holds its children and frees them from a loop of our own.
This is the only mark that leakmagic leaves on a user's objects.
"""

import threading
from collections.abc import Sequence
from typing import Any

from leakmagic.runtime.classes import class_name

METADATA_KEY = "leakmagic.relay"
_SPAN = 512


class Relay:
    """Holds a node's children, and frees them without recursion."""

    __slots__ = ("children",)
    _thread = threading.local()

    def __init__(self, children: Sequence[object]) -> None:
        self.children = list(children)

    def __del__(self) -> None:
        pending = getattr(self._thread, "pending", None)
        if pending is not None:
            pending += self.children
            return
        self._thread.pending = pending = self.children
        try:
            while pending:
                pending.pop()
        finally:
            self._thread.pending = None


def protect(node: Any, children: Sequence[Any]) -> None:
    """Give the node a relay if it needs one. Call this for each node whose children were read.

    Sequence numbers fall along every edge that one thread made, so a path without a relay stays
    inside one span of them. The rule needs no memory of earlier walks, so partial walks add up safely.
    """
    inner = [child for child in children if child is not None and class_name(type(child)) != "AccumulateGrad"]
    number = node._sequence_nr() if inner else 0
    start = number - number % _SPAN
    for child in inner:
        if not start <= child._sequence_nr() < number and METADATA_KEY not in node.metadata:
            node.metadata[METADATA_KEY] = Relay(inner)
