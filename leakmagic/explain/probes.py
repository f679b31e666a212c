"""What a traced run watches, and which line each of them then blames."""

import gc
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from statistics import median
from types import TracebackType
from typing import Any

from leakmagic.diff.growth import Growth
from leakmagic.explain.source import Site, Spot
from leakmagic.heap.links import follow
from leakmagic.heap.pytorch import Torch
from leakmagic.heap.reader import Family, Reader
from leakmagic.heap.route import Route
from leakmagic.measure import process
from leakmagic.measure.gauges import Gauges
from leakmagic.measure.scale import Scale

_MOST_ENTRIES = 100_000
# A line is a suspect if it takes this much of a run's growth.
_SHARE = 0.3
_COLLECTIONS = 4


class ContainerProbe:
    """Watches a container that has outlived the runs so far, so holding it for one more changes nothing."""

    def __init__(self, reader: Reader, container: Any) -> None:
        self._reader, self._container = reader, container
        length = reader.kind(container).length
        assert length
        self.read: Callable[[], int] = partial(length, container)
        self._added: Counter[Site] = Counter()
        self._net: Counter[Spot | None] = Counter()
        self._stored: dict[int, Site] = {}

    def note(self, site: Site, before: int, after: int) -> None:
        self._net[site.top] += after - before
        if after > before:
            self._added[site] += after - before
            if len(self._stored) < _MOST_ENTRIES:
                self._stored.update(dict.fromkeys(self._last_address(), site))

    def _last_address(self) -> list[int]:
        try:
            match self._reader.family(self._container):
                case Family.LIST:
                    return [id(list.__getitem__(self._container, -1))]
                case Family.DEQUE:
                    return [id(deque.__getitem__(self._container, -1))]
                case Family.DICT:
                    return [id(next(dict.__reversed__(self._container)))]
        except (IndexError, StopIteration, RuntimeError):  # another thread changed it
            pass
        return []

    def blame(self) -> Site | None:
        """Where a line adds entries that are removed again, the one whose entries stay is to blame."""
        is_dict = self._reader.family(self._container) is Family.DICT
        if self._stored and len(self._added) > 1 and sum(self._net.values()) < sum(self._added.values()):
            entries = list(dict.keys(self._container)) if is_dict else self._reader.entries(self._container)
            if stayed := Counter(self._stored[id(entry)] for entry in entries if id(entry) in self._stored):
                return stayed.most_common(1)[0][0]
        return max(self._added, key=lambda site: (self._net[site.top], self._added[site]), default=None)


class BindingProbe:
    """Watches what a route leads to, and how long that is."""

    def __init__(self, scale: Scale, route: Route) -> None:
        self._reader = reader = scale.reader
        self._anchors, self._steps = [route.root.obj], route.steps
        while len(self._steps) > 1:
            following = [child for obj in self._anchors for child in follow(reader, obj, self._steps[0])]
            if any(map(scale.is_new, following)):
                break
            self._anchors, self._steps = following, self._steps[1:]
        self._best: tuple[int, Site] | None = None
        on_the_way = (Route(route.root, route.steps[:end]).resolve(reader) for end in range(len(route.steps) + 1))
        self._meets_tensors = any(reader.select(objects, Family.TENSOR) for objects in on_the_way)

    def _targets(self) -> list[Any]:
        objects = self._anchors
        for step in self._steps:
            objects = [child for obj in objects for child in follow(self._reader, obj, step) if child is not None]
        return objects

    def read(self) -> tuple[int, int]:
        torch = self._reader.torch
        with torch.undispatched() if torch and self._meets_tensors else nullcontext():
            objects = self._targets()
            # A tensor's wrapper is made when we ask for it, often where the last one was.
            tensors = self._reader.select(objects, Family.TENSOR) if self._meets_tensors else []
            identities = map(torch.identity, tensors) if torch and tensors else map(id, objects)
            return sum(identities), sum(map(self._reader.length, objects))

    def note(self, site: Site, before: tuple[int, int], after: tuple[int, int]) -> None:
        gain = max(0, after[1] - before[1])
        if after[0] and (self._best is None or gain > self._best[0]):
            self._best = gain, self._to_the_raise(site, before[0])

    def _to_the_raise(self, site: Site, earlier: int) -> Site:
        """An exception gets its traceback where it is caught. The new entries lead to where it was raised."""
        entry = None if self._meets_tensors else next(iter(self._targets()), None)
        spots = []
        while type(entry) is TracebackType and id(entry) != earlier:
            spots.append(Spot(entry.tb_frame.f_code, entry.tb_lineno))
            entry = entry.tb_next
        return Site(site.top, (*site.calls, *spots[1:]))

    def blame(self) -> Site | None:
        return self._best[1] if self._best else None


def holder_probe(scale: Scale, route: Route) -> ContainerProbe | BindingProbe:
    targets = route.resolve(scale.reader)
    if len(targets) == 1 and scale.reader.is_container(targets[0]) and not scale.is_new(targets[0]):
        return ContainerProbe(scale.reader, targets[0])
    return BindingProbe(scale, route)


class CounterProbe:
    """Watches a counter of the process, such as the native heap, on each line of the cell."""

    def __init__(self, read: Callable[[], int], per_run: float, runs: int = 1, collections: int = 0) -> None:
        """It takes the median of `runs` traced runs. In all it may collect so many times."""
        self._read, self._per_run, self._runs, self._collections = read, per_run, runs, collections
        self._last: int | None = None
        self._nets: list[Counter[Site]] = [Counter()]
        self._rises: dict[Site, float] = {}

    def read(self) -> int:
        """What a line replaces may be freed only by the collector, and would otherwise count against it."""
        value = self._read()
        if self._last is not None and value - self._last >= _SHARE * self._per_run and self._collections:
            self._collections -= 1
            gc.collect()
            value = self._read()
        self._last = value
        return value

    def note(self, site: Site, before: int, after: int) -> None:
        self._nets[-1][site] += after - before

    def blame(self) -> Site | None:
        """Call after each run. A later line may give back what one takes, so the largest need not leak."""
        nets, self._nets = self._nets, [*self._nets, Counter()]
        if len(nets) < self._runs:
            return None
        typical = {site: median(net[site] for net in nets[-self._runs :]) for net in nets for site in net}
        rises = {site: net for site, net in typical.items() if net >= _SHARE * self._per_run}
        if len(rises) > 1 and sum(rises.values()) > 1.5 * self._per_run:
            rises = {site: net for site, net in rises.items() if abs(net - self._per_run) <= 0.25 * self._per_run}
            if len(rises) > 1:
                return None
        # Of lines that take about as much, the later ones may only be adding to what the first one lost.
        blamed = next((site for site, net in rises.items() if net >= 0.75 * max(rises.values())), None)
        if blamed and rises[blamed] < 0.75 * self._per_run:
            self._rises = {site: net for site, net in rises.items() if site != blamed}
        return blamed

    def other_lines(self) -> list[tuple[int, float]]:
        """Numbers and shares of the lines that, with the blamed one, add up to the growth."""
        return [(site.top.line, net) for site, net in self._rises.items() if site.top]


def native_probe(growth: Growth, gauges: Gauges) -> CounterProbe:
    if growth.gauge:
        return CounterProbe(partial(gauges.read, growth.gauge), growth.bytes_per_run, runs=growth.period)
    if growth.period > 1:
        return CounterProbe(process.native_bytes, growth.bytes_per_run, runs=growth.period)
    return CounterProbe(process.rough_native_bytes, growth.bytes_per_run, collections=_COLLECTIONS)


class NodeProbe:
    """Finds the line that made an autograd node, from the node's number."""

    def __init__(self, torch: Torch, run_starts: list[int]) -> None:
        self.read = torch.next_node_number
        self._run_starts = run_starts
        self._firsts: list[int] = []
        self._sites: list[Site] = []
        self._end = 0

    def note(self, site: Site, before: int, after: int) -> None:
        self._firsts.append(before)
        self._sites.append(site)
        self._end = after

    def maker_of(self, number: int | None) -> Site | None:
        """A node of an earlier run stands for its twin in the traced one, if both runs made as many."""
        if number is None or not self._firsts or number >= self._end:
            return None
        start = self._firsts[0]
        if number < start:
            run = bisect_right(self._run_starts, number)
            if run == 0 or self._run_starts[run] - self._run_starts[run - 1] != self._end - start:
                return None
            number += start - self._run_starts[run - 1]
        return self._sites[bisect_right(self._firsts, number) - 1]
