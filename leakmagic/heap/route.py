"""A way from a name to an object, which can be followed again after a run and holds nothing on the way."""

import enum
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from leakmagic.heap.classes import is_a
from leakmagic.heap.links import Step, Via, follow
from leakmagic.heap.reader import Reader

LONGEST_PATH = 200
_LONGEST_EXCERPT = 40
RESULT_NAME = re.compile(r"_{1,3}|_\d+")
"""IPython's names for what cells have shown."""
_SPACE = re.compile(r"\s")  # compiled between runs, it would make re's cache grow
# nn.Module files these under its own names; users write `model.fc.weight`.
_MODULE_TABLES = [Step(Via.ATTRIBUTE, name) for name in ("_modules", "_parameters", "_buffers")]


class Tier(enum.IntEnum):
    """How well the user knows a name. A path comes from the best tier that has one."""

    USER = 0
    LIBRARY = 1
    SHELL = 2
    PLUMBING = 3  # the kernel's messaging and history, or the test runner's: never the user's leak


@dataclass(frozen=True, eq=False)
class Root:
    name: str  # empty when the keys or the captured variables of `obj` are the names
    obj: Any = field(repr=False)
    tier: Tier
    loop_variables: tuple[str, ...] = ()


def module_roots() -> list[Root]:
    modules = [(name, module) for name, module in sys.modules.copy().items() if is_a(module, type(sys))]
    return [Root(name, module, Tier.LIBRARY) for name, module in modules if type(name) is str]


@dataclass(frozen=True)
class Route:
    root: Root
    steps: tuple[Step, ...] = ()

    def then(self, *steps: Step) -> "Route":
        return Route(self.root, self.steps + steps)

    def resolve(self, reader: Reader) -> list[Any]:
        objects = [self.root.obj]
        for step in self.steps:
            objects = [child for obj in objects for child in follow(reader, obj, step)]
        return objects

    def segments(self) -> list[tuple[str, int]]:
        """The route as source would spell it, in pieces, each with the number of steps taken so far."""
        pieces = [(self.root.name, 0)] if self.root.name else []
        for taken, step in enumerate(self.steps, 1):
            text = spell_step(step)
            if not pieces:
                text = _spell_first(step)
            elif taken > 1 and self.steps[taken - 2] in _MODULE_TABLES and step.via in (Via.KEY, Via.EACH):
                pieces.pop()
                name = "*" if step.via is Via.EACH else excerpt(str(step.key))
                text = f"[{name}]" if name.isdigit() else f".{name}"
            pieces.append((text, taken))
        return pieces or [("globals()", 0)]

    def spell(self) -> str:
        return join_path([text for text, _ in self.segments()])


def _spell_first(step: Step) -> str:
    if step.via in (Via.KEY, Via.CLOSURE) and str(step.key).isidentifier():
        return str(step.key)
    return ("step" if step.via is Via.ATTRIBUTE else "globals()") + spell_step(step)


def spell_step(step: Step) -> str:
    match step.via:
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


def excerpt(text: str) -> str:
    text = _SPACE.sub(" ", text[: _LONGEST_EXCERPT + 1])
    return text if len(text) <= _LONGEST_EXCERPT else text[: _LONGEST_EXCERPT - 1] + "…"


def join_path(pieces: Sequence[str]) -> str:
    """One line within the limit. The ends say most, so the middle gives way."""
    path = "".join(pieces)
    half = (LONGEST_PATH - 3) // 2
    return path if len(path) <= LONGEST_PATH else f"{path[:half]} … {path[-half:]}"
