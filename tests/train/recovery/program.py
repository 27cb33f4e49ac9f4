"""A training script with all that makes an exact recovery hard, which fails where its FAULTS say."""

import hashlib
import json
import os
import random
import signal
import time
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fleet import train
from fleet.train import collective
from fleet.train.torch import Recoverable, prepare_data_loader, prepare_model

RANK, GENERATION = int(os.environ["RANK"]), int(os.environ["FLEET_GENERATION"])
OPTIONS = json.loads(os.environ.get("OPTIONS", "{}"))
STEPS = OPTIONS.get("steps", 24)
training = None


def fault(point, step=None):
    """Each fault is a rank, a step, a point and a way to fail. It happens once."""
    step = (training.step if training else -1) if step is None else step
    for number, (rank, at, where, how) in enumerate(json.loads(os.environ.get("FAULTS", "[]"))):
        marker = Path(os.environ["GATES"], f"{os.environ['FLEET_JOB_ID']}.fault{number}")
        if (rank, where) == (RANK, point) and at in (step, None) and not marker.exists():
            if point in ("set-up", "joined") and not GENERATION:
                continue
            marker.write_text(str(os.getpid()))
            if how == "raise":
                raise ValueError("a fault")
            while how == "wait" and not marker.with_name("on").exists():
                time.sleep(0.01)
            if how == "wait":
                continue
            while how == "hang":
                signal.pause()
            os.kill(os.getpid(), signal.SIGKILL if how == "kill" else signal.SIGSTOP)


class Noisy(Dataset):
    def __init__(self, size):
        self.inputs = torch.randn(size, 12, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = torch.randn(12) * 0.01 + float(numpy.random.normal()) * 0.01 + random.random() * 0.01
        return self.inputs[index] + noise, index % 3


class Average:
    """A moving average of the weights, large enough to count as shared."""

    def __init__(self, model):
        self.shadow = [parameter.detach().clone() for parameter in model.parameters()]
        self.updates = 0

    def update(self, model):
        self.updates += 1
        for shadow, parameter in zip(self.shadow, model.parameters(), strict=True):
            shadow.lerp_(parameter.detach(), 0.1)

    def state_dict(self):
        if SAVING:
            fault("save")
        return {"shadow": self.shadow, "updates": self.updates}

    def load_state_dict(self, state):
        self.shadow, self.updates = [each.clone() for each in state["shadow"]], state["updates"]


def digest(*values):
    hashed = hashlib.sha256()
    for leaf in torch.utils._pytree.tree_leaves(values):
        hashed.update(leaf.detach().numpy().tobytes() if isinstance(leaf, torch.Tensor) else repr(leaf).encode())
    return hashed.hexdigest()


def train_step(inputs, labels):
    optimizer.zero_grad()
    total = 0.0
    for half in range(2):
        model.require_backward_grad_sync = half == 1
        loss = nn.functional.cross_entropy(model(inputs[half::2]), labels[half::2]) * scale
        fault("forward")
        scaler.scale(loss).backward()
        total += loss.item()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    train.log({"norm": norm})
    fault("before step")
    scaler.step(optimizer)
    scaler.update()
    fault("after step")
    average.update(model)
    if OPTIONS.get("sums_inside"):
        dist.all_reduce(summed := torch.tensor(total))
        total = summed.item()
    return total


def validate():
    model.eval()
    with torch.no_grad():
        loss = sum(nn.functional.cross_entropy(model(inputs), labels) for inputs, labels in held_out)
    fault("validation")
    dist.all_reduce(loss)
    model.train()
    return loss.item()


SAVING = False
dist.init_process_group("gloo")
if not GENERATION:
    Path(os.environ["GATES"], f"{os.environ['FLEET_JOB_ID']}.first{RANK}").write_text(str(os.getpid()))
fault("set-up")
scale = collective.broadcast_from_rank_zero(0.5 + RANK)
dist.barrier()
torch.manual_seed(RANK)
numpy.random.seed(RANK)
random.seed(RANK)
layers = [nn.Linear(12, 200), nn.BatchNorm1d(200), nn.ReLU(), nn.Dropout(0.2), nn.Linear(200, 300), nn.Linear(300, 3)]
layers[-1].weight.register_hook(lambda _: fault("backward")) if dist.get_world_size() < 3 else None
model = prepare_model(nn.Sequential(*layers), parallel_strategy_kwargs={"bucket_cap_mb": 0.05})
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
scaler = torch.GradScaler("cpu", growth_interval=3)
average = Average(model)
size = dist.get_world_size()
shuffled = DataLoader(Noisy(8 * size * 5 + size * 4), 8, shuffle=True, num_workers=OPTIONS.get("loader_workers", 0))
loader = prepare_data_loader(shuffled)
held_out = prepare_data_loader(DataLoader(Noisy(8 * size), 4))
losses = []
training = Recoverable(
    model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, average=average, loader=loader, losses=losses
)
fault("joined")
while training.step < STEPS:
    for batch in loader:
        fault("fetch")
        losses.append(loss := training.run(train_step, *batch))
        fault("after run", training.step - 1)
        scheduler.step()
        if OPTIONS.get("sums_between"):
            dist.all_reduce(summed := torch.tensor(loss))
            loss = summed.item()
        metrics = {"step": training.step, "loss": loss}
        if training.step % 7 == 0:
            metrics["validation"] = training.call(validate)
        if training.step % 8 == 0:
            SAVING = True
            training.save(metrics, checkpoint_upload_mode=OPTIONS.get("mode", "ASYNC"))
            SAVING = False
        else:
            train.report(metrics)
        fault("after report", training.step - 1)
        if train.should_checkpoint_and_stop():
            training.save({"paused": True})
            raise SystemExit
        if training.step == STEPS:
            break
states = [each.state_dict() for each in (model, optimizer, scheduler, scaler, average)]
streams = torch.get_rng_state(), numpy.random.get_state()[1].tolist(), random.getstate()
Path(os.environ["GATES"], f"{os.environ['FLEET_JOB_ID']}.pid{RANK}").write_text(str(os.getpid()))
train.log({"end": digest(states, streams, losses)})
