"""Plans the traced runs, and gathers what each showed of each growth."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from leakmagic import libraries
from leakmagic.blame import bytecode
from leakmagic.blame.listeners import ProbeListener, VisitListener, can_store
from leakmagic.blame.probes import BindingProbe, ContainerProbe, CounterProbe, InstanceProbe, NodeProbe
from leakmagic.blame.remainders import Remainders, Traced
from leakmagic.blame.source import Site, Spot, Visit
from leakmagic.blame.threads import OtherThreads
from leakmagic.blame.trace import TOP_FRAME, Listener, Tracer
from leakmagic.counters.sources import Counters
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.trend import Shape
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
_LINE_NOISE = 20_000
"""One traced run cannot place less native growth than this on a line."""
_RUN_STARTS_KEPT = 64
IN_PYTHON = (Place.NAMED, Place.UNNAMED, Place.GARBAGE)
_MUTABLE = (Family.LIST, Family.DEQUE, Family.DICT, Family.SET, Family.C_CONTAINER)
# Native growth is traced first if it is so many times that in Python.
_DWARFS = 100
# A line is the only one that stores if it adds this share of a container's new entries.
_SOLE_SHARE = 0.91
# The traced runs for a counter that is noisy, and the collections that a counter's probe may make.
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
        """Take the line from the surest probe that has one. Call this after each traced run."""
        sites = [(probe, probe.blame()) for probe in self.probes]  # each must be asked after each run
        probe, self.site = next(((probe, site) for probe, site in sites if site), (None, None))
        self.statement = self.site.top if self.site else None
        self.is_in_place = isinstance(probe, ContainerProbe)
        bindings = [binding for binding in self.probes if isinstance(binding, BindingProbe)]
        self.replaced = min((binding.replaced for binding in bindings if binding.replaced is not None), default=None)
        self.other_lines = probe.other_lines() if isinstance(probe, CounterProbe) else ()
        is_shared = self.site and isinstance(probe, ContainerProbe) and probe.share_of(self.site) < _SOLE_SHARE
        self.is_sole = not (is_shared or self.other_lines)


def most_telling(growths: Sequence[Growth], most: int | None = MOST_TRACED) -> list[Growth]:
    """Return the growths that are most worth tracing: those in counters first, and then the largest."""
    return sorted(growths, key=lambda growth: (growth.is_ignored, growth.place in IN_PYTHON, -growth.bytes_per_run))[
        :most
    ]


def _runs(growth: Growth) -> int:
    """Return how many traced runs it takes to be sure of seeing a growth grow."""
    if growth.is_out_of_step or growth.is_claimed:
        return 0
    if growth.shape is Shape.PLATEAU and growth.place is not Place.GARBAGE and not growth.limit:
        return 0
    if growth.shape is Shape.SAWTOOTH:
        return 1
    if growth.place is Place.NATIVE and growth.trend.wait == 1 and growth.source:
        is_noisy = growth.source.kind == "malloc" and growth.bytes_per_run < _LINE_NOISE
        if is_noisy:
            return _NOISY_RUNS
        return 3 if growth.source.kind == "resident" else 1
    return growth.trend.wait


def _most_runs(growth: Growth) -> int:
    """Return how many runs to trace at most. Irregular growth may keep us waiting longer than it has so far."""
    is_irregular = growth.trend.wait > 1 and growth.shape > Shape.PLATEAU
    return 2 * _runs(growth) if is_irregular else _runs(growth)


def _counter_probe(growth: Growth, read: Callable[[], int]) -> CounterProbe:
    """Return the probe for a counter's growth in a check that repeats."""
    collections = _COLLECTIONS if growth.place is Place.NATIVE and _runs(growth) == 1 else 0
    if growth.trend.wait == 1:
        return CounterProbe(read, max(1, growth.count), _runs(growth), collections)
    return CounterProbe(read, max(1, growth.count * growth.trend.period), 1, collections)


class Lines:
    """Finds and keeps the lines of one check's growths. `StepLines` does the tracing for a job that is followed."""

    def __init__(self, target: Target, counters: Counters, faults: Faults, clock: Clock) -> None:
        self.target, self.faults, self.clock = target, faults, clock
        self.blamed: list[Blamed] = []
        self.visits: list[Visit] = []
        self.nodes: NodeProbe | None = None
        """Knows which line made each autograd node."""
        self.remainders = Remainders(target.is_top, faults, clock)
        self._counters = counters
        self._run_starts: list[int] = []  # the number of each recent run's first autograd node
        self._may_own_native = False

    @property
    def probes(self) -> list[object]:
        """Those that are set. One holds a root that has no name to find it by, which must not pass for ours."""
        return [probe for blamed in self.blamed for probe in blamed.probes]

    # What was found

    def of(self, growth: Growth) -> Blamed:
        """Return what tracing showed of a growth. It is empty if the growth was not traced."""
        return next((blamed for blamed in self.blamed if blamed.growth.is_like(growth)), Blamed(growth))

    def has_missed(self, growths: Sequence[Growth]) -> bool:
        """Return whether one of these growths showed only after the probes were set."""
        return any(_runs(growth) and self.of(growth) not in self.blamed for growth in most_telling(growths))

    def maker_of(self, node_number: int | None) -> Site | None:
        """Return the line that made an autograd node."""
        return self.nodes.maker_of(node_number) if self.nodes else None

    def last_match(self, patterns: Sequence[bytecode.Pattern]) -> Site | None:
        """Return the last traced line whose bytecode matches one of the patterns."""
        return bytecode.last_match(patterns, self.visits)

    def rename(self, renamed: Callable[[Growth], Growth]) -> None:
        """Keep the lines of growths whose signatures have changed."""
        for blamed in self.blamed:
            blamed.growth = renamed(blamed.growth)

    # Before tracing

    def runs_needed(self, growths: Sequence[Growth]) -> int:
        """Return how many traced runs it takes to find these growths' lines."""
        in_python = [_runs(growth) for growth in growths if growth.place in IN_PYTHON]
        in_counters = [_runs(growth) for growth in growths if growth.place not in IN_PYTHON]
        return max(in_python, default=0) + max(in_counters, default=0) + self.remainders.runs_needed(growths)

    def note_run_start(self) -> None:
        """Call before each run, on its thread: autograd numbers each thread's nodes apart."""
        if (number := next_node_number()) is not None:
            self._run_starts.append(number)
            del self._run_starts[:-_RUN_STARTS_KEPT]  # or the list would grow, as a leak does

    def new_node_probe(self) -> NodeProbe | None:
        """Return a probe for the autograd nodes that a traced run makes, if autograd is in use."""
        return NodeProbe(next_node_number, self._run_starts) if self._run_starts else None

    def prepare(
        self,
        names: Names,
        growths: Sequence[Growth],
        counter_probe: Callable[[Growth, Callable[[], int]], CounterProbe] = _counter_probe,
    ) -> None:
        """Set probes on the growths. Call `release` after the traced runs."""
        self.blamed = [Blamed(growth) for growth in most_telling(growths)]
        named = [blamed for blamed in self.blamed if blamed.growth.place is Place.NAMED and _runs(blamed.growth)]
        anchors = [blamed.growth.anchors for blamed in named]
        for blamed, region in zip(named, regions(names.snapshot, anchors), strict=True):
            with self.faults.losing("the storing line"):
                self._may_own_native |= names.has_opaque(region.nodes[~region.is_member])
                blamed.probes += _holder_probes(names, region, blamed.growth)
        for blamed in self.blamed:
            if source := blamed.growth.source:
                read = self._counters.reader(source, _runs(blamed.growth) > 1)
                blamed.probes.append(counter_probe(blamed.growth, read))

    # Tracing whole runs

    def tracers(self, runs_left: Callable[[], float], reader: Reader) -> Iterator[Tracer]:
        """Yield a tracer for each run to trace. Counters are traced apart, since tracing in depth would move them."""
        growths = [blamed.growth for blamed in self.blamed]
        objects = self._line_tracers(in_python=True)
        counters = self._line_tracers(in_python=False)
        stacks = self.remainders.native_tracers(growths, runs_left)
        native = sum(growth.bytes_per_run for growth in growths if growth.place is Place.NATIVE and _runs(growth) == 1)
        in_python = sum(growth.bytes_per_run for growth in growths if growth.place in IN_PYTHON)
        # The runs may not last for both.
        is_native_first = native > _DWARFS * in_python and not self._may_own_native
        order = [counters, objects] if is_native_first else [objects, counters]
        # A counter is surer to give a line than a stack is, but a noisy one takes more runs.
        is_out_of_reach = max((_runs(growth) for growth in growths if growth.source), default=0) > runs_left()
        order.insert(order.index(counters) if is_out_of_reach else len(order), stacks)
        return chain(*order, self.remainders.python_tracers(growths, runs_left, reader))

    def _line_tracers(self, in_python: bool) -> Iterator[Tracer]:
        group = [blamed for blamed in self.blamed if (blamed.growth.place in IN_PYTHON) is in_python]
        for run in range(max((_most_runs(blamed.growth) for blamed in group), default=0)):
            if sought := [blamed for blamed in group if blamed.site is None and run < _most_runs(blamed.growth)]:
                yield from self._trace_objects(sought) if in_python else self._trace_counters(sought)

    def _trace_objects(self, sought: list[Blamed]) -> Iterator[Tracer]:
        probes, nodes = [probe for blamed in sought for probe in blamed.probes], self.new_node_probe()
        threads, visits = OtherThreads(probes, self.faults, self.clock), VisitListener()
        listeners: list[Listener] = [ProbeListener(probes, [nodes] if nodes else []), threads]
        if any(blamed.growth.place is not Place.NAMED for blamed in sought):
            listeners.append(visits)
        yield Tracer(self.target.is_top, self.faults, self.clock, listeners)
        self.nodes = nodes
        self.visits += [*visits.visits, *threads.visits]
        for blamed in sought:
            with self.faults.losing("the storing line"):
                blamed.conclude()
                if (store := threads.store(blamed.probes)) and not can_store(blamed.site):
                    blamed.site = Site(blamed.site.top if blamed.site else None, store.calls)

    def _trace_counters(self, sought: list[Blamed]) -> Iterator[Tracer]:
        listener = ProbeListener([probe for blamed in sought for probe in blamed.probes])
        yield Tracer(self.target.is_top, self.faults, self.clock, [listener], level=TOP_FRAME)
        for blamed in sought:
            with self.faults.losing("the storing line"):
                blamed.conclude()

    # After tracing

    def release(self) -> None:
        """Drop the probes, and stop tracing allocations."""
        self.remainders.close()
        for blamed in self.blamed:
            blamed.probes = []

    def trace_remainders(self, names: Names) -> None:
        """Work out where the memory that nothing holds comes from. Call with the snapshot after the traced runs."""
        for blamed in self.blamed:
            if blamed.growth.place in (Place.NATIVE, Place.UNNAMED):
                with self.faults.losing("where the memory is allocated"):
                    blamed.traced = self.remainders.traced(names.snapshot, blamed.growth, blamed.site)
                allocated = blamed.traced.allocated if blamed.growth.source else None
                # What a native thread allocates has no line, though the counter shows which one waited for it.
                blamed.site = blamed.traced.taken or (allocated if allocated and allocated.top else blamed.site)
                blamed.statement = blamed.site.top if blamed.site else None


def next_node_number() -> int | None:
    """Return the number that autograd will give this thread's next node, if autograd is in use."""
    return next((number for adapter in libraries.loaded() if (number := adapter.next_node_number()) is not None), None)


def _holder_probes(
    names: Names, region: Region, growth: Growth
) -> Iterator[ContainerProbe | BindingProbe | InstanceProbe]:
    """Yield the probes for a named holder's growth, the surest first."""
    snapshot, reader, objects = names.snapshot, names.snapshot.reader, names.snapshot.objects
    is_mutable = region.are(*_MUTABLE)
    if growth.manner == "entries":
        yield ContainerProbe(names, region.nodes[region.is_member & is_mutable][:_MOST_CONTAINERS].tolist())
    for node in region.members[np.argsort(-region.member_weights(), kind="stable")[:_MOST_PATHS]].tolist():
        nodes = snapshot.lineage(node)
        root = snapshot.roots[nodes[0]]
        # When another thread rebinds its own local, the traced thread's line would get the blame.
        if len(nodes) <= _LONGEST_PATH and (
            len(nodes) > 1 or (root.scope is not None and not root.is_on_another_thread)
        ):
            yield BindingProbe(reader, root, names.bare_steps(nodes), [objects[link] for link in nodes])
    if growth.manner == "structure":
        gained = region.nodes[region.rows["signature"] == growth.gained]
        classes = [
            type(objects[node]) for node in [*region.members[:1], *gained[:1]] if is_users_class(type(objects[node]))
        ]
        if not region.are(Family.NODE).any():
            yield ContainerProbe(names, region.nodes[is_mutable][:_MOST_CONTAINERS].tolist())
        yield from map(InstanceProbe, classes[-1:])
