"""Many pieces of memory as a few rows, with the same bytes for each role."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from leakmagic.heap.links import ENTRY_VIAS, Step, Via
from leakmagic.heap.paths import Path, common_steps
from leakmagic.report import PeakPart, Role
from leakmagic.units import plural

MOST_ROWS = 12
NOTABLE_SHARE = 0.005
_LEAST_ROW = 10_000
_EACH, _ANY = Step(Via.EACH), Step(Via.ATTRIBUTE, "*")


class Piece(NamedTuple):
    """Memory with one role, on one device."""

    role: Role
    device: str
    bytes: int
    path: Path | None = None
    """None if it is too small to be named."""
    likeness: Hashable = None
    """Pieces that share this make one row."""
    detail: str = ""
    noun: str = "tensor"
    """By which a row counts its pieces; empty if it does not."""


def erased(path: Path, names: bool = False) -> Path:
    """Return a path with `[*]` for each position, and with `names` for each key too."""
    steps = (_EACH if step.via in ENTRY_VIAS and (names or type(step.key) is not str) else step for step in path.steps)
    return Path(path.root, tuple(steps))


def pattern(paths: Sequence[Path]) -> Path:
    """Return what paths from one root share: `[*]` where only their entries differ, and `.*` for any other stretch."""
    head, tail = common_steps(path.steps for path in paths), common_steps(path.steps[::-1] for path in paths)
    if all(len(path.steps) == len(head) for path in paths):
        return Path(paths[0].root, tuple(head))
    shortest = min(len(path.steps) for path in paths)
    tail = tail[: shortest - 1] or tail
    return Path(paths[0].root, (*head[: shortest - len(tail)], _ANY, *tail[::-1]))


def rows(pieces: Sequence[Piece]) -> tuple[PeakPart, ...]:
    """Return the rows, largest first. Pieces that get no row of their own share one for each role."""
    groups: dict[Hashable, list[Piece]] = defaultdict(list)
    for piece in pieces:
        groups[piece.role, piece.device, piece.path and piece.path.root, piece.likeness].append(piece)
    least = max(_LEAST_ROW, NOTABLE_SHARE * _bytes(pieces))
    parts, rest = list[PeakPart](), defaultdict[Role, list[list[Piece]]](list)
    for group in sorted(groups.values(), key=_bytes, reverse=True):
        if group[0].path and _bytes(group) >= least and len(parts) < MOST_ROWS:
            parts.append(_row(group))
        else:
            rest[group[0].role].append(group)
    for role, small in rest.items():
        size = sum(map(_bytes, small))
        parts.append(_row(small[0]) if len(small) == 1 and small[0][0].path else PeakPart(role, "(the rest)", size))
    return tuple(sorted((part for part in parts if part.bytes), key=lambda part: -part.bytes))


def _bytes(pieces: Iterable[Piece]) -> int:
    return sum(piece.bytes for piece in pieces)


def _row(group: list[Piece]) -> PeakPart:
    first, details = group[0], Counter[str]()
    for piece in group:
        details[piece.detail] += piece.bytes
    detail = details.most_common(1)[0][0]
    if len(group) > 1 and first.noun:
        detail = f"{plural(len(group), first.noun)}, {'each' if len(details) == 1 else 'such as'} {detail}"
    if first.device != "cpu" and f" on {first.device}" not in detail:
        detail = f"{detail} on {first.device}".lstrip()
    path = pattern(list(dict.fromkeys(piece.path for piece in group if piece.path)))
    return PeakPart(first.role, path.spell(), _bytes(group), detail)
