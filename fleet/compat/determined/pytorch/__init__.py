"""`determined.pytorch`: Fleet's Trial classes, with Determined's defaults, whole-number ids and UUIDs."""

from fleet.compat.determined.pytorch import samplers
from fleet.compat.determined.pytorch.context import PyTorchTrialContext
from fleet.compat.determined.pytorch.data import DataLoader, adapt_batch_sampler, data_length, to_device
from fleet.compat.determined.pytorch.loading import load_trial_from_checkpoint_path
from fleet.compat.determined.pytorch.trainer import Trainer, init
from fleet.compat.determined.pytorch.trial import PyTorchCallback, PyTorchTrial
from fleet.launch.pytorch import Batch, Epoch, LRScheduler, MetricReducer, Reducer, TorchData
from fleet.launch.pytorch.lengths import Length as TrainUnit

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
    "TrainUnit",
    "Trainer",
    "adapt_batch_sampler",
    "data_length",
    "init",
    "load_trial_from_checkpoint_path",
    "samplers",
    "to_device",
]
