"""The callback that turns a Trainer's logs, evaluations and saves into logs and reports."""

import time
import warnings
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from fleet.train import functions, session
from fleet.train.huggingface.transformers import saving


class FleetTrainReportCallback(TrainerCallback):
    """Reports the latest value of every metric at each evaluation and save, the save with its checkpoint.

    After a restart, `train` goes on from the job's checkpoint. On a pause it saves, and raises `SystemExit`.
    """

    CHECKPOINT_NAME = "checkpoint"

    # These are class attributes, since users' subclasses often do not call a constructor.
    _call = 0
    """Which of the program's calls to `train` is running. 0 if the call did not go through Fleet's wrapper."""
    _reported_step: int | None = None
    _pausing = _leaving = False
    _finished = False
    """Training resumed from its last step, which has been logged, evaluated and saved already."""
    _best: str | None = None
    """Where the best checkpoint of the earlier attempts has been put."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not (current := session.current()):
            return
        self._reported_step, self._pausing, self._leaving = state.global_step, False, False
        if self._best:
            state.best_model_checkpoint = self._best
        if not current.simulated and args.world_size != (ranks := current.context.get_world_size()):
            raise RuntimeError(
                f"the job has {ranks} ranks, but the Trainer spans {args.world_size}, so each would train alone; "
                "on CPUs, leave ACCELERATE_USE_CPU as Fleet sets it, or pass use_cpu=True"
            )
        if not self._call and not state.global_step and current.link.greeting["checkpoint"]:
            warnings.warn(
                "training STARTS OVER although the job has a checkpoint, because this Trainer's train() does not call "
                "transformers.Trainer.train(); pass it resume_from_checkpoint",
                stacklevel=2,
            )
        if args.save_only_model:
            warnings.warn("with save_only_model, a restart loses the optimizer's and scheduler's state", stacklevel=2)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._pausing = functions.should_checkpoint_and_stop()
        # An epoch's last step is followed by its evaluation, which a resumed run would not come back to.
        if self._pausing and not float(state.epoch).is_integer():
            control.should_save = self._leaving = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._finished:
            control.should_log = control.should_evaluate = control.should_save = False
        elif self._pausing:
            control.should_save = self._leaving = True

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if session.current() and state.is_world_process_zero:
            functions.log({**(logs or {}), "step": state.global_step})

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A save that follows reports for both, unless it depends on how the evaluation went.
        if not (self._call and control.should_save and args.save_strategy != "best"):
            self._report(state)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if current := session.current():
            source = Path(args.output_dir, f"checkpoint-{state.global_step}")
            self._reported_step = state.global_step
            share = saving.share(args, source, state.best_model_checkpoint, self.CHECKPOINT_NAME, self._call or 1)
            current.emit(_latest(state), share, report=True)
            if not current.simulated:  # Otherwise the folder would be stored again, among the job's outputs.
                current.link.tell("reported_folder", path=str(source.resolve()), at_ns=time.time_ns())
            if self._leaving:
                raise SystemExit(0)  # What follows `train` must not take the model for a finished one.

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step != self._reported_step:
            self._report(state)

    def _report(self, state: Any) -> None:
        if session.current():
            self._reported_step = state.global_step
            functions.report(_latest(state))


def _latest(state: Any) -> dict[str, Any]:
    logged = {name: value for entry in state.log_history for name, value in entry.items()}
    return {**logged, "epoch": state.epoch, "step": state.global_step}
