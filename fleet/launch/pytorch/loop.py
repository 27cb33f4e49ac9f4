"""A trial's loop: train until something is due, then validate, save and report in one result."""

import dataclasses
import functools
import math
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fleet.launch.pytorch import batches, reducers
from fleet.launch.pytorch.context import PyTorchTrialContext
from fleet.launch.pytorch.lengths import Length, Position
from fleet.launch.pytorch.loop_state import LoopState, Period
from fleet.launch.pytorch.saving import Saver, Source
from fleet.launch.pytorch.sweep_decisions import SweepDecisions
from fleet.launch.pytorch.trial import Hooks, PyTorchTrial
from fleet.launch.pytorch.validation import Validation
from fleet.model.errors import ExperimentError
from fleet.model.metrics import as_number, flatten, lookup, rankable
from fleet.system import terminal
from fleet.train import session, should_checkpoint_and_stop
from fleet.train.torch import rng
from fleet.train.torch.recovery.recoverable import RecoverableLoop, is_replacement
from fleet.train.trial_progress import INTERIM, Halt

SAVE_AT_LEAST_EVERY_S = 600.0


@dataclass(frozen=True)
class Schedule:
    length: Length
    reporting: Length | None
    validation: Length | None
    checkpoint: Length | None
    policy: str
    validate_first: bool
    validation_batches: int | None
    metric: str | None
    smaller_is_better: bool


class Loop:
    def __init__(self, trial: PyTorchTrial, context: PyTorchTrialContext, schedule: Schedule) -> None:
        self._trial, self._context, self._schedule, self._peers = trial, context, schedule, context.distributed
        self._data = batches.shard_loader(trial, context, training=True)
        self._position = context._position = Position(self._data.step, self._data.length)
        self._hooks = Hooks(trial)
        self._validation = Validation(trial, context, self._hooks, most=schedule.validation_batches)
        self._saver = Saver(trial, context, self._hooks, self._data)
        self._session = session.current()
        progress = self._session and self._session.progress
        self._decisions = SweepDecisions(progress, self._peers) if progress else None
        streams = [each for each in (self._data, self._validation.data) if isinstance(each, batches.StreamedBatches)]
        self._state = LoopState(context, self._hooks, self._data, self._decisions, streams, self._saver.objects)
        self._saved_at = time.monotonic()
        self._end = 0

    def run(self, latest_checkpoint: Source | None) -> None:
        """All that the loop goes by is in `self._state`, so a replacement can enter it just after any step."""
        self._start(latest_checkpoint)
        position, state = self._position, self._state
        try:
            if self._steps.is_entering:
                self._steps.run(self._train_step)
            elif state.validates_first:
                self._finish_period(validate=True)
            while True:
                if (period := state.period) and (
                    (paused := should_checkpoint_and_stop()) or position.batches >= period.end
                ):
                    state.period, is_due = None, position.batches >= period.checkpoint
                    self._finish_period(validate=position.batches >= period.validation, save=paused or is_due)
                    if paused:
                        raise Halt(final=False)  # What follows fit() is for a model that has finished.
                if position.batches >= self._end or state.stopped:
                    break
                self._steps.run(self._train_step)
        except Halt:
            self._hooks.call("on_trial_shutdown")
            raise
        self._hooks.call("on_trial_shutdown")

    def _start(self, latest_checkpoint: Source | None) -> None:
        context, position, state, ranks = self._context, self._position, self._state, self._peers.size
        if self._peers.rank:  # All ranks built the model with one seed. From here each has its own dropout masks.
            rng.seed_all(context.get_trial_seed() + self._peers.rank)
        for model in context.models:
            model.train()
        if replaces := is_replacement():
            self._steps, path, saved = self._recoverable(), None, None
        else:
            path, saved = self._saver.restore(latest_checkpoint)
            state.validates_first = self._schedule.validate_first and not saved
        if saved:
            position.resume_from(Position(**saved["position"]))
            state.best, state.stopped = saved["best"], saved["stopped"]
        self._end = position.end_of(self._schedule.length)
        for period in (self._schedule.validation, self._schedule.checkpoint, self._schedule.reporting):
            position.next_of(period)  # A period that cannot be counted in batches fails now.
        where = f"on DDP over {ranks} ranks" if ranks > 1 else "directly, on one rank"
        origin = f", resuming at {position.batches}" if saved else ", from a checkpoint's weights" if path else ""
        if not replaces:
            context._log(
                f"{type(self._trial).__name__} runs {where} ({context.device.type}): {self._end} batches of "
                f"{position.step}{origin}"
            )
        if self._session is None:
            context._log("warning: outside a Fleet job no checkpoint is saved; start this with `fleet run`")
        streams = rng.capture(context.device)
        self._hooks.call("on_trial_startup", position.batches, path)
        self._hooks.call("on_training_start")
        if saved or replaces:
            rng.restore(streams, context.device)  # An undisturbed run would not have called them again.
        if not replaces:
            self._steps = self._recoverable()

    def _recoverable(self) -> RecoverableLoop:
        obstacle = ""
        if self._hooks.listen_to("on_checkpoint_load_start"):
            obstacle = "a callback restores state in on_checkpoint_load_start; give it a state_dict instead"
        if isinstance(self._data, batches.GivenBatches):
            obstacle = "the training loader keeps its own position; return a plain DataLoader instead"
        objects, steps = {**self._saver.objects, "loop": self._state}, self._position.batches // self._context._group
        if isinstance(self._validation.data, batches.StreamedBatches):
            objects["validation"] = self._validation.data.loader  # The ranks divide each pass's own order.
        return RecoverableLoop(objects, steps, obstacle, is_implicit=True)

    def _begin_period(self) -> Period:
        position, schedule = self._position, self._schedule
        for _, reducer in self._context._reducers["training"]:
            reducer.reset()
        deciding = self._decisions.next_due(position) if self._decisions else math.inf
        validating = min(position.next_of(schedule.validation), deciding)
        saving = min(position.next_of(schedule.checkpoint), deciding)
        return Period(min(validating, saving, position.next_of(schedule.reporting), self._end), validating, saving)

    def _train_step(self) -> None:
        """Train up to the next optimizer step."""
        context, position, state, train_batch = self._context, self._position, self._state, self._trial.train_batch
        state.period = state.period or self._begin_period()
        average = context._optimizations.get("average_aggregated_gradients", True)
        before = self._counts() if context.lr_schedulers else None
        size = min(context._group - position.batches % context._group, self._end - position.batches)
        for left in range(size, 0, -1):
            epoch, in_epoch = position.epoch, position.in_epoch
            if in_epoch == 0:
                self._hooks.call("on_training_epoch_start", epoch)
            batch, records, weight = state.next_batch()
            context._begin_batch(weight / size if average else weight, last_of_group=left == 1)
            given = context.to_device(batch) if context._moves_batches else batch
            if records:
                output = train_batch(given, epoch, position.batches)
            else:  # The batch repeats a record, only so that this rank takes part in the step.
                shared = [self._trial, context, *context.models, *context.optimizers]
                with reducers.updates_discarded(context._reducers["training"], shared):
                    output = train_batch(given, epoch, position.batches)
            state.outputs.append((scalars(output), records))
            position.batches += 1
            if left == 1:
                context._end_group()
                for scheduler in context.lr_schedulers if before else ():
                    scheduler._step_if_due(before, self._counts())  # type: ignore[arg-type]
            if in_epoch + 1 == position.epoch_length:
                self._hooks.call("on_training_epoch_end", epoch)

    def _counts(self) -> tuple[int, int, int]:
        position = self._position
        return position.epoch, position.batches, position.batches // self._context._group

    def _finish_period(self, *, validate: bool, save: bool = False) -> None:
        metrics, save, last, problem = self._steps.call(self._result, validate=validate, save=save)
        if problem:
            self._report(metrics, save=save)
            self._peers.allgather(None)  # Every rank has handed its part over before any fails.
            raise ExperimentError(problem)
        if self._decisions:
            metrics |= {"done": True} if last else {}
            self._decisions.report(functools.partial(self._report, metrics, save=save), self._steps, last=last)
        else:
            self._report(metrics, save=save)

    def _result(self, *, validate: bool, save: bool) -> tuple[dict[str, Any], bool, bool, str]:
        """The period's metrics, whether to save with them, whether they are the last, and any fault in them."""
        position, schedule, state = self._position, self._schedule, self._state
        trained = self._training_metrics() if state.outputs else {}
        validated = self._validation.run() if validate or position.batches >= self._end else None
        overdue = time.monotonic() - self._saved_at > SAVE_AT_LEAST_EVERY_S
        stops, overdues = zip(*self._peers.allgather((self._context._stop_requested, overdue)), strict=True)
        state.stopped = any(stops)
        if state.stopped and validated is None:
            validated = self._validation.run()
        last = state.stopped or position.batches >= self._end
        save |= last or any(overdues)
        if validated is not None and schedule.metric and schedule.metric not in (names := flatten(validated)):
            problem = f"searcher.metric is {schedule.metric!r}, but validation gave {', '.join(names)}"
            return {**position.counters(), **validated, INTERIM: True}, position.batches > 0, last, problem
        if validated is not None:
            improved = self._is_best(validated)
            save |= position.batches > 0 and (schedule.policy == "all" or (schedule.policy == "best" and improved))
            save |= bool(self._decisions and self._decisions.may_halt(position))
        metrics = {**position.counters(), **(validated or {}), **{f"train/{n}": value for n, value in trained.items()}}
        return metrics | ({INTERIM: True} if validated is None else {}), save, last, ""

    def _training_metrics(self) -> dict[str, Any]:
        outputs, self._state.outputs = self._state.outputs, []
        counted = self._peers.rank == 0 or self._context._optimizations.get("average_training_metrics", True)
        custom = self._context._reducers["training"]
        metrics = reducers.reduce(self._peers, outputs if counted else [], reducers.Reducer.AVG, custom)
        self._hooks.call("on_training_workload_end", metrics, [each for each, _ in outputs])
        return metrics

    def _is_best(self, validated: dict[str, Any]) -> bool:
        """Whether this is the best validation so far. With no metric, every validation is."""
        if (metric := self._schedule.metric) is None:
            return True
        if as_number(value := lookup(validated, metric)) is None:
            raise TypeError(f"searcher.metric is {metric!r}, which should be one number, not {value!r}")
        loss = rankable(value)
        if loss is not None and not self._schedule.smaller_is_better:
            loss = -loss
        if improved := loss is not None and (self._state.best is None or loss < self._state.best):
            self._state.best = loss
        return improved

    def _report(self, metrics: dict[str, Any], *, save: bool) -> None:
        if self._session is None:
            if self._peers.rank == 0:
                print(terminal.metrics(metrics, len(metrics)), file=sys.stderr, flush=True)
        elif save:
            self._saved_at = time.monotonic()
            position, state = dataclasses.asdict(self._position), self._state
            self._saver.report(
                self._steps, metrics, {"position": position, "best": state.best, "stopped": state.stopped}
            )
        else:
            self._session.emit(metrics, report=True)


def scalars(output: Any) -> dict[str, Any]:
    """The numbers among a batch's outputs. Tensors stay on their device, so that no step waits for a GPU."""
    if isinstance(output, torch.Tensor):
        output = {"loss": output}
    elif type(output) is not dict and not isinstance(output := {} if output is None else output, Mapping):
        raise TypeError(f"train_batch() must return the loss or a dict of metrics, not {type(output).__name__}")
    numbers: dict[str, Any] = {}
    for name, value in output.items():
        if isinstance(value, torch.Tensor):
            if value.numel() == 1:
                numbers[name] = value.detach().reshape(()) if value.ndim else value.detach()
        elif isinstance(value, dict):
            numbers |= flatten({name: nested}) if (nested := scalars(value)) else {}
        elif (number := as_number(value)) is not None:
            numbers[name] = number
    return numbers
