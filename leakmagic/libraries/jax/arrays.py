"""JAX's arrays and the buffers behind them. Each buffer counts once, however many arrays share it."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np

from leakmagic.heap.kinds import Parts
from leakmagic.libraries.jax.backends import REFUSALS, device_name, names_in
from leakmagic.runtime.classes import attributes, class_module
from leakmagic.runtime.faults import pass_on_if_the_jobs
from leakmagic.runtime.interpreter import referents

# malloc's growth per array besides its object and its data, on JAX 0.10 for x86-64.
ARRAY_OVERHEAD = 1200
# Less data than this weighs less than the array itself, so we do not ask where it is.
_WORTH_SHARING = 1024


class Buffer:
    """Stands in a snapshot for an array's bytes on a device. Each device has a subclass, named for it."""

    __slots__ = ("address", "size")

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size


@cache
def _buffer_class(device: str) -> type[Buffer]:
    return type(device, (Buffer,), {"__slots__": ()})


class Arrays:
    """Reads the one class that has data. Ask `is_deleted` first: other methods crash on an array that has none."""

    def __init__(self) -> None:
        self.cls = names_in("jax._src.array").get("ArrayImpl")
        self._buffers: dict[Hashable, Buffer] = {}
        self._origins: set[int] = set()

    def forget(self) -> None:
        self._buffers, self._origins = {}, set()

    def parts(self, array: Any) -> Parts:
        """Return what the array holds. `_npy_value` is the copy on the host that JAX keeps once it has made one."""
        held = [(name, _field(array, name)) for name in ("aval", "_sharding", "_npy_value")]
        self._origins.add(_origin(array))
        return [*held, *(("buffer", buffer) for buffer in self.buffers(array))]

    def is_a_shard(self, array: Any) -> bool:
        """Return whether an array that no object holds is a shard of another.

        Reading an array's value leaves such shards with that array, in C++.
        """
        return array.is_deleted() or _origin(array) in self._origins

    def is_spread(self, array: Any) -> bool:
        return not array.is_deleted() and _devices(array)[1] > 1

    def size(self, array: Any) -> int:
        """Return the array's bytes on all devices, with padding; 0 once it is deleted or donated."""
        if array.is_deleted():
            return 0
        try:
            return int(array.on_device_size_in_bytes())
        except REFUSALS as error:  # as with strings, or an array that is all on other hosts
            pass_on_if_the_jobs(error)
            return 0

    def buffers(self, array: Any) -> list[Buffer]:
        """Return the array's buffers, one for each device of this process."""
        if not (size := self.size(array)):
            return []
        devices, count = _devices(array)
        if count == 1:
            address = _address(array) if devices == ["cpu"] and size >= _WORTH_SHARING else 0
            return [self._buffer(device, address, size, id(array)) for device in devices]
        # Asking for its shards would make an array of each, so we know their addresses only if the user has asked.
        if len(referents(array)) > 1 and "addressable_shards" in attributes(array):
            return [buffer for shard in array._arrays for buffer in self.buffers(shard)]
        return [self._buffer(device, 0, size // count, (id(array), at)) for at, device in enumerate(devices)]

    def lent(self, address: int, size: int) -> Buffer:
        """Return the buffer that a numpy array keeps alive, perhaps without the JAX array that it came from."""
        return self._buffer("cpu", address, size, None)

    def _buffer(self, device: str, address: int, size: int, owner: Hashable) -> Buffer:
        key = device, address or (owner,)
        if key not in self._buffers:
            self._buffers[key] = _buffer_class(device)(address, size)
        return self._buffers[key]

    def shape(self, array: Any) -> tuple[int, ...]:
        return () if (aval := _field(array, "aval")) is None else tuple(aval.shape)

    def spell(self, array: Any) -> str:
        """Return a description such as `float32[128, 10] on gpu:0`."""
        aval = _field(array, "aval")
        text = "" if aval is None else f"{aval.dtype}{list(aval.shape)}"
        if array.is_deleted():
            return f"{text}, deleted or donated" if text else "with no data"
        devices, count = _devices(array)
        if count > 1:
            return f"{text} on {count} devices"
        return text + "".join(f" on {device}" for device in devices if device != "cpu")


def _field(array: Any, name: str) -> Any:
    try:
        return getattr(array, name)
    except REFUSALS as error:  # its constructor failed
        pass_on_if_the_jobs(error)
        return None


def _origin(array: Any) -> int:
    """Return the address of the array's traceback, which its shards share."""
    return 0 if array.is_deleted() else id(array.traceback)


def _devices(array: Any) -> tuple[list[str], int]:
    """Return the names of the array's devices in this process, and the number of all its devices."""
    sharding = array._sharding
    if class_module(type(sharding)).partition(".")[0] not in ("jax", "jaxlib"):  # it would run the user's code
        return [array.platform()], 1
    devices = sharding._internal_device_list
    is_on_host = str(sharding.memory_kind).endswith("_host")
    return ["cpu" if is_on_host else device_name(device) for device in devices.addressable_device_list], len(devices)


def _address(array: Any) -> int:
    """Return the address of the array's data on the host.

    It is 0 while the array is being computed, since asking would wait, and for a type that Python's buffers lack.
    `unsafe_buffer_pointer` works on any device, but may leave one more array in `jax.live_arrays()`.
    """
    try:
        return int(np.asarray(memoryview(array)).__array_interface__["data"][0]) if array.is_ready() else 0
    except (*REFUSALS, BufferError) as error:
        pass_on_if_the_jobs(error)
        return 0
