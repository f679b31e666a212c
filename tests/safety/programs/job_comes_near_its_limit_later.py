"""We keep little of the room that a job has left at first, and needs later."""

# ways: followed
import resource
from pathlib import Path

mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 500_000_000,) * 2)
kept = []


def step():
    kept.append(bytes(50_000))


for _ in range(30):
    step()
print(len(bytearray(450_000_000)))
