"""What the user's names and frames hold in a snapshot, by path and by role."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from leakmagic.analysis.graph import Integers, nearest
from leakmagic.explain.peak.activations import Activation, Graphs
from leakmagic.explain.peak.rows import MOST_ROWS, NOTABLE_SHARE, Piece, erased, pattern, rows
from leakmagic.heap.kinds import Family
from leakmagic.heap.labels import one_line
from leakmagic.heap.models import Held, Training
from leakmagic.heap.names import Names
from leakmagic.heap.paths import Path
from leakmagic.heap.roots import Tier
from leakmagic.report import PeakPart, Role

TIERS = (Tier.USER, Tier.REBOUND, Tier.FRAME, Tier.CALLED, Tier.HISTORY, Tier.SHOWN)
"""What the snapshot must walk. A global's name comes before that of an argument to which it was passed."""


@dataclass(frozen=True)
class Alive:
    """Plain values, which pin nothing."""

    parts: tuple[PeakPart, ...] = ()
    """Largest first."""
    bytes_by_role: dict[str, int] = field(default_factory=dict)
    bytes_by_device: dict[str, int] = field(default_factory=dict)


def alive(names: Names) -> Alive:
    pieces = _Census(names).pieces()
    by_role, by_device = Counter[str](), Counter[str]()
    for piece in pieces:
        by_role[piece.role] += piece.bytes
        by_device[piece.device] += piece.bytes
    return Alive(rows(pieces), dict(+by_role), dict(+by_device))


class _Census:
    """Gives each node to the first role that claims it."""

    def __init__(self, names: Names) -> None:
        self._names, self._snapshot = names, names.snapshot
        nodes = self._snapshot.nodes
        self._signatures, self._parents = nodes["signature"].astype(np.intp), nodes["parent"]
        self._unclaimed = nodes["size"].astype(np.float64)
        classes = np.flatnonzero(self._snapshot.are(slice(None), Family.CLASS)).tolist()
        # Any object leads to its class, and a library's is none of the user's memory.
        self._unclaimed[self._below([node for node in classes if not names.is_users_class(node)])] = 0
        types = self._snapshot.reader.types
        off_host = np.flatnonzero(np.array([info.device != "cpu" for info in types], bool)[nodes["kind"]])
        self._on_device = dict(zip(self._parents[off_host].tolist(), off_host.tolist(), strict=True))
        """By storage, the node that stands for its bytes on a device."""
        self._least = NOTABLE_SHARE * self._unclaimed.sum()

    def _below(self, nodes: Sequence[int] | Integers) -> Integers:
        """For each node, whether its path leads through one like these."""
        above = self._snapshot.totals.table["parent"]
        is_marked = np.zeros(len(above), bool)
        is_marked[self._signatures[nodes]] = True
        return (nearest(above, is_marked) >= 0)[self._signatures]

    def _device(self, node: int) -> str:
        return self._snapshot.reader.types[self._snapshot.nodes["kind"][node]].device

    def _claim(self, storages: Sequence[int]) -> tuple[str, int]:
        """Their device, and the bytes that no earlier role has."""
        nodes = [self._on_device.get(storage, storage) for storage in storages]
        size = 0
        for node in nodes:
            size += max(0, self._names.data_bytes(node)) if self._unclaimed[node] else 0
            self._unclaimed[node] = 0
        return self._device(nodes[0]) if nodes else "cpu", size

    def pieces(self) -> list[Piece]:
        training = Training(self._names)
        pieces = [
            *self._tensors("parameters", training.parameters),
            *self._tensors("gradients", training.gradients),
            *self._tensors("optimizer", training.optimizer_state),
        ]
        operations = np.flatnonzero(self._snapshot.are(slice(None), Family.NODE))
        if len(operations):
            is_in_graph = self._below(operations)
            parameters = {storage: held.module for held in training.parameters for storage in held.data}
            pieces += self._activations(Graphs(self._names, is_in_graph, parameters).activations())
            pieces.append(Piece("activations", "cpu", int(self._unclaimed[operations].sum())))
            self._unclaimed[operations] = 0
        return [*pieces, *self._tensors("other", training.buffers), *self._others()]

    def _path(self, node: int) -> Path:
        return self._names.route(node).path

    def _tensors(self, role: Role, tensors: list[Held]) -> Iterator[Piece]:
        paths: dict[int, Path] = {}
        counts = Counter(self._signatures[[held.node for held in tensors]].tolist())
        for held in sorted(tensors, key=lambda held: held.path is None):
            device, size = self._claim(held.data)
            if size:
                signature = int(self._signatures[held.node])
                if not held.path and signature not in paths:
                    found = self._path(held.node)
                    paths[signature] = erased(found) if counts[signature] > 1 else found
                path = held.path or paths[signature]
                ending = path.steps[len(held.module.path.steps) :] if held.module else erased(path).steps
                yield Piece(role, device, size, path, ending, self._names.spell(held.node), 1)

    def _activations(self, activations: dict[int, Activation]) -> Iterator[Piece]:
        paths: dict[int, Path] = {}
        for storage, (tensor, module, operation) in activations.items():
            device, size = self._claim([storage])
            if not size:
                continue
            detail = self._names.spell(tensor) + (operation and f" for {operation}")
            if module:
                yield Piece("activations", device, size, module.path, module.name, detail, 1)
                continue
            if (signature := int(self._signatures[tensor])) not in paths:
                route = self._names.route(tensor)
                graph = (at for at, node in enumerate(route.nodes) if self._snapshot.family(node) is Family.NODE)
                paths[signature] = erased(Path(route.path.root, route.path.steps[: next(graph, None)]))
            yield Piece("activations", device, size, paths[signature], paths[signature], detail, 1)

    def _others(self) -> Iterator[Piece]:
        """Data goes by its signature, and all else by its root."""
        totals = np.bincount(self._signatures, self._unclaimed)
        for signature in totals.argsort()[: -2 * MOST_ROWS - 1 : -1].tolist():
            if totals[signature] >= max(1, self._least):
                yield from self._alike(np.flatnonzero((self._signatures == signature) & (self._unclaimed > 0)))
        for node in self._on_device.values():
            yield Piece("other", self._device(node), int(self._unclaimed[node]))
            self._unclaimed[node] = 0
        above = self._snapshot.totals.table["parent"]
        totals = np.bincount(nearest(above, above < 0), np.bincount(self._signatures, self._unclaimed, len(above)))
        for node in self._snapshot.roots:
            size, totals[self._signatures[node]] = int(totals[self._signatures[node]]), 0
            yield Piece("other", "cpu", size, self._path(node) if size >= self._least else None, ())

    def _alike(self, nodes: Integers) -> Iterator[Piece]:
        if not self._snapshot.reader.types[self._snapshot.nodes["kind"][nodes[0]]].is_data:
            return
        largest = int(nodes[self._unclaimed[nodes].argmax()])
        holders = [self._holder(node) for node in dict.fromkeys([largest, int(nodes[0]), int(nodes[-1])])]
        path = pattern([self._path(holder) for holder in holders])
        detail = self._names.spell(holders[0]) or one_line(self._names.describe(holders[0]))
        detail = f"{len(nodes):,}, the largest {detail}" if len(nodes) > 1 else detail
        yield Piece("other", self._device(largest), int(self._unclaimed[nodes].sum()), path, erased(path).steps, detail)
        self._unclaimed[nodes] = 0

    def _holder(self, node: int) -> int:
        """Source code names a tensor, and not its storage."""
        while self._snapshot.family(node) is Family.STORAGE and self._parents[node] >= 0:
            node = int(self._parents[node])
        return node
