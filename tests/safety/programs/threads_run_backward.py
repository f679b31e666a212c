"""Other threads can run backward passes all along, nested ones too."""

# needs: torch
# says: .
import threading
import time

import torch
from repeating import repeat

torch.set_num_threads(1)
kept, done, right = [], threading.Event(), set()


class Nesting(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            torch.ones(3, requires_grad=True).exp().sum().backward()
        return gradient


def train():
    while not done.wait(0.002):
        value = weight = torch.zeros(100, requires_grad=True)
        for _ in range(20):
            value = Nesting.apply(value).sin()
        value.sum().backward()
        right.add(weight.grad.sum().item())


def step():
    kept.append(bytes(50_000))
    time.sleep(0.02)


threads = [threading.Thread(target=train) for _ in range(2)]
for thread in threads:
    thread.start()
repeat(step)
while not right:
    time.sleep(0.01)
done.set()
for thread in threads:
    thread.join()
print(right)
