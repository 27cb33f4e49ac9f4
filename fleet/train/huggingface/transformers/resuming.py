"""Starting a Trainer from the job's checkpoint.

`Trainer.train` loads its checkpoint before it calls any callback, so it is wrapped. A Trainer without Fleet's callback
is left as it is.
"""

import contextlib
import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import EarlyStoppingCallback, Trainer

from fleet.client.checkpoint import Checkpoint
from fleet.train import best_model, session
from fleet.train.huggingface.transformers import saving
from fleet.train.huggingface.transformers.callback import FleetTrainReportCallback

_STATE = "trainer_state.json"
_AFTER_TORCHS_CPU = 15
"""A priority among torch's deserializers, of which no two may have the same."""


def adapt_trainers() -> None:
    train = Trainer.train

    @functools.wraps(train)
    def train_in_job(
        self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        ours = [each for each in self.callback_handler.callbacks if isinstance(each, FleetTrainReportCallback)]
        if not (ours and (current := session.current())):
            return train(self, resume_from_checkpoint, trial, *args, **kwargs)
        if len(ours) > 1:
            raise ValueError("a Trainer takes one FleetTrainReportCallback")
        if trial is not None:
            raise ValueError("FleetTrainReportCallback cannot follow hyperparameter_search; use fleet.tune")
        with contextlib.ExitStack() as stack:
            start = _prepare(stack, current, self, ours[0], resume_from_checkpoint)
            return train(self, start, trial, *args, **kwargs)

    Trainer.train = train_in_job


def _prepare(
    stack: contextlib.ExitStack,
    current: session.RankSession,
    trainer: Any,
    callback: FleetTrainReportCallback,
    given: Any,
) -> Any:
    """What to resume from. The job's own progress goes before `given`, which its first attempt started from."""
    current.trainings["transformers"] += 1
    callback._call = current.trainings["transformers"]
    stack.callback(setattr, callback, "_call", 0)
    greeting = current.link.greeting
    if not greeting["checkpoint"] or (given and given is not True and not greeting.get("resuming")):
        return given
    folder = Path(stack.enter_context(Checkpoint(greeting["checkpoint"]).as_directory()))
    saved = folder / callback.CHECKPOINT_NAME
    if not (saved / _STATE).is_file():
        reason = f"has no {callback.CHECKPOINT_NAME}/{_STATE}"
    elif (call := saving.call_that_saved(folder)) != callback._call:
        reason = f"is from call {call} to train, and this is {callback._call}"
    else:
        current.link.tell("resumed")
        _allow_numbered_cpus()
        state = json.loads((saved / _STATE).read_bytes())
        _skip_if_finished(stack, trainer, callback, state["global_step"])
        callback._best = _put_best_back(trainer, state, folder, saved)
        stack.callback(setattr, callback, "_best", None)
        if callback._best and not current.simulated:  # It is stored already, so it is not one of the job's outputs.
            current.link.tell("reported_folder", path=str(Path(callback._best).resolve()), at_ns=time.time_ns())
        if greeting.get("resuming", True):
            _restore_patience(trainer, state)
        return str(saved)
    if not given and trainer.args.process_index == 0:
        print(f"fleet: the job's checkpoint {reason}, so this training does not resume from it", file=sys.stderr)
    return given


def _put_best_back(trainer: Any, state: dict[str, Any], folder: Path, saved: Path) -> str | None:
    args, best = trainer.args, state.get("best_model_checkpoint")
    if not (args.load_best_model_at_end and best):
        return None
    target = Path(args.output_dir, Path(best).name)
    source = saved if target.name == f"checkpoint-{state['global_step']}" else folder / best_model.FOLDER
    if not source.is_dir():
        if args.process_index == 0 and not Path(best).is_dir():
            print(f"fleet: the job's checkpoint has no copy of the best model, {best}", file=sys.stderr)
        return None
    best_model.put_back(source, target, trainer.accelerator.wait_for_everyone)
    return str(target)


def _restore_patience(trainer: Any, state: dict[str, Any]) -> None:
    """The Trainer saves how long early stopping has waited, but by default does not load it."""
    stoppers = [each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
    for stopper in stoppers:
        if isinstance(saved := state.get("stateful_callbacks", {}).get(type(stopper).__name__), dict):
            vars(stopper).update(saved["attributes"])


@functools.cache
def _allow_numbered_cpus() -> None:
    """With several CPU ranks, older Trainers load their optimizer onto "cpu:0", a location that torch.load refuses."""
    torch.serialization.register_package(
        _AFTER_TORCHS_CPU, lambda _: None, lambda storage, location: storage if location.startswith("cpu:") else None
    )


def _skip_if_finished(stack: contextlib.ExitStack, trainer: Any, callback: FleetTrainReportCallback, step: int) -> None:
    """From a last checkpoint in mid-epoch, the Trainer would make one more step before it looked at `max_steps`."""
    get_batches = trainer.get_batch_samples

    def get_unless_finished(*args: Any, **kwargs: Any) -> Any:
        if step < trainer.state.max_steps:
            return get_batches(*args, **kwargs)
        trainer.control.should_training_stop = callback._finished = True
        return [], None

    if "get_batch_samples" in vars(trainer):
        stack.callback(setattr, trainer, "get_batch_samples", get_batches)
    else:
        stack.callback(delattr, trainer, "get_batch_samples")
    trainer.get_batch_samples = get_unless_finished
    stack.callback(setattr, callback, "_finished", False)
