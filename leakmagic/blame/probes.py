"""What a traced run watches, and which line each of them then blames."""

import gc
import sys
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from statistics import median
from types import TracebackType
from typing import Any

from leakmagic.blame.source import Site, Spot
from leakmagic.heap.kinds import Family
from leakmagic.heap.links import Step
from leakmagic.heap.names import Names
from leakmagic.heap.reader import Reader
from leakmagic.heap.roots import Root
from leakmagic.heap.trail import Trail, branches_to
from leakmagic.runtime.faults import Tolerating

_MOST_ENTRIES = 100_000
# A line is a suspect if it takes this much of a run's growth.
_SHARE = 0.3


class ContainerProbe:
    """Watches the length of some containers. It finds them anew for each reading, and so keeps none alive."""

    def __init__(self, names: Names, nodes: Sequence[int]) -> None:
        self._reader, self._branches = names.snapshot.reader, branches_to(names, nodes)
        self._reads_libraries = any(branches.reads_libraries for branches in self._branches)
        lengths = {self._reader.kind(names.snapshot.objects[node]).layout.length for node in nodes}
        self._length = (lengths.pop() if len(lengths) == 1 else None) or self._reader.length
        self._is_single = len(nodes) == 1
        self._added: Counter[Site] = Counter()
        self._net: Counter[Spot | None] = Counter()
        self._stored: dict[int, Site] = {}

    def _containers(self) -> list[Any]:
        with self._reader.reading() if self._reads_libraries else nullcontext():
            return [container for branches in self._branches for container in branches.objects() or ()]

    def read(self) -> int | None:
        """Return the number of entries, or None while no path leads to a container."""
        containers = self._containers()
        return sum(map(self._length, containers)) if containers else None

    def note(self, site: Site, before: int, after: int) -> None:
        self._net[site.top] += after - before
        if after > before:
            self._added[site] += after - before
            if len(self._stored) < _MOST_ENTRIES:
                self._stored.update(dict.fromkeys(self._last_address(), site))

    def share_of(self, site: Site) -> float:
        """Return the share of the new entries that this site's line of the cell added."""
        return self._net[site.top] / max(1, sum(net for net in self._net.values() if net > 0))

    def _only(self) -> Any:
        """Return the container, if just one is watched."""
        return next(iter(self._containers()), None) if self._is_single else None

    def _last_address(self) -> list[int]:
        """Return the address of the container's newest entry, in a list that is empty if it cannot be told."""
        container = self._only()
        with Tolerating(IndexError, StopIteration, RuntimeError):  # another thread may change it
            match self._reader.family(container):
                case Family.LIST | Family.DEQUE:
                    return [id(self._reader.entry_at(container, -1))]
                case Family.DICT:
                    return [id(next(dict.__reversed__(container)))]
        return []

    def blame(self) -> Site | None:
        """Return the line that added the entries. If some are removed again, it is the line whose entries stay."""
        container, net = self._only(), sum(self._net.values())
        if self._stored and container is not None and len(self._added) > 1 and net < sum(self._added.values()):
            is_dict = self._reader.family(container) is Family.DICT
            entries = list(dict.keys(container)) if is_dict else self._reader.entries(container)
            if stayed := Counter(self._stored[id(entry)] for entry in entries if id(entry) in self._stored):
                # The latest entry also stays of a line that removes its last one each time.
                return max(stayed, key=lambda site: (self._net[site.top] > 0, stayed[site]))
        return max(self._added, key=lambda site: (self._net[site.top], self._added[site])) if net > 0 else None


_Binding = tuple[list[Hashable], int]
"""The identity of each object along a path, and the size of the last."""


class BindingProbe:
    """Watches what a path leads to, and how large that is. It holds only the path's scope."""

    def __init__(self, reader: Reader, root: Root, steps: Sequence[Step], objects: Sequence[object]) -> None:
        self._reader, self._trail = reader, Trail(reader, root, steps)
        self._adapter = next((reader.kind(obj).adapter for obj in objects if reader.family(obj) is Family.TENSOR), None)
        self._best: tuple[int, Site] | None = None
        self._last: _Binding | None = None
        self.replaced: int | None = None
        """The fewest steps after which the path came to lead to another object."""

    def read(self) -> _Binding | None:
        adapter = self._adapter
        with adapter.quiet() if adapter else nullcontext():
            objects = self._trail.objects()
            # A path leads nowhere for a while if it is being rebuilt, or if a generator on it is running.
            if objects[-1] is not None:
                states = [(adapter and adapter.state(obj)) or (id(obj), 0) for obj in objects]
                self._last = [identity for identity, _ in states], states[-1][1] or self._reader.length(objects[-1])
            return self._last

    def note(self, site: Site, before: _Binding, after: _Binding) -> None:
        changed = [steps for steps, (old, new) in enumerate(zip(before[0], after[0], strict=True)) if old != new]
        if changed:
            self._note_replaced(changed[0])
        gain = max(0, after[1] - before[1])
        if (gain or len(self._trail.steps) in changed) and (self._best is None or gain > self._best[0]):
            self._best = gain, self._to_the_raise(site, before[0][-1])

    def _to_the_raise(self, site: Site, earlier: Hashable) -> Site:
        """Extend a site to where an exception was raised, by the entries that its traceback has gained."""
        entry = None if self._adapter else self._trail.objects()[-1]
        spots = []
        while type(entry) is TracebackType and id(entry) != earlier:
            spots.append(Spot(entry.tb_frame.f_code, entry.tb_lineno))
            entry = entry.tb_next
        return Site(site.top, (*site.calls, *spots[1:]))

    def blame(self) -> Site | None:
        """Return the line that rebound or enlarged what the path leads to. Call this after each run.

        If the path still leads nowhere, what it led through has been moved or taken.
        """
        with self._adapter.quiet() if self._adapter else nullcontext():
            if missing := [steps for steps, obj in enumerate(self._trail.objects()) if obj is None]:
                self._note_replaced(missing[0])
        return self._best[1] if self._best else None

    def _note_replaced(self, steps: int) -> None:
        self.replaced = steps if self.replaced is None else min(self.replaced, steps)


class InstanceProbe:
    """Finds the line that makes a class's instances, for a structure that may grow anywhere.

    Each instance holds a reference to its class, so the class's reference count tells how many there are.
    """

    def __init__(self, cls: type) -> None:
        self._class = weakref.ref(cls)
        self._made: Counter[Site] = Counter()

    def read(self) -> int:
        return sys.getrefcount(self._class())

    def note(self, site: Site, before: int, after: int) -> None:
        self._made[site] += after - before

    def blame(self) -> Site | None:
        made = {site: count for site, count in self._made.items() if not _is_in_constructor(site)}
        return max(made, key=made.__getitem__) if sum(self._made.values()) > 0 and made else None


def _is_in_constructor(site: Site) -> bool:
    """Return whether a site is in a constructor, whose call has a reference to the class while it runs."""
    return bool(site.calls) and site.calls[-1].code.co_name in ("__init__", "__new__")


class CounterProbe:
    """Watches a counter of the process, such as the native heap, on each line of the cell."""

    def __init__(self, read: Callable[[], int], per_run: float, runs: int = 1, collections: int = 0) -> None:
        """Take the median of `runs` traced runs, and collect garbage at most `collections` times in all."""
        self._read, self._per_run, self._runs, self._collections = read, per_run, runs, collections
        self._last: int | None = None
        self._nets: list[Counter[Site]] = [Counter()]
        self._rises: dict[Site, float] = {}

    def read(self) -> int:
        """Read the counter, after a collection if it has risen. What a line replaces may be freed only by that."""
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
        """Return the line whose rise matches the growth. Call this after each run.

        A later line may give back what an earlier one takes, so the largest rise need not be the leak.
        """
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
        """Return the numbers and the rises of the lines that, with the blamed line, add up to the growth."""
        return [(site.top.line, net) for site, net in self._rises.items() if site.top]


class NodeProbe:
    """Finds the line that made an autograd node, from the node's number."""

    def __init__(self, read: Callable[[], int | None], run_starts: list[int]) -> None:
        self.read = read
        self._run_starts = run_starts
        self._firsts: list[int] = []
        self._sites: list[Site] = []
        self._end = 0

    def note(self, site: Site, before: int, after: int) -> None:
        self._firsts.append(before)
        self._sites.append(site)
        self._end = after

    def maker_of(self, number: int | None) -> Site | None:
        """Return the line that made a node.

        A node of an earlier run stands for its twin in the traced run, if both runs made as many.
        """
        if number is None or not self._firsts or number >= self._end:
            return None
        start = self._firsts[0]
        if number < start:
            run = bisect_right(self._run_starts, number)
            if run == 0 or self._run_starts[run] - self._run_starts[run - 1] != self._end - start:
                return None
            number += start - self._run_starts[run - 1]
        return self._sites[bisect_right(self._firsts, number) - 1]
