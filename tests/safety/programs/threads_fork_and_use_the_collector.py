"""Another thread finds the collector as the job set it, and so do the children that it forks."""

import gc
import os
import threading
import time
import warnings

from repeating import repeat

warnings.simplefilter("ignore", DeprecationWarning)
kept, wrong, done, threshold = [], 0, threading.Event(), gc.get_threshold()


def step():
    kept.append(bytes(50_000))
    time.sleep(0.005)


def fork():
    global wrong
    while not done.is_set():
        wrong += not gc.isenabled()
        if not (child := os.fork()):
            os._exit(not gc.isenabled() or gc.get_threshold() != threshold or gc.get_debug())
        wrong += os.waitpid(child, 0)[1] != 0


thread = threading.Thread(target=fork)
thread.start()
repeat(step)
done.set()
thread.join()
print(wrong, gc.get_threshold() == threshold)
