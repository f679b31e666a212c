"""A tracer and a profiler that a step starts are still on in the next, and get all their events."""

import cProfile
import sys
from collections import Counter

from repeating import repeat

kept, events, profile = [], Counter(), cProfile.Profile()


def tracer(frame, event, argument):
    if frame.f_code is work.__code__:
        events[event] += 1
        return tracer
    return None


def work():
    return len(kept)


def step():
    kept.append(bytes(50_000))
    work()
    if len(kept) % 2:
        sys.settrace(tracer)
        profile.enable()
    else:
        sys.settrace(None)
        profile.disable()


repeat(step)
print(events, [entry.callcount for entry in profile.getstats() if entry.code is work.__code__])
