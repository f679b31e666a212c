"""The weights, buffers, gradients, optimizer state, schedules and random state of one moment."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from leakmagic.features.rewind.entries import REFUSED, StateEntry, Sweep
from leakmagic.features.rewind.lineage import Lineage
from leakmagic.features.rewind.slots import SlotOwner
from leakmagic.libraries import generators
from leakmagic.libraries.torch.tensors import REFUSALS
from leakmagic.runtime.faults import pass_on_if_the_jobs


@dataclass
class TrainingState:
    """Plain values, copies and weak references, so it keeps none of the user's objects alive."""

    entries: list[StateEntry] = field(default_factory=list)
    owners: list[SlotOwner] = field(default_factory=list)
    """The objects that the entries are in, in the order in which they were found."""
    lineages: list[Lineage] = field(default_factory=list)
    randomness: dict[tuple[int, int], Any] = field(default_factory=dict)
    """Each generator's state, by its address and its class's. Most generators take no weak reference."""

    @property
    def is_whole(self) -> bool:
        return all(entry.is_whole for entry in self.entries)

    def changes(self, sweep: Sweep) -> list[StateEntry]:
        return [entry for entry in self.entries if entry.differs(sweep)]

    def put_back(self, sweep: Sweep) -> list[tuple[StateEntry, str]]:
        """Return the entries that could not be put back, each with the reason."""
        sweep = replace(sweep, known={values.identity for entry in self.entries for values in entry.values})
        left = [(entry, why) for entry in self.entries if (why := _put_back(entry, sweep))]
        sweep.contents.synchronize()
        return left

    def note_randomness(self, found: Iterable[object]) -> None:
        for generator in found:
            if access := generators.access(type(generator)):
                self.randomness[id(generator), id(type(generator))] = access.get(generator)

    def has_randomness_only_of(self, found: Sequence[object]) -> bool:
        return {address for address, _ in self.randomness} <= set(map(id, found))

    def put_back_randomness(self, found: Sequence[object]) -> None:
        for generator in found:
            saved = self.randomness.get((id(generator), id(type(generator))))
            if saved is not None and (access := generators.access(type(generator))):
                access.set(generator, saved)


def _put_back(entry: StateEntry, sweep: Sweep) -> str:
    """One entry's failure, as when a device is out of memory, must not keep the others from being put back."""
    try:
        return entry.put_back(sweep)
    except REFUSALS as error:
        pass_on_if_the_jobs(error)
        return REFUSED
