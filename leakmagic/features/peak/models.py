"""The models and optimizers in a snapshot, and the memory that each of their tensors has."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from leakmagic.heap.kinds import CONTAINERS, Family, Models
from leakmagic.heap.links import ENTRY_VIAS, OWN_DICT, Step, Via, links
from leakmagic.heap.names import Names
from leakmagic.heap.paths import Path
from leakmagic.runtime.classes import class_name

_STATE, _GRADIENT = Step(Via.ATTRIBUTE, "state"), Step(Via.ATTRIBUTE, "grad")
_MOST_STATE = 200_000


@dataclass(frozen=True, eq=False)
class Module:
    """A model, or a part of one."""

    path: Path
    written: Path
    """The same, as the code that can call it would spell it."""
    name: str
    """Its class's."""
    parent: "Module | None"
    is_sequence: bool
    """It only calls its parts in order."""
    is_training: bool


class Held(NamedTuple):
    """A tensor, with its memory and what holds it."""

    node: int
    data: list[int]
    """The nodes that are charged for its memory."""
    path: Path | None = None
    """Through its model or its optimizer, which the shortest path may not be."""
    module: Module | None = None


class Training:
    """Sorts the tensors of one snapshot. A tensor may be of more than one sort."""

    def __init__(self, names: Names) -> None:
        self._names, self._snapshot, self._reader = names, names.snapshot, names.snapshot.reader
        self.parameters: list[Held] = []
        self.gradients: list[Held] = []
        self.optimizer_state: list[Held] = []
        self.buffers: list[Held] = []
        """The other tensors of models."""
        self.optimizers: list[str] = []
        """Their classes' names."""
        data = np.flatnonzero(self._snapshot.are(slice(None), Family.TENSOR, Family.STORAGE))
        self._nodes = dict(zip(self._snapshot.addresses[data].tolist(), data.tolist(), strict=True))
        tensors = data[self._snapshot.are(data, Family.TENSOR)].tolist()
        for adapter in self._reader.adapters:
            if tensors and (models := adapter.models()):
                self._read(models, [n for n in tensors if self._reader.kind(self._object(n)).adapter is adapter])

    @cached_property
    def _examples(self) -> list[int]:
        """A node of each kind, or -1 where the snapshot has none."""
        kinds, examples = self._snapshot.nodes["kind"], np.full(len(self._reader.types), -1)
        examples[kinds] = np.arange(len(kinds))
        return list(examples.tolist())

    def _object(self, node: int) -> Any:
        return self._snapshot.objects[node]

    def _instances(self, is_wanted: Callable[[type], bool]) -> list[int]:
        wanted = [node >= 0 and is_wanted(type(self._object(node))) for node in self._examples]
        nodes = np.flatnonzero(np.array(wanted, bool)[self._snapshot.nodes["kind"]]).tolist()
        return [node for node in nodes if is_wanted(type(self._object(node)))]  # classes of one name share a kind

    def _held(self, models: Models, tensor: object, path: Path | None, module: Module | None = None) -> Held:
        data = [self._nodes[id(storage)] for storage in models.storages(tensor) if id(storage) in self._nodes]
        return Held(self._nodes[id(tensor)], data, path, module)

    def _read(self, models: Models, tensors: list[int]) -> None:
        places = dict(self._in_modules(models))
        for tensor in map(self._object, tensors):
            path, module = places.get(id(tensor), (None, None))
            if models.is_parameter(tensor):
                self.parameters.append(self._held(models, tensor, path, module))
            elif module:
                self.buffers.append(self._held(models, tensor, path, module))
            if id(gradient := models.gradient(tensor)) in self._nodes:
                self.gradients.append(self._held(models, gradient, path and path.then(_GRADIENT), module))
        wanted = set(self._snapshot.addresses[tensors].tolist())
        for node in self._instances(models.is_optimizer):
            self.optimizers.append(class_name(type(self._object(node))))
            state = self._state(models, node)
            self.optimizer_state += (self._held(models, value, path) for value, path in state if id(value) in wanted)

    def _in_modules(self, models: Models) -> Iterator[tuple[int, tuple[Path, Module]]]:
        """Yield each tensor's address, with its first path from an outermost module and the module that has it."""
        nodes = self._instances(models.is_module)
        members = {id(module): models.members(module) for module in map(self._object, nodes)}
        inner, seen = {id(value) for named in members.values() for _, value in named}, set[int]()
        for node in sorted(nodes, key=lambda node: id(self._object(node)) in inner):
            if id(top := self._object(node)) in seen:
                continue
            seen.add(id(top))
            route = self._names.route(node)
            pending: list[tuple[object, Path, Module | None]] = [(top, route.path, None)]
            for obj, path, parent in pending:
                written, name = self._names.as_written(route, path), class_name(type(obj))
                module = Module(path, written, name, parent, models.is_sequence(obj), models.is_training(obj))
                for step, value in members[id(obj)]:
                    if id(value) not in seen:
                        seen.add(id(value))
                        if id(value) in members:
                            pending.append((value, path.then(step), module))
                        else:
                            yield id(value), (path.then(step), module)

    def _state(self, models: Models, optimizer: int) -> Iterator[tuple[object, Path]]:
        """Yield the tensors in an optimizer's containers, with their paths.

        Other objects may lead to a whole trainer, so only those in `state` are entered.
        """
        pending = [(self._object(optimizer), self._names.route(optimizer).path, False)]
        seen = {id(self._object(optimizer))}
        for obj, path, is_state in pending:
            for step, child in links(self._reader, obj):
                if id(child) in seen or step == OWN_DICT or step.via is Via.UNNAMED:
                    continue
                family = self._reader.family(child)
                is_entered = is_state and family is Family.OTHER and not models.is_module(type(child))
                is_numbered = step.via in ENTRY_VIAS and type(step.key) is not str
                onward = path.then(Step(Via.EACH) if is_numbered else step)
                seen.add(id(child))
                if family is Family.TENSOR:
                    yield child, onward
                elif (family in CONTAINERS or is_entered) and len(pending) < _MOST_STATE:
                    pending.append((child, onward, is_state or step == _STATE))
