"""A function mode and a dispatch mode see the job's calls, and none of ours."""

# needs: torch
from collections import Counter

import torch
from repeating import repeat
from torch.utils._python_dispatch import TorchDispatchMode

calls = Counter()


class Functions(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, classes, arguments=(), keywords=None):
        calls[function.__name__] += 1
        return function(*arguments, **(keywords or {}))


class Operators(TorchDispatchMode):
    _should_skip_dynamo = classmethod(lambda cls: False)  # or the first step would import it

    def __torch_dispatch__(self, function, classes, arguments=(), keywords=None):
        calls[str(function)] += 1
        return function(*arguments, **(keywords or {}))


model, kept, total = torch.nn.Linear(64, 64), [], torch.zeros(())
sparse = torch.eye(3).to_sparse()


def step():
    global total
    kept.append(model(torch.ones(200, 64)))
    total = total + kept[-1].exp().sum()


with Functions(), Operators():
    repeat(step)
print(sorted(calls.items()))
