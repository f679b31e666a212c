"""A line as a step."""

import ast
import dis
import linecache
import os
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

from leakmagic.steps.named.place import StepStart, body

_Loop = ast.For | ast.AsyncFor | ast.While
_Header = _Loop | ast.FunctionDef | ast.AsyncFunctionDef


def _outermost_first(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _outermost_first(constant)


def _scope(code: CodeType) -> tuple[str, int]:
    """A shell compiles a cell in parts, so the first line of a module's code says nothing."""
    return code.co_name, 0 if code.co_name == "<module>" else code.co_firstlineno


def _parsed(source: str | bytes, name: str) -> tuple[ast.Module, CodeType]:
    try:
        with warnings.catch_warnings():  # the user gets them when the file runs
            warnings.simplefilter("ignore")
            tree = ast.parse(source, name)
            return tree, compile(tree, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"the step's file {name} is not valid Python: {error}") from None


class Line(StepStart):
    """One pass through a line. The header of a loop or a function stands for the start of its body."""

    def __init__(self, name: str, filename: str, source: str | bytes, line: int) -> None:
        self.description = f"a pass through {name}, line {line}"
        self._is_my_file = lru_cache(maxsize=4096)(lambda known: filename in (known, os.path.realpath(known)))
        tree, module = _parsed(source, name)
        scopes: dict[int | None, tuple[str, int]] = {}
        for code in _outermost_first(module):
            scopes = {number: _scope(code) for _, _, number in code.co_lines() if number} | scopes
        if line not in scopes:
            raise ValueError(f"{name} has no code on line {line}, so that line cannot be a step")
        headers = {node.lineno: node for node in ast.walk(tree) if isinstance(node, _Header)}
        inside = headers[line].body if line in headers else []
        lines = (number for inner in inside for number in range(inner.lineno, (inner.end_lineno or 0) + 1))
        self.line = next((number for number in lines if number in scopes), line)
        self._scope = scopes[self.line]
        self._is_loop = isinstance(headers.get(self.line), _Loop)
        self._is_whole_loop = self._is_loop and self.line == line

    @classmethod
    def in_file(cls, name: str, line: int) -> "Line":
        path = os.path.realpath(os.path.expanduser(name))
        try:
            with open(path, "rb") as file:
                return cls(name, path, file.read(), line)
        except OSError as error:
            raise ValueError(f"the step's file {name} cannot be read: {error.strerror}") from None

    @classmethod
    def in_cell(cls, filename: str, line: int) -> "Line":
        return cls("this cell", filename, "".join(linecache.getlines(filename)), line)

    def is_in(self, code: CodeType, qualname: str, module: object) -> bool:
        return _scope(code) == self._scope and self._is_my_file(code.co_filename) and bool(self.offsets(code))

    def offsets(self, code: CodeType) -> frozenset[int]:
        """Python comes back to a line to finish a long call or a `with`. Those are not passes."""
        own = {offset for start, end, line in code.co_lines() if line == self.line for offset in range(start, end)}
        instructions = body(code) if own else []
        if self._is_whole_loop:
            jumps = (instruction for instruction in instructions if instruction.opcode in dis.hasjrel + dis.hasjabs)
            return frozenset(
                sorted(jump.argval for jump in jumps if jump.argval in own and jump.argval < jump.offset)[:1]
            )
        entries = [
            instruction
            for before, instruction in zip([None, *instructions], instructions, strict=False)
            if instruction.offset in own and (before is None or before.offset not in own)
        ]
        # The compiler copies the body of a `finally`. It also copies the test of a `while`, which starts only once.
        copies = entries[:1] if self._is_loop else entries
        return frozenset(
            instruction.offset
            for instruction in copies
            if (instruction.opcode, instruction.arg) == (copies[0].opcode, copies[0].arg)
        )
