"""The parts of a saved state. Each can tell whether it has changed, and put itself back without hiding a leak."""

import enum
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from leakmagic.features.rewind.copies import Copy
from leakmagic.features.rewind.slots import ABSENT, Slot
from leakmagic.libraries.torch.contents import Contents, DenseForm, Span
from leakmagic.libraries.torch.tensors import REFUSALS
from leakmagic.libraries.torch.trainers import Trainers
from leakmagic.runtime.classes import class_flags, is_a
from leakmagic.runtime.faults import Tolerating

_IS_ON_HEAP = 1 << 9
_PLAIN = frozenset(map(id, (bool, int, float, type(None))))
# Why an entry was not put back, as the report says it.
GREW = "changed in size"
HAS_GRAPH = "part of an autograd graph"
MAY_GROW = "left alone, so as not to hide a leak"
NO_COPY = "not copied"
IS_SHARED = "replaced by a tensor that is used elsewhere"
UNREADABLE = "of a kind that cannot be copied"
REFUSED = "refused by torch"


class Stake(enum.IntEnum):
    """What a change of an entry means."""

    NONE = 0  # nothing by itself: such an entry is put back only along with the others
    GRADIENT = 1
    MODEL = 2


@dataclass
class Sweep:
    """One pass over a state, which compares or writes."""

    contents: Contents
    trainers: Trainers
    is_thorough: bool = False
    """Every byte is compared, and not only those of tensors that show a sign of change."""
    is_exact: bool = False
    """A gradient that did not exist is removed. Otherwise it is zeroed, which leaves a run's use of memory as usual."""
    known: set[tuple[int, object]] = field(default_factory=set)
    """The `identity` of each tensor in the state."""
    _changed: dict[Copy, bool] = field(default_factory=dict)

    def has_changed(self, copy: Copy) -> bool:
        """As the copy's own method, but tied weights are compared once."""
        if copy not in self._changed:
            self._changed[copy] = copy.has_changed(self.is_thorough)
        return self._changed[copy]

    def restore(self, copy: Copy) -> None:
        if copy.is_whole and self.has_changed(copy):
            copy.write_to(copy.span)
            self._changed[copy] = False


def is_plain(value: object) -> bool:
    """Return whether the value is a number, None or a pair of those, which we may hold and compare."""
    if type(value) is tuple:
        return len(value) == 2 and all(id(type(item)) in _PLAIN or _is_numpys(item) for item in value)
    return id(type(value)) in _PLAIN or _is_numpys(value)


def _is_numpys(value: object) -> bool:
    return is_a(value, np.number) and not class_flags(type(value)) & _IS_ON_HEAP


def is_same(saved: object, value: object) -> bool:
    return saved is value or (type(saved) is type(value) and is_plain(value) and bool(saved == value))


class Values:
    """What a tensor held, and where."""

    def __init__(self, contents: Contents, tensor: object, copies: list[Copy] | None) -> None:
        """`copies` is None if the tensor's memory cannot be reached."""
        self.copies, self.is_readable = copies or [], copies is not None
        self.form, self._version = contents.form(tensor), contents.version(tensor)
        self.identity = id(tensor), tuple(copy.span.key for copy in self.copies)

    @property
    def is_whole(self) -> bool:
        return self.is_readable and all(copy.is_whole for copy in self.copies)

    def is_in(self, sweep: Sweep, tensor: object) -> bool:
        """Return whether the tensor still has the memory that was copied."""
        contents = sweep.contents
        if not contents.is_tensor(tensor):
            return False
        is_there = tuple(span.key for span in contents.spans(tensor) or ()) == self.identity[1]
        if is_there and contents.version(tensor) != self._version:
            for copy in self.copies:
                copy.suspect()
            return self.is_readable
        return is_there

    def differ_from(self, sweep: Sweep, tensor: object) -> bool:
        if self.is_in(sweep, tensor):
            return any(map(sweep.has_changed, self.copies))
        if not self.is_readable or not self.fit(sweep, tensor):
            return True
        spans, form = sweep.contents.spans(tensor) or [], sweep.contents.form(tensor)
        is_alike = [span.size for span in spans] == [copy.span.size for copy in self.copies]
        return not (is_alike and form == self.form and all(map(Copy.equals, self.copies, spans)))

    def fit(self, sweep: Sweep, tensor: object) -> bool:
        """Return whether the tensor has the size that was saved."""
        if not sweep.contents.is_tensor(tensor):
            return False
        if form := sweep.contents.form(tensor):
            return self.form is not None and form.shape == self.form.shape
        sizes = [span.size for span in sweep.contents.spans(tensor) or ()]
        return self.form is None and sizes == [copy.span.size for copy in self.copies]

    def write_to(self, contents: Contents, tensor: object) -> None:
        for copy, span in zip(self.copies, contents.spans(tensor) or (), strict=True):
            copy.write_to(span)

    def overwrite(self, contents: Contents, tensor: object) -> None:
        """Write the values to a dense tensor of their shape, which may have another dtype, device or strides."""
        form = contents.form(tensor)
        if form and self.form and form == self.form._replace(device=form.device):
            self.write_to(contents, tensor)
        else:
            contents.copy(tensor, self.rebuilt(contents, form))

    def rebuilt(self, contents: Contents, like: DenseForm | None = None) -> Any:
        """Return a new dense tensor with the values. It takes the dtype and the device of `like`, if that is given."""
        assert self.form
        tensor = contents.empty(self.form._replace(device=(like or self.form).device))
        self.write_to(contents, tensor)
        return contents.converted(tensor, (like or self.form).dtype)


class StateEntry:
    """One part of a state."""

    def __init__(self, slot: Slot, stake: Stake) -> None:
        self.slot, self.stake = slot, stake
        self.values: list[Values] = []
        """Those of its tensors."""
        self.is_loose = False
        """It is in no module, optimizer or scheduler."""
        self._given: list[Span] = []

    def _giving(self, contents: Contents, tensor: object) -> object:
        """Remember the memory of a tensor that we have made for the slot, and return the tensor."""
        self._given = contents.spans(tensor) or []
        for span in self._given:
            span.let_go()
        return tensor

    def _has_given(self, contents: Contents, tensor: object) -> bool:
        """Return whether a run has kept that memory. The code then overwrites it in place, and so may we."""
        keys = [span.key for span in self._given]
        return bool(keys) and keys == [span.key for span in contents.spans(tensor) or ()]

    @property
    def is_whole(self) -> bool:
        return all(values.is_whole for values in self.values)

    def differs(self, sweep: Sweep) -> bool:
        raise NotImplementedError

    def put_back(self, sweep: Sweep) -> str:
        """Return why that could not be done, or an empty string."""
        raise NotImplementedError


class PlainEntry(StateEntry):
    """A number, a flag or None."""

    def __init__(self, slot: Slot, stake: Stake, value: object, replaces_tensors: bool = False) -> None:
        """Unless `replaces_tensors`, a tensor in its place is left there if it could be one that grows."""
        super().__init__(slot, stake)
        self._value, self._replaces_tensors = value, replaces_tensors
        self.tables: dict[Slot, int] = {}
        """The lengths of the dicts beside it. If one has grown, the number may be the key of a leak, and stays."""

    def differs(self, sweep: Sweep) -> bool:
        value = self.slot.get()
        return (is_plain(value) or sweep.contents.is_tensor(value)) and not is_same(self._value, value)

    def put_back(self, sweep: Sweep) -> str:
        if not self.differs(sweep):
            return ""
        if any(is_a(table := slot.get(), dict) and dict.__len__(table) > size for slot, size in self.tables.items()):
            return MAY_GROW
        if sweep.contents.is_tensor(value := self.slot.get()):
            if sweep.contents.has_graph(value):
                return HAS_GRAPH
            if sweep.contents.shape(value) and not self._replaces_tensors:
                return GREW
        self.slot.set(self._value)
        return ""


class TensorEntry(StateEntry):
    """A tensor. Its memory gets its bytes back, and if the slot has other memory by now, so does the slot."""

    def __init__(self, slot: Slot, stake: Stake, values: Values, is_trained: bool) -> None:
        super().__init__(slot, stake)
        self.values, self._is_trained = [values], is_trained
        self.was_shared = False
        """Something else held the tensor too, and may count on the slot having that very object."""
        self.follows_slot = True
        """False for a variable that the code assigns before it reads it."""

    def _tensor(self) -> Any:
        return self.slot.get() if self.follows_slot else ABSENT

    def differs(self, sweep: Sweep) -> bool:
        [values], tensor = self.values, self._tensor()
        is_different = tensor is not ABSENT and values.differ_from(sweep, tensor)
        return is_different or any(map(sweep.has_changed, values.copies))

    def put_back(self, sweep: Sweep) -> str:
        contents, [values] = sweep.contents, self.values
        is_shared, tensor = self.slot.is_shared(), self._tensor()
        is_in_place = values.is_in(sweep, tensor)
        if contents.is_parameter(tensor) and contents.is_trained(tensor) != self._is_trained:
            with Tolerating(*REFUSALS):
                contents.assign(tensor, "requires_grad", self._is_trained)
        for copy in values.copies:
            sweep.restore(copy)
        if not values.is_whole:
            return NO_COPY if self.differs(sweep) else ""
        if is_in_place or not (is_plain(tensor) or contents.is_tensor(tensor)):
            return ""
        if is_plain(tensor):
            if values.form:
                self._bind(contents, values.rebuilt(contents))
            return ""
        if contents.spans(tensor) is None:  # such as one that has moved to the meta device
            return UNREADABLE
        if not values.fit(sweep, tensor):
            return GREW
        return self._refill(sweep, tensor, is_shared) if values.differ_from(sweep, tensor) else ""

    def _refill(self, sweep: Sweep, tensor: object, is_shared: bool) -> str:
        """Give the slot's new tensor the values. If it may be a batch or in a log too, they go in other memory."""
        contents, [values] = sweep.contents, self.values
        is_same_object = self.was_shared and id(tensor) == values.identity[0]
        if (id(tensor), tuple(span.key for span in contents.spans(tensor) or ())) in sweep.known:
            is_ours = False  # the code has tied two weights, or swapped two buffers
        else:
            is_ours = not is_shared or is_same_object or contents.is_parameter(tensor)
        if values.form and (self._has_given(contents, tensor) or (is_ours and contents.owns_its_memory(tensor))):
            with Tolerating(*REFUSALS):
                values.overwrite(contents, tensor)
                return ""
        if contents.has_graph(tensor):  # other memory would add to what the graph keeps
            return HAS_GRAPH
        if contents.is_a_slice(tensor) and not contents.is_parameter(tensor):
            return IS_SHARED
        if not values.form:
            if is_ours:
                values.write_to(contents, tensor)
            return "" if is_ours else IS_SHARED
        rebuilt = self._giving(contents, values.rebuilt(contents, contents.form(tensor)))
        if is_ours:
            with Tolerating(*REFUSALS):  # as for a tensor that was made in inference mode
                contents.assign(tensor, "data", rebuilt)
                return ""
        return "" if not contents.is_parameter(tensor) and self._bind(contents, rebuilt) else IS_SHARED

    def _bind(self, contents: Contents, tensor: object) -> bool:
        contents.assign(tensor, "requires_grad", self._is_trained)
        return self.slot.set(tensor)


class GradientEntry(StateEntry):
    """The gradient of the tensor that holds the slot. One that is sparse or has a graph may be a leak, and stays."""

    def __init__(self, slot: Slot, values: Values | None) -> None:
        super().__init__(slot, Stake.GRADIENT)
        self.values = [values] if values else []

    def _gradient(self, contents: Contents) -> Any:
        tensor = self.slot.holder()
        if not contents.is_tensor(tensor) or contents.has_graph(tensor):
            return ABSENT
        gradient = contents.gradient(tensor)
        is_kept = gradient is not None and (contents.has_graph(gradient) or not contents.form(gradient))
        return ABSENT if is_kept else gradient

    def differs(self, sweep: Sweep) -> bool:
        if (gradient := self._gradient(sweep.contents)) is ABSENT:
            return False
        return self.values[0].differ_from(sweep, gradient) if self.values else gradient is not None

    def put_back(self, sweep: Sweep) -> str:
        contents, tensor = sweep.contents, self.slot.holder()
        if not self.differs(sweep):
            return ""
        is_private = contents.owns_its_gradient(tensor)
        gradient, values = contents.gradient(tensor), next(iter(self.values), None)
        form = None if gradient is None else contents.form(gradient)
        is_in_place = form is not None and (is_private or self._has_given(contents, gradient))
        if not values:
            if not form or sweep.is_exact or not contents.is_trained(tensor):
                contents.assign(tensor, "grad", None)
            elif is_in_place:
                contents.fill(gradient, 0)
            else:
                contents.fill(zeros := contents.empty(form), 0)
                contents.assign(tensor, "grad", self._giving(contents, zeros))
        elif values.is_in(sweep, gradient):
            for copy in values.copies:
                sweep.restore(copy)
        elif values.is_whole and values.form and values.form.shape == contents.shape(tensor):
            if is_in_place:
                values.overwrite(contents, gradient)
            else:
                contents.assign(tensor, "grad", self._giving(contents, values.rebuilt(contents, contents.form(tensor))))
        return ""
