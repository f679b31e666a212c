"""Follows a value to every place that the user's code could take it, and allows only uses that are known to be safe."""

import ast
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from leakmagic.features.fixes import operations
from leakmagic.features.fixes.aliases import Aliases
from leakmagic.features.fixes.program import Definition, Program, ScopedName, parameters, users_function
from leakmagic.features.fixes.syntax import AccessPath, UnprovenError, access_path, callee, is_attribute, key_of
from leakmagic.runtime.classes import is_a, members, mro
from leakmagic.runtime.origin import is_library, is_users_class

ADDS = ("append", "appendleft", "insert")
"""Methods whose last argument becomes an entry."""
_MERGES = ("extend", "update")
_DEEPEST = 8


class Position(NamedTuple):
    """Where the value that is followed lies in the value of an expression."""

    steps: AccessPath = ()
    """The attributes and keys that lead to it. With none, the expression is the value."""
    is_scalar: bool = False
    private: int = 0
    """How many objects on that way are written to, so that they must not be replaced by ones that others share."""
    receiver: AccessPath = ()
    """What `self` stands for, in a method."""

    def inside(self, *steps: str | None) -> "Position":
        return self._replace(steps=(*steps, *self.steps), private=0)

    def entered(self, count: int = 1) -> "Position":
        return self._replace(steps=self.steps[count:], private=max(0, self.private - count))


class Flow:
    """Follows a value through variables, containers and the user's functions, in all branches and in any order.

    Its methods raise `UnprovenError` at a use that is not known to be safe. This class allows no use of the value
    itself, which suits an edit that stores something else in its place. A subclass allows more.
    """

    def __init__(self, program: Program, aliases: Aliases) -> None:
        self._program, self._aliases = program, aliases
        self._seen: set[tuple[ScopedName, Position]] = set()

    def _use(self, node: ast.AST, held: Position) -> None:
        """Check what is done with the value itself, which `node` gives."""
        raise self._unknown(node)

    def _pass(self, call: ast.Call, node: ast.AST, held: Position) -> None:
        """Check a call of something other than the user's functions, which gets the value or a container of it."""
        raise self._unknown(call)

    def _update(self, target: ast.AST, held: Position) -> None:
        """Check a statement such as `value += 1`."""
        raise self._unknown(target)

    def _unknown(self, node: ast.AST) -> UnprovenError:
        return UnprovenError(f"it is used in {ast.unparse(self._program.statement(node))}")

    def follow(self, node: ast.AST, held: Position) -> None:
        """Follow the value of an expression."""
        parent = self._program.parent(node)
        match parent:
            case ast.Assign(targets):
                for target in targets:
                    self._assign(target, held)
            case ast.AnnAssign(target):
                self._assign(target, held)
            case ast.NamedExpr(target):
                self._assign(target, held)
                self.follow(parent, held)
            case ast.List() | ast.Tuple() | ast.ListComp() | ast.GeneratorExp():
                self.follow(parent, held.inside(None))
            case ast.Dict(keys, values) if node in values and (key := keys[values.index(node)]):
                self.follow(parent, held.inside(key_of(key)))
            case ast.IfExp(test) if node is not test:
                self.follow(parent, held)
            case ast.Call(function) if node is not function:
                self._argument(parent, node, held)
            case ast.keyword(name) if name and isinstance(call := self._program.parent(parent), ast.Call):
                self._argument(call, node, held)
            case ast.Expr() if parent is not self._program.cell.tree.body[-1]:
                pass
            case _ if held.steps:
                self._container(node, held)
            case _:
                self._use(node, held)

    def follow_variable(self, variable: ScopedName, held: Position) -> None:
        """Follow every use of a variable."""
        if len(held.steps) > _DEEPEST:
            raise UnprovenError("it is nested too deeply")
        held = held if variable.scope else held._replace(receiver=())
        if (variable, held) not in self._seen:
            self._seen.add((variable, held))
            for node in self._program.occurrences(variable):
                if isinstance(node, ast.Name):
                    self._access(node, held)

    def _access(self, node: ast.Name | ast.Attribute | ast.Subscript, held: Position) -> None:
        """Check a read or a write of a place that leads to the value."""
        if isinstance(node.ctx, ast.Load):
            self.follow(node, held)
        elif isinstance(statement := self._program.parent(node), ast.AugAssign):
            if held.steps:
                self._check_is_new([statement.value], held.private - 1)
            else:
                self._update(node, held)
        elif isinstance(node.ctx, ast.Store) and not self._is_in_constructor(node):
            self._check_is_new([self._program.assigned(node)], held.private)

    # Where it is put

    def _assign(self, target: ast.AST, held: Position) -> None:
        match target:
            case ast.Name():
                self.follow_variable(self._program.variable(target), held._replace(private=0))
            case ast.Tuple(parts) | ast.List(parts) if not is_attribute(held.steps[0] if held.steps else None):
                for part in parts:
                    self._assign(part, held.entered())
            case ast.Attribute(owner, name):
                self.store_into(owner, held.inside(name))
            case ast.Subscript(container, key):
                self.store_into(container, held.inside(key_of(key)))
            case _:
                raise self._unknown(target)

    def store_into(self, holder: ast.AST, held: Position) -> None:
        """Follow every way to an object that is written to. `held` says where the value then lies in that object."""
        path, root = access_path(holder), holder
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if not isinstance(root, ast.Name):
            raise self._unknown(holder)
        variable = self._program.variable(root)
        if held.receiver and isinstance(variable.scope, Definition) and parameters(variable.scope)[:1] == [root.id]:
            path, variable = (*held.receiver, *path[1:]), ScopedName(held.receiver[0] or "")
        if not all(isinstance(binding, ast.Name) for binding in self._program.bindings(variable)):
            raise UnprovenError(f"{variable.name} may be any object")
        held = Position((*path[1:], *held.steps), held.is_scalar, len(path))
        self.follow_variable(variable, held)
        if variable.scope:  # its bindings have shown that the function makes it
            return
        sharing = self._aliases.of_path(path, next(iter(held.entered(len(path) - 1).steps), None))
        for name, depth in sharing.variables:
            self.follow_variable(ScopedName(name), held.entered(depth))
        for cls, depth in sharing.classes:
            for method in self._methods(cls):
                own = held.entered(depth)._replace(receiver=path[: depth + 1])
                self.follow_variable(ScopedName(parameters(method)[0], method), own)

    def _methods(self, cls: type) -> Iterator[Definition]:
        """Yield all the code that gets an instance of the user's class as its first argument."""
        for name, member in [pair for base in mro(cls) if is_users_class(base) for pair in members(base).items()]:
            is_special = name.startswith("__")
            for function in (member.fget, member.fset, member.fdel) if type(member) is property else (member,):
                if type(function) is not FunctionType:
                    if not (is_special or _is_passive(function)):
                        raise UnprovenError(f"{name} is no plain method")
                elif name in ("__setattr__", "__getattribute__", "__getattr__"):
                    raise UnprovenError(f"the class has {name}")
                elif not (is_special and is_library(function.__code__.co_filename)):  # as a dataclass generates
                    (method, *others) = self._program.definitions(function)
                    if others or not parameters(method):
                        raise UnprovenError(f"{name} is no plain method")
                    yield method

    def _is_in_constructor(self, node: ast.AST) -> bool:
        """Return whether the node is in an `__init__`. The snapshot shows whether what that assigned is shared."""
        is_attribute_set = isinstance(node, ast.Attribute)
        return is_attribute_set and any(
            getattr(outer, "name", "") == "__init__" for outer in self._program.ancestors(node)
        )

    def _check_is_new(self, values: list[Any], depth: int) -> None:
        """Raise unless these expressions make objects that nothing else has, down to that depth."""
        for value in values if depth > 0 else ():
            match value:
                case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
                    continue
                case ast.List(parts) | ast.Tuple(parts) | ast.Dict(_, parts):
                    self._check_is_new(parts, depth - 1)
                case ast.ListComp(part) | ast.DictComp(_, part):
                    self._check_is_new([part], depth - 1)
                case ast.BinOp() if depth == 1:
                    continue
                case ast.Call(ast.Attribute(_, "detach")) if depth == 1:  # it has a graph of its own
                    continue
                case ast.Call() if self._program.calls(value, operations.COMPUTING_FUNCTIONS):
                    continue
                case ast.Call(_, arguments, keywords) if self._program.calls(value, operations.NEW_CONTAINERS):
                    given = [part for part in arguments if not isinstance(part, ast.Name) or part.id != "list"]
                    self._check_is_new([*given, *(keyword.value for keyword in keywords)], depth - 1)
                case _:
                    raise UnprovenError("the holder may be replaced by an object that is shared")

    # Calls

    def _argument(self, call: ast.Call, node: ast.AST, held: Position) -> None:
        function, keyword = self._program.value(call.func), getattr(self._program.parent(node), "arg", "")
        is_statement, names = isinstance(self._program.parent(call), ast.Expr), self._program.library_names(call)
        if own := users_function(function):
            self._enter(call, node, own, held, is_method=own is not function)
        elif keyword and "builtins.dict" in names:
            self.follow(call, held.inside(repr(keyword)))
        elif isinstance(call.func, ast.Attribute) and is_statement and not names and callee(call) in (*ADDS, *_MERGES):
            if callee(call) in ADDS and node in call.args[-1:]:
                self.store_into(call.func.value, held.inside(None))
            elif callee(call) in _MERGES and (keyword or held.steps):
                self.store_into(call.func.value, held.inside(repr(keyword)) if keyword else held)
            else:
                raise self._unknown(call)
        elif any(map(is_attribute, held.steps)):
            raise self._unknown(call)
        elif held.steps and "builtins.len" in names:
            return
        elif held.steps and self._program.calls(call, operations.ITERATING):
            self.follow(call, held._replace(private=0))
        else:
            self._pass(call, node, held)

    def _enter(self, call: ast.Call, node: ast.AST, function: FunctionType, held: Position, is_method: bool) -> None:
        """Follow an argument into the user's function."""
        definition, *others = self._program.definitions(function)
        passed = by_parameter(call, definition, is_method)
        name = next((name for name, argument in passed.items() if argument is node), None)
        if others or name is None:
            raise self._unknown(call)
        receiver = access_path(call.func)[:-1] if is_method and isinstance(call.func, ast.Attribute) else ()
        self.follow_variable(ScopedName(name, definition), held._replace(receiver=receiver))

    # Containers, and the user's objects

    def _container(self, node: ast.AST, held: Position) -> None:
        """Check what is done with something that has the value inside."""
        parent, step = self._program.parent(node), held.steps[0]
        if is_attribute(step):
            if not isinstance(parent, ast.Attribute) or parent.attr.startswith("__"):
                raise self._unknown(node)
            if parent.attr == step:  # `store_into` follows `self` through all of its methods
                self._access(parent, held.entered())
            return
        match parent:
            case ast.Subscript(container, ast.Slice(), ast.Load()) if container is node:
                self.follow(parent, held._replace(private=0))
            case ast.Subscript(container, key) if container is node:
                if None in (step, key_of(key)) or step == key_of(key):
                    self._access(parent, held.entered())
            case ast.Attribute(_, method) if isinstance(call := self._program.parent(parent), ast.Call):
                if call.func is not parent:
                    raise self._unknown(node)
                self._container_method(call, method, held)
            case ast.For(target, iterable) | ast.comprehension(target, iterable) if iterable is node:
                self._assign(target, held.entered())
            case ast.AugAssign(target, ast.Add()):
                self.store_into(target, held)
            case ast.BinOp(op=ast.Add()) | ast.BoolOp():
                self.follow(parent, held._replace(private=0))
            case ast.Compare(_, [ast.In() | ast.NotIn()], [container]) if container is node:
                if not is_a(self._program.value(container), dict):  # a list would compare its entries
                    raise self._unknown(node)
            case ast.If() | ast.While() | ast.IfExp() | ast.Assert(msg=None) | ast.UnaryOp(ast.Not()):
                pass
            case _:
                raise self._unknown(node)

    def _container_method(self, call: ast.Call, method: str, held: Position) -> None:
        if method in ADDS:
            self._check_is_new(call.args[-1:], held.private - 1)
        elif method in _MERGES:
            self._check_is_new([*call.args, *call.keywords], held.private if held.private > 1 else 0)
        elif method in ("pop", "popleft", "get"):
            self.follow(call, held.entered())
        elif method in ("values", "copy"):
            self.follow(call, held.entered().inside(None))
        elif method == "items":
            self.follow(call, held.entered().inside(None, None))
        elif method not in ("clear", "keys"):
            raise self._unknown(call)


def _is_passive(member: object) -> bool:
    """Return whether a class's member is never given the instance, as a constant or a static method is not."""
    is_descriptor = any("__get__" in members(base) for base in mro(type(member)))
    return not is_descriptor or type(member) is staticmethod or type(member) is classmethod


def by_parameter(call: ast.Call, definition: Definition, is_method: bool) -> dict[str, ast.expr]:
    """Return the call's arguments by the names of the function's parameters."""
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return {}
    positional = parameters(definition)[1:] if is_method else parameters(definition)
    known = [*positional, *(parameter.arg for parameter in definition.args.kwonlyargs)]
    named = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg and keyword.arg in known}
    return dict(zip(positional, call.args, strict=False)) | named
