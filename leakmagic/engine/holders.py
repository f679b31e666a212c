"""What a snapshot shows of the holders that rise: their limits, their weights, and whether they are ignored."""

from collections.abc import Sequence
from typing import Any

from leakmagic.blame.capacity import enforced_limit
from leakmagic.blame.lines import Lines, most_telling
from leakmagic.counters import headroom
from leakmagic.detect.growth import Growth, Limit, Place
from leakmagic.detect.ignore import matches
from leakmagic.detect.trend import Shape
from leakmagic.detect.verdict import limited
from leakmagic.engine.outcome import Outcome
from leakmagic.explain.axis import Sizes, shapes_in
from leakmagic.explain.named import locate
from leakmagic.features.recompiles.findings import Recompilation
from leakmagic.heap.graph import Integers
from leakmagic.heap.limits import limit_by_type
from leakmagic.heap.names import Names
from leakmagic.heap.region import Region, regions

_DETAIL = "the limits of containers"


class Holders:
    """Remembers it, as plain values, until the next snapshot."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._limits: list[tuple[Growth, Limit]] = []
        self._weights: dict[tuple[int, ...], Integers] = {}
        self._shapes: dict[tuple[int, ...], set[Sizes]] = {}
        self._ignored: dict[tuple[int, ...], bool] = {}

    def examine(self, names: Names, growths: Sequence[Growth]) -> None:
        self._limits = []
        rising = most_telling([one for one in growths if one.place is Place.NAMED and one.shape >= Shape.DOUBTFUL])
        for growth, region in zip(rising, regions(names.snapshot, [one.anchors for one in rising]), strict=True):
            with self._outcome.faults.losing(_DETAIL):
                self._examine(names, growth, region)

    def _examine(self, names: Names, growth: Growth, region: Region) -> None:
        if not len(region.members):
            return
        if limit := limit_by_type(region, growth):
            self._limits.append((growth, limit))
        if len(region.members) > len(growth.anchors) == 1 and len(self._weights.get(growth.anchors, ())) != len(
            region.members
        ):
            self._weights[growth.anchors] = region.member_weights()
        if growth.manner == "larger" and growth.anchors not in self._shapes:
            self._shapes[growth.anchors] = shapes_in(names, region)
        # Which of several holders grows is known only from the second look at them.
        if self._outcome.ignore and growth.shape is Shape.GROWING:
            path = locate(names, region, self._weights.get(growth.anchors)).path.spell()
            self._ignored[growth.anchors] = matches(self._outcome.ignore, path)
            if self._ignored[growth.anchors]:
                self._outcome.ignored_paths.add(path)

    def find_enforced_limits(self, names: Names, lines: Lines) -> None:
        """Those that the storing functions enforce, once they are known."""
        rising = self._outcome.assessment.having(Shape.GROWING, Shape.DOUBTFUL)
        self._limits += self.recompilation(names, lines).limits(rising)
        growths = most_telling(
            [one for one in rising if one.place is Place.NAMED and one.manner == "entries" and not one.limit]
        )
        namespace = next(iter(self._outcome.target.namespaces), {})
        with self._outcome.faults.losing(_DETAIL):
            for growth, region in zip(growths, regions(names.snapshot, [one.anchors for one in growths]), strict=True):
                if (site := lines.of(growth).site) and len(region.members):
                    path = names.route(int(region.members[0])).path
                    name = str(path.steps[-1].key) if path.steps else _variable(names, int(region.members[0]))
                    if limit := enforced_limit(region, name, site, namespace):
                        self._limits.append((growth, limit))

    def recompilation(self, names: Names, lines: Lines) -> Recompilation:
        outcome = self._outcome
        return Recompilation(names, outcome.compilations, lines, outcome.target, outcome.unit, outcome.warmups)

    def with_limit(self, growth: Growth) -> Growth:
        limit = next((limit for known, limit in self._limits if known.is_like(growth)), None)
        if limit is None or growth.limit or growth.shape < Shape.DOUBTFUL:
            return growth
        free = headroom.free_bytes()
        return limited(
            growth, limit, free.get(max(growth.by_device, key=growth.by_device.__getitem__, default="cpu"), free["cpu"])
        )

    def earlier_weights(self, growth: Growth) -> Integers | None:
        return self._weights.get(growth.anchors)

    def earlier_shapes(self, growth: Growth) -> set[Sizes]:
        return self._shapes.get(growth.anchors, set())

    def gains(self) -> Any:
        assert self._outcome.history
        return self._outcome.history.gains()

    def is_ignored(self, growth: Growth) -> bool:
        return self._ignored.get(growth.anchors, False)


def _variable(names: Names, node: int) -> str:
    root = names.snapshot.roots.get(node)
    return root.variable if root and root.variable else names.route(node).path.root
