"""The job can recurse as deep as under `python`, and step close to its limit."""

# ways: followed
import sys

kept = []


def depth(level=0):
    try:
        return depth(level + 1)
    except RecursionError:
        return level


def step():
    kept.append(bytes(50_000))


def step_at(level):
    return step_at(level - 1) if level else step()


sys.setrecursionlimit(300)
print(deepest := depth())
for _ in range(20):
    step()
for spare in range(8, 60):
    step_at(deepest - spare)
print(len(kept))
