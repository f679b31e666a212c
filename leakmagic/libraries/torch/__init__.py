"""All that we ask of torch, most of it private API. A feature is probed by use, and costs only itself if absent."""

import re
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

from leakmagic.heap.kinds import (
    Adapter,
    CompileListener,
    DeviceMark,
    FailedAllocation,
    Family,
    Layout,
    Mode,
    Models,
    OnModuleCall,
    OnOptimizerStep,
    StepHooks,
    Trait,
)
from leakmagic.libraries.torch import compiles, devices, errors, models, operators, passes, threads
from leakmagic.libraries.torch.nodes import NODE_BYTES, Nodes
from leakmagic.libraries.torch.scripts import Scripts
from leakmagic.libraries.torch.steps import TorchSteps
from leakmagic.libraries.torch.storages import STORAGE_OVERHEAD, DeviceMemory, Storages
from leakmagic.libraries.torch.tensors import REFUSALS, TENSOR_OVERHEAD, Tensors
from leakmagic.libraries.torch.unwind import METADATA_KEY
from leakmagic.runtime.classes import class_name, is_a, members, mro
from leakmagic.runtime.faults import Faults, Tolerating

_AUTOGRAD = re.compile(r"[/\\]torch[/\\]autograd[/\\]")


class Torch(Adapter):
    """Reads tensors, storages and autograd graphs, and torch's counters."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._storages, self._nodes = Storages(), Nodes(module)
        self._tensors, self._scripts = Tensors(module, self._storages), Scripts(module)
        self._wrappers: dict[int, bool] = {}

    def versions(self) -> dict[str, str]:
        return {"torch": str(vars(self._module).get("__version__"))}

    def layout(self, cls: type) -> Layout | None:
        if type.__subclasscheck__(self._tensors.base, cls):
            return Layout(Family.TENSOR, extra=TENSOR_OVERHEAD, parts=self._tensors.parts)
        if type.__subclasscheck__(DeviceMemory, cls):
            return Layout(Family.STORAGE, Mode.LEAF, measure=lambda memory: (0, memory.size), device=class_name(cls))
        if self._storages.is_storage_class(cls):
            return Layout(
                Family.STORAGE, extra=STORAGE_OVERHEAD, measure=self._storages.measure, parts=self._storages.parts
            )
        if self._nodes.is_node_class(cls):
            is_opaque = self._nodes.may_hide_saved(cls)
            parts, extra = self._nodes.reader(cls), NODE_BYTES - object.__sizeof__(object())
            return Layout(Family.NODE, Mode.ITEMS, extra=extra, parts=parts, is_opaque=is_opaque)
        if self._scripts.is_script_class(cls):
            return Layout(parts=self._scripts.parts)
        return Layout() if cls is self._module.device or cls is self._module.dtype else None

    @contextmanager
    def quiet(self) -> Iterator[None]:
        core = self._module._C
        was_enabled = core.is_grad_enabled()
        self._storages.can_pin = devices.can_pin(self._module)
        with self._tensors.undispatched(), self._unprofiled():
            try:
                core._set_grad_enabled(False)  # or asking for a sparse tensor's values would make a node
                yield
            finally:
                core._set_grad_enabled(was_enabled)

    @contextmanager
    def _unprofiled(self) -> Iterator[None]:
        """Keep the operators with which we read a sparse tensor out of the job's profile."""
        autograd = self._module._C._autograd
        switch = getattr(autograd, "_enable_record_function", bool) if autograd._profiler_enabled() else bool
        try:
            switch(False)
            yield
        finally:
            switch(True)

    def forget(self) -> None:
        self._storages.forget()
        self._wrappers = {}

    def is_incidental(self, obj: Any) -> bool:
        """Return whether `obj` exists because we looked: torch keeps the wrapper of a storage or a node."""
        if type(obj) is dict:
            return len(obj) == 1 and next(iter(obj), None) is METADATA_KEY
        cls = type(obj)
        if id(cls) not in self._wrappers:
            self._wrappers[id(cls)] = self._storages.is_storage_class(cls) or self._nodes.is_built_in(cls)
        return self._wrappers[id(cls)]

    def is_unavoidable_garbage(self, obj: Any) -> bool:
        """Return whether `obj` is the closure that each `torch.cuda.memory_allocated()` leaves in a cycle."""
        return type(obj) is FunctionType and obj.__code__.co_name == "_recurse_add_to_result"

    def traits(self, obj: Any) -> Collection[Trait]:
        if is_a(obj, self._tensors.base):
            traits = self._tensors.traits(obj)
            return traits if self._nodes.shows_saved else [*traits, Trait.MAY_BE_SAVED]
        if self._nodes.is_node_class(type(obj)):
            return [Trait.PACK_HOOK] if self._nodes.has_pack_hook(obj) else []
        # A node's hooks are in a dict, by handle number.
        entries = list(dict.items(obj)) if is_a(obj, dict) else []
        are_hooks = (
            type(key) is int and any("__call__" in members(cls) for cls in mro(type(hook))) for key, hook in entries
        )
        return [Trait.HOOK_TABLE] if entries and all(are_hooks) else []

    def hidden_from_compiler(self, function: Callable[..., Any]) -> Callable[..., Any]:
        with Tolerating(*REFUSALS):
            api = self._module._C._dynamo.eval_frame
            api.set_code_exec_strategy(function.__code__, api._FrameExecStrategy(*[api._FrameAction.SKIP] * 2))
            return function
        with Tolerating(*REFUSALS):  # older releases skip only the one frame, and would compile those that it calls
            api = self._module._C._dynamo.eval_frame
            switch = api.set_eval_frame

            def with_compiler_off(*args: object, **kwargs: object) -> Any:
                previous = switch(None)
                try:
                    return function(*args, **kwargs)
                finally:
                    switch(previous)

            api.skip_code(with_compiler_off.__code__)
            return with_compiler_off
        return function

    def spell(self, obj: object) -> str:
        return self._tensors.spell(obj)

    def shape(self, obj: object) -> tuple[int, ...]:
        return self._tensors.shape(obj)

    def element_bytes(self, obj: object) -> int:
        return self._tensors.element_bytes(obj)

    def host_buffer(self, obj: object) -> tuple[int, int, bool] | None:
        if is_a(obj, DeviceMemory):
            return None
        device, address, size = self._storages.location(obj)
        return (address, size, not self._storages.is_foreign(obj)) if device == "cpu" else None

    def sharers(self, obj: object) -> list[Any]:
        return (
            list(map(self._storages.first_alike, self._tensors.storages(obj))) if is_a(obj, self._tensors.base) else []
        )

    def state(self, obj: object) -> tuple[Hashable, int] | None:
        return self._tensors.state(obj) if is_a(obj, self._tensors.base) else None

    def node_number(self, node: object) -> int | None:
        return self._nodes.number(node)

    def next_node_number(self) -> int | None:
        return self._nodes.next_number()

    def allocated(self, in_use: Collection[str]) -> dict[str, int]:
        return devices.allocated(self._module, in_use)

    def device_memory(self) -> dict[str, tuple[int, int, int]]:
        return devices.memory(self._module)

    def device_marks(self) -> dict[str, DeviceMark]:
        return devices.marks(self._module, self._storages.devices)

    def is_distributed(self) -> bool:
        distributed = self._module.distributed
        return bool(distributed.is_available() and distributed.is_initialized())

    def native_names(self, functions: list[str]) -> list[str]:
        return operators.respelled(functions)

    def native_culprits(self, functions: list[str]) -> list[str]:
        return operators.culprits(functions)

    def step_hooks(self, on_step: OnOptimizerStep, on_call: OnModuleCall | None, faults: Faults) -> StepHooks:
        return TorchSteps(self._module, self.hidden_from_compiler, on_step, on_call, faults)

    def failed_allocation(self, error: BaseException, message: str) -> FailedAllocation | None:
        """Return the allocation that `error` says has failed, if any.

        Old releases have no error class for that, and the host's allocator and MPS's use none.
        """
        own = vars(self._module.cuda).get("OutOfMemoryError")
        is_own = own is not None and is_a(error, own)
        return errors.failed_allocation(message, is_own) if is_a(error, RuntimeError) else None

    def models(self) -> Models:
        return models.TorchModels(self._module, self._tensors)

    def watch_compiler(self, listener: CompileListener) -> Callable[[], None]:
        return compiles.watch(listener)

    def frees_graphs(self, code: CodeType) -> bool:
        return code.co_name in ("_engine_run_backward", "backward", "grad") and bool(_AUTOGRAD.search(code.co_filename))

    @contextmanager
    def passes_held_back(self) -> Iterator[Collection[int]]:
        with passes.held_back(self._module) as waiting:
            try:
                self._nodes.may_read_saved = True
                yield waiting
            finally:
                self._nodes.may_read_saved = False

    def has_own_threads(self) -> bool:
        return bool(devices.with_threads(self._module, self._storages.devices))

    def on_own_threads(self, errand: Callable[[], None]) -> None:
        with self._tensors.undispatched():
            threads.visit(self._module, devices.with_threads(self._module, self._storages.devices), errand)

    def unmeasured(self, has_nodes: bool) -> str:
        in_use, hiding = self._storages.devices, " and ".join(devices.hides_counts(self._module)).upper()
        unread = " and ".join(devices.unread(self._module, in_use))
        lacks = {
            "what each autograd node saves": has_nodes and not self._nodes.shows_saved,
            "the line that built the graph": has_nodes and self._nodes.next_number() is None,
            f"the {hiding} allocator's own count, and how much of the device is free": bool(hiding),
            f"memory on {unread} that no tensor shows": bool(unread),
            "memory on MPS, while no tensor is kept there": devices.may_use_mps_unseen(self._module, in_use),
        }
        details = "; ".join(detail for detail, is_lacking in lacks.items() if is_lacking)
        return f"Not measured, since this torch does not tell: {details}." if details else ""
