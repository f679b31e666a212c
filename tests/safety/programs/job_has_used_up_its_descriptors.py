"""A job can open as many files as its limit allows, in each step."""

# ways: followed
# says: .
import os
import resource
from contextlib import suppress

resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
counts, files = set(), []


def step():
    while files:
        os.close(files.pop())
    with suppress(OSError):
        while True:
            files.append(os.open(os.devnull, os.O_RDONLY))
    counts.add(len(files))
    for _ in range(20 if len(steps) < 15 else 0):
        os.close(files.pop())
    steps.append(None)


steps = []
for _ in range(30):
    step()
print(counts)
