"""The axis along which a tensor or an array grows."""

from collections.abc import Iterable

import numpy as np

from leakmagic.heap.kinds import Family
from leakmagic.heap.names import Names
from leakmagic.heap.region import Region

Sizes = tuple[int, ...]
"""The shape of a tensor or an array."""
_MOST_SHAPES = 8


def shapes_in(names: Names, region: Region) -> set[Sizes]:
    """Return the shapes of the region's heaviest tensors and arrays."""
    found = np.flatnonzero(region.are(Family.TENSOR, Family.ARRAY))
    heaviest = found[np.argsort(-region.weights[found])[:_MOST_SHAPES]] if len(found) else found
    return set(map(names.shape, region.nodes[heaviest].tolist()))


def grown_axis(shape: Sizes, earlier: Iterable[Sizes]) -> int | None:
    """Return the axis along which a tensor has grown to `shape`, or None unless its earlier shapes agree on one."""
    axes = set()
    for old in earlier:
        if len(old) != len(shape):
            continue
        differing = [axis for axis, size in enumerate(shape) if old[axis] != size]
        if len(differing) == 1 and old[differing[0]] < shape[differing[0]]:
            axes.add(differing[0])
    return axes.pop() if len(axes) == 1 else None
