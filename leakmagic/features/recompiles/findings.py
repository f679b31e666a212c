"""One finding for all that grows because a function is compiled again and again."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from leakmagic.blame.lines import MOST_TRACED, Lines
from leakmagic.blame.source import Site, cell_line, deeper_spot, place, source_line, users_spot
from leakmagic.detect.growth import Growth, Limit, Place
from leakmagic.detect.ledger import BLOCKS, MALLOC, RESIDENT
from leakmagic.detect.trend import Shape
from leakmagic.engine.feature import Explain
from leakmagic.explain.explanation import BOUNDED, Diagnosis, Explanation, Remedy, bytes_by_device
from leakmagic.explain.native import call_graph, line_boxes
from leakmagic.explain.sentence import Sentence
from leakmagic.features.recompiles.listener import Compilations, CompilingLine
from leakmagic.features.recompiles.tally import limit_of, may_explain, share_of
from leakmagic.heap.graph import nearest
from leakmagic.heap.kinds import Family
from leakmagic.heap.names import Names
from leakmagic.heap.paths import excerpt
from leakmagic.heap.region import Region, regions
from leakmagic.report import Box, ChainRow, Finding, RunUnit, Series
from leakmagic.runtime.origin import within_library
from leakmagic.steps.target import Target
from leakmagic.units import plural, run_noun, spell_bytes, spell_rate

_DETAIL = "what grows because of compiling"
_MOST_OTHERS = 3


class Recompilation:
    """What one snapshot shows of the lines that keep compiling. With no such line it does nothing."""

    def __init__(
        self, names: Names, compilations: Compilations, lines: Lines, target: Target, unit: RunUnit, warmups: int
    ) -> None:
        self._unit = unit
        self._names, self._lines, self._target, self._warmups = names, lines, target, warmups
        self._compiling = sorted(compilations.recurring()[0], key=lambda line: (_function(line)[0], -line.tally.size))
        self._tallies = [line.tally for line in self._compiling]
        compilers = [line.compiler for line in self._compiling]
        self._modules = tuple(f"{name}." for compiler in compilers for name in compiler.modules)
        self._borrowed = tuple(name for compiler in compilers for name in compiler.borrowed)
        self._held = {name for compiler in compilers for name in compiler.held}
        self._products = tuple(f".{name}" for compiler in compilers for name in compiler.products)
        self._keepers: list[str] = []

    def limits(self, growths: Sequence[Growth]) -> list[tuple[Growth, Limit]]:
        """Return the limits that the compiler enforces."""
        return [(growth, limit) for growth in self._sorted(growths)[0] if (limit := limit_of(self._tallies, growth))]

    def explain(self, growths: Sequence[Growth], otherwise: Explain) -> list[Explanation]:
        """Explain the growths that compiling causes as one finding, and leave the rest to `otherwise`."""
        effects, others = self._sorted(growths)
        found = otherwise(others)
        if effects:
            found.append(self._write(sorted(effects, key=lambda growth: -growth.bytes_per_run)))
        return sorted(found, key=lambda explanation: -explanation.finding.bytes_per_run)

    def _sorted(self, growths: Sequence[Growth]) -> tuple[list[Growth], list[Growth]]:
        """Return the growths that compiling causes, and the others."""
        if not self._compiling:
            return [], list(growths)
        effects, narrowed = [growth for growth in growths if growth.is_claimed], dict[Growth, Growth]()
        with self._names.snapshot.reader.faults.losing(_DETAIL):
            suspects = [growth for growth in growths if may_explain(self._tallies, growth)]
            named = [growth for growth in suspects if growth.place is Place.NAMED]
            for at in range(0, len(named), MOST_TRACED):
                batch = named[at : at + MOST_TRACED]
                parts = zip(batch, regions(self._names.snapshot, [growth.anchors for growth in batch]), strict=True)
                effects += (growth for growth, part in parts if len(part.members) and self._is_effect(growth, part))
            for growth in (growth for growth in suspects if growth.place is Place.UNNAMED):
                if anchors := self._strangers(growth):
                    narrowed[growth] = replace(growth, anchors=anchors)
                else:
                    effects.append(growth)
            effects += [growth for growth in suspects if effects and self._is_counted(growth)]
        return effects, [narrowed.get(growth, growth) for growth in growths if growth not in effects]

    def _is_counted(self, growth: Growth) -> bool:
        """Return whether compiling causes a counter's growth that was not weighed, as of machine code."""
        site = self._lines.of(growth).site
        if growth.source == MALLOC:
            share = share_of(growth, [line.tally for line in self._compiling if not line.is_weighed])
            return share == 1 and site is not None and self._is_compiling(site)
        would_excuse = site is None and limit_of(self._tallies, growth) is not None
        return growth.source in (BLOCKS, RESIDENT) and self._is_compiling(site) and not would_excuse

    def _is_compiling(self, site: Site | None) -> bool:
        """Return whether this line compiles. A site without calls may have been traced at the top alone."""
        return site is None or any(
            place(users_spot(site)) == place(users_spot(line.site) if site.calls else line.site.top)
            for line in self._compiling
        )

    def _is_effect(self, growth: Growth, region: Region) -> bool:
        """Return whether compiling causes a growth that has a holder."""
        names, holder = self._names, int(region.members[-1])
        lineage = names.snapshot.lineage(holder)
        is_in_a_cache = f"{names.snapshot.roots[lineage[0]].name}.".startswith(self._modules + self._borrowed)
        is_in_a_cache |= names.name(holder) in self._held and not _is_data(region)
        if is_in_a_cache or any(name.endswith(self._products) for name in names.classes(lineage)):
            return self._is_compiling(self._lines.of(growth).site)
        if _is_data(region) or not any(name.endswith(self._products) for name in self._repeated_classes(region)):
            return False
        if growth.manner == "entries":
            self._keepers.append(names.route(holder).path.spell())
        return True

    def _repeated_classes(self, region: Region) -> frozenset[str]:
        _, firsts, counts = np.unique(region.rows["kind"], return_index=True, return_counts=True)
        return self._names.classes(region.nodes[firsts[counts > 1]].tolist())

    def _strangers(self, growth: Growth) -> tuple[int, ...]:
        """All that has no name is one growth. These are its anchors whose objects are not the compiler's."""
        snapshot = self._names.snapshot
        region, found = regions(snapshot, [growth.anchors])[0], []
        tops = region.rows["signature"][nearest(region.parents, region.parents < 0)]
        for anchor in np.unique(tops).tolist():
            part = Region(snapshot, region.nodes[tops == anchor], [anchor])
            if _is_data(part) or not self._is_the_compilers(part, int(part.members[-1])):
                found.append(anchor)
        return tuple(found)

    def _is_the_compilers(self, region: Region, example: int) -> bool:
        names, code = self._names, self._names.code(example)
        module = within_library(code.co_filename).replace(os.sep, ".") if code else ""
        return not names.is_users(example) and (
            names.snapshot.roots[names.snapshot.lineage(example)[0]].name in self._held
            or any(name.startswith(self._modules) for name in (module, *self._repeated_classes(region)))
        )

    def _write(self, effects: Sequence[Growth]) -> Explanation:
        target, warmups, noun = self._target, self._warmups, run_noun(self._unit)
        lead, *others = self._compiling
        tally, name, by_device = lead.tally, excerpt(_function(lead)[1]), bytes_by_device(effects)
        size, native = (
            sum(by_device.values()),
            sum(growth.bytes_per_run for growth in effects if growth.place is Place.NATIVE),
        )
        rhythm = "each {run}" if tally.gap < 1.5 else f"every {tally.gap:.0f} {{run}}s"
        summary = _compiles_again(lead, name, f" {rhythm}, and keeps the results")
        as_leak = Diagnosis("recompilation", summary, Remedy(lead.compiler.advice))
        as_bounded = self._as_bounded(lead, name, effects)
        is_bounded = effects[0].shape in (Shape.PLATEAU, Shape.SAWTOOTH)

        remarks = [f"{line} too" for line in dict.fromkeys(_spelled(line, target) for line in others[:_MOST_OTHERS])]
        remarks += (f"{keeper} keeps the compiled functions" for keeper in self._keepers[:_MOST_OTHERS])
        if (limit := effects[0].limit) and limit.is_beyond_memory:
            remarks.append(f"it would stop at {plural(limit.entries, 'version')}, but those take more than is free")
        parts = {"native memory": native, "Python objects": size - native}
        rows = [ChainRow(part, f"{spell_bytes(amount)} per {noun}") for part, amount in parts.items() if amount >= 1]

        in_cell, deeper = cell_line(target, lead.site), source_line(target, deeper_spot(lead.site))
        rate = spell_rate(tally.functions[_function(lead)] / tally.runs / tally.gap, "compiled version", noun)
        boxes = [
            *line_boxes(in_cell, deeper),
            Box("closure", name),
            Box("native", f"{lead.compiler.name}'s caches", (f"{spell_bytes(size)} per {noun}",)),
        ]
        runs = [run for run, _ in effects[0].points]
        values = sum(np.interp(runs, *np.array(growth.points).T) for growth in effects) + np.zeros(len(runs))
        diagnosis = as_bounded if is_bounded else as_leak
        finding = Finding(
            kind="cache",
            summary=diagnosis.summary.spell(noun),
            path=name,
            bytes_per_run=size,
            bytes_by_device=by_device,
            advice=diagnosis.remedy.spell(size),
            cell_line=in_cell,
            source_line=deeper,
            _rule=diagnosis.rule,
            _run_unit=self._unit,
            _holder=name,
            _remarks=tuple(remarks),
            _chain=(ChainRow(name, rate, grows=True), *rows),
            _graph=call_graph(boxes, rate),
            _series=(Series(name, "bytes", tuple(warmups + run for run in runs), tuple(map(round, values.tolist()))),),
            _period=None if is_bounded else round(tally.gap),
        )
        return Explanation(finding, effects, (), True, as_leak, name, as_bounded)

    def _as_bounded(self, lead: CompilingLine, name: str, effects: Sequence[Growth]) -> Diagnosis:
        # Some of its caches have limits of their own, which it will not reach.
        if limits := [limit for growth in effects if (limit := limit_of(self._tallies, growth))]:
            size = sum(limit.size for limit in limits)
            ending = f", up to its limit of {plural(lead.tally.limit, 'version')}, about {spell_bytes(size)}"
            advice = f"nothing for memory, but past the limit {name} is no longer compiled"
        else:
            height = spell_bytes(sum(growth.height for growth in effects))
            ending = f" in {plural(lead.tally.runs, run_noun(self._unit))}; its caches grew by {height}, then stopped"
            advice = "nothing, unless that level is too high"
        return Diagnosis(BOUNDED, _compiles_again(lead, name, ending), Remedy(f"{advice}; {lead.compiler.advice}"))


def _compiles_again(line: CompilingLine, function: str, ending: str) -> Sentence:
    """Return the summary that names the compiler and the function. `ending` is a template."""
    return Sentence(
        "{compiler} compiles {function} again" + ending, {"compiler": line.compiler.name, "function": function}
    )


def _is_data(region: Region) -> bool:
    """Arrays are the user's, whatever is kept with them."""
    sizes = region.rows["size"]
    return bool(2 * sizes[region.are(Family.TENSOR, Family.STORAGE, Family.ARRAY)].sum() > sizes.sum())


def _function(line: CompilingLine) -> tuple[bool, str]:
    """The one that it compiles most. One of the user's says more than one of the library's operations."""
    counts = line.tally.functions
    return min(
        counts, key=lambda function: (2 * counts[function] < max(counts.values()), function[0], -counts[function])
    )


def _spelled(line: CompilingLine, target: Target) -> str:
    deeper, top = source_line(target, deeper_spot(line.site)), line.site.top
    where = f"{deeper.file}, line {deeper.line}" if deeper else f"line {top.line}" if top else "another thread"
    return f"{where} compiles {excerpt(_function(line)[1])}"
