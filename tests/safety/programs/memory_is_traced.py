"""The job's own tracemalloc and memray go on working. With both on, memray notes a thread's frames at any time."""

# needs: memray
import tempfile
import tracemalloc
from pathlib import Path

import memray
from repeating import repeat

kept = []


def step():
    kept.append(bytes(50_000))


tracemalloc.start()
for _ in range(6):
    step()
with tempfile.TemporaryDirectory() as folder:
    with memray.Tracker(Path(folder, "capture")):
        repeat(step)
    print(memray.FileReader(Path(folder, "capture")).metadata.peak_memory > 1_500_000)
print(tracemalloc.get_object_traceback(kept[-1]))
