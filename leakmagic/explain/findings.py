"""From what grows to findings: each cause, written up."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from inspect import CO_COROUTINE
from itertools import chain
from math import fsum
from typing import Any, NamedTuple, Protocol

from leakmagic.blame import bytecode
from leakmagic.blame.lines import Lines, most_telling
from leakmagic.blame.source import Site, cell_line, deeper_spot, source_line, users_spot
from leakmagic.detect.growth import Growth, Place
from leakmagic.detect.signatures import merged
from leakmagic.detect.trend import Shape
from leakmagic.explain.advice import FUTURES, Case, advise
from leakmagic.explain.axis import Sizes
from leakmagic.explain.causes import Cause, are_siblings, join, takes_threads
from leakmagic.explain.facts import NAMED, Facts
from leakmagic.explain.named import describe_holder, locate
from leakmagic.explain.native import describe_counter, line_graph, note_traced, trace_remarks, traced_with
from leakmagic.explain.unnamed import describe_unnamed
from leakmagic.features.fixes.fix import Fix, spell_fixes
from leakmagic.features.fixes.plan import Plan, Planner
from leakmagic.heap.graph import Integers
from leakmagic.heap.handle import Handle
from leakmagic.heap.kinds import Family
from leakmagic.heap.names import Names
from leakmagic.heap.paths import common_path
from leakmagic.heap.region import regions
from leakmagic.report import Finding, Series
from leakmagic.runtime.origin import is_library
from leakmagic.steps.target import Target
from leakmagic.units import plural, spell_bytes

_MOST_OTHERS = 3
_THREAD_BYTES = 12_000
"""An idle thread makes 15 kB resident on Linux. This is the part that is no Python object: its stacks and its state."""
_BY_EACH_RUN, _EACH_RUN = re.compile(r"^each run\b"), re.compile(r"\beach run\b(?!')")
_DETAIL = "what holds some of the growth"


class Explained(NamedTuple):
    """A finding, and what the check needs to know of it."""

    finding: Finding
    growths: Sequence[Growth]
    handles: Sequence[Handle]
    """To the objects on its path."""
    is_traced: bool
    """It has its line."""
    as_leak: tuple[str, Plan]
    """Its summary and what to do, were it not bounded."""
    name: str
    """What those call it if it is."""
    as_bounded: tuple[str, str] | None = None
    """Those, if it has its own."""


class Earlier(Protocol):
    """What earlier snapshots showed."""

    def earlier_weights(self, growth: Growth) -> Integers | None:
        """Of its holders."""

    def earlier_shapes(self, growth: Growth) -> Collection[Sizes]: ...

    def gains(self) -> Any:
        """By signature."""


def bytes_by_device(growths: Iterable[Growth]) -> dict[str, int]:
    """The sum is exact, so that a finding and its report round alike whatever their order."""
    parts = [{"cpu": _THREAD_BYTES * one.count} if takes_threads(one) else one.by_device for one in growths]
    total = {device: fsum(one.get(device, 0) for one in parts) for device in dict.fromkeys(chain(*parts))}
    return {device: max(round(size), int(size > 0)) for device, size in total.items()} or {"cpu": 0}


class Explainer:
    """Writes up the growths of one check."""

    def __init__(self, target: Target, warmups: int, lines: Lines, earlier: Earlier) -> None:
        self._target, self._warmups, self._lines, self._earlier = target, warmups, lines, earlier
        self.garbage: Facts | None = None
        """It must be described before it is freed."""

    def explain(self, names: Names, growths: Sequence[Growth]) -> list[Explained]:
        """The largest first."""
        faults = names.snapshot.reader.faults
        causes = [Cause(growth, self._lines.of(growth)) for growth in most_telling(growths)]
        seen = [cause for cause in causes if cause.growth.anchors]
        for cause, region in zip(seen, regions(names.snapshot, [one.growth.anchors for one in seen]), strict=True):
            with faults.losing(_DETAIL):
                if cause.growth.place is Place.UNNAMED:
                    cause.region, cause.facts = region, describe_unnamed(names, region, is_garbage=False)
                elif len(region.members):
                    cause.region, cause.holder = (
                        region,
                        locate(names, region, self._earlier.earlier_weights(cause.growth)),
                    )
        with faults.losing("which findings have one cause"):
            causes = join(names, causes)
        found, planner = [], Planner(names, self._target, self._earlier.gains())
        for cause in causes:
            facts = Facts("unknown")
            with faults.losing(_DETAIL):
                facts = self._facts(names, cause)
            found.append(self._write(names, cause, facts, planner))
        return sorted(found, key=lambda one: -one.finding.bytes_per_run)

    def _facts(self, names: Names, cause: Cause) -> Facts:
        growth = cause.growth
        if cause.holder and cause.region:
            siblings = [cause, *(one for one in cause.joined if are_siblings(cause, one))]
            holders = [one.holder for one in siblings if one.holder]
            holder = cause.holder._replace(
                path=common_path([one.path for one in holders]) if siblings[1:] else cause.holder.path,
                number=sum(one.number for one in holders),
            )
            shapes = self._earlier.earlier_shapes(growth)
            facts = describe_holder(names, cause.region, holder, _as_one(cause), cause.blamed, shapes)
            others = [one.holder.path.spell() for one in cause.joined if one.holder and one not in siblings]
            if others := [
                other for other in others if not other.startswith((f"{facts.holder} → ", f"{facts.holder}."))
            ]:
                more = f" and {len(others) - _MOST_OTHERS} more" if len(others) > _MOST_OTHERS else ""
                facts.remarks.append(f"growing with it: {', '.join(others[:_MOST_OTHERS])}{more}")
            return facts
        if not growth.source:
            return cause.facts or (self.garbage if growth.place is Place.GARBAGE else None) or Facts("unknown")
        if growth.place is Place.RESOURCE:
            return Facts("resource")
        return describe_counter(growth, cause.blamed)

    def _site(self, names: Names, cause: Cause, facts: Facts) -> Site | None:
        site = next(
            (one.blamed.site for one in (cause, *cause.joined) if one.blamed.site and (one is cause or one.holder)),
            None,
        )
        if not cause.holder:
            site = site or self._lines.last_match(facts.patterns) or self._lines.maker_of(facts.newest_node)
            return site or cause.blamed.traced.allocated
        if site and site.calls and (code := site.calls[0].code).co_flags & CO_COROUTINE:
            # A task that waits for good was stored by its own `await`. The line that started it can cancel it.
            started = self._lines.last_match([bytecode.Pattern("LOAD_", code.co_name, beside="CALL")])
            site = Site(site.top, started.calls) if started and not facts.stored_classes.isdisjoint(FUTURES) else site
        if site and facts.families[:1] in ((Family.FUNCTION,), (Family.METHOD,)):
            site = bytecode.skip_registrars(site)
        root = names.snapshot.roots.get(cause.holder.route.nodes[0])
        if (
            root
            and root.code
            and root.scope is None
            and not (site and any(one.code is root.code for one in site.calls))
        ):
            store = bytecode.only_store(root.code, root.variable)  # its thread is not traced
            return Site(site.top if site else None, (store,) if store else ())
        if site and (spot := deeper_spot(site)) and is_library(spot.code.co_filename) and not bytecode.can_store(spot):
            return Site(site.top)
        return site

    def _write(self, names: Names, cause: Cause, facts: Facts, planner: Planner) -> Explained:
        target, growth, site = self._target, _as_one(cause), None
        with names.snapshot.reader.faults.losing("the storing line"):
            site = self._site(names, cause, facts)
        growths = [cause.growth, *(one.growth for one in cause.joined)]
        in_cell, deeper = cell_line(target, site), source_line(target, deeper_spot(site))
        resources = {one.source.name: one for one in growths if one.place is Place.RESOURCE and one.source}
        unseen = sum(one.growth.bytes_per_run for one in cause.joined if not one.holder) if cause.holder else 0
        traced = traced_with(cause)
        note_traced(facts, traced, site, unseen, growth.bytes_per_run)
        facts.owns_threads = cause.owns_threads
        count = growth.count * (_period(growth) or 1)
        advice = advise(Case(facts, growth.place is Place.GARBAGE, growth.nodes > 0, count, tuple(resources)))
        by_device = bytes_by_device(growths)
        size, plan = sum(by_device.values()), Plan([Fix(advice.text)])
        with names.snapshot.reader.faults.losing("what the fix frees"):
            plan = planner.plan(cause, facts, advice, site, size)
        remarks, name = list(facts.remarks), facts.holder or facts.place
        summary, fix = _bounded(name, growth) or _as_leak(advice.summary, plan, growth, size)
        if growth.limit and growth.shape >= Shape.DOUBTFUL:
            most, size = plural(growth.limit.entries, "entry"), growth.limit.size
            remarks.append(f"it would stop at {most}, but those take {spell_bytes(size)}: more than is free")
        if unseen:
            remarks.append(
                f"{spell_bytes(unseen)} per run is held from C or C++, likely by the objects that are kept here"
            )
        remarks += trace_remarks(target, traced, site)

        if "thread" in resources:
            remarks.append(f"each thread's own stacks are charged {spell_bytes(_THREAD_BYTES)}, as an idle one's take")
        if suspects := [one.holder.path.spell() for one in cause.suspects[:_MOST_OTHERS] if one.holder]:
            remarks.append(f"the objects that are kept in {' or '.join(suspects)} may hold this: fix those first")

        taken = ", ".join(plural(one.count, name) for name, one in resources.items())
        maker = self._lines.maker_of(facts.largest_node) if growth.nodes > 0 else None
        built = users_spot(maker) if maker else None
        finding = Finding(
            kind=advice.rule.kind,
            summary=summary,
            path=facts.path,
            bytes_per_run=size,
            bytes_by_device=by_device,
            advice=fix,
            cell_line=in_cell,
            source_line=deeper,
            _holder=facts.holder if facts.manner in NAMED else "",
            _resources=taken,
            _built_by=None if site and built == users_spot(site) else source_line(target, built),
            _remarks=tuple(remarks),
            _chain=tuple(facts.chain),
            _graph=facts.graph
            if facts.graph.boxes
            else line_graph(facts, in_cell, deeper, traced, taken or spell_bytes(size)),
            _series=tuple(
                _series(one, facts.holder, self._warmups) for one in dict.fromkeys([growth, *resources.values()])
            ),
            _period=_period(growth),
            native_stack=traced.stack,
            _verb="reference taken" if site and site is traced.taken else "",
        )
        return Explained(finding, growths, facts.handles, site is not None, (advice.summary, plan), name)


def restated(one: Explained, growths: Sequence[Growth], warmups: int) -> Explained:
    """With what has been measured of its growths since, for which it takes no snapshot."""
    lead, by_device = growths[0], bytes_by_device(growths)
    bounded = _bounded(one.name, lead)
    as_leak = _as_leak(*one.as_leak, lead, sum(by_device.values()))
    summary, advice = (one.as_bounded or bounded) if bounded else as_leak
    if lead.shape is Shape.SAWTOOTH:  # over an epoch, that can be all the memory there is
        advice += f"; if it is, {as_leak[1]}"
    finding = replace(
        one.finding,
        summary=summary,
        advice=advice,
        bytes_per_run=sum(by_device.values()),
        bytes_by_device=by_device,
        _series=(_series(lead, one.name, warmups), *one.finding._series[1:]),
        _period=_period(lead),
    )
    return one._replace(finding=finding, growths=growths)


def _as_leak(summary: str, plan: Plan, growth: Growth, size: int) -> tuple[str, str]:
    """Its summary and advice."""
    if (period := _period(growth) or 1) > 1:
        summary = _EACH_RUN.sub(f"every {period:,} runs", _BY_EACH_RUN.sub(f"one run in {period:,}", summary))
    return summary, spell_fixes(plan.fixes, size)


def _period(growth: Growth) -> int | None:
    return growth.trend.period or None if growth.shape is Shape.GROWING else None


def _series(growth: Growth, holder: str, warmups: int) -> Series:
    runs, values = zip(*growth.points, strict=True)
    executions = tuple(warmups + run for run in runs)
    if growth.source and growth.place is Place.RESOURCE:
        return Series(f"{growth.source.name}s", "resources", executions, values)
    name = growth.source.name if growth.source else "garbage" if growth.place is Place.GARBAGE else holder
    return Series(name or "objects with no name", "bytes", executions, values)


def _as_one(cause: Cause) -> Growth:
    """With its siblings, which may take turns."""
    siblings = [one.growth for one in cause.joined if are_siblings(cause, one)]
    return merged([cause.growth, *siblings]) if siblings and not cause.growth.limit else cause.growth


def _bounded(name: str, growth: Growth) -> tuple[str, str] | None:
    """Its summary and advice, if it is."""
    if growth.shape not in (Shape.PLATEAU, Shape.SAWTOOTH) or growth.place is Place.GARBAGE:
        return None
    if growth.limit and growth.limit.reason == "copied":  # it has a fix of its own
        return None
    is_resource = growth.source and growth.place is Place.RESOURCE
    name = name or (f"the number of {growth.source.name}s" if growth.source and is_resource else "native memory")
    height, limit = f"{growth.height:,}" if is_resource else spell_bytes(growth.height), growth.limit
    if limit and limit.reason == "swept":
        return f"{name} gathers dead weak references", "nothing: extension libraries sweep such lists in batches"
    if limit and limit.reason == "moved":
        return f"{name} takes over objects that were there before, so the heap is no larger", "nothing"
    if limit:
        size = f", about {spell_bytes(limit.size)}" if limit.size else ""
        return (
            f"{name} fills up to its limit of {plural(limit.entries, 'entry')}{size}",
            "nothing, unless that is too much",
        )
    if growth.shape is Shape.SAWTOOTH:
        is_uncounted = growth.figures and growth.figures.is_sparse and not growth.trend.rises
        rhythm = "at a period that was not measured" if is_uncounted else "once so far"
        rhythm = f"every {growth.trend.period} runs" if growth.trend.period else rhythm
        return (
            f"{name} climbs by {height}{' or more' if is_uncounted else ''} and falls back, {rhythm}",
            "nothing, unless that level is too high",
        )
    return f"{name} grew by {height}, then stopped", "nothing, unless that level is too high"
