"""A Trial's context, with what Determined's has besides Fleet's."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from fleet.compat.determined.cluster_info import get_cluster_info
from fleet.compat.determined.pytorch import data, samplers
from fleet.launch import determined_ids, pytorch
from fleet.model.errors import ExperimentError

_PLACING = (samplers.RepeatSampler, samplers.DistributedSampler, samplers.SkipSampler)


class PyTorchTrialContext(pytorch.PyTorchTrialContext):
    _skips_by_itself = False
    """The Trial has asked where it resumes, so its loader starts there."""
    _takes_any_loader = False
    _logs_to_tensorboard = True

    def get_trial_id(self) -> int:  # type: ignore[override]
        return determined_ids.number(super().get_trial_id())

    def get_experiment_id(self) -> int:  # type: ignore[override]
        return determined_ids.number(super().get_experiment_id())

    def get_initial_batch(self) -> int:
        """How many batches had been trained when this attempt began."""
        self._skips_by_itself = True
        return info.trial._steps_completed if (info := get_cluster_info()) else 0

    @property
    def _epoch_len(self) -> int | None:
        """Determined's own examples read this."""
        return self._position.epoch_length

    def wrap_model(self, model: torch.nn.Module, **ddp_options: Any) -> torch.nn.Module:
        """An entrypoint that names no other layer was written for Horovod, where a pass may leave parameters out."""
        if "torch_distributed" not in str(self._info.config.get("entrypoint", "torch_distributed")):
            ddp_options.setdefault("find_unused_parameters", True)
        return super().wrap_model(model, **ddp_options)

    def wrap_optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        backward_passes_per_step: int = 1,
        fp16_compression: bool | None = None,
        average_aggregated_gradients: bool | None = None,
    ) -> Any:
        if fp16_compression:
            self._log("warning: fp16_compression is not honoured: gradients are exchanged at their own precision")
        if average_aggregated_gradients is not None:
            self._optimizations = {**self._optimizations, "average_aggregated_gradients": average_aggregated_gradients}
        return super().wrap_optimizer(optimizer, backward_passes_per_step)

    def disable_dataset_reproducibility_checks(self) -> None:
        self._takes_any_loader = True

    def set_enable_tensorboard_logging(self, enable_tensorboard_logging: bool) -> None:
        """Metrics are never written as TensorBoard's files while training. `fleet tensorboard` exports them."""
        self._logs_to_tensorboard = enable_tensorboard_logging

    def get_enable_tensorboard_logging(self) -> bool:
        return self._logs_to_tensorboard

    def set_profiler(self, *args: Any, **kwargs: Any) -> None:
        self._log("warning: set_profiler is not honoured; for torch.profiler's traces, set trace_steps")

    def configure_apex_amp(self, *args: Any, **kwargs: Any) -> Any:
        raise ExperimentError("Fleet has no configure_apex_amp; call context.experimental.use_amp() instead")

    def _checkpoint_name(self) -> str:
        """A UUID on which all ranks agree without an exchange."""
        key = f"{os.environ.get('FLEET_JOB_ID')}.{os.environ.get('FLEET_ATTEMPT')}.{self._position.batches}"
        return determined_ids.new_uuid(self._info.trial_id, key)

    def _label_checkpoint(self, folder: Path, name: str) -> None:
        determined_ids.Label(name, self._position.batches).write(folder)
        (folder / "metadata.json").write_text(json.dumps({"steps_completed": self._position.batches}))

    def _given_batches(self, loader: Any, *, training: bool) -> Callable[[int], Iterable[Any]] | None:
        """As in Determined, any loader but its own DataLoader is the Trial's to divide, if it shows that it has."""
        stages = list(data.stages(loader))
        if isinstance(loader, data.DataLoader):
            is_given = any(isinstance(stage, _PLACING) for stage in stages)
        elif isinstance(loader, torch.utils.data.DataLoader):
            is_given = (training and self._skips_by_itself) or any(isinstance(each, samplers._Stage) for each in stages)
        else:
            is_given = isinstance(loader, Iterable) and self._takes_any_loader
        has_skipped = self._skips_by_itself or any(isinstance(stage, samplers.SkipSampler) for stage in stages)
        return (lambda done: data.endless(loader, 0 if has_skipped else done)) if is_given else None
