"""What following adds to a minute of training. Each run has a process of its own.

python benchmarks/overhead.py [SCENARIO ...]
"""

import contextlib
import json
import subprocess
import sys
import time
from statistics import median

import torch
from speed import resnet18
from torch.optim.optimizer import register_optimizer_step_post_hook

import leakmagic

SECONDS, ROUNDS = 60, 2


def small():
    """A step of about 10 ms."""
    layers = [layer for _ in range(6) for layer in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers), (256, 256)


def resnet():
    return resnet18(), (8, 3, 32, 32)


class Stopwatch:
    """Following works in the optimizer's last hook, so we time from the hook before it until the step returns."""

    seconds = 0.0

    def start(self, *_):
        self.seconds -= time.perf_counter()

    def stop(self, *_):
        self.seconds += time.perf_counter()


def run(name, mode, steps):
    """With no `steps`, it goes on for a minute."""
    torch.set_num_threads(1)
    model, shape = SCENARIOS[name]()
    optimizer, kept, ours, done = torch.optim.SGD(model.parameters(), 1e-4, 0.9), [], Stopwatch(), 0
    register_optimizer_step_post_hook(ours.start)
    started = time.perf_counter()
    ours.start()
    with contextlib.nullcontext() if mode == "plain" else leakmagic.follow() as job:
        ours.stop()
        while done < steps or (not steps and time.perf_counter() - started < SECONDS):
            optimizer.zero_grad()
            loss = model(torch.randn(shape)).pow(2).mean()
            loss.backward()
            optimizer.step()
            ours.stop()
            done += 1
            if mode == "leaking":
                kept.append(loss)
        ours.start()
    ours.stop()
    assert mode == "plain" or job.report.verdict == ("leak" if kept else "clean"), job.report
    print(json.dumps([done, time.perf_counter() - started, ours.seconds]))


def compare(name):
    def timed(mode, steps):
        return json.loads(subprocess.check_output([sys.executable, __file__, "--run", name, mode, str(steps)]))

    runs = {"plain": [], "healthy": [], "leaking": []}
    for _ in range(ROUNDS):  # in turn, since a shared machine's speed drifts
        for mode, results in runs.items():
            results.append(timed(mode, runs["plain"][0][0] if runs["plain"] else 0))
    steps, plain = runs["plain"][0][0], median(total for _, total, _ in runs["plain"])
    print(f"{name}: {steps:,} steps of {1000 * plain / steps:.0f} ms")
    for mode, results in runs.items():
        share = median(ours / (total - ours) for _, total, ours in results)
        print(f"  {mode:8} {share:.1%} in the hook; {', '.join(f'{total:.1f}' for _, total, _ in results)} s in all")


SCENARIOS = {scenario.__name__: scenario for scenario in (small, resnet)}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        run(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        for name in sys.argv[1:] or SCENARIOS:
            compare(name)
