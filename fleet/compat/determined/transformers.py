"""`DetCallback`: Fleet's callback for Transformers' Trainer, reporting through the Core API."""

import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from fleet.compat.determined import core
from fleet.compat.determined.core.results import TRAINING, VALIDATION
from fleet.model.errors import ExperimentError
from fleet.train import session, staging
from fleet.train.huggingface.transformers import FleetTrainReportCallback, saving

__all__ = ["DetCallback"]

_SAVE = re.compile(r"checkpoint-(\d+)")
_SPEEDS = ("_runtime", "_per_second", "_compilation_time")


class DetCallback(FleetTrainReportCallback):
    """`train` resumes from the job's checkpoint. On a pause or a stop, it saves and raises SystemExit."""

    def __init__(
        self,
        core_context: core.Context,
        args: Any,
        filter_metrics: list[str] | None = None,
        user_data: dict[str, Any] | None = None,
        tokenizer: Any = None,
    ) -> None:
        if not (core_context._results and (current := session.current())):
            raise RuntimeError("DetCallback needs a job; start this script with `fleet run`")
        self.core_context, self.user_data, self._tokenizer = core_context, user_data, tokenizer
        self._session, self._metric, self._filter = current, core_context._results.metric, filter_metrics
        core_context._results.validates_first = True
        self._saved_at = self._percent = -1
        self._is_halted = False
        _give_empty_folder(args, core_context.distributed)
        offered = current.link.greeting["checkpoint"]
        if steps := [
            int(match[1]) for name in (os.listdir(offered) if offered else ()) if (match := _SAVE.fullmatch(name))
        ]:
            self.CHECKPOINT_NAME = f"checkpoint-{max(steps)}"

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        super().on_train_begin(args, state, control, **others)
        self._saved_at = state.global_step

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        super().on_step_end(args, state, control, **others)
        if self._is_halted:
            control.should_save = self._leaving = True
        if state.global_step >= state.max_steps:  # The trial ends with a validation and a checkpoint of it.
            control.should_evaluate |= bool(args.do_eval or args.eval_strategy != "no")
            control.should_save = True
        if state.is_world_process_zero and (percent := 100 * state.global_step // state.max_steps) > self._percent:
            self._percent = percent
            self.core_context.train.report_progress(min(1.0, percent / 100))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        super().on_epoch_end(args, state, control, **others)
        if control.should_training_stop and not self._finished:
            control.should_save |= state.global_step > self._saved_at

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if not (logs and state.is_world_process_zero):
            return
        metrics = {name: value for name, value in logs.items() if self._is_wanted(name)}
        if any(name.startswith("eval_") for name in logs):
            # With several evaluation datasets, each has its own log and prefix, and only one has the metric.
            if self._metric and self._metric not in metrics and "eval_runtime" in logs:
                raise ExperimentError(f"searcher.metric is {self._metric!r}, but evaluation gave {', '.join(metrics)}")
            group, metrics = VALIDATION, {"batches": state.global_step, "epochs": state.epoch or 0, **metrics}
            group = group if self._metric in (None, *metrics) else "evaluation"
        else:
            group = "test" if any(name.startswith("test_") for name in logs) else TRAINING
        self.core_context.train.report_metrics(group, state.global_step, metrics)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        results = self.core_context._results
        if self.core_context.distributed.broadcast(results and results.halted) and state.global_step < state.max_steps:
            self._is_halted = control.should_save = self._leaving = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        name, self._saved_at = f"checkpoint-{state.global_step}", state.global_step
        source, checkpoints = Path(args.output_dir, name), self.core_context.checkpoint
        if state.is_world_process_zero and self.user_data is not None:
            (source / "my_data.json").write_text(json.dumps(self.user_data))
        if state.is_world_process_zero and self._tokenizer is not None:
            self._tokenizer.save_pretrained(source)
        share = saving.share(args, source, state.best_model_checkpoint, name, self._call or 1)
        uuid, metadata = checkpoints._new_uuid(shard=True), {"steps_completed": state.global_step}
        checkpoints._store(share or staging.Draft(0, lambda _: None), uuid, metadata, shard=True)
        # Otherwise the folder would be stored again, among the job's outputs.
        self._session.link.tell("reported_folder", path=str(source.resolve()), at_ns=time.time_ns())
        if self._leaving:
            raise SystemExit(0)  # What follows `train` must not take the model for a finished one.

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The last log has been reported already."""

    def _is_wanted(self, name: str) -> bool:
        if name == self._metric:
            return True
        is_chosen = not self._filter or any(part in name for part in self._filter)
        return is_chosen and name != "epoch" and not name.endswith(_SPEEDS)


def _give_empty_folder(args: Any, peers: core.DistributedContext) -> None:
    """Scripts resume from whatever is in `output_dir`, counting on a new container to hold no other run's files."""
    is_shared = "FLEET_TRIAL_ID" in os.environ and os.path.isabs(args.output_dir)
    if any(peers.allgather(is_shared or (os.path.isdir(args.output_dir) and bool(os.listdir(args.output_dir))))):
        args.output_dir = os.path.join(args.output_dir, f"{os.environ['FLEET_JOB_ID']}.{os.environ['FLEET_ATTEMPT']}")
        if peers.rank == 0:
            print(f"fleet: other runs may use that output_dir, so this one has {args.output_dir}", file=sys.stderr)


def get_ds_config_path_from_args(args: list[str]) -> str | None:
    return args[args.index("--deepspeed") + 1] if "--deepspeed" in args[:-1] else None
