"""Keeps the explanations of a check's growths, and tells which of them the report lists."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from leakmagic.detect.assessment import with_limit
from leakmagic.detect.growth import Growth
from leakmagic.detect.ignore import matches
from leakmagic.detect.trend import Shape
from leakmagic.engine.feature import Explain
from leakmagic.engine.observer import Observer
from leakmagic.explain.axis import Sizes
from leakmagic.explain.explanation import Explanation, restated
from leakmagic.explain.facts import Facts
from leakmagic.explain.findings import Explainer
from leakmagic.heap.graph import Integers
from leakmagic.heap.names import Names


class Explanations:
    """They take a snapshot to make. A followed job's are worded again, without one, as the figures change."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._session = observer, observer.session
        self._written: list[Explanation] = []
        self.current: list[Explanation] = []
        """Those of the growths that are reported or ignored, the largest first."""

    @property
    def listed(self) -> list[Explanation]:
        return [explanation for explanation in self.current if not self.is_ignored(explanation)]

    def is_ignored(self, explanation: Explanation) -> bool:
        is_known = any(map(explanation.growths[0].is_like, self._observer.assessment.ignored))
        return is_known or matches(self._session.ignore, explanation.finding.path)

    def unmatched_patterns(self) -> list[str]:
        """Return the patterns to ignore that left nothing out."""
        paths = [*self._observer.holders.ignored_paths, *(explanation.finding.path for explanation in self.current)]
        return [pattern for pattern in self._session.ignore if not any(matches([pattern], path) for path in paths)]

    def has_known_line(self, growth: Growth) -> bool:
        """Return whether a feature has explained this growth, so that it need not be traced."""
        return any(explanation.as_bounded and _among([growth], explanation) for explanation in self._written)

    def find_enforced_limits(self, names: Names) -> None:
        """Add to the evidence the limits that only the traced runs could tell. Call it before `write`."""
        observer, holders = self._observer, self._observer.holders
        rising = observer.assessment.rising
        for feature in observer.features:
            holders.add_limits(feature.limits(names, observer.lines, rising))
        holders.find_enforced_limits(names, observer.lines, rising)
        observer.update(limits=holders.limits)

    def write(self, names: Names, garbage: Facts | None) -> None:
        """Explain what the report needs. `garbage` describes the cycle, if there is one."""
        observer, session = self._observer, self._session
        explainer = Explainer(session.target, session.unit, session.warmups, observer.lines, self, observer.features)
        explainer.garbage = garbage
        explain: Explain = partial(explainer.explain, names)
        for feature in reversed(observer.features):
            explain = partial(feature.explain, names, observer.lines, otherwise=explain)
        if not session.is_followed:
            self._set_current(explain(observer.assessment.to_explain))
            return
        suspects = [with_limit(observer.evidence, growth) for growth in observer.suspects()]
        leaks = [growth for growth in suspects if growth.shape is Shape.GROWING]
        others = [growth for growth in suspects if growth not in leaks]  # which must not be taken for a leak's effects
        returned = observer.evidence.observations.returned if observer.evidence.observations else ()
        kept = [explanation for explanation in self._written if _among(returned, explanation)]
        self._written = [*map(self._with_earlier_lines, [*explain(leaks), *explain(others)]), *kept]
        self.restate()

    def restate(self) -> None:
        """Word a followed job's explanations by the latest assessment."""
        left, current = self._observer.assessment.to_explain, []
        for explanation in self._written:
            if its_own := _among(left, explanation):
                left = [growth for growth in left if growth not in its_own]
                current.append(restated(explanation, its_own, self._session.warmups))
        self._set_current(current)

    def drop_listed(self) -> None:
        """Forget the explanations of growth that has since ended."""
        self._set_current(list(filter(self.is_ignored, self.current)))

    def _set_current(self, explanations: Sequence[Explanation]) -> None:
        self.current = sorted(explanations, key=lambda explanation: -explanation.finding.bytes_per_run)
        causes = [growth.key for ignored in filter(self.is_ignored, self.current) for growth in ignored.growths]
        self._observer.evidence = replace(self._observer.evidence, ignored_causes=causes)

    def _with_earlier_lines(self, explanation: Explanation) -> Explanation:
        """Some lines are known only for the objects of the steps that were traced."""
        earlier = next((other.finding for other in self._written if _among(explanation.growths[:1], other)), None)
        if earlier is None:
            return explanation
        finding = replace(explanation.finding, _built_by=explanation.finding._built_by or earlier._built_by)
        if not (finding.cell_line or finding.source_line):
            finding = replace(finding, cell_line=earlier.cell_line, source_line=earlier.source_line)
        return explanation._replace(finding=finding)

    # What the explainer asks of earlier snapshots

    def earlier_weights(self, growth: Growth) -> Integers | None:
        return self._observer.holders.earlier_weights(growth)

    def earlier_shapes(self, growth: Growth) -> Collection[Sizes]:
        return self._observer.holders.earlier_shapes(growth)

    def gains(self) -> Any:
        assert self._observer.history
        return self._observer.history.gains()


def _among(growths: Sequence[Growth], explanation: Explanation) -> list[Growth]:
    """Return those of the growths that it explains, in its own order."""
    return list(dict.fromkeys(growth for known in explanation.growths for growth in growths if known.is_like(growth)))
