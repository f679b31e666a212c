"""A profiler that runs all along records none of our walks."""

import cProfile

from repeating import repeat

kept = []


def step():
    kept.append(bytes(50_000))


with cProfile.Profile() as profile:
    repeat(step)
files = {getattr(entry.code, "co_filename", "") for entry in profile.getstats()}
print([file for file in files if file.endswith(("snapshot.py", "walk.py"))])
