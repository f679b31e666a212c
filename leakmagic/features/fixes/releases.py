"""Edits that give back what a statement takes: a hook, a handler, a figure, a descriptor, a thread."""

import ast
from collections.abc import Callable, Iterator, Sequence
from itertools import count

import numpy as np

from leakmagic.explain.advice import Release
from leakmagic.explain.mentions import mentions
from leakmagic.features.fixes.stores import as_store
from leakmagic.features.fixes.syntax import CellSyntax, Edit, access_path, callee, own_nodes
from leakmagic.heap.kinds import Family
from leakmagic.heap.links import Step, Via
from leakmagic.heap.names import Names
from leakmagic.heap.variables import Variables

_HANDLE = "torch.utils.hooks.RemovableHandle"
_FIGURES = {"matplotlib.figure.Figure": "", "matplotlib.axes._base._AxesBase": ".figure"}
_WIDGET_PARTS = {"layout": "ipywidgets.widgets.widget_layout.Layout", "style": "ipywidgets.widgets.widget_style.Style"}
_DESCRIPTORS = {"mkstemp": 1, "pipe": 2, "open": 1, "dup": 1}
"""How many of its first results are descriptors."""
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_DISPLAYING = ("", "print", "display", "item", "len", "tolist")


class Releaser:
    """Writes the edits that give back what one statement takes.

    Where it is unclear what to release or when, its methods return no edits or raise LookupError.
    """

    def __init__(
        self, source: CellSyntax, statement: ast.stmt, loop_line: int, names: Names, variables: Variables
    ) -> None:
        """Prepare to edit `statement`. `loop_line` is as in `Target`."""
        self._source, self._statement, self._loop_line = source, statement, loop_line
        self._names, self._variables = names, variables
        self._call = getattr(statement, "value", None)
        stored = (
            node for node in own_nodes(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        )
        self._assigned = [node.id for node in sorted(stored, key=lambda node: node.col_offset)]

    def edits(self, release: Release, classes: frozenset[str], first: str) -> list[Edit]:
        """Return the edits. `classes` are those of all that is kept, and `first` is `Facts.first_on_ring`."""
        ways: dict[Release, Callable[[], list[Edit]]] = {
            "hook": self._hook,
            "handler": self._handler,
            "figure": lambda: self._figure(classes),
            "widget": lambda: self._widget(classes),
            "descriptor": self._descriptor,
            "thread": self._thread,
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
        loops = [ancestor for ancestor in ancestors if isinstance(ancestor, _LOOPS)]
        if self._loop_line:
            chosen = loops if len(loops) == 1 else [loop for loop in loops if loop.lineno == self._loop_line]
            if not chosen:
                raise LookupError
            ancestors = ancestors[: ancestors.index(chosen[0])]
        if not all(isinstance(ancestor, (*_LOOPS, ast.With)) for ancestor in ancestors):
            raise LookupError
        outermost = ancestors[-1] if ancestors else self._statement
        assert isinstance(outermost, ast.stmt)
        return outermost, any(isinstance(ancestor, _LOOPS) for ancestor in ancestors)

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

    def _calls_after(self, outer: ast.stmt) -> Iterator[str]:
        """Yield the names that are called after our statement, in `outer` and in the rest of its block."""
        end = self._statement.end_lineno or 0, self._statement.end_col_offset or 0
        nodes = (node for statement in (outer, *self._after(outer)) for node in ast.walk(statement))
        return (callee(node) for node in nodes if isinstance(node, ast.Call) and (node.lineno, node.col_offset) >= end)

    def _at_end(self, outer: ast.stmt, lines: Sequence[str], released: Sequence[str] = ()) -> Edit:
        """Return an edit that adds lines at the end of `outer`'s block.

        The `released` variables must not be used beyond it.
        """
        rest = [outer, *self._after(outer)]
        inside = {node for statement in self._source.block(outer) for node in ast.walk(statement)}
        jumps = (node for statement in rest for node in ast.walk(statement) if isinstance(node, ast.Continue))
        is_skipped = not all(self._is_in_loop(jump, inside) for jump in jumps)
        if is_skipped or any(self._escapes(name, inside) for name in released):
            raise LookupError
        last = rest[-1]
        is_shown = isinstance(last, ast.Expr) and last is self._source.tree.body[-1] and last is not outer
        if is_shown and all(callee(node) in _DISPLAYING for node in ast.walk(last)) and not _mentions(last, released):
            return self._source.add_before(last, lines)
        return self._source.add_after(last, lines)

    def _is_in_loop(self, node: ast.AST, among: set[ast.AST]) -> bool:
        return any(isinstance(ancestor, _LOOPS) and ancestor in among for ancestor in self._source.ancestors(node))

    def _escapes(self, name: str, inside: set[ast.AST]) -> bool:
        """Return whether the variable is read outside these nodes, or is stored anywhere."""
        for node in ast.walk(self._source.tree):
            if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
                statement = next(
                    ancestor for ancestor in self._source.ancestors(node) if isinstance(ancestor, ast.stmt)
                )
                is_bare = not isinstance(self._source.parent(node), ast.Attribute | ast.Call | ast.Expr | ast.keyword)
                store = as_store(statement)
                if node not in inside or (store and (store.value is node or (is_bare and store.is_entry))):
                    return True
        return False

    def _is_used(self, outer: ast.stmt) -> bool:
        """Return whether any work follows our statement. If none does, the cell sets something up for other cells."""
        return any(name not in _DISPLAYING for name in self._calls_after(outer))

    def _new_name(self, stem: str) -> str:
        """Return a variable name that neither the cell nor the namespace uses."""
        taken = {node.id for node in ast.walk(self._source.tree) if isinstance(node, ast.Name)}
        candidates = (f"{stem}{number if number > 1 else ''}" for number in count(1))
        return next(name for name in candidates if name not in taken and name not in self._variables)

    def _of_class(self, cls: str) -> list[str]:
        """Return the variables that our statement assigns an instance of this class to."""
        nodes = {name: self._variables.node(name) for name in self._assigned}
        return [name for name, node in nodes.items() if node is not None and cls in self._names.classes([node])]

    # The edit for each kind of release

    def _hook(self) -> list[Edit]:
        (outer, is_repeated), call = self._outermost(), self._call
        if not (self._is_used(outer) and call) or "remove" in self._calls_after(outer):
            return []
        if not is_repeated and (handles := self._of_class(_HANDLE)):
            return [self._at_end(outer, [f"{name}.remove()" for name in handles], handles)]
        if not is_repeated and (tables := [name for name in self._assigned if self._has_handles(name)]):
            return [self._at_end(outer, self._removing(tables[0]), tables)]
        if not (isinstance(self._statement, ast.Expr) and callee(call).startswith("register_")):
            return []
        name = self._new_name("handles" if is_repeated else "handle")
        if not is_repeated:
            return [
                self._source.replace(call, f"{name} = {self._source.text(call)}"),
                self._at_end(outer, [f"{name}.remove()"]),
            ]
        collected = self._source.add_before(outer, [f"{name} = []"]), self._source.wrap(call, f"{name}.append({{}})")
        return [*collected, self._at_end(outer, self._removing(name))]

    def _has_handles(self, name: str) -> bool:
        node, snapshot = self._variables.node(name), self._names.snapshot
        if node is None or snapshot.family(node) not in (Family.LIST, Family.TUPLE):
            return False
        items = np.flatnonzero(snapshot.nodes["parent"] == node).tolist()
        return bool(items) and all(_HANDLE in self._names.classes([item]) for item in items)

    def _removing(self, handles: str) -> list[str]:
        handle = self._new_name("handle")
        return [f"for {handle} in {handles}:", f"{self._source.one_indent}{handle}.remove()"]

    def _handler(self) -> list[Edit]:
        outer, is_repeated = self._outermost()
        match self._call:
            case ast.Call(ast.Attribute(logger, "addHandler"), [handler]) if self._is_used(outer) and not is_repeated:
                edits, name = [], self._source.text(handler)
                if not isinstance(handler, ast.Name):
                    made, name = name, self._new_name("handler")
                    edits = [
                        self._source.add_before(self._statement, [f"{name} = {made}"]),
                        self._source.replace(handler, name),
                    ]
                lines = [f"{self._source.text(logger)}.removeHandler({name})", f"{name}.close()"]
                return [*edits, self._at_end(outer, lines, [name])]
        return []

    def _figure(self, classes: frozenset[str]) -> list[Edit]:
        outer, pyplot = self._with_block(), self._variables.name_of_module("matplotlib.pyplot")
        # Any other manager has a window, which would close. In a loop, the inline backend has yet to show it.
        is_unseen = not any("FigureManager" in name and not name.endswith("FigureManagerBase") for name in classes)
        is_unseen = is_unseen and outer in self._source.tree.body and not self._loop_line
        is_shown = not {"savefig", "display"}.isdisjoint(self._calls_after(outer))
        if not (pyplot and (is_unseen or is_shown)):
            return []
        figures = [(name, name + way) for cls, way in _FIGURES.items() for name in self._of_class(cls)]
        name, figure = figures[0] if figures else ("", "")
        collector = self._variables.name_of_module("gc")
        if not collector and "gc" in self._variables:
            return []
        lines = [f"{pyplot}.close({figure})", f"{collector or 'gc'}.collect();  # a closed figure is a reference cycle"]
        imports = [] if collector else [self._source.add_before(self._source.tree.body[0], ["import gc"])]
        return [*imports, self._at_end(outer, lines, [name])]

    def _widget(self, classes: frozenset[str]) -> list[Edit]:
        """Close a widget's layout and style, but only if the cell closes the widget itself: otherwise it is on show."""
        for name in self._of_class("ipywidgets.widgets.widget.Widget"):
            for later in self._after(self._with_block()):
                if isinstance(later, ast.Expr) and access_path(getattr(later.value, "func", later)) == (name, "close"):
                    lines = [f"{name}.{part}.close()" for part, cls in _WIDGET_PARTS.items() if cls in classes]
                    has_children = "ipywidgets.widgets.widget_box.Box" in self._names.classes(
                        [self._variables.node(name) or 0]
                    )
                    return [self._source.add_after(later, lines)] if lines and not has_children else []
        return []

    def _descriptor(self) -> list[Edit]:
        module, function = self._variables.name_of_module("os"), callee(self._call) if self._call else ""
        is_bare = function == "mkstemp" or access_path(getattr(self._call, "func", self._statement))[:1] == (module,)
        names = self._assigned[: _DESCRIPTORS.get(function, 0)] if is_bare else []
        is_whole = len(self._assigned) == (2 if function in ("mkstemp", "pipe") else 1)
        rest = [node for statement in self._after(self._with_block()) for node in ast.walk(statement)]
        is_taken = any(callee(node) in ("close", "fdopen", "open") and _mentions(node, names) for node in rest)
        is_rebound = any(
            isinstance(node, ast.Name) and node.id in names and isinstance(node.ctx, ast.Store) for node in rest
        )
        if not (module and names and is_whole and rest) or is_taken or is_rebound:
            return []
        return [self._at_end(self._with_block(), [f"{module}.close({name})" for name in names], names)]

    def _thread(self) -> list[Edit]:
        """Stop the thread, by a method of its owner that waits for it to end."""
        if not self._is_used(self._with_block()):
            return []
        for name in self._assigned:
            if (node := self._variables.node(name)) is None:
                continue
            for method in ("close", "shutdown", "stop"):
                code = self._variables.method(node, method)
                if code and "join" in mentions(code) and (code.co_argcount == 1 or method == "shutdown"):
                    return [self._at_end(self._with_block(), [f"{name}.{method}()"], [name])]
        return []

    def _grad(self, leaf: str) -> list[Edit]:
        """Clear the gradients of the leaves that each run makes anew, since no later run adds to them."""
        nodes = {name: node for name in self._variables.fresh() if (node := self._variables.node(name)) is not None}
        leaves = {name: node for name, node in nodes.items() if self._has_grad(node)}
        outer, is_repeated = self._outermost()
        if is_repeated or leaf not in map(self._names.spell, leaves.values()):
            return []
        return [self._at_end(outer, [f"{name}.grad = None" for name in leaves], list(leaves))]

    def _has_grad(self, node: int) -> bool:
        snapshot = self._names.snapshot
        if snapshot.family(node) is not Family.TENSOR:
            return False
        children = np.flatnonzero(snapshot.nodes["parent"] == node).tolist()
        return Step(Via.ATTRIBUTE, "grad") in self._names.steps_to(node, children).values()


def _mentions(node: ast.AST, names: Sequence[str]) -> bool:
    return any(isinstance(inner, ast.Name) and inner.id in names for inner in ast.walk(node))
