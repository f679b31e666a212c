"""Decides whether a cell would compute the same with a lighter form of what it stores. In doubt, it would not."""

import ast
import dis
import re
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType

from leakmagic.explain.mentions import CALLED_UNNAMED, GRADIENT, mentions, nested_codes
from leakmagic.features.fixes.syntax import AccessPath, CellSyntax, access_path, callee, overlap, own_nodes
from leakmagic.heap.variables import UserFunction

_WORD = re.compile(r"\w+")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
# The results of these calls have no autograd graph.
_GRAPH_ENDS = ("len", "float", "int", "print", "item", "tolist", "detach", "numpy")
_ARITHMETIC = ("sum", "min", "max", "abs")


def _loads(code: CodeType, name: str, is_attribute: bool) -> bool:
    """Return whether the code reads this attribute, or this global or closure variable."""
    instructions = (instruction for nested in nested_codes(code) for instruction in dis.get_instructions(nested))
    loads = (
        instruction.opname
        for instruction in instructions
        if instruction.opname.startswith("LOAD_") and instruction.argval == name
    )
    return any(load in (("LOAD_ATTR", "LOAD_METHOD") if is_attribute else _VARIABLE_LOADS) for load in loads)


class Flow:
    """Follows values through a cell's statements, in any order, and through the user's functions by their names."""

    def __init__(self, source: CellSyntax, functions: Sequence[UserFunction]) -> None:
        self._source, self._functions = source, [(function, mentions(function.code)) for function in functions]
        own = [
            statement
            for statement in source.statements
            if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef)
        ]
        self._uses = [(function.code.co_name, names) for function, names in self._functions]
        self._uses += ((definition.name, set(_words(ast.walk(definition)))) for definition in own)
        self._deriving = self._with_callers(name for name, names in self._uses if any(map(GRADIENT.fullmatch, names)))

    def _with_callers(self, functions: Iterable[str]) -> set[str]:
        """Return the names of these functions, and of all that may call them, however indirectly."""
        found = set(functions)
        while more := {name for name, names in self._uses if name not in found and not found.isdisjoint(names)}:
            found |= more
        return found

    def takes_gradient(self, statement: ast.stmt) -> bool:
        """Return whether the statement may take a gradient, itself or through a function of the user's."""
        nodes = list(own_nodes(statement))
        if not self._deriving.isdisjoint(CALLED_UNNAMED) and any(isinstance(node, ast.Call) for node in nodes):
            return True
        return any(word in self._deriving or GRADIENT.fullmatch(word) for word in _words(nodes))

    def readers(self, path: AccessPath) -> set[str]:
        """Return the user's functions that may read the path's last variable or attribute, and their callers."""
        at, name = max((at, step) for at, step in enumerate(path) if step and (step.isidentifier() or not at))
        codes = (
            function.code for function, names in self._functions if name in names and (at or function.shares_globals)
        )
        return self._with_callers(code.co_name for code in codes if _loads(code, name, at > 0))

    def reads(self, paths: Iterable[AccessPath], nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
        """Yield the expressions among `nodes` that may read one of these paths, each as long as it can be."""
        paths = list(paths)
        for node in nodes:
            if isinstance(node, ast.Constant) and _is_magic(self._source.parent(node)):
                if any((word,) == path[:1] for word in _words([node]) for path in paths):
                    yield node
            elif self._is_whole_read(node) and any(overlap(access_path(node), path) for path in paths):
                yield node

    def _is_whole_read(self, node: ast.AST) -> bool:
        """Return whether the node is read, and no attribute or subscript follows it."""
        if not isinstance(getattr(node, "ctx", None), ast.Load):
            return False
        parent = self._source.parent(node)
        return not (isinstance(parent, ast.Attribute | ast.Subscript) and parent.value is node)

    def _is_ended(self, read: ast.AST) -> bool:
        """Return whether the value that is read passes through something that drops its graph."""
        return any(
            callee(ancestor) in _GRAPH_ENDS or isinstance(ancestor, ast.JoinedStr)
            for ancestor in self._source.ancestors(read)
        )

    def reaches_gradient(self, paths: Iterable[AccessPath], readers: set[str]) -> bool:
        """Return whether a value computed from these paths may be differentiated, in the cell or by a reader."""
        if not readers.isdisjoint(self._deriving):
            return True
        tainted, pending = {*paths, *((name,) for name in readers)}, list(self._source.statements)
        while reached := [statement for statement in pending if self._is_tainted(statement, tainted, readers)]:
            if any(map(self.takes_gradient, reached)):
                return True
            tainted.update(path for statement in reached for path in self._written(statement))
            pending = [statement for statement in pending if statement not in reached]
        return False

    def _is_tainted(self, statement: ast.stmt, tainted: set[AccessPath], readers: set[str]) -> bool:
        """Return whether the statement may use a value that still has the graph of one of the `tainted` paths."""
        nodes = list(own_nodes(statement))
        calls = (node.func for node in nodes if isinstance(node, ast.Call) and callee(node) in readers)
        return not all(map(self._is_ended, (*self.reads(tainted, nodes), *calls)))

    def _written(self, statement: ast.stmt) -> Iterator[AccessPath]:
        """Yield the paths that the statement may give a value to."""
        for node in own_nodes(statement):
            if isinstance(getattr(node, "ctx", None), ast.Store):
                yield access_path(node)
            elif isinstance(node, ast.Call) and isinstance(statement, ast.Expr) and statement.value is node:
                yield access_path(node.func)[:-1]
            elif isinstance(node, ast.Return | ast.Yield | ast.YieldFrom):
                yield from ((ancestor.name,) for ancestor in self._source.ancestors(node) if hasattr(ancestor, "name"))

    def suits_numbers(self, read: ast.AST) -> bool:
        """Return whether a read would do the same with a number in place of a tensor: arithmetic that ends in text."""
        if callee(parent := self._source.parent(read)) and getattr(parent, "func", None) is read:
            return callee(parent) == "clear"
        if isinstance(read, ast.Constant) or (isinstance(read, ast.Attribute) and read.attr in ("shape", "data")):
            return False
        for ancestor in self._source.ancestors(read):
            if isinstance(ancestor, ast.FormattedValue | ast.If | ast.While) or callee(ancestor) in (
                "print",
                "len",
                "float",
            ):
                return True
            is_built_in = (
                isinstance(ancestor, ast.Call)
                and isinstance(ancestor.func, ast.Name)
                and callee(ancestor) in _ARITHMETIC
            )
            if not (is_built_in or isinstance(ancestor, ast.BinOp | ast.UnaryOp | ast.Compare)):
                break
        return False

    def may_change_later(self, value: ast.expr, store: ast.stmt) -> bool:
        """Return whether the stored tensor may be changed in place after the store, which a copy would miss."""
        aliases = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
        pairs = [_as_view(statement) for statement in self._source.statements]
        while more := {name for pair in pairs if not aliases.isdisjoint(pair) for name in pair} - aliases:
            aliases |= more
        later = (
            statement
            for statement in self._source.statements
            if (statement.lineno, statement.col_offset) > (store.lineno, store.col_offset)
        )
        return any(not aliases.isdisjoint(path[:1]) for statement in later for path in _changed(statement))


def _is_magic(node: ast.AST) -> bool:
    return callee(node) in ("run_line_magic", "run_cell_magic")


def _words(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the names and attributes among the nodes, and the words in strings, which may be a magic's code."""
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from _WORD.findall(node.value)


def _as_view(statement: ast.stmt) -> tuple[str, ...]:
    """Return both names of a statement such as `a = b[0].view(-1)`, or () for any other."""
    match statement:
        case ast.Assign([ast.Name(name)], value):
            while isinstance(value, ast.Attribute | ast.Subscript | ast.Call):
                value = value.func if isinstance(value, ast.Call) else value.value
            return (name, value.id) if isinstance(value, ast.Name) else ()
    return ()


def _changed(statement: ast.stmt) -> Iterator[AccessPath]:
    """Yield the paths whose objects the statement may change in place."""
    match statement:
        case ast.AugAssign(target):
            yield access_path(target)
        case ast.Expr(ast.Call(function, arguments) as call) if callee(call) not in ("print", "append", "backward"):
            # A call that is made for its effect.
            yield from map(access_path, arguments)
            if callee(call) in ("sort", "fill"):
                yield access_path(function)
    for node in own_nodes(statement):
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield access_path(node)
        elif isinstance(node, ast.Call) and callee(node).endswith("_"):
            yield from map(access_path, (node.func, *node.args[:1]))
        elif isinstance(node, ast.keyword) and node.arg == "out":
            yield access_path(node.value)
