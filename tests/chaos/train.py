"""Trains until the file named by END appears, or for STEPS steps, saving every tenth. Other saves are snapshots."""

import hashlib
import os
import time

import torch
import torch.distributed as dist

from fleet import train
from fleet.train.torch import load_state, save_state

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Dropout(0.2), torch.nn.Linear(64, 1))
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
torch.manual_seed(1 + dist.get_rank())
step = load_state(model=model, optimizer=optimizer, scheduler=scheduler, step=0)["step"]
undisturbed, done = "STEPS" in os.environ, torch.zeros(1)

while not done:
    step += 1
    inputs = torch.randn(8, 16)
    loss = (model(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    if step % int(os.environ.get("SAVE_EVERY", 10)) == 0 and not undisturbed:
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": step}
        save_state({"step": step, "loss": loss}, checkpoint_upload_mode="MEMORY" if step % 10 else "ASYNC", **state)
    else:
        train.report({"step": step, "loss": loss})
    time.sleep(0 if undisturbed else 0.04)
    done.fill_(step == int(os.environ["STEPS"]) if undisturbed else os.path.exists(os.environ["END"]))
    dist.all_reduce(done)

weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
train.log({"weights": hashlib.sha256(weights.numpy().tobytes()).hexdigest()})
