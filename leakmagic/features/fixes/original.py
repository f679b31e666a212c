"""Evidence that a tensor or an array is not changed after it is stored. Its lighter form would miss the change."""

import ast
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType

from leakmagic.features.fixes import operations
from leakmagic.features.fixes.aliases import Aliases
from leakmagic.features.fixes.flow import Flow, Held
from leakmagic.features.fixes.program import MISSING, Definition, Program, Variable
from leakmagic.features.fixes.syntax import LOOPS, callee, only_computes
from leakmagic.runtime.classes import class_module

_ONLY_READING = operations.DESCRIPTIONS | operations.TO_PYTHON | operations.COMPUTING | operations.OF_THE_GRAPH
_READING_FUNCTIONS = (
    operations.TO_NUMBERS | operations.COMPUTING_FUNCTIONS | operations.DIFFERENTIATING | {operations.PRINT}
)


class OriginalFlow(Flow):
    """Follows the variables that share the memory of what is stored, and allows nothing that writes to it later.

    A detached tensor shares that memory. So unless the edit makes a copy, only the tensor object must stay as it is.
    """

    def __init__(self, program: Program, aliases: Aliases, store: ast.stmt, *, is_copied: bool) -> None:
        super().__init__(program, aliases)
        self._store, self._is_copied = store, is_copied
        self._traced: set[Variable] = set()

    def trace_back(self, value: ast.AST | None) -> bool:
        """Follow each variable that the value comes through. Return whether it is known to start as new memory."""
        match value:
            case ast.Name():
                variable = self._program.variable(value)
                if variable in self._traced:
                    return True
                self._traced.add(variable)
                self.follow_variable(variable, Held())
                bindings = self._program.bindings(variable)
                plain = [node for node in bindings if not isinstance(self._program.parent(node), ast.AugAssign)]
                return {self.trace_back(self._program.assigned(node)) for node in plain} == {True}
            case ast.BinOp():
                return True
            case ast.Call(function) if self._program.library_names(value) or not isinstance(function, ast.Attribute):
                return self._program.calls(value, operations.COMPUTING_FUNCTIONS) and only_computes(value)
            case ast.Call(ast.Attribute(_, name)) if name in operations.COMPUTING:
                return only_computes(value)
            case ast.Call(ast.Attribute(base, name)) | ast.Attribute(base, name) if name in operations.VIEWING:
                return self._is_copied and self.trace_back(base)
            case ast.Subscript(base):
                return self._is_copied and self.trace_back(base)
        return False

    def is_last_work(self) -> bool:
        """Return whether nothing that could write runs between the store and the snapshot at the run's end."""
        if any(isinstance(outer, (*LOOPS, Definition)) for outer in self._program.ancestors(self._store)):
            return False
        end = self._store.end_lineno or 0, self._store.end_col_offset or 0
        later = (
            node
            for statement in self._program.cell.statements
            if (statement.lineno, statement.col_offset) >= end
            for node in ast.walk(statement)
        )
        return not any(map(self._may_write, later))

    def _may_write(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            is_method = isinstance(node.func, ast.Attribute) and self._program.value(node.func) is MISSING
            is_reading = self._program.calls(node, _READING_FUNCTIONS) or (is_method and callee(node) in _ONLY_READING)
            return not (is_reading and only_computes(node))
        is_set = isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store)
        return is_set or isinstance(node, ast.AugAssign | ast.With | ast.For)

    def _use(self, node: ast.AST, held: Held) -> None:
        parent = self._program.parent(node)
        match parent:
            case ast.Attribute(_, name, ast.Load()):
                self._attribute(parent, name, held)
            case ast.Subscript(tensor, _, ast.Store()) if tensor is node:
                self._update(node, held)
            case ast.Subscript(tensor) if tensor is node:
                self._follow_view(parent, held)
            case ast.BoolOp() | ast.UnaryOp(ast.UAdd()):
                self.follow(parent, held)
            case ast.For(target) | ast.comprehension(target):
                self._assign(target, held)
            case ast.Subscript() | ast.BinOp() | ast.UnaryOp() | ast.AugAssign() | ast.FormattedValue() | ast.Expr():
                pass
            case ast.Compare() | ast.If() | ast.While() | ast.IfExp() | ast.Assert():
                pass
            case _:
                raise self._unknown(node)

    def _follow_view(self, view: ast.AST, held: Held) -> None:
        if self._is_copied:
            self.follow(view, held)

    def _attribute(self, attribute: ast.Attribute, name: str, held: Held) -> None:
        call = self._program.parent(attribute)
        result = call if isinstance(call, ast.Call) and call.func is attribute else attribute
        if isinstance(result, ast.Call) and not only_computes(result):
            raise self._unknown(attribute)
        if name in operations.UPDATING:
            self._update(attribute.value, held)
            self.follow(result, held)
        elif name in (*operations.VIEWING, "data", "numpy"):
            self._follow_view(result, held)
        elif name not in _ONLY_READING and (self._is_copied or name.endswith("_")):
            raise self._unknown(attribute)

    def _pass(self, call: ast.Call, held: Held) -> None:
        if only_computes(call) and self._program.calls(call, _READING_FUNCTIONS):
            return
        is_viewing = self._program.calls(call, operations.VIEWING_FUNCTIONS) or self._program.is_plain_layer(call.func)
        if only_computes(call) and is_viewing:
            self._follow_view(call, Held(receiver=held.receiver))
        elif self._is_copied or callee(call).endswith("_") or not self._is_for_tensors(call):
            raise self._unknown(call)

    def _is_for_tensors(self, call: ast.Call) -> bool:
        """Return whether the call goes to a model or a library. Python's own may tell copies apart, as `id` does."""
        function = self._program.value(call.func)
        function = function.__func__ if type(function) is MethodType else function
        module = function.__module__ if type(function) is FunctionType else class_module(type(function))
        is_pythons = type(module) is str and module.partition(".")[0] in sys.stdlib_module_names
        return not is_pythons or (function is MISSING and isinstance(call.func, ast.Attribute))

    def _update(self, target: ast.AST, held: Held) -> None:
        """Allow a write only between the statement that makes the variable anew and the store."""
        if self._is_copied and not (isinstance(target, ast.Name) and self._is_before_store(target)):
            raise self._unknown(target)

    def _is_before_store(self, name: ast.Name) -> bool:
        program, write = self._program, self._program.statement(name)
        for binding in program.bindings(program.variable(name)):
            value = program.assigned(binding)
            if isinstance(value, ast.Call | ast.BinOp) and callee(value) not in operations.VIEWING:
                for made, written, stored in self._positions(program.statement(binding), write, self._store):
                    if made < written < stored:
                        return True
        return False

    def _positions(self, first: ast.stmt, *others: ast.stmt) -> Iterator[list[int]]:
        """Yield where the statements lie in the block that has the first, if all of them lie in it."""
        if first in self._program.cell.statements:
            block = self._program.cell.block(first)
            ways = [[statement, *self._program.ancestors(statement)] for statement in (first, *others)]
            found = [at for way in ways for at, statement in enumerate(block) if statement in way]
            if len(found) == len(ways):
                yield found
