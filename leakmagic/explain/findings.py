"""Turns growths into findings: groups them by cause, and writes each cause up."""

from collections.abc import Collection, Iterator, Sequence
from inspect import CO_COROUTINE
from typing import Any, Protocol

from leakmagic.blame import bytecode
from leakmagic.blame.lines import Lines, most_telling
from leakmagic.blame.remainders import Traced
from leakmagic.blame.source import Site, cell_line, deeper_spot, source_line, users_spot
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.signatures import merged
from leakmagic.detect.trend import Shape
from leakmagic.explain.advice import FUTURES, Advice, Case, advise
from leakmagic.explain.axis import Sizes
from leakmagic.explain.causes import Cause, are_siblings, join
from leakmagic.explain.explanation import (
    THREAD_BYTES,
    Diagnosis,
    Explanation,
    Remedy,
    bytes_by_device,
    diagnose_limit,
    period_of,
    resource_counts,
    series_of,
    spell_resources,
    takes_threads,
)
from leakmagic.explain.facts import NAMED, Facts
from leakmagic.explain.named import describe_holder, locate
from leakmagic.explain.native import describe_counter, line_graph, note_traced, trace_remarks, traced_with
from leakmagic.explain.unnamed import describe_unnamed
from leakmagic.heap.graph import Integers
from leakmagic.heap.kinds import Family
from leakmagic.heap.names import Names
from leakmagic.heap.paths import common_path
from leakmagic.heap.region import regions
from leakmagic.report import Finding, RunUnit, SourceLine
from leakmagic.runtime.origin import is_library
from leakmagic.steps.target import Target
from leakmagic.units import plural, run_noun, spell_bytes

_MOST_OTHERS = 3
"""A remark names at most this many other holders."""
_DETAIL = "what holds some of the growth"


class Earlier(Protocol):
    """What earlier snapshots showed."""

    def earlier_weights(self, growth: Growth) -> Integers | None:
        """Return what each of the growth's holders weighed, if that was noted."""

    def earlier_shapes(self, growth: Growth) -> Collection[Sizes]:
        """Return the shapes that the growth's tensors and arrays had."""

    def gains(self) -> Any:
        """Return what each signature has gained since the first snapshot."""


class RemedyPlanner(Protocol):
    """Improves on the plain advice for the findings of one snapshot."""

    def plan(self, cause: Cause, facts: Facts, advice: Advice, site: Site | None, size: int) -> Remedy:
        """Return what to do about one cause, which `site` stores and which grows by `size` bytes per run."""


class Adviser(Protocol):
    """A feature, as the explainer sees it."""

    def remedy_planner(self, names: Names, gains: Any) -> RemedyPlanner | None:
        """Return a planner for this snapshot, or None to leave the advice as it is."""


class Explainer:
    """Writes up the growths of one check."""

    def __init__(
        self, target: Target, unit: RunUnit, warmups: int, lines: Lines, earlier: Earlier, advisers: Sequence[Adviser]
    ) -> None:
        self._target, self._unit, self._warmups = target, unit, warmups
        self._lines, self._earlier, self._advisers = lines, earlier, advisers
        self._run_noun = run_noun(unit)
        self.garbage: Facts | None = None
        """The description of the garbage. The caller sets it, since garbage must be described before it is freed."""

    def explain(self, names: Names, growths: Sequence[Growth]) -> list[Explanation]:
        """Return one explanation for each cause of these growths, the largest first."""
        faults, gains = names.snapshot.reader.faults, self._earlier.gains()
        causes = self._located_causes(names, growths)
        with faults.losing("which findings have one cause"):
            causes = join(names, causes)
        planner = next(filter(None, (adviser.remedy_planner(names, gains) for adviser in self._advisers)), None)
        explanations = []
        for cause in causes:
            facts = Facts("unknown")
            with faults.losing(_DETAIL):
                facts = self._facts(names, cause)
            explanations.append(self._write(names, cause, facts, planner))
        return sorted(explanations, key=lambda explanation: -explanation.finding.bytes_per_run)

    def _located_causes(self, names: Names, growths: Sequence[Growth]) -> list[Cause]:
        """Return a cause for each growth, with its objects and its holder if the snapshot has them."""
        causes = [Cause(growth, self._lines.of(growth)) for growth in most_telling(growths)]
        in_heap = [cause for cause in causes if cause.growth.anchors]
        found = regions(names.snapshot, [cause.growth.anchors for cause in in_heap])
        for cause, region in zip(in_heap, found, strict=True):
            with names.snapshot.reader.faults.losing(_DETAIL):
                if cause.growth.place is Place.UNNAMED:
                    cause.facts = describe_unnamed(names, region, is_garbage=False)
                    cause.region = region
                elif len(region.members):
                    cause.holder = locate(names, region, self._earlier.earlier_weights(cause.growth))
                    cause.region = region
        return causes

    def _facts(self, names: Names, cause: Cause) -> Facts:
        growth = cause.growth
        if cause.holder:
            return self._holder_facts(names, cause)
        if growth.place is Place.RESOURCE:
            return Facts("resource")
        if growth.source:
            return describe_counter(growth, cause.blamed, self._run_noun)
        if growth.place is Place.GARBAGE and self.garbage:
            return self.garbage
        return cause.facts or Facts("unknown")

    def _holder_facts(self, names: Names, cause: Cause) -> Facts:
        """Describe the cause's holder and its siblings as one, and name the other holders that grow with them."""
        holder, region = cause.holder, cause.region
        assert holder
        assert region
        siblings = [other for other in cause.joined if are_siblings(cause, other)]
        if siblings:
            holders = [holder, *(sibling.holder for sibling in siblings if sibling.holder)]
            holder = holder._replace(
                path=common_path([each.path for each in holders]), number=sum(each.number for each in holders)
            )
        shapes = self._earlier.earlier_shapes(cause.growth)
        facts = describe_holder(names, region, holder, _with_siblings(cause), cause.blamed, shapes, self._run_noun)

        paths = [other.holder.path.spell() for other in cause.joined if other.holder and other not in siblings]
        paths = [path for path in paths if not path.startswith((f"{facts.holder} → ", f"{facts.holder}."))]
        if paths:
            more = f" and {len(paths) - _MOST_OTHERS} more" if len(paths) > _MOST_OTHERS else ""
            facts.remarks.append(f"growing with it: {', '.join(paths[:_MOST_OTHERS])}{more}")
        return facts

    def _site(self, names: Names, cause: Cause, facts: Facts) -> Site | None:
        """Return the line to blame, with the calls that lead from it to the store."""
        candidates = [cause, *(other for other in cause.joined if other.holder)]
        site = next((candidate.blamed.site for candidate in candidates if candidate.blamed.site), None)
        if not cause.holder:
            site = site or self._lines.last_match(facts.patterns) or self._lines.maker_of(facts.newest_node)
            return site or cause.blamed.traced.allocated
        if site and site.calls and (code := site.calls[0].code).co_flags & CO_COROUTINE:
            # A task that waits for good was stored by its own `await`. The line that started it can cancel it.
            started = self._lines.last_match([bytecode.Pattern("LOAD_", code.co_name, beside="CALL")])
            if started and not facts.stored_classes.isdisjoint(FUTURES):
                site = Site(site.top, started.calls)
        if site and facts.families[:1] in ((Family.FUNCTION,), (Family.METHOD,)):
            site = bytecode.skip_registrars(site)
        root = names.snapshot.roots.get(cause.holder.route.nodes[0])
        if root and root.code and root.is_on_another_thread:
            is_traced = site and any(call.code is root.code for call in site.calls)
            if not is_traced:  # the holder is a local of a function on another thread
                store = bytecode.only_store(root.code, root.variable)
                return Site(site.top if site else None, (store,) if store else ())
        if site and (spot := deeper_spot(site)) and is_library(spot.code.co_filename) and not bytecode.can_store(spot):
            return Site(site.top)
        return site

    def _write(self, names: Names, cause: Cause, facts: Facts, planner: RemedyPlanner | None) -> Explanation:
        faults, growth = names.snapshot.reader.faults, _with_siblings(cause)
        growths = [cause.growth, *(other.growth for other in cause.joined)]
        by_device, resources = bytes_by_device(growths), resource_counts(growths)
        size, period, traced = sum(by_device.values()), period_of(growth), traced_with(cause)

        site = None
        with faults.losing("the storing line"):
            site = self._site(names, cause, facts)
        in_cell, deeper = cell_line(self._target, site), source_line(self._target, deeper_spot(site))
        note_traced(facts, traced, site, _hidden_bytes(cause), growth.bytes_per_run)
        facts.owns_threads = cause.owns_threads

        case = Case(
            facts,
            is_garbage=growth.place is Place.GARBAGE,
            has_nodes=growth.nodes > 0,
            count=growth.count * (period or 1),
            resources=tuple(resource.name for resource in resources),
        )
        advice = advise(case)
        remedy = Remedy(advice.text)
        if planner:
            with faults.losing("what the fix frees"):
                remedy = planner.plan(cause, facts, advice, site, size)
        name, as_leak = facts.holder or facts.place, Diagnosis(advice.rule.id, advice.summary, remedy)
        diagnosis = diagnose_limit(name, growth) or as_leak

        graph = facts.graph
        if not graph.boxes:
            rate = f"{spell_resources(resources) or spell_bytes(size)} per {self._run_noun}"
            graph = line_graph(facts, in_cell, deeper, traced, rate)
        charted = dict.fromkeys([growth, *(other for other in growths if other.place is Place.RESOURCE)])
        finding = Finding(
            kind=advice.rule.kind,
            summary=diagnosis.summary.spell(self._run_noun, period or 1),
            path=facts.path,
            bytes_per_run=size,
            bytes_by_device=by_device,
            advice=diagnosis.remedy.spell(size),
            cell_line=in_cell,
            source_line=deeper,
            native_stack=traced.stack,
            _rule=diagnosis.rule,
            _holder=facts.holder if facts.manner in NAMED else "",
            _subject=_subject(growth, facts),
            _resources=spell_resources(resources),
            _resource_counts=resources,
            _built_by=self._graph_builder(growth, facts, site),
            _remarks=(*facts.remarks, *self._remarks(cause, growth, traced, site)),
            _chain=tuple(facts.chain),
            _graph=graph,
            _series=tuple(series_of(each, facts.holder, self._warmups) for each in charted),
            _period=period,
            _run_unit=self._unit,
            _verb="reference taken" if site and site is traced.taken else "",
        )
        return Explanation(finding, growths, facts.handles, site is not None, as_leak, name)

    def _graph_builder(self, growth: Growth, facts: Facts, site: Site | None) -> SourceLine | None:
        """Return the line that made the heaviest node of a kept autograd graph, unless that is the storing line."""
        maker = self._lines.maker_of(facts.largest_node) if growth.nodes > 0 else None
        spot = users_spot(maker) if maker else None
        if site and spot == users_spot(site):
            return None
        return source_line(self._target, spot)

    def _remarks(self, cause: Cause, growth: Growth, traced: Traced, site: Site | None) -> Iterator[str]:
        if (limit := growth.limit) and growth.shape >= Shape.DOUBTFUL:
            most = plural(limit.entries, "entry")
            yield f"it would stop at {most}, but those take {spell_bytes(limit.size)}: more than is free"
        if hidden := _hidden_bytes(cause):
            rate = f"{spell_bytes(hidden)} per {self._run_noun}"
            yield f"{rate} is held from C or C++, likely by the objects that are kept here"
        yield from trace_remarks(self._target, traced, site)
        if any(takes_threads(member.growth) for member in (cause, *cause.joined)):
            yield f"each thread's own stacks are charged {spell_bytes(THREAD_BYTES)}, as an idle one's take"
        if suspects := [suspect.holder.path.spell() for suspect in cause.suspects[:_MOST_OTHERS] if suspect.holder]:
            yield f"the objects that are kept in {' or '.join(suspects)} may hold this: fix those first"


def _with_siblings(cause: Cause) -> Growth:
    """Return the cause's growth merged with that of its siblings, which may take turns to grow."""
    siblings = [other.growth for other in cause.joined if are_siblings(cause, other)]
    return merged([cause.growth, *siblings]) if siblings and not cause.growth.limit else cause.growth


def _hidden_bytes(cause: Cause) -> float:
    """Return the bytes per run that are charged to a holder, though no reference leads from it to them."""
    if not cause.holder:
        return 0
    return sum(other.growth.bytes_per_run for other in cause.joined if not other.holder)


def _subject(growth: Growth, facts: Facts) -> str:
    """Return what tells a finding with no holder from others of its kind. It is the same in a later check."""
    if facts.manner in NAMED:
        return ""
    if facts.stored:
        return facts.stored
    if not growth.source:
        return ""
    if growth.source.is_childs:  # its name has a pid
        return "child process"
    return " → ".join([growth.source.name, *facts.culprits])
