"""All the user's code that a run could reach, whether it ran or not, and what its names stand for now."""

import ast
import builtins
import dis
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from leakmagic.explain.mentions import mentions, nested_codes
from leakmagic.features.fixes.syntax import CellSyntax, UnprovenError, callee
from leakmagic.heap.kinds import Family
from leakmagic.heap.snapshot import Snapshot
from leakmagic.runtime.classes import attributes, class_module, is_a, members, mro
from leakmagic.runtime.origin import is_library, is_our_code
from leakmagic.steps.target import Target

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
MISSING = object()
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_NAMED_MODULES = (
    *("builtins", "collections", "os", "tempfile", "numpy", "numpy.random"),
    *("torch", "torch.autograd", "torch.nn.functional", "matplotlib.pyplot"),
)
# Through these, code can reach a variable without naming it.
_REFLECTIVE_NAMES = frozenset({"globals", "eval", "exec", "Out", "_oh"})
_REFLECTIVE_ATTRIBUTES = frozenset({"__globals__", "f_globals", "f_locals", "user_ns", "user_global_ns", "run_cell"})
_MAGICS = ("run_line_magic", "run_cell_magic", "system", "getoutput")
_WORD = re.compile(r"\w+")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class ScopedName(NamedTuple):
    """A name, with the function or comprehension that it is local to."""

    name: str
    scope: ast.AST | None = None


def entry(table: Any, name: str) -> Any:
    """Return a dict's value for a name, or `MISSING`. No key of the user's is compared."""
    return next((value for key, value in list(dict.items(table)) if type(key) is str and key == name), MISSING)


def class_member(cls: type, name: str) -> Any:
    return next((members(base)[name] for base in mro(cls) if name in members(base)), MISSING)


def users_function(obj: object) -> FunctionType | None:
    """Return the function that the user wrote, if the object is one or is a method that has one."""
    function = obj.__func__ if type(obj) is MethodType else obj
    return function if type(function) is FunctionType and not is_library(function.__code__.co_filename) else None


def users_call(obj: object) -> FunctionType | None:
    """Return the user's code that a call of the object runs: its own, its `__call__`, or a module's `forward`."""
    found = (obj, class_member(type(obj), "__call__"), class_member(type(obj), "forward"))
    return next(filter(None, map(users_function, found)), None)


def parameters(definition: Definition) -> list[str]:
    """Return the names of the parameters that take an argument by position."""
    return [parameter.arg for parameter in (*definition.args.posonlyargs, *definition.args.args)]


class Program:
    """The cell and the user's functions in one snapshot. Its methods raise `UnprovenError` where they cannot tell."""

    def __init__(self, cell: CellSyntax, target: Target, snapshot: Snapshot) -> None:
        self.cell, self._target, self._snapshot = cell, target, snapshot
        self.namespace = target.namespaces[0]
        self._files = {target.filename: cell.tree}
        self._parents = dict(cell.parents)
        self._globals: dict[ast.AST, dict[str, Any]] = {cell.tree: self.namespace}
        self._bound: dict[ast.AST, dict[str, list[ast.AST]]] = {}
        self._occurrences: dict[ScopedName, list[ast.AST]] = {}

    # Syntax

    def parent(self, node: ast.AST) -> ast.AST:
        return self._parents[node]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in (node, *self.ancestors(node)) if isinstance(outer, ast.stmt))

    def assigned(self, target: ast.AST) -> ast.expr | None:
        """Return the expression that is assigned to this target alone, or None if the source does not show one."""
        match self.parent(target):
            case ast.Assign([_], value) | ast.Assign(_, ast.Constant() as value) | ast.AnnAssign(value=value):
                return value
            case ast.Tuple(targets) | ast.List(targets) as outer:
                values = self.assigned(outer)
                if isinstance(values, ast.Tuple) and len(values.elts) == len(targets):
                    return next(value for one, value in zip(targets, values.elts, strict=True) if one is target)
        return None

    def definitions(self, function: FunctionType) -> list[Definition]:
        """Return the function's source. Of several lambdas on one line, any may be the function."""
        code = function.__code__
        if code.co_filename not in self._files:
            self._read(code.co_filename, function.__globals__)
        found = [
            node
            for node in ast.walk(self._files[code.co_filename])
            if isinstance(node, Definition) and _is_source_of(node, code)
        ]
        if not found:
            raise UnprovenError(f"the source of {code.co_name} is gone")
        return found

    def _read(self, filename: str, namespace: dict[str, Any]) -> None:
        was_cached = filename in linecache.cache
        text = "".join(linecache.getlines(filename))
        if not was_cached:  # a loop is measured on, and the file's lines would pass for growth
            linecache.cache.pop(filename, None)
        try:
            source = CellSyntax(text)
        except (SyntaxError, ValueError):
            raise UnprovenError(f"{filename} is not Python") from None
        self._files[filename], self._globals[source.tree] = source.tree, namespace
        self._parents |= source.parents

    # Variables

    def variable(self, name: ast.Name) -> ScopedName:
        scope = self._scope(name, name.id)
        if scope is None and self._namespace_of(name) is not self.namespace:
            raise UnprovenError(f"{name.id} belongs to another module")
        return ScopedName(name.id, scope)

    def occurrences(self, variable: ScopedName) -> list[ast.AST]:
        """Return each node that reads, binds or deletes the variable, in any code of the user's."""
        if variable not in self._occurrences:
            name, scope = variable
            trees: list[ast.AST] = [scope or self.cell.tree]
            for function in [] if scope else self._functions_with(name):
                trees += self.definitions(function)
            self._check_is_named_openly(variable)
            nodes = dict.fromkeys(node for tree in trees for node in ast.walk(tree) if _name_in(node) == name)
            outside = {tree for tree in trees if tree is not self.cell.tree}  # their own `def` is not run again
            self._occurrences[variable] = [
                node for node in nodes if node not in outside and self._scope(node, name) is scope
            ]
        return self._occurrences[variable]

    def bindings(self, variable: ScopedName) -> list[ast.AST]:
        return [node for node in self.occurrences(variable) if _binds(node)]

    def _scope(self, node: ast.AST, name: str) -> ast.AST | None:
        """Return the function, class or comprehension that the name is local to at this node."""
        way, is_innermost = [node, *self.ancestors(node)], True
        for at, outer in enumerate(way[1:], 1):
            if _is_inside(way[:at], outer):
                if is_innermost or not isinstance(outer, ast.ClassDef):
                    bound = self._bound_in(outer).get(name, [])
                    if any(isinstance(binding, ast.Global) for binding in bound):
                        return None
                    if bound and not any(isinstance(binding, ast.Nonlocal) for binding in bound):
                        # A class body reads the global of that name too, until it has bound its own.
                        return None if isinstance(outer, ast.ClassDef) and not _binds(node) else outer
                is_innermost = False
        return None

    def _bound_in(self, scope: ast.AST) -> dict[str, list[ast.AST]]:
        if scope not in self._bound:
            bound = self._bound[scope] = defaultdict(list)
            for node in filter(_may_bind, ast.walk(scope)):
                if node is not scope and self._binding_scope(node) is scope:
                    names = node.names if isinstance(node, ast.Global | ast.Nonlocal) else [_name_in(node)]
                    for name in names:
                        bound[name].append(node)
        return self._bound[scope]

    def _binding_scope(self, node: ast.AST) -> ast.AST | None:
        way, is_walrus = [node, *self.ancestors(node)], isinstance(self.parent(node), ast.NamedExpr)
        scopes = (outer for at, outer in enumerate(way[1:], 1) if _is_inside(way[:at], outer))
        return next((outer for outer in scopes if not (is_walrus and isinstance(outer, _COMPREHENSIONS))), None)

    def _namespace_of(self, node: ast.AST) -> dict[str, Any]:
        return self._globals[[node, *self.ancestors(node)][-1]]

    @cached_property
    def _functions(self) -> list[tuple[FunctionType, set[str]]]:
        """The user's functions but the cell's own, each with the names that it has."""
        nodes = np.flatnonzero(self._snapshot.are(slice(None), Family.FUNCTION)).tolist()
        found = {id(function.__code__): function for function in map(self._snapshot.objects.__getitem__, nodes)}
        return [
            (function, mentions(code))
            for function in found.values()
            if (code := function.__code__).co_filename != self._target.filename and not is_our_code(code)
            if function.__globals__ is self.namespace or not is_library(code.co_filename)
        ]

    def _functions_with(self, name: str, action: str = "") -> list[FunctionType]:
        """Return those functions that have this global of the cell's. `action` is as for `_has_global`."""
        near = (function for function, names in self._functions if name in names)
        return [own for own in near if own.__globals__ is self.namespace and _has_global(own.__code__, name, action)]

    def _check_is_named_openly(self, variable: ScopedName) -> None:
        """Raise if some code could get at the variable without naming it, as `eval` and the magics can."""
        if variable.scope is None and self._is_reflective:
            raise UnprovenError("the code reads its variables by reflection")
        for call in ast.walk(variable.scope or self.cell.tree):
            if isinstance(call, ast.Call) and callee(call) in ("locals", "vars", "eval", "exec"):
                if isinstance(call.func, ast.Name) and bool(call.args) == (callee(call) in ("eval", "exec")):
                    raise UnprovenError(f"the code calls {callee(call)}")
            elif isinstance(call, ast.Call) and callee(call) in _MAGICS:
                texts = [ast.unparse(argument) for argument in call.args]
                if texts[:1] == ["'run'"] or variable.name in _WORD.findall(" ".join(texts).replace("\\n", " ")):
                    raise UnprovenError(f"a magic may use {variable.name}")

    @cached_property
    def _is_reflective(self) -> bool:
        main = sys.modules.get("__main__")
        variables = list(dict.items(self.namespace))
        handles = (
            name for name, value in variables if type(name) is str and id(value) in (id(self.namespace), id(main))
        )
        ways = _REFLECTIVE_NAMES.union(handles)
        nodes = list(ast.walk(self.cell.tree))
        words = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        names = set(map(_name_in, nodes))
        if len(self._target.namespaces) > 1 or not ways.isdisjoint(names) or _finds_namespace(words | names):
            return True
        for function, used in self._functions:
            code, is_at_home = function.__code__, function.__globals__ is self.namespace
            if _finds_namespace(used) and (is_at_home or code.co_name in words | names):
                return True
            if is_at_home and any(_has_global(code, name) for name in ways & used):
                return True
        return False

    # What names stand for

    def value(self, node: ast.expr) -> Any:
        """Return what a dotted name stands for in every run, or `MISSING`. No code of the user's is run."""
        match node:
            case ast.Name(name) if self._scope(node, name) is None:
                is_constant = self._namespace_of(node) is not self.namespace or self.is_constant(name)
                return self.present_value(node) if is_constant else MISSING
            case ast.Attribute(owner, name) if type(module := self.value(owner)) is ModuleType:
                return entry(attributes(module), name)
            case ast.Attribute(owner, name) if (obj := self.value(owner)) is not MISSING and not is_a(obj, type):
                method = class_member(type(obj), name)
                if type(method) is FunctionType:
                    return MethodType(method, obj)
                return entry(attributes(obj), name) if method is MISSING else MISSING
        return MISSING

    def present_value(self, node: ast.Name) -> Any:
        """Return what a global or built-in name stands for at the snapshot, or `MISSING`."""
        if self._scope(node, node.id):
            return MISSING
        found = entry(self._namespace_of(node), node.id)
        return vars(builtins).get(node.id, MISSING) if found is MISSING else found

    def is_constant(self, name: str) -> bool:
        """Return whether the global is bound before the cell, or by one plain statement of the cell's."""
        if self._functions_with(name, "STORE"):
            return False
        bindings = (node for node in ast.walk(self.cell.tree) if _name_in(node) == name and _binds(node))
        match [node for node in bindings if self._scope(node, name) is None]:
            case [] | [ast.alias() | ast.FunctionDef()]:
                return True
            case [ast.Name() as target]:
                value = self.assigned(target)
                return isinstance(value, ast.Call) and self.statement(target) in self.cell.tree.body
        return False

    def library_names(self, call: ast.AST) -> frozenset[str]:
        """Return the names, such as `torch.stack`, of the library function that a call calls. There may be none."""
        function = self.value(call.func) if isinstance(call, ast.Call) else MISSING
        return frozenset(() if users_function(function) else self._library_names.get(id(function), ()))

    def calls(self, call: ast.AST, functions: frozenset[str]) -> bool:
        """Return whether the node is a call of one of these library functions."""
        return not functions.isdisjoint(self.library_names(call))

    @cached_property
    def _library_names(self) -> dict[int, list[str]]:
        found = defaultdict(list)
        for module in _NAMED_MODULES:
            for name, value in list(attributes(sys.modules.get(module)).items()):
                found[id(value)].append(f"{module}.{name}")
        return found

    def is_plain_layer(self, node: ast.expr) -> bool:
        """Return whether the name stands for a module that has only torch's own layers, and that only computes."""
        pending = [self.value(node)]
        while pending:
            layer = pending.pop()
            own = attributes(layer) if class_module(type(layer)).startswith("torch.nn.modules.") else {}
            if "_modules" not in own or "forward" in own or own.get("inplace", False) is not False:
                return False
            if any(dict.__len__(own.get(table, {})) for table in _MODULE_HOOKS):
                return False
            pending += (part for part in dict.values(own["_modules"]) if part is not None)
        return True


def _finds_namespace(words: set[str]) -> bool:
    return "__main__" in words or {"sys", "modules"} <= words or not _REFLECTIVE_ATTRIBUTES.isdisjoint(words)


def _has_global(code: CodeType, name: str, action: str = "") -> bool:
    """Return whether the code uses this global in any way, or with an `action` such as "STORE"."""
    return any(
        instruction.argval == name
        for nested in nested_codes(code)
        for instruction in dis.get_instructions(nested)
        if instruction.opname.startswith(action) and instruction.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS"))
    )


def _is_source_of(definition: Definition, code: CodeType) -> bool:
    """Return whether the definition is where the code says, and still has its variables. Its file may have changed."""
    first = min(node.lineno for node in (definition, *getattr(definition, "decorator_list", ())))
    if (getattr(definition, "name", "<lambda>"), first) != (code.co_name, code.co_firstlineno):
        return False
    loaded = {
        instruction.argval for instruction in dis.get_instructions(code) if instruction.opname.endswith("_GLOBAL")
    }
    names = set(map(_name_in, ast.walk(definition)))
    return all(name in names or name.startswith("_") or name == "AssertionError" for name in loaded)


def _name_in(node: ast.AST) -> str:
    """Return the variable that the node itself reads or binds, or ""."""
    match node:
        case ast.Name(name) | ast.arg(name):
            return name
        case ast.alias(module, renamed):
            return renamed or module.partition(".")[0]
    return getattr(node, "name", None) or getattr(node, "rest", None) or ""


def _binds(node: ast.AST) -> bool:
    return not isinstance(node, ast.Name) or isinstance(node.ctx, ast.Store)


def _may_bind(node: ast.AST) -> bool:
    return isinstance(node, ast.Global | ast.Nonlocal) or (bool(_name_in(node)) and _binds(node))


def _is_inside(way: list[ast.AST], outer: ast.AST) -> bool:
    """Return whether `outer` is a scope, and has the node at the start of `way`, which leads up to one of its children.

    A default value, a decorator and a comprehension's first iterable belong to the scope around.
    """
    if isinstance(outer, _COMPREHENSIONS):
        return outer.generators[0].iter not in way
    if isinstance(outer, ast.Lambda):
        return way[-1] is outer.body or (len(way) == 2 and isinstance(way[0], ast.arg))
    if isinstance(outer, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return way[-1] in outer.body or (len(way) == 2 and isinstance(way[0], ast.arg))
    return False
