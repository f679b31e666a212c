"""Edits that give back what a statement takes: a hook, a figure, a widget's parts, a descriptor, a gradient's graph."""

import ast
import os
import stat
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from leakmagic.explain.advice import Release
from leakmagic.features.fixes import operations
from leakmagic.features.fixes.aliases import Aliases
from leakmagic.features.fixes.hooks import only_overwrites
from leakmagic.features.fixes.program import MISSING, Definition, Program, ScopedName, entry, users_function
from leakmagic.features.fixes.syntax import LOOPS, Edit, UnprovenError, access_path, callee, own_nodes
from leakmagic.heap.kinds import Family
from leakmagic.heap.names import Names
from leakmagic.runtime.classes import class_module, class_name, mro

_FIGURES = {"matplotlib.figure.Figure": "", "matplotlib.axes._base._AxesBase": ".figure"}
_WIDGET_PARTS = {"layout": "ipywidgets.widgets.widget_layout.Layout", "style": "ipywidgets.widgets.widget_style.Style"}
_DESCRIPTORS = {"tempfile.mkstemp": (1, 2), "os.pipe": (2, 2), "os.open": (1, 1)}
"""How many of a function's first results are descriptors, and how many results it has."""
_DISPLAYING = ("", "print", "display", "item", "len", "tolist")


class Releaser:
    """Writes the edits that give back what one statement takes, if nothing can use that after the run's end.

    Without the evidence, its methods return no edits or raise `UnprovenError`.
    """

    def __init__(self, program: Program, aliases: Aliases, names: Names, statement: ast.stmt, loop_line: int) -> None:
        """Prepare to edit `statement`. `loop_line` is as in `Target`."""
        self._program, self._aliases, self._names = program, aliases, names
        self._source, self._statement, self._loop_line = program.cell, statement, loop_line
        self._call = getattr(statement, "value", None)
        stored = (
            node for node in own_nodes(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        )
        self._assigned = [node.id for node in sorted(stored, key=lambda node: (node.lineno, node.col_offset))]

    def edits(self, release: Release, classes: frozenset[str], first: str) -> list[Edit]:
        """Return the edits. `classes` are those of all that is kept, and `first` is `Facts.first_on_ring`."""
        ways: dict[Release, Callable[[], list[Edit]]] = {
            "hook": self._hook,
            "figure": lambda: self._figure(classes),
            "widget": lambda: self._widget(classes),
            "descriptor": self._descriptor,
            "grad": lambda: self._grad(first),
        }
        is_in_function = any(
            hasattr(ancestor, "decorator_list") for ancestor in self._source.ancestors(self._statement)
        )
        return [] if is_in_function else ways[release]()

    # Where an edit can go

    def _outermost(self) -> tuple[ast.stmt, bool]:
        """Return the top statement of one run's block that contains ours, and whether a loop lies between the two."""
        ancestors = list(self._source.ancestors(self._statement))[:-1]
        loops = [ancestor for ancestor in ancestors if isinstance(ancestor, LOOPS)]
        if self._loop_line:
            chosen = loops if len(loops) == 1 else [loop for loop in loops if loop.lineno == self._loop_line]
            if not chosen:
                raise UnprovenError("the line is outside the loop")
            ancestors = ancestors[: ancestors.index(chosen[0])]
        if not all(isinstance(ancestor, (*LOOPS, ast.With)) for ancestor in ancestors):
            raise UnprovenError("the line may be skipped")
        outermost = ancestors[-1] if ancestors else self._statement
        assert isinstance(outermost, ast.stmt)
        return outermost, any(isinstance(ancestor, LOOPS) for ancestor in ancestors)

    def _with_block(self) -> ast.stmt:
        """Return the outermost of the `with` blocks directly around our statement, or the statement itself."""
        statement = self._statement
        while isinstance(parent := self._source.parent(statement), ast.With):
            statement = parent
        return statement

    def _after(self, statement: ast.stmt) -> list[ast.stmt]:
        """Return the statements that follow this one in its block."""
        block = self._source.block(statement)
        return block[block.index(statement) + 1 :]

    def _at_end(self, outer: ast.stmt, lines: Sequence[str], released: Sequence[str] = ()) -> Edit:
        """Return an edit that adds lines at the end of `outer`'s block. A result that the cell shows stays last."""
        rest = [outer, *self._after(outer)]
        inside = _nodes(self._source.block(outer))
        jumps = (node for node in _nodes(rest) if isinstance(node, ast.Continue))
        if not all(self._is_in_loop(jump, inside) for jump in jumps):
            raise UnprovenError("the end of the block may be skipped")
        last = rest[-1]
        is_shown = isinstance(last, ast.Expr) and last is self._source.tree.body[-1] and last is not outer
        if is_shown and all(callee(node) in _DISPLAYING for node in ast.walk(last)) and not _mentions(last, released):
            return self._source.add_before(last, lines)
        return self._source.add_after(last, lines)

    def _is_in_loop(self, node: ast.AST, among: set[ast.AST]) -> bool:
        return any(isinstance(ancestor, LOOPS) and ancestor in among for ancestor in self._source.ancestors(node))

    def _new_name(self, stem: str) -> str:
        """Return a variable name that neither the code nor the namespace uses."""
        candidates = (f"{stem}{number if number > 1 else ''}" for number in count(1))
        return next(filter(self._is_free, candidates))

    def _is_free(self, name: str) -> bool:
        return self._value(name) is MISSING and not self._program.occurrences(ScopedName(name))

    # The evidence

    def _reads(self, name: str, statement: ast.stmt, outer: ast.stmt) -> list[ast.AST]:
        """Return the reads of a variable. Raises unless all lie between `statement`, which binds it, and the edit."""
        program, variable = self._program, ScopedName(name)
        if [program.statement(binding) for binding in program.bindings(variable)] != [statement]:
            raise UnprovenError(f"{name} is assigned elsewhere too")
        later = {node for node in _nodes([outer, *self._after(outer)]) if _starts_after(node, statement)}
        reads = [node for node in program.occurrences(variable) if node not in program.bindings(variable)]
        for read in reads:
            is_deferred = any(isinstance(node, Definition | ast.GeneratorExp) for node in program.ancestors(read))
            if read not in later or is_deferred or not isinstance(getattr(read, "ctx", None), ast.Load):
                raise UnprovenError(f"{name} may be used after the run")
        return reads

    def _only_computes(self, nodes: Iterable[ast.AST], allows: Callable[[ast.Call], bool] = lambda call: False) -> bool:
        """Return whether all calls among the nodes are known to run no model, and to draw nothing."""
        functions = (
            operations.COMPUTING_FUNCTIONS | operations.NEW_CONTAINERS | operations.TO_NUMBERS | operations.INERT
        )
        methods = operations.COMPUTING | operations.VIEWING | operations.TO_PYTHON | operations.INERT_METHODS
        return all(
            self._program.calls(call, functions)
            or (isinstance(call.func, ast.Attribute) and callee(call) in methods and not self._is_users(call))
            or allows(call)
            for call in nodes
            if isinstance(call, ast.Call) and not any(isinstance(up, Definition) for up in self._source.ancestors(call))
        )

    def _is_users(self, call: ast.Call) -> bool:
        return users_function(self._program.value(call.func)) is not None

    def _outside(self, statement: ast.stmt) -> set[ast.AST]:
        """Return the cell's nodes that run before this statement, or after its block."""
        return _nodes([self._source.tree]) - _nodes([statement, *self._after(statement)])

    def _value(self, name: str) -> object:
        return entry(self._program.namespace, name)

    def _classes(self, name: str) -> set[str]:
        return {f"{class_module(cls)}.{class_name(cls)}" for cls in mro(type(self._value(name)))}

    def _name_of_module(self, module: str) -> str | None:
        variables = list(dict.items(self._program.namespace))
        wanted = sys.modules.get(module, MISSING)
        names = (name for name, value in variables if value is wanted and type(name) is str)
        return next((name for name in names if self._program.is_constant(name)), None)

    # The edit for each kind of release

    def _hook(self) -> list[Edit]:
        """Remove a hook that the next run replaces with its like, on the same layer, before any model is run."""
        (outer, is_repeated), call = self._outermost(), self._call
        if not (isinstance(call, ast.Call) and callee(call) in operations.REGISTERING and len(call.args) == 1):
            return []
        unhooked = (self._outside(outer) | _nodes([outer])) - _nodes([call])
        is_same_hook = not call.keywords and only_overwrites(self._program, call.args[0])
        if not (is_same_hook and self._is_always_the_same(call.func) and self._only_computes(unhooked)):
            return []
        if any(getattr(node, "attr", "").endswith("_hooks") for node in ast.walk(self._source.tree)):
            return []
        if self._only_computes(_nodes(self._after(outer))):  # the cell sets the hook up for other cells
            return []
        match self._statement:
            case ast.Assign([ast.Name(name)]) if not (is_repeated or self._reads(name, self._statement, outer)):
                return [self._at_end(outer, [f"{name}.remove()"])]
            case ast.Expr() if not is_repeated:
                name = self._new_name("handle")
                named = self._source.replace(call, f"{name} = {self._source.text(call)}")
                return [named, self._at_end(outer, [f"{name}.remove()"])]
            case ast.Expr():
                table, name = self._new_name("handles"), self._new_name("handle")
                removing = [f"for {name} in {table}:", f"{self._source.one_indent}{name}.remove()"]
                made = self._source.add_before(outer, [f"{table} = []"])
                return [made, self._source.wrap(call, f"{table}.append({{}})"), self._at_end(outer, removing)]
        return []

    def _is_always_the_same(self, node: ast.AST) -> bool:
        """Return whether the expression picks the same layers in each run."""
        match node:
            case ast.Attribute(inner) | ast.Subscript(inner, ast.Constant() | ast.UnaryOp(operand=ast.Constant())):
                return self._is_always_the_same(inner)
            case ast.Call(ast.Attribute(inner, method), [], []) if method in operations.LISTING_LAYERS:
                return self._is_always_the_same(inner)
            case ast.Name(name):
                bindings = self._program.bindings(ScopedName(name))
                loop = self._program.statement(bindings[0]) if len(bindings) == 1 else None
                if isinstance(loop, ast.For) and loop in self._source.ancestors(node):
                    return loop.lineno != self._loop_line and self._is_always_the_same(loop.iter)
                return not bindings
        return False

    def _figure(self, classes: frozenset[str]) -> list[Edit]:
        """Close a figure, if the cell does nothing with pyplot but make that figure anew and draw in it."""
        outer, pyplot = self._with_block(), self._name_of_module("matplotlib.pyplot")
        made = [node for node in own_nodes(self._statement) if self._makes_figure(node)]
        later = _nodes([outer, *self._after(outer)])
        # Any other manager has a window, which would close. In a loop, the inline backend has yet to show it.
        is_unseen = not any("FigureManager" in name and not name.endswith("FigureManagerBase") for name in classes)
        is_unseen = is_unseen and outer in self._source.tree.body and not self._loop_line
        if not (pyplot and len(made) == 1 and (is_unseen or "savefig" in map(callee, later))):
            return []
        reads = [read for name in self._assigned for read in self._reads(name, self._statement, outer)]

        def is_layer(call: ast.Call) -> bool:
            return self._program.is_plain_layer(call.func)

        def draws(call: ast.Call) -> bool:
            is_on_figure = isinstance(call.func, ast.Attribute) and not _nodes([call.func]).isdisjoint([*reads, *made])
            is_current = self._program.calls(call, operations.DRAWING) and _starts_after(call, self._statement)
            return call in made or is_on_figure or is_current or is_layer(call)

        is_drawn_on = all(isinstance(self._source.parent(read), ast.Attribute | ast.Subscript) for read in reads)
        is_numbered = any(isinstance(node, ast.Attribute) and node.attr == "number" for node in later)
        if is_numbered or not (
            is_drawn_on and self._only_computes(self._outside(outer), is_layer) and self._only_computes(later, draws)
        ):
            return []
        figures = [name + way for cls, way in _FIGURES.items() for name in self._assigned if cls in self._classes(name)]
        collector = self._name_of_module("gc")
        if not (collector or self._is_free("gc")):
            return []
        lines = [
            f"{pyplot}.close({figures[0] if figures else ''})",
            f"{collector or 'gc'}.collect();  # a closed figure is a reference cycle",
        ]
        imports = [] if collector else [self._source.add_before(self._source.tree.body[0], ["import gc"])]
        return [*imports, self._at_end(outer, lines, self._assigned)]

    def _makes_figure(self, node: ast.AST) -> bool:
        """Return whether the node makes a new figure. Given a number or a label, pyplot may return an old one."""
        names = self._program.library_names(node)
        if not isinstance(node, ast.Call) or any(keyword.arg in ("num", None) for keyword in node.keywords):
            return False
        return "matplotlib.pyplot.subplots" in names or ("matplotlib.pyplot.figure" in names and not node.args)

    def _widget(self, classes: frozenset[str]) -> list[Edit]:
        """Close the layout and the style that a widget made for itself, once the cell has closed the widget."""
        outer = self._with_block()
        match self._statement:
            case ast.Assign([ast.Name(name)], ast.Call(maker, arguments, keywords)):
                cls = type(self._value(name))
            case _:
                return []
        given = _nodes([*arguments, *(keyword.value for keyword in keywords)])
        is_alone = not any(isinstance(node, ast.Name | ast.Call) for node in given)
        uses = [getattr(self._source.parent(read), "attr", "") for read in self._reads(name, self._statement, outer)]
        is_own = self._program.value(maker) is cls and class_module(cls).startswith("ipywidgets.")
        if not (is_alone and is_own and set(uses) <= {"value", "description", "close"}):
            return []
        lines = [f"{name}.{part}.close()" for part, kept in _WIDGET_PARTS.items() if kept in classes]
        for later in self._after(outer):
            if isinstance(later, ast.Expr) and access_path(getattr(later.value, "func", later)) == (name, "close"):
                return [self._source.add_after(later, lines)] if lines else []
        return []

    def _descriptor(self) -> list[Edit]:
        """Close descriptors that the run only reads from and writes to, so that nothing else can have their numbers."""
        module, outer = self._name_of_module("os"), self._with_block()
        functions = self._program.library_names(self._call or self._statement) & _DESCRIPTORS.keys()
        descriptors, results = _DESCRIPTORS[min(functions)] if functions else (0, 0)
        names = self._assigned[:descriptors]
        if not (module and names and len(self._assigned) == results and self._after(outer)):
            return []
        if "os.open" in functions and not _is_file(self._value(names[0])):
            return []
        for name in names:
            for read in self._reads(name, self._statement, outer):
                if not self._program.calls(self._source.parent(read), operations.ON_DESCRIPTORS):
                    return []
        return [self._at_end(outer, [f"{module}.close({name})" for name in names], names)]

    def _grad(self, leaf: str) -> list[Edit]:
        """Detach the gradients of the leaves that each run makes anew, and that no later run can get at."""
        outer, is_repeated = self._outermost()
        block, reader, leaves = self._source.block(outer), self._names.snapshot.reader, dict[str, str]()
        for statement in block[: block.index(outer)]:
            match statement:
                case ast.Assign([ast.Name(name)], ast.Call()) if (
                    reader.family(tensor := self._value(name)) is Family.TENSOR
                ):
                    if "grad" in dict(reader.parts(tensor)) and (node := self._names.snapshot.find(id(tensor))):
                        self._reads(name, statement, statement)
                        if self._aliases.of_tensor(tensor) != [name] or self._sets_grad():
                            return []
                        leaves[name] = self._names.spell(node)
        if is_repeated or leaf not in leaves.values():
            return []
        return [self._at_end(outer, [f"{name}.grad = {name}.grad.detach()" for name in leaves], list(leaves))]

    def _sets_grad(self) -> bool:
        """Return whether the cell may take a gradient away, so that there would be none to detach."""
        nodes = ast.walk(self._source.tree)
        attributes = (node for node in nodes if isinstance(node, ast.Attribute))
        return any(node.attr == "grad" and not isinstance(node.ctx, ast.Load) for node in attributes)


def _nodes(trees: Iterable[ast.AST]) -> set[ast.AST]:
    return {node for tree in trees for node in ast.walk(tree)}


def _starts_after(node: ast.AST, statement: ast.stmt) -> bool:
    start = getattr(node, "lineno", 0), getattr(node, "col_offset", 0)
    return start >= (statement.end_lineno or 0, statement.end_col_offset or 0)


def _mentions(node: ast.AST, names: Sequence[str]) -> bool:
    return any(isinstance(inner, ast.Name) and inner.id in names for inner in ast.walk(node))


def _is_file(descriptor: object) -> bool:
    """Return whether it is open on a regular file or on nothing. To close a pipe or a device tells its other end."""
    if type(descriptor) is not int:
        return False
    try:
        status = os.fstat(descriptor)
        return stat.S_ISREG(status.st_mode) or os.path.samestat(status, os.stat(os.devnull))
    except OSError:
        return False
