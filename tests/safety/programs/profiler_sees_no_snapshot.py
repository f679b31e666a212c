"""A profiler that runs all along records a few of our calls in each step, and none of our walks."""

# ways: followed
import cProfile

from repeating import repeat

kept = []


def step():
    kept.append(bytes(50_000))


with cProfile.Profile() as profile:
    repeat(step)
print(sum(entry.callcount for entry in profile.getstats()) < 2000)
