"""Reading a checkpoint that Determined itself wrote for a PyTorchTrial."""

from pathlib import Path
from typing import Any

import torch

from fleet.client.checkpoint import Checkpoint
from fleet.launch.pytorch.context import PyTorchTrialContext
from fleet.launch.pytorch.replicas import Replica
from fleet.model import layout
from fleet.model.errors import ExperimentError
from fleet.store.objects.storage import open_storage
from fleet.train.partial_checkpoint import location

STATE = "state_dict.pth"


def is_in(checkpoint: Checkpoint) -> bool:
    """Nothing is downloaded to tell."""
    storage = open_storage(location(checkpoint))
    return storage.exists(STATE) and not storage.exists(layout.STATE_INDEX)


def load_models(folder: Path, context: PyTorchTrialContext) -> dict[str, Any]:
    """Returns all that was saved. The file is a pickle, which can run code."""
    saved: dict[str, Any] = torch.load(folder / STATE, map_location="cpu", weights_only=False)
    for model, state in _paired(context.models, saved, "models_state_dict", "model_state_dict"):
        inner = model.module if isinstance(model, Replica) else model
        # It was saved under DDP if it ran on several slots.
        if not state.keys() & inner.state_dict().keys():
            torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
        inner.load_state_dict(state)
    return saved


def load_training(saved: dict[str, Any], context: PyTorchTrialContext) -> None:
    """The optimizers, schedulers and scaler, which Determined also gives a trial that starts from a checkpoint."""
    schedulers = [each.scheduler for each in context.lr_schedulers]
    for holder, state in (
        *_paired(context.optimizers, saved, "optimizers_state_dict", "optimizer_state_dict"),
        *_paired(schedulers, saved, "lr_schedulers_state_dict", "lr_scheduler"),
    ):
        holder.load_state_dict(state)
    if context._scaler and saved.get("scaler_state_dict"):
        context._scaler.load_state_dict(saved["scaler_state_dict"])


def _paired(holders: list[Any], saved: dict[str, Any], key: str, older_key: str) -> list[tuple[Any, Any]]:
    states = [saved[older_key]] if older_key in saved else saved.get(key, [])
    if len(states) != len(holders):
        raise ExperimentError(f"the checkpoint's {key} has {len(states)} entries, and the Trial wraps {len(holders)}")
    return list(zip(holders, states, strict=True))
