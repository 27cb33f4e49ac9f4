"""Fits a line. This runs on a node, which has Fleet and torch."""

import json
import os
import tempfile

import torch

from fleet import train

torch.manual_seed(0)
x = torch.randn(256, 1)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=json.loads(os.environ["FLEET_PARAMS"])["lr"])
for _ in range(100):
    loss = torch.nn.functional.mse_loss(model(x), 3 * x + 1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
with tempfile.TemporaryDirectory() as folder:
    torch.save(model.state_dict(), f"{folder}/model.pt")
    train.report({"loss": loss.item()}, train.Checkpoint.from_directory(folder))
