"""A cell's source as a tree, and edits of its text that leave all else as it was typed."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

AccessPath = tuple[str | None, ...]
"""A variable and the attributes and keys that follow it. None is a key that is not constant."""
ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
"""Expressions that need no brackets before an attribute or an operator."""
LOOPS = (ast.For, ast.AsyncFor, ast.While)
_COMPOUND = (ast.stmt, ast.excepthandler, ast.match_case)


class UnprovenError(Exception):
    """We lack the evidence that an edit is safe, so none is offered. The message says what was in the way."""


class Edit(NamedTuple):
    """New text for a stretch of the cell. Positions are a line's number and a character's."""

    start: tuple[int, int]
    end: tuple[int, int]
    text: str


class CellSyntax:
    """A cell's tree, and the lines that were typed for it.

    The typed lines differ from the Python source where there is a magic, or a common indent.
    """

    def __init__(self, python: str, typed: Sequence[str] = ()) -> None:
        """Parse the source. Raises SyntaxError."""
        self._python = python.split("\n")
        self._typed, self.tree = typed or self._python, ast.parse(python)
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self.statements = [node for node in ast.walk(self.tree) if isinstance(node, ast.stmt)]

    @property
    def one_indent(self) -> str:
        return "\t" if any(line.startswith("\t") for line in self._typed) else " " * 4

    def parent(self, node: ast.AST) -> ast.AST:
        return self.parents[node]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def block(self, statement: ast.AST) -> list[ast.stmt]:
        """Return the list of statements in which this one stands."""
        lists = (value for _, value in ast.iter_fields(self.parents[statement]) if isinstance(value, list))
        return next(block for block in lists if statement in block)

    def on_line(self, line: int) -> list[ast.stmt]:
        """Return the simple statements that the line is part of."""
        simple = (
            statement
            for statement in self.statements
            if not hasattr(statement, "body") and not isinstance(statement, ast.Match)
        )
        return [statement for statement in simple if statement.lineno <= line <= (statement.end_lineno or 0)]

    def _position(self, line: int, offset: int) -> tuple[int, int]:
        """Return a position in the typed text. Raises UnprovenError in a line that IPython has rewritten."""
        python, typed = self._python[line - 1], self._typed[line - 1]
        if not typed.endswith(python) or typed.removesuffix(python).strip():
            raise UnprovenError("the edit has no place in the text")
        return line, len(typed) - len(python) + len(python.encode()[:offset].decode())

    def span(self, node: ast.expr | ast.stmt) -> tuple[tuple[int, int], tuple[int, int]]:
        end = self._position(node.end_lineno or 0, node.end_col_offset or 0)
        return self._position(node.lineno, node.col_offset), end

    def text(self, node: ast.expr | ast.stmt) -> str:
        (first, start), (last, end) = self.span(node)
        lines = [*self._typed[first - 1 : last - 1], self._typed[last - 1][:end]]
        return "\n".join(lines)[start:]

    def replace(self, node: ast.expr | ast.stmt, text: str) -> Edit:
        return Edit(*self.span(node), text)

    def wrap(self, node: ast.expr, template: str) -> Edit:
        """Return an edit that puts the expression into a template such as `{}.item()`."""
        return self.replace(node, filled(template, node, self.text(node)))

    def _indent(self, statement: ast.stmt) -> str:
        """Return the indent of the statement's block. Raises UnprovenError for a block that is on its header's line."""
        first = self.block(statement)[0]
        typed = self._typed[first.lineno - 1]
        if self._python[first.lineno - 1].encode()[: first.col_offset].strip():
            raise UnprovenError("the edit has no place in the text")
        return typed[: len(typed) - len(typed.lstrip())]

    def add_after(self, statement: ast.stmt, lines: Iterable[str]) -> Edit:
        """Return an edit that adds lines below the statement's last line, so that its comment stays with it."""
        indent, last = self._indent(statement), statement.end_lineno or 0
        if any(sibling.lineno == last < (sibling.end_lineno or 0) for sibling in self.block(statement)):
            raise UnprovenError("the edit has no place in the text")
        end = last, len(self._typed[last - 1])
        return Edit(end, end, "".join(f"\n{indent}{line}" for line in lines))

    def add_before(self, statement: ast.stmt, lines: Iterable[str]) -> Edit:
        """Return an edit that adds lines above the statement. Raises UnprovenError unless that begins its line."""
        indent, start = self._indent(statement), (statement.lineno, 0)
        if self._python[statement.lineno - 1].encode()[: statement.col_offset].strip():
            raise UnprovenError("the edit has no place in the text")
        return Edit(start, start, "".join(f"{indent}{line}\n" for line in lines))


def filled(template: str, node: ast.expr, text: str) -> str:
    """Return the template with the node's source, `text`, filled in."""
    needs_brackets = template.startswith("{}") and not isinstance(node, ATOMS)
    return template.replace("{}", f"({text})" if needs_brackets else text)


def edited(typed: Sequence[str], edits: Iterable[Edit]) -> str | None:
    """Return the edited cell without its first line, which is the magic's. Return None if two edits overlap."""
    ordered, lines = sorted(dict.fromkeys(edits), key=lambda edit: edit[:2]), list(typed)
    if any(earlier.end > later.start for earlier, later in pairwise(ordered)):
        return None
    for (first, start), (last, end), text in reversed(ordered):
        lines[first - 1 : last] = [lines[first - 1][:start] + text + lines[last - 1][end:]]
    return "\n".join(lines[1:]) + "\n"


def own_nodes(statement: ast.AST) -> Iterator[ast.AST]:
    """Yield the statement and its expressions, without the statements that are nested in it."""
    pending = [statement]
    while pending:
        yield (node := pending.pop())
        pending += (child for child in ast.iter_child_nodes(node) if not isinstance(child, _COMPOUND))


def access_path(node: ast.AST) -> AccessPath:
    """Return the path that an expression spells, or () if it does not start at a variable."""
    steps: list[str | None] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        steps.append(node.attr if isinstance(node, ast.Attribute) else key_of(node.slice))
        node = node.value
    return (node.id, *steps[::-1]) if isinstance(node, ast.Name) else ()


def key_of(node: ast.AST) -> str | None:
    """Return a subscript as a step of an `AccessPath`."""
    return repr(node.value) if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def is_attribute(step: str | None) -> bool:
    return step is not None and step.isidentifier()


def overlap(first: AccessPath, second: AccessPath) -> bool:
    """Return whether one path may lead to the other's object, or into it."""
    pairs = zip(first, second, strict=False)
    return bool(first and second) and all(step == other or None in (step, other) for step, other in pairs)


def callee(call: ast.AST) -> str:
    """Return the last name of what a call calls, or "" for any other node."""
    function = call.func if isinstance(call, ast.Call) else None
    if isinstance(function, ast.Attribute):
        return function.attr
    return function.id if isinstance(function, ast.Name) else ""


def only_computes(call: ast.Call) -> bool:
    """Return whether the call has no argument that could make it write to a tensor, share it, or run other code."""
    if any(keyword.arg in ("out", "inplace", "copy", "key", None) for keyword in call.keywords):
        return False
    return not any(isinstance(argument, ast.Starred) for argument in call.args)
