"""coverage records the job's lines, and no others. We find our line all the same."""

# needs: coverage
# says: line \d+: +kept.append
import coverage
from repeating import repeat

kept = []


def step():
    kept.append(bytes(50_000))
    if len(kept) % 7 == 0:
        kept[-1] = bytes(50_000)


tool = coverage.Coverage(data_file=None, config_file=False, include=[__file__], branch=True)
tool.set_option("run:core", "ctrace")
tool.start()
repeat(step)
tool.stop()
print(sorted(tool.get_data().arcs(__file__)))
