"""The memory behind tensors. Each buffer counts once, however many tensors or storages share it."""

from collections.abc import Callable
from functools import cache
from typing import Any

from leakmagic.heap.kinds import Parts
from leakmagic.runtime.classes import class_name, members, mro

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
    """The class in C. Old releases have one for each device."""
    return next(
        (base for base in mro(cls) if "_cdata" in members(base) and class_name(base).endswith("StorageBase")), None
    )


class Storages:
    """Reads storages through their base class's own descriptors."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, int], Any] = {}
        self._apis: dict[int, Any] = {}
        self.devices: set[str] = set()
        """Those on which we have ever seen a storage, but for the host."""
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

    def facts(self, storage: object) -> tuple[str, int, int]:
        """Its device, address and bytes. A storage with no memory behind it has no bytes."""
        api = self._api(storage)
        try:
            device = str(api["device"].__get__(storage))
            if device not in ("cpu", "meta"):
                self.devices.add(device)
            address = 0 if device == "meta" else api["data_ptr"](storage)
            return (device, address, api["nbytes"](storage)) if address else ("cpu", 0, 0)
        except (KeyError, RuntimeError, TypeError):
            return "cpu", 0, 0

    def first_alike(self, storage: object) -> Any:
        """The one that is charged for its memory. Old releases make another wrapper each time that we ask."""
        device, address, _ = self.facts(storage)
        return self._first.setdefault((device, address), storage) if address else storage

    def note_if_pinned(self, storage: object, is_pinned: Callable[[], object]) -> None:
        """Only a tensor can say. Call it before the storage is measured."""
        device, address, size = self.facts(storage)
        may_be = device == "cpu" and size >= _LEAST_PINNED and not address % _PINNED_ALIGNMENT
        # Shared memory can be pinned too, but where it lies, and so with no rounding.
        if may_be and not self.is_in_shared_memory(storage) and is_pinned():
            self._pinned.add(address)

    def measure(self, storage: object) -> tuple[int, int]:
        device, address, size = self.facts(storage)
        if address in self._pinned:  # its allocator rounds up to a power of two, and all of that is resident
            size = 1 << (size - 1).bit_length()
        is_first = not address or self._first.setdefault((device, address), storage) is storage
        return 0, (STORAGE_OVERHEAD + size * (device == "cpu")) * is_first

    def parts(self, storage: object) -> Parts:
        device, address, size = self.facts(storage)
        if address and (first := self._first.setdefault((device, address), storage)) is not storage:
            return [("storage", first)]
        return [("memory", _memory_class(device)(size))] if device != "cpu" else []

    def is_foreign(self, storage: object) -> bool:
        """Whether its memory may be someone else's, as with `from_numpy`. We can tell only that it is not resizable."""
        resizable = self._api(storage).get("resizable")
        return resizable is None or not resizable(storage)

    def is_in_shared_memory(self, storage: object) -> bool:
        """torch calls any storage on a GPU shared."""
        is_shared = self._api(storage).get("is_shared")
        return is_shared is not None and is_shared(storage) and self.facts(storage)[0] == "cpu"
