"""What a snapshot shows of the holders that rise: their limits, their weights, and whether they are ignored."""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any, cast

from leakmagic.blame.capacity import enforced_limit
from leakmagic.blame.lines import MOST_TRACED, Lines, most_telling
from leakmagic.blame.source import Site
from leakmagic.detect.growth import Growth, GrowthKey, Limit, Place
from leakmagic.detect.ignore import matches
from leakmagic.detect.trend import Shape
from leakmagic.engine.session import Session
from leakmagic.explain.axis import Sizes, shapes_in
from leakmagic.explain.named import locate
from leakmagic.heap.graph import Integers
from leakmagic.heap.limits import limit_by_type
from leakmagic.heap.names import Names
from leakmagic.heap.region import Region, regions
from leakmagic.heap.roots import modules
from leakmagic.runtime.classes import attributes

_DETAIL = "the limits of containers"


class Holders:
    """Remembers these facts, as plain values, from one snapshot to the next."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.limits: Sequence[tuple[GrowthKey, Limit]] = ()
        self.ignored_paths: set[str] = set()
        self._weights: dict[tuple[int, ...], Integers] = {}
        self._shapes: dict[tuple[int, ...], set[Sizes]] = {}
        self._is_ignored: dict[GrowthKey, bool] = {}

    @property
    def ignored(self) -> list[GrowthKey]:
        return [key for key, is_ignored in self._is_ignored.items() if is_ignored]

    def is_ignored(self, growth: Growth) -> bool:
        return self._is_ignored.get(growth.key, False)

    def earlier_weights(self, growth: Growth) -> Integers | None:
        return self._weights.get(growth.anchors)

    def earlier_shapes(self, growth: Growth) -> set[Sizes]:
        return self._shapes.get(growth.anchors, set())

    def examine(self, names: Names, growths: Sequence[Growth]) -> None:
        """Look at the named holders of these growths, if they rise."""
        rising = [growth for growth in growths if growth.shape >= Shape.DOUBTFUL]
        # A holder that has stopped rising keeps its limit: it may have been emptied, and be judged as it was before.
        kept = ((key, limit) for key, limit in self.limits if key.place is Place.NAMED)
        self.limits = [(key, limit) for key, limit in kept if not any(growth.key.matches(key) for growth in rising)]
        for start in range(0, len(rising), MOST_TRACED):
            batch = rising[start : start + MOST_TRACED]
            for growth, region in zip(batch, regions(names.snapshot, [part.anchors for part in batch]), strict=True):
                if len(region.members):
                    with self._session.faults.losing(_DETAIL):
                        self._examine(names, growth, region)

    def add_limits(self, limits: Iterable[tuple[Growth, Limit]]) -> None:
        self.limits = [*self.limits, *((growth.key, limit) for growth, limit in limits)]

    def find_enforced_limits(self, names: Names, lines: Lines, rising: Sequence[Growth]) -> None:
        """Add the limits that the storing functions enforce, once tracing has found those."""
        unlimited = (growth for growth in rising if growth.place is Place.NAMED and not growth.limit)
        growths = most_telling([growth for growth in unlimited if growth.manner == "entries"])
        with self._session.faults.losing(_DETAIL):
            found = regions(names.snapshot, [growth.anchors for growth in growths])
            for growth, region in zip(growths, found, strict=True):
                if (site := lines.of(growth).site) and len(region.members):
                    name = _last_name(names, int(region.members[0]))
                    if limit := enforced_limit(region, name, site, self._globals_at(site)):
                        self.add_limits([(growth, limit)])

    def _examine(self, names: Names, growth: Growth, region: Region) -> None:
        if limit := limit_by_type(region, growth):
            self.add_limits([(growth, limit)])
        # Which of several holders grows is known only from the second look at them.
        has_several = len(region.members) > len(growth.anchors) == 1
        if has_several and len(self._weights.get(growth.anchors, ())) != len(region.members):
            self._weights[growth.anchors] = region.member_weights()
        if growth.manner == "larger" and growth.anchors not in self._shapes:
            self._shapes[growth.anchors] = shapes_in(names, region)
        if self._session.ignore and growth.shape is Shape.GROWING:
            path = locate(names, region, self._weights.get(growth.anchors)).path.spell()
            self._is_ignored[growth.key] = matches(self._session.ignore, path)
            if self._is_ignored[growth.key]:
                self.ignored_paths.add(path)

    def _globals_at(self, site: Site) -> dict[Any, Any]:
        """Return the global variables that the storing line sees: its own module's, or else the user's."""
        file = site.calls[-1].code.co_filename if site.calls else None
        tables = (attributes(module) for module in modules().values())
        own = [table for table in tables if type(name := table.get("__file__")) is str and name == file]
        return cast(dict[Any, Any], ChainMap(*own[:1], *self._session.target.namespaces[:1]))


def _last_name(names: Names, node: int) -> str:
    """Return the attribute, key or variable by which the path ends at this node."""
    path, root = names.route(node).path, names.snapshot.roots.get(node)
    if path.steps:
        return str(path.steps[-1].key)
    return root.variable if root and root.variable else path.root
