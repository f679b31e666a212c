"""Reachability and rings, against a plain search."""

import numpy as np
import pytest

from leakmagic.heap.reach import origins, rings


def reached(edges, starts):
    found = set(starts)
    while more := {target for source, target in edges if source in found} - found:
        found |= more
    return found


@pytest.mark.parametrize("seed", range(60))
def test_random_graph(seed):
    random = np.random.default_rng(seed)
    count = int(random.integers(1, 30))
    sources, targets = random.integers(count, size=(2, int(random.integers(0, 2 * count))))
    starts, edges = random.integers(count, size=int(random.integers(0, 3))), list(zip(sources, targets, strict=True))
    onward = [reached(edges, [target for source, target in edges if source == vertex]) for vertex in range(count)]

    found, numbers = origins(count, sources, targets, starts), rings(count, sources, targets)

    assert set(np.flatnonzero(found >= 0)) == reached(edges, starts)
    assert all(
        start in starts and vertex in reached(edges, [start]) for vertex, start in enumerate(found) if start >= 0
    )
    for one in range(count):
        ring = {other for other in onward[one] if one in onward[other]}
        assert set(np.flatnonzero((numbers == numbers[one]) & (numbers >= 0))) == ring
