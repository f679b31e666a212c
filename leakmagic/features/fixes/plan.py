"""Weighs the fixes of one finding, and edits the cell where that is known to be safe."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from leakmagic.blame.source import Site, Spot, deeper_spot, source_line
from leakmagic.detect.census import COUNT
from leakmagic.explain.advice import Advice
from leakmagic.explain.causes import Cause, are_siblings
from leakmagic.explain.facts import Facts
from leakmagic.features.fixes.aliases import Aliases
from leakmagic.features.fixes.fix import Fix, WeighedRemedy
from leakmagic.features.fixes.lighten import StoreEditor
from leakmagic.features.fixes.outset import Outset
from leakmagic.features.fixes.parts import DETACH_EACH, ITEM, Form, Part, lighter_parts
from leakmagic.features.fixes.program import Program
from leakmagic.features.fixes.releases import Releaser
from leakmagic.features.fixes.stores import Store, quoted, store_among, store_in_line, written_as
from leakmagic.features.fixes.syntax import AccessPath, CellSyntax, Edit, UnprovenError
from leakmagic.features.fixes.thresholds import FIX_FREES, FIX_LEAVES
from leakmagic.features.fixes.whatif import Replacement, WhatIf
from leakmagic.heap.links import Step, Via
from leakmagic.heap.names import Names
from leakmagic.heap.paths import spell_step
from leakmagic.heap.region import Region
from leakmagic.steps.target import Target


class FixPlanner:
    """Plans the fixes for the findings of one snapshot."""

    def __init__(self, names: Names, target: Target, gains: Any, outset: Outset) -> None:
        """Prepare to plan. `gains` are by signature, as `History.gains` gives them."""
        self.names, self.target, self.gains, self._outset = names, target, gains, outset

    @cached_property
    def source(self) -> CellSyntax | None:
        """The cell's syntax, or None if the code under test is no cell that we can parse."""
        with suppress(SyntaxError):  # only the shell's own transformers may have made it valid
            return CellSyntax(self.target.python, self.target.lines) if self.target.python else None
        return None

    @cached_property
    def program(self) -> Program:
        assert self.source
        return Program(self.source, self.target, self.names.snapshot)

    @cached_property
    def aliases(self) -> Aliases:
        return Aliases(self.names.snapshot, self.target.namespaces[0], self._outset)

    def plan(self, cause: Cause, facts: Facts, advice: Advice, site: Site | None, size: int) -> WeighedRemedy:
        """Return the weighed advice for one cause, which grows by `size` bytes per run."""
        return _Planning(self, cause, facts, advice, site, size).plan()


class _Planning:
    """The planning of one finding's fixes."""

    def __init__(
        self, planner: FixPlanner, cause: Cause, facts: Facts, advice: Advice, site: Site | None, size: int
    ) -> None:
        self._planner, self._cause, self._facts, self._advice, self._site = planner, cause, facts, advice, site
        members = (cause, *cause.joined) if cause.holder else ()
        self._named = [member for member in members if member.holder and member.region]
        """The causes in this finding that have a holder."""
        seen = sum(member.growth.bytes_per_run for member in self._named or [cause])
        self._seen = min(1.0, seen / size) if size else 1.0
        """The share of the finding that is in those regions."""
        self._deeper = deeper_spot(site)

    @cached_property
    def _what_if(self) -> WhatIf:
        names = self._planner.names
        regions = {cause: cause.region for cause in self._named if cause.region}
        region, *others = regions.values()
        if others:
            nodes = np.unique(np.concatenate([part.nodes for part in regions.values()]))
            region = Region(names.snapshot, nodes, [anchor for cause in regions for anchor in cause.growth.anchors])
        siblings = [cause for cause in regions if cause is self._cause or are_siblings(self._cause, cause)]
        holders = np.concatenate([regions[cause].members for cause in siblings])
        # What is closed or removed leaves the libraries' tables by itself, and a thread that ends drops its locals.
        rule = self._advice.rule
        closes = rule.kind in ("resource", "notebook") or rule.release is not None or rule.id == "logging-handler"
        holder = self._facts.holder

        def is_excused(node: int) -> bool:
            route = names.route(node)
            is_local = names.snapshot.roots[names.snapshot.lineage(node)[0]].code is not None
            is_beside = bool(self._facts.below) and route.path.spell().startswith((f"{holder}[", f"{holder}."))
            return is_beside or (closes and (is_local or not route.is_users))

        return WhatIf(names, region, holders, self._planner.gains, is_excused)

    def _whole(self) -> Fix:
        """Return the rule's own fix, by which the holder lets go of everything."""
        text, frees, share = self._advice.text, self._advice.rule.frees, self._facts.share
        if frees != "what is cut":
            return Fix(text, 1.0 if frees == "all" else None)
        keepers = self._what_if.keepers if self._named else ()
        share = self._what_if.emptied() if self._named else share
        return Fix(text) if share is None else Fix(text, share * self._seen, share * (1 - self._seen), keepers)

    def _partial(self, text: str, replacements: Sequence[Replacement]) -> Fix:
        """Return a fix by which lighter objects take the place of some that are kept."""
        share, nodes = self._what_if.replaced(replacements)
        return Fix(text, share * self._seen, (1 - self._seen) * nodes, self._what_if.keepers)

    def plan(self) -> WeighedRemedy:
        whole, advice, facts = self._whole(), self._advice, self._facts
        if advice.alternative and facts.captured_signature is not None and self._named:
            other = self._partial(advice.alternative, [Replacement(facts.captured_signature, 0)])
            return WeighedRemedy(advice.text, whole, [other])
        parts = self._lighter_parts()
        if not parts:
            released = whole if whole.share is not None else whole._replace(share=1.0)
            return WeighedRemedy(advice.text, whole, edits=self._released(), edited=released)

        edits, forms = self._stored(parts)
        choices = [forms if len(forms) == len(parts) else [part.forms[0] for part in parts]]
        if facts.has_entry:
            choices.append([part.forms[-1] for part in parts])
        lightest, *others = (
            self._partial(self._spell(parts, choice), [form.replacement for form in choice])
            for choice in dict.fromkeys(map(tuple, choices))
        )
        edited = lightest
        if 0 < len(forms) < len(parts):
            edited = self._partial("", [form.replacement for form in forms])
        if lightest.worth >= (1 - FIX_LEAVES) * whole.worth:
            return WeighedRemedy(advice.text, lightest, others, edits, edited)
        return WeighedRemedy(advice.text, whole, [lightest], edits if edited.worth >= FIX_FREES else [], edited)

    def _lighter_parts(self) -> list[Part]:
        """Return the parts of what is kept that the user could store in a lighter form."""
        facts, region = self._facts, self._cause.region
        if self._advice.rule.lightens and facts.kept and region and not facts.is_in_library:
            return lighter_parts(self._planner.names, region, facts.kept)
        return []

    # The fix in words

    @cached_property
    def _holder_path(self) -> AccessPath:
        """The holder, as the cell's code would spell it."""
        return (self._facts.name.root, *map(_as_key, self._facts.name.steps))

    def _is_in_cell(self, spot: Spot | None) -> bool:
        return spot is not None and spot.code.co_filename == self._planner.target.filename

    @cached_property
    def _store(self) -> Store | None:
        """The statement that stores, or None if it is not one that we recognise."""
        spot, source = self._deeper or (self._site.top if self._site else None), self._planner.source
        if spot and source and self._is_in_cell(spot):
            return store_among(source.on_line(spot.line), self._holder_path)
        line = source_line(self._planner.target, spot)
        return store_in_line(line.code, self._holder_path) if line else None

    def _spell(self, parts: Sequence[Part], forms: Sequence[Form]) -> str:
        """Return the advice to store these forms of these parts."""
        store, name, pairs = self._store, self._facts.name.spell(), list(zip(parts, forms, strict=True))
        if not self._facts.has_entry:
            return _spell_chain(self._facts, store, forms[0])
        values = [written_as(store.value, part.steps) if store and store.is_entry else None for part in parts]
        quotes = [quoted(value, form.template) for value, form in zip(values, forms, strict=True)]
        if all(quotes):
            return f"store {' and '.join(quotes)}"
        ways = (
            f"{form.template.replace('{}', '')} to what goes into {name}"
            + "".join(map(spell_step, (Step(Via.MEMBER), *part.steps) if part.steps else ()))
            for part, form in pairs
        )
        return f"apply {', and '.join(ways)}"

    # The fix as edits

    def _stored(self, parts: Sequence[Part]) -> tuple[list[Edit], list[Form]]:
        """Return the edits that make the store keep lighter forms, and those forms."""
        planner, store, site = self._planner, self._store, self._site
        if not (planner.source and store and site and self._cause.blamed.is_sole and self._is_in_cell(site.top)):
            return [], []
        siblings = [cause for cause in self._named if cause is self._cause or are_siblings(self._cause, cause)]
        holders = np.concatenate([cause.region.members for cause in siblings if cause.region])
        editor = StoreEditor(planner.program, planner.aliases, planner.names, self._holder_path, holders)
        with suppress(UnprovenError):
            for region in filter(None, (cause.region for cause in siblings)):
                has_grown = planner.gains[region.rows["signature"], COUNT] > 0
                planner.aliases.check_can_go_unnoticed(region.nodes[has_grown])
            if self._deeper is None or self._is_in_cell(self._deeper):
                if self._facts.below:
                    found = editor.state(store, parts[0]) if self._facts.is_in_tuple else []
                else:
                    found = editor.entries(store, parts) if self._facts.has_entry else editor.chain(store, parts[0])
                return [edit for edit, _ in found], [form for _, form in found]
            assert site.top
            calls, forms = planner.source.on_line(site.top.line), [part.forms[-1] for part in parts]
            is_direct = len(calls) == 1 and site.calls[0] == self._deeper and not self._facts.below
            if is_direct and all(form.replacement.keeps_data for form in forms):
                edits = editor.arguments(calls[0], store, self._deeper.code, parts if self._facts.has_entry else ())
                return edits, forms if edits else []
        return [], []

    def _released(self) -> list[Edit]:
        """Return the edits that give back what the blamed statement takes."""
        planner, release, top = self._planner, self._advice.rule.release, self._site.top if self._site else None
        if not (release and planner.source and top and self._is_in_cell(top) and self._cause.blamed.is_sole):
            return []
        statements, names = planner.source.on_line(top.line), planner.names
        regions = [member.region for member in self._named if member.region]
        examples = (region.nodes[np.unique(region.rows["kind"], return_index=True)[1]].tolist() for region in regions)
        classes = names.classes([node for nodes in examples for node in nodes])
        found: list[list[Edit]] = []
        for statement in statements:
            with suppress(UnprovenError):
                releaser = Releaser(planner.program, planner.aliases, names, statement, planner.target.loop_line)
                found += filter(None, [releaser.edits(release, classes, self._facts.first_on_ring)])
        return found[0] if len(found) == 1 else []


def _as_key(step: Step) -> str | None:
    """Return the step as a part of an `AccessPath`."""
    if step.via is Via.ATTRIBUTE:
        return str(step.key)
    return repr(step.key) if type(step.key) is str else None


def _spell_chain(facts: Facts, store: Store | None, form: Form) -> str:
    """Return the advice for a holder that is itself a tensor with a growing graph."""
    name = facts.name.spell()
    if facts.below:
        how = f", with {name} = {DETACH_EACH.format(name)}" if facts.is_in_tuple else ""
        return f"detach the tensors in {name} after each update{how}"
    if store and (store.is_entry or isinstance(store.statement, ast.AugAssign)):
        value = quoted(store.value, form.template) or f"the value's {form.template.removeprefix('{}')}"
        return f"update {name} with {value}, and drop the graph that it already has"
    if form.template == ITEM:
        return f"make {name} a plain number after each update, with {name} = {name}.item()"
    return f"detach {name} after each update, with {name} = {name}.detach()"
