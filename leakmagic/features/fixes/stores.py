"""Recognises the statement that stores something, and the parts of what it stores."""

import ast
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from leakmagic.features.fixes.syntax import AccessPath, CellSyntax, access_path, filled, overlap
from leakmagic.heap.links import Step, Via

_ADDS = ("append", "appendleft", "add", "insert", "setdefault")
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
