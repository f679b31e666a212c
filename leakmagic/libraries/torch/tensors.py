"""Tensors, read through the base class's own descriptors, so that no subclass, mode or hook runs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import GetSetDescriptorType
from typing import Any

from leakmagic.heap.kinds import Parts, Trait
from leakmagic.libraries.torch.storages import Storages
from leakmagic.runtime.classes import members
from leakmagic.runtime.faults import pass_on_if_the_jobs

# malloc's growth per tensor besides its storage, on torch 2.13 for x86-64.
TENSOR_OVERHEAD = 200
# How torch refuses: a feature that this release lacks, or a tensor or node that has no such part.
REFUSALS = (AttributeError, RuntimeError, TypeError)

_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def _context_class(core: Any, name: str) -> Any:
    cls = getattr(core, name, None)
    return cls if hasattr(cls, "__enter__") else nullcontext


class Tensors:
    """Reads tensors. Call its methods inside `undispatched`."""

    def __init__(self, module: Any, storages: Storages) -> None:
        self._core, self._strided, self.memory = module._C, module.strided, storages
        self.base: type = module.Tensor.__base__
        self._api = {
            name: member.__get__ if type(member) is GetSetDescriptorType else member
            for name, member in members(self.base).items()
        }
        self._without_functions = _context_class(self._core, "DisableTorchFunction")
        self._without_dispatch = _context_class(self._core, "_DisableTorchDispatch")
        self._storage = "untyped_storage" if "untyped_storage" in self._api else "_storage"

    @contextmanager
    def undispatched(self) -> Iterator[None]:
        """Turn off subclasses' and modes' overrides. The grad mode stays, so this is safe in an operation."""
        with self._without_functions(), self._without_dispatch():
            yield

    def _read(self, tensor: object, name: str) -> Any:
        """Return a property's value or a method's result; None where torch refuses."""
        try:
            return self._api[name](tensor) if name in self._api else None
        except REFUSALS as error:
            pass_on_if_the_jobs(error)
            return None

    def is_python_wrapper(self, tensor: object) -> bool:
        """Return whether the tensor keeps its data in attributes. Such a tensor answers even `shape` in Python."""
        return bool(self._read(tensor, "_python_dispatch"))

    def _grad_fn_is_current(self, tensor: object) -> bool:
        """Return whether `grad_fn` is safe to read. For a view that changed in place, reading would rebuild it."""
        return not self._read(tensor, "_is_view") or self._read(tensor, "_version") == 0

    def _unwrapped(self, tensor: object) -> Any:
        try:
            functorch = self._core._functorch
            return functorch.get_unwrapped(tensor) if functorch.is_functorch_wrapped_tensor(tensor) else None
        except REFUSALS as error:
            pass_on_if_the_jobs(error)
            return None

    def _has_graph(self, tensor: object) -> bool:
        if not self._read(tensor, "requires_grad"):
            return False
        return not (self._grad_fn_is_current(tensor) and self._read(tensor, "is_leaf"))

    def is_trained(self, tensor: object) -> bool:
        return bool(self._read(tensor, "requires_grad")) and not self._has_graph(tensor)

    def gradient(self, tensor: object) -> object:
        return self._gradient(tensor, self._has_graph(tensor))

    def _gradient(self, tensor: object, has_graph: bool) -> object:
        """Return the gradient of a leaf, or of a tensor that retains one. Reading any other gradient warns."""
        return self._read(tensor, "grad") if not has_graph or self._read(tensor, "retains_grad") else None

    def parts(self, tensor: object) -> Parts:
        """Return what the tensor holds, each part always in the same position so that signatures stay apart."""
        read, has_graph, storages = self._read, self._has_graph(tensor), self.storages(tensor)
        if self.memory.can_pin and len(storages) == 1:
            self.memory.note_if_pinned(storages[0], partial(read, tensor, "is_pinned"))
        return [
            ("grad_fn", read(tensor, "grad_fn") if has_graph and self._grad_fn_is_current(tensor) else None),
            ("grad", self._gradient(tensor, has_graph)),
            ("_base", read(tensor, "_base")),
            ("data", self._unwrapped(tensor)),
            *[(name, read(tensor, name)) for name in _HOOKS],
            *[("untyped_storage()", storage) for storage in storages],
        ]

    def storages(self, tensor: object) -> list[Any]:
        if self.is_python_wrapper(tensor) or self._unwrapped(tensor) is not None:
            return []
        layout = self._read(tensor, "layout")
        names = None if layout is self._strided else _SPARSE_PARTS.get(str(layout))
        dense = [self._read(tensor, name) for name in names] if names else [tensor]
        storages = [self._read(part, self._storage) for part in dense if not self._is_copy_on_write(part)]
        return [storage for storage in storages if storage is not None]

    def _is_copy_on_write(self, tensor: object) -> bool:
        """Return whether the tensor is a lazy clone. Asking for its storage's address would copy the data."""
        try:
            return bool(self._core._is_cow_tensor(tensor))
        except REFUSALS as error:
            pass_on_if_the_jobs(error)
            return False

    def traits(self, tensor: object) -> list[Trait]:
        storages = self.storages(tensor)
        # Such as an mkldnn tensor, one made from a slice of an array, or a view whose graph we may not read.
        hides_data = not storages or any(map(self.memory.is_foreign, storages)) or self.layout(tensor) != "dense"
        hides_graph = self._read(tensor, "requires_grad") and not self._grad_fn_is_current(tensor)
        found = {
            Trait.OPAQUE: hides_data or hides_graph,
            Trait.SCALAR: not self.is_python_wrapper(tensor) and self._read(tensor, "numel") == 1,
            Trait.NEEDS_GRAD: self._read(tensor, "requires_grad"),
            Trait.NEVER_WRITTEN: not hides_data and self._read(tensor, "_version") == 0,
            Trait.SHARED_MEMORY: any(map(self.memory.is_in_shared_memory, storages)),
        }
        return [trait for trait, applies in found.items() if applies]

    def state(self, tensor: object) -> tuple[int, int]:
        """Return the C++ tensor's address, and a number that rises when the tensor grows in place.

        The Python wrapper's address would not do: a new wrapper is often made where the last one was.
        """
        edits = self._read(tensor, "_version") if self._has_graph(tensor) else 0
        size = sum(self.memory.location(storage)[2] for storage in self.storages(tensor))
        return int(self._read(tensor, "_cdata") or id(tensor)), size + (edits or 0)

    def element_bytes(self, tensor: object) -> int:
        if self.is_python_wrapper(tensor) or self._unwrapped(tensor) is not None or self.layout(tensor) != "dense":
            return 0
        return int((self._read(tensor, "numel") or 0) * (self._read(tensor, "element_size") or 0))

    def shape(self, tensor: object) -> tuple[int, ...]:
        has_one = not (self.is_python_wrapper(tensor) or self._read(tensor, "is_nested"))
        return tuple(self._read(tensor, "shape") or ()) if has_one else ()

    def layout(self, tensor: object) -> str:
        return str(self._read(tensor, "layout")).removeprefix("torch.").replace("strided", "dense")

    def spell(self, tensor: object) -> str:
        """Return a description such as `float32[128, 10] on cuda:0, requires grad`."""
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
