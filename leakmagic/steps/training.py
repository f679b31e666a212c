"""Finds the steps of training, and of inference, with no help from the user."""

import weakref
from collections.abc import Callable, Hashable

from leakmagic import libraries
from leakmagic.heap.kinds import OnModuleCall, OnOptimizerStep, StepHooks
from leakmagic.libraries.imports import ImportWatch
from leakmagic.runtime.faults import Faults

# A critic steps up to so many times an iteration. What comes more seldom is an epoch's work.
_MOST_REPEATS = 10
# So many newcomers in a row mean that each pass makes its own, and none will come again.
_MOST_STRANGERS = 32


class _Leader:
    """Of the things that are called in each pass, picks one whose calls count the passes. It keeps none alive."""

    def __init__(self) -> None:
        self._key: Hashable = None
        self._reference: Callable[[], object] = lambda: None
        self._calls = 0
        self._since: dict[Hashable, int] = {}
        """How often each of the others has been called since the leader was."""
        self._patience = 1
        self._strangers = 0
        self._next: tuple[Hashable, int, int] = None, 0, 0
        """What last came just after the leader: its key, the leader's calls then, and those since the time before."""

    def counts(self, callee: object, key: Hashable, may_be_many: bool = False) -> bool:
        if key == self._key:
            self._strangers = 0
            return self._lead(callee, key, self._patience)
        is_next = not self._since
        calls = self._since[key] = self._since.get(key, 0) + 1
        if calls > 1:
            self._strangers = 0
        elif not may_be_many:
            self._strangers += 1
        if calls > self._patience or self._strangers > _MOST_STRANGERS or self._reference() is None:
            return self._lead(callee, key, patience=1)
        if is_next:
            last_key, then, last_gap = self._next
            gap = self._calls - then
            self._next = key, self._calls, gap
            if key == last_key and 1 < gap == last_gap <= _MOST_REPEATS:  # the leader repeats within a pass
                self._lead(callee, key, _MOST_REPEATS)
        return False

    def _lead(self, callee: object, key: Hashable, patience: int) -> bool:
        self._key, self._reference, self._patience = key, weakref.ref(callee), patience
        self._calls += 1
        self._since = {}
        return True


class _Hooks:
    """The hooks of each library that trains, from the moment that it is imported."""

    def __init__(self, on_step: OnOptimizerStep, on_call: OnModuleCall | None, faults: Faults) -> None:
        self._on_step, self._on_call, self._faults = on_step, on_call, faults
        self._imports = ImportWatch()
        self._hooks: list[StepHooks] = []

    def start(self) -> None:
        for library in libraries.TRAINERS:
            self._imports.when_imported(library, lambda library=library: self._attach(library))  # type: ignore[misc]

    def stop(self) -> None:
        """Take the hooks off. Call it at any time, from any thread, any number of times."""
        self._imports.close()
        hooks, self._hooks = self._hooks, []
        for library_hooks in hooks:
            library_hooks.close()

    def _attach(self, library: str) -> None:
        with self._faults.losing("the steps of training"):
            for adapter in libraries.loaded(library):
                if hooks := adapter.step_hooks(self._on_step, self._on_call, self._faults):
                    self._hooks.append(hooks)
                    hooks.open()


class OptimizerSteps(_Hooks):
    """Tells of every optimizer's steps, but for those that one takes inside another's."""

    def __init__(self, on_step: Callable[[object], None], faults: Faults) -> None:
        super().__init__(lambda optimizer, *step: on_step(optimizer), None, faults)


class TrainingSteps(_Hooks):
    """Tells of each training iteration and, until the first, of each call of the outermost module."""

    def __init__(self, on_iteration: Callable[[], None], on_module_call: Callable[[str], None], faults: Faults) -> None:
        super().__init__(self._note_step, self._note_call, faults)
        self._on_iteration, self._on_module_call = on_iteration, on_module_call
        self._optimizers, self._modules = _Leader(), _Leader()

    def resume_module_calls(self) -> None:
        """Watch module calls until the next iteration. That is costly, so ask only once none has come for a while."""
        self._watch_modules(True)

    def _watch_modules(self, on: bool) -> None:
        for hooks in self._hooks:
            hooks.watch_modules(on)

    def _note_step(self, optimizer: object, work: Hashable, is_in_backward: bool) -> None:
        if self._optimizers.counts(optimizer, work, may_be_many=is_in_backward):
            self._watch_modules(False)
            self._on_iteration()

    def _note_call(self, callee: object, name: str) -> None:
        if self._modules.counts(callee, id(callee)):
            self._on_module_call(name)
