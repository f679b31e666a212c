"""Which modules are worth computing again in the backward pass."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from leakmagic.features.peak.models import Module
from leakmagic.features.peak.rows import pattern
from leakmagic.heap.links import Via

_MOST_NAMES = 3


class Checkpoint(NamedTuple):
    """A way to keep fewer activations."""

    path: str
    saving: int
    segments: int = 0
    """Into which to cut a sequence; 0 if each of the modules is checkpointed whole."""


def best_checkpoint(activations: Iterable[tuple[Module, int]]) -> Checkpoint | None:
    """Return the way that saves the most. The activations' modules and bytes come in the order of their saving."""
    parts: dict[Module, dict[Module, list[int]]] = defaultdict(lambda: defaultdict(list))
    for module, size in activations:
        while module.parent:
            parts[module.parent][module].append(size)
            module = module.parent
    ways = (way for parent, own in parts.items() for way in _ways(parent, own, parts))
    return max(ways, key=lambda way: way.saving, default=None)


def _ways(
    parent: Module, own: dict[Module, list[int]], parts: dict[Module, dict[Module, list[int]]]
) -> Iterator[Checkpoint]:
    """Yield the ways to checkpoint one module's parts."""
    # A mere list of modules cannot be called.
    blocks = {
        block: sizes for block, sizes in own.items() if block.is_sequence or not _is_numbered(parts.get(block, ()))
    }
    if len(blocks) > 1 and (_is_numbered(blocks) or len(blocks) <= _MOST_NAMES):
        paths = [block.written for block in blocks]
        names = [pattern(paths)] if _is_numbered(blocks) else paths
        yield Checkpoint(", ".join(path.spell() for path in names), _saving(list(blocks.values())))
    if parent.is_sequence and (segments := round(math.sqrt(len(own)))) > 1:
        layers = list(own.values())
        cuts = [len(layers) * n // segments for n in range(segments + 1)]
        pieces = [[size for layer in layers[cuts[n] : cuts[n + 1]] for size in layer] for n in range(segments)]
        yield Checkpoint(parent.written.spell(), _saving(pieces), segments)


def _is_numbered(modules: Iterable[Module]) -> bool:
    return {module.path.steps[-1].via for module in modules} == {Via.INDEX}


def _saving(pieces: list[list[int]]) -> int:
    """Return the bytes that checkpointing these pieces saves.

    Each piece still keeps its input, taken to be the first that it saved, and one piece at a time is whole again.
    """
    return sum(sum(sizes[1:]) for sizes in pieces) - max(sum(sizes[1:]) for sizes in pieces)
