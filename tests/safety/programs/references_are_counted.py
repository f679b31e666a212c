"""No object has more references than the job gave it."""

import sys

from repeating import repeat

kept, table, counts = [], {"a": [], "b": []}, set()


def step():
    kept.append(bytes(50_000))
    for rows in table.values():
        rows.append(bytes(20_000))
    local = []
    counts.add((sys.getrefcount(kept), sys.getrefcount(table["a"]), sys.getrefcount(local)))


repeat(step)
print(counts)
