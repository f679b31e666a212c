"""`resize` refuses an array with one reference too many."""

import sys

import numpy as np
from repeating import repeat

array, kept = np.zeros(1), []


class Buffer:
    data = np.zeros(1)


def step():
    kept.append(bytes(50_000))
    if sys.version_info < (3, 14):  # from then on, numpy resizes only a local
        array.resize(len(kept))
        Buffer.data.resize(len(kept))
    local = np.zeros(1)
    local.resize(2)
    np.ndarray.resize(local, 3)


repeat(step)
print(array.size, np.ndarray.resize.__name__)
