"""All that we ask of torch, most of it private API. A missing feature costs only its own detail.

torch is used only if the process has imported it. Tensors are read through the base class's own
descriptors, inside `Torch.unobserved`, so that no subclass, mode or hook runs.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from types import GetSetDescriptorType
from typing import Any, NamedTuple

from leakmagic.heap import unwind
from leakmagic.heap.classes import attributes, members, mro

# What torch allocates besides the data: malloc's growth per object, on torch 2.13 for x86-64.
TENSOR_OVERHEAD = 200
STORAGE_OVERHEAD = 176
NODE_OVERHEAD = 640

_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}
_UNNUMBERED = 2**63
_RAW_SAVED = "_raw_saved_"
# How torch refuses: a feature that this release lacks, or a tensor or node that has no such part.
_REFUSALS = (AttributeError, RuntimeError, TypeError)

Named = list[tuple[str, Any]]


class _NodeApi(NamedTuple):
    """A node class's descriptors that are written in C, whatever a custom Function overrides."""

    next_functions: Callable[[object], Any]
    kept: Named
    is_leaf: bool


def loaded() -> "Torch | None":
    module = sys.modules.get("torch")
    return Torch(module) if module is not None and "autograd" in vars(module) else None


def hide_from_compiler(*functions: Any) -> None:
    """For our callbacks, which Python may call inside a compiled function. dynamo would try to compile them too."""
    torch = loaded()
    with suppress(*_REFUSALS):
        api = torch._core._dynamo.eval_frame  # type: ignore[union-attr]
        for function in functions:
            api.set_code_exec_strategy(function.__code__, api._FrameExecStrategy(*[api._FrameAction.SKIP] * 2))


class Torch:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._core = module._C
        self.tensor_class: type = module.Tensor.__base__
        self.storage_class: type | None = getattr(self._core, "StorageBase", None)
        self._tensor_api = members(self.tensor_class)
        self._node_apis: dict[int, _NodeApi] = {}

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        with self.undispatched(), self._module.no_grad():
            yield

    @contextmanager
    def undispatched(self) -> Iterator[None]:
        """Enough for reading a tensor's size. It leaves the grad mode alone, so it can be used mid-operation."""
        with ExitStack() as stack:
            for name in ("DisableTorchFunction", "_DisableTorchDispatch"):
                if hasattr(getattr(self._core, name, None), "__enter__"):
                    stack.enter_context(getattr(self._core, name)())
            yield

    def _read(self, tensor: object, name: str) -> Any:
        """A property's value or a method's result; None where torch refuses."""
        member = self._tensor_api.get(name)
        if member is None:
            return None
        try:
            return member.__get__(tensor) if type(member) is GetSetDescriptorType else member(tensor)
        except _REFUSALS:
            return None

    def is_python_wrapper(self, tensor: object) -> bool:
        """Such a tensor answers even `shape` with Python code. Its data is in its attributes."""
        return bool(self._read(tensor, "_python_dispatch"))

    def _grad_fn_is_current(self, tensor: object) -> bool:
        """Reading the `grad_fn` of a view whose data changed in place would rebuild it."""
        return not self._read(tensor, "_is_view") or self._read(tensor, "_version") == 0

    def _unwrapped(self, tensor: object) -> Any:
        functorch = getattr(self._core, "_functorch", None)
        if functorch is not None and functorch.is_functorch_wrapped_tensor(tensor):
            return functorch.get_unwrapped(tensor)
        return None

    def has_graph(self, tensor: object) -> bool:
        if not self._read(tensor, "requires_grad"):
            return False
        return not (self._grad_fn_is_current(tensor) and self._read(tensor, "is_leaf"))

    def parts(self, tensor: object) -> Named:
        """What a tensor holds, besides its storage and its graph."""
        found = [(name, self._read(tensor, name)) for name in ("_base", "_backward_hooks")]
        found.append(("_post_accumulate_grad_hooks", self._read(tensor, "_post_accumulate_grad_hooks")))
        found.append(("data", self._unwrapped(tensor)))
        # Reading the gradient of any other tensor warns.
        if not self.has_graph(tensor) or self._read(tensor, "retains_grad"):
            found.append(("grad", self._read(tensor, "grad")))
        return [(name, part) for name, part in found if part is not None]

    def grad_fn(self, tensor: object) -> Any:
        """The caller must go on to `inputs`, which keeps the graph safe to free."""
        return self._read(tensor, "grad_fn") if self._grad_fn_is_current(tensor) else None

    def storages(self, tensor: object) -> list[Any]:
        if self.is_python_wrapper(tensor) or self._unwrapped(tensor) is not None:
            return []
        names = _SPARSE_PARTS.get(str(self._read(tensor, "layout")))
        dense = [self._read(tensor, name) for name in names] if names else [tensor]
        getter = "untyped_storage" if "untyped_storage" in self._tensor_api else "_storage"
        return [storage for part in dense if (storage := self._read(part, getter)) is not None]

    @cached_property
    def storages_last(self) -> bool:
        """Whether a storage keeps its wrapper. Old releases make another each time, whose address means nothing."""
        tensor = self._module.empty(1, device="cpu")
        return any(first is second for first, second in zip(self.storages(tensor), self.storages(tensor), strict=True))

    def storage_facts(self, storage: Any) -> tuple[str, int, int]:
        """Its device, address and bytes. A storage with no memory behind it has no bytes."""
        base = self.storage_class or type(storage)
        api = members(base) if self.storage_class else {n: getattr(base, n) for n in ("device", "data_ptr", "nbytes")}
        try:
            device = str(api["device"].__get__(storage))
            address = 0 if device == "meta" else api["data_ptr"](storage)
            return (device, address, api["nbytes"](storage)) if address else ("cpu", 0, 0)
        except _REFUSALS:
            return "cpu", 0, 0

    def identity(self, tensor: object) -> int:
        """The address of the C++ tensor."""
        return int(self._read(tensor, "_cdata") or id(tensor))

    def storage_bytes(self, tensor: object) -> int:
        return sum(self.storage_facts(storage)[2] for storage in self.storages(tensor))

    def extent(self, tensor: object) -> int:
        """A number that rises when the tensor's storage, or its graph, grows in place."""
        edits = self._read(tensor, "_version") if self.has_graph(tensor) else 0
        return self.storage_bytes(tensor) + (edits or 0)

    def element_bytes(self, tensor: object) -> int:
        """The bytes of a tensor's own elements: less than its storage's, for a slice."""
        if self.is_python_wrapper(tensor):
            return 0
        return int((self._read(tensor, "numel") or 0) * (self._read(tensor, "element_size") or 0))

    def spell(self, tensor: object) -> str:
        """Such as `float32[128, 10] on cuda:0, requires grad`. Never its values."""
        text = str(self._read(tensor, "dtype")).removeprefix("torch.")
        if self.is_python_wrapper(tensor):
            return text
        shape = None if self._read(tensor, "is_nested") else self._read(tensor, "shape")
        if shape is not None:
            text += str(list(shape))
        layout, device = str(self._read(tensor, "layout")), str(self._read(tensor, "device"))
        if layout in _SPARSE_PARTS:
            text += " " + layout.removeprefix("torch.")
        if device != "cpu":
            text += f" on {device}"
        return text + (", requires grad" if self._read(tensor, "requires_grad") else "")

    @staticmethod
    def is_node_class(cls: type) -> bool:
        return any(
            type(members(base).get("next_functions")) is GetSetDescriptorType and "_register_hook_dict" in members(base)
            for base in mro(cls)
        )

    def _node_api(self, node: object) -> _NodeApi:
        api = self._node_apis.get(id(type(node)))
        if api is None:
            own = {
                name: member
                for base in mro(type(node))[::-1]
                for name, member in members(base).items()
                if type(member) is GetSetDescriptorType
            }
            kept = [(name, member) for name, member in own.items() if name == "variable" or name.startswith(_RAW_SAVED)]
            api = self._node_apis[id(type(node))] = _NodeApi(own["next_functions"].__get__, kept, "variable" in own)
        return api

    def inputs(self, node: object) -> list[Any]:
        """The nodes that this one sends gradients to; None where an input needs none."""
        try:
            children = [child for child, _ in self._node_api(node).next_functions(node)]
        except _REFUSALS:
            return []
        inner = [child for child in children if child is not None and not self._node_api(child).is_leaf]
        # Releases with no sequence numbers drop a node's wrapper when we do, and need no protection.
        if inner and hasattr(node, "_sequence_nr"):
            unwind.protect(node, inner)
        return children

    def saved(self, node: object) -> Named:
        """What a node keeps for backward, without unpacking it: that would run hooks or recompute."""
        found = []
        for name, member in self._node_api(node).kept:
            try:
                raw = member.__get__(node)
                if name == "variable":
                    found.append((name, raw))
                elif type(raw) is tuple:
                    found += [
                        (f"{name.removeprefix('_raw_')}[{i}]", getattr(item, "data", None))
                        for i, item in enumerate(raw)
                    ]
                else:
                    found.append((name.removeprefix("_raw_"), raw.data))
            except _REFUSALS:
                continue
        return [(name, value) for name, value in found if value is not None] if found else found

    @property
    def shows_saved(self) -> bool:
        return hasattr(getattr(self._core._autograd, "SavedTensor", None), "data")

    def has_pack_hook(self, node: object) -> bool:
        """Whether `saved_tensors_hooks` chose what the node saves."""
        for name, member in self._node_api(node).kept:
            with suppress(*_REFUSALS):
                raw: Any = member.__get__(node) if name.startswith(_RAW_SAVED) else ()
                if any(item.unpack_hook is not None for item in (raw if type(raw) is tuple else [raw])):
                    return True
        return False

    @staticmethod
    def node_number(node: Any) -> int | None:
        """Nodes that one thread makes are numbered in order. A leaf's accumulator has no number."""
        number = int(node._sequence_nr()) if hasattr(node, "_sequence_nr") else _UNNUMBERED
        return number if number < _UNNUMBERED else None

    def next_node_number(self) -> int:
        read = getattr(self._core._autograd, "_get_sequence_nr", None)
        return int(read()) if read else 0

    def is_distributed(self) -> bool:
        distributed = self._module.distributed
        return bool(distributed.is_available() and distributed.is_initialized())

    def allocated(self, with_tensors: Collection[str]) -> dict[str, int]:
        """Each device allocator's own count. MPS cannot say if it is in use, so it must hold one of our tensors."""
        counts = {device: used for device, (used, _, _) in self.device_memory(with_free=False).items()}
        if "mps:0" in with_tensors and hasattr(self._core, "_mps_currentAllocatedMemory"):
            counts["mps:0"] = int(self._core._mps_currentAllocatedMemory())
        return counts

    def layout(self, tensor: object) -> str:
        return str(self._read(tensor, "layout")).removeprefix("torch.").replace("strided", "dense")

    def can_watch_operators(self) -> bool:
        """Under a dispatch mode, compiled functions raise or stay uncompiled for good."""
        names = ("_push_on_torch_dispatch_stack", "_pop_torch_dispatch_stack", "_len_torch_dispatch_stack")
        counters = attributes(sys.modules.get("torch._dynamo.utils")).get("counters", {})
        return all(hasattr(self._core, name) for name in names) and not (
            counters.get("frames") or counters.get("stats")
        )

    def push_mode(self, mode: object) -> bool:
        """Any object with `__torch_dispatch__` will do. Subclassing torch's mode would import dynamo."""
        if is_alone := self._core._len_torch_dispatch_stack() == 0:
            self._core._push_on_torch_dispatch_stack(mode)
        return bool(is_alone)

    def remove_mode(self, mode: object) -> None:
        """From under any that the cell has entered since."""
        core = self._core
        modes = [core._get_dispatch_stack_at(index) for index in range(core._len_torch_dispatch_stack())]
        position = next((index for index, other in enumerate(modes) if other is mode), None)
        if position is not None:
            for other in [core._pop_torch_dispatch_stack(None) for _ in modes[position:]][-2::-1]:
                core._push_on_torch_dispatch_stack(other)

    def device_memory(self, with_free: bool = True) -> dict[str, tuple[int, int, int]]:
        """Used, peak and free bytes of each CUDA device in use. Asking any other would initialise it."""
        cuda = self._module.cuda
        if not cuda.is_initialized():
            return {}
        memory = {}
        for index in range(cuda.device_count()):
            if reserved := cuda.memory_reserved(index):
                used = cuda.memory_allocated(index)
                free = cuda.mem_get_info(index)[0] + reserved - used if with_free else 0
                memory[f"cuda:{index}"] = (used, cuda.max_memory_allocated(index), free)
        return memory
