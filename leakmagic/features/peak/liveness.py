"""Whether code will read a variable again, from its bytecode. In doubt, it will."""

import dis
import re
from collections.abc import Iterator
from types import CodeType

from leakmagic.explain.mentions import mentions

_PLACES = ("FAST", "NAME", "GLOBAL", "DEREF")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_ABSOLUTE")
_READ_ANY = frozenset(("locals", "globals", "vars", "eval", "exec"))


def is_word_in(name: str, text: str) -> bool:
    return name in re.findall(r"\w+", text)


class Liveness:
    """Follows the reads and writes of one code object's variables."""

    def __init__(self, code: CodeType) -> None:
        self._code, bytecode = code, dis.Bytecode(code)
        self._instructions = list(bytecode)
        self._indices = {op.offset: index for index, op in enumerate(self._instructions)}
        self._lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
        self._handlers = [
            (entry.start, entry.end, entry.target) for entry in getattr(bytecode, "exception_entries", ())
        ]
        # Python 3.10 has no such table.
        setups = (op for op in self._instructions if op.opname.startswith("SETUP_") and op.opcode in dis.hasjrel)
        self._handlers += ((setup.offset, setup.argval, setup.argval) for setup in setups)

    def _actions(self, op: dis.Instruction, name: str) -> list[str]:
        """Return what an instruction does to a variable: LOAD, STORE or DELETE. From 3.13 it can name two."""
        words = op.opname.split("_")
        if words[0] in ("LOAD", "STORE", "DELETE") and words[1] in _PLACES:
            names = op.argval if type(op.argval) is tuple else [op.argval]
            actions = (word for word in words if word in ("LOAD", "STORE", "DELETE"))
            return [action for found, action in zip(names, actions, strict=False) if found == name]
        is_in_inner_function = type(op.argval) is CodeType and name in mentions(op.argval)
        return ["LOAD"] if is_in_inner_function else []

    def lines(self, name: str, *actions: str) -> list[int]:
        """Return the lines that do one of these actions to a variable."""
        found = (op for op in self._instructions if not set(actions).isdisjoint(self._actions(op, name)))
        return sorted({line for op in found if (line := self._lines.get(op.offset))})

    def may_be_new(self, name: str, line: int, offset: int) -> bool:
        """Return whether a frame at this offset may have got past an assignment to the variable on that line."""
        on_line = (op for op in self._instructions if self._lines.get(op.offset) == line)
        stores = [op.offset for op in on_line if "STORE" in self._actions(op, name)]
        return bool(stores) and (self._lines.get(offset) != line or offset > stores[0])

    def _successors(self, index: int) -> Iterator[int]:
        op = self._instructions[index]
        if op.opname not in (*_ENDS, *_ALWAYS_JUMP) and index + 1 < len(self._instructions):
            yield index + 1
        if op.opcode in (*dis.hasjrel, *dis.hasjabs):
            yield self._indices[op.argval]
        yield from (self._indices[target] for start, end, target in self._handlers if start <= op.offset < end)

    def is_read(self, name: str, line: int) -> bool:
        """Return whether a variable may be read on that line or after it, before it is bound anew."""
        code = self._code
        if name in (*code.co_cellvars, *code.co_freevars) or not _READ_ANY.isdisjoint(code.co_names):
            return True
        on_line = [index for index, op in enumerate(self._instructions) if self._lines.get(op.offset) == line]
        # A statement of several lines may have loaded it already.
        first = min(on_line, default=0)
        while first and not self._instructions[first - 1].opname.startswith(("STORE", "POP", "DELETE", "FOR_ITER")):
            first -= 1
        is_magic = "run_line_magic" in code.co_names or "run_cell_magic" in code.co_names
        seen = {first, *on_line}
        pending = list(seen)
        for index in pending:
            op = self._instructions[index]
            actions = self._actions(op, name)
            is_in_magic = is_magic and op.opname == "LOAD_CONST" and is_word_in(name, op.argrepr)
            if actions[:1] == ["LOAD"] or is_in_magic:
                return True
            following = [] if actions else [after for after in self._successors(index) if after not in seen]
            seen.update(following)
            pending += following
        return not on_line
