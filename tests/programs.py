"""Generated programs with a known answer. `python programs.py FIRST LAST [RUNS | follow]` checks those seeds."""

import json
import random
import sys
from typing import NamedTuple

import leakmagic

PRELUDE = """
import collections, contextvars, queue, random, sys, threading, types
import numpy
Space = types.SimpleNamespace
rng, serial = random.Random(7), iter(range(1000, 10**9))
class Record:
    def __init__(self, data): self.number, self.data = next(serial), data
class Node:
    def __init__(self, item=None):
        self.key, self.left, self.right, self.item = rng.random(), None, None, item
def insert(node, item):
    new = Node(item)
    while child := getattr(node, side := "left" if new.key < node.key else "right"):
        node = child
    setattr(node, side, new)
def tree(size):
    top = Node()
    for _ in range(size): insert(top, None)
    return top
def extend(node, item):
    while node.right: node = node.right
    node.right = Node(item)
def file_under(trie, item):
    for letter in format(next(serial) * 7919 % 4096, "06o"): trie = trie.setdefault(letter, {})
    trie[next(serial)] = item
"""
# How to make it; how to store `item` in `box`; the same, but keeping only the latest.
CONTAINERS = {
    "list": ("[]", "box.append(item)", "box[:] = [item]"),
    "dict": ("{}", "box[next(serial)] = item", "box[0] = item"),
    "named": ("{}", "box[f'key {next(serial)}'] = item", "box.clear(); box[f'key {next(serial)}'] = item"),
    "deque": ("collections.deque()", "box.appendleft(item)", "box.appendleft(item); len(box) > 2 and box.pop()"),
    "set": ("set()", "box.add(Record(item))", "box.clear(); box.add(Record(item))"),
    "groups": ("{key: [] for key in 'abcd'}", "box[rng.choice('abcd')].append(item)", "box['a'][:] = [item]"),
    "buckets": ("[[] for _ in range(5)]", "rng.choice(box).append(item)", "box[2][:] = [item]"),
    "tree": ("tree(300)", "insert(box, item)", "box.item = item"),
    "tail": ("Node()", "extend(box, item)", "box.right = Node(item)"),
    "head": ("Record(None)", "box.data = (box.data, item)", "box.data = (None, item)"),
    "rebound": ("Record([])", "box.data = box.data + [item]", "box.data = box.data[-1:] + [item]"),
    "trie": ("{}", "file_under(box, item)", "box.clear(); file_under(box, item)"),
}
# Each takes about SIZE bytes.
PAYLOADS = {
    "bytes": "bytes(SIZE)",
    "text": "str(next(serial)).ljust(SIZE)",
    "array": "numpy.ones(SIZE // 8)",
    "floats": "[rng.random() for _ in range(SIZE // 40)]",
    "record": "Record(bytearray(SIZE))",
    "namespace": "Space(data=bytes(SIZE))",
    "row": "{'name': 'row', 'parts': [bytes(SIZE // 2), bytes(SIZE // 2)]}",
    "closure": "(lambda data: lambda: data)(bytes(SIZE))",
}
# How to keep BOX under the name `hoard`, and how to store there.
ROOTS = {
    "global": ("hoard = BOX", "store(hoard)"),
    "attribute": ("app = Record(Record(None)); app.data.hoard = BOX", "store(app.data.hoard)"),
    "namespace": ("app = Space(part=Space(hoard=BOX))", "store(app.part.hoard)"),
    "key": ("state = {'hoard': BOX, 'other': [bytes(99_000)]}", "store(state['hoard'])"),
    "class": ("class Registry: hoard = BOX", "store(Registry.hoard)"),
    "closure": ("put = (lambda hoard: lambda: store(hoard))(BOX)", "put()"),
    "default": ("def hoard(box=BOX): store(box)", "hoard()"),
    "context": ("hoard = contextvars.ContextVar('hoard'); hoard.set(BOX)", "store(hoard.get())"),
    "module": (
        "sys.modules['plugin'] = types.ModuleType('plugin'); sys.modules['plugin'].hoard = BOX",
        "store(sys.modules['plugin'].hoard)",
    ),
    "thread": (
        "jobs = queue.Queue()\n"
        "def work():\n    hoard = BOX\n    while jobs.get():\n        store(hoard)\n        jobs.task_done()\n"
        "threading.Thread(target=work, daemon=True).start()",
        "jobs.put(True); jobs.join()",
    ),
}
# Whether run number `run` stores, and the share of the runs that do.
SCHEDULES = {
    "each run": ("True", 1),
    "every second": ("run % 2 == 0", 1 / 2),
    "every third": ("run % 3 == 1", 1 / 3),
    "every second or third": ("run % 5 in (0, 2)", 2 / 5),
}
FOLLOWED = """
import leakmagic
with leakmagic.follow() as job:
    for _ in range(200):
        job.tick()
        step()
"""


class Program(NamedTuple):
    root: str
    container: str
    payload: str
    schedule: str
    size: int
    leaks: bool

    @classmethod
    def of(cls, seed):
        rng = random.Random(seed)
        parts = (rng.choice(sorted(table)) for table in (ROOTS, CONTAINERS, PAYLOADS, SCHEDULES))
        return cls(*parts, rng.choice([4000, 20_000, 100_000]), leaks=seed % 3 > 0)

    def source(self):
        make, keep, replace = CONTAINERS[self.container]
        hold, use = ROOTS[self.root]
        return "\n".join(
            [
                f"{PRELUDE}\nSIZE, run = {self.size}, 0",
                f"def store(box):\n    item = {PAYLOADS[self.payload]}\n    {keep if self.leaks else replace}",
                hold.replace("BOX", make),
                "def step():\n    global run, latest\n    run += 1",
                "    latest = [[n] for n in range(rng.randrange(40))]",
                f"    if {SCHEDULES[self.schedule][0]}:\n        {use}",
            ]
        )

    def faults(self, runs):
        """What is wrong with its report."""
        namespace = {"__name__": "__main__"}
        exec(compile(self.source(), "program.py", "exec"), namespace)
        if runs == "follow":
            exec(compile(FOLLOWED, "job.py", "exec"), namespace)
            report = namespace["job"].report
        else:
            report = leakmagic.check(namespace["step"], runs=runs and int(runs))
        namespace.get("jobs") and namespace["jobs"].put(False)
        sys.modules.pop("plugin", None)
        expected = self.size * SCHEDULES[self.schedule][1]
        checks = {"no fault of ours": "itself failed" not in str(report)}
        checks["verdict"] = report.verdict in (["leak"] if self.leaks else ["clean", "bounded"])
        if self.leaks and checks["verdict"]:
            checks["one finding"] = len(report.findings) == 1
            checks["holder"] = "hoard" in report.findings[0].path
            checks["line"] = report.findings[0].cell_line is not None
            checks["bytes"] = abs(report.bytes_per_run - expected) <= 0.3 * expected
        wrong = [name for name, holds in checks.items() if not holds]
        return wrong and f"{self}: {', '.join(wrong)}\n{report}"


if __name__ == "__main__":
    first, last, *runs = sys.argv[1:]
    faults = (Program.of(seed).faults(*runs or [None]) for seed in range(int(first), int(last)))
    print(json.dumps(list(filter(None, faults))))
