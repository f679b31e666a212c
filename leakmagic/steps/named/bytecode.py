"""Inserts `not CONSTANT` into the bytecode of Python 3.10 and 3.11, and keeps its lines and handlers."""

import dis
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate
from types import CodeType
from typing import Any

_Position = tuple[Any, ...]  # the line and, from 3.11, the last line and the columns


@dataclass
class _Instruction:
    """Offsets and sizes are in units of two bytes."""

    opcode: int
    argument: int
    position: _Position
    caches: int = 0
    target: int | None = None
    """Of a jump, in the old code."""

    @property
    def size(self) -> int:
        return max(1, (self.argument.bit_length() + 7) // 8) + self.caches

    def encoded(self) -> bytes:
        *high, low = self.argument.to_bytes(self.size - self.caches, "big")
        prefix = [byte for part in high for byte in (dis.EXTENDED_ARG, part)]
        return bytes([*prefix, self.opcode, low]) + bytes(2 * self.caches)


def _positions(code: CodeType) -> list[_Position]:
    if sys.version_info >= (3, 11):
        return list(code.co_positions())
    return [(line,) for start, end, line in code.co_lines() for _ in range(start, end, 2)]


def with_test(code: CodeType, offsets: Collection[int], constant: object, *, on_jumps: bool) -> CodeType:
    """The test comes before each of `offsets`. A jump to one of those makes the test too if `on_jumps`."""
    old, positions = list(dis.get_instructions(code)), _positions(code)
    test = [("LOAD_CONST", len(code.co_consts)), ("UNARY_NOT", 0), ("POP_TOP", 0)]
    new: list[_Instruction] = []
    index_of: dict[int, int] = {}  # by old offset
    for instruction, end in zip(old, [*(successor.offset for successor in old[1:]), len(code.co_code)], strict=True):
        position, index = positions[instruction.offset // 2], len(new)
        if instruction.offset in offsets:
            new += (_Instruction(dis.opmap[name], argument, position) for name, argument in test)
        index_of[instruction.offset] = index if on_jumps else len(new)
        if instruction.opcode != dis.EXTENDED_ARG:
            target = instruction.argval if instruction.opcode in dis.hasjrel + dis.hasjabs else None
            new.append(
                _Instruction(
                    instruction.opcode, instruction.arg or 0, position, (end - instruction.offset) // 2 - 1, target
                )
            )
    index_of[len(code.co_code)] = len(new)
    starts = _aim_jumps(new, index_of)
    units = [instruction.position for instruction in new for _ in range(instruction.size)]
    tables: dict[str, Any] = {"co_linetable": bytes(_line_table(units, code.co_firstlineno))}
    if sys.version_info >= (3, 11):
        moved = {offset: starts[index] for offset, index in index_of.items()}
        tables["co_exceptiontable"] = bytes(_exception_table(code, moved))
    return code.replace(
        co_code=b"".join(instruction.encoded() for instruction in new),
        co_consts=(*code.co_consts, constant),
        co_stacksize=code.co_stacksize + 1,
        **tables,
    )


def _aim_jumps(instructions: list[_Instruction], index_of: dict[int, int]) -> list[int]:
    """Returns where each instruction starts. A jump that gets longer may need a prefix, which moves the others."""
    starts: list[int] = []
    while starts != (starts := [0, *accumulate(instruction.size for instruction in instructions)]):
        for instruction, end in zip(instructions, starts[1:], strict=True):
            if instruction.target is not None:
                instruction.argument = abs(
                    starts[index_of[instruction.target]] - (0 if instruction.opcode in dis.hasjabs else end)
                )
    return starts


def _six_bit_groups(number: int) -> list[int]:
    """The lowest first."""
    return [number >> shift & 63 for shift in range(0, number.bit_length() or 1, 6)]


def _line_table(units: list[_Position], previous: int) -> Iterator[int]:
    """Encode a line table, as in CPython's Objects/lnotab_notes.txt (3.10) and Objects/locations.md (3.11)."""
    for line, *rest in units:
        if line is None:
            yield from [0xF8] if rest else [2, 0x80]
            continue
        change, previous = line - previous, line
        if rest:
            yield 0xF0
            columns = (0 if column is None else column + 1 for column in rest[1:])
            for number in (abs(change) << 1 | (change < 0), rest[0] - line, *columns):
                *groups, last = _six_bit_groups(number)
                yield from [*(group | 64 for group in groups), last]
        else:
            while change != (part := max(-127, min(127, change))):
                yield from [0, part & 255]
                change -= part
            yield from [2, change & 255]


def _exception_table(code: CodeType, moved: dict[int, int]) -> Iterator[int]:
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        start, mark = moved[entry.start], 128
        for number in (start, moved[entry.end] - start, moved[entry.target], entry.depth << 1 | entry.lasti):
            *groups, last = reversed(_six_bit_groups(number))
            for group in [*(group | 64 for group in groups), last]:
                yield group | mark
                mark = 0
