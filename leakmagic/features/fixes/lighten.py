"""The edits that make a store keep a lighter form, each with the evidence that the cell then computes the same."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

import numpy as np

from leakmagic.features.fixes.aliases import Aliases
from leakmagic.features.fixes.detached import DetachedFlow
from leakmagic.features.fixes.flow import Flow, Position, by_parameter
from leakmagic.features.fixes.original import OriginalFlow
from leakmagic.features.fixes.parts import DEEPEST_PART, DETACH, DETACH_EACH, ITEM, TEXT, Form, Part
from leakmagic.features.fixes.plain import is_plain_data
from leakmagic.features.fixes.program import Program, ScopedName, class_member, users_function
from leakmagic.features.fixes.stores import Store, as_store, written_as
from leakmagic.features.fixes.syntax import AccessPath, Edit, UnprovenError, access_path, overlap
from leakmagic.features.fixes.uniform import check_is_always_tensor
from leakmagic.heap import links
from leakmagic.heap.graph import Integers
from leakmagic.heap.kinds import CONTAINERS, Trait
from leakmagic.heap.names import Names
from leakmagic.runtime.classes import is_a

_AT_EACH_END = 100
"""So many of a holder's oldest entries, and as many of its newest, stand for all."""


class StoreEditor:
    """Edits the stores into one holder. Without the evidence, its methods return no edits or raise `UnprovenError`."""

    def __init__(self, program: Program, aliases: Aliases, names: Names, path: AccessPath, holders: Integers) -> None:
        """Prepare to edit. `path` is the holder as the code spells it, and `holders` are its nodes."""
        self._program, self._aliases, self._source = program, aliases, program.cell
        self._snapshot, self._reader, self._path, self._holders = names.snapshot, names.snapshot.reader, path, holders

    # The edits

    def entries(self, store: Store, parts: Sequence[Part]) -> list[tuple[Edit, Form]]:
        """Return an edit for each part of an entry, to the lightest form that is safe."""
        if not store.is_entry or any(other.is_entry for other in self._other_stores(store)):
            return []
        return [found for part in parts if (found := next(self._safe_forms(store, part), None))]

    def _safe_forms(self, store: Store, part: Part) -> Iterator[tuple[Edit, Form]]:
        if value := written_as(store.value, part.steps):
            for form in part.forms:
                with suppress(UnprovenError):
                    self._check_entry(value, store.statement, part, form.template)
                    yield self._source.wrap(value, form.template), form

    def chain(self, store: Store, part: Part) -> list[tuple[Edit, Form]]:
        """Return the edit for a holder that is a tensor, and keeps each run's graph.

        It stays a tensor, since a sum of Python's numbers would be rounded differently.
        """
        statement, form, others = store.statement, part.forms[-1], self._other_stores(store)
        if form.template != DETACH or any(isinstance(other.statement, ast.AugAssign) for other in others):
            return []
        if isinstance(store.holder, ast.Tuple | ast.List):
            return [(self._rebound(store, DETACH), form)]
        if not overlap(access_path(store.holder), self._path):  # the line changes it in passing, as `y = total.add_(x)`
            return []
        self._check_detached(store.value, store, self._kept())
        if not isinstance(statement, ast.AugAssign) or others:
            return [(self._source.wrap(store.value, DETACH), form)]
        # Nothing resets it, so it would go on with the graph that it has, and add a node each run.
        if any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(store.holder)):
            return []
        holder = self._source.text(store.holder)
        return [(self._source.add_after(statement, [f"{holder} = {DETACH.format(holder)}"]), form)]

    def state(self, store: Store, part: Part) -> list[tuple[Edit, Form]]:
        """Return the edit for a holder that is a tuple of tensors, as an LSTM's state is."""
        form = part.forms[-1]
        return [(self._rebound(store, DETACH_EACH), form)] if form.template == DETACH else []

    def _rebound(self, store: Store, template: str) -> Edit:
        """Return an edit that rebinds the holder after a call whose result the store assigns to it."""
        for target in getattr(store.holder, "elts", [store.holder]):
            if isinstance(target, ast.Name) and (target.id,) == self._path and not store.is_entry:
                if len(self._source.on_line(store.statement.lineno)) > 1:  # the others would run before the new line
                    break
                value = self._program.assigned(target) or store.value
                if not isinstance(value, ast.Call | ast.BinOp) or not all(map(is_plain_data, self._kept())):
                    break
                check_is_always_tensor(self._program, value, store.statement, self._own_variables(store))
                DetachedFlow(self._program, self._aliases).follow_variable(self._program.variable(target), Position())
                return self._source.add_after(store.statement, [f"{target.id} = {template.format(target.id)}"])
        raise UnprovenError("the line does not assign a new tensor to the holder's name")

    def arguments(self, statement: ast.stmt, store: Store, code: CodeType, parts: Sequence[Part]) -> list[Edit]:
        """Return edits that detach the tensors which a statement passes to the function that has the store.

        `parts` are those of the holder's entries. There are none if the holder is a tensor.
        """
        call = statement.value if isinstance(statement, ast.Expr) else None
        called = self._program.value(call.func) if isinstance(call, ast.Call) else None
        if not (isinstance(call, ast.Call) and (function := users_function(called)) and function.__code__ is code):
            return []
        definition = self._program.definitions(function)[0]
        passed = by_parameter(call, definition, is_method=function is not called)
        used = {node.id for node in ast.walk(store.value) if isinstance(node, ast.Name)}
        used -= set(access_path(store.holder)[:1])
        # The graph could come from elsewhere than the arguments.
        is_computed = any(
            isinstance(node, ast.Call)
            or (isinstance(node, ast.Attribute) and not overlap(access_path(node), access_path(store.holder)))
            for node in ast.walk(store.value)
        )
        bindings = [self._program.bindings(ScopedName(name, definition)) for name in used]
        if is_computed or not all(len(found) == 1 and isinstance(found[0], ast.arg) for found in bindings):
            return []
        values = [passed[name] for name in used & passed.keys() if not isinstance(passed[name], ast.Constant)]
        if len(values) == 1 and isinstance(store.value, ast.Name) and parts:
            tensors = {values[0]: self._stored(parts[0])}
        else:
            named = {value: self._program.present_value(value) for value in values if isinstance(value, ast.Name)}
            tensors = {value: [obj] for value, obj in named.items() if Trait.NEEDS_GRAD in self._reader.traits(obj)}
        for value, examples in tensors.items():
            self._check_detached(value, Store(statement, value, value, is_entry=True), examples)
        return [self._source.wrap(value, DETACH) for value in tensors]

    def _other_stores(self, store: Store) -> list[Store]:
        own = access_path(store.holder)
        return [
            other
            for other in filter(None, map(as_store, self._source.statements))
            if other.statement is not store.statement and _is_same(access_path(other.holder), own)
        ]

    # The evidence

    def _check_entry(self, value: ast.expr, statement: ast.stmt, part: Part, template: str) -> None:
        """Raise unless the cell computes the same with that form of `value`, which is this part of each entry."""
        stored = self._stored(part)
        if template == DETACH:
            self._check_detached(value, Store(statement, value, value, is_entry=True), stored)
            return
        Flow(self._program, self._aliases).follow(value, Position())
        if template != TEXT:
            self._check_copied(value, statement, stored, is_number=template == ITEM)
        elif not (self._is_caught_error(value) and all(map(_has_plain_text, stored))):
            raise UnprovenError("it may be something else than an error")

    def _check_detached(self, value: ast.expr, store: Store, examples: Sequence[object]) -> None:
        """Raise unless `value` is always a tensor whose graph nothing needs. `examples` are what became of it."""
        self._check_are_plain(examples)
        check_is_always_tensor(self._program, value, store.statement, self._own_variables(store))
        is_scalar = self._have(examples, Trait.SCALAR)
        DetachedFlow(self._program, self._aliases).follow(value, Position(is_scalar=is_scalar))
        if isinstance(store.statement, ast.AugAssign) and not store.is_entry:  # only its values are taken
            return
        original = OriginalFlow(self._program, self._aliases, store.statement, is_copied=False)
        is_new = original.trace_back(value)
        if not (is_new or self._have(examples, Trait.NEVER_WRITTEN) or original.is_last_work()):
            raise UnprovenError("the tensor is changed in place")

    def _check_copied(self, value: ast.expr, store: ast.stmt, stored: Sequence[object], is_number: bool) -> None:
        """Raise unless the memory of `value` stays as it is after the store, so that a copy has the same values."""
        self._check_are_plain(stored)
        if is_number and not self._have(stored, Trait.SCALAR):
            raise UnprovenError("not all are scalars")
        check_is_always_tensor(self._program, value, store, set())
        original = OriginalFlow(self._program, self._aliases, store, is_copied=True)
        is_new = original.trace_back(value)
        for name in self._aliases.of_memory(stored, self._containers()):
            original.follow_variable(ScopedName(name), Position())
        # Whatever made the tensor may have kept a way to it for a while, which no snapshot would show.
        if not (is_new or self._have(stored, Trait.NEVER_WRITTEN) or original.is_last_work()):
            raise UnprovenError("the memory may be written to after the store")

    def _own_variables(self, store: Store) -> set[ScopedName]:
        """Return the variables that the store assigns. They may be numbers or None at first."""
        targets = () if store.is_entry else getattr(store.holder, "elts", [store.holder])
        return {self._program.variable(target) for target in targets if isinstance(target, ast.Name)}

    def _is_caught_error(self, value: ast.expr) -> bool:
        bindings = self._program.bindings(self._program.variable(value)) if isinstance(value, ast.Name) else []
        return bool(bindings) and all(isinstance(binding, ast.ExceptHandler) for binding in bindings)

    def _check_are_plain(self, objects: Sequence[object]) -> None:
        if not objects or len({id(type(obj)) for obj in objects}) > 1 or not is_plain_data(objects[0]):
            raise UnprovenError("not all that is stored are plain tensors or arrays")

    def _have(self, objects: Sequence[object], trait: Trait) -> bool:
        return all(trait in self._reader.traits(obj) for obj in objects)

    # What the holder has

    def _kept(self) -> list[Any]:
        return [self._snapshot.objects[node] for node in self._holders[: 2 * _AT_EACH_END].tolist()]

    def _stored(self, part: Part) -> list[Any]:
        """Return this part of the holders' entries. An entry that lacks it gives None."""
        found = [item for holder in self._kept() for item in self._reader.entries(holder)]
        found[_AT_EACH_END:-_AT_EACH_END] = []
        for step in part.steps:
            found = [links.follow(self._reader, item, step) for item in found]
        return found

    def _containers(self) -> Integers:
        """Return the holders, and the tuples, lists and dicts that their entries consist of."""
        snapshot, found = self._snapshot, [self._holders]
        for _ in range(DEEPEST_PART):
            children = np.flatnonzero(np.isin(snapshot.nodes["parent"], found[-1]))
            found.append(children[snapshot.are(children, *CONTAINERS)])
        return np.concatenate(found)


def _has_plain_text(error: object) -> bool:
    """Return whether it is an exception whose `str` runs no code of the user's."""
    return is_a(error, BaseException) and not users_function(class_member(type(error), "__str__"))


def _is_same(first: AccessPath, second: AccessPath) -> bool:
    return len(first) == len(second) and overlap(first, second)
