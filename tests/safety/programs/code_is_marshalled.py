"""A step's code can be marshalled, and runs once it has been loaded again."""

import marshal
import types

from repeating import repeat

kept = []


def step(grows=True):
    if not grows:
        return 1
    kept.append(bytes(50_000))
    results.append(types.FunctionType(marshal.loads(marshal.dumps(step.__code__)), {})(False))
    return 0


results = []
repeat(step)
print(sum(results))
