"""A debugger that runs all along stops in each step."""

# says: a debugger or another tool was tracing
import bdb

from repeating import repeat

kept, stops = [], []


def step():
    kept.append(bytes(50_000))


class Debugger(bdb.Bdb):
    def user_line(self, frame):
        stops.append(frame.f_code.co_name)
        self.set_continue()


debugger = Debugger()
debugger.set_break(__file__, step.__code__.co_firstlineno + 1)
debugger.runcall(repeat, step)
print(stops.count("step"))
