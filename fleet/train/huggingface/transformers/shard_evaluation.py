"""Letting a Trainer score every row of a shard once, although ranks may hold different numbers of them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch
from accelerate import utils
from torch.utils.data import IterableDataset
from transformers.trainer_pt_utils import find_batch_size

from fleet.system.torch_internals import tree_map_only


class EvaluationBatches(IterableDataset[Any]):
    """The Trainer gathers from every rank after each batch, so a rank that has run out is given a filler.

    `gather` leaves the fillers' results out.
    """

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches
        self._rows: list[list[int]] = []
        """For each step so far, every rank's number of real rows."""
        self._fed: list[int] = []
        """The rows that every rank's model was given in this step, fillers included."""

    def __iter__(self) -> Iterator[Any]:
        self._rows, batches, latest = [], iter(self._batches), None
        while True:
            batch = next(batches, None)
            rows = utils.gather_object([0 if batch is None else find_batch_size(batch) or 1])
            if not any(rows):
                return
            latest = latest if batch is None else batch
            if not self._rows and not all(rows):
                spare = utils.gather_object([utils.send_to_device(batch, "cpu")])[numpy.argmax(rows)]
                latest, self._fed = spare if latest is None else latest, [max(rows)] * len(rows)
            self._fed = [count or self._fed[rank] for rank, count in enumerate(rows)]
            self._rows.append(rows)
            yield latest

    @contextlib.contextmanager
    def scored_by(self, trainer: Any) -> Iterator[None]:
        gather, compute_metrics = trainer.gather_function, trainer.compute_metrics

        def gather_rows(results: Any) -> Any:
            if trainer.args.eval_use_gather_object:
                return utils.gather_object(list(results) if self._rows[-1][trainer.args.process_index] else [])
            return utils.recursively_apply(self._gather, results)

        def compute_in_order(prediction: Any) -> Any:
            vars(prediction).update(self.in_order(vars(prediction)))
            return compute_metrics(prediction)

        # Each rank's loss must be the mean of its own rows, or fillers would weigh in the others'.
        averaged, trainer.args.average_tokens_across_devices = trainer.args.average_tokens_across_devices, False
        trainer.gather_function = gather_rows
        if compute_metrics and not trainer.args.batch_eval_metrics:
            trainer.compute_metrics = compute_in_order
        try:
            yield
        finally:
            trainer.gather_function, trainer.compute_metrics = gather, compute_metrics
            trainer.args.average_tokens_across_devices = averaged

    @property
    def total(self) -> int:
        return sum(map(sum, self._rows))

    def in_order(self, results: Any) -> Any:
        """Results were gathered step by step. Rank by rank, they are in the dataset's order."""
        owners = [rank for step in self._rows for rank, count in enumerate(step) for _ in range(count)]
        order = numpy.argsort(owners, kind="stable")
        return tree_map_only(numpy.ndarray, lambda a: a[order] if a.shape[:1] == order.shape else a, results)

    def _gather(self, own: torch.Tensor) -> torch.Tensor:
        own = torch.atleast_1d(own)
        lengths = utils.gather(torch.tensor([len(own)], device=own.device)).tolist()
        padded = torch.cat([own, own.new_zeros(max(lengths) - len(own), *own.shape[1:])])
        parts = zip(utils.gather(padded).split(max(lengths)), lengths, self._rows[-1], strict=True)
        if lengths != self._fed and own.ndim == 1:
            # This is the batch's loss, which the Trainer has repeated for a full batch. It counts once for each row.
            return torch.cat([part[:1].repeat(rows) for part, _, rows in parts])
        return torch.cat([part[:length] for part, length, rows in parts if rows])
