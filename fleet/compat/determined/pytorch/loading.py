"""A checkpoint as a Trial again, whether Fleet or Determined wrote it."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fleet.client.checkpoint import Checkpoint
from fleet.compat.determined.util import import_from_path
from fleet.launch import pytorch
from fleet.launch.info import ExperimentInfo
from fleet.launch.pytorch import determined_format, trial_source
from fleet.launch.pytorch.peers import Peers
from fleet.model.errors import FormatError
from fleet.train.torch.accelerator import get_device

_INDEX = "load_data.json"


def load_trial_from_checkpoint_path(
    path: str,
    trial_class: type[pytorch.PyTorchTrial] | None = None,
    trial_kwargs: Mapping[str, Any] | None = None,
    torch_load_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> pytorch.PyTorchTrial:
    """This runs the code in the checkpoint, so trust its source."""
    options, checkpoint = {**kwargs, **(torch_load_kwargs or {})}, Checkpoint(path)
    if not determined_format.is_in(checkpoint):
        return pytorch.load_trial_from_checkpoint_path(checkpoint, trial_class, trial_kwargs, options)
    with checkpoint.as_directory() as directory, contextlib.ExitStack() as stack:
        if not ((folder := Path(directory)) / _INDEX).is_file():
            raise FormatError(f"the checkpoint at {path} has no {_INDEX}; read its state_dict.pth with torch.load")
        index = json.loads((folder / _INDEX).read_bytes())
        if trial_class is None:
            stack.enter_context(import_from_path(folder / "code"))
            trial_class = trial_source.find_class(index["trial_cls_spec"])
        config = index["experiment_config"] or {}
        info = ExperimentInfo(config, index["hparams"] or {}, config.get("data") or {}, "", 0)
        device = torch.device(options.get("map_location") or get_device())
        context = trial_class._context_class(info, Peers(alone=True), device)
        trial = trial_class(context, **(trial_kwargs or {}))
        determined_format.load_models(folder, context)
    for model in context.models:
        model.eval()
    return trial
