"""Times a check beside objgraph's recipe, on the same heap. Each scenario has a process of its own.

python benchmarks/speed.py [SCENARIO ...]
"""

import gc
import resource
import subprocess
import sys
import time
from statistics import median

import objgraph
import psutil
import torch

import leakmagic
from leakmagic.render.panel import Panel

WARMUP, RUNS, REPEATS = 2, 5, 7
# A shared machine's speed drifts by a half, so all that is compared is timed in turn, and often.
ROUNDS = 7


class Leaked:
    pass


class Level:
    def __init__(self):
        self.children = [{"parent": self} for _ in range(20)]


def timed(action):
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def fill_heap(objects):
    global ballast
    ballast = [[n] for n in range(objects - len(gc.get_objects()))]
    gc.collect()


def objgraph_recipe(step, leaks):
    peaks = {}
    for _ in range(WARMUP + RUNS):
        step()
        objgraph.growth(peak_stats=peaks)
    if leaks:
        assert len(objgraph.find_backref_chain(objgraph.by_type("Leaked")[-1], objgraph.is_proper_module)) > 2


def rendering_time(report):
    return timed(lambda: Panel(report, inspector=[]).copy_html())[0]


def compare(step, leaks):
    fill_heap(1_000_000)
    ours, theirs, collections = [], [], []
    for _ in range(ROUNDS):
        collections.append(timed(gc.collect)[0])
        seconds, report = timed(lambda: leakmagic.check(step, runs=RUNS, warmup=WARMUP))
        assert report.verdict == ("leak" if leaks else "clean"), report
        assert not leaks or report.findings[0].cell_line
        ours.append(seconds)
        theirs.append(timed(lambda: objgraph_recipe(step, leaks))[0])
    a, b, collection = median(ours), median(theirs), median(collections)
    print(
        f"leakmagic {a:.2f} s ({a / collection:.1f} collections), objgraph {b:.2f} s ({b / collection:.1f}), "
        f"{b / a:.1f}× as fast; rendering {rendering_time(report):.2f} s"
    )


def clean():
    compare(lambda: None, leaks=False)


def flat():
    global kept
    kept = []
    compare(lambda: kept.append(Leaked()), leaks=True)


def deep():
    global root
    root = level = Level()
    for _ in range(7):
        level.next = level = Level()
    level.kept = []
    del level
    compare(lambda: root.next.next.next.next.next.next.next.kept.append(Leaked()), leaks=True)


def large():
    global kept
    kept, times = [], []
    for objects in (1_000_000, 10_000_000):
        fill_heap(objects)
        collection = median(timed(gc.collect)[0] for _ in range(5))
        before = psutil.Process().memory_info().rss
        times.append(timed(lambda: leakmagic.check(lambda: kept.append(Leaked()), runs=RUNS, warmup=WARMUP))[0])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        del globals()["ballast"]
    print(
        f"{times[1]:.1f} s ({times[1] / collection:.1f} collections), "
        f"{times[1] / times[0]:.1f}× the time at 1,000,000; "
        f"{(peak - before) / objects:.0f} bytes of extra peak memory per object"
    )


def runs():
    """The time of a check should be linear in its runs."""
    global kept
    times = []
    for count in (10, 20, 40):
        kept = []
        times.append(timed(lambda: leakmagic.check(lambda: kept.extend([n] for n in range(5000)), runs=count))[0])  # noqa: B023
    print("10, 20 and 40 runs that keep 5,000 lists each take {:.1f}, {:.1f} and {:.1f} s".format(*times))


def retained():
    """And in what they retain."""
    global kept
    times = []
    for count in (10_000, 100_000):
        kept = []
        times.append(timed(lambda: leakmagic.check(lambda: kept.extend(Leaked() for _ in range(count)), runs=RUNS))[0])  # noqa: B023
    print("5 runs that keep 10,000 and 100,000 objects each take {:.1f} and {:.1f} s".format(*times))


def graph():
    """Each node is read by Python code."""
    global total
    times = []
    for nodes in (100_000, 1_000_000):
        total = torch.ones((), requires_grad=True) + 0

        def step():
            global total
            for _ in range(nodes // (WARMUP + RUNS)):  # noqa: B023
                total = total + 1

        plain = timed(step)[0] * (WARMUP + RUNS)
        times.append(timed(lambda: leakmagic.check(step, runs=RUNS))[0] - plain)
    print("chains of 100,000 and 1,000,000 autograd nodes add {:.1f} and {:.1f} s".format(*times))


class Block(torch.nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        nn, stride = torch.nn, width // inputs
        self.main = nn.Sequential(
            *(nn.Conv2d(inputs, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, 1, 1), nn.BatchNorm2d(width)),
        )
        self.skip = nn.Conv2d(inputs, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.main(x) + self.skip(x)).relu()


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return torch.nn.Sequential(torch.nn.Conv2d(3, 64, 3, 1, 1), *map(Block, widths, widths[1:]))


def resnet():
    """ResNet-18's blocks, on a batch of 16 images of 32 × 32."""
    model = resnet18()
    optimizer, history, times = torch.optim.SGD(model.parameters(), 1e-4, 0.9), [], {True: [], False: []}

    def step():
        started = time.perf_counter()
        optimizer.zero_grad()
        loss = model(torch.randn(16, 3, 32, 32)).pow(2).mean()
        loss.backward()
        optimizer.step()
        history.append(loss)
        times[sys.gettrace() is not None].append(time.perf_counter() - started)

    plain, untraced = [], []
    for _ in range(REPEATS):
        for _ in range(10):
            step()
        plain += times[False][-8:]
        report = leakmagic.check(step, runs=9, ignore=["times"])
        untraced += times[False][-8:]
    # On a shared machine the same step varies by far more than we are looking for, so we compare the quickest.
    base = min(plain)
    print(
        f"a plain step takes {base:.2f} to {max(plain):.2f} s; untraced runs {min(untraced) / base:.2f}× that, "
        f"the traced run {min(times[True]) / base:.2f}×; rendering {rendering_time(report):.2f} s"
    )


SCENARIOS = {scenario.__name__: scenario for scenario in (clean, flat, deep, large, runs, retained, graph, resnet)}

if __name__ == "__main__":
    if len(sys.argv) == 2:
        print(f"{sys.argv[1]:8}", end=" ")
        SCENARIOS[sys.argv[1]]()
    else:
        for name in sys.argv[1:] or SCENARIOS:
            subprocess.run([sys.executable, __file__, name], check=True)
