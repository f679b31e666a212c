"""Threads can start and end at any time, also while an audit hook lets go of the GIL inside our calls."""

import sys
import threading
import time

from repeating import repeat

sys.addaudithook(lambda event, arguments: event.startswith("sys.set") and time.sleep(0.001))
kept, errors, done = [], [], threading.Event()
threading.excepthook = lambda failure: errors.append(repr(failure.exc_value))


def serve():
    while not done.is_set():
        requests = [threading.Thread(target=time.sleep, args=[0.002]) for _ in range(8)]
        for request in requests:
            request.start()
        for request in requests:
            request.join()


def step():
    kept.append(bytes(500_000))
    time.sleep(0.005)


server = threading.Thread(target=serve)
server.start()
repeat(step)
done.set()
server.join()
print(errors)
