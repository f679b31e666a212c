"""Plans the traced runs, and gathers what each showed of each growth."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from leakmagic import libraries
from leakmagic.blame import bytecode
from leakmagic.blame.probes import BindingProbe, ContainerProbe, CounterProbe, InstanceProbe, NodeProbe
from leakmagic.blame.remainders import Remainders, Traced
from leakmagic.blame.source import Site, Spot
from leakmagic.blame.threads import ThreadsTracer
from leakmagic.blame.trace import Tracer, Visit
from leakmagic.counters.sources import Counters
from leakmagic.detect import thresholds as limits
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.trend import Shape
from leakmagic.features.recompiles.tally import is_compiled_code
from leakmagic.heap.kinds import Family
from leakmagic.heap.names import Names
from leakmagic.heap.reader import Reader
from leakmagic.heap.region import Region, regions
from leakmagic.runtime.clock import Clock
from leakmagic.runtime.faults import Faults
from leakmagic.runtime.origin import is_users_class
from leakmagic.steps.target import Target

# Each one slows the traced run. Any more are counted, and left unexplained.
MOST_TRACED = 24
_MOST_PATHS, _LONGEST_PATH, _MOST_CONTAINERS = 8, 40, 100_000
IN_PYTHON = (Place.NAMED, Place.UNNAMED, Place.GARBAGE)
_MUTABLE = (Family.LIST, Family.DEQUE, Family.DICT, Family.SET, Family.C_CONTAINER)
_DWARFS = 100
# A line is the only one that stores if it adds this share of a container's new entries.
_SOLE_SHARE = 0.91
_NOISY_RUNS, _COLLECTIONS = 5, 4


@dataclass(eq=False)
class Blamed:
    """What tracing showed of one growth."""

    growth: Growth
    site: Site | None = None
    statement: Spot | None = None
    """The line of the loop's own code within which `site` lies."""
    is_in_place: bool = False
    """A container that was there before took the entries."""
    is_sole: bool = True
    """No other line was seen to have a part in it."""
    replaced: int | None = None
    """The depth of the first object on the path whose place another took."""
    traced: Traced = field(default_factory=Traced)
    other_lines: Sequence[tuple[int, float]] = ()
    probes: list[ContainerProbe | BindingProbe | InstanceProbe | CounterProbe] = field(default_factory=list)
    """The surest first."""

    def conclude(self) -> None:
        """Call after each traced run."""
        probe, self.site = next(iter([(one, site) for one in self.probes if (site := one.blame())]), (None, None))
        self.statement = self.site.top if self.site else None
        self.is_in_place = isinstance(probe, ContainerProbe)
        depths = [one.replaced for one in self.probes if isinstance(one, BindingProbe) and one.replaced is not None]
        self.replaced = min(depths, default=None)
        self.other_lines = probe.other_lines() if isinstance(probe, CounterProbe) else ()
        is_shared = self.site and isinstance(probe, ContainerProbe) and probe.share_of(self.site) < _SOLE_SHARE
        self.is_sole = not (is_shared or self.other_lines)


def most_telling(growths: Sequence[Growth], most: int | None = MOST_TRACED) -> list[Growth]:
    return sorted(growths, key=lambda growth: (growth.place in IN_PYTHON, -growth.bytes_per_run))[:most]


def _runs(growth: Growth) -> int:
    """The traced runs that it takes to be sure of seeing it grow."""
    if growth.is_out_of_step or is_compiled_code(growth):
        return 0
    if growth.shape is Shape.PLATEAU and growth.place is not Place.GARBAGE and not growth.limit:
        return 0
    if growth.shape is Shape.SAWTOOTH:
        return 1
    if growth.place is Place.NATIVE and growth.trend.wait == 1 and growth.source:
        is_noisy = growth.source.kind == "malloc" and growth.bytes_per_run < limits.LINE_NOISE
        return _NOISY_RUNS if is_noisy else 3 if growth.source.kind == "resident" else 1
    return growth.trend.wait


class Lines:
    """Finds the lines of one check's growths."""

    def __init__(self, target: Target, counters: Counters, faults: Faults, clock: Clock) -> None:
        self._target, self._counters, self._faults, self._clock = target, counters, faults, clock
        self._blamed: list[Blamed] = []
        self._probes: list[object] = []
        self._run_starts: list[int] = []
        self._nodes: NodeProbe | None = None
        self.remainders = Remainders(target.is_top, faults)
        self._visits: list[Visit] = []
        self._may_own_native = False

    def runs_needed(self, growths: Sequence[Growth]) -> int:
        in_python = [_runs(growth) for growth in growths if growth.place in IN_PYTHON]
        in_counters = [_runs(growth) for growth in growths if growth.place not in IN_PYTHON]
        return max(in_python, default=0) + max(in_counters, default=0) + self.remainders.runs_needed(growths)

    def note_run_start(self) -> None:
        if (number := next_node_number()) is not None:
            self._run_starts.append(number)
            del self._run_starts[: -limits.ALWAYS_READ]  # or the list would grow, as a leak does

    def of(self, growth: Growth) -> Blamed:
        return next((one for one in self._blamed if one.growth.is_like(growth)), Blamed(growth))

    def has_missed(self, growths: Sequence[Growth]) -> bool:
        """Whether one of them showed only after the probes were set."""
        return any(_runs(growth) and self.of(growth) not in self._blamed for growth in most_telling(growths))

    def maker_of(self, node_number: int | None) -> Site | None:
        return self._nodes.maker_of(node_number) if self._nodes else None

    def last_match(self, patterns: Sequence[bytecode.Pattern]) -> Site | None:
        return bytecode.last_match(patterns, self._visits)

    def prepare(self, names: Names, growths: Sequence[Growth]) -> list[object]:
        """Gives the probes. They hold containers, so call `release` when the traced runs are over."""
        self._blamed = [Blamed(growth) for growth in most_telling(growths)]
        named = [one for one in self._blamed if one.growth.place is Place.NAMED and _runs(one.growth)]
        for one, region in zip(named, regions(names.snapshot, [one.growth.anchors for one in named]), strict=True):
            with self._faults.losing("the storing line"):
                self._may_own_native |= names.has_opaque(region.nodes[~region.is_member])
                one.probes += _holder_probes(names, region, one.growth)
        for one in self._blamed:
            if source := one.growth.source:
                one.probes.append(self._counter_probe(one.growth, self._counters.reader(source, _runs(one.growth) > 1)))
        self._probes[:] = (probe for one in self._blamed for probe in one.probes)
        return self._probes

    def release(self) -> None:
        self.remainders.close()
        self._probes.clear()
        for one in self._blamed:
            one.probes = []

    def _counter_probe(self, growth: Growth, read: Callable[[], int]) -> CounterProbe:
        per_store = max(1, growth.count) if growth.trend.wait == 1 else max(1, growth.count * growth.trend.period)
        collections = _COLLECTIONS if growth.place is Place.NATIVE and _runs(growth) == 1 else 0
        return CounterProbe(read, per_store, _runs(growth) if growth.trend.wait == 1 else 1, collections)

    def tracers(self, runs_left: Callable[[], float], reader: Reader) -> Iterator[Tracer]:
        """One for each run to trace. Counters are traced apart, since tracing in depth would move them."""
        growths = [one.growth for one in self._blamed]
        objects = self._trace_lines(in_python=True)
        counters, stacks = self._trace_lines(in_python=False), self.remainders.native_tracers(growths, runs_left)
        native = sum(growth.bytes_per_run for growth in growths if growth.place is Place.NATIVE and _runs(growth) == 1)
        is_nearly_all_native = native > _DWARFS * sum(one.bytes_per_run for one in growths if one.place in IN_PYTHON)
        # The runs may not last for both.
        order = [counters, objects] if is_nearly_all_native and not self._may_own_native else [objects, counters]
        # A counter is surer to give a line than a stack is, but a noisy one takes more runs.
        is_out_of_reach = max((_runs(one) for one in growths if one.source), default=0) > runs_left()
        order.insert(order.index(counters) if is_out_of_reach else len(order), stacks)
        return chain(*order, self.remainders.python_tracers(growths, runs_left, reader))

    def trace_remainders(self, names: Names) -> None:
        """Call with the snapshot that follows the traced runs."""
        for one in self._blamed:
            if one.growth.place in (Place.NATIVE, Place.UNNAMED):
                with self._faults.losing("where the memory is allocated"):
                    one.traced = self.remainders.traced(names.snapshot, one.growth, one.site)
                allocated = one.traced.allocated if one.growth.source else None
                # What a native thread allocates has no line, though the counter shows which one waited for it.
                one.site = one.traced.taken or (allocated if allocated and allocated.top else one.site)
                one.statement = one.site.top if one.site else None

    def _trace_lines(self, in_python: bool) -> Iterator[Tracer]:
        group = [one for one in self._blamed if (one.growth.place in IN_PYTHON) is in_python]
        # What comes irregularly may keep us waiting longer than it has so far.
        most = {
            one: _runs(one.growth) * (1 + (one.growth.trend.wait > 1 and one.growth.shape > Shape.PLATEAU))
            for one in group
        }
        for run in range(max(most.values(), default=0)):
            if probed := [one for one in group if one.site is None and run < most[one]]:
                yield from self._trace(probed, in_python)

    def _trace(self, group: list[Blamed], in_python: bool) -> Iterator[Tracer]:
        probes, is_top = [probe for one in group for probe in one.probes], self._target.is_top
        if in_python:
            nodes = [NodeProbe(next_node_number, self._run_starts)] if self._run_starts else []
            lists_visits = any(one.growth.place is not Place.NAMED for one in group)
            yield (tracer := ThreadsTracer(is_top, self._faults, probes, nodes, lists_visits=lists_visits))
            self._nodes = nodes[0] if nodes else None
            self._visits += [*tracer.visits.values(), *tracer.other_visits()]
        else:
            yield Tracer(is_top, self._faults, probes, top_only=True)
        for one in group:
            with self._faults.losing("the storing line"):
                one.conclude()
                if in_python and (store := tracer.store(one.probes)) and not _stores(one.site):
                    one.site = Site(one.site.top if one.site else None, store.calls)


def _stores(site: Site | None) -> bool:
    spot = site and (site.calls[-1] if site.calls else site.top)
    return bool(spot and bytecode.can_store(spot))


def next_node_number() -> int | None:
    return next((number for adapter in libraries.loaded() if (number := adapter.next_node_number()) is not None), None)


def _holder_probes(
    names: Names, region: Region, growth: Growth
) -> Iterator[ContainerProbe | BindingProbe | InstanceProbe]:
    snapshot, reader, objects = names.snapshot, names.snapshot.reader, names.snapshot.objects
    is_mutable = region.are(*_MUTABLE)
    if growth.manner == "entries":
        yield ContainerProbe(
            reader, [objects[node] for node in region.nodes[region.is_member & is_mutable][:_MOST_CONTAINERS]]
        )
    for node in region.members[np.argsort(-region.member_weights(), kind="stable")[:_MOST_PATHS]].tolist():
        nodes = snapshot.lineage(node)
        root = snapshot.roots[nodes[0]]
        # Another thread's local cannot be read again, so we hold what it leads to, if that is not itself replaced.
        if len(nodes) <= _LONGEST_PATH and (root.scope is not None or len(nodes) > 1):
            yield BindingProbe(reader, root, names.bare_steps(nodes), [objects[one] for one in nodes])
    if growth.manner == "structure":
        gained = region.nodes[region.rows["signature"] == growth.gained]
        classes = [
            type(objects[node]) for node in [*region.members[:1], *gained[:1]] if is_users_class(type(objects[node]))
        ]
        if not region.are(Family.NODE).any():
            yield ContainerProbe(reader, [objects[node] for node in region.nodes[is_mutable][:_MOST_CONTAINERS]])
        yield from map(InstanceProbe, classes[-1:])
