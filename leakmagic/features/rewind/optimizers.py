"""What an optimizer remembers of its parameters. Most optimizers make that only in their first step."""

from typing import Any

from leakmagic.features.rewind.entries import (
    GREW,
    HAS_GRAPH,
    MAY_GROW,
    NO_COPY,
    Stake,
    StateEntry,
    Sweep,
    Values,
    is_plain,
    is_same,
)
from leakmagic.features.rewind.slots import ABSENT, Slot
from leakmagic.runtime.classes import attributes, is_a

Memory = dict[str, Any]
"""One parameter's state, with `Values` in place of tensors, and `ABSENT` in place of what cannot be saved."""


def parameters_of(optimizer: object) -> list[tuple[dict[str, Any], Any]]:
    """Return each parameter, after its group."""
    groups = attributes(optimizer).get("param_groups")
    return [
        (group, parameter)
        for group in (groups if type(groups) is list else ())
        if type(group) is dict and type(group.get("params")) is list
        for parameter in group["params"]
    ]


def states_of(optimizer: object) -> dict[int, dict[Any, Any]]:
    """Return each parameter's state, by the parameter's address."""
    table: Any = attributes(optimizer).get("state")
    items = list(dict.items(table)) if is_a(table, dict) else []
    return {id(parameter): state for parameter, state in items if type(state) is dict}


class OptimizerEntry(StateEntry):
    """The state of all the parameters of one optimizer."""

    def __init__(self, slot: Slot, memories: list[Memory]) -> None:
        """`memories` are in the order of `parameters_of`. A parameter beyond those had no state."""
        super().__init__(slot, Stake.MODEL)
        self._memories = memories
        self.values = [item for memory in memories for item in _flat(memory) if type(item) is Values]

    def _pairs(self) -> list[tuple[dict[str, Any], Any, dict[Any, Any], Memory]]:
        """Return each parameter that has a table of state: its group, itself, that table, and what was saved."""
        optimizer = self.slot.owner.find()
        states, memories = states_of(optimizer), iter(self._memories)
        rows = ((group, parameter, next(memories, {})) for group, parameter in parameters_of(optimizer))
        return [(group, tensor, states[id(tensor)], memory) for group, tensor, memory in rows if id(tensor) in states]

    def differs(self, sweep: Sweep) -> bool:
        return any(
            len(memory) != len(state) or any(_differs(sweep, memory[name], state.get(name)) for name in memory)
            for _, _, state, memory in self._pairs()
        )

    def put_back(self, sweep: Sweep) -> str:
        if not self.is_whole:
            return NO_COPY if self.differs(sweep) else ""
        optimizer, table = self.slot.owner.find(), self.slot.get()
        for (_, tensor), memory in zip(parameters_of(optimizer), self._memories, strict=False):
            if memory and is_a(table, dict) and sweep.trainers.is_torchs(tensor):  # so its `__hash__` is not the user's
                dict.setdefault(table, tensor, {})
        pairs = self._pairs()
        is_torchs = sweep.trainers.is_torchs(optimizer)
        # All the parameters are judged together, since one of them may make a growing tensor look like a moment.
        obstacles = (_obstacle(sweep, optimizer, tensor, state, memory) for _, tensor, state, memory in pairs)
        obstacle = next(filter(None, obstacles), "")
        for group, tensor, state, memory in pairs:
            if obstacle and (not is_torchs or _obstacle(sweep, optimizer, tensor, state, memory)):
                for values in (item for item in _flat(memory) if type(item) is Values):
                    for copy in values.copies:
                        sweep.restore(copy)
                state.update(
                    (name, item) for name, item in memory.items() if is_plain(item) and is_plain(state.get(name))
                )
            elif memory:
                _refill(sweep, state, memory)
            else:
                _reset(sweep, optimizer, group, state)
        return obstacle


def _flat(table: dict[Any, Any]) -> list[Any]:
    return [item for value in table.values() for item in (value if type(value) is list else [value])]


def _differs(sweep: Sweep, saved: Any, value: Any) -> bool:
    if type(saved) is list:
        is_alike = type(value) is list and len(value) == len(saved)
        return not is_alike or any(_differs(sweep, *pair) for pair in zip(saved, value, strict=True))
    return saved.differ_from(sweep, value) if type(saved) is Values else not (saved is ABSENT or is_same(saved, value))


def _obstacle(sweep: Sweep, optimizer: object, parameter: object, state: dict[Any, Any], memory: Memory) -> str:
    """Return why putting this state back could hide a leak, or an empty string."""
    contents = sweep.contents
    tensors = [item for item in _flat(state) if contents.is_tensor(item)]
    if any(map(contents.has_graph, tensors)):
        return HAS_GRAPH
    if contents.form(parameter) and not all(map(contents.form, tensors)):  # a sparse momentum gains entries
        return GREW
    if sweep.trainers.bounds_its_lists(optimizer):
        return ""
    lengths = set(contents.shape(parameter))
    if sweep.trainers.is_torchs(optimizer):
        lengths.add(1)  # in a factored moment. In another optimizer it may be the first row of a history
    for name, value in state.items():
        saved = memory.get(name) if type(name) is str else ABSENT
        if type(saved) is Values:
            is_bounded = saved.fit(sweep, value)
        elif type(saved) is list:
            is_bounded = type(value) is list and len(value) == len(saved)
        elif contents.is_tensor(value):
            is_bounded = set(contents.shape(value)) <= lengths
        else:
            is_bounded = is_plain(value) or (saved is ABSENT and bool(memory))
        if not is_bounded or (memory and type(name) is str and name not in memory):
            return MAY_GROW
    return ""


def _refill(sweep: Sweep, state: dict[Any, Any], memory: Memory) -> None:
    for name in [name for name in state if type(name) is str and name not in memory]:
        del state[name]
    for name, saved in memory.items():
        if (value := _restored(sweep, saved, state.get(name, ABSENT))) is not ABSENT:
            state[name] = value


def _restored(sweep: Sweep, saved: Any, value: Any) -> Any:
    """Return `value` with what was saved put back in it, or else something to take its place."""
    if type(saved) is list:
        items = value if type(value) is list else []
        restored = [_restored(sweep, item, items[at] if at < len(items) else ABSENT) for at, item in enumerate(saved)]
        if any(item is ABSENT for item in restored):
            return value
        items[:] = restored
        return items
    if type(saved) is not Values:
        return value if saved is ABSENT else saved
    if saved.is_in(sweep, value):
        for copy in saved.copies:
            sweep.restore(copy)
        return value
    if saved.form:
        return saved.rebuilt(sweep.contents, sweep.contents.form(value) if saved.fit(sweep, value) else None)
    if saved.fit(sweep, value):
        saved.write_to(sweep.contents, value)
    return value


def _reset(sweep: Sweep, optimizer: object, group: dict[str, Any], state: dict[Any, Any]) -> None:
    """Make the parameter's next step its first: in place if the optimizer is known, and else by emptying its state."""
    for name, value in list(state.items()):
        first = sweep.trainers.first_value(optimizer, group, name)
        if first is None:
            state.clear()
            return
        if sweep.contents.is_tensor(value):
            sweep.contents.fill(value, first)
        elif value is not None:
            state[name] = type(value)(first)
