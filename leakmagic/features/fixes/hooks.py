"""Recognises the hooks that can be removed at the end of a run, since the next run's hook redoes all that they do."""

import ast

from leakmagic.features.fixes import operations
from leakmagic.features.fixes.program import Definition, Program, parameters, users_function
from leakmagic.features.fixes.syntax import callee, only_computes

_READING = operations.COMPUTING | operations.VIEWING | operations.TO_PYTHON | operations.DESCRIPTIONS


def only_overwrites(program: Program, hook: ast.expr) -> bool:
    """Return whether the hook only puts what it is given under fixed keys of a dict.

    Any other hook does something once more for each copy of it: it prints, counts, appends or changes a result.
    """
    constants: list[str] = []
    if isinstance(hook, ast.Call) and all(isinstance(argument, ast.Constant) for argument in hook.args):
        match _definition(program, hook.func):
            case ast.FunctionDef(body=[ast.FunctionDef(name) as inner, ast.Return(ast.Name(result))]) as maker:
                is_plain = name == result and not (inner.decorator_list or hook.keywords)
                definition: Definition | None = inner if is_plain else None
                constants = parameters(maker)[: len(hook.args)]
            case _:
                return False
    else:
        definition = _definition(program, hook)
    if definition is None:
        return False
    given = parameters(definition)[: len(parameters(definition)) - len(definition.args.defaults)]
    body = [ast.Expr(definition.body)] if isinstance(definition, ast.Lambda) else definition.body
    return all(_overwrites(program, statement, given, constants) for statement in body)


def _definition(program: Program, function: ast.expr) -> Definition | None:
    if isinstance(function, ast.Lambda):
        return function
    own = users_function(value := program.value(function))
    found = program.definitions(own) if own and own is value else []
    return found[0] if len(found) == 1 else None


def _overwrites(program: Program, statement: ast.stmt, given: list[str], constants: list[str]) -> bool:
    keys: list[ast.expr] = []
    match statement:
        case ast.Pass() | ast.Expr(ast.Constant(None)):
            return True
        case ast.Assign([ast.Subscript(table, key)], value) | ast.Expr(
            ast.Call(ast.Attribute(table, "__setitem__"), [key, value])
        ):
            keys, values = [key], [value]
        case ast.Expr(ast.Call(ast.Attribute(table, "update"), [], named)) if all(keyword.arg for keyword in named):
            values = [keyword.value for keyword in named]
        case _:
            return False
    are_fixed = all(isinstance(key, ast.Constant) or getattr(key, "id", "") in constants for key in keys)
    is_dict = isinstance(table, ast.Name) and type(program.present_value(table)) is dict
    return are_fixed and is_dict and all(_reads(node, given) for value in values for node in ast.walk(value))


def _reads(node: ast.AST, given: list[str]) -> bool:
    match node:
        case ast.Name(name):
            return name in given
        case ast.Call():
            return isinstance(node.func, ast.Attribute) and callee(node) in _READING and only_computes(node)
        case ast.Attribute(_, name):
            return name in _READING
    return isinstance(node, ast.Constant | ast.Subscript | ast.Slice | ast.Tuple | ast.keyword | ast.Load)
