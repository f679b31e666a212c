"""Which objects carry training from one step to the next: torch's own, a framework's, and those written by hand."""

import enum
import re
from typing import Any

from leakmagic.libraries.torch.models import TorchModels
from leakmagic.libraries.torch.tensors import Tensors
from leakmagic.runtime.classes import attributes, class_module, class_name, members, mro

TRAINING_WORD = re.compile(r"backward|grad|step|fit|train|optim|load_state_dict|[a-z]\w*[a-z]_")
"""Code that has no such name, nor an operation in place, and reaches no optimizer, is unlikely to change weights."""
_SCHEDULES = frozenset(("GradScaler", "LRScheduler", "_LRScheduler", "ReduceLROnPlateau"))
_FRAMEWORKS = ("lightning.", "pytorch_lightning.", "accelerate.")
# By class, the attributes that decide how they train next time; None for all. Others describe loaders that they keep.
_FRAMEWORKS_PROGRESS = {
    "Accelerator": ("step",),
    "_BaseProgress": None,
    "_TrainingEpochLoop": ("_batches_that_stepped",),
    "Trainer": ("should_stop",),
    "EarlyStopping": ("wait_count", "stopped_epoch", "best_score"),
}
_AVERAGER = re.compile(r"EMA|Ema(?![a-z])|MovingAverage")
_STARTING_FROM_ZERO = ("Adadelta", "Adafactor", "Adam", "Adamax", "AdamW", "Muon", "NAdam", "RAdam", "RMSprop", "SGD")
_STARTING_FROM_ONE = ("mu_product",)


class Duty(enum.Enum):
    """What the instances of a class do in training."""

    MODULE = enum.auto()
    OPTIMIZER = enum.auto()
    PROGRESS = enum.auto()  # their attributes say how far training has come
    STEPPER = enum.auto()  # the same, if they are schedulers or wrap an optimizer


class Trainers:
    """Tells such objects by their classes and attributes, and calls none of their methods."""

    def __init__(self, module: Any, tensors: Tensors) -> None:
        self._models, self._optimizer = TorchModels(module, tensors), module.optim.Optimizer

    def duty(self, cls: type) -> Duty | None:
        names = {class_name(base) for base in mro(cls)}
        if self._models.is_module(cls):
            return Duty.MODULE
        if type.__subclasscheck__(self._optimizer, cls):
            return Duty.OPTIMIZER
        if names & _SCHEDULES or _framework_base(cls) or any(map(_AVERAGER.search, names)):
            return Duty.PROGRESS
        return Duty.STEPPER if any("step" in members(base) for base in mro(cls)) else None

    def is_schedule(self, stepper: object) -> bool:
        """Return whether an object with a `step` method serves an optimizer, or is one that was written by hand.

        One that holds a model is the user's trainer, whose counters may be what its leak depends on.
        """
        held = [type(value) for value in list(attributes(stepper).values())]
        serves = any(map(self._models.is_optimizer, [type(stepper), *held]))
        return serves and not any(map(self._models.is_module, held))

    def progress(self, keeper: object) -> dict[Any, Any]:
        """Return the attributes of a scheduler, a scaler or the like that may say how far training has come."""
        own, names = attributes(keeper), _FRAMEWORKS_PROGRESS.get(_framework_base(type(keeper)))
        return dict(own) if names is None else {name: own[name] for name in names if name in own}

    def is_torchs(self, obj: object) -> bool:
        """Return whether the object's class is one of torch's own."""
        return class_module(type(obj)).partition(".")[0] == "torch"

    def bounds_its_lists(self, optimizer: object) -> bool:
        return self.is_torchs(optimizer) and class_name(type(optimizer)) == "LBFGS"

    def first_value(self, optimizer: object, group: dict[str, Any], name: object) -> float | None:
        """Return what to fill an entry of a parameter's state with, for the next step to be as its first.

        Return None if only an absent entry is known to do that.
        """
        is_known = self.is_torchs(optimizer) and class_name(type(optimizer)) in _STARTING_FROM_ZERO
        dampening = group.get("dampening", 0)  # SGD does not dampen its first step
        if not (is_known and type(dampening) in (int, float) and dampening == 0):
            return None
        return 1 if name in _STARTING_FROM_ONE else 0


def _framework_base(cls: type) -> str:
    names = (class_name(base) for base in mro(cls) if class_module(base).startswith(_FRAMEWORKS))
    return next((name for name in names if name in _FRAMEWORKS_PROGRESS), "")
