"""What traced allocations and reference counts say of growth that no holder explains."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from types import FrameType
from typing import TypeVar

import numpy as np

from leakmagic import libraries
from leakmagic.blame import stacks
from leakmagic.blame.allocations import (
    RUNS,
    Allocations,
    NativeAllocations,
    PythonAllocations,
    Survivors,
    has_memray,
    memrays_obstacle,
)
from leakmagic.blame.references import ReferenceListener, UnseenReference
from leakmagic.blame.source import Site, Spot, Stack, users_spot
from leakmagic.blame.trace import USERS_FRAMES, Tracer
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.ledger import BLOCKS, MALLOC, RESIDENT
from leakmagic.detect.trend import Shape
from leakmagic.heap.kinds import Family
from leakmagic.heap.packages import package_of_file, with_version
from leakmagic.heap.reader import Reader
from leakmagic.heap.region import regions
from leakmagic.heap.snapshot import Snapshot
from leakmagic.report import NativeFrame
from leakmagic.runtime.clock import Clock
from leakmagic.runtime.faults import Faults
from leakmagic.runtime.origin import is_our_file
from leakmagic.runtime.own_thread import waiting_thread
from leakmagic.runtime.pause import is_paused

T = TypeVar("T")
_SMALL_BLOCK, _ALIGNMENT = 512, 16
"""Python's own allocator serves up to this size, in such steps."""
_ACCOUNTED, _MATCHING = 0.5, 0.25
"""Stacks explain a remainder if they add up to within the first share of it, or one is within the second."""
SLOWEST_TRACED_SECONDS = 10
"""Tracing allocations can make a run ten times slower, and memray writes each to a file. A longer run is spared."""
_MOST_LIBRARIES = 3
_DATA_LIBRARIES = ("numpy", "torch")
"""They allocate arrays for others to hold, so it proves nothing that what is lost came from them."""


@dataclass
class Traced:
    """Where the memory of one growth is allocated, and what loses it."""

    allocated: Site | None = None
    taken: Site | None = None
    """Where the reference that keeps it was taken."""
    lost: str = ""
    """The class of the object that it was taken to."""
    others: Sequence[Spot] = ()
    """More lines on which that object's count rose."""
    library: str = ""
    """With its version."""
    stack: tuple[NativeFrame, ...] = ()
    culprits: Sequence[str] = ()
    """The functions that sum up the stack, the outermost first."""
    is_an_operators: bool = False
    """It is lost inside an operator, and so is none of its results."""
    block_bytes: int = 0


def _is_steady(growth: Growth) -> bool:
    return growth.shape is Shape.GROWING and growth.trend.wait == 1


def _is_native(growth: Growth) -> bool:
    return growth.source in (MALLOC, RESIDENT) and _is_steady(growth)


def _may_be_objects(growth: Growth) -> bool:
    is_lost = growth.place is Place.UNNAMED and not growth.nodes
    return (is_lost or growth.source in (MALLOC, BLOCKS)) and _is_steady(growth)


class Remainders:
    """Traces the allocations of growth that no holder explains. Whatever happens, call `close` afterwards."""

    def __init__(self, is_top: Callable[[FrameType], bool], faults: Faults, clock: Clock) -> None:
        self._is_top, self._faults, self._clock = is_top, faults, clock
        self._native = NativeAllocations(is_top, faults, clock)
        self._python = PythonAllocations(is_top, faults, clock)
        self._references: ReferenceListener | None = None
        self.seconds_per_run = 0.0
        self._last_obstacle = ""

    def _obstacle(self) -> str:
        """Return what keeps memray from working. That cannot be told during a snapshot, which gets the last answer."""
        if not (waiting_thread() or is_paused()):
            self._last_obstacle = memrays_obstacle()
        return self._last_obstacle

    @property
    def _is_slow(self) -> bool:
        return self.seconds_per_run >= SLOWEST_TRACED_SECONDS

    def _wants_stack(self, growth: Growth) -> bool:
        return _is_native(growth) and not self._is_slow and has_memray() and not self._obstacle()

    def _wants_objects(self, growth: Growth) -> bool:
        return _may_be_objects(growth) and not self._is_slow

    def left_out(self, growths: Sequence[Growth]) -> str:
        """Return a sentence on what could not be traced of these growths, and what to do about it."""
        if self._is_slow and any(_is_native(growth) or _may_be_objects(growth) for growth in growths):
            return (
                "To see where the memory that nothing holds is allocated, check a part that takes under "
                f"{SLOWEST_TRACED_SECONDS} s."
            )
        if not any(map(_is_native, growths)) or self._native.has_run:
            return ""
        if has_memray():
            remedy = self._obstacle() or "give it more runs"
        else:
            remedy = "run `pip install memray` (Linux and macOS)"
        return f"To see which C function allocates the native memory, {remedy}."

    def runs_needed(self, growths: Sequence[Growth]) -> int:
        tools = (self._wants_stack, self._wants_objects)
        return sum(RUNS for is_wanted in tools if any(map(is_wanted, growths)))

    def native_tracers(self, growths: Sequence[Growth], runs_left: Callable[[], float]) -> Iterator[Tracer]:
        if any(map(self._wants_stack, growths)) and runs_left() >= RUNS:
            yield from self._native.tracers()

    def python_tracers(
        self, growths: Sequence[Growth], runs_left: Callable[[], float], reader: Reader
    ) -> Iterator[Tracer]:
        if any(map(self._wants_objects, growths)) and runs_left() >= RUNS:
            self._references = ReferenceListener(reader, self._clock)
            first = Tracer(self._is_top, self._faults, self._clock, [self._references], level=USERS_FRAMES)
            yield from self._python.tracers(first)

    def close(self) -> None:
        self._native.close()
        self._python.close()

    def traced(self, snapshot: Snapshot, growth: Growth, counted: Site | None) -> Traced:
        """Return where a growth is allocated and lost.

        `counted` is where the counter rose. The snapshot tells which survivors have a holder.
        """
        found = Traced()
        if _is_native(growth) and self._native.survivors:
            self._add_stack(found, snapshot, growth)
        if _may_be_objects(growth) and self._references:
            self._add_objects(found, snapshot, growth, found.allocated or counted)
        packages = self._packages_on(found.taken) if found.taken else self._suspects(found, found.allocated or counted)
        found.library = " or ".join(map(with_version, packages[:_MOST_LIBRARIES]))
        return found

    def _suspects(self, found: Traced, site: Site | None) -> list[str]:
        """Return the libraries to blame: by the native stack, or else the Python one, or else the user's line."""
        innermost = [package_of_file(spot.code.co_filename) for spot in (site.calls[-1:] if site else ())]
        for packages in ([found.library], innermost, self._packages_on(site) if site else []):
            if kept := [name for name in packages if name and (name not in _DATA_LIBRARIES or found.is_an_operators)]:
                return kept
        return []

    def _packages_on(self, site: Site) -> list[str]:
        spot = users_spot(site)
        packages = self._references.packages(spot) if spot and self._references else []
        return [name for name in packages if name not in _DATA_LIBRARIES] or packages

    def _add_stack(self, found: Traced, snapshot: Snapshot, growth: Growth) -> None:
        """Fill in the native stack whose survivors account for the growth, if one does."""
        held, groups = _addresses(snapshot), defaultdict(list)
        for survivors in _users(self._native):
            if survivors.is_mapped is (growth.source == RESIDENT) and not _is_held(survivors, held):
                frames = stacks.own_frames(survivors.frames)
                functions = [name for name, _ in frames]
                named = (adapter.native_culprits(functions) for adapter in libraries.loaded())
                culprits = next(filter(None, named), None) or [*filter(None, [stacks.entry_point(frames)])]
                groups[survivors.places, tuple(culprits)].append((survivors.size, frames))
        sizes = {key: sum(size for size, _ in rows) for key, rows in groups.items()}
        if (key := _accounting_for(growth.bytes_per_run, sizes)) is None:
            return
        frames, found.culprits = max(groups[key], key=lambda row: row[0])[1], key[1]
        found.allocated, found.is_an_operators = self._native.site(key[0]), len(found.culprits) > 1
        found.library = package_of_file(frames[0][1]) if frames else ""
        functions = [name for name, _ in frames]
        for adapter in libraries.loaded():
            functions = adapter.native_names(functions)
        frames = [(name, file) for name, (_, file) in zip(functions, frames, strict=True) if name]
        found.stack = stacks.folded(list(dict.fromkeys(frames)), found.culprits)

    def _add_objects(self, found: Traced, snapshot: Snapshot, growth: Growth, site: Site | None) -> None:
        """Fill in the lost reference, or else the Python stack whose survivors account for the growth."""
        survivors = {alike.places: alike for alike in _users(self._python)}
        if references := self._lost(snapshot, growth, survivors, site):
            found.taken, found.lost, found.stack = references[0].site, references[0].name, ()
            lines = {*references[0].site.calls, references[0].site.top}
            others = (users_spot(other.site) for other in references if other.address == references[0].address)
            found.others = [spot for spot in dict.fromkeys(others) if spot and spot not in lines]
            found.allocated = self._python.site(references[0].origin) if references[0].origin else found.allocated
        if growth.source == BLOCKS:
            small = {key: alike.blocks for key, alike in survivors.items() if alike.size <= _SMALL_BLOCK * alike.blocks}
            if (key := _accounting_for(growth.count, small)) is not None:
                found.allocated = self._python.site(key)
                found.block_bytes = _block_bytes(survivors[key])
        elif found.allocated is None and not references:
            key = _accounting_for(growth.bytes_per_run, {key: alike.size for key, alike in survivors.items()})
            # What a holder keeps survives too, so only the counter's own line will do.
            if key is not None and (growth.source is None or (site and _is_on(self._python.site(key), site))):
                found.allocated = self._python.site(key)

    def _lost(
        self,
        snapshot: Snapshot,
        growth: Growth,
        survivors: dict[Stack, Survivors],
        site: Site | None,
    ) -> list[UnseenReference]:
        """Return the unseen references to objects that are part of this growth."""
        references = sorted(self._references.unseen if self._references else (), key=lambda reference: reference.is_new)
        if growth.place is Place.UNNAMED:
            (region,) = regions(snapshot, [growth.anchors])
            addresses = set(snapshot.addresses[region.members].tolist())
            return [
                reference
                for reference in references
                if reference.address in addresses and _is_still(snapshot, reference)
            ]
        # No walk finds one that the collector does not track. Such objects pile up where it was allocated.
        return [
            reference
            for reference in references
            if (alike := survivors.get(reference.origin)) and not _is_still(snapshot, reference)
            if alike.size >= _ACCOUNTED * growth.bytes_per_run
            or (site and _is_on(self._python.site(reference.origin), site))
        ]


def _users(allocations: Allocations) -> Iterator[Survivors]:
    """Yield the survivors that are not our own, from within a run or between the two."""
    for survivors in allocations.survivors:
        own = survivors.places[-1:] if allocations.site(survivors.places).top else survivors.places
        if not any(is_our_file(file) for file, _ in own):
            yield survivors


def _block_bytes(survivors: Survivors) -> int:
    """Return the mean size of small blocks.

    Each is rounded up by itself: their mean would be a whole step higher for one large block among thousands.
    """
    sizes = [size for _, size in survivors.examples if size <= _SMALL_BLOCK] or [survivors.size // survivors.blocks]
    return round(fmean(_ALIGNMENT * math.ceil(size / _ALIGNMENT) for size in sizes))


def _is_on(first: Site, second: Site) -> bool:
    """Return whether two sites are on the same top line. A counter is read only there."""
    return first.top is not None and first.top == second.top


def _is_still(snapshot: Snapshot, reference: UnseenReference) -> bool:
    """Return whether the snapshot still has the object that a reference was taken to."""
    node = snapshot.find(reference.address)
    return node is not None and snapshot.reader.kind(snapshot.objects[node]).name == reference.name


def _addresses(snapshot: Snapshot) -> np.ndarray:
    """Return the address of every object and buffer, in order."""
    buffers = (snapshot.host_buffers(family, 0).values() for family in (Family.ARRAY, Family.STORAGE))
    starts = np.array([address for found in buffers for address, _, _ in found], np.uint64)
    return np.sort(np.concatenate([snapshot.addresses, starts]))


def _is_held(survivors: Survivors, addresses: np.ndarray) -> bool:
    """Return whether most of these blocks contain an object or a buffer of the snapshot."""
    starts, sizes = np.array(survivors.examples, np.uint64).T
    return bool((addresses.searchsorted(starts + sizes) > addresses.searchsorted(starts)).mean() > 1 / 2)


def _accounting_for(growth: float, sizes: dict[T, int]) -> T | None:
    """Return the largest entry if all add up to the growth. If they are more, return the only one that matches it."""
    if sum(sizes.values()) > (1 + _ACCOUNTED) * growth:
        sizes = {key: size for key, size in sizes.items() if abs(size - growth) <= _MATCHING * growth}
        return next(iter(sizes)) if len(sizes) == 1 else None
    largest = max(sizes, key=sizes.__getitem__, default=None)
    is_enough = largest is not None and sizes[largest] >= _MATCHING * growth
    return largest if is_enough and sum(sizes.values()) >= _ACCOUNTED * growth else None
