"""Tests the checkpoint that the job starts from, and leaves the model's weights among the job's outputs."""

import json
from pathlib import Path

import torch

from fleet import train

model = torch.nn.Linear(1, 1)
model.load_state_dict(torch.load(Path(train.get_checkpoint().path, "model.pt")))
x = torch.linspace(-2, 2, 64)[:, None]
Path("model.json").write_text(json.dumps({name: value.item() for name, value in model.state_dict().items()}))
train.report({"error": (model(x) - (3 * x + 1)).abs().max().item()})
