"""A place where the heap changed, and its weight after each run."""

import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from leakmagic.heap.interpreter import HELD_ONCE
from leakmagic.heap.links import ENTRY_VIAS, OWN_DICT, Step, Via, follow
from leakmagic.heap.reader import Family, Reader
from leakmagic.heap.route import Route, Tier
from leakmagic.measure.census import Census
from leakmagic.measure.scale import Scale, Weight


class Sample(NamedTuple):
    run: int
    by_device: Counter[str]
    """Bytes made since the census that are credited here, and a container's own slots."""
    objects: int
    nodes: int
    length: int = 0
    """The entries of the containers at the end of the route."""
    new_entries: int = 0
    largest_entry: int = 0
    """The bytes of the heaviest entry, or of the object itself if it is no container."""
    mark: int | None = None
    """Of the heaviest entry: see `mark_of`."""
    dead_references: int = 0
    """New entries that are weak references to what is gone."""
    opaque: int = 0
    """Objects that may own native memory."""
    address: int = 0
    """Of the first object at the end of the route."""

    @property
    def total(self) -> int:
        return sum(self.by_device.values())


@dataclass(eq=False)
class Holder:
    route: Route
    first_length: int | None
    """The length at the census, for containers that were there."""
    limit: int | None
    """The most entries that it says it will take."""
    replays: bool = False
    """It is the list in which an `itertools.cycle` saves its source."""
    addresses: tuple[int, ...] = ()
    """Of the old objects that the route's first steps lead to."""
    samples: list[Sample] = field(default_factory=list)

    @classmethod
    def at(cls, route: Route, reader: Reader, census: Census) -> "Holder":
        containers = [target for target in route.resolve(reader) if reader.is_container(target)]
        lengths = [census.length_of(container) for container in containers]
        first_length = sum(filter(None, lengths)) if lengths and None not in lengths else None
        owners = Route(route.root, route.steps[:-1]).resolve(reader)
        limits = [reader.limit(container, owners[0]) for container in containers] if owners else []
        limit = sum(filter(None, limits)) if limits and None not in limits else None
        replays = any(type(owner) is itertools.cycle for owner in owners)
        return cls(route, first_length, limit, replays, tuple(_old_addresses(route, reader, census)))

    def follow_moves(self, reader: Reader, census: Census) -> None:
        """An entry on the route that changes its index or key, as in a sorted list, is then known by its address."""
        root = self.route.root
        obj, steps = root.obj, list(self.route.steps)
        for index, (step, address) in enumerate(zip(steps, self.addresses, strict=False)):
            found = follow(reader, obj, step)
            if list(map(id, found)) != [address]:
                steps[index] = Step(Via.MEMBER, address)
                is_an_entry = step.via in ENTRY_VIAS and (index > 0 or root.name)  # and not a variable
                found = follow(reader, obj, steps[index]) if is_an_entry else []
                if not found or census.length_of(found[0]) is None:
                    self.addresses = self.addresses[:index]  # it was replaced
                    return
                self.route = Route(root, tuple(steps))
            obj = found[0]

    @property
    def is_plumbing(self) -> bool:
        return self.route.root.tier is Tier.PLUMBING

    def precedence(self, reader: Reader) -> tuple[int, Tier]:
        """Who is credited with what several hold: a container that gained entries, before a variable."""
        targets = self.route.resolve(reader)
        steps = self.route.steps
        if not steps or steps[-1] == OWN_DICT or self.limit is not None:
            return 2, self.route.root.tier
        gained = self.first_length is not None and sum(map(reader.length, targets)) > self.first_length
        return (0 if gained else 1), self.route.root.tier


def _old_addresses(route: Route, reader: Reader, census: Census) -> Iterator[int]:
    obj = route.root.obj
    for step in route.steps:
        found = [] if step.via is Via.EACH else follow(reader, obj, step)
        if not found or census.length_of(obj := found[0]) is None:
            return
        yield id(obj)


def new_entries(scale: Scale, container: Any) -> list[Any]:
    """What a container has taken in since the census, oldest first where it keeps an order."""
    entries = scale.reader.entries(container)
    is_new = scale.are_new(entries)
    # A float or a string at a dead one's address looks old. At the growing end, being held once gives it away,
    # until we have weighed it and so hold it too.
    added = range(min(scale.census.length_of(container) or 0, len(entries)), len(entries))
    family = scale.reader.family(container)
    if family is not Family.SET and is_new.sum() < len(added):
        for index in added:
            entry = entries[index]
            is_new[index] |= sys.getrefcount(entry) <= HELD_ONCE or id(entry) in scale.sizes
    found = [entries[index] for index in np.flatnonzero(is_new).tolist()]
    if family is Family.DICT:
        found = list(dict.keys(container))[added.start :] + found
    return found


def mark_of(reader: Reader, obj: object) -> int:
    """A number to know an object by after the next run. A tensor lives on as its node, whose number is negated."""
    if reader.torch and reader.family(obj) is Family.TENSOR:
        obj = next((node for _, node in reader.graph_edges(obj)), obj)
    if reader.torch and reader.family(obj) is Family.NODE and (number := reader.torch.node_number(obj)) is not None:
        return -number
    return id(obj)


def weigh_holder(scale: Scale, owner: int, targets: list[Any], run: int) -> Sample:
    reader = scale.reader
    weight = Weight()
    length = count = largest = dead = 0
    heaviest = None
    for target in targets:
        entries = [target]
        if reader.is_container(target):
            if scale.owners[id(target)] != owner:
                continue  # another route leads to it too
            length += reader.length(target)
            weight.by_device["cpu"] += reader.steady_size(target)
            entries = new_entries(scale, target)
        elif reader.family(target) is Family.BUFFER:
            if scale.reserve(target, owner):
                weight.by_device["cpu"] += reader.steady_size(target)
                largest = max(largest, reader.steady_size(target))
            continue
        elif not scale.is_new(target) and reader.family(target) not in (Family.ARRAY, Family.TENSOR):
            continue
        for entry in entries:
            before = weight.total
            scale.weigh([entry], owner, weight)
            if weight.total - before >= largest:
                largest, heaviest = weight.total - before, entry
        count += len(entries)
        dead += sum(type(entry) is weakref.ref and entry() is None for entry in entries)
    mark = None if heaviest is None else mark_of(reader, heaviest)
    return Sample(
        run,
        weight.by_device,
        weight.objects,
        weight.nodes,
        length=length,
        new_entries=count,
        largest_entry=largest,
        mark=mark,
        dead_references=dead,
        opaque=weight.opaque,
        address=id(targets[0]) if targets else 0,
    )
