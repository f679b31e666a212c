"""Keeps two states of the user's training: the one that the first run started from, and the one that it left."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from leakmagic import libraries
from leakmagic.features.rewind.capture import Capture
from leakmagic.features.rewind.copies import CopyFile
from leakmagic.features.rewind.entries import NO_COPY, UNREADABLE, Stake, StateEntry, Sweep, TensorEntry
from leakmagic.features.rewind.optimizers import OptimizerEntry, parameters_of
from leakmagic.features.rewind.search import Search
from leakmagic.features.rewind.slots import Slot, SlotOwner
from leakmagic.features.rewind.state import TrainingState
from leakmagic.libraries.generators import default_generators
from leakmagic.libraries.torch.contents import Contents
from leakmagic.libraries.torch.scripts import Scripts
from leakmagic.libraries.torch.trainers import Trainers
from leakmagic.runtime.other_threads import others_waiting
from leakmagic.steps.target import Target

T = TypeVar("T")
MADE_LATE = "first made or found after the first run"


class Rewinder:
    """Call its methods between runs, on our own thread, inside the torch adapter's `quiet`."""

    def __init__(self, target: Target, torch: Any, file: CopyFile) -> None:
        self._target, self._torch, self._file = target, torch, file
        self._contents = Contents(torch)
        self._trainers = Trainers(torch, self._contents)
        self._start, self._result = TrainingState(), TrainingState()
        self._late = TrainingState()
        """The part of the result that the start lacks. It is the nearest that there is to a start for those entries."""
        self.stake = Stake.NONE
        """The most that a run has been seen to change."""
        self.uncopied: list[StateEntry] = []
        """What a run has changed in the model, and no copy can put back."""
        self.left: dict[Slot, str] = {}
        """The parts of the model that were not put back, each with the reason."""

    def save_start(self) -> None:
        self._start = self._capture(self._sweep(), TrainingState())

    def save_result(self, stepped: Sequence[object]) -> None:
        """Call after the first run. `stepped` are the optimizers that it used, which the search may have missed."""
        sweep = self._sweep(is_thorough=True)
        changed = {entry.slot for entry in self._note_changes(self._start, sweep)}
        if self.uncopied:
            return
        self._result = self._capture(sweep, self._start, changed, stepped)
        if changed:
            needed = [entry for entry in self._result.entries if entry.slot in changed]
            self.uncopied = [entry for entry in needed if not entry.is_whole]
        self._adopt_late_entries()

    def has_model_changed(self) -> bool:
        return any(entry.stake is Stake.MODEL for entry in self._start.changes(self._sweep(is_thorough=True)))

    def look_for_changes(self) -> None:
        """Call after each later run, which may be the first to train, or to change what has no copy."""
        sweep = self._sweep()
        if self.stake < Stake.MODEL or not self._start.is_whole:
            self._note_changes(self._start, sweep)
        self.left |= {entry.slot: MADE_LATE for entry in self._note_changes(self._late, sweep)}

    def rewind(self, is_exact: bool) -> None:
        """Put the start back. With `is_exact`, so that the next run repeats the first, random numbers and all."""
        sweep = replace(self._sweep(), is_exact=is_exact)
        self._put_back(self._start, sweep)
        self._put_back(self._late, sweep)
        if is_exact:
            self._put_back_randomness(self._start)

    def differs_from_result(self) -> bool:
        """Return whether the latest run has left other weights than the first did, besides the parts in `left`."""
        sweep = self._sweep(is_thorough=True)
        weights = (entry for entry in self._result.entries if type(entry) is TensorEntry and entry.stake is Stake.MODEL)
        return any(entry.differs(sweep) for entry in weights if entry.slot not in self.left)

    def put_back_result(self) -> None:
        """Leave what the first run left. It may be called again, if an interrupt ends it."""
        if not self.stake:
            return
        sweep = replace(self._sweep(is_thorough=True), is_exact=True)
        if self.stake is Stake.MODEL:
            self._put_back_randomness(self._result)
            self._find_successors()
        self._put_back(self._result, sweep)

    def _sweep(self, is_thorough: bool = False) -> Sweep:
        self._contents.synchronize()
        for lineage in self._start.lineages:
            lineage.follow()
        return Sweep(self._contents, self._trainers, is_thorough)

    def _search(self, use: Callable[[Search], T], also: Sequence[object] = ()) -> T:
        """Search, and `use` what was found. That holds the user's objects, so their other threads wait meanwhile."""
        with others_waiting(libraries.hidden_from_compilers):
            return use(Search(self._target, self._contents, self._trainers, also))

    def _put_back_randomness(self, state: TrainingState) -> None:
        found = default_generators(self._torch)
        if not state.has_randomness_only_of(found):
            found += self._search(lambda search: search.generators)
        state.put_back_randomness(found)

    def _read(self, sweep: Sweep, earlier: TrainingState, search: Search) -> Capture:
        target = self._target

        def arguments() -> dict[str, object]:
            return {root.name: root.value for root in target.roots() if root.scope is None}

        capture = Capture(sweep, Scripts(self._torch), arguments, earlier)
        capture.read(search)
        capture.state.note_randomness(default_generators(self._torch) + search.generators)
        return capture

    def _capture(
        self, sweep: Sweep, earlier: TrainingState, changed: Collection[Slot] | None = None, also: Sequence[object] = ()
    ) -> TrainingState:
        capture = self._search(partial(self._read, sweep, earlier), also)
        self._contents.synchronize()
        capture.save(self._file, changed)
        for entry in capture.state.entries:
            if type(entry) is TensorEntry:
                entry.was_shared = entry.slot.is_shared()
        return capture.state

    def _note_changes(self, state: TrainingState, sweep: Sweep) -> list[StateEntry]:
        """Return the parts of the model that differ from the state."""
        changes = state.changes(sweep)
        self.stake = max([self.stake, *(entry.stake for entry in changes)])
        in_model = [entry for entry in changes if entry.stake is Stake.MODEL]
        self.uncopied += (entry for entry in in_model if not entry.is_whole and entry not in self.uncopied)
        return in_model

    def _adopt_late_entries(self) -> None:
        """Find a start for what the first run has made. An optimizer that it made for old weights starts afresh."""
        slots = {entry.slot for entry in self._start.entries}
        spans = {key for entry in self._start.entries for values in entry.values for key in values.identity[1]}
        weights = {values.identity[0] for entry in self._start.entries for values in entry.values}
        late = []
        for entry in self._result.entries:
            is_known = entry.slot in slots or any(set(values.identity[1]) & spans for values in entry.values)
            if is_known or entry.stake is not Stake.MODEL or entry.is_loose:
                continue
            optimized = parameters_of(entry.slot.owner.find()) if type(entry) is OptimizerEntry else []
            if self.stake is Stake.MODEL and any(id(tensor) in weights for _, tensor in optimized):
                self._start.entries.append(OptimizerEntry(entry.slot, []))
            else:
                late.append(entry)
        self._late = TrainingState(late)

    def _put_back(self, state: TrainingState, sweep: Sweep) -> None:
        for entry, why in state.put_back(sweep):
            if entry.stake is Stake.MODEL:
                self.left.setdefault(entry.slot, reason_for(entry) if why == NO_COPY else why)

    def _find_successors(self) -> None:
        """Let the objects that the last run has made stand for those that the first one made, which are gone.

        A new head must match the backbone that it was trained with.
        """
        old = set(self._start.owners)
        if gone := [owner for owner in self._result.owners if owner.find() is None and owner not in old]:
            known = [*old, *self._result.owners]
            found = self._search(partial(self._read, self._sweep(), TrainingState(owners=known))).state.owners
            old.update(known)
            if _names(new := [owner for owner in found if owner not in old]) == _names(gone):
                for owner, successor in zip(gone, new, strict=True):
                    owner.find = successor.find


def _names(owners: Sequence[SlotOwner]) -> list[str]:
    return [owner.name for owner in owners]


def reason_for(uncopied: StateEntry) -> str:
    return NO_COPY if all(values.is_readable for values in uncopied.values) else UNREADABLE
