"""The backends that JAX has initialised. Its public calls would initialise the others."""

import sys
from collections.abc import Hashable
from typing import Any

from leakmagic.runtime.classes import attributes
from leakmagic.runtime.faults import pass_on_if_the_jobs

# How JAX refuses: a feature that this release or backend lacks, or an array that has no such part.
REFUSALS = (AttributeError, RuntimeError, TypeError, ValueError)


def names_in(module: str) -> dict[str, Any]:
    return attributes(sys.modules.get(module))


def _clients() -> list[Any]:
    return list(names_in("jax._src.xla_bridge").get("_backends", {}).values())


def device_name(device: Any) -> str:
    """Return a name such as `gpu:0`, which differs from torch's. All CPU devices share the host's memory."""
    return "cpu" if device.platform == "cpu" else f"{device.platform}:{device.id}"


def memory() -> dict[str, tuple[int, int, int]]:
    """Return the used, peak and free bytes of each accelerator whose allocator tells them."""
    found = {}
    for device in (device for client in _clients() if client.platform != "cpu" for device in client.local_devices()):
        try:
            stats = device.memory_stats()
            used = stats["bytes_in_use"]
            found[device_name(device)] = used, stats["peak_bytes_in_use"], stats["bytes_limit"] - used
        except (*REFUSALS, KeyError) as error:
            pass_on_if_the_jobs(error)
            continue
    return found


def programs(most: int | None = None) -> list[Hashable]:
    """Return a key for each live executable, each backend's newest first. An address alone may be reused."""
    return [
        hash((id(executable), executable.fingerprint))
        for client in _clients()
        for executable in client.live_executables()[:most]
    ]
