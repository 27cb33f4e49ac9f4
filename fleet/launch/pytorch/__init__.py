"""Trial classes: the user gives a model, its data and one batch's work, and Fleet runs the loop."""

from typing import Any

from torch.utils.data import DataLoader

from fleet.launch.pytorch.context import PyTorchTrialContext
from fleet.launch.pytorch.lengths import Batch, Epoch
from fleet.launch.pytorch.loading import load_model, load_trial_from_checkpoint_path
from fleet.launch.pytorch.reducers import MetricReducer, Reducer
from fleet.launch.pytorch.schedules import LRScheduler
from fleet.launch.pytorch.trainer import Trainer, init, run_trial
from fleet.launch.pytorch.trial import PyTorchCallback, PyTorchTrial

TorchData = Any
"""A batch, for annotations: a tensor, or any nesting of them."""

__all__ = [
    "Batch",
    "DataLoader",
    "Epoch",
    "LRScheduler",
    "MetricReducer",
    "PyTorchCallback",
    "PyTorchTrial",
    "PyTorchTrialContext",
    "Reducer",
    "TorchData",
    "Trainer",
    "init",
    "load_model",
    "load_trial_from_checkpoint_path",
    "run_trial",
]
