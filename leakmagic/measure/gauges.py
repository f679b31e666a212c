"""Memory that malloc does not count: other allocators', devices', and child processes'."""

import ctypes
import mmap
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
import psutil

from leakmagic.heap import pytorch
from leakmagic.measure import process


class Gauge(NamedTuple):
    kind: Literal["resident", "device", "child"]
    name: str
    device: str = "cpu"


RESIDENT = Gauge("resident", "memory outside malloc")


class Gauges:
    def __init__(self, old_buffers: Sequence[tuple[int, int]]) -> None:
        """`old_buffers` are the addresses and sizes of large arrays. Filling one makes it resident, but is no leak."""
        self._old_buffers = old_buffers
        self._libc = ctypes.PyDLL(None) if process.native_is_exact() and process.resident_sizes() else None
        self._process = psutil.Process()

    def read_all(self, devices: Collection[str]) -> dict[Gauge, int]:
        """`devices` are those that hold tensors."""
        values = dict(self._children()) | dict(self._devices(devices))
        return values | {RESIDENT: self._outside_malloc()} if self._libc else values

    def read(self, gauge: Gauge) -> int:
        if gauge == RESIDENT:
            return self._outside_malloc()
        return dict(self._devices([gauge.device]) if gauge.kind == "device" else self._children())[gauge]

    def _devices(self, devices: Collection[str]) -> Iterator[tuple[Gauge, int]]:
        if torch := pytorch.loaded():
            for device, used in torch.allocated(devices).items():
                yield Gauge("device", f"{device} allocator", device), used

    def _children(self) -> Iterator[tuple[Gauge, int]]:
        """Their unique memory, which also rises as a forked worker copies the pages that it shared."""
        for child in self._process.children(recursive=True):
            with suppress(psutil.Error):  # it has ended, or is not ours to read
                yield Gauge("child", f"child process {child.pid} ({child.name()})"), child.memory_full_info().uss

    def _outside_malloc(self) -> int:
        """Mapped files are left out: reading a dataset makes them resident."""
        sizes = process.resident_sizes()
        anonymous = sizes.get("RssAnon", 0) + sizes.get("RssShmem", 0)
        return anonymous - process.malloc_footprint() - sum(map(self._resident_part, self._old_buffers))

    def _resident_part(self, buffer: tuple[int, int]) -> int:
        assert self._libc
        address, size = buffer
        pages = np.zeros(size // mmap.PAGESIZE + 1, np.uint8)
        start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        # For a buffer that has been unmapped since, this fails and leaves the zeros.
        self._libc.mincore(start, ctypes.c_size_t(size), ctypes.c_void_p(pages.ctypes.data))
        return int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE
