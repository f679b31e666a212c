"""What the user's names and frames hold in a snapshot, by path and by role."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from leakmagic.features.peak.activations import Activation, Graphs
from leakmagic.features.peak.checkpoints import Checkpoint, best_checkpoint
from leakmagic.features.peak.models import Held, Module, Training
from leakmagic.features.peak.rows import MOST_ROWS, NOTABLE_SHARE, Piece, erased, pattern, rows
from leakmagic.features.peak.variables import Shares, shares
from leakmagic.heap.graph import Integers, nearest
from leakmagic.heap.kinds import Family
from leakmagic.heap.labels import one_line
from leakmagic.heap.names import Names
from leakmagic.heap.paths import Path
from leakmagic.heap.roots import Tier
from leakmagic.heap.variables import Variables
from leakmagic.report import PeakPart, Role
from leakmagic.runtime.origin import is_library
from leakmagic.units import plural

TIERS = (Tier.USER, Tier.REBOUND, Tier.FRAME, Tier.CALLED, Tier.HISTORY, Tier.SHOWN)
"""What the snapshot must walk. A global's name comes before that of an argument to which it was passed."""
_LEAST_DATA, _MOST_SIGNATURES, _FEW = 1000, 200, 3
_Claimed = list[tuple[Activation, str, int]]
"""Each with its device and its bytes."""


class GraphFacts(NamedTuple):
    """What the advice needs to know of the autograd graphs that the checked code has built or extended."""

    checkpoint: Checkpoint | None = None
    has_batch: bool = False
    is_evaluating: bool = False
    """Each module with activations is in eval mode."""
    weight_copies: int = 0
    """The bytes of the activations that are only weights in another dtype, as autocast makes them."""
    gradient_bytes: int = 0
    """What the gradients of all their models' parameters would take."""
    unrelated: Mapping[tuple[str, str], int] = {}
    """By role and device, the bytes of other graphs and of other models' gradients, which no advice would free."""


@dataclass(frozen=True)
class Alive:
    """What is alive at one moment of a run, as plain values that pin nothing."""

    parts: tuple[PeakPart, ...] = ()
    """Largest first."""
    bytes_by_role: dict[str, int] = field(default_factory=dict)
    bytes_by_device: dict[str, int] = field(default_factory=dict)
    bytes_by_role_and_device: dict[tuple[str, str], int] = field(default_factory=dict)
    shares: Shares = field(default_factory=dict)
    graph: GraphFacts = field(default_factory=GraphFacts)
    optimizers: tuple[str, ...] = ()
    """Their classes' names."""
    functions: tuple[CodeType, ...] = ()
    """Those that the user wrote."""
    offsets: dict[CodeType, int] = field(default_factory=dict)
    """How far each running function had got. The snapshot may be from before the peak's line, or from after it."""


def alive(
    names: Names,
    stack: Sequence[CodeType] = (),
    since: int | None = None,
    offsets: Mapping[CodeType, int] | None = None,
) -> Alive:
    """Return what is alive in a snapshot, by path and by role.

    `stack` is what the run has called, the innermost first. The locals of libraries at its end are temporary.
    `since` is the number that autograd had for its next node before the measured runs.
    `offsets` says how far each function on the run's thread has got.
    """
    census = _Census(names, set(takewhile(lambda code: is_library(code.co_filename), stack)), since or 0)
    by_role, by_device, by_both = Counter[str](), Counter[str](), Counter[tuple[str, str]]()
    for piece in census.pieces:
        by_role[piece.role] += piece.bytes
        by_device[piece.device] += piece.bytes
        by_both[piece.role, piece.device] += piece.bytes
    return Alive(
        rows(census.pieces),
        dict(+by_role),
        dict(+by_device),
        dict(+by_both),
        census.shares,
        census.graph,
        tuple(census.training.optimizers),
        tuple(function.code for function in Variables(names).functions(None)),
        dict(offsets or {}),
    )


def _model(module: Module | None) -> str:
    return module.path.root if module else ""


class _Census:
    """Gives each node to the first role that claims it."""

    def __init__(self, names: Names, passing_code: Collection[CodeType], since: int) -> None:
        self._names, self._snapshot, self._since = names, names.snapshot, since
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
        passing = [node for node, root in self._snapshot.roots.items() if root.code in passing_code]
        self._is_passing = self._below(passing)
        self._least = NOTABLE_SHARE * self._unclaimed.sum()
        self.shares, self.training, self.graph = shares(self._snapshot, self._unclaimed), Training(names), GraphFacts()
        self.pieces = list(self._pieces())

    def _below(self, nodes: Sequence[int] | Integers) -> Any:
        """Return, for each node, whether its path leads through a node with the signature of one of these."""
        above = self._snapshot.totals.table["parent"]
        is_marked = np.zeros(len(above), bool)
        is_marked[self._signatures[nodes]] = True
        return (nearest(above, is_marked) >= 0)[self._signatures]

    def _device(self, node: int) -> str:
        return self._snapshot.reader.types[int(self._snapshot.nodes["kind"][node])].device

    def _claim(self, storages: Sequence[int]) -> tuple[str, int]:
        """Claim the bytes of these storages that no earlier role has, and return their device and that size."""
        nodes = [self._on_device.get(storage, storage) for storage in storages]
        size = 0
        for node in nodes:
            size += max(0, self._names.data_bytes(node)) if self._unclaimed[node] else 0
            self._unclaimed[node] = 0
        return self._device(nodes[0]) if nodes else "cpu", size

    def _pieces(self) -> Iterator[Piece]:
        yield from self._tensors("parameters", self.training.parameters)
        yield from self._tensors("gradients", self.training.gradients)
        yield from self._tensors("optimizer", self.training.optimizer_state)
        yield from self._tensors("other", self.training.buffers)
        if len(operations := np.flatnonzero(self._snapshot.are(slice(None), Family.NODE))):
            parameters = {storage: held.module for held in self.training.parameters for storage in held.data}
            graphs = Graphs(self._names, self._below(operations), parameters, self._since)
            claimed = [(saved, *self._claim([storage])) for storage, saved in graphs.activations().items()]
            claimed = [(saved, device, size) for saved, device, size in claimed if size]
            yield from self._activations(claimed)
            self.graph = self._graph_facts(graphs, claimed)
            yield Piece("activations", "cpu", int(self._unclaimed[operations].sum()))
            self._unclaimed[operations] = 0
        yield from self._others()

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
                yield Piece(role, device, size, path, ending, self._spell(held.node))

    def _activations(self, claimed: _Claimed) -> Iterator[Piece]:
        """Yield the activations by module or, where that would take too many rows, by its class."""
        places = {saved.module: erased(saved.module.path) for saved, _, _ in claimed if saved.module}
        is_by_class, paths = len(set(places.values())) > MOST_ROWS, dict[int, Path]()
        for (tensor, module, operation, _), device, size in claimed:
            detail = self._spell(tensor) + (operation and f", saved by {operation}")
            if module:
                likeness, noun = (
                    (module.name, f"{module.name} activation") if is_by_class else (places[module], "tensor")
                )
                yield Piece("activations", device, size, module.path, likeness, detail, noun)
                continue
            if (signature := int(self._signatures[tensor])) not in paths:
                route = self._names.route(tensor)
                graph = (index for index, node in enumerate(route.nodes) if self._snapshot.family(node) is Family.NODE)
                paths[signature] = erased(Path(route.path.root, route.path.steps[: next(graph, None)]))
            yield Piece("activations", device, size, paths[signature], paths[signature], detail)

    def _graph_facts(self, graphs: Graphs, claimed: _Claimed) -> GraphFacts:
        models = set(map(_model, graphs.own_modules()))  # the forward pass may not have reached every layer
        parameters = [held for held in self.training.parameters if _model(held.module) in models]
        unrelated = Counter({("activations", "cpu"): int(self._unclaimed[graphs.earlier_operations].sum())})
        for saved, device, size in claimed:
            if not saved.is_own:
                unrelated["activations", device] += size
        others = {data for held in self.training.gradients if _model(held.module) not in models for data in held.data}
        for node in (self._on_device.get(storage, storage) for storage in others):
            unrelated["gradients", self._device(node)] += max(0, self._names.data_bytes(node))
        modules = [(saved.module, size) for saved, _, size in claimed if saved.is_own and saved.module]
        weights = {self._form(held.node) for held in parameters}
        shapes, inputs = {shape for shape, _ in weights}, graphs.saved_inputs()
        forms = [(self._form(saved.tensor), size) for saved, _, size in claimed if saved.is_own]
        batch = self._names.shape(max(inputs, key=self._names.element_bytes))[:1] if inputs else ()
        return GraphFacts(
            best_checkpoint(modules),
            batch > (1,) if inputs else bool(modules),
            bool(modules) and not any(module.is_training for module, _ in modules),
            sum(size for form, size in forms if form[0] in shapes and form not in weights),
            sum(self._names.element_bytes(held.node) for held in parameters),
            dict(+unrelated),
        )

    def _form(self, tensor: int) -> tuple[tuple[int, ...], int]:
        """Return a tensor's sizes in sorted order, and its bytes."""
        return tuple(sorted(self._names.shape(tensor))), self._names.element_bytes(tensor)

    def _spell(self, tensor: int) -> str:
        """Return a tensor's dtype and shape. Its role says the rest."""
        return self._names.spell(tensor).removesuffix(", requires grad")

    def _others(self) -> Iterator[Piece]:
        """Yield what no role has claimed: data by its signature, and all else by its root."""
        data = np.flatnonzero(self._unclaimed >= _LEAST_DATA)
        data = data[self._snapshot.are(data, Family.STORAGE, Family.ARRAY, Family.BUFFER)]
        totals = np.bincount(self._signatures[data], self._unclaimed[data])
        groups: dict[Path, list[Integers]] = defaultdict(list)
        for signature in totals.argsort()[: -_MOST_SIGNATURES - 1 : -1].tolist():
            if totals[signature] >= max(1, self._least / _FEW):
                nodes = data[self._signatures[data] == signature]
                groups[erased(self._path(self._holder(int(nodes[0]))), names=True)].append(nodes)
        for group in groups.values():  # a few entries of a dict keep their names
            yield from map(self._alike, group if len(group) <= _FEW else [np.concatenate(group)])
        for node in self._on_device.values():
            yield Piece(self._role(node), self._device(node), int(self._unclaimed[node]))
            self._unclaimed[node] = 0
        above = self._snapshot.totals.table["parent"]
        totals = np.bincount(nearest(above, above < 0), np.bincount(self._signatures, self._unclaimed, len(above)))
        for node in self._snapshot.roots:
            size, totals[self._signatures[node]] = int(totals[self._signatures[node]]), 0
            yield Piece(self._role(node), "cpu", size, self._path(node) if size >= self._least else None, noun="")

    def _role(self, node: int) -> Role:
        return "temporary" if self._is_passing[node] else "other"

    def _alike(self, nodes: Integers) -> Piece:
        largest = int(nodes[self._unclaimed[nodes].argmax()])
        holders = [self._holder(node) for node in dict.fromkeys([largest, int(nodes[0]), int(nodes[-1])])]
        path = pattern([self._path(holder) for holder in holders])
        is_tensor = self._snapshot.family(holders[0]) is not Family.STORAGE
        detail = (is_tensor and self._names.spell(holders[0])) or one_line(self._names.describe(holders[0]))
        detail = f"{plural(len(nodes), 'object')}, such as {detail}" if len(nodes) > 1 else detail
        size, self._unclaimed[nodes] = int(self._unclaimed[nodes].sum()), 0
        return Piece(self._role(largest), self._device(largest), size, path, erased(path).steps, detail, "")

    def _holder(self, node: int) -> int:
        """Return the tensor that wraps a storage, which is what source code names, or else the node itself."""
        parent = int(self._parents[node])
        is_wrapped = parent >= 0 and self._snapshot.family(parent) in (Family.STORAGE, Family.TENSOR)
        return self._holder(parent) if is_wrapped and self._snapshot.family(node) is Family.STORAGE else node
