"""What the autograd graphs of a snapshot keep, and for which modules."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from leakmagic.features.peak.models import Module
from leakmagic.heap.graph import search
from leakmagic.heap.kinds import Family
from leakmagic.heap.names import Names


class Activation(NamedTuple):
    """A storage that a graph saves, or that of a tensor which has a graph."""

    tensor: int
    module: Module | None
    """The one whose parameters the saving operation uses or, if it uses none, the last before it that did."""
    operation: str
    """Empty if none saves it."""
    is_own: bool
    """Its graph is one that the checked code has built or extended."""


class Graphs:
    """The autograd graphs of a snapshot. It reads only the snapshot's edges, so nothing is unpacked."""

    def __init__(self, names: Names, is_in_graph: Any, parameters: Mapping[int, Module | None], since: int) -> None:
        """`is_in_graph` says which nodes' paths lead through a graph. `parameters` is by storage. The checked code's
        operations are numbered from `since`.
        """
        self._names, self._parameters, snapshot = names, parameters, names.snapshot
        nodes = np.flatnonzero(snapshot.are(slice(None), Family.TENSOR, Family.STORAGE, Family.NODE))
        families = [snapshot.reader.families[kind] for kind in snapshot.nodes["kind"][nodes].tolist()]
        self._families = dict(zip(nodes.tolist(), families, strict=True))
        self._edges: dict[int, list[int]] = defaultdict(list)
        sources, targets = snapshot.edges_into(nodes)
        for source, target in zip(sources.tolist(), nodes[targets].tolist(), strict=True):
            self._edges[source].append(target)
        is_aliased = np.isin(snapshot.addresses[nodes], [id(root.value) for root in snapshot.aliases])
        is_named = ~is_in_graph[nodes] | is_aliased
        is_named[targets[~is_in_graph[sources]]] = True
        tensors = snapshot.are(nodes, Family.TENSOR)
        named: list[int] = nodes[tensors & is_named].tolist()  # something other than a graph holds these
        self._unnamed: list[int] = nodes[tensors & ~is_named].tolist()
        self._results = [tensor for tensor in named if self._children(tensor, Family.NODE)]
        computed = {storage for tensor in self._results for storage in self.storages(tensor)}
        self._inputs = {data: tensor for tensor in named for data in self.storages(tensor) if data not in computed}
        operations = nodes[snapshot.are(nodes, Family.NODE)].tolist()
        # In the order in which they ran. An accumulator has no number, and comes first.
        numbers = {node: -1 if (number := names.node_number(node)) is None else number for node in operations}
        self._operations = sorted(operations, key=numbers.__getitem__)
        has_numbers = since > 0 and max(numbers.values()) >= 0
        self._operands = {node: self._children(node, Family.NODE) for node in operations}
        new = [node for node in operations if not has_numbers or numbers[node] >= since]
        # Each thread counts for itself, so what leads into a new operation is taken with it.
        self._own = set(search(self._operands, new))
        self.earlier_operations = [node for node in operations if node not in self._own]
        saved = (tensor for node in self._own for tensor in self._children(node, Family.TENSOR))
        self._own_storages = {storage for tensor in saved for storage in self.storages(tensor)}

    def _children(self, node: int, family: Family) -> list[int]:
        return [child for child in self._edges.get(node, ()) if self._families[child] is family]

    def storages(self, tensor: int) -> list[int]:
        """Return a tensor's storages. A second wrapper of one buffer leads to the first."""
        own = self._children(tensor, Family.STORAGE)
        return own + [first for storage in own for first in self._children(storage, Family.STORAGE)]

    def activations(self) -> dict[int, Activation]:
        """Return the activations by storage. What a name holds with no graph, such as an input batch, is left out."""
        modules, found = self._modules(), dict[int, Activation]()
        for node in self._operations:
            for tensor in self._children(node, Family.TENSOR):
                for storage in self.storages(tensor):
                    if storage not in found:
                        found[storage] = Activation(tensor, modules[node], self._names.name(node), node in self._own)
        for tensor in (*self._results, *self._unnamed):
            is_own = bool(self._own) and self._own.issuperset(self._children(tensor, Family.NODE))
            for storage in self.storages(tensor):
                found.setdefault(storage, Activation(tensor, None, "", is_own))
        return {storage: activation for storage, activation in found.items() if storage not in self._inputs}

    def saved_inputs(self) -> list[int]:
        """Return the tensors that the checked code's graphs save and a name holds, but for the parameters."""
        storages = self._own_storages.difference(self._parameters)
        return [tensor for storage, tensor in self._inputs.items() if storage in storages]

    def own_modules(self) -> set[Module | None]:
        """Return the modules whose parameters the checked code's graphs use."""
        return {self._parameters[storage] for storage in self._own_storages.intersection(self._parameters)}

    def _modules(self) -> dict[int, Module | None]:
        """Return the module that each operation belongs to."""
        modules: dict[int, Module | None] = {}
        order = {node: index for index, node in enumerate(self._operations)}
        weights: set[int] = set()  # accumulators, and what only transposes or casts them
        for node in self._operations:
            inputs = sorted(self._operands[node], key=order.__getitem__, reverse=True)
            held = [storage for tensor in self._children(node, Family.TENSOR) for storage in self.storages(tensor)]
            used = [self._parameters[storage] for storage in held if storage in self._parameters]
            if len(used) == len(held) and (inputs or used) and weights.issuperset(inputs) and len(inputs) <= 1:
                weights.add(node)
            used += map(modules.get, sorted(inputs, key=lambda operand: operand not in weights))
            modules[node] = next(filter(None, used), None)
        return modules
