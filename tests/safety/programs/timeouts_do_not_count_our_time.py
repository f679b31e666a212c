"""A step's timeout does not run out while the job waits for a snapshot."""

# ways: followed$
import gc
import signal

gc.disable()  # a collection of this heap would take as long
kept, heap, timeouts = [], [[number] for number in range(1_000_000)], []
signal.signal(signal.SIGVTALRM, lambda *_: timeouts.append(len(kept)))


def step():
    kept.append(bytes(50_000))


for _ in range(30):
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)  # processor time, which a busy machine does not use up
    step()
    assert signal.setitimer(signal.ITIMER_VIRTUAL, 0)[0] < 1
print(timeouts)
