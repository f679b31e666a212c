"""Whether a cell would compute the same with a lighter form of what it stores. In doubt, it would not."""

import ast
import dis
import re
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType

from leakmagic.explain.mentions import CALLED_UNNAMED, GRADIENT, mentions, nested_codes
from leakmagic.features.fixes.syntax import Place, Source, callee, overlap, own_nodes, place_of
from leakmagic.heap.variables import Function

_WORD = re.compile(r"\w+")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
# What these give has no graph.
_ENDS = ("len", "float", "int", "print", "item", "tolist", "detach", "numpy")
_ARITHMETIC = ("sum", "min", "max", "abs")


def _loads(code: CodeType, name: str, is_attribute: bool) -> bool:
    instructions = (instruction for one in nested_codes(code) for instruction in dis.get_instructions(one))
    loads = (one.opname for one in instructions if one.opname.startswith("LOAD_") and one.argval == name)
    return any(load in (("LOAD_ATTR", "LOAD_METHOD") if is_attribute else _VARIABLE_LOADS) for load in loads)


class Flow:
    """Follows values through a cell's statements, in any order, and through the user's functions by their names."""

    def __init__(self, source: Source, functions: Sequence[Function]) -> None:
        self._source, self._functions = source, [(one, mentions(one.code)) for one in functions]
        own = [one for one in source.statements if isinstance(one, ast.FunctionDef | ast.AsyncFunctionDef)]
        self._uses = [(one.code.co_name, names) for one, names in self._functions]
        self._uses += ((one.name, set(_words(ast.walk(one)))) for one in own)
        self._deriving = self._with_callers(name for name, names in self._uses if any(map(GRADIENT.fullmatch, names)))

    def _with_callers(self, functions: Iterable[str]) -> set[str]:
        found = set(functions)
        while more := {name for name, names in self._uses if name not in found and not found.isdisjoint(names)}:
            found |= more
        return found

    def takes_gradient(self, statement: ast.stmt) -> bool:
        nodes = list(own_nodes(statement))
        if not self._deriving.isdisjoint(CALLED_UNNAMED) and any(isinstance(one, ast.Call) for one in nodes):
            return True
        return any(word in self._deriving or GRADIENT.fullmatch(word) for word in _words(nodes))

    def readers(self, place: Place) -> set[str]:
        """The user's functions that may read it, by its last variable or attribute, and their callers."""
        at, name = max((at, step) for at, step in enumerate(place) if step and (step.isidentifier() or not at))
        codes = (one.code for one, names in self._functions if name in names and (at or one.shares_globals))
        return self._with_callers(code.co_name for code in codes if _loads(code, name, at > 0))

    def reads(self, places: Iterable[Place], nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
        """The expressions that may read one of these places, each as long as it can be."""
        places = list(places)
        for node in nodes:
            if isinstance(node, ast.Constant) and _is_magic(self._source.parent(node)):
                yield from [node] * any((word,) == one[:1] for word in _words([node]) for one in places)
            elif isinstance(getattr(node, "ctx", None), ast.Load) and not self._continues(node):
                yield from [node] * any(overlap(place_of(node), one) for one in places)

    def _continues(self, node: ast.AST) -> bool:
        parent = self._source.parent(node)
        return isinstance(parent, ast.Attribute | ast.Subscript) and parent.value is node

    def _is_ended(self, read: ast.AST) -> bool:
        return any(callee(one) in _ENDS or isinstance(one, ast.JoinedStr) for one in self._source.ancestors(read))

    def reaches_gradient(self, places: Iterable[Place], readers: set[str]) -> bool:
        """Whether something computed from these places may be differentiated, here or by a function that reads them."""
        if not readers.isdisjoint(self._deriving):
            return True
        tainted, pending = {*places, *((name,) for name in readers)}, list(self._source.statements)
        while reached := [one for one in pending if self._is_tainted(one, tainted, readers)]:
            if any(map(self.takes_gradient, reached)):
                return True
            tainted.update(place for one in reached for place in self._written(one))
            pending = [one for one in pending if one not in reached]
        return False

    def _is_tainted(self, statement: ast.stmt, tainted: set[Place], readers: set[str]) -> bool:
        nodes = list(own_nodes(statement))
        calls = (node.func for node in nodes if isinstance(node, ast.Call) and callee(node) in readers)
        return not all(map(self._is_ended, (*self.reads(tainted, nodes), *calls)))

    def _written(self, statement: ast.stmt) -> Iterator[Place]:
        for node in own_nodes(statement):
            if isinstance(getattr(node, "ctx", None), ast.Store):
                yield place_of(node)
            elif isinstance(node, ast.Call) and isinstance(statement, ast.Expr) and statement.value is node:
                yield place_of(node.func)[:-1]
            elif isinstance(node, ast.Return | ast.Yield | ast.YieldFrom):
                yield from ((one.name,) for one in self._source.ancestors(node) if hasattr(one, "name"))

    def suits_numbers(self, read: ast.AST) -> bool:
        """Whether it would do the same with a number in place of a tensor: arithmetic that ends in text."""
        if callee(parent := self._source.parent(read)) and getattr(parent, "func", None) is read:
            return callee(parent) == "clear"
        if isinstance(read, ast.Constant) or (isinstance(read, ast.Attribute) and read.attr in ("shape", "data")):
            return False
        for one in self._source.ancestors(read):
            if isinstance(one, ast.FormattedValue | ast.If | ast.While) or callee(one) in ("print", "len", "float"):
                return True
            is_built_in = isinstance(one, ast.Call) and isinstance(one.func, ast.Name) and callee(one) in _ARITHMETIC
            if not (is_built_in or isinstance(one, ast.BinOp | ast.UnaryOp | ast.Compare)):
                break
        return False

    def may_change_later(self, value: ast.expr, store: ast.stmt) -> bool:
        """Whether the stored tensor may be changed in place after the store, which a copy would miss."""
        aliases = {one.id for one in ast.walk(value) if isinstance(one, ast.Name)}
        pairs = [_as_view(one) for one in self._source.statements]
        while more := {name for pair in pairs if not aliases.isdisjoint(pair) for name in pair} - aliases:
            aliases |= more
        later = (
            one for one in self._source.statements if (one.lineno, one.col_offset) > (store.lineno, store.col_offset)
        )
        return any(not aliases.isdisjoint(place[:1]) for one in later for place in _changed(one))


def _is_magic(node: ast.AST) -> bool:
    return callee(node) in ("run_line_magic", "run_cell_magic")


def _words(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Names and attributes, also in the text of a magic."""
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from _WORD.findall(node.value)


def _as_view(statement: ast.stmt) -> tuple[str, ...]:
    """Of `a = b[0].view(-1)`, both names."""
    match statement:
        case ast.Assign([ast.Name(name)], value):
            while isinstance(value, ast.Attribute | ast.Subscript | ast.Call):
                value = value.func if isinstance(value, ast.Call) else value.value
            return (name, value.id) if isinstance(value, ast.Name) else ()
    return ()


def _changed(statement: ast.stmt) -> Iterator[Place]:
    match statement:
        case ast.AugAssign(target):
            yield place_of(target)
        case ast.Expr(ast.Call(function, arguments) as call) if callee(call) not in ("print", "append", "backward"):
            # A call that is made for its effect.
            yield from map(place_of, arguments)
            yield from [place_of(function)] * (callee(call) in ("sort", "fill"))
    for node in own_nodes(statement):
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield place_of(node)
        elif isinstance(node, ast.Call) and callee(node).endswith("_"):
            yield from map(place_of, (node.func, *node.args[:1]))
        elif isinstance(node, ast.keyword) and node.arg == "out":
            yield place_of(node.value)
