"""Saves the training state among the objects that a search has found."""

import enum
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from types import ModuleType
from typing import Any

from leakmagic.features.rewind.copies import Copy, CopyFile
from leakmagic.features.rewind.entries import (
    GradientEntry,
    PlainEntry,
    Stake,
    StateEntry,
    Sweep,
    TensorEntry,
    Values,
    is_plain,
)
from leakmagic.features.rewind.lineage import Lineage
from leakmagic.features.rewind.optimizers import OptimizerEntry, parameters_of, states_of
from leakmagic.features.rewind.search import Search
from leakmagic.features.rewind.slots import ABSENT, Slot, SlotOwner, Special, entries_of
from leakmagic.features.rewind.state import TrainingState
from leakmagic.libraries.torch.scripts import Scripts
from leakmagic.libraries.torch.trainers import TRAINING_WORD, Duty
from leakmagic.runtime.classes import attributes, is_a, takes_weak_references
from leakmagic.runtime.interpreter import referents

_SPARE_BYTES = 256 << 20
"""So much is copied of what is not expected to change, or twice the trained weights, to cover their averages."""
_MOST_TWINS = 8
"""A weight has at most so many moments and averages. More tensors of its shape are data."""
_DEEPEST, _LONGEST_SCHEDULE = 3, 1000
_NOWHERE = SlotOwner("", lambda: None)


class _Need(enum.Enum):
    """How likely a tensor is to change."""

    OPTIMIZED = enum.auto()
    TRAINABLE = enum.auto()
    BUFFER = enum.auto()  # a forward pass alone can change it. One of integers is small, or is quantized weights
    SPARE = enum.auto()


class Capture:
    """Builds one state. Drop it before the user's code runs."""

    def __init__(self, sweep: Sweep, scripts: Scripts, names: Callable[[], object], earlier: TrainingState) -> None:
        """`names` gives the frontend's arguments. The owners of `earlier` are used again, and its unchanged copies."""
        self._sweep, self._contents, self._trainers, self._scripts = sweep, sweep.contents, sweep.trainers, scripts
        self._owners = {id(owner.find()): owner for owner in earlier.owners}
        self._arguments = SlotOwner("", names)
        copies = (copy for entry in earlier.entries for values in entry.values for copy in values.copies)
        self._copies = {copy.span.key: copy for copy in copies if not sweep.has_changed(copy)}
        self.state = TrainingState()
        self._needs: dict[StateEntry, _Need] = {}
        self._placed: set[int] = set()
        """The addresses of the tensors that have an entry."""
        self._listed: set[int] = set()
        self._loose_slots: set[tuple[int, object]] = set()
        self._optimized: set[int] = set()
        self._may_train = False

    def read(self, search: Search) -> None:
        on_duty = [(obj, duty) for obj, duty in search.on_duty if takes_weak_references(type(obj))]
        optimizers = [obj for obj, duty in on_duty if duty is Duty.OPTIMIZER]
        self._optimized = {id(tensor) for optimizer in optimizers for _, tensor in parameters_of(optimizer)}
        self._may_train = bool(optimizers) or any(map(TRAINING_WORD.fullmatch, search.words))
        for obj, duty in on_duty:
            if duty is Duty.MODULE:
                self._read_module(obj)
        for optimizer in optimizers:
            self._read_optimizer(optimizer)
        for obj, duty in on_duty:
            if duty in (Duty.OPTIMIZER, Duty.PROGRESS) or (duty is Duty.STEPPER and self._trainers.is_schedule(obj)):
                self._read_progress(obj)
        modules = {id(obj) for obj, duty in on_duty if duty is Duty.MODULE}
        for holder, route, value, is_assigned_first in search.variables:
            if id(value) in modules and holder is not None and not is_assigned_first:
                modules.remove(id(value))
                self.state.lineages.append(Lineage(Slot(self._owner(holder), route), value, self._owner))
        placed = len(self.state.entries)
        self._read_loose_tensors(search)
        for entry in self.state.entries[placed:]:
            entry.is_loose = True

    def save(self, file: CopyFile, changed: Collection[Slot] | None = None) -> None:
        """Make the copies that there is room for, the likeliest to be needed first.

        After a run, `changed` are the slots in which it changed the model. With none, nothing is likely to be needed.
        """
        copies: dict[_Need, list[Copy]] = {need: [] for need in _Need}
        is_training = self._may_train if changed is None else bool(changed)
        for entry, need in self._needs.items():
            if changed and entry.slot in changed:
                need = _Need.OPTIMIZED
            elif not (is_training or (need is _Need.BUFFER and changed is None)):
                need = _Need.SPARE
            copies[need] += (copy for values in entry.values for copy in values.copies)
        trained: set[Copy] = set()
        for need in (_Need.OPTIMIZED, _Need.TRAINABLE, _Need.BUFFER):
            if file.save(copies[need]):
                trained.update(copies[need])
        allowance = max(_SPARE_BYTES, 2 * sum(copy.span.size for copy in trained))
        spare = []
        for copy in sorted(dict.fromkeys(copies[_Need.SPARE]), key=lambda copy: copy.span.size):
            if (allowance := allowance - copy.span.size) >= 0:
                spare.append(copy)
        while not file.save(spare):
            del spare[len(spare) // 2 :]

    def _owner(self, obj: Any) -> SlotOwner:
        """Return the same owner for an object each time. Only the target's own namespaces are held strongly."""
        owner = self._owners.get(id(obj))
        if owner is None:
            owner = self._owners[id(obj)] = SlotOwner("", lambda: obj) if type(obj) is dict else SlotOwner.of(obj)
        if id(obj) not in self._listed:
            self._listed.add(id(obj))
            self.state.owners.append(owner)
        return owner

    def _add(self, entry: StateEntry, need: _Need = _Need.SPARE) -> None:
        self.state.entries.append(entry)
        self._needs[entry] = need

    def _values(self, tensor: object) -> Values:
        self._placed.add(id(tensor))
        if (spans := self._contents.spans(tensor)) is None:
            return Values(self._contents, tensor, None)
        for span in spans:
            if span.key not in self._copies:
                self._copies[span.key] = Copy(span)
        return Values(self._contents, tensor, [self._copies[span.key] for span in spans])

    def _add_tensor(self, slot: Slot, tensor: object, stake: Stake, follows_slot: bool = True) -> None:
        contents = self._contents
        is_tied = id(tensor) in self._placed and contents.is_parameter(tensor)
        if is_tied or not contents.has_values(tensor):
            return
        is_trained = contents.is_trained(tensor)
        need = _Need.OPTIMIZED if id(tensor) in self._optimized else _Need.TRAINABLE
        if not is_trained:
            need = _Need.BUFFER if "_buffers" in slot.route and contents.is_floating(tensor) else _Need.SPARE
        entry = TensorEntry(slot, stake, self._values(tensor), is_trained)
        entry.follows_slot = follows_slot
        self._add(entry, need)
        if follows_slot and (is_trained or contents.is_parameter(tensor)):
            gradient = contents.gradient(tensor)
            if gradient is None or contents.form(gradient):
                values = None if gradient is None else self._values(gradient)
                self._add(GradientEntry(slot.then(Special.GRADIENT), values), need)

    def _read_module(self, module: object) -> None:
        own, top = attributes(module), Slot(self._owner(module), ())
        for table in ("_parameters", "_buffers"):
            for key, tensor in entries_of(own.get(table)):
                if self._contents.is_tensor(tensor):
                    self._add_tensor(top.then(table).then(key), tensor, Stake.MODEL)
        for key, value in entries_of(own):
            if self._contents.is_tensor(value):
                self._add_tensor(top.then(key), value, Stake.MODEL if self._contents.is_trained(value) else Stake.NONE)
        if type(own.get("training")) is bool:
            self._add(PlainEntry(top.then("training"), Stake.NONE, own["training"]))
        if self._scripts.is_script_class(type(module)):
            self._read_script(module)

    def _read_script(self, module: object) -> None:
        """TorchScript keeps a module's tensors in C++, so each sweep asks for them again."""
        find, scripts = self._owner(module).find, self._scripts
        owner = SlotOwner(self._owner(module).name, lambda: dict(scripts.parts(find())))
        for name, tensor in scripts.parts(module):
            if self._contents.is_tensor(tensor):
                self._add_tensor(Slot(owner, (name,)), tensor, Stake.MODEL)

    def _read_optimizer(self, optimizer: object) -> None:
        top = Slot(self._owner(optimizer), ())
        for number, group in entries_of(attributes(optimizer).get("param_groups")):
            slot = top.then("param_groups").then(number)
            for key, value in entries_of(group):
                if key != "params":
                    self._read_setting(slot.then(key), value, replaces_tensors=False)
                    continue
                for position, tensor in entries_of(value):
                    if self._contents.is_tensor(tensor) and id(tensor) not in self._placed:
                        self._add_tensor(slot.then(key).then(position), tensor, Stake.MODEL)
        states = states_of(optimizer)
        memories = [
            {name: self._saved(value) for name, value in states.get(id(tensor), {}).items() if type(name) is str}
            for _, tensor in parameters_of(optimizer)
        ]
        self._add(OptimizerEntry(top.then("state"), memories), _Need.OPTIMIZED)

    def _saved(self, value: Any, may_be_list: bool = True) -> Any:
        if type(value) is list and may_be_list:
            return [self._saved(item, may_be_list=False) for item in value]
        return self._values(value) if self._contents.is_tensor(value) else value if is_plain(value) else ABSENT

    def _read_progress(self, keeper: object) -> None:
        top, is_torchs = Slot(self._owner(keeper), ()), self._trainers.is_torchs(keeper)
        first, tables = len(self.state.entries), {}
        for key, value in entries_of(self._trainers.progress(keeper)):
            if key not in ("state", "param_groups", "defaults") and type(key) is str:
                self._read_setting(top.then(key), value, is_torchs)
                if is_a(value, dict) and not is_torchs:
                    tables[top.then(key)] = dict.__len__(value)
        for entry in self.state.entries[first:]:
            if type(entry) is PlainEntry:
                entry.tables = tables

    def _read_setting(self, slot: Slot, value: Any, replaces_tensors: bool, may_be_list: bool = True) -> None:
        """Save a number or a tensor, or those in a list."""
        if is_plain(value):
            self._add(PlainEntry(slot, Stake.MODEL, value, replaces_tensors))
        elif self._contents.is_tensor(value):
            self._add_tensor(slot, value, Stake.MODEL)
        elif type(value) is list and may_be_list and len(value) <= _LONGEST_SCHEDULE:
            for position, item in entries_of(value):
                self._read_setting(slot.then(position), item, replaces_tensors, may_be_list=False)

    def _read_loose_tensors(self, search: Search) -> None:
        """Save the weights that no module has, and their twins: tensors of a weight's shape, such as its average."""
        contents = self._contents
        trained = list(filter(contents.is_trained, search.tensors))
        weights = Counter(map(contents.shape, trained))
        loose = [tensor for tensor in search.tensors if id(tensor) not in self._placed] if weights else []
        shapes = list(map(contents.shape, loose))
        counts, has_large = Counter(shapes), any(max(shape, default=0) > 1 for shape in weights)
        wanted = {
            id(tensor)
            for tensor, shape in zip(loose, shapes, strict=True)
            if counts[shape] <= _MOST_TWINS * weights[shape] and (max(shape, default=0) > 1 or not has_large)
        }
        wanted |= {id(tensor) for tensor in trained if id(tensor) not in self._placed}
        if not wanted:
            return
        holders = _holders(search.levels, wanted)
        for holder, route, value, is_assigned_first in search.variables:
            if id(value) in wanted:
                owner = self._arguments if holder is None else self._owner(holder)
                self._read_wanted(Slot(owner, route), value, wanted, weights, follows_slot=not is_assigned_first)
        # Reading an object's attributes may have given it a `__dict__`, which the search has not seen.
        for holder in (*holders, *(owner.find() for owner in self.state.owners if owner.name)):
            for key, value in entries_of(attributes(holder)):
                if id(value) in wanted:
                    self._read_wanted(Slot(self._owner(holder), (key,)), value, wanted, weights)
        for tensor in trained:  # such as an argument of a `partial`
            if id(tensor) not in self._placed:
                self._add_tensor(Slot(_NOWHERE, ("a tensor",)), tensor, Stake.MODEL, follows_slot=False)

    def _read_wanted(
        self, slot: Slot, value: Any, wanted: set[int], shapes: Collection[tuple[int, ...]], follows_slot: bool = True
    ) -> None:
        contents, place = self._contents, (id(slot.holder()), slot.route[-1])
        if place in self._loose_slots:  # several functions may name one variable
            return
        self._loose_slots.add(place)
        if contents.is_tensor(value):
            if contents.is_trained(value):
                self._add_tensor(slot, value, Stake.MODEL, follows_slot)
            elif follows_slot and not contents.has_graph(value):
                self._add_tensor(slot, value, Stake.NONE)
        elif follows_slot and sum(type(key) is not Special for key in slot.route) <= _DEEPEST:
            for key, item in entries_of(value):
                # Beside other twins, a tensor with one element is a bias's.
                if id(item) in wanted or (contents.is_tensor(item) and contents.shape(item) in shapes):
                    self._read_wanted(slot.then(key), item, wanted, shapes)


def _holders(levels: list[list[Any]], wanted: set[int]) -> list[Any]:
    """Add the containers that lead to what is `wanted` to that, and return the other objects that hold any of it."""
    found = []
    for level in reversed(levels):
        for obj in level if _holds_any(level, wanted) else ():
            if _holds_any([obj], wanted):
                if is_a(obj, dict) or is_a(obj, list) or is_a(obj, tuple):
                    wanted.add(id(obj))
                elif takes_weak_references(type(obj)) and not is_a(obj, ModuleType):
                    found.append(obj)
    return found


def _holds_any(objects: Iterable[object], wanted: set[int]) -> bool:
    return not wanted.isdisjoint(map(id, referents(*objects)))
