"""Variables that each run assigns before it reads them, and that so carry nothing over."""

import dis
from collections.abc import Iterable
from types import CodeType

from leakmagic.heap.roots import Root, Tier
from leakmagic.runtime.frames import own_stack
from leakmagic.runtime.origin import is_library

_NOT_LOCAL = ("NAME", "GLOBAL", "DEREF")


def _stored_first(instructions: Iterable[dis.Instruction], places: tuple[str, ...]) -> frozenset[str]:
    is_stored_first: dict[str, bool] = {}
    for one in instructions:
        words = one.opname.split("_")
        if words[0] in ("LOAD", "STORE") and words[1] in places:
            # From 3.13, one instruction can name two variables.
            names = one.argval if type(one.argval) is tuple else [one.argval]
            for name, action in zip(names, (word for word in words if word in ("LOAD", "STORE")), strict=False):
                is_stored_first.setdefault(name, action == "STORE")
        elif type(one.argval) is CodeType:
            is_stored_first = dict.fromkeys(one.argval.co_names, False) | is_stored_first
    return frozenset(name for name, is_stored in is_stored_first.items() if is_stored)


def rebound_names(codes: Iterable[CodeType], first_line: int = 0) -> frozenset[str]:
    """Of this code, from that line on."""
    instructions = []
    for code in codes:
        lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
        instructions += [one for one in dis.get_instructions(code) if (lines.get(one.offset) or 0) >= first_line]
    return _stored_first(instructions, _NOT_LOCAL)


def _innermost_loop(code: CodeType, offset: int) -> list[dis.Instruction]:
    instructions = list(dis.get_instructions(code))
    jumps = (one for one in instructions if one.opcode in (*dis.hasjrel, *dis.hasjabs))
    # Handlers and awaits jump back too, but with no interrupt check; some of those lie at the end of the code.
    around = [one for one in jumps if one.argval <= offset <= one.offset and "NO_INTERRUPT" not in one.opname]
    start = max((one.argval for one in around), default=0)
    end = max((one.offset for one in around if one.argval == start), default=-1)
    return [one for one in instructions if start <= one.offset <= end]


class LoopVariables:
    """Of the loops in which a followed job took its step. Each code is judged once, so that signatures stay."""

    def __init__(self) -> None:
        self._locals: dict[CodeType, frozenset[str]] = {}
        self._globals: dict[int, frozenset[str]] = {}

    def learn(self) -> None:
        for one in own_stack():
            code = one.frame.f_code
            if code not in self._locals and not is_library(code.co_filename):
                loop = _innermost_loop(code, one.frame.f_lasti)
                self._locals[code] = _stored_first(loop, ("FAST", "DEREF"))
                if not one.is_function:
                    self._globals.setdefault(id(one.frame.f_globals), _stored_first(loop, _NOT_LOCAL))

    def ranked(self, root: Root) -> Root:
        names = self._locals.get(root.code, ()) if root.code else self._globals.get(id(root.scope), ())
        is_rebound = root.tier <= Tier.FRAME and (root.variable or root.name) in names
        return root._replace(tier=Tier.REBOUND) if is_rebound else root
