"""Evidence that a stored value is a tensor or an array in every branch, and so has the method that an edit calls."""

import ast

from leakmagic.features.fixes import operations
from leakmagic.features.fixes.program import Definition, Program, ScopedName, users_call
from leakmagic.features.fixes.syntax import UnprovenError


def check_is_always_tensor(program: Program, value: ast.AST, store: ast.stmt, seen: set[ScopedName]) -> None:
    """Raise if some branch could give another kind of value than the runs did, such as None for a batch to skip."""
    match value:
        case ast.IfExp() | ast.BoolOp() | ast.List() | ast.Tuple() | ast.Dict():
            raise UnprovenError("the value is one of several")
        case ast.Subscript(container, key) if not isinstance(key, ast.Constant):
            check_is_always_tensor(program, container, store, seen)
        case ast.BinOp(left, _, right):
            check_is_always_tensor(program, left, store, seen)
            check_is_always_tensor(program, right, store, seen)
        case ast.Name() if (variable := program.variable(value)) not in seen:
            seen.add(variable)
            for binding in program.bindings(variable):
                _check_binding(program, binding, store, seen)
        case ast.Call() if any(name.startswith("builtins.") for name in program.library_names(value)):
            if not program.calls(value, operations.TO_NUMBERS):
                raise UnprovenError("it may be a plain number, as the `sum` of nothing is")
        case ast.Call(function) if called := users_call(program.value(function)):
            for definition in program.definitions(called):
                _check_result(program, definition, seen)


def _check_binding(program: Program, binding: ast.AST, store: ast.stmt, seen: set[ScopedName]) -> None:
    parent, value = program.parent(binding), program.assigned(binding)
    if isinstance(binding, ast.arg) or isinstance(parent, ast.AugAssign):
        return
    if isinstance(parent, ast.For) and isinstance(parent.iter, ast.List | ast.Tuple):
        raise UnprovenError("the value is one of several")
    around = set(program.ancestors(store))
    optional = (outer for outer in program.ancestors(program.statement(binding)) if outer not in around)
    if not all(isinstance(outer, ast.With) for outer in optional):
        raise UnprovenError("the value depends on a condition")
    if value:
        check_is_always_tensor(program, value, store, seen)


def _check_result(program: Program, definition: Definition, seen: set[ScopedName]) -> None:
    returns = [node for node in ast.walk(definition) if isinstance(node, ast.Return)]
    if isinstance(definition, ast.Lambda):
        check_is_always_tensor(program, definition.body, program.statement(definition), seen)
    elif len(returns) == 1 and returns[0] is definition.body[-1] and (result := returns[0].value):
        for part in result.elts if isinstance(result, ast.Tuple) else [result]:
            check_is_always_tensor(program, part, returns[0], seen)
    else:
        raise UnprovenError("the value depends on a condition")
