"""A trial's checkpoint as a Trial or a model again, outside its job."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fleet.client.checkpoint import Checkpoint
from fleet.launch.info import ExperimentInfo
from fleet.launch.pytorch import trial_source
from fleet.launch.pytorch.context import PyTorchTrialContext
from fleet.launch.pytorch.peers import Peers
from fleet.launch.pytorch.saving import Source, models_of
from fleet.launch.pytorch.trial import PyTorchTrial
from fleet.train.torch import rng, state
from fleet.train.torch.accelerator import get_device

Location = str | torch.device | None


def load_trial_from_checkpoint_path(
    path: Source,
    trial_class: type[PyTorchTrial] | None = None,
    trial_kwargs: Mapping[str, Any] | None = None,
    torch_load_kwargs: Mapping[str, Any] | None = None,
    *,
    map_location: Location = None,
) -> PyTorchTrial:
    """Build the Trial and load its models, in eval mode. This runs the code in the checkpoint, so trust its source."""
    options = {"map_location": map_location, **(torch_load_kwargs or {})}
    if refused := options.keys() - {"map_location", "weights_only"}:
        raise TypeError(f"torch_load_kwargs[{min(refused)!r}] is not supported; only 'map_location' is")
    return _load(path, trial_class, trial_kwargs, options["map_location"])[0]


def load_model(
    path: Source,
    *,
    map_location: Location = None,
    index: int = 0,
    trial_class: type[PyTorchTrial] | None = None,
    trial_kwargs: Mapping[str, Any] | None = None,
) -> torch.nn.Module:
    """The model that the Trial wrapped first, or at `index`."""
    return _load(path, trial_class, trial_kwargs, map_location)[1].models[index]


def _load(
    path: Source, kind: type[PyTorchTrial] | None, arguments: Mapping[str, Any] | None, location: Location
) -> tuple[PyTorchTrial, PyTorchTrialContext]:
    if not isinstance(location, str | torch.device | None):
        raise TypeError(f"map_location should be a device, such as 'cpu', not {location!r}")
    source = path if isinstance(path, Checkpoint) else Checkpoint(path)
    with source.as_directory() as directory, contextlib.ExitStack() as stack:
        index = trial_source.read(folder := Path(directory), source.path)
        if kind is None and index["class"] is None:
            raise ValueError("the Trial's class was in no file, or inside a function; pass trial_class")
        if arguments is None and index["arguments"] is None:
            raise ValueError("the Trial was built with arguments that JSON cannot hold; pass trial_kwargs")
        if kind is None:
            stack.enter_context(trial_source.imported_from(folder))
            kind = trial_source.find_class(index["class"])
        info = ExperimentInfo(**index["experiment"])
        context = kind._context_class(info, Peers(alone=True), torch.device(location or get_device()))
        with rng.seeded(info.trial_seed):
            trial = kind(context, **(index["arguments"] if arguments is None else arguments))
        if len(context.models) != index["models"]:
            raise ValueError(f"the checkpoint has {index['models']} models, and the Trial wraps {len(context.models)}")
        state.load_state(folder, restore_rng=False, **models_of(context))
    for model in context.models:
        model.eval()
    return trial, context
