"""Arrow, which pandas uses, has an allocator of its own and counts it exactly."""

from typing import Any

from leakmagic.heap.kinds import Adapter


class PyArrow(Adapter):
    """Adds Arrow's pool to the native heap."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def native_bytes(self) -> int:
        pool = self._module.default_memory_pool()
        return 0 if pool.backend_name == "system" else int(pool.bytes_allocated())
