"""Evidence that a tensor or an array is not changed after it is stored. Its lighter form would miss the change."""

import ast
import sys
from types import BuiltinFunctionType, FunctionType, MethodType

from leakmagic.features.fixes import operations
from leakmagic.features.fixes.aliases import Aliases
from leakmagic.features.fixes.flow import Flow, Position
from leakmagic.features.fixes.program import MISSING, Definition, Program, ScopedName, users_call, users_function
from leakmagic.features.fixes.syntax import LOOPS, UnprovenError, access_path, callee, only_computes
from leakmagic.runtime.classes import class_module

_READING = operations.DESCRIPTIONS | operations.TO_PYTHON | operations.COMPUTING
_READING_FUNCTIONS = operations.TO_NUMBERS | operations.COMPUTING_FUNCTIONS | {operations.PRINT}


class OriginalFlow(Flow):
    """Follows the variables that share the memory of what is stored, and allows nothing that writes to it later.

    A detached tensor shares that memory. So unless the edit makes a copy, only the tensor object must stay as it is.
    """

    def __init__(self, program: Program, aliases: Aliases, store: ast.stmt, *, is_copied: bool) -> None:
        super().__init__(program, aliases)
        self._store, self._is_copied = store, is_copied
        self._traced: set[ScopedName] = set()

    def trace_back(self, value: ast.AST | None) -> bool:
        """Follow each variable that the value comes through. Return whether it is known to start as new memory."""
        match value:
            case ast.Name():
                variable = self._program.variable(value)
                if variable in self._traced:
                    return True
                self._traced.add(variable)
                self.follow_variable(variable, Position())
                bindings = self._program.bindings(variable)
                plain = [node for node in bindings if not isinstance(self._program.parent(node), ast.AugAssign)]
                return {self.trace_back(self._program.assigned(node)) for node in plain} == {True}
            case ast.BinOp():
                return True
            case ast.Attribute(_, "grad") if self._is_copied:
                raise UnprovenError("any later backward pass adds to a gradient in place")
            case ast.Call(_, [base]) if self._program.calls(value, operations.VIEWING_FUNCTIONS):
                return self.trace_back(base)
            case ast.Call(function) if self._program.library_names(value) or not isinstance(function, ast.Attribute):
                return self._program.calls(value, operations.COMPUTING_FUNCTIONS) and only_computes(value)
            case ast.Call(ast.Attribute(_, name)) if name in operations.COMPUTING:
                return only_computes(value)
            case ast.Call(ast.Attribute(base, name)) | ast.Attribute(base, name) if name in operations.VIEWING:
                return self._is_copied and self.trace_back(base)
            case ast.Attribute() | ast.Subscript() if (path := access_path(value)) and path[-1]:
                root = next(node for node in ast.walk(value) if isinstance(node, ast.Name) and node.id == path[0])
                self.follow_variable(self._program.variable(root), Position(path[1:]))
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
            program = self._program
            is_method = isinstance(node.func, ast.Attribute) and program.value(node.func) is MISSING
            is_reading = program.calls(node, _READING_FUNCTIONS) or (is_method and callee(node) in _READING)
            has_one_argument = len(node.args) < 2 or operations.PRINT in program.library_names(node)
            return not (is_reading and has_one_argument and only_computes(node))
        is_set = isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store)
        return is_set or isinstance(node, ast.AugAssign | ast.With | ast.For)

    def _use(self, node: ast.AST, held: Position) -> None:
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

    def _follow_view(self, view: ast.AST, held: Position) -> None:
        if self._is_copied:
            self.follow(view, held)

    def _attribute(self, attribute: ast.Attribute, name: str, held: Position) -> None:
        call = self._program.parent(attribute)
        result = call if isinstance(call, ast.Call) and call.func is attribute else attribute
        if isinstance(result, ast.Call) and not only_computes(result):
            raise self._unknown(attribute)
        if name in operations.UPDATING:
            self._update(attribute.value, held)
            self.follow(result, held)
        elif name in (*operations.VIEWING, "data", "numpy"):
            self._follow_view(result, held)
        elif name not in _READING | operations.OF_THE_GRAPH and (self._is_copied or name.endswith("_")):
            raise self._unknown(attribute)

    def _pass(self, call: ast.Call, node: ast.AST, held: Position) -> None:
        program = self._program
        # numpy takes the array to write to as a later argument.
        is_read = only_computes(call) and (
            node in call.args[:1] or not operations.is_numpys(program.library_names(call))
        )
        if is_read and program.calls(call, _READING_FUNCTIONS | operations.DIFFERENTIATING):
            return
        is_viewing = program.calls(call, operations.VIEWING_FUNCTIONS) or program.is_plain_layer(call.func)
        if is_read and (is_viewing or _is_scaling(program.value(call.func))):
            self._follow_view(call, Position(receiver=held.receiver))
        elif method := users_call(program.value(call.func)):
            self._enter(call, node, method, held, is_method=True)
        elif self._is_copied or callee(call).endswith("_") or not self._is_for_tensors(call):
            raise self._unknown(call)

    def _is_for_tensors(self, call: ast.Call) -> bool:
        """Return whether the call goes to a model or a library. Python's own may tell copies apart, as `id` does."""
        function = self._program.value(call.func)
        function = function.__func__ if type(function) is MethodType else function
        has_module = type(function) is FunctionType or type(function) is BuiltinFunctionType
        module = function.__module__ if has_module else class_module(type(function))
        is_pythons = type(module) is not str or module.partition(".")[0] in sys.stdlib_module_names
        return not is_pythons or (function is MISSING and isinstance(call.func, ast.Attribute))

    def _update(self, target: ast.AST, held: Position) -> None:
        """Allow a write only between the statement that makes the variable anew and the store."""
        if self._is_copied and not (isinstance(target, ast.Name) and self._is_before_store(target)):
            raise self._unknown(target)

    def _is_before_store(self, name: ast.Name) -> bool:
        program = self._program
        ways = [[statement, *program.ancestors(statement)] for statement in (program.statement(name), self._store)]
        for binding in program.bindings(program.variable(name)):
            value, made = program.assigned(binding), program.statement(binding)
            is_new = isinstance(value, ast.Call | ast.BinOp) and callee(value) not in operations.VIEWING
            if is_new and made in program.cell.statements:
                block = program.cell.block(made)
                places = [at for way in ways for at, statement in enumerate(block) if statement in way]
                if len(places) == 2 and block.index(made) < places[0] < places[1]:
                    return True
        return False


def _is_scaling(function: object) -> bool:
    """Return whether it is a `GradScaler`'s `scale`, which multiplies a loss or returns it."""
    own = function.__func__ if type(function) is MethodType else None
    return type(own) is FunctionType and own.__qualname__ == "GradScaler.scale" and not users_function(own)
