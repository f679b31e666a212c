"""torch's profiler records the job's operators, and few of our calls."""

# needs: torch
# ways: followed
from collections import Counter

import torch

model, kept, sparse = torch.nn.Linear(64, 64), [], torch.eye(3).to_sparse()
optimizer = torch.optim.SGD(model.parameters(), 0.001)


def step():
    kept.append(model(torch.ones(200, 64)))
    kept[-1].mean().backward()
    optimizer.step()


optimizer.step()  # torch's first step imports a module, whose name a profile of stacks may lose
with torch.profiler.profile(with_stack=True) as profile:
    for _ in range(30):
        step()
names = [event.name for event in profile.events()]
print(sorted(Counter(name for name in names if name.startswith("aten::")).items()), len(names) < 10_000)
