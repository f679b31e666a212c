"""What a signal handler raises reaches the job, however the handler is written, and wherever the signal lands."""

# ways: followed
import functools
import gc
import os
import signal
import subprocess
import sys

ERRORS = [RuntimeError, OSError, ValueError, KeyError, AttributeError, TypeError]
kept, raised, caught, is_armed = [], 0, 0, False


class Handler:
    def __call__(self, *arguments):
        global raised, is_armed
        if is_armed:
            is_armed, raised = False, raised + 1
            raise ERRORS[raised % len(ERRORS)]("from the handler")


def step():
    kept.append(bytes(50_000))


signal.signal(signal.SIGUSR1, functools.partial(Handler(), "extra"))
sender = f"import os, time\nwhile True: os.kill({os.getpid()}, {signal.SIGUSR1:d}); time.sleep(0.0003)"
with subprocess.Popen([sys.executable, "-c", sender]) as child:
    while len(kept) < 300 or not raised:
        try:
            is_armed = True
            step()
            is_armed = False
        except tuple(ERRORS):
            caught += 1
        del kept[2000:]
    child.kill()
print(raised - caught, gc.get_threshold())
