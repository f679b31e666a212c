"""Which of a cell's loops to take. Calls are followed by name, and nothing is run."""

import ast
import re
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from IPython.core.error import UsageError

from leakmagic.runtime.classes import attributes, is_a, members, mro
from leakmagic.runtime.origin import is_library

Loop = ast.For | ast.AsyncFor | ast.While
Function = ast.FunctionDef | ast.AsyncFunctionDef
_COMPILER = re.compile(r"compile|jit|script", re.IGNORECASE)


def _outside_scopes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, Function | ast.Lambda | ast.ClassDef):
            yield child
            yield from _outside_scopes(child)


def _loops(nodes: Any) -> list[Loop]:
    return sorted((node for node in nodes if isinstance(node, Loop)), key=lambda loop: loop.lineno)


def _last_name(node: ast.expr) -> str:
    return getattr(node, "attr", getattr(node, "id", ""))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


def _reaches_backward(obj: Any, owner: Any, seen: set[int]) -> bool:
    """Return whether a function of the user's, or of `owner`, names `backward`, or names one that does."""
    if id(obj) in seen:
        return False
    seen.add(id(obj))
    if type(obj) is not FunctionType:
        return False
    if _reaches_backward(attributes(obj).get("__wrapped__"), owner, seen):
        return True
    names = set() if is_library(obj.__code__.co_filename) else set(_names_in(obj.__code__))
    named = (callee for name in names for callee in (dict.get(obj.__globals__, name), _attribute(owner, name)))
    return "backward" in names or any(_reaches_backward(definition, owner, seen) for definition in named)


def _attribute(owner: Any, name: str) -> Any:
    tables = [attributes(owner), *map(members, mro(owner if is_a(owner, type) else type(owner)))]
    return next((table[name] for table in tables if name in table), None)


class _Calls:
    """What each part of a cell leads to."""

    def __init__(self, tree: ast.Module, namespace: Mapping[str, Any]) -> None:
        self._tree, self._namespace = tree, namespace
        self._functions = [node for node in ast.walk(tree) if isinstance(node, Function)]
        self._methods = [
            statement for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for statement in node.body
        ]

    def reached_from(self, start: ast.AST) -> list[ast.AST]:
        """The nodes inside it, and inside the cell's functions that it calls, however indirectly."""
        nodes, unseen = list(_outside_scopes(start)), list(self._functions)
        for node in nodes:
            for function in [
                callee for callee in unseen if isinstance(node, ast.Call) and self._may_call(node, callee)
            ]:
                unseen.remove(function)
                nodes += _outside_scopes(function)
        return nodes

    def _may_call(self, call: ast.Call, function: Function) -> bool:
        is_method = isinstance(call.func, ast.Attribute)
        return _last_name(call.func) == function.name and is_method == (function in self._methods)

    def _trains(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return False
        callee, owner = node.func, None
        if _last_name(callee) == "backward":
            return True
        if any(self._may_call(node, definition) for definition in self._functions):  # the cell replaces the earlier one
            return False
        if isinstance(callee, ast.Attribute) and isinstance(callee.value, ast.Name):
            owner = self._namespace.get(callee.value.id)
            return _reaches_backward(_attribute(owner, callee.attr), owner, set())
        return isinstance(callee, ast.Name) and _reaches_backward(self._namespace.get(callee.id), None, set())

    def best(self, loops: list[Loop]) -> int | None:
        """The innermost that leads to `backward`, else the one with the most statements of its own."""
        reached = {loop: self.reached_from(loop) for loop in loops}
        training = [loop for loop in loops if any(map(self._trains, reached[loop]))]
        innermost = [
            loop
            for loop in training
            if not any(candidate in reached[loop] for candidate in training if candidate is not loop)
        ]
        own = [loop for loop in _loops(_outside_scopes(self._tree)) if loop in loops] or loops
        best = next(iter(innermost or training), max(reversed(own), key=lambda loop: len(loop.body), default=None))
        return best.lineno if best else None


def default_loop(tree: ast.Module) -> int | None:
    """The line of the best loop outside the cell's functions."""
    return _Calls(tree, {}).best(_loops(_outside_scopes(tree)))


def chosen_loop(tree: ast.Module, line: int | None, namespace: Mapping[str, Any] | None = None) -> int:
    """`namespace` has the functions that earlier cells defined."""
    compiled = [
        loop
        for node in ast.walk(tree)
        if isinstance(node, Function)
        and any(_COMPILER.search(ast.unparse(decorator)) for decorator in node.decorator_list)
        for loop in _loops(ast.walk(node))
    ]
    loops, calls = [loop for loop in _loops(ast.walk(tree)) if loop not in compiled], _Calls(tree, namespace or {})
    starts = [loop.lineno for loop in loops]
    if line is None:
        called = calls.reached_from(tree)
        line = calls.best([loop for loop in loops if loop in called] or loops)
    if line in starts:
        return line
    if any(line in (None, loop.lineno) for loop in compiled):
        raise UsageError("--loop cannot use a loop inside a compiled function: try --follow")
    if not starts:
        raise UsageError("--loop needs a for or while loop, and this cell has none")
    raise UsageError(f"no loop starts on line {line}; loops start on: {', '.join(map(str, starts))}")


def is_in_function(tree: ast.Module, line: int) -> bool:
    return all(loop.lineno != line for loop in _loops(_outside_scopes(tree)))
