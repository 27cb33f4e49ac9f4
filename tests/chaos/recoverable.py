"""Trains with `Recoverable` until the file named by END appears, or for STEPS steps, saving every tenth."""

import hashlib
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fleet import train
from fleet.train.torch import Recoverable, prepare_data_loader, prepare_model

dist.init_process_group("gloo")
torch.manual_seed(0)
data = torch.randn(8 * dist.get_world_size() * 7, 16)
model = prepare_model(nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Dropout(0.2), nn.Linear(64, 1)))
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
loader = prepare_data_loader(DataLoader(TensorDataset(data), 8, shuffle=True))
torch.manual_seed(1 + dist.get_rank())
undisturbed = "STEPS" in os.environ


def train_step(inputs):
    optimizer.zero_grad()
    for half, part in enumerate(inputs.chunk(2)):
        model.require_backward_grad_sync = half == 1
        (loss := (model(part) - part.sum(1, keepdim=True).sin()).square().mean()).backward()
        time.sleep(0 if undisturbed else 0.03)
    optimizer.step()
    scheduler.step()
    time.sleep(0 if undisturbed else 0.02)
    is_last = training.step + 1 == int(os.environ["STEPS"]) if undisturbed else os.path.exists(os.environ["END"])
    dist.all_reduce(done := torch.tensor(float(is_last)))
    training.values["done"] = bool(done)
    return loss


training = Recoverable(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader, done=False)
while not training.values["done"]:
    for (inputs,) in loader:
        loss = training.run(train_step, inputs)
        saves = training.step % 10 == 0 and not undisturbed
        (training.save if saves else train.report)({"step": training.step, "loss": loss})
        if training.values["done"]:
            break

weights = torch.cat([each.flatten().float() for each in model.state_dict().values()])
train.log({"weights": hashlib.sha256(weights.numpy().tobytes()).hexdigest()})
