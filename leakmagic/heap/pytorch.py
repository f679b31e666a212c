"""All that we ask of torch, most of it private API. A missing feature costs only its own detail.

torch is used only if the process has imported it. Tensors are read through the base class's own
descriptors, inside `Torch.unobserved`, so that no subclass, mode or hook runs.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from types import FunctionType, GetSetDescriptorType, MethodDescriptorType
from typing import Any, NamedTuple

from leakmagic.heap import unwind
from leakmagic.heap.classes import attributes, class_name, is_a, members, mro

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
_MODE_STACK = (
    "_push_on_torch_dispatch_stack",
    "_pop_torch_dispatch_stack",
    "_len_torch_dispatch_stack",
    "_get_dispatch_stack_at",
)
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
    number: Callable[[object], int] | None
    is_custom: bool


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


def flattens_memory_stats(function: FunctionType) -> bool:
    """Each `torch.cuda.memory_allocated()` leaves this closure in a cycle of 20 kB, which no leak hunter can avoid."""
    return function.__code__.co_name == "_recurse_add_to_result"


class Torch:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._core = module._C
        self.tensor_class: type = module.Tensor.__base__
        self.storage_class: type | None = getattr(self._core, "StorageBase", None)
        self._tensor_api = members(self.tensor_class)
        self._node_apis: dict[int, _NodeApi] = {}
        self._protected: dict[int, object] = {}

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
        """A caller that asks this of many tensors must go on to `inputs`, which keeps the graph safe to free."""
        return self._read(tensor, "grad_fn") if self._grad_fn_is_current(tensor) else None

    def storages(self, tensor: object) -> list[Any]:
        if self.is_python_wrapper(tensor) or self._unwrapped(tensor) is not None:
            return []
        names = _SPARSE_PARTS.get(str(self._read(tensor, "layout")))
        dense = [self._read(tensor, name) for name in names] if names else [tensor]
        getter = "untyped_storage" if "untyped_storage" in self._tensor_api else "_storage"
        storages = (self._read(part, getter) for part in dense if not self._is_copy_on_write(part))
        return [storage for storage in storages if storage is not None]

    def _is_copy_on_write(self, tensor: object) -> bool:
        """Asking for the address of such a storage would copy it."""
        try:
            return bool(self._core._is_cow_tensor(tensor))
        except _REFUSALS:
            return False

    def is_foreign(self, storage: object) -> bool:
        """Whether its memory may be someone else's, as with `from_numpy`. We can tell only that it is not resizable."""
        resizable = members(self.storage_class or object).get("resizable")
        return resizable is not None and not resizable(storage)

    def is_in_shared_memory(self, storage: object) -> bool:
        """torch calls any storage on a GPU shared."""
        is_shared = members(self.storage_class or object).get("is_shared")
        return is_shared is not None and is_shared(storage) and self.storage_facts(storage)[0] == "cpu"

    def may_hide_data(self, tensor: object) -> bool:
        """Such as an mkldnn tensor, one made from a slice of an array, or a view whose graph we may not read."""
        storages = self.storages(tensor)
        if not storages or any(map(self.is_foreign, storages)) or self.layout(tensor) != "dense":
            return True
        return bool(self._read(tensor, "requires_grad")) and not self._grad_fn_is_current(tensor)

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
        """The bytes of a plain dense tensor's own elements: less than its storage's, for a slice. Else 0."""
        if self.is_python_wrapper(tensor) or self._unwrapped(tensor) is not None or self.layout(tensor) != "dense":
            return 0
        return int((self._read(tensor, "numel") or 0) * (self._read(tensor, "element_size") or 0))

    def is_scalar(self, tensor: object) -> bool:
        return not self.is_python_wrapper(tensor) and self._read(tensor, "numel") == 1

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

    def is_node_class(self, cls: type) -> bool:
        """An instance of a Function itself has the same base as its nodes, but is none."""
        has_the_api = (
            type(members(base).get("next_functions")) is GetSetDescriptorType and "_register_hook_dict" in members(base)
            for base in mro(cls)
        )
        return any(has_the_api) and not type.__subclasscheck__(self._module.autograd.Function, cls)

    def _node_api(self, node: object) -> _NodeApi:
        api = self._node_apis.get(id(type(node)))
        if api is None:
            own: dict[str, Any] = {
                name: member
                for base in mro(type(node))[::-1]
                for name, member in members(base).items()
                if type(member) is GetSetDescriptorType or type(member) is MethodDescriptorType
            }
            kept = [(name, member) for name, member in own.items() if name == "variable" or name.startswith(_RAW_SAVED)]
            is_custom = is_a(node, self._core._FunctionBase)
            api = _NodeApi(own["next_functions"].__get__, kept, "variable" in own, own.get("_sequence_nr"), is_custom)
            self._node_apis[id(type(node))] = api
        return api

    def inputs(self, node: object) -> list[Any]:
        """The nodes that this one sends gradients to; None where an input needs none."""
        try:
            children = [child for child, _ in self._node_api(node).next_functions(node)]
        except _REFUSALS:
            return []
        inner = [child for child in children if child is not None and not self._node_api(child).is_leaf]
        # Releases with no sequence numbers drop a node's wrapper when we do, and need no protection.
        if inner and self._node_api(node).number:
            unwind.protect(node, inner)
        return children

    def protect_below(self, node: object) -> None:
        """For a node that we have looked at, and whose `inputs` we would otherwise not ask for."""
        pending = [node]
        while pending:
            if (node := pending.pop()) is not None and id(node) not in self._protected:
                self._protected[id(node)] = node
                pending += self.inputs(node)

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

    def may_hide_saved(self, node: object) -> bool:
        """An in-place operation on a view keeps its real node in C++, and so does a function written in C++."""
        return not self.shows_saved or class_name(type(node)) in ("CopySlices", "CppFunction")

    def has_pack_hook(self, node: object) -> bool:
        """Whether `saved_tensors_hooks` chose what the node saves."""
        for name, member in self._node_api(node).kept:
            with suppress(*_REFUSALS):
                raw: Any = member.__get__(node) if name.startswith(_RAW_SAVED) else ()
                if any(item.unpack_hook is not None for item in (raw if type(raw) is tuple else [raw])):
                    return True
        return False

    def node_number(self, node: object) -> int | None:
        """Nodes that one thread makes are numbered in order. A leaf's accumulator has no number."""
        api = self._node_api(node)
        try:
            if api.is_custom:  # a ctx can outlive its node. This refuses then, where some releases crash below
                members(self._core._FunctionBase)["name"](node)
            number = api.number(node) if api.number else _UNNUMBERED
        except _REFUSALS:
            return None
        return number if number < _UNNUMBERED else None

    @property
    def numbers_nodes(self) -> bool:
        return hasattr(self._core._autograd, "_get_sequence_nr")

    def next_node_number(self) -> int:
        return int(self._core._autograd._get_sequence_nr()) if self.numbers_nodes else 0

    def is_distributed(self) -> bool:
        distributed = self._module.distributed
        return bool(distributed.is_available() and distributed.is_initialized())

    def allocated(self, with_tensors: Collection[str]) -> dict[str, int]:
        """Each device allocator's own count. MPS cannot say if it is in use, so it must hold one of our tensors."""
        counts = {device: used for device, (used, _, _) in self.device_memory(with_free=False).items()}
        if "mps:0" in with_tensors:
            with suppress(*_REFUSALS):
                counts["mps:0"] = int(self._core._mps_currentAllocatedMemory())
        return counts

    def layout(self, tensor: object) -> str:
        return str(self._read(tensor, "layout")).removeprefix("torch.").replace("strided", "dense")

    @property
    def has_mode_stack(self) -> bool:
        return all(hasattr(self._core, name) for name in _MODE_STACK)

    def can_watch_operators(self) -> bool:
        """Under a dispatch mode, compiled functions raise or stay uncompiled for good."""
        counters = attributes(sys.modules.get("torch._dynamo.utils")).get("counters", {})
        return self.has_mode_stack and not (counters.get("frames") or counters.get("stats"))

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

    def _cuda_counts(self) -> Iterator[tuple[int, int, int] | None]:
        """For each device its used, peak and reserved bytes, or None: a pluggable allocator keeps no counts."""
        cuda = self._module.cuda
        for index in range(cuda.device_count() if cuda.is_initialized() else 0):
            try:
                stats = cuda.memory_stats_as_nested_dict(index)  # the usual calls each leave a cycle
                allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
                yield allocated["current"], allocated["peak"], reserved["current"]
            except (*_REFUSALS, KeyError):
                yield None

    def hides_device_memory(self) -> bool:
        return None in self._cuda_counts()

    def device_memory(self, with_free: bool = True) -> dict[str, tuple[int, int, int]]:
        """Used, peak and free bytes of each CUDA device in use. Asking any other what is free would initialise it."""
        memory = {}
        for index, counts in enumerate(self._cuda_counts()):
            used, peak, reserved = counts or (0, 0, 0)
            if reserved:
                with suppress(*_REFUSALS):
                    free = self._module.cuda.mem_get_info(index)[0] + reserved - used if with_free else 0
                    memory[f"cuda:{index}"] = (used, peak, free)
        return memory
