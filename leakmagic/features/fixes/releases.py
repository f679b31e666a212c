"""Edits that give back what a statement takes: a hook, a handler, a figure, a descriptor, a thread."""

import ast
from collections.abc import Callable, Iterator, Sequence
from itertools import count

import numpy as np

from leakmagic.explain.advice import Release
from leakmagic.explain.mentions import mentions
from leakmagic.features.fixes.stores import as_store
from leakmagic.features.fixes.syntax import Edit, Source, callee, own_nodes, place_of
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
    """Of one statement. Its methods give no edits, or raise LookupError, where what or when is unclear."""

    def __init__(self, source: Source, statement: ast.stmt, loop_line: int, names: Names, variables: Variables) -> None:
        """`loop_line` is as in `Target`."""
        self._source, self._statement, self._loop_line = source, statement, loop_line
        self._names, self._variables = names, variables
        self._call = getattr(statement, "value", None)
        stored = (one for one in own_nodes(statement) if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store))
        self._assigned = [one.id for one in sorted(stored, key=lambda one: one.col_offset)]

    def edits(self, release: Release, classes: frozenset[str], first: str) -> list[Edit]:
        """`classes` are those of all that is kept, and `first` describes the first object on a ring."""
        ways: dict[Release, Callable[[], list[Edit]]] = {
            "hook": self._hook,
            "handler": self._handler,
            "figure": lambda: self._figure(classes),
            "widget": lambda: self._widget(classes),
            "descriptor": self._descriptor,
            "thread": self._thread,
            "grad": lambda: self._grad(first),
        }
        is_in_function = any(hasattr(one, "decorator_list") for one in self._source.ancestors(self._statement))
        return [] if is_in_function else ways[release]()

    # Where:

    def _run(self) -> tuple[ast.stmt, bool]:
        """The statement of one run's block in which ours is, and whether a loop lies between."""
        ancestors = list(self._source.ancestors(self._statement))[:-1]
        loops = [one for one in ancestors if isinstance(one, _LOOPS)]
        if self._loop_line:
            chosen = [one for one in loops if one.lineno == self._loop_line] or loops * (len(loops) == 1)
            ancestors = ancestors[: ancestors.index(chosen[0])]
        if not all(isinstance(one, (*_LOOPS, ast.With)) for one in ancestors):
            raise LookupError
        outermost = ancestors[-1] if ancestors else self._statement
        assert isinstance(outermost, ast.stmt)
        return outermost, any(isinstance(one, _LOOPS) for one in ancestors)

    def _own(self) -> ast.stmt:
        """The statement, or the `with` blocks around it."""
        statement = self._statement
        while isinstance(parent := self._source.parent(statement), ast.With):
            statement = parent
        return statement

    def _after(self, statement: ast.stmt) -> list[ast.stmt]:
        block = self._source.block(statement)
        return block[block.index(statement) + 1 :]

    def _calls_after(self, outer: ast.stmt) -> Iterator[str]:
        """What the rest of its block calls."""
        end = self._statement.end_lineno or 0, self._statement.end_col_offset or 0
        nodes = (node for one in (outer, *self._after(outer)) for node in ast.walk(one))
        return (callee(one) for one in nodes if isinstance(one, ast.Call) and (one.lineno, one.col_offset) >= end)

    def _at_end(self, outer: ast.stmt, lines: Sequence[str], released: Sequence[str] = ()) -> Edit:
        """Of its block. The `released` variables must not be used beyond that."""
        rest = [outer, *self._after(outer)]
        inside = {node for one in self._source.block(outer) for node in ast.walk(one)}
        jumps = (node for one in rest for node in ast.walk(one) if isinstance(node, ast.Continue))
        is_skipped = not all(self._is_in_loop(one, inside) for one in jumps)
        if is_skipped or any(self._escapes(name, inside) for name in released):
            raise LookupError
        last = rest[-1]
        is_shown = isinstance(last, ast.Expr) and last is self._source.tree.body[-1] and last is not outer
        if is_shown and all(callee(one) in _DISPLAYING for one in ast.walk(last)) and not _mentions(last, released):
            return self._source.add_before(last, lines)
        return self._source.add_after(last, lines)

    def _is_in_loop(self, node: ast.AST, among: set[ast.AST]) -> bool:
        return any(isinstance(one, _LOOPS) and one in among for one in self._source.ancestors(node))

    def _escapes(self, name: str, inside: set[ast.AST]) -> bool:
        for node in ast.walk(self._source.tree):
            if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
                statement = next(one for one in self._source.ancestors(node) if isinstance(one, ast.stmt))
                is_bare = not isinstance(self._source.parent(node), ast.Attribute | ast.Call | ast.Expr | ast.keyword)
                store = as_store(statement)
                if node not in inside or (store and (store.value is node or (is_bare and store.is_entry))):
                    return True
        return False

    def _is_used(self, outer: ast.stmt) -> bool:
        """If nothing follows, the cell sets it up for other cells."""
        return any(name not in _DISPLAYING for name in self._calls_after(outer))

    def _new_name(self, stem: str) -> str:
        taken = {one.id for one in ast.walk(self._source.tree) if isinstance(one, ast.Name)}
        candidates = (f"{stem}{number if number > 1 else ''}" for number in count(1))
        return next(name for name in candidates if name not in taken and name not in self._variables)

    def _of_class(self, cls: str) -> list[str]:
        nodes = {name: self._variables.node(name) for name in self._assigned}
        return [name for name, node in nodes.items() if node is not None and cls in self._names.classes([node])]

    # What:

    def _hook(self) -> list[Edit]:
        (outer, is_repeated), call = self._run(), self._call
        if not (self._is_used(outer) and call) or "remove" in self._calls_after(outer):
            return []
        if handles := self._of_class(_HANDLE) * (not is_repeated):
            return [self._at_end(outer, [f"{name}.remove()" for name in handles], handles)]
        if tables := [name for name in self._assigned if self._has_handles(name)] * (not is_repeated):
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
        one = self._new_name("handle")
        return [f"for {one} in {handles}:", f"{self._source.one_indent}{one}.remove()"]

    def _handler(self) -> list[Edit]:
        outer, is_repeated = self._run()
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
        outer, pyplot = self._own(), self._variables.name_of_module("matplotlib.pyplot")
        # Any other manager has a window, which would close. In a loop, the inline backend has yet to show it.
        is_unseen = not any("FigureManager" in name and not name.endswith("FigureManagerBase") for name in classes)
        is_unseen &= outer in self._source.tree.body and not self._loop_line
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
        """Only if the cell closes the widget itself: otherwise it is on show."""
        for name in self._of_class("ipywidgets.widgets.widget.Widget"):
            for later in self._after(self._own()):
                if isinstance(later, ast.Expr) and place_of(getattr(later.value, "func", later)) == (name, "close"):
                    lines = [f"{name}.{part}.close()" for part, cls in _WIDGET_PARTS.items() if cls in classes]
                    has_children = "ipywidgets.widgets.widget_box.Box" in self._names.classes(
                        [self._variables.node(name) or 0]
                    )
                    return [self._source.add_after(later, lines)] * (bool(lines) and not has_children)
        return []

    def _descriptor(self) -> list[Edit]:
        module, function = self._variables.name_of_module("os"), callee(self._call) if self._call else ""
        is_bare = function == "mkstemp" or place_of(getattr(self._call, "func", self._statement))[:1] == (module,)
        names = self._assigned[: _DESCRIPTORS.get(function, 0) * is_bare]
        is_whole = len(self._assigned) == (2 if function in ("mkstemp", "pipe") else 1)
        rest = [node for one in self._after(self._own()) for node in ast.walk(one)]
        is_taken = any(callee(one) in ("close", "fdopen", "open") and _mentions(one, names) for one in rest)
        is_rebound = any(
            isinstance(one, ast.Name) and one.id in names and isinstance(one.ctx, ast.Store) for one in rest
        )
        if not (module and names and is_whole and rest) or is_taken or is_rebound:
            return []
        return [self._at_end(self._own(), [f"{module}.close({name})" for name in names], names)]

    def _thread(self) -> list[Edit]:
        """By a method of its owner that waits for it to end."""
        for name in self._assigned * self._is_used(self._own()):
            node = self._variables.node(name)
            for method in ("close", "shutdown", "stop") if node is not None else ():
                code = self._variables.method(node or 0, method)
                if code and "join" in mentions(code) and (code.co_argcount == 1 or method == "shutdown"):
                    return [self._at_end(self._own(), [f"{name}.{method}()"], [name])]
        return []

    def _grad(self, leaf: str) -> list[Edit]:
        """Of the leaves that each run makes anew, whose gradients no later run adds to."""
        nodes = {name: node for name in self._variables.fresh() if (node := self._variables.node(name)) is not None}
        leaves = {name: node for name, node in nodes.items() if self._has_grad(node)}
        outer, is_repeated = self._run()
        if is_repeated or leaf not in (" ".join(self._names.describe(node).details[:1]) for node in leaves.values()):
            return []
        return [self._at_end(outer, [f"{name}.grad = None" for name in leaves], list(leaves))]

    def _has_grad(self, node: int) -> bool:
        snapshot = self._names.snapshot
        if snapshot.family(node) is not Family.TENSOR:
            return False
        children = np.flatnonzero(snapshot.nodes["parent"] == node).tolist()
        return Step(Via.ATTRIBUTE, "grad") in self._names.steps_to(node, children).values()


def _mentions(node: ast.AST, names: Sequence[str]) -> bool:
    return any(isinstance(one, ast.Name) and one.id in names for one in ast.walk(node))
