"""Where a named step starts."""

import dis
from types import CodeType, FrameType, FunctionType

Key = tuple[str, int, str]


def key(code: CodeType) -> Key:
    """Return a key for the code that also fits the copies which we or a compiler make of it."""
    return code.co_filename, code.co_firstlineno, code.co_name


def body(code: CodeType) -> list[dis.Instruction]:
    """Return the code's instructions, without those that set up the frame."""
    instructions = list(dis.get_instructions(code))
    starts = (
        index + 1 for index, instruction in enumerate(instructions) if instruction.opname in ("RESUME", "GEN_START")
    )
    return instructions[next(starts, 0) :]


class StepStart:
    """The start of a function, or a line."""

    description: str
    line = 0
    """0 for a function."""

    def is_in(self, code: CodeType, qualname: str, module: object) -> bool:
        """Judged by names alone, so it can be asked of code that has not run."""
        raise NotImplementedError

    def offsets(self, code: CodeType) -> frozenset[int]:
        """Return the offsets of the instructions at which a step starts, in code that has the place."""
        raise NotImplementedError

    def function(self) -> FunctionType | None:
        """What the step's name means at this moment, if anything."""
        return None

    def may_come_to_be_in(self, code: CodeType) -> bool:
        return False

    def counts(self, frame: FrameType) -> bool:
        """Functions and instances share code, so a frame that is at the place may still be another's."""
        return True
