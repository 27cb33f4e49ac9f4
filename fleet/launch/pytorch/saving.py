"""A Trial's checkpoints: a saved state, as `save_state` writes it, and the Trial's source code."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from fleet.client.checkpoint import Checkpoint
from fleet.launch.pytorch import determined_format, trial_source
from fleet.launch.pytorch.batches import Batches, StreamedBatches
from fleet.launch.pytorch.context import PyTorchTrialContext
from fleet.launch.pytorch.trial import Hooks, PyTorchTrial
from fleet.train import session
from fleet.train.partial_checkpoint import location
from fleet.train.staging import Draft
from fleet.train.torch import state
from fleet.train.torch.recovery.recoverable import RecoverableLoop

Source = Checkpoint | str | os.PathLike[str]


def models_of(context: PyTorchTrialContext) -> dict[str, Any]:
    return {f"model{number}": model for number, model in enumerate(context.models)}


class Saver:
    def __init__(self, trial: PyTorchTrial, context: PyTorchTrialContext, hooks: Hooks, data: Batches) -> None:
        self._context, self._hooks = context, hooks
        self.objects = {
            **models_of(context),
            **{f"optimizer{number}": optimizer for number, optimizer in enumerate(context.optimizers)},
            **{f"scheduler{number}": each.scheduler for number, each in enumerate(context.lr_schedulers)},
            **({"scaler": context._scaler} if context._scaler else {}),
        }
        self._objects: dict[str, Any] = dict(self.objects)
        if isinstance(data, StreamedBatches):
            self._objects["loader"] = data.loader
        self._source_files = trial_source.files(trial, context) if context.distributed.rank == 0 else {}

    def restore(self, given: Source | None) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the checkpoint's path, and the loop's saved values unless only the weights were loaded."""
        current = session.current()
        offered = current.latest_checkpoint() if current else None
        lent = bool(current and current.progress and current.progress.trial["borrowed"])
        own = bool(current and offered and (lent or current.link.greeting.get("resuming", True)))
        if (source := offered if own else given or offered) is None:
            return None, None
        source = source if isinstance(source, Checkpoint) else Checkpoint(source)
        if not own and determined_format.is_in(source):
            self._start_from_determined(source)
            return location(source), None
        if not own and source is offered:
            state.load_state(source, restore_rng=False, **models_of(self._context))
            return location(source), None
        chosen = [[dict(group) for group in optimizer.param_groups] for optimizer in self._context.optimizers]
        saved = state.load_state(None if own else source, **self._objects)
        if lent and not (current and current.link.greeting["resuming"]):  # The sweep has changed its hyperparameters.
            for optimizer, groups in zip(self._context.optimizers, chosen, strict=True):
                for group, wanted in zip(optimizer.param_groups, groups, strict=True):
                    group.update(wanted)
        self._hooks.load(saved["extra"], saved["callbacks"])
        return location(source), {**saved["loop"], "stopped": own and not lent and saved["loop"]["stopped"]}

    def _start_from_determined(self, source: Checkpoint) -> None:
        with source.as_directory() as folder:
            saved = determined_format.load_models(Path(folder), self._context)
        determined_format.load_training(saved, self._context)
        self._hooks.load(saved, saved.get("callbacks", {}))

    def report(self, steps: RecoverableLoop, metrics: dict[str, Any], loop: dict[str, Any]) -> None:
        name, wait = self._context._checkpoint_name(), self._hooks.listen_to("on_checkpoint_upload_end")
        steps.save(metrics, lambda: self._draft(loop, name), name=name, wait=wait)
        self._hooks.call("on_checkpoint_upload_end", name)

    def _draft(self, loop: dict[str, Any], name: str) -> Draft:
        extra: dict[str, Any] = {}
        self._hooks.call("on_checkpoint_save_start", extra)
        callbacks = {key: callback.state_dict() for key, callback in self._hooks.callbacks.items()}
        current, reads_files = session.current(), self._hooks.listen_to("on_checkpoint_write_end")
        link = current.link if current and not reads_files else None
        saved = state.draft({**self._objects, "loop": loop, "callbacks": callbacks, "extra": extra}, link)

        def write(folder: Path) -> None:
            saved.write(folder)
            for file, data in self._source_files.items():
                (folder / file).write_bytes(data)
            if self._source_files:
                self._context._label_checkpoint(folder, name)
                self._hooks.call("on_checkpoint_write_end", str(folder))

        return dataclasses.replace(saved, write=write)
