"""A way from a name to an object, as plain values, and its spelling."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from leakmagic.heap.links import ENTRY_VIAS, Step, Via

LONGEST_PATH = 200
_LONGEST_EXCERPT = 40
_SPACE = re.compile(r"\s")  # compiled between runs, it would make re's cache grow
# nn.Module files these under its own names; users write `model.fc.weight`.
MODULE_TABLES = [Step(Via.ATTRIBUTE, name) for name in ("_modules", "_parameters", "_buffers")]


class Path(NamedTuple):
    """A root's name, and the references that lead on from it."""

    root: str
    steps: tuple[Step, ...] = ()

    def then(self, *steps: Step) -> "Path":
        return Path(self.root, self.steps + steps)

    def segments(self) -> list[tuple[str, int]]:
        """Return the path as source would spell it, in pieces, each with the number of steps taken so far."""
        pieces = [(self.root, 0)]
        for taken, step in enumerate(self.steps, 1):
            text = spell_step(step)
            if taken > 1 and self.steps[taken - 2] in MODULE_TABLES and step.via in (Via.KEY, Via.EACH):
                pieces.pop()
                name = "*" if step.via is Via.EACH else excerpt(str(step.key))
                text = f"[{name}]" if name.isdigit() else f".{name}"
            pieces.append((text, taken))
        return pieces

    def spell(self) -> str:
        return join_path([text for text, _ in self.segments()])


def common_path(paths: Sequence[Path]) -> Path:
    """Return what the paths share, with `[*]` where only their entries differ."""
    roots = {path.root for path in paths}
    steps = common_steps(path.steps for path in paths)
    return Path(roots.pop() if len(roots) == 1 else "globals()[*]", tuple(steps))


def common_steps(ways: Iterable[Sequence[Step]]) -> list[Step]:
    steps = []
    for column in zip(*ways, strict=False):
        if len(set(column)) > 1 and not all(step.via in ENTRY_VIAS for step in column):
            break
        steps.append(column[0] if len(set(column)) == 1 else Step(Via.EACH))
    return steps


def spell_step(step: Step) -> str:
    match step.via:
        case Via.ATTRIBUTE if step.key.isdigit():  # a layer of a Sequential
            return f"[{excerpt(step.key)}]"
        case Via.ATTRIBUTE:
            return f".{excerpt(step.key)}"
        case Via.INDEX:
            return f"[{step.key}]"
        case Via.KEY if type(step.key) is str:
            return f"[{excerpt(step.key)!r}]"
        case Via.KEY if abs(step.key) < 10**_LONGEST_EXCERPT:
            return f"[{step.key}]"
        case Via.CLOSURE:
            return f" → closure {step.key!r}"
        case Via.LOCAL:
            return f" → local {step.key!r}"
        case Via.SAVED:
            return f" → saved {step.key}"
        case Via.EACH:
            return "[*]"
        case Via.UNNAMED:
            return f" → {excerpt(step.key[0])}"
    return "[…]"


def label(step: Step | None) -> str:
    """Return a step's text for an arrow or a row. It may be empty, since the next object is named there anyway."""
    return "" if step is None or step.via is Via.UNNAMED else spell_step(step).removeprefix(" → ")


def excerpt(text: str) -> str:
    """Return the start of a text, on one line."""
    text = _SPACE.sub(" ", text[: _LONGEST_EXCERPT + 1])
    return text if len(text) <= _LONGEST_EXCERPT else text[: _LONGEST_EXCERPT - 1] + "…"


def join_path(pieces: Sequence[str]) -> str:
    """Join the pieces, leaving out the middle of a path that is too long. The ends say most."""
    path = "".join(pieces)
    half = (LONGEST_PATH - 3) // 2
    return path if len(path) <= LONGEST_PATH else f"{path[:half]} … {path[-half:]}"
