"""Makes each iteration of one of a cell's loops call us."""

import ast
import copy
from collections.abc import Callable, Iterator
from types import CodeType

from IPython.core.error import UsageError

Loop = ast.For | ast.AsyncFor | ast.While
# A constant that we swap for a live object once compiled, so that no name of ours enters the user's namespace.
_MARKER = "leakmagic: the start of an iteration"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class StopCell(BaseException):
    """Ends the cell as `break` would end all its loops. `except Exception` lets it through."""


class Ticker:
    """The constant that each iteration calls."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self.tick = tick

    def close(self) -> None:
        """The collector does not look into code, so it could never free a cycle through this constant."""
        self.tick = lambda: None


def _outside_scopes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _SCOPES):
            yield child
            yield from _outside_scopes(child)


def _loops(tree: ast.AST) -> list[Loop]:
    return [node for node in _outside_scopes(tree) if isinstance(node, Loop)]


def _calls_backward(loop: Loop) -> bool:
    called = (node.func for node in _outside_scopes(loop) if isinstance(node, ast.Call))
    return any(getattr(function, "attr", getattr(function, "id", "")) == "backward" for function in called)


def default_loop(tree: ast.Module) -> int | None:
    """The line of the innermost loop that calls `backward`, else of the one with the most statements of its own."""
    loops = _loops(tree)
    training = [loop for loop in loops if _calls_backward(loop) and not any(map(_calls_backward, _loops(loop)))]
    best = training[0] if training else max(reversed(loops), key=lambda loop: len(loop.body), default=None)
    return best.lineno if best else None


def chosen_loop(tree: ast.Module, line: int | None) -> int:
    starts = [loop.lineno for loop in _loops(tree)]
    if chosen := (line if line in starts else None if line is not None else default_loop(tree)):
        return chosen
    hidden = [node.lineno for node in ast.walk(tree) if isinstance(node, Loop) and node.lineno not in starts]
    if line in hidden or (hidden and not starts):
        raise UsageError("--loop cannot use a loop inside a function or a class: move the loop into the cell itself")
    if not starts:
        raise UsageError("--loop needs a for or while loop, and this cell has none")
    raise UsageError(f"no loop starts on line {line}; loops start on: {', '.join(map(str, starts))}")


def with_ticks(tree: ast.Module, line: int) -> ast.Module:
    tree = copy.deepcopy(tree)
    loop = next(loop for loop in _loops(tree) if loop.lineno == line)
    tick = ast.parse(f"{_MARKER!r}.tick()").body[0]
    for node in ast.walk(tick):
        ast.copy_location(node, loop.body[0])
        node.end_lineno, node.end_col_offset = loop.body[0].lineno, loop.body[0].col_offset  # type: ignore[attr-defined]
    loop.body.insert(0, tick)
    return tree


def bind(code: CodeType, ticker: Ticker) -> CodeType:
    constants = (ticker if type(value) is str and value == _MARKER else value for value in code.co_consts)
    return code.replace(co_consts=tuple(constants))
