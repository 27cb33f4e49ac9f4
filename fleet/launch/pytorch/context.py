"""What a Trial is given: its hyperparameters, its rank, and the means to take a step."""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from fleet.launch.info import ExperimentInfo
from fleet.launch.pytorch.lengths import Position
from fleet.launch.pytorch.peers import Peers
from fleet.launch.pytorch.reducers import Collecting, MetricReducer, NamedReducers
from fleet.launch.pytorch.replicas import Replica, UnsyncedParameters
from fleet.launch.pytorch.schedules import LRScheduler
from fleet.system import devices
from fleet.train.torch.prepare import Autocast

T = TypeVar("T")

_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


class PyTorchTrialContext:
    def __init__(self, info: ExperimentInfo, peers: Peers, device: torch.device, group: int | None = None) -> None:
        self.distributed, self.device = peers, device
        self.models: list[torch.nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.lr_schedulers: list[LRScheduler] = []
        self._info = info
        self._replicas: list[Replica] = []
        self._unsynced: dict[torch.optim.Optimizer, UnsyncedParameters] = {}
        self._reducers: dict[str, NamedReducers] = {"training": [], "validation": []}
        self._scaler: Any = None
        self._own_scaler = self._scaled = self._retained = False
        self._autocast: torch.dtype | None = None
        self._moves_batches = device.type != "cpu"
        self._stop_requested = False
        self._position = Position(1, None)
        self._last_of_group, self._scale = True, 1.0
        self._optimizations = info.config.get("optimizations", {})
        self._group = self._optimizations.get("aggregation_frequency", 1) if group is None else group
        if not (isinstance(self._group, int) and self._group >= 1):
            raise ValueError(f"aggregation_frequency must be a whole number, 1 or more (got {self._group!r})")
        if (precision := self._optimizations.get("mixed_precision", "O0")) != "O0":
            self.use_amp(_PRECISIONS.get(precision))

    # The experiment.

    def get_hparams(self) -> dict[str, Any]:
        return self._info.hparams

    def get_hparam(self, name: str) -> Any:
        if name not in self._info.hparams:
            raise ValueError(
                f"there is no hyperparameter {name!r}; there are {', '.join(self._info.hparams) or 'none'}"
            )
        return self._info.hparams[name]

    def get_data_config(self) -> dict[str, Any]:
        return self._info.user_data

    def get_experiment_config(self) -> dict[str, Any]:
        return self._info.config

    def get_trial_id(self) -> str:
        return self._info.trial_id

    def get_experiment_id(self) -> str:
        """The sweep's id or, outside one, the job's."""
        return self._info.trial_id.rpartition("-")[0] if "FLEET_TRIAL_ID" in os.environ else self._info.trial_id

    def get_trial_seed(self) -> int:
        return self._info.trial_seed

    def get_global_batch_size(self) -> int:
        size, ranks = self.get_hparam("global_batch_size"), self.distributed.size
        if isinstance(size, bool) or not isinstance(size, int) or size < ranks:
            raise ValueError(f"global_batch_size must be a whole number, with a record for each of {ranks} ranks")
        return size

    def get_per_slot_batch_size(self) -> int:
        """Rounded down. If the ranks do not divide the global batch, some get one record more."""
        return self.get_global_batch_size() // self.distributed.size

    def get_tensorboard_path(self) -> Path:
        """In the working folder, so it is kept with the job's outputs."""
        return Path("tensorboard", f"rank{self.distributed.rank}").absolute()

    def get_tensorboard_writer(self) -> Any:
        return self._tensorboard

    # Setting up.

    def wrap_model(self, model: torch.nn.Module, **ddp_options: Any) -> torch.nn.Module:
        """Move it to this rank's device, have it saved and, with several ranks, put it under DDP."""
        model = model.to(self.device)
        if self._autocast:
            model.forward = Autocast(model.forward, self.device.type, self._autocast)
        if self.distributed.size > 1 and any(parameter.requires_grad for parameter in model.parameters()):
            self._replicas.append(model := Replica(model, **ddp_options))
        self.models.append(model)
        return model

    def wrap_optimizer(self, optimizer: torch.optim.Optimizer, backward_passes_per_step: int = 1) -> Any:
        """Have it saved. `backward_passes_per_step` has no meaning here: any number will do."""
        self.optimizers.append(optimizer)
        return optimizer

    def wrap_lr_scheduler(self, lr_scheduler: T, step_mode: LRScheduler.StepMode, frequency: int = 1) -> T:
        self.lr_schedulers.append(LRScheduler(lr_scheduler, step_mode, frequency))
        return lr_scheduler

    def wrap_scaler(self, scaler: T) -> T:
        """Have your own GradScaler saved. Scale the loss and update it yourself, and pass it to `step_optimizer`."""
        if self._scaler is not None:
            raise RuntimeError("a trial has one GradScaler: use_amp's, or its own")
        self._scaler = scaler
        return scaler

    def wrap_reducer(
        self,
        reducer: MetricReducer | Callable[[list[Any]], Any],
        name: str | None = None,
        for_training: bool = True,
        for_validation: bool = True,
    ) -> Any:
        """For a function, the object returned has `update(value)`, and the function gets all ranks' values."""
        reducer = reducer if isinstance(reducer, MetricReducer) else Collecting(reducer)
        for phase, wanted in (("training", for_training), ("validation", for_validation)):
            if wanted:
                self._reducers[phase].append((name, reducer))
        return reducer

    def use_amp(self, dtype: torch.dtype | None = None) -> None:
        """Run models under autocast: by default in float16 with loss scaling on a GPU, and in bfloat16 on a CPU."""
        dtype = dtype or (torch.bfloat16 if self.device.type == "cpu" else torch.float16)
        if dtype not in _PRECISIONS.values() or self._autocast not in (None, dtype):
            raise ValueError(f"use_amp takes {self._autocast or 'torch.bfloat16 or torch.float16'}, not {dtype!r}")
        if self._autocast is None:
            self._autocast = dtype
            for model in self.models:
                inner = model.module if isinstance(model, Replica) else model
                inner.forward = Autocast(inner.forward, self.device.type, dtype)
            if dtype is torch.float16:
                self.wrap_scaler(torch.GradScaler(self.device.type))
                self._own_scaler = True

    def disable_auto_to_device(self) -> None:
        self._moves_batches = False

    def disable_dataset_reproducibility_checks(self) -> None:
        """Has no meaning here: any DataLoader is accepted."""

    @property
    def experimental(self) -> Self:
        """Determined keeps the three methods above under this name."""
        return self

    # In a batch.

    def to_device(self, data: Any) -> Any:
        return devices.move(data, self.device, non_blocking=self.device.type == "cuda")

    def backward(
        self,
        loss: torch.Tensor,
        gradient: torch.Tensor | None = None,
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> None:
        """`loss` is a mean over the batch. It is weighted by this rank's share of the records, and for accumulation."""
        self._retained |= retain_graph or create_graph  # DDP sees only the first backward pass of a graph.
        if self._scale != 1:
            loss = loss * self._scale
        if self._own_scaler:
            loss = self._scaler.scale(loss)
        loss.backward(gradient, retain_graph or create_graph, create_graph)

    def step_optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        clip_grads: Callable[[Iterable[torch.Tensor]], object] | None = None,
        auto_zero_grads: bool = True,
        scaler: Any = None,
    ) -> None:
        """Clip, step and clear the gradients. While they are being accumulated, this does nothing."""
        if not auto_zero_grads and self._group > 1:
            raise ValueError("with aggregation_frequency, only step_optimizer knows when to clear the gradients")
        if not self._last_of_group:
            return
        if self.distributed.size > 1:
            if optimizer not in self._unsynced or self._unsynced[optimizer].groups != len(optimizer.param_groups):
                self._unsynced[optimizer] = UnsyncedParameters(optimizer, self._replicas)
            self._unsynced[optimizer].average(everything=self._retained)
        if self._own_scaler:
            scaler, self._scaled = self._scaler, True
        if clip_grads:
            if self._own_scaler:
                scaler.unscale_(optimizer)
            clip_grads([parameter for group in optimizer.param_groups for parameter in group["params"]])
        if scaler is None:
            optimizer.step()
        else:
            scaler.step(optimizer)
        if auto_zero_grads:
            optimizer.zero_grad()

    def current_train_batch(self) -> int:
        """In `train_batch`, its `batch_idx`. Elsewhere, how many batches have been trained."""
        return self._position.batches

    def current_train_epoch(self) -> int:
        return self._position.epoch

    def is_epoch_start(self) -> bool:
        return self._position.in_epoch == 0

    def is_epoch_end(self) -> bool:
        return self._position.in_epoch + 1 == self._position.epoch_length

    def set_stop_requested(self, stop_requested: bool) -> None:
        """From any rank. At its next result the trial validates, saves and ends, as a success."""
        self._stop_requested = bool(stop_requested)

    def get_stop_requested(self) -> bool:
        return self._stop_requested

    # For the loop.

    def _begin_batch(self, scale: float, *, last_of_group: bool) -> None:
        self._scale, self._last_of_group, self._retained = scale, last_of_group, False
        for replica in self._replicas:
            replica.begin_batch(last_of_group=last_of_group)

    def _checkpoint_name(self) -> str:
        return f"batch_{self._position.batches:06d}"

    def _label_checkpoint(self, folder: Path, name: str) -> None:
        """Called on rank 0, for a subclass to add files of its own."""

    def _given_batches(self, loader: Any, *, training: bool) -> Callable[[int], Iterable[Any]] | None:
        """For a subclass to have a loader read as it is. The function gives the batches that follow so many."""
        return None

    def _end_group(self) -> None:
        if self._scaled:
            self._scaled = False
            self._scaler.update()

    def _log(self, text: str) -> None:
        if self.distributed.rank == 0:
            print(text, file=sys.stderr, flush=True)

    @functools.cached_property
    def _tensorboard(self) -> Any:
        from torch.utils.tensorboard.writer import SummaryWriter

        return SummaryWriter(str(self.get_tensorboard_path()))
