"""Takes the measurements after each run, and keeps nothing but numbers and routes."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

from leakmagic.heap.interpreter import referents
from leakmagic.heap.pytorch import flattens_memory_stats
from leakmagic.heap.reader import Family, Reader, reading
from leakmagic.heap.route import Root, Route, Tier, module_roots
from leakmagic.heap.tracked import survivors
from leakmagic.heap.unwind import Relay
from leakmagic.measure import process
from leakmagic.measure.census import Census
from leakmagic.measure.gauges import Gauge, Gauges
from leakmagic.measure.holders import Holder, Sample, weigh_holder
from leakmagic.measure.scale import OURS, Scale, Tally, Weight
from leakmagic.measure.survey import find_holders

ORPHANS = -2
GARBAGE = -3


@dataclass
class Record:
    """Runs are counted from the census. The lists of samples and `native` have the same runs."""

    holders: list[Holder] = field(default_factory=list)
    orphans: list[Sample] = field(default_factory=list)
    """New objects that are alive, though no holder that we know of reaches them."""
    orphan_counts: list[Counter[str]] = field(default_factory=list)
    """The same by class, and functions by name."""
    orphans_since: int = 0
    """The last survey that found holders for many of them."""
    surveys: list[int] = field(default_factory=list)
    garbage: list[Sample] = field(default_factory=list)
    """What each run left for the cyclic collector."""
    retained: list[int] = field(default_factory=list)
    """Host bytes of the holders and the orphans, less the steps by which surveys found more."""
    tallies: list[Tally] = field(default_factory=list)
    """Of all that is retained, the kernel's own plumbing apart."""
    native: list[int] = field(default_factory=list)
    native_since: int = 0
    """The first run whose native counter can be compared with later ones."""
    gauges: dict[Gauge, list[tuple[int, int]]] = field(default_factory=dict)
    resources: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    """Runs and counts, by the names in `process.RESOURCES`."""

    @property
    def runs(self) -> list[int]:
        return [sample.run for sample in self.orphans]

    def fallen_orphans(self, counts: Counter[str], share: float) -> set[str]:
        """The kinds of orphan that had risen, and of whose rise more than `share` is gone from these later counts."""
        first, last = self.orphan_counts[self.runs.index(self.orphans_since)], self.orphan_counts[-1]
        return {kind for kind, rise in (last - first).items() if last[kind] - counts[kind] > share * rise}


class Recorder:
    def __init__(self, census: Census, roots: Sequence[Root]) -> None:
        self.record = Record()
        self._census = census
        self._roots = [*roots, *_recorded_warnings()]
        self._discovered = 0
        self.late_routes: Sequence[Route] = ()
        """Found too late to be measured as holders."""
        self.gauges = Gauges(census.large_buffers)
        self.count_resources(0)

    def survey(self, run: int) -> None:
        """Look for holders. Those already known keep their samples and their precedence."""
        self.record.surveys.append(run)
        with reading() as reader:
            self._add_holders(reader, self._unknown_routes(reader))
            self.record.holders.sort(key=lambda holder: (holder.is_plumbing, holder.precedence(reader)))

    def survey_late(self) -> None:
        """What has been stored in new places since the last survey would pass for orphans, the kernel's timers too."""
        with reading() as reader:
            routes = self._unknown_routes(reader)
            self._add_holders(reader, [route for route in routes if route.root.tier is Tier.PLUMBING])
            self.late_routes = [route for route in routes if route.root.tier is not Tier.PLUMBING]

    def _add_holders(self, reader: Reader, routes: list[Route]) -> None:
        self.record.holders += [Holder.at(route, reader, self._census) for route in routes]

    def _unknown_routes(self, reader: Reader) -> list[Route]:
        known = {holder.route for holder in self.record.holders}
        # Routes are equal only if their root is the same object.
        in_use = {id(route.root.obj): route.root for route in known if route.root.tier is Tier.LIBRARY}
        modules = [in_use.get(id(root.obj), root) for root in module_roots()]
        look = partial(find_holders, reader, self._census, self._roots + modules)
        routes = self._census.without_impostors(reader, look)
        return [route for route in dict.fromkeys(routes) if route not in known]

    def weigh_holders(self, reader: Reader, run: int) -> tuple[Scale, list[Sample]]:
        return self._census.without_impostors(reader, partial(self._weigh_holders, reader, run))

    def _weigh_holders(self, reader: Reader, run: int) -> tuple[Scale, list[Sample]]:
        scale = Scale(reader, self._census)
        for holder in self.record.holders:
            holder.follow_moves(reader, self._census)
        targets = [holder.route.resolve(reader) for holder in self.record.holders]
        for owner, objects in enumerate(targets):
            for obj in objects:
                if reader.is_container(obj):
                    scale.reserve(obj, owner)
        return scale, [weigh_holder(scale, owner, objects, run) for owner, objects in enumerate(targets)]

    def weigh_garbage(self, reader: Reader, garbage: list[Any], run: int, notable: int) -> tuple[Scale, Sample]:
        """If it is notable, live holders go first, so that what garbage shares with them is not counted."""
        return self._census.without_impostors(reader, partial(self._weigh_garbage, reader, garbage, run, notable))

    def _weigh_garbage(self, reader: Reader, garbage: list[Any], run: int, notable: int) -> tuple[Scale, Sample]:
        scale = Scale(reader, self._census)
        weight = _garbage_weight(scale, garbage)
        if weight.total >= notable:
            del scale  # its references would hide what is held only once
            scale = self._weigh_holders(reader, run)[0]
            weight = _garbage_weight(scale, garbage)
        return scale, Sample(run, weight.by_device, weight.objects, weight.nodes)

    def weigh_all(self, reader: Reader, run: int) -> tuple[Scale, list[Sample], Weight]:
        """The holders, then the orphans. Call after a full collection."""
        return self._census.without_impostors(reader, partial(self._weigh_all, reader, run))

    def _weigh_all(self, reader: Reader, run: int) -> tuple[Scale, list[Sample], Weight]:
        scale, samples = self._weigh_holders(reader, run)
        return scale, samples, self._weigh_orphans(scale)

    def _weigh_orphans(self, scale: Scale) -> Weight:
        alive = survivors()
        new = compress(alive, self._census.lacks(alive).tobytes())
        unclaimed = {id(obj): obj for obj in new if id(obj) not in scale.owners}
        ours = [obj for obj in unclaimed.values() if scale.is_ours(obj)]
        while ours:
            obj = ours.pop()
            unclaimed.pop(id(obj), None)
            if type(obj) is Relay:
                unclaimed.pop(id(obj.children), None)
            elif scale.reserve(obj, OURS):
                # Tuples are not listed, and amid busy threads a list of ours can pass for an old one.
                ours += [
                    one for one in referents(obj) if id(one) in unclaimed or id(type(one)) in (id(tuple), id(list))
                ]
        weight = Weight()
        scale.weigh([obj for obj in unclaimed.values() if not scale.is_bare_wrapper(obj)], ORPHANS, weight)
        return weight

    def sample(self, reader: Reader, run: int, native: int) -> None:
        """Record the heap after a run. A second sample of the same run replaces the first."""
        record = self.record
        scale, samples, orphans = self.weigh_all(reader, run)
        retained = orphans.by_device["cpu"] + sum(sample.by_device["cpu"] for sample in samples)
        if record.runs[-1:] == [run]:
            if not record.orphans_since or _explains_rise(record, scale.tallies[ORPHANS].counts):
                record.orphans_since = run
            self._discovered = retained - record.retained[-1]
            totals: list[list[Any]] = [record.orphans, record.orphan_counts, record.retained, record.tallies]
            for series in [*totals, record.native, *(holder.samples for holder in record.holders)]:
                del series[-1:]
        for holder, sample in zip(record.holders, samples, strict=True):
            holder.samples.append(sample)
        record.orphans.append(Sample(run, orphans.by_device, orphans.objects, orphans.nodes, opaque=orphans.opaque))
        record.orphan_counts.append(scale.tallies[ORPHANS].counts)
        record.retained.append(retained - self._discovered)
        record.native.append(native)
        record.tallies.append(Tally())
        for owner, tally in scale.tallies.items():
            if owner == ORPHANS or not record.holders[owner].is_plumbing:
                record.tallies[-1].add(tally)

    def read_gauges(self, run: int) -> None:
        devices = self.record.tallies[-1].tensor_data if self.record.tallies else ()
        earlier = self.record.gauges
        values = self.gauges.read_all(devices)
        self.record.gauges = {gauge: [*earlier.get(gauge, ()), (run, value)] for gauge, value in values.items()}

    def count_resources(self, run: int) -> None:
        for name, count in process.RESOURCES.items():
            self.record.resources.setdefault(name, []).append((run, count()))


def _garbage_weight(scale: Scale, garbage: list[Any]) -> Weight:
    addresses, weight = set(map(id, garbage)), Weight()
    functions = scale.reader.select(garbage, Family.FUNCTION)
    scale.weigh(filter(flattens_memory_stats, functions), OURS, Weight(), within=addresses)
    scale.weigh(garbage, GARBAGE, weight, within=addresses)
    return weight


def _explains_rise(record: Record, counts: Counter[str]) -> bool:
    """Whether a second look at the last run takes away much of the rise in some kind of orphan."""
    return any(record.orphan_counts[-1][kind] - counts[kind] >= 2 for kind in record.fallen_orphans(counts, 1 / 4))


def _recorded_warnings() -> list[Root]:
    """The list of a `catch_warnings(record=True)` around the whole check, such as pytest's."""
    log = getattr(vars(warnings).get("_showwarnmsg_impl"), "__self__", None)
    return [Root("warnings", log, Tier.PLUMBING)] if type(log) is list else []
