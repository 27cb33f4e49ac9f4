"""A small Trial for tests to vary, and experiment files for it."""

import json
import textwrap
from pathlib import Path

import torch

import fleet
from fleet.launch import pytorch
from tests.harness import Gate, log_of, script
from tests.harness.jobs import PRELUDE

BASE = """
import torch
from torch import nn
from torch.utils.data import TensorDataset
from fleet.launch import pytorch

def records(count):
    draw = torch.Generator().manual_seed(count)
    inputs = torch.randn(count, 4, generator=draw, dtype=torch.float64)
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin(), torch.arange(count))

class Base(pytorch.PyTorchTrial):
    loader = {"shuffle": True}

    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(self.build().double())
        rate = context.get_hparams().get("lr", 0.05)
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), rate, momentum=0.9))

    def build(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def build_training_data_loader(self):
        count = self.context.get_hparams().get("count", 22)
        return pytorch.DataLoader(records(count), self.context.get_per_slot_batch_size(), **self.loader)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(records(15), self.context.get_per_slot_batch_size())

    def loss(self, batch):
        return (self.model(batch[0]) - batch[1]).square().mean()

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(loss := self.loss(batch))
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch):
        return {"loss": self.loss(batch)}

"""
# So that the client can import it too.
PRELUDE = PRELUDE.replace('os.environ["RANK"]', 'os.getenv("RANK", 0)').replace(
    'os.environ["FLEET_ATTEMPT"]', 'os.getenv("FLEET_ATTEMPT", 0)'
)


def write(source="class Trial(Base): pass"):
    return script(PRELUDE + BASE + textwrap.dedent(source), "model_def.py")


def experiment(slots=1, length=6, hparams=(), searcher=(), **keys):
    """Submits one for the Trial that `write` has written."""
    config = {
        "entrypoint": "model_def:Trial",
        "hyperparameters": {"global_batch_size": 7, **dict(hparams)},
        "searcher": {"name": "single", "metric": "loss", "max_length": length, **dict(searcher)},
        "resources": {"slots_per_trial": slots},
        "reproducibility": {"experiment_seed": 1},
        "max_restarts": 0,
        "cpus_per_worker": 0.5,
        **keys,
        "env": {"GATES": str(Gate.folder()), **keys.get("env", {})},
    }
    Path("experiment.json").write_text(json.dumps(config))
    return fleet.submit("experiment.json")


def finished(job, expect="succeeded"):
    assert job.wait(200) == expect, log_of(job)
    return job


def weights(job):
    model = pytorch.load_model(finished(job).checkpoint(), map_location="cpu")
    return torch.cat([value.flatten().double() for value in model.state_dict().values()])
