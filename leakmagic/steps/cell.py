"""A notebook cell as the code under test: compiled once, then executed as IPython would."""

import ast
import inspect
import linecache
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import CodeType, FrameType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from leakmagic.heap.rebound import rebound_names
from leakmagic.heap.roots import Root, Tier, variables
from leakmagic.report import THIS_CELL
from leakmagic.steps import loop
from leakmagic.steps.carried import CarriedError
from leakmagic.steps.loop_choice import chosen_loop, is_in_function
from leakmagic.steps.mute import muted
from leakmagic.steps.target import Target

_WARNINGS = "__warningregistry__"
_WRAPPERS = {
    "%%capture": "The output of repeated runs is hidden anyway.",
    "%%timeit": "%%leakcheck repeats the cell itself.",
    "%%prun": "",
    "%%debug": "",
}
"""IPython's cell magics that run Python, besides %%time."""
_NUMBERED = re.compile(r"<ipython-input-(\d+)-")


def split_lines(text: str) -> list[str]:
    """Split lines as Python's parser does: `splitlines` would also break at a form feed."""
    return re.split(r"\r\n|\r|\n", text.rstrip("\r\n"))


def cell_names(shell: InteractiveShell) -> Callable[[str], str | None]:
    """Return a function that gives the user's name for the cell that was compiled under a file name."""
    numbers = getattr(shell.compile, "_filename_map", None)

    def name(filename: str) -> str | None:
        number = _number_in_ipython_7(shell, filename) if numbers is None else numbers.get(filename)
        return None if number is None else f"In[{number}]"

    return name


def _number_in_ipython_7(shell: InteractiveShell, filename: str) -> int | None:
    """Return a cell's number: from its file name in a terminal, or by its source in a kernel's `In`."""
    if numbered := _NUMBERED.match(filename):
        return int(numbered[1])
    entry = getattr(linecache, "_ipython_cache", {}).get(filename)
    if entry is None or shell.history_manager is None:
        return None
    source, inputs = "".join(entry[2]).rstrip("\n"), shell.history_manager.input_hist_parsed
    return max((number for number, text in enumerate(inputs) if text == source), default=None)


def _as_one_module(tree: ast.Module) -> ast.Module:
    """IPython compiles each statement apart, so it takes these two anywhere. At the top, `global` does nothing."""
    body = [
        ast.copy_location(ast.Pass(), statement) if isinstance(statement, ast.Global) else statement
        for statement in tree.body
    ]
    body.sort(key=lambda statement: not (isinstance(statement, ast.ImportFrom) and statement.module == "__future__"))
    return ast.Module(body, [])


def _lines_to_skip(body: list[str]) -> tuple[int, tuple[str, ...]]:
    """How many come before the code, and what to tell the user of them. Raises UsageError."""
    notes = []
    for index, line in enumerate(body):
        magic = line.split()[0] if line.strip() else ""
        if magic == "%%time":
            notes.append(f"The %%time on line {index + 2} was left out, since it would hide the lines below it.")
        elif magic in _WRAPPERS:
            raise UsageError(
                f"{magic} on line {index + 2} runs the lines below it as a string, so none of them could be blamed: "
                f"remove that line. {_WRAPPERS[magic]}".rstrip()
            )
        elif magic:
            return index, tuple(notes)
    return len(body), tuple(notes)


class Cell:
    """A compiled cell, and its lines as the editor shows them."""

    def __init__(self, shell: InteractiveShell, options: str, body: str) -> None:
        """Raises SyntaxError, with the cell's own line number."""
        self._shell = shell
        lines = [f"%%leakcheck {options}".strip(), *split_lines(body)]
        # IPython drops leading blank lines. We put them back, after a line for the magic.
        blank, self.notes = _lines_to_skip(lines[1:])
        source = f"# {lines[0]}\n" + "\n" * blank + shell.transform_cell("\n".join(lines[1 + blank :]) + "\n")
        # IPython joins a magic's continuation lines. The editor's lines then no longer match the numbers.
        is_one_magic = any(line.lstrip().startswith("%%") for line in lines[1 + blank : 2 + blank])
        self._is_as_typed = len(split_lines(source)) == len(lines)
        is_aligned = is_one_magic or self._is_as_typed
        self.lines = tuple(lines if is_aligned else [*lines[: 1 + blank], *split_lines(source)[1 + blank :]])
        self._filename = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=source)
        self.tree = _as_one_module(shell.transform_ast(shell.compile.ast_parse(source, filename=self._filename)))
        if not self.tree.body:
            raise UsageError("the cell is empty: put the code to check below the %%leakcheck line")
        self._source = source
        self._has_run = False
        self.compile()
        self._plain = self.codes

    def compile(self, ticks: tuple[int, loop.Ticker] | None = None) -> None:
        """`ticks` is a loop's line, and what each iteration calls. The last expression goes apart, to be shown."""
        body = (loop.with_ticks(self.tree, ticks[0]) if ticks else self.tree).body
        *statements, last = body
        parts: list[tuple[Any, str]] = [(ast.Module(body, []), "exec")]
        if isinstance(last, ast.Expr) and not self._ends_with_semicolon(last):
            parts = [(ast.Module(statements, []), "exec"), (ast.Expression(last.value), "eval")]
        with self._shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if self._shell.autoawait else 0):
            self.codes: list[CodeType] = [self._shell.compile(tree, self._filename, mode) for tree, mode in parts]
        if ticks:
            self.codes[0] = loop.bind(self.codes[0], ticks[1], self._plain)

    def _ends_with_semicolon(self, statement: ast.stmt) -> bool:
        lines = split_lines(self._source)
        line = lines[min(statement.end_lineno or 1, len(lines)) - 1]
        return line.encode()[statement.end_col_offset :].lstrip().startswith(b";")

    @property
    def awaits(self) -> bool:
        return any(code.co_flags & inspect.CO_COROUTINE for code in self.codes)

    def is_top(self, frame: FrameType) -> bool:
        return frame.f_code is self.codes[0] or frame.f_code is self.codes[-1]

    def target(self, loop_line: int | None = None) -> Target:
        # The lines below a function's loop are not those that it repeats.
        repeated = [] if loop_line and is_in_function(self.tree, loop_line) else self.codes
        shell, rebound = self._shell, rebound_names(repeated, loop_line or 0)
        namespaces = [shell.user_global_ns]
        if shell.user_ns is not shell.user_global_ns:
            namespaces.append(shell.user_ns)

        def roots() -> Iterator[Root]:
            yield Root("get_ipython()", Tier.SHELL, shell, is_barrier=True)
            for namespace in namespaces:
                yield from variables(namespace, rebound, in_shell=True)

        python = self._source * self._is_as_typed
        return Target(
            "cell", roots, namespaces, self.is_top, self.lines, self._filename, self._name_of, python, loop_line or 0
        )

    def _name_of(self, filename: str) -> str | None:
        return THIS_CELL if filename == self._filename else cell_names(self._shell)(filename)

    @contextmanager
    def _as_one_execution(self, is_first: bool) -> Iterator[None]:
        """Inline matplotlib, for one, shows and closes its figures in these events."""
        with nullcontext() if is_first else muted(self._shell):
            if not is_first:
                # IPython forgets past warnings here, to show them again. That would hide a leak in a loop.
                registry = self._shell.user_global_ns.get(_WARNINGS)
                self._trigger("pre_execute")
                if registry is not None:
                    self._shell.user_global_ns[_WARNINGS] = registry
            try:
                yield
            finally:
                self._trigger("post_execute")

    def _trigger(self, event: str) -> None:
        """IPython's own way would swallow an interrupt, and drawing a figure takes long enough to get one."""
        for callback in self._shell.events.callbacks[event][:]:
            try:
                callback()
            except Exception:
                self._shell.showtraceback()

    def loop_line(self, wanted: int | None) -> int:
        """Raises UsageError if there is no such loop."""
        return chosen_loop(self.tree, wanted, self._shell.user_ns)

    async def evaluate(self) -> object:
        """Gives the value of its last expression. It suspends only if the cell does."""
        for code in self.codes:
            try:
                value = eval(code, self._shell.user_global_ns, self._shell.user_ns)
            except StopIteration as error:
                raise CarriedError from error
            if code.co_flags & inspect.CO_COROUTINE:
                value = await value
        return value

    async def run(self) -> None:
        """As one of many executions."""
        is_first, self._has_run = not self._has_run, True
        with self._as_one_execution(is_first):
            if (value := await self.evaluate()) is not None and is_first:
                display(value)
