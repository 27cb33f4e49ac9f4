"""The callback that reports, saves and resumes.

It saves when a batch or an epoch is wholly done. Lightning has no hook there: its last ones come before the module's,
early stopping's and plateau schedulers' turns. So two methods of its loops are wrapped while training runs.
"""

import contextlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from fleet.client.checkpoint import Checkpoint
from fleet.train import functions, session
from fleet.train.functions import CheckpointUploadMode
from fleet.train.lightning import best_checkpoints, internals, running_metrics, saving
from fleet.train.lightning.packages import Callback, package_of
from fleet.train.lightning.rank_state import RankState
from fleet.train.lightning.strategies import job_context
from fleet.train.torch import rng


class FleetTrainReportCallback(Callback):
    """Reports the metrics with a checkpoint every `checkpoint_frequency` epochs, and every `every_n_train_steps`.

    After a restart, `fit` continues from the job's checkpoint. On a pause it saves, and raises `SystemExit`.
    """

    CHECKPOINT_NAME = "checkpoint.ckpt"

    def __init__(
        self,
        checkpoint_upload_mode: CheckpointUploadMode | None = None,
        validation: bool = False,
        checkpoint_frequency: int = 1,
        *,
        every_n_train_steps: int | None = None,
    ) -> None:
        if validation:
            raise ValueError("Fleet does not validate checkpoints apart from training; use a validation_step")
        _check_count("checkpoint_frequency", checkpoint_frequency)
        if every_n_train_steps is not None:
            _check_count("every_n_train_steps", every_n_train_steps)
        self.checkpoint_upload_mode = CheckpointUploadMode(checkpoint_upload_mode or CheckpointUploadMode.ASYNC)
        if self.checkpoint_upload_mode is CheckpointUploadMode.MEMORY:
            raise ValueError("with checkpoint_upload_mode=MEMORY, the callback would never commit a checkpoint")
        self.checkpoint_frequency, self.every_n_train_steps = checkpoint_frequency, every_n_train_steps
        self._fit: _Fit | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and (current := session.current()):
            package_of(trainer)  # Refuses a version whose loops we do not know.
            check_ranks(trainer)
            if any(isinstance(other, FleetTrainReportCallback) and other._fit for other in trainer.callbacks):
                raise ValueError("a Trainer takes one FleetTrainReportCallback")
            self._fit = _Fit(self, current, trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.start()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit:
            self._fit.close()
        self._fit = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")


class _Fit(contextlib.ExitStack):
    """One call to `Trainer.fit`."""

    def __init__(self, options: FleetTrainReportCallback, current: session.RankSession, trainer: Any) -> None:
        super().__init__()
        self._options, self._session, self._trainer = options, current, trainer
        current.trainings["lightning"] += 1
        self._number = current.trainings["lightning"]
        self._rank_state: RankState | None = None
        self._epoch_streams: dict[str, Any] | None = None
        self._running_metrics: dict[str, Any] | None = None
        self._step, self._due, self._pausing = 0, False, False
        self.enter_context(internals.restore_wrapped(trainer, self._restore))

    def start(self) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        self._step = trainer.global_step
        self.enter_context(internals.wrapped(loop.epoch_loop, "on_run_start", self._begin_epoch))
        self.enter_context(internals.wrapped(loop.epoch_loop, "on_advance_end", self._end_batch))
        self.enter_context(internals.wrapped(loop, "on_advance_end", self._end_epoch))
        if self._rank_state:
            self._rank_state.enter_training(trainer)
            trainer.should_stop |= self._rank_state.stopped_job == os.environ.get("FLEET_JOB_ID", "")

    def _restore(self, restore: Any, given: Any = None, weights_only: bool | None = None) -> None:
        ours = self._resume_point(given)
        options = {"weights_only": False if ours and weights_only is None else weights_only}
        restore(ours or given, **(options if "weights_only" in inspect.signature(restore).parameters else {}))
        if ours:
            best_checkpoints.restore(self._trainer, ours.parent)
            self._running_metrics = running_metrics.read(self._trainer, ours.parent)

    def _resume_point(self, given: Any) -> Path | None:
        """The job's own progress goes before `ckpt_path`, which is where its first attempt started from."""
        greeting, name = self._session.link.greeting, self._options.CHECKPOINT_NAME
        if not greeting["checkpoint"]:
            return None
        folder = Path(self.enter_context(Checkpoint(greeting["checkpoint"]).as_directory()))
        asked_for = bool(given) and Path(given) == folder / name
        if given and not (asked_for or greeting.get("resuming")):
            return None
        if not (folder / name).exists():
            return None if given else self._start_over(f"the job's checkpoint has no {name}")
        rank_state = RankState.read(folder, self._trainer.global_rank)
        if (number := rank_state.fit if rank_state else 1) != self._number and not asked_for:
            return self._start_over(f"the job's checkpoint is from call {number} to fit, and this is {self._number}")
        self._rank_state = rank_state
        self._session.link.tell("resumed")
        return folder / name

    def _start_over(self, reason: str) -> Path | None:
        if self._trainer.is_global_zero:
            print(f"fleet: {reason}, so this fit does not resume from it", file=sys.stderr)
        return None

    def _begin_epoch(self, begin: Any, fetcher: Any) -> None:
        rank_state, self._rank_state = self._rank_state, None
        self._epoch_streams = (rank_state and rank_state.epoch_streams) or rng.capture(
            self._trainer.strategy.root_device
        )
        if rank_state:
            rank_state.enter_epoch(self._trainer, fetcher, begin)
            if self._running_metrics:
                self.enter_context(running_metrics.restored(self._trainer, self._running_metrics))
        else:
            begin(fetcher)

    def _end_batch(self, end: Any, *args: Any) -> None:
        end(*args)
        trainer, every = self._trainer, self._options.every_n_train_steps
        before, self._step = self._step, trainer.global_step
        if self._step == before:  # Gradients are being accumulated, and no checkpoint holds those.
            return
        self._pausing = functions.should_checkpoint_and_stop()
        self._due = self._pausing or bool(every and self._step // every > before // every)
        if self._due and not trainer.fit_loop.epoch_loop.done:
            self._report(trainer.current_epoch, self._epoch_streams)

    def _end_epoch(self, end: Any) -> None:
        epoch = self._trainer.current_epoch
        end()
        if self._running_metrics:
            # A value that was not logged again must not count in the next epoch.
            self._running_metrics["logged"].clear()
        trainer = self._trainer
        last = trainer.should_stop or epoch + 1 == trainer.max_epochs or trainer.global_step == trainer.max_steps
        if self._due or last or (epoch + 1) % self._options.checkpoint_frequency == 0:
            self._report(epoch, None)

    def _report(self, epoch: int, epoch_streams: dict[str, Any] | None) -> None:
        trainer, self._due = self._trainer, False
        metrics = {**trainer.callback_metrics, "epoch": epoch, "step": trainer.global_step}
        stopped = os.environ.get("FLEET_JOB_ID") if trainer.should_stop else None
        wait = self._options.checkpoint_upload_mode is CheckpointUploadMode.SYNC
        with saving.saved(self._session, trainer, self._options.CHECKPOINT_NAME) as folder:
            streams = rng.capture(trainer.strategy.root_device)
            RankState(self._number, stopped, streams, epoch_streams, trainer.world_size).write(
                folder, trainer.global_rank
            )
            best_checkpoints.save(trainer, folder)
            if epoch_streams:
                running_metrics.save(trainer, folder)
            self._session.emit(metrics, saving.moving(folder), report=True, wait=wait)
        if self._pausing:
            raise SystemExit(0)  # What follows `fit` must not take the model for a finished one.


def check_ranks(trainer: Any) -> None:
    if (context := job_context()) and trainer.world_size != context.get_world_size():
        raise RuntimeError(
            f"the job has {context.get_world_size()} ranks, but this Trainer's {type(trainer.strategy).__name__} spans "
            f"{trainer.world_size}; give it strategy=FleetDDPStrategy(), or callbacks=[FleetTrainReportCallback()]"
        )


def _check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a whole number, 1 or more (got {value!r})")
