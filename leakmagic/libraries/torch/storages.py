"""The memory behind tensors. Each buffer counts once, however many tensors or storages share it."""

from collections.abc import Callable
from functools import cache
from typing import Any

from leakmagic.heap.kinds import Parts
from leakmagic.runtime.classes import class_name, members, mro
from leakmagic.runtime.faults import pass_on_if_the_jobs

# malloc's growth per storage besides its data, on torch 2.13 for x86-64.
STORAGE_OVERHEAD = 176
# Asking the driver if memory is pinned is slow, so we ask only of what is aligned as CUDA's is, and large enough.
_PINNED_ALIGNMENT, _LEAST_PINNED = 256, 4096


class DeviceMemory:
    """Stands in a snapshot for a storage's bytes on a device. Each device has a subclass, named for it."""

    def __init__(self, size: int) -> None:
        self.size = size


@cache
def _memory_class(device: str) -> type[DeviceMemory]:
    return type(device, (DeviceMemory,), {})


def _base(cls: type) -> type | None:
    """Return a storage class's base in C, or None. Old releases have one for each device."""
    return next(
        (base for base in mro(cls) if "_cdata" in members(base) and class_name(base).endswith("StorageBase")), None
    )


class Storages:
    """Reads storages through their base class's own descriptors."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, int], Any] = {}
        self._apis: dict[int, Any] = {}
        self.devices: set[str] = set()
        """The devices, other than the host, on which we have ever seen a storage."""
        self.can_pin = False
        self._pinned: set[int] = set()

    def forget(self) -> None:
        self._first, self._apis, self._pinned = {}, {}, set()

    def is_storage_class(self, cls: type) -> bool:
        return _base(cls) is not None

    def _api(self, storage: object) -> Any:
        if id(type(storage)) not in self._apis:
            self._apis[id(type(storage))] = members(_base(type(storage)) or object)
        return self._apis[id(type(storage))]

    def location(self, storage: object) -> tuple[str, int, int]:
        """Return the storage's device, address and bytes. A storage with no memory behind it has no bytes."""
        api = self._api(storage)
        try:
            device = str(api["device"].__get__(storage))
            if device not in ("cpu", "meta"):
                self.devices.add(device)
            address = 0 if device == "meta" else api["data_ptr"](storage)
            return (device, address, api["nbytes"](storage)) if address else ("cpu", 0, 0)
        except (KeyError, RuntimeError, TypeError) as error:
            pass_on_if_the_jobs(error)
            return "cpu", 0, 0

    def first_alike(self, storage: object) -> Any:
        """Return the storage that is charged for this memory. Old releases make a new wrapper each time we ask."""
        device, address, _ = self.location(storage)
        return self._first.setdefault((device, address), storage) if address else storage

    def note_if_pinned(self, storage: object, is_pinned: Callable[[], object]) -> None:
        """Remember the storage as pinned if `is_pinned`, which asks its tensor, says so. Call this before `measure`."""
        device, address, size = self.location(storage)
        may_be = device == "cpu" and size >= _LEAST_PINNED and not address % _PINNED_ALIGNMENT
        # Shared memory can be pinned too, but where it lies, and so with no rounding.
        if may_be and not self.is_in_shared_memory(storage) and is_pinned():
            self._pinned.add(address)

    def measure(self, storage: object) -> tuple[int, int]:
        device, address, size = self.location(storage)
        if address in self._pinned:  # its allocator rounds up to a power of two, and all of that is resident
            size = 1 << (size - 1).bit_length()
        is_first = not address or self._first.setdefault((device, address), storage) is storage
        if not is_first:
            return 0, 0
        return 0, STORAGE_OVERHEAD + (size if device == "cpu" else 0)

    def parts(self, storage: object) -> Parts:
        device, address, size = self.location(storage)
        if address and (first := self._first.setdefault((device, address), storage)) is not storage:
            return [("storage", first)]
        return [("memory", _memory_class(device)(size))] if device != "cpu" else []

    def is_foreign(self, storage: object) -> bool:
        """Return whether the memory may be another library's, as with `from_numpy`: such a storage is not resizable."""
        resizable = self._api(storage).get("resizable")
        return resizable is None or not resizable(storage)

    def is_in_shared_memory(self, storage: object) -> bool:
        """Return whether the storage is in the host's shared memory. torch calls any storage on a GPU shared too."""
        is_shared = self._api(storage).get("is_shared")
        return is_shared is not None and is_shared(storage) and self.location(storage)[0] == "cpu"
