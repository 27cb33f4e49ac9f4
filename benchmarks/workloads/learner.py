"""A small model under DDP. A step's batch depends only on its number and the rank, so runs can be compared."""

import hashlib
import os
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Learner:
    def __init__(self, rows: int = 1024, wrap: Callable[[nn.Module], nn.Module] = DistributedDataParallel) -> None:
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
        self.model = wrap(self.network)
        self.optimizer = torch.optim.SGD(self.network.parameters(), lr=0.01)
        generator = torch.Generator().manual_seed(int(os.environ["RANK"]))
        self._batches = torch.randn(8, rows, 128, generator=generator)

    def step(self, number: int) -> None:
        inputs = self._batches[number % len(self._batches)]
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(inputs), inputs[:, :10].argmax(1)).backward()
        self.optimizer.step()

    def digest(self) -> str:
        weights = nn.utils.parameters_to_vector(self.network.parameters())
        return hashlib.sha256(weights.detach().numpy()).hexdigest()
