"""A job that fits under its limit on addresses still fits."""

# ways: followed
# says: memory ran short
import resource
from pathlib import Path

heap = [[number] for number in range(300_000)]
mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 30_000_000,) * 2)


def step():
    bytearray(20_000_000)


for _ in range(30):
    step()
print("it fits")
