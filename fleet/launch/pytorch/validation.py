"""One pass over a trial's validation data."""

import contextlib
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fleet.launch.pytorch import batches, reducers
from fleet.launch.pytorch.context import PyTorchTrialContext
from fleet.launch.pytorch.trial import Hooks, PyTorchTrial, overrides
from fleet.train.metrics import encode


class Validation:
    def __init__(self, trial: PyTorchTrial, context: PyTorchTrialContext, hooks: Hooks, *, most: int | None) -> None:
        self._trial, self._context, self._hooks, self._most = trial, context, hooks, most
        by_batch, whole = (overrides(trial, PyTorchTrial, name) for name in ("evaluate_batch", "evaluate_full_dataset"))
        if by_batch == whole:
            raise TypeError(f"{type(trial).__name__} must define one of evaluate_batch and evaluate_full_dataset")
        self.data = batches.shard_loader(trial, context, training=False) if by_batch else None
        self._loader: Any = batches.undivided(trial.build_validation_data_loader()) if whole else None
        self._takes_index = "batch_idx" in inspect.signature(trial.evaluate_batch).parameters

    def run(self) -> dict[str, Any]:
        context = self._context
        for replica in context._replicas:
            replica.share_buffers()
        for _, reducer in context._reducers["validation"]:
            reducer.reset()
        with self._evaluating(), torch.no_grad():
            self._hooks.call("on_validation_start")
            outputs, whole = (self._by_batch(), None) if self.data else ([], self._whole())
            how = self._trial.evaluation_reducer() if self.data else reducers.Reducer.AVG
            metrics = reducers.reduce(context.distributed, outputs, how, context._reducers["validation"], whole)
            self._hooks.call("on_validation_end", metrics)
        return metrics

    def _by_batch(self) -> list[reducers.BatchMetrics]:
        assert self.data
        context, outputs = self._context, []
        self._hooks.call("on_validation_epoch_start")
        for index, (batch, records, _) in enumerate(self.data.once()):
            given = context.to_device(batch) if context._moves_batches else batch
            metrics = self._trial.evaluate_batch(given, **{"batch_idx": index} if self._takes_index else {})
            outputs.append((_checked(metrics, "evaluate_batch"), records))
            if len(outputs) == self._most:
                break
        self._hooks.call("on_validation_epoch_end", [metrics for metrics, _ in outputs])
        return outputs

    def _whole(self) -> dict[str, Any]:
        """Rank 0's metrics of the whole dataset as plain values, so that no tensor travels to another rank's device."""
        if self._context.distributed.rank > 0:
            return {}
        metrics = _checked(self._trial.evaluate_full_dataset(self._loader), "evaluate_full_dataset")
        return dict(json.loads(encode(metrics)))

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._set_mode(evaluating=True)
        try:
            yield
        finally:  # After the loss of a peer, training goes on.
            self._set_mode(evaluating=False)

    def _set_mode(self, *, evaluating: bool) -> None:
        for model in self._context.models:
            model.train(not evaluating)
        for replica in self._context._replicas:
            replica.evaluating = evaluating


def _checked(metrics: object, method: str) -> Mapping[str, Any]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"{method}() must return a dict of metrics, not {type(metrics).__name__}")
    return metrics
