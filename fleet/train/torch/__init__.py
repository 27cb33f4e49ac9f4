"""PyTorch on Fleet: the trainer, and what makes a model and its data distributed."""

# ruff: noqa: E402

from fleet.system import versions

# Before the imports below, which would fail less clearly on another torch.
versions.require_module("torch")

from fleet.train.torch.accelerator import (
    Accelerator,
    get_accelerator,
    get_device,
    get_devices,
    set_accelerator,
)
from fleet.train.torch.loader import prepare_data_loader
from fleet.train.torch.prepare import enable_reproducibility, prepare_model
from fleet.train.torch.recovery.recoverable import Recoverable
from fleet.train.torch.state import load_state, save_state
from fleet.train.torch.trainer import TorchConfig, TorchTrainer

__all__ = [
    "Accelerator",
    "Recoverable",
    "TorchConfig",
    "TorchTrainer",
    "enable_reproducibility",
    "get_accelerator",
    "get_device",
    "get_devices",
    "load_state",
    "prepare_data_loader",
    "prepare_model",
    "save_state",
    "set_accelerator",
]
