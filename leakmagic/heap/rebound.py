"""Variables that each run assigns before it reads them, and that so carry nothing over."""

import dis
from collections.abc import Iterable
from types import CodeType

from leakmagic.heap.roots import Root, Tier
from leakmagic.runtime.frames import is_function, own_stack
from leakmagic.runtime.origin import is_library

_NOT_LOCAL = ("NAME", "GLOBAL", "DEREF")


def _stored_first(instructions: Iterable[dis.Instruction], places: tuple[str, ...]) -> frozenset[str]:
    """Return the variables that these instructions assign before they read them."""
    is_stored_first: dict[str, bool] = {}
    for instruction in instructions:
        words = instruction.opname.split("_")
        if words[0] in ("LOAD", "STORE") and words[1] in places:
            # From 3.13, one instruction can name two variables.
            names = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
            for name, action in zip(names, (word for word in words if word in ("LOAD", "STORE")), strict=False):
                is_stored_first.setdefault(name, action == "STORE")
        elif type(instruction.argval) is CodeType:
            is_stored_first = dict.fromkeys(instruction.argval.co_names, False) | is_stored_first
    return frozenset(name for name, is_stored in is_stored_first.items() if is_stored)


def rebound_names(codes: Iterable[CodeType], first_line: int = 0) -> frozenset[str]:
    """Return the variables that this code, from `first_line` on, assigns before it reads them."""
    instructions = []
    for code in codes:
        lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
        instructions += [
            instruction
            for instruction in dis.get_instructions(code)
            if (lines.get(instruction.offset) or 0) >= first_line
        ]
    return _stored_first(instructions, _NOT_LOCAL)


def _innermost_loop(code: CodeType, offset: int) -> list[dis.Instruction]:
    instructions = list(dis.get_instructions(code))
    jumps = (instruction for instruction in instructions if instruction.opcode in (*dis.hasjrel, *dis.hasjabs))
    # Handlers and awaits jump back too, but with no interrupt check; some of those lie at the end of the code.
    around = [jump for jump in jumps if jump.argval <= offset <= jump.offset and "NO_INTERRUPT" not in jump.opname]
    start = max((jump.argval for jump in around), default=0)
    end = max((jump.offset for jump in around if jump.argval == start), default=-1)
    return [instruction for instruction in instructions if start <= instruction.offset <= end]


class LoopVariables:
    """The rebound variables of the loops in which a followed job took its step.

    Each code object is judged once, so that signatures stay the same.
    """

    def __init__(self) -> None:
        self._locals: dict[CodeType, frozenset[str]] = {}
        self._globals: dict[int, frozenset[str]] = {}

    def learn(self) -> None:
        """Note the rebound variables of the loops that this thread is in now."""
        for frame in own_stack():
            code = frame.f_code
            if code not in self._locals and not is_library(code.co_filename):
                loop = _innermost_loop(code, frame.f_lasti)
                self._locals[code] = _stored_first(loop, ("FAST", "DEREF"))
                if not is_function(frame):
                    self._globals.setdefault(id(frame.f_globals), _stored_first(loop, _NOT_LOCAL))

    def ranked(self, root: Root) -> Root:
        """Return the root, moved to the rebound tier if it is one of those variables."""
        names = self._locals.get(root.code, ()) if root.code else self._globals.get(id(root.scope), ())
        is_rebound = root.tier <= Tier.FRAME and (root.variable or root.name) in names
        return root._replace(tier=Tier.REBOUND) if is_rebound else root
