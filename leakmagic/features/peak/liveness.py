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
    """Of one code object's variables."""

    def __init__(self, code: CodeType) -> None:
        self._code, bytecode = code, dis.Bytecode(code)
        self._instructions = list(bytecode)
        self._at = {one.offset: at for at, one in enumerate(self._instructions)}
        self._lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
        self._handlers = [(one.start, one.end, one.target) for one in getattr(bytecode, "exception_entries", ())]
        # Python 3.10 has no such table.
        setups = (one for one in self._instructions if one.opname.startswith("SETUP_") and one.opcode in dis.hasjrel)
        self._handlers += ((one.offset, one.argval, one.argval) for one in setups)

    def _actions(self, one: dis.Instruction, name: str) -> list[str]:
        """LOAD, STORE or DELETE. From 3.13 one instruction can name two variables."""
        words = one.opname.split("_")
        if words[0] in ("LOAD", "STORE", "DELETE") and words[1] in _PLACES:
            names = one.argval if type(one.argval) is tuple else [one.argval]
            actions = (word for word in words if word in ("LOAD", "STORE", "DELETE"))
            return [action for found, action in zip(names, actions, strict=False) if found == name]
        return ["LOAD"] * (type(one.argval) is CodeType and name in mentions(one.argval))

    def lines(self, name: str, *actions: str) -> list[int]:
        """Those that do one of these to it."""
        found = (one for one in self._instructions if not set(actions).isdisjoint(self._actions(one, name)))
        return sorted({line for one in found if (line := self._lines.get(one.offset))})

    def may_be_new(self, name: str, line: int, offset: int) -> bool:
        """Whether a frame at this offset may have got past an assignment to it on that line."""
        on_line = (one for one in self._instructions if self._lines.get(one.offset) == line)
        stores = [one.offset for one in on_line if "STORE" in self._actions(one, name)]
        return bool(stores) and (self._lines.get(offset) != line or offset > stores[0])

    def _successors(self, at: int) -> Iterator[int]:
        one = self._instructions[at]
        if one.opname not in (*_ENDS, *_ALWAYS_JUMP) and at + 1 < len(self._instructions):
            yield at + 1
        if one.opcode in (*dis.hasjrel, *dis.hasjabs):
            yield self._at[one.argval]
        yield from (self._at[target] for start, end, target in self._handlers if start <= one.offset < end)

    def is_read(self, name: str, line: int) -> bool:
        """On that line or after it, before it is bound anew."""
        code = self._code
        if name in (*code.co_cellvars, *code.co_freevars) or not _READ_ANY.isdisjoint(code.co_names):
            return True
        on_line = [at for at, one in enumerate(self._instructions) if self._lines.get(one.offset) == line]
        # A statement of several lines may have loaded it already.
        first = min(on_line, default=0)
        while first and not self._instructions[first - 1].opname.startswith(("STORE", "POP", "DELETE", "FOR_ITER")):
            first -= 1
        is_magic = "run_line_magic" in code.co_names or "run_cell_magic" in code.co_names
        seen = {first, *on_line}
        pending = list(seen)
        for at in pending:
            one = self._instructions[at]
            actions = self._actions(one, name)
            is_in_magic = is_magic and one.opname == "LOAD_CONST" and is_word_in(name, one.argrepr)
            if actions[:1] == ["LOAD"] or is_in_magic:
                return True
            following = [] if actions else [after for after in self._successors(at) if after not in seen]
            seen.update(following)
            pending += following
        return not on_line
