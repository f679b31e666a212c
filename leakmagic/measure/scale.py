"""Weighs what has been made since the census. Each object and storage is credited once, to the first who reaches it."""

import gc
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from types import FrameType, GeneratorType
from typing import Any

import numpy as np

from leakmagic.heap import pytorch
from leakmagic.heap.batch import Mask
from leakmagic.heap.interpreter import HELD_ONCE, referents
from leakmagic.heap.origin import is_our_code
from leakmagic.heap.reader import Family, Reader, array_address, array_field
from leakmagic.heap.tracked import youngest_addresses
from leakmagic.heap.unwind import METADATA_KEY
from leakmagic.measure.census import Census

OURS = -1
# Nodes numbered before the census may still be new, made by another thread. We follow this many.
_EARLY_NODES = 10_000
# So few nodes that we have met and not followed cannot overflow the stack when they are freed.
_LOOSE_ENDS = 64
_FIRST_LOOK_BACK = 20_000
_SHARED_BUFFER = 1024
_OFTEN_UNTRACKED = (Family.BUFFER, Family.ARRAY, Family.DICT)


@dataclass
class Weight:
    by_device: Counter[str] = field(default_factory=Counter)
    """Bytes. Python objects and autograd nodes are on "cpu"."""
    objects: int = 0
    nodes: int = 0
    opaque: int = 0

    @property
    def total(self) -> int:
        return sum(self.by_device.values())


@dataclass
class Tally:
    """The same memory as a `Weight`, by what it is."""

    counts: Counter[str] = field(default_factory=Counter)
    sizes: Counter[str] = field(default_factory=Counter)
    """Both by `Reader.sort_of`. A tensor's size includes its storage's."""
    tensor_data: Counter[str] = field(default_factory=Counter)
    storages: Counter[str] = field(default_factory=Counter)
    """Their bytes and their number, by device."""
    nodes: int = 0
    closures: int = 0

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.sizes.update(other.sizes)
        self.tensor_data.update(other.tensor_data)
        self.storages.update(other.storages)
        self.nodes += other.nodes
        self.closures += other.closures


class Scale:
    """Holds on to what it has weighed, so that addresses stay valid. Drop it before the next run."""

    def __init__(self, reader: Reader, census: Census, known_new: Container[int] = ()) -> None:
        """`known_new` has the addresses that another scale weighed. Its references would mislead this one."""
        self.reader, self.census, self._known_new = reader, census, known_new
        self.owners: dict[int, int] = {}
        """Each weighed object's address, and the number of the owner that it is credited to."""
        self.sizes: dict[int, int] = {}
        """The bytes credited for each address. A tensor's include its storage's, unless another took them."""
        self.met: dict[int, set[int]] = {}
        """By owner, the addresses that it reached and another owner had."""
        self.weakly_met: dict[int, set[int]] = {}
        self.tallies: dict[int, Tally] = defaultdict(Tally)
        self.shared_storages: Counter[int] = Counter()
        """By owner. Each keeps a file descriptor open."""
        self.kept: list[Any] = []
        self._buffers: set[tuple[str, int]] = set()
        self._charged = 0
        self._young: set[int] | None = None
        self._made_meanwhile: set[int] = set()
        self._exported: set[int] = set()
        self._early_nodes: set[int] = set()

    def is_new(self, obj: object) -> bool:
        length = self.census.length_of(obj)
        # An untracked object that took a dead one's address goes unnoticed, unless its length differs.
        return length is None or (not gc.is_tracked(obj) and length != self.reader.length(obj))

    def are_new(self, objects: list[Any]) -> Mask:
        """`is_new` for many, with Python code only for those whose length has changed."""
        found = [np.zeros(0, bool)]
        for batch, positions, is_new in self.census.compare(objects):
            for kind, group in batch.by_class(self.reader):
                if kind.family in _OFTEN_UNTRACKED:
                    old = group[~is_new[group]]
                    changed = old[batch.lengths(kind, old) != self.census.lengths_at(positions[old])]
                    is_new[changed] = list(map(self.is_new, batch.objects[changed]))
            found.append(is_new)
        return np.concatenate(found)

    def reserve(self, obj: object, owner: int) -> bool:
        """Keep other owners out of an object. False if one has it already."""
        if id(obj) in self.owners:
            return False
        self.owners[id(obj)] = owner
        self.kept.append(obj)
        return True

    def weigh(self, starts: Iterable[Any], owner: int, weight: Weight, within: set[int] | None = None) -> None:
        """Add `starts`, and the new objects that they reach, to `weight`.

        `within` has the addresses of the only tracked objects that a Python reference may lead to.
        """
        met = self.met.setdefault(owner, set())
        stack = []
        declined: set[int] = set()
        nodes: dict[str, int] = defaultdict(int)
        for obj in starts:
            if self.reserve(obj, owner):
                stack.append(obj)
            elif self.owners[id(obj)] != owner:
                met.add(id(obj))
        while stack:
            obj = stack.pop()
            family = self.reader.family(obj)
            if family is Family.NODE:
                nodes[self.reader.kind(obj).name] += 1  # charged all at once below: a graph can have millions
                self.sizes[id(obj)] = pytorch.NODE_OVERHEAD
                weight.opaque += self.reader.is_opaque(obj)
            elif self.is_ours(obj):
                self.owners[id(obj)] = OURS
                continue
            else:
                self._charge(obj, family, owner, weight)
            # torch's wrappers have one reference however many share them, so theirs say nothing.
            counts_tell = family is not Family.NODE and family is not Family.TENSOR
            for child in self.reader.all_held(obj):
                if (other := self.owners.get(id(child))) is not None:
                    if other != owner:
                        met.add(id(child))
                elif id(child) in declined or (counts_tell and id(child) in self._made_meanwhile):
                    continue
                # An old object that only a new one holds is part of it: it may be all that moved.
                elif (counts_tell and sys.getrefcount(child) <= HELD_ONCE) or self._is_due(child, counts_tell, within):
                    self.reserve(child, owner)
                    stack.append(child)
                elif counts_tell:  # torch's wrappers come and go, so their addresses say nothing either
                    declined.add(id(child))
        for name, count in nodes.items():
            self._charge_nodes(name, count, self.tallies[owner], weight)

    @staticmethod
    def _charge_nodes(name: str, count: int, tally: Tally, weight: Weight) -> None:
        weight.objects += count
        weight.nodes += count
        weight.by_device["cpu"] += count * pytorch.NODE_OVERHEAD
        tally.nodes += count
        tally.counts[name] += count
        tally.sizes[name] += count * pytorch.NODE_OVERHEAD

    def _is_due(self, obj: object, in_python: bool, within: set[int] | None) -> bool:
        if within is not None and in_python and gc.is_tracked(obj) and id(obj) not in within:
            return False
        is_node = self.reader.family(obj) is Family.NODE
        number = self.reader.torch.node_number(obj) if self.reader.torch and is_node else None
        if number is not None and number >= self.census.first_new_node > 0:
            return True
        if not self.is_new(obj):
            return id(obj) in self._known_new
        return number is None or number >= self.census.first_new_node or self._follows_early_node(obj)

    def _follows_early_node(self, node: object) -> bool:
        assert self.reader.torch
        self._early_nodes.add(id(node))
        if len(self._early_nodes) > _EARLY_NODES + _LOOSE_ENDS:
            self.reader.torch.protect_below(node)
        return len(self._early_nodes) <= _EARLY_NODES

    def is_ours(self, obj: Any) -> bool:
        """The check's own state. A traceback leads to the frames that ran the cell, and a node to its relay."""
        cls = type(obj)
        if cls is dict:
            return len(obj) == 1 and next(iter(obj), None) is METADATA_KEY
        if cls is FrameType or cls is GeneratorType:
            return is_our_code(obj.f_code if cls is FrameType else obj.gi_code)
        return self.reader.kind(obj).is_ours

    def _charge(self, obj: Any, family: Family, owner: int, weight: Weight) -> None:
        self._look_back()
        size = self.reader.size(obj)
        tally = self.tallies[owner]
        if family is Family.FUNCTION:
            tally.closures += 1
        elif family is Family.WEAKREF:
            self.weakly_met.setdefault(owner, set()).add(id(weakref.ref.__call__(obj)))
        elif family is Family.ARRAY and size >= _SHARED_BUFFER:
            address = array_address(obj)
            if not self._take_buffer("cpu", address):
                size -= array_field(obj, "nbytes")
        weight.objects += 1
        # numpy() makes a tensor's own storage look foreign.
        if family is Family.ARRAY:
            self._exported.add(id(array_field(obj, "base")))
        weight.opaque += id(obj) not in self._exported and self.reader.is_opaque(obj)
        weight.by_device["cpu"] += size
        if family is Family.TENSOR:
            size += self._charge_storages(obj, owner, weight)
        elif family is Family.STORAGE:
            size += self._charge_storage(obj, owner, weight)
        self.sizes[id(obj)] = size
        name = self.reader.sort_of(obj)
        tally.counts[name] += 1
        tally.sizes[name] += size

    def _look_back(self) -> None:
        """Another thread may extend a chain as fast as we follow it. Ever more rarely, we note what it has made."""
        self._charged += 1
        rounds, rest = divmod(self._charged, _FIRST_LOOK_BACK)
        if not rest and rounds.bit_count() == 1:
            if self._young is None:
                self._young = set(youngest_addresses())
            else:
                self._made_meanwhile = set(youngest_addresses()) - self._young

    def _charge_storages(self, tensor: object, owner: int, weight: Weight) -> int:
        """A new view of an old storage adds nothing. An old tensor is here because it may have grown."""
        is_old = self.census.length_of(tensor) is not None
        size = 0
        for storage in self.reader.storages(tensor):
            if (is_old or self.census.length_of(storage) is None) and self.reserve(storage, owner):
                size += self._charge_storage(storage, owner, weight)
        return size

    def _charge_storage(self, storage: object, owner: int, weight: Weight) -> int:
        assert self.reader.torch
        device, address, size = self.reader.torch.storage_facts(storage)
        if not self._take_buffer(device, address):
            return 0
        if self.census.has_buffer_at(address) and self.reader.torch.is_foreign(storage):
            size = 0
        weight.by_device[device] += size
        self.tallies[owner].tensor_data[device] += size
        self.tallies[owner].storages[device] += 1
        self.shared_storages[owner] += self.reader.torch.is_in_shared_memory(storage)
        weight.by_device["cpu"] += pytorch.STORAGE_OVERHEAD
        return size + pytorch.STORAGE_OVERHEAD

    def _take_buffer(self, device: str, address: int) -> bool:
        """An array and a tensor can share one buffer."""
        is_first = (device, address) not in self._buffers
        self._buffers.add((device, address))
        return is_first

    def is_bare_wrapper(self, obj: object) -> bool:
        """A face of some other object, which we may have made just by looking at that."""
        family = self.reader.family(obj)
        is_built_in_node = family is Family.NODE and not referents(obj)
        # From 3.13 an instance's __dict__ can be a mere view of it, which the collector links to neither.
        is_view = type(obj) is dict and len(obj) > 0 and not referents(obj)
        return family is Family.STORAGE or is_built_in_node or is_view
