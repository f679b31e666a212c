"""Makes each iteration of one of a cell's loops call us."""

import ast
import copy
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from leakmagic.libraries import hidden_from_compilers
from leakmagic.steps.constant import Constant
from leakmagic.steps.loop_choice import Function, Loop

# A constant that we swap for a live object once compiled, so that no name of ours enters the user's namespace.
_MARKER = "leakmagic: the start of an iteration"


class StopCell(BaseException):
    """Ends the cell as `break` would end all its loops. `except Exception` lets it through."""


class Ticker(Constant):
    """The constant that each iteration calls."""

    def __new__(cls, tick: Callable[[], object]) -> "Ticker":
        return super().__new__(cls)

    def __init__(self, tick: Callable[[], object]) -> None:
        self._tick = tick
        self.lower = hidden_from_compilers(self._tick_at_home)
        """What the loop calls. In code that was marshalled this constant is `bytes`, which have such a method."""
        self._home = os.getpid(), threading.get_ident()
        self._is_ticking = False
        self._functions: weakref.WeakSet[FunctionType] = weakref.WeakSet()
        self.plain: dict[tuple[str, int], CodeType] = {}
        """The code of the cell's functions with no ticks, by name and first line."""

    def _tick_at_home(self) -> None:
        """A function's loop may also run in a worker, or for a watch. Those iterations are no runs."""
        if not self._is_ticking and self._home == (os.getpid(), threading.get_ident()):
            try:
                self._is_ticking = True
                self._tick()
            finally:
                self._is_ticking = False

    def note(self, function: FunctionType) -> FunctionType:
        """Decorates each function that has the loop inside it."""
        self._functions.add(function)
        return function

    def close(self) -> None:
        """The collector does not look into code, so it could never free a cycle through this constant."""
        self.lower = self._tick = int
        for function in list(self._functions):
            code = function.__code__
            function.__code__ = self.plain.get((code.co_name, code.co_firstlineno), code)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ticker, (int,)


def _expression(source: str, at: ast.stmt) -> ast.expr:
    expression = ast.parse(source, mode="eval").body
    for node in ast.walk(expression):
        ast.copy_location(node, at)
        node.end_lineno, node.end_col_offset = at.lineno, at.col_offset  # type: ignore[attr-defined]
    return expression


def with_ticks(tree: ast.Module, line: int) -> ast.Module:
    tree = copy.deepcopy(tree)
    loop = next(node for node in ast.walk(tree) if isinstance(node, Loop) and node.lineno == line)
    tick = _expression(f"{_MARKER!r}.lower()", loop.body[0])
    loop.body.insert(0, ast.copy_location(ast.Expr(tick), tick))
    for node in ast.walk(tree):
        if isinstance(node, Function) and loop in ast.walk(node):
            node.decorator_list.append(_expression(f"{_MARKER!r}.note", node))
    return tree


def _inside(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield constant
            yield from _inside(constant)


def _bound(value: Any, ticker: Ticker) -> Any:
    if type(value) is CodeType:
        return value.replace(co_consts=tuple(_bound(constant, ticker) for constant in value.co_consts))
    return ticker if type(value) is str and value == _MARKER else value


def bind(code: CodeType, ticker: Ticker, plain: Iterable[CodeType]) -> CodeType:
    """`plain` is the cell with no ticks."""
    ticker.plain = {(inner.co_name, inner.co_firstlineno): inner for part in plain for inner in _inside(part)}
    bound: CodeType = _bound(code, ticker)
    return bound
