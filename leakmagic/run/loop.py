"""Makes each iteration of one of a cell's loops call us."""

import ast
import copy
import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType

from IPython.core.error import UsageError

from leakmagic.heap import pytorch
from leakmagic.measure import process

Loop = ast.For | ast.AsyncFor | ast.While
# A constant that we swap for a live object once compiled, so that no name of ours enters the user's namespace.
_MARKER = "leakmagic: the start of an iteration"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_NOTABLE_CLIMB = 1_000_000
_BYTES_PER_BLOCK = 48


class StopCell(BaseException):
    """Ends the cell as `break` would end all its loops. `except Exception` lets it through."""


class Ticker:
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


class ClimbMeter:
    """Sees memory climb inside a loop, at next to no cost: it reads counters at iterations 1, 2, 4, 8 and so on."""

    def __init__(self) -> None:
        self._iteration = 0
        self._levels: list[int] = []

    def tick(self) -> None:
        self._iteration += 1
        if self._iteration == 1 << len(self._levels):
            torch = pytorch.loaded()
            on_devices = sum(torch.allocated([]).values()) if torch else 0
            self._levels.append(process.rough_native_bytes() + _BYTES_PER_BLOCK * sys.getallocatedblocks() + on_devices)

    def climb(self) -> int:
        """Bytes, or 0. Steady growth doubles with the iterations, and first-use costs do not."""
        rises = [after - before for before, after in pairwise(self._levels)]
        triples = zip(rises, rises[1:], rises[2:], strict=False)
        steady = [a + b + c for a, b, c in triples if 0 < 1.5 * a < b < 2.5 * a and 1.5 * b < c < 2.5 * b]
        return max(steady) if steady and max(steady) >= _NOTABLE_CLIMB else 0
