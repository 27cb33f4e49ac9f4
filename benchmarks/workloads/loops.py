"""One training loop, as a Trial or written by hand, in short bursts as in steps.py."""

import hashlib
import itertools
import time
from typing import Any

import torch
import torch.distributed as dist
from common import CONFIG, FOLDER, RANK, note, process_group
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fleet.train
from fleet.launch import pytorch

BATCH, REPORT_EVERY = 128, 100
BURST = CONFIG["steps"] + 1
TOTAL = CONFIG["bursts"] * BURST + 1


class Turns:
    """Called at the same point of each step, so a burst's time is that of whole steps, with all that lies between."""

    def __init__(self) -> None:
        self._pipe = (FOLDER / f"turns{RANK}").open("rb", buffering=0)
        self._began = 0.0

    def mark(self, step: int) -> None:
        if step % BURST == 0:
            if step:
                note("burst", number=step // BURST - 1, each_s=(time.monotonic() - self._began) / CONFIG["steps"])
            self._pipe.read(1)
        elif step % BURST == 1:  # The first is untimed: the caches are cold after the other sides' turns.
            dist.barrier()
            self._began = time.monotonic()


def build() -> tuple[nn.Module, TensorDataset]:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    inputs = torch.randn(BATCH * 400, 128)
    return network, TensorDataset(inputs, inputs[:, :10].argmax(1))


class Trial(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context, self.turns = context, Turns()
        network, self.data = build()
        self.model = context.wrap_model(network)
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(network.parameters(), lr=0.01))

    def build_training_data_loader(self) -> DataLoader:
        return DataLoader(self.data, BATCH)

    def build_validation_data_loader(self) -> DataLoader:
        return DataLoader([0])

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> dict[str, torch.Tensor]:
        self.turns.mark(batch_idx)
        self.context.backward(loss := nn.functional.cross_entropy(self.model(batch[0]), batch[1]))
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: Any) -> dict[str, float]:
        return {}


def as_trial() -> nn.Module:
    with pytorch.init() as context:
        pytorch.Trainer(trial := Trial(context), context).fit(max_length=pytorch.Batch(TOTAL))
    return trial.model


def by_hand() -> nn.Module:
    turns, (network, data) = Turns(), build()
    model, optimizer = nn.parallel.DistributedDataParallel(network), torch.optim.SGD(network.parameters(), lr=0.01)
    loader = DataLoader(data, BATCH, sampler=DistributedSampler(data, shuffle=False))
    total = torch.zeros(())
    for step, batch in enumerate(itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), TOTAL)):
        turns.mark(step)
        (loss := nn.functional.cross_entropy(model(batch[0]), batch[1])).backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.detach()
        if (step + 1) % REPORT_EVERY == 0:
            dist.all_reduce(total)
            fleet.train.report({"loss": total.item() / REPORT_EVERY / dist.get_world_size()})
            total.zero_()
    return model


if __name__ == "__main__":
    with process_group():
        weights = nn.utils.parameters_to_vector((as_trial if CONFIG["trial"] else by_hand)().parameters())
        note("trained", digest=hashlib.sha256(weights.detach().numpy()).hexdigest())
