"""What it costs to reset the model between the runs of a check.

python benchmarks/rewind.py
"""

import time
from statistics import median

import numpy as np
import torch
import transformers

import leakmagic
from leakmagic.features.rewind.feature import RewindFeature

ROUNDS = 3
spent = np.zeros(1)  # a list of times would be a leak


def timed(method):
    def call(self):
        started = time.perf_counter()
        try:
            return method(self)
        finally:
            spent[0] += time.perf_counter() - started

    return call


def training(model, get_loss):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        get_loss().backward()
        optimizer.step()

    return step


def small(containers=0):
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    batch, data = torch.randn(128, 64), [[number] for number in range(containers)]
    return training(model, lambda: model(batch).sum() + len(data))


def gpt2(use):
    model, tokens = transformers.GPT2LMHeadModel(transformers.GPT2Config()), torch.randint(99, (1, 32))
    if use == "inference":
        return torch.no_grad()(lambda: model(tokens))
    if use == "frozen":
        model.requires_grad_(False).transformer.ln_f.requires_grad_(True)
    return training(model, lambda: model(tokens).logits.mean())


SCENARIOS = {
    "10,000 weights": small,
    "10,000 weights and 1,000,000 lists": lambda: small(1_000_000),
    "GPT-2, inference": lambda: gpt2("inference"),
    "GPT-2, frozen but for its last norm": lambda: gpt2("frozen"),
    "GPT-2, trained": lambda: gpt2("trained"),
}


def measure(step):
    """Return the executions, the check's seconds, and those of the resetting."""
    spent[0], started = 0, time.perf_counter()
    report = leakmagic.check(step)
    return report.executions, time.perf_counter() - started, spent[0]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in ("before_run", "after_run", "asks_for_last_run", "close"):
        setattr(RewindFeature, name, timed(getattr(RewindFeature, name)))
    for name, make in SCENARIOS.items():
        executions, total, ours = map(median, zip(*(measure(make()) for _ in range(ROUNDS)), strict=True))
        print(f"{name}: {executions} executions in {total:.2f} s, of which resetting {ours:.2f} s", flush=True)
