"""A DeepSpeedTrial's loop. Its checkpoints are laid out as Determined's are, so either's can start it."""

import contextlib
import inspect
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from fleet.client.checkpoint import Checkpoint
from fleet.compat.determined.pytorch.deepspeed.batches import Counted, Loaders
from fleet.compat.determined.pytorch.deepspeed.context import DeepSpeedTrialContext
from fleet.compat.determined.pytorch.deepspeed.trial import DeepSpeedTrial
from fleet.compat.determined.pytorch.trainer import is_uuid
from fleet.launch.pytorch import reducers
from fleet.launch.pytorch.lengths import Position
from fleet.launch.pytorch.loop import SAVE_AT_LEAST_EVERY_S, Schedule, scalars
from fleet.launch.pytorch.saving import Source
from fleet.launch.pytorch.trial import Hooks
from fleet.model.errors import ExperimentError
from fleet.model.metrics import flatten, score
from fleet.train.torch import rng

_RANK_STATE = "det_state_dict_rank{}.pth"
_LOOP = "fleet_loop"


class Loop:
    def __init__(self, trial: DeepSpeedTrial, context: DeepSpeedTrialContext, schedule: Schedule) -> None:
        self._trial, self._context, self._schedule = trial, context, schedule
        self._core, self._peers, self._hooks = context._core, context.distributed, Hooks(trial)
        self._loaders = Loaders(trial, context)
        micro_batches, replicas = context.get_num_micro_batches_per_slot(), self._loaders.mpu.data_parallel_world_size
        self._calls = 1 if context.use_pipeline_parallel or context._accumulates_by_itself else micro_batches
        records = context.get_train_micro_batch_size_per_gpu() * micro_batches * replicas
        self._position = context._position = Position(records, self._loaders.epoch_length)
        self._batches: Counted | None = None
        self._best: float | None = None
        self._saved_at = time.monotonic()
        self._is_stopped = False
        if self._core._results:
            self._core._results.validates_first = True

    def run(self, latest_checkpoint: Source | None) -> None:
        position, schedule, info = self._position, self._schedule, self._core.info
        is_own = bool(info and info.trial._steps_completed)
        offered = info.latest_checkpoint if info else None
        self._start(offered if is_own else latest_checkpoint or offered, resumes=is_own or not offered)
        end = position.end_of(schedule.length)
        if schedule.validate_first and not position.batches:
            self._validate()
        while position.batches < end and not self._is_stopped:
            deciding = self._peers.broadcast(
                position.next_gate(self._core._results.gate() if self._core._results else {})
            )
            validating = min(position.next_of(schedule.validation), deciding, end)
            saving = min(position.next_of(schedule.checkpoint), end)
            is_paused = self._train(min(validating, saving, position.next_of(schedule.reporting)))
            overdue = time.monotonic() - self._saved_at > SAVE_AT_LEAST_EVERY_S
            stops, overdues = zip(*self._peers.allgather((self._context._stop_requested, overdue)), strict=True)
            self._is_stopped = any(stops)
            save = self._is_stopped or any(overdues) or position.batches >= saving
            if self._is_stopped or position.batches >= validating:
                is_best = self._validate()
                save |= schedule.policy == "all" or (schedule.policy == "best" and is_best)
                is_paused = self._core.preempt.should_preempt()
            if save or is_paused:
                self._save()
            if is_paused and position.batches < end:
                self._hooks.call("on_trial_shutdown")
                raise SystemExit(0)  # What follows fit() is for a model that has finished.
        self._hooks.call("on_trial_shutdown")

    def _train(self, until: float) -> bool:
        """Returns whether the trial is to be paused."""
        position, outputs, is_paused = self._position, list[reducers.BatchMetrics](), False
        self._begin("training")
        while position.batches < until and not is_paused:
            epoch, in_epoch = position.epoch, position.in_epoch
            if in_epoch == 0:
                self._hooks.call("on_training_epoch_start", epoch)
            for _ in range(self._calls):
                output = self._trial.train_batch(self._batches, epoch, position.batches)
                if self._loaders.mpu.should_report_metrics:
                    outputs.append((scalars(output), 1))
            position.batches += 1
            if in_epoch + 1 == position.epoch_length:
                self._hooks.call("on_training_epoch_end", epoch)
            is_paused = self._core.preempt.should_preempt()
        metrics = reducers.reduce(self._peers, outputs, reducers.Reducer.AVG, self._context._reducers["training"])
        self._hooks.call("on_training_workload_end", metrics, [each for each, _ in outputs])
        if self._peers.rank == 0:
            self._core.train.report_training_metrics(position.batches, metrics)
        return is_paused

    @torch.no_grad()
    def _validate(self) -> bool:
        """Returns whether it is the best validation so far."""
        schedule, trial, outputs = self._schedule, self._trial, list[reducers.BatchMetrics]()
        self._begin("validation")
        self._hooks.call("on_validation_start")
        self._hooks.call("on_validation_epoch_start")
        batches, takes_index = self._loaders.validation(), len(inspect.signature(trial.evaluate_batch).parameters) > 1
        for index in range(schedule.validation_batches or self._loaders.validation_steps):
            before = batches.records if batches else 0
            output = trial.evaluate_batch(batches, *[index] if takes_index else [])
            if self._loaders.mpu.should_report_metrics:
                outputs.append((_squeezed(output), max(1, batches.records - before if batches else 0)))
        self._hooks.call("on_validation_epoch_end", [each for each, _ in outputs])
        custom = self._context._reducers["validation"]
        metrics = reducers.reduce(self._peers, outputs, trial.evaluation_reducer(), custom)
        self._hooks.call("on_validation_end", metrics)
        if schedule.metric and schedule.metric not in (names := flatten(metrics)):
            self._save()
            raise ExperimentError(f"searcher.metric is {schedule.metric!r}, but validation gave {', '.join(names)}")
        if self._peers.rank == 0:
            self._core.train.report_validation_metrics(self._position.batches, self._position.counters() | metrics)
        value = score(metrics, schedule.metric, "min" if schedule.smaller_is_better else "max")
        if is_best := value is not None and (self._best is None or value > self._best):
            self._best = value
        return is_best or schedule.metric is None

    def _begin(self, phase: str) -> None:
        for engine in self._context.models:
            engine.train(phase == "training")
        for _, reducer in self._context._reducers[phase]:
            reducer.reset()

    def _save(self) -> None:
        position, replicas = self._position, self._loaders.mpu.data_parallel_world_size
        state: dict[str, Any] = {"callbacks": {name: each.state_dict() for name, each in self._hooks.callbacks.items()}}
        self._hooks.call("on_checkpoint_save_start", state)
        taken = max(self._peers.allgather(self._batches.taken if self._batches else 0)) * replicas
        state[_LOOP] = {"position": vars(position), "best": self._best, "stopped": self._is_stopped, "taken": taken}
        with self._core.checkpoint.store_path({"steps_completed": position.batches}, shard=True) as (path, uuid):
            self._trial.save(self._context, path)
            state[_LOOP]["random"] = rng.capture(self._context.device)
            torch.save(state, path / _RANK_STATE.format(self._peers.rank))
            if self._peers.rank == 0:
                self._hooks.call("on_checkpoint_write_end", str(path))
        self._saved_at = time.monotonic()
        self._hooks.call("on_checkpoint_upload_end", uuid)

    def _start(self, source: Source | None, *, resumes: bool) -> None:
        """Unless it `resumes`, the trial takes the engines' and the callbacks' states, and starts at batch 0."""
        loop, streams, device = None, None, self._context.device
        if source is not None:
            with self._opened(source) as folder:
                own = folder / _RANK_STATE.format(self._peers.rank)
                state = torch.load(own if own.exists() else folder / _RANK_STATE.format(0), "cpu", weights_only=False)
                self._trial.load(self._context, folder)
                self._hooks.load(state, state["callbacks"])
                loop = state.get(_LOOP) if resumes else None
                streams = loop["random"] if loop and own.exists() else None
        if loop:
            self._position.resume_from(Position(**loop["position"]))
            self._best, self._is_stopped = loop["best"], loop["stopped"]
        self._hooks.call("on_trial_startup", self._position.batches, source and str(source))
        self._hooks.call("on_training_start")
        self._batches = self._loaders.training(
            loop["taken"] // self._loaders.mpu.data_parallel_world_size if loop else 0
        )
        if streams:
            rng.restore(streams, device)

    @contextlib.contextmanager
    def _opened(self, source: Source) -> Iterator[Path]:
        if is_uuid(source):
            with self._core.checkpoint.restore_path(str(source)) as path:
                yield path
        else:
            with (source if isinstance(source, Checkpoint) else Checkpoint(source)).as_directory() as folder:
                yield Path(folder)


def _squeezed(metrics: object) -> dict[str, Any]:
    """A pipeline's last stage has its loss as a scalar, and the other stages have it as a vector of one."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f"evaluate_batch() must return a dict of metrics, not {type(metrics).__name__}")
    return {
        name: value.reshape(()) if isinstance(value, torch.Tensor) and value.numel() == 1 else value
        for name, value in metrics.items()
    }
