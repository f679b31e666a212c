"""Another thread's arrays can be resized, and what it deletes is freed at once, and on that thread."""

import threading
import time
import weakref

import numpy as np
from repeating import repeat


class Thing:
    pass


kept, wrong, done = [], 0, threading.Event()
things = [Thing()]


def step():
    kept.append(bytes(50_000))
    time.sleep(0.005)


def work():
    global wrong
    array = np.zeros(1)
    while not done.wait(0.001):
        probe = weakref.ref(things[0])
        things[0] = Thing()
        wrong += probe() is not None
        try:
            array.resize(array.size % 5 + 1)
        except ValueError:
            wrong += 1


thread = threading.Thread(target=work)
thread.start()
repeat(step)
done.set()
thread.join()
print(wrong)
