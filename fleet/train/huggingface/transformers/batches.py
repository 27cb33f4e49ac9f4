"""Letting a Trainer read batches that `fleet.data` has made."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer

from fleet.data.iterator import BatchIterable
from fleet.train.huggingface.transformers.shard_evaluation import EvaluationBatches

T = TypeVar("T")


def prepare_trainer(trainer: T) -> T:
    """Let the Trainer take `get_dataset_shard(...).iter_torch_batches(...)` as a dataset, and return it."""
    if not isinstance(trainer, Trainer):
        raise TypeError(f"prepare_trainer takes a transformers.Trainer, not a {type(trainer).__name__}")
    prepared: Any = trainer
    if not isinstance(trainer, _ReadsBatches):
        prepared.__class__ = _reading_batches(prepared.__class__)
    if isinstance(prepared.train_dataset, BatchIterable):
        prepared.args.ignore_data_skip = True  # The checkpoint has put the shard in its place already.
    return prepared  # type: ignore[no-any-return]


_Trainer: Any = object


class _ReadsBatches(_Trainer):
    """The batches are already this rank's, so Accelerate must not share them out again."""

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, BatchIterable):
            return super().get_train_dataloader()
        return _loader(_Batches(self.train_dataset.with_options(may_be_skipped=False)))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        return _scoring(chosen) if isinstance(chosen, BatchIterable) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, BatchIterable):
            return _scoring(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        batches = getattr(dataloader, "dataset", None)
        if not isinstance(batches, EvaluationBatches):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        with batches.scored_by(self):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        predictions, label_ids = batches.in_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=label_ids, num_samples=batches.total)


class _Batches(IterableDataset[Any]):
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


def _scoring(batches: BatchIterable) -> DataLoader[Any]:
    return _loader(EvaluationBatches(batches.with_options(every_row=True)))


def _loader(batches: IterableDataset[Any]) -> DataLoader[Any]:
    # With a generator of its own, a pass that begins after a restart draws nothing from the model's stream.
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch, generator=torch.Generator())


@functools.cache
def _reading_batches(kind: type) -> type:
    return type(kind.__name__, (_ReadsBatches, kind), {})
