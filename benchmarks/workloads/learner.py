"""A small model under DDP. A step's batch depends only on its number and the rank, so runs can be compared."""

import hashlib

import torch
from common import RANK
from torch import nn


class Learner:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
        self._model = nn.parallel.DistributedDataParallel(self.network)
        self._optimizer = torch.optim.SGD(self.network.parameters(), lr=0.01)
        generator = torch.Generator().manual_seed(RANK)
        self._batches = torch.randn(8, 1024, 128, generator=generator)

    def step(self, number: int) -> None:
        inputs = self._batches[number % len(self._batches)]
        self._optimizer.zero_grad()
        nn.functional.cross_entropy(self._model(inputs), inputs[:, :10].argmax(1)).backward()
        self._optimizer.step()

    def digest(self) -> str:
        weights = nn.utils.parameters_to_vector(self.network.parameters())
        return hashlib.sha256(weights.detach().numpy()).hexdigest()
