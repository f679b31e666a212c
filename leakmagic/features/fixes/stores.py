"""The statement that stores something, and the edit that makes it store a lighter form."""

import ast
import dis
import textwrap
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from leakmagic.features.fixes.flow import Flow
from leakmagic.features.fixes.parts import ITEM, TEXT, Form, Part
from leakmagic.features.fixes.syntax import Edit, Place, Source, callee, filled, overlap, own_nodes, place_of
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
    """If not, the holder takes the value, or is combined with it."""


def as_store(statement: ast.stmt) -> Store | None:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(holder, method), [*_, value], [])) if method in _ADDS:
            return Store(statement, holder, value, True)
        case (
            ast.Expr(ast.Call(ast.Attribute(holder, "extend"), [ast.List([value]) | ast.Tuple([value])]))
            | ast.Expr(ast.Call(ast.Attribute(holder, "update"), [ast.Dict([_], [value])]))
            | ast.AugAssign(holder, ast.Add(), ast.List([value]) | ast.Tuple([value]))
            | ast.Assign([holder], ast.BinOp(_, ast.Add(), ast.List([value]) | ast.Tuple([value])))
            | ast.Assign([ast.Subscript(holder)], value)
        ):
            return Store(statement, holder, value, True)
        case ast.AugAssign(holder, _, value) | ast.Assign([holder], value):
            return Store(statement, holder, value, False)
    return None


def store_among(statements: Sequence[ast.stmt], holder: Place) -> Store | None:
    """The only one; of several, the only one that names the holder."""
    stores = list(filter(None, map(as_store, statements)))
    if len(stores) > 1:
        stores = [one for one in stores if overlap(place_of(one.holder), holder)]
    return stores[0] if len(stores) == 1 else None


def store_in_line(code: str, holder: Place) -> Store | None:
    """From one line alone, which need not be a whole statement."""
    try:
        return store_among(Source(textwrap.dedent(code)).on_line(1), holder)
    except (SyntaxError, ValueError):
        return None


def written_as(value: ast.expr, steps: Sequence[Step]) -> ast.expr | None:
    """The expression in a literal that these steps lead to."""
    for step in steps:
        match value, step.via:
            case ast.Tuple(items) | ast.List(items), Via.INDEX if step.key < len(items):
                if any(isinstance(item, ast.Starred) for item in items):
                    return None
                value = items[step.key]
            case ast.Dict(keys, values), Via.KEY:
                pairs = {key.value: one for key, one in zip(keys, values, strict=True) if isinstance(key, ast.Constant)}
                if step.key not in pairs:
                    return None
                value = pairs[step.key]
            case ast.Call(ast.Name("dict"), [], keywords), Via.KEY if step.key in (one.arg for one in keywords):
                value = next(one.value for one in keywords if one.arg == step.key)
            case _:
                return None
    return None if isinstance(value, ast.Starred) else value


def quoted(value: ast.expr | None, template: str) -> str:
    """The expression in its lighter form; empty if it is too long for a sentence."""
    text = filled(template, value, ast.unparse(value)) if value else ""
    return text if len(text) <= _LONGEST_QUOTE else ""


class StoreEditor:
    """Of one holder. Its methods give no edits where the cell could then compute something else."""

    def __init__(self, source: Source, flow: Flow, holder: Place) -> None:
        self._source, self._flow, self._holder, self._readers = source, flow, holder, flow.readers(holder)

    def _others(self, store: Store) -> Iterator[ast.AST]:
        """The cell's other reads of the holder."""
        own = set(ast.walk(store.holder))
        if isinstance(store.statement, ast.Expr):
            own.add(self._source.parent(store.holder))
        nodes = (node for one in self._source.statements for node in own_nodes(one) if node not in own)
        return self._flow.reads([self._holder, place_of(store.holder)], nodes)

    def allows(self, store: Store, value: ast.expr, form: Form) -> bool:
        flow, readers = self._flow, self._readers
        reads = [one for one in self._others(store) if store.is_entry or one not in set(ast.walk(store.statement))]
        if form.template == TEXT:
            return not readers and all(callee(self._source.parent(one)) in ("len", "clear") for one in reads)
        if flow.reaches_gradient([self._holder, place_of(store.holder)], readers):
            return False
        if form.template != _DETACH and flow.may_change_later(value, store.statement):
            return False
        return form.keeps_type or (not readers and all(map(flow.suits_numbers, reads)))

    def _other_stores(self, store: Store) -> list[Store]:
        stores = filter(None, map(as_store, self._source.statements))
        own = place_of(store.holder)
        return [one for one in stores if one.statement is not store.statement and _is_same(place_of(one.holder), own)]

    def entries(self, store: Store, parts: Sequence[Part]) -> list[tuple[Edit, Form]]:
        """For each part, the lightest form that the cell allows."""
        if not store.is_entry or any(one.is_entry for one in self._other_stores(store)):
            return []
        found = []
        for part in parts:
            value = written_as(store.value, part.steps)
            if value and (form := next((one for one in part.forms if self.allows(store, value, one)), None)):
                found.append((self._source.wrap(value, form.template), form))
        return found

    def chain(self, store: Store, part: Part) -> list[tuple[Edit, Form]]:
        """The holder is a tensor, and keeps each run's graph."""
        statement, source = store.statement, self._source
        forms = [one for one in part.forms if one.template == _DETACH or (one.template == ITEM and not store.is_entry)]
        if not isinstance(statement, ast.AugAssign) and not _is_arithmetic(store):
            forms = [one for one in forms if one.keeps_type]
        form = next((one for one in forms if self.allows(store, store.value, one)), None)
        others = self._other_stores(store)
        if not form or any(isinstance(one.statement, ast.AugAssign) for one in others):
            return []
        if isinstance(store.holder, ast.Tuple | ast.List):
            return [(edit, form) for edit in self._rebound(store, _DETACH)]
        if not self._is_the_holder(place_of(store.holder)):  # the line changes it in passing, as `y = total.add_(x)`
            return []
        is_plain = not any(isinstance(one, ast.Call) for one in ast.walk(store.holder))
        if isinstance(statement, ast.AugAssign) and not others and is_plain and type(statement.op) in _OPERATORS:
            # Nothing resets it, so it would go on with the graph that it has, and add a node each run.
            holder, value = source.text(store.holder), source.text(store.value)
            value = (
                f"({value})"
                if not isinstance(store.value, ast.Name | ast.Call | ast.Attribute | ast.Subscript)
                else value
            )
            combined = f"({holder} {_OPERATORS[type(statement.op)]} {value})"
            return [(source.replace(statement, f"{holder} = {form.template.replace('{}', combined)}"), form)]
        return [(source.wrap(store.value, form.template), form)]

    def _is_the_holder(self, place: Place) -> bool:
        """A method knows it by its attribute."""
        return overlap(place, self._holder) or (len(place) > 1 and place[1] in self._holder[1:])

    def state(self, store: Store, part: Part) -> list[tuple[Edit, Form]]:
        """The holder is a tuple of tensors, as an LSTM's state is."""
        form = part.forms[-1]
        is_allowed = form.template == _DETACH and self.allows(store, store.value, form)
        return [(edit, form) for edit in self._rebound(store, DETACH_EACH) if is_allowed]

    def _rebound(self, store: Store, template: str) -> list[Edit]:
        """A statement after the store, if that assigns to the holder by a plain name."""
        targets, name = getattr(store.holder, "elts", [store.holder]), self._holder[0]
        is_named = len(self._holder) == 1 and not store.is_entry and self._holder in map(place_of, targets)
        return [self._source.add_after(store.statement, [f"{name} = {template.format(name)}"])] if is_named else []

    def arguments(self, call: ast.stmt, store: Store, code: CodeType, names: Names, variables: Variables) -> list[Edit]:
        """The store is in a function that `call` passes the tensors to. This detaches them."""
        if not (isinstance(call, ast.Expr) and isinstance(call.value, ast.Call) and callee(call.value) == code.co_name):
            return []
        passed = _by_parameter(call.value, code)
        own = set(place_of(store.holder)[:1])
        used = {one.id for one in ast.walk(store.value) if isinstance(one, ast.Name)} - own
        is_computed = any(
            isinstance(one, ast.Call)
            or (isinstance(one, ast.Attribute) and not overlap(place_of(one), place_of(store.holder)))
            for one in ast.walk(store.value)
        )
        rebound = {one.argval for one in dis.get_instructions(code) if one.opname.startswith("STORE_FAST")}
        if is_computed or not used <= set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - rebound:
            return []
        values = [passed[name] for name in used & passed.keys() if not isinstance(passed[name], ast.Constant)]
        nodes = {one: variables.node(one.id) for one in values if isinstance(one, ast.Name)}
        tensors = [one for one, node in nodes.items() if node is not None and Trait.NEEDS_GRAD in names.traits(node)]
        is_sure = len(values) == 1 and isinstance(store.value, ast.Name) and not nodes
        if self._flow.reaches_gradient([self._holder], self._readers):
            return []
        return [self._source.wrap(one, _DETACH) for one in (values if is_sure else tensors)]


def _is_same(first: Place, second: Place) -> bool:
    return len(first) == len(second) and overlap(first, second)


def _is_arithmetic(store: Store) -> bool:
    """Whether the old value is only an operand, so that a number would do."""
    pending, own = [store.value], place_of(store.holder)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.BinOp):
            pending += (node.left, node.right)
        elif place_of(node) != own and any(overlap(place_of(one), own) for one in ast.walk(node)):
            return False
    return isinstance(store.value, ast.BinOp)


def _by_parameter(call: ast.Call, code: CodeType) -> dict[str, ast.expr]:
    if any(isinstance(one, ast.Starred) for one in call.args):
        return {}
    parameters = code.co_varnames[: code.co_argcount]
    is_method = isinstance(call.func, ast.Attribute) and parameters[:1] in (("self",), ("cls",))
    named = {one.arg: one.value for one in call.keywords if one.arg}
    return dict(zip(parameters[is_method:], call.args, strict=False)) | named
