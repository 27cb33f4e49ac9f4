"""Train a digit classifier whose ranks are killed along the way, and lose no finished step.

    fleet run --workers 3 --max-failures 2 examples/live_recovery.py --kill-at 40 90
    fleet run --workers 3 examples/live_recovery.py

Both commands print the same accuracy and the same checksum of the weights.
"""

import argparse
import hashlib
import os
import signal

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fleet import train
from fleet.train.torch import Recoverable, enable_reproducibility, get_device, prepare_data_loader, prepare_model

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--kill-at", type=int, nargs="*", default=[], help="steps in which a rank kills itself, in turn")
args = parser.parse_args()

dist.init_process_group()
enable_reproducibility(0)
pixels, labels = (torch.tensor(each) for each in load_digits(return_X_y=True))
pixels = pixels.float() / 16
loader = prepare_data_loader(DataLoader(TensorDataset(pixels[:1440], labels[:1440]), batch_size=24, shuffle=True))
held_out = prepare_data_loader(DataLoader(TensorDataset(pixels[1440:], labels[1440:]), batch_size=64))
layers = nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)
model = prepare_model(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
torch.manual_seed(dist.get_rank())
first_step_here = None


def maybe_die() -> None:
    """The step is run again by this rank's replacement, which must not die in it too."""
    global first_step_here
    first_step_here = training.step if first_step_here is None else first_step_here
    if training.step in args.kill_at and args.kill_at.index(training.step) % dist.get_world_size() == dist.get_rank():
        is_repeat = os.environ["FLEET_GENERATION"] != "0" and training.step == first_step_here
        if not is_repeat:
            os.kill(os.getpid(), signal.SIGKILL)


def train_step(inputs: torch.Tensor, targets: torch.Tensor) -> float:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), targets)
    loss.backward()
    optimizer.step()
    maybe_die()
    scheduler.step()
    return loss.item()


@torch.no_grad()
def accuracy() -> float:
    model.eval()
    counts = torch.zeros(2, device=get_device())
    for inputs, targets in held_out:
        counts += torch.stack([(model(inputs).argmax(1) == targets).sum(), torch.tensor(len(targets)).to(counts)])
    dist.all_reduce(counts)
    model.train()
    return (counts[0] / counts[1]).item()


training = Recoverable(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader, accuracy=0.0)
for epoch in range(training.step // len(loader), args.epochs):
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        loss = training.run(train_step, *batch)
        train.log({"step": training.step, "loss": loss})
    training.values["accuracy"] = training.call(accuracy)
    training.save({"epoch": epoch + 1, "accuracy": training.values["accuracy"]})

if dist.get_rank() == 0:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    print(f"accuracy {training.values['accuracy']:.4f}, weights {hashlib.sha256(weights).hexdigest()[:16]}")
