"""The values of tensors, as bytes. Writing those runs no hook, and changes no graph and no version counter."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from leakmagic.libraries.torch import devices
from leakmagic.libraries.torch.storages import Storages
from leakmagic.libraries.torch.tensors import REFUSALS, Tensors
from leakmagic.runtime.classes import class_name, is_a, members
from leakmagic.runtime.faults import Tolerating, pass_on_if_the_jobs
from leakmagic.runtime.interpreter import referents

# A larger block would come from mmap, and freeing it would raise malloc's threshold for the user's blocks too.
_HOST_CHUNK, _DEVICE_CHUNK = 96 << 10, 4 << 20
_SAMPLES = 256
_ADDRESSABLE = ("cpu",)
_ANY_BYTES = ctypes.c_ubyte * (sys.maxsize // 2)
"""One class for all sizes. A class for each would be garbage, which the check would report as the cell's."""
_LAZY_CLASSES = ("UninitializedParameter", "UninitializedBuffer")


class DenseForm(NamedTuple):
    """All that a new dense tensor needs besides its bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: Any


class _WeakStorage:
    """A weak reference in C++, which keeps the address from being reused. One in Python would break `swap_tensors`."""

    _address = 0

    def __init__(self, storage: Any) -> None:
        self._class, self._address = type(storage), storage._weak_ref()

    def __call__(self) -> Any:
        return self._class._new_with_weak_ptr(self._address)

    def __del__(self) -> None:
        if self._address:
            self._class._free_weak_ref(self._address)


class Span:
    """A stretch of a storage's bytes."""

    def __init__(self, torch: Any, storage: Any, start: int, size: int) -> None:
        self._torch, self._start, self.size = torch, start, size
        self._storage: Callable[[], Any] = lambda: storage
        self.key = storage._cdata, start, size
        """Equal for two spans of the same bytes."""

    def let_go(self) -> None:
        """Keep the storage's memory alive no longer."""
        self._storage = _WeakStorage(self._storage())

    def _bytes(self) -> Any:
        """Return a view of the bytes, which on a device is a tensor. Return None if they have been freed."""
        storage, end = self._storage(), self._start + self.size
        if storage is None or storage.nbytes() < end:
            return None
        if storage.device.type in _ADDRESSABLE:  # an operator would start OpenMP's threads
            block = _ANY_BYTES.from_address(storage.data_ptr() + self._start)
            block.storage = storage  # type: ignore[attr-defined]
            return memoryview(block).cast("B")[: self.size]
        return self._torch.empty(0, dtype=self._torch.uint8, device=storage.device).set_(storage)[self._start : end]

    def sample(self) -> bytes | None:
        """Return a few evenly spaced bytes, or None if the storage has been freed."""
        if (view := self._bytes()) is None:
            return None
        picked = view[:: self.size // _SAMPLES | 1]  # an odd step meets each byte of a number
        return bytes(picked if type(picked) is memoryview else picked.tolist())

    def chunks(self) -> Iterator[memoryview]:
        """Yield the bytes in order. Each chunk is valid until the next."""
        if type(view := self._bytes()) is memoryview:
            yield from (view[at : at + _HOST_CHUNK] for at in range(0, self.size, _HOST_CHUNK))
        elif view is not None:
            for on_device, on_host, chunk in self._staged(view):
                on_host.copy_(on_device)
                yield chunk

    def blanks(self) -> Iterator[memoryview]:
        """Yield chunks for the caller to fill, in order. What it puts there becomes the span's bytes."""
        if type(view := self._bytes()) is memoryview:
            yield view
        elif view is not None:
            for on_device, on_host, chunk in self._staged(view):
                yield chunk
                on_device.copy_(on_host)

    def clear(self) -> None:
        if type(view := self._bytes()) is memoryview:
            ctypes.memset(ctypes.addressof(view.obj), 0, self.size)  # type: ignore[arg-type]
        elif view is not None:
            view.zero_()

    def _staged(self, view: Any) -> Iterator[tuple[Any, Any, memoryview]]:
        """Yield each part of a device's bytes, with room for it on the host, as a tensor and as a buffer."""
        stage = memoryview(mmap.mmap(-1, min(self.size, _DEVICE_CHUNK)))
        for at in range(0, self.size, _DEVICE_CHUNK):
            chunk = stage[: self.size - at]
            yield view[at : at + len(chunk)], self._torch.frombuffer(chunk, dtype=self._torch.uint8), chunk


class Contents(Tensors):
    """Finds the bytes of tensors, and gives tensors new ones. Call its methods inside the adapter's `quiet`."""

    def __init__(self, module: Any) -> None:
        super().__init__(module, Storages())
        self._torch = module

    def is_tensor(self, obj: object) -> bool:
        return is_a(obj, self.base)

    def is_parameter(self, tensor: object) -> bool:
        return is_a(tensor, self._torch.nn.Parameter)

    def has_values(self, tensor: object) -> bool:
        """Return False for a lazy module's tensor before its first call, and for a meta or fake tensor."""
        if class_name(type(tensor)) in _LAZY_CLASSES:
            return False
        return not self._read(tensor, "is_meta")

    def is_floating(self, tensor: object) -> bool:
        return bool(self._read(tensor, "is_floating_point"))

    def has_graph(self, tensor: object) -> bool:
        return self._has_graph(tensor)

    def version(self, tensor: object) -> int | None:
        """Return a number that most changes in place raise. Those made through `.data` do not."""
        return self._read(tensor, "_version")  # type: ignore[no-any-return]

    def form(self, tensor: object) -> DenseForm | None:
        """Return None unless the tensor is a plain dense one."""
        read = self._read
        is_special = self.is_python_wrapper(tensor) or read(tensor, "is_nested") or read(tensor, "is_quantized")
        if is_special or read(tensor, "layout") is not self._strided:
            return None
        return DenseForm(self.shape(tensor), read(tensor, "stride"), read(tensor, "dtype"), read(tensor, "device"))

    def spans(self, tensor: object) -> list[Span] | None:
        """Return where the tensor has its values, or None if those cannot be reached."""
        if self.is_python_wrapper(tensor):
            parts = [self.spans(part) for part in self._wrapped_by(tensor)]
            return [span for part in parts for span in part or ()] if parts and None not in parts else None
        form, storages = self.form(tensor), self.storages(tensor)
        if form and 0 in form.shape:
            return []
        sizes = [self.memory.location(storage)[2] for storage in storages]
        if not storages or (form and not sizes[0]):
            return None
        if not form:
            return [Span(self._torch, storage, 0, size) for storage, size in zip(storages, sizes, strict=True) if size]
        last = sum((length - 1) * stride for length, stride in zip(form.shape, form.strides, strict=True))
        width = self._read(tensor, "element_size")
        return [Span(self._torch, storages[0], self._read(tensor, "storage_offset") * width, (last + 1) * width)]

    def _wrapped_by(self, wrapper: object) -> list[Any]:
        """Return the tensors that a subclass keeps in its slots or its `__dict__`."""
        held, gradient = referents(wrapper), self.gradient(wrapper)
        held += [value for table in held if type(table) is dict for value in table.values()]
        return [part for part in held if self.is_tensor(part) and part is not gradient and part is not wrapper]

    def is_a_slice(self, tensor: object) -> bool:
        """Return whether the tensor keeps more memory alive than it shows."""
        sizes = (self.memory.location(storage)[2] for storage in self.storages(tensor))
        return sum(sizes) > sum(span.size for span in self.spans(tensor) or ())

    def owns_its_memory(self, tensor: object) -> bool:
        """Return whether no other tensor is known to use this one's storage. Old releases do not tell."""
        try:
            ours = self._torch.empty(1, device="cpu")
            counts = [self._core._storage_Use_Count(self.storages(each)[0]._cdata) for each in (tensor, ours)]
        except (*REFUSALS, IndexError) as error:
            pass_on_if_the_jobs(error)
            return False
        return bool(counts[0] == counts[1])

    def owns_its_gradient(self, tensor: object) -> bool:
        """Return whether nothing else has the tensor's gradient or its memory. The caller must not hold it."""
        ours = self._torch.empty(1, device="cpu")
        self.assign(ours, "grad", self._torch.empty(1, device="cpu"))
        counts = [sys.getrefcount(self.gradient(each)) for each in (tensor, ours)]
        return counts[0] == counts[1] and self.owns_its_memory(self.gradient(tensor))

    def empty(self, form: DenseForm) -> Any:
        return self._torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=form.device)

    def converted(self, tensor: Any, dtype: object) -> Any:
        """Return a tensor of our own with this dtype."""
        return tensor.to(dtype)

    def assign(self, tensor: object, name: str, value: object) -> None:
        """Set the tensor's `data`, `grad` or `requires_grad`."""
        members(self.base)[name].__set__(tensor, value)

    def copy(self, tensor: object, source: object) -> None:
        members(self.base)["copy_"](self._read(tensor, "data"), source)

    def fill(self, tensor: object, value: float) -> None:
        if value:
            members(self.base)["fill_"](self._read(tensor, "data"), value)
        else:
            for span in self.spans(tensor) or ():
                span.clear()

    def synchronize(self) -> None:
        """Wait for the devices in use, since the user's streams and ours do not wait for each other."""
        for device in devices.allocated(self._torch, self.memory.devices):
            kind, _, index = device.partition(":")
            with Tolerating(*REFUSALS, KeyError):
                vars(self._torch)[kind].synchronize(*([] if kind == "mps" else [int(index)]))
