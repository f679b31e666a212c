"""The statement that stores something, and the edit that makes it store a lighter form."""

import ast
import dis
import textwrap
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from leakmagic.features.fixes.flow import Flow
from leakmagic.features.fixes.parts import ITEM, TEXT, Form, Part
from leakmagic.features.fixes.syntax import (
    ATOMS,
    AccessPath,
    CellSyntax,
    Edit,
    access_path,
    callee,
    filled,
    overlap,
    own_nodes,
)
from leakmagic.heap.kinds import Trait
from leakmagic.heap.links import Step, Via
from leakmagic.heap.names import Names
from leakmagic.heap.variables import Variables

_ADDS = ("append", "appendleft", "add", "insert", "setdefault")
_DETACH = "{}.detach()"
DETACH_EACH = "tuple(part.detach() for part in {})"
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_LONGEST_QUOTE = 60


class Store(NamedTuple):
    """A statement that puts a value in a holder."""

    statement: ast.stmt
    holder: ast.expr
    value: ast.expr
    is_entry: bool
    """Whether the value becomes an entry. If not, the holder takes the value, or is combined with it."""


def as_store(statement: ast.stmt) -> Store | None:
    """Return the statement as a store, or None if it has no form that we recognise."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(holder, method), [*_, value], [])) if method in _ADDS:
            return Store(statement, holder, value, is_entry=True)
        case (
            ast.Expr(ast.Call(ast.Attribute(holder, "extend"), [ast.List([value]) | ast.Tuple([value])]))
            | ast.Expr(ast.Call(ast.Attribute(holder, "update"), [ast.Dict([_], [value])]))
            | ast.AugAssign(holder, ast.Add(), ast.List([value]) | ast.Tuple([value]))
            | ast.Assign([holder], ast.BinOp(_, ast.Add(), ast.List([value]) | ast.Tuple([value])))
            | ast.Assign([ast.Subscript(holder)], value)
        ):
            return Store(statement, holder, value, is_entry=True)
        case ast.AugAssign(holder, _, value) | ast.Assign([holder], value):
            return Store(statement, holder, value, is_entry=False)
    return None


def store_among(statements: Sequence[ast.stmt], holder: AccessPath) -> Store | None:
    """Return the only store among the statements or, of several, the only one that names the holder."""
    stores = list(filter(None, map(as_store, statements)))
    if len(stores) > 1:
        stores = [store for store in stores if overlap(access_path(store.holder), holder)]
    return stores[0] if len(stores) == 1 else None


def store_in_line(code: str, holder: AccessPath) -> Store | None:
    """Return the store in one line of source, which need not be a whole statement."""
    try:
        return store_among(CellSyntax(textwrap.dedent(code)).on_line(1), holder)
    except (SyntaxError, ValueError):
        return None


def written_as(value: ast.expr, steps: Sequence[Step]) -> ast.expr | None:
    """Return the expression in a literal that these steps lead to, or None if the source does not show it."""
    for step in steps:
        match value, step.via:
            case ast.Tuple(items) | ast.List(items), Via.INDEX if step.key < len(items):
                if any(isinstance(item, ast.Starred) for item in items):
                    return None
                value = items[step.key]
            case ast.Dict(keys, values), Via.KEY:
                pairs = {
                    key.value: item for key, item in zip(keys, values, strict=True) if isinstance(key, ast.Constant)
                }
                if step.key not in pairs:
                    return None
                value = pairs[step.key]
            case ast.Call(ast.Name("dict"), [], keywords), Via.KEY if step.key in (keyword.arg for keyword in keywords):
                value = next(keyword.value for keyword in keywords if keyword.arg == step.key)
            case _:
                return None
    return None if isinstance(value, ast.Starred) else value


def quoted(value: ast.expr | None, template: str) -> str:
    """Return the source of the expression's lighter form, or "" if that is too long for a sentence."""
    text = filled(template, value, ast.unparse(value)) if value else ""
    return text if len(text) <= _LONGEST_QUOTE else ""


class StoreEditor:
    """Edits the stores into one holder.

    Its methods return no edits where the cell could then compute something else.
    """

    def __init__(self, source: CellSyntax, flow: Flow, holder: AccessPath) -> None:
        self._source, self._flow, self._holder, self._readers = source, flow, holder, flow.readers(holder)

    def _others(self, store: Store) -> Iterator[ast.AST]:
        """Return the cell's other reads of the holder."""
        own = set(ast.walk(store.holder))
        if isinstance(store.statement, ast.Expr):
            own.add(self._source.parent(store.holder))
        nodes = (node for statement in self._source.statements for node in own_nodes(statement) if node not in own)
        return self._flow.reads([self._holder, access_path(store.holder)], nodes)

    def allows(self, store: Store, value: ast.expr, form: Form) -> bool:
        """Return whether the cell would compute the same if the store kept this form of `value`."""
        flow, readers = self._flow, self._readers
        reads = [read for read in self._others(store) if store.is_entry or read not in set(ast.walk(store.statement))]
        if form.template == TEXT:
            return not readers and all(callee(self._source.parent(read)) in ("len", "clear") for read in reads)
        if flow.reaches_gradient([self._holder, access_path(store.holder)], readers):
            return False
        if form.template != _DETACH and flow.may_change_later(value, store.statement):
            return False
        return form.keeps_type or (not readers and all(map(flow.suits_numbers, reads)))

    def _other_stores(self, store: Store) -> list[Store]:
        stores = filter(None, map(as_store, self._source.statements))
        own = access_path(store.holder)
        return [
            other
            for other in stores
            if other.statement is not store.statement and _is_same(access_path(other.holder), own)
        ]

    def entries(self, store: Store, parts: Sequence[Part]) -> list[tuple[Edit, Form]]:
        """Return an edit for each part of an entry, to the lightest form that the cell allows."""
        if not store.is_entry or any(other.is_entry for other in self._other_stores(store)):
            return []
        found = []
        for part in parts:
            value = written_as(store.value, part.steps)
            if value and (
                form := next((lighter for lighter in part.forms if self.allows(store, value, lighter)), None)
            ):
                found.append((self._source.wrap(value, form.template), form))
        return found

    def chain(self, store: Store, part: Part) -> list[tuple[Edit, Form]]:
        """Return the edits for a holder that is a tensor, and keeps each run's graph."""
        statement, source = store.statement, self._source
        forms = [
            form for form in part.forms if form.template == _DETACH or (form.template == ITEM and not store.is_entry)
        ]
        if not isinstance(statement, ast.AugAssign) and not _is_arithmetic(store):
            forms = [form for form in forms if form.keeps_type]
        form = next((form for form in forms if self.allows(store, store.value, form)), None)
        others = self._other_stores(store)
        if not form or any(isinstance(other.statement, ast.AugAssign) for other in others):
            return []
        if isinstance(store.holder, ast.Tuple | ast.List):
            return [(edit, form) for edit in self._rebound(store, _DETACH)]
        if not self._is_the_holder(access_path(store.holder)):  # the line changes it in passing, as `y = total.add_(x)`
            return []
        is_plain = not any(isinstance(node, ast.Call) for node in ast.walk(store.holder))
        if isinstance(statement, ast.AugAssign) and not others and is_plain and type(statement.op) in _OPERATORS:
            # Nothing resets it, so it would go on with the graph that it has, and add a node each run.
            holder, value = source.text(store.holder), source.text(store.value)
            if not isinstance(store.value, ATOMS):
                value = f"({value})"
            combined = f"({holder} {_OPERATORS[type(statement.op)]} {value})"
            return [(source.replace(statement, f"{holder} = {form.template.replace('{}', combined)}"), form)]
        return [(source.wrap(store.value, form.template), form)]

    def _is_the_holder(self, path: AccessPath) -> bool:
        """Return whether the path may be the holder's. A method knows the holder by its attribute alone."""
        return overlap(path, self._holder) or (len(path) > 1 and path[1] in self._holder[1:])

    def state(self, store: Store, part: Part) -> list[tuple[Edit, Form]]:
        """Return the edits for a holder that is a tuple of tensors, as an LSTM's state is."""
        form = part.forms[-1]
        is_allowed = form.template == _DETACH and self.allows(store, store.value, form)
        edits = self._rebound(store, DETACH_EACH)
        return [(edit, form) for edit in edits] if is_allowed else []

    def _rebound(self, store: Store, template: str) -> list[Edit]:
        """Return an edit that rebinds the holder after the store, if the store assigns to it by a plain name."""
        targets, name = getattr(store.holder, "elts", [store.holder]), self._holder[0]
        is_named = len(self._holder) == 1 and not store.is_entry and self._holder in map(access_path, targets)
        return [self._source.add_after(store.statement, [f"{name} = {template.format(name)}"])] if is_named else []

    def arguments(self, call: ast.stmt, store: Store, code: CodeType, names: Names, variables: Variables) -> list[Edit]:
        """Return edits that detach the tensors which `call` passes to the function that has the store."""
        if not (isinstance(call, ast.Expr) and isinstance(call.value, ast.Call) and callee(call.value) == code.co_name):
            return []
        passed = _by_parameter(call.value, code)
        own = set(access_path(store.holder)[:1])
        used = {node.id for node in ast.walk(store.value) if isinstance(node, ast.Name)} - own
        is_computed = any(
            isinstance(node, ast.Call)
            or (isinstance(node, ast.Attribute) and not overlap(access_path(node), access_path(store.holder)))
            for node in ast.walk(store.value)
        )
        rebound = {
            instruction.argval
            for instruction in dis.get_instructions(code)
            if instruction.opname.startswith("STORE_FAST")
        }
        if is_computed or not used <= set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - rebound:
            return []
        values = [passed[name] for name in used & passed.keys() if not isinstance(passed[name], ast.Constant)]
        nodes = {value: variables.node(value.id) for value in values if isinstance(value, ast.Name)}
        tensors = [
            value for value, node in nodes.items() if node is not None and Trait.NEEDS_GRAD in names.traits(node)
        ]
        is_sure = len(values) == 1 and isinstance(store.value, ast.Name) and not nodes
        if self._flow.reaches_gradient([self._holder], self._readers):
            return []
        return [self._source.wrap(value, _DETACH) for value in (values if is_sure else tensors)]


def _is_same(first: AccessPath, second: AccessPath) -> bool:
    return len(first) == len(second) and overlap(first, second)


def _is_arithmetic(store: Store) -> bool:
    """Return whether the holder's old value is only an operand, so that a number would do."""
    pending, own = [store.value], access_path(store.holder)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.BinOp):
            pending += (node.left, node.right)
        elif access_path(node) != own and any(overlap(access_path(inner), own) for inner in ast.walk(node)):
            return False
    return isinstance(store.value, ast.BinOp)


def _by_parameter(call: ast.Call, code: CodeType) -> dict[str, ast.expr]:
    """Return the call's arguments by the names of the function's parameters."""
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return {}
    parameters = code.co_varnames[: code.co_argcount]
    is_method = isinstance(call.func, ast.Attribute) and parameters[:1] in (("self",), ("cls",))
    named = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    if is_method:
        parameters = parameters[1:]
    return dict(zip(parameters, call.args, strict=False)) | named
