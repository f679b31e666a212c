"""All that we ask of JAX. It never initialises a backend, and never waits for, copies or splits an array."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

from leakmagic.heap.kinds import Adapter, CompileListener, Family, Layout, Mode, Trait
from leakmagic.libraries.jax import backends, compiles
from leakmagic.libraries.jax.arrays import ARRAY_OVERHEAD, Arrays, Buffer
from leakmagic.libraries.numpy import Numpy
from leakmagic.runtime.classes import class_name


class Jax(Adapter):
    """Reads arrays and their buffers, the devices' counters, and what the compiler does."""

    def __init__(self, module: Any, numpy: Numpy) -> None:
        self._module, self._arrays = module, Arrays()
        self._shard_sharding = backends.names_in("jax._src.sharding_impls").get("SingleDeviceSharding")
        numpy.lent = self._arrays.lent

    def versions(self) -> dict[str, str]:
        return {"jax": str(vars(self._module).get("__version__"))}

    def layout(self, cls: type) -> Layout | None:
        if cls is self._arrays.cls:
            return Layout(Family.TENSOR, extra=ARRAY_OVERHEAD, parts=self._arrays.parts, name="jax.Array")
        if type.__subclasscheck__(Buffer, cls):
            device = class_name(cls)
            return Layout(
                Family.STORAGE,
                Mode.LEAF,
                measure=lambda buffer: (0, buffer.size),
                device=device,
                name=f"buffer on {device}",
            )
        # Tracers and PRNG keys are plain Python, so they hide nothing.
        return Layout() if type.__subclasscheck__(self._module.Array, cls) else None

    def forget(self) -> None:
        self._arrays.forget()

    def is_incidental(self, obj: object) -> bool:
        """Return whether `obj` is a shard that JAX keeps for an array, or such a shard's sharding."""
        return self._arrays.is_a_shard(obj) if type(obj) is self._arrays.cls else type(obj) is self._shard_sharding

    def traits(self, obj: object) -> Collection[Trait]:
        """Call an array on several devices opaque, since it may keep an object for each shard."""
        return [Trait.OPAQUE] if type(obj) is self._arrays.cls and self._arrays.is_spread(obj) else []

    def spell(self, obj: object) -> str:
        return self._arrays.spell(obj)

    def shape(self, obj: object) -> tuple[int, ...]:
        return self._arrays.shape(obj)

    def host_buffer(self, obj: Any) -> tuple[int, int, bool] | None:
        """Return a host buffer as not surely JAX's own, since `device_put` may use a numpy array's memory."""
        return (obj.address, obj.size, False) if obj.address and class_name(type(obj)) == "cpu" else None

    def sharers(self, obj: object) -> list[Any]:
        return self._arrays.buffers(obj) if type(obj) is self._arrays.cls else []

    def state(self, obj: object) -> tuple[Hashable, int] | None:
        return (id(obj), self._arrays.size(obj)) if type(obj) is self._arrays.cls else None

    def allocated(self, in_use: Collection[str]) -> dict[str, int]:
        return {device: used for device, (used, _, _) in backends.memory().items()}

    def device_memory(self) -> dict[str, tuple[int, int, int]]:
        return backends.memory()

    def watch_compiler(self, listener: CompileListener) -> Callable[[], None]:
        return compiles.watch(listener)
