"""Counting each of Lightning's validation and test samples once. Its own DistributedSampler repeats some.

Evaluation loaders are replaced with prepared ones, which are not padded. A rank still runs a repeated batch if it would
otherwise have none, or would miss a collective. What that batch adds to the metrics is then taken out again.
"""

import copy
import functools
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from fleet.system import torch_internals
from fleet.train.lightning import internals, running_metrics
from fleet.train.lightning.packages import Callback
from fleet.train.torch.loader import PreparedLoader, prepare
from fleet.train.torch.samplers import has_batch_sampler, is_sharded, length_of, unwrap_distributed_sampler


class ExactEvaluation(Callback):
    def __init__(self, trainer: Any) -> None:
        internals.wrap_sampler_injection(trainer, functools.partial(_unpadded, trainer))
        self._collectives = 0
        self._before_repeat: dict[int, dict[str, Any]] | None = None

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._collectives, self._before_repeat = torch_internals.collectives(), None
        if _is_repeated(_loader(trainer, dataloader_idx), batch_idx):
            self._before_repeat = {
                id(each): copy.deepcopy(internals.metric_state(each)) for each in _synced_metrics(trainer)
            }

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._before_repeat is not None:
            for metric in _synced_metrics(trainer):
                _roll_back(metric, self._before_repeat.get(id(metric)))
        loader = _loader(trainer, dataloader_idx)
        if isinstance(loader, PreparedLoader) and (loop := loader._fleet_runner.order.loop):
            # Lightning runs the step inside the model's forward pass, where the loader cannot repeat it.
            loop.needs_filler = torch_internals.collectives() != self._collectives
        for each in _logged(trainer):
            if each.meta.is_mean_reduction:  # Lightning averages the ranks' counts as integers.
                each.cumulated_batch_size = each.cumulated_batch_size.to(each.value.dtype)

    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end


def _unpadded(trainer: Any, add_sampler: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
    result = add_sampler(loader, shuffle=shuffle, mode=mode)
    if mode not in ("validate", "sanity_check", "test") or not isinstance(loader, DataLoader):
        return result
    rank, ranks = trainer.global_rank, trainer.world_size
    # Under tensor parallelism there are fewer shares than ranks, since several ranks must have the same samples.
    shares = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", ranks)
    if isinstance(loader.dataset, IterableDataset) or shares != ranks:
        return result
    if isinstance(loader, PreparedLoader):
        order = loader._fleet_runner.order
        samples = (length_of(loader.dataset) or 0) if order.plain and order.shares > 1 else 0
        source: Any = loader
    else:
        source = copy.copy(result if has_batch_sampler(loader) else loader)
        unwrap_distributed_sampler(source)
        if has_batch_sampler(source):
            return _dealt_by_batch(loader, result, rank, ranks)
        is_distributed = _pads(source.sampler)
        samples = length_of(source.sampler.dataset if is_distributed else source.sampler) or 0
        if result is loader and not is_distributed:
            return result
    if not samples % ranks:
        return result
    some_have_none = samples < ranks * (source.batch_size if source.drop_last else 1)
    if source is not loader:
        result = prepare(source, rank, ranks, divide=True, uneven="pad" if some_have_none else "auto")
    result._fleet_only_repeats = some_have_none and rank >= samples % ranks
    return result


def _dealt_by_batch(loader: Any, padded: Any, rank: int, ranks: int) -> Any:
    """The ranks take turns at the batches that a custom batch sampler makes of all the samples."""
    batches, source = copy.copy(loader.batch_sampler), copy.copy(loader)
    inner: Any = getattr(batches, "sampler", None)
    if _pads(inner):
        batches.sampler = (RandomSampler if inner.shuffle else SequentialSampler)(inner.dataset)
    elif padded is loader:
        return padded
    if is_sharded(batches) or not (count := length_of(batches)):
        return padded
    vars(source)["batch_sampler"] = batches
    result: Any = prepare(source, rank, ranks, divide=True, uneven="pad" if count < ranks else "auto", by_batch=True)
    result._fleet_only_repeats = rank >= count
    return result if result._fleet_runner.shared else padded


def _pads(sampler: Any) -> bool:
    return type(sampler) is DistributedSampler and not sampler.drop_last


def _is_repeated(loader: Any, batch_idx: int) -> bool:
    if not isinstance(loader, PreparedLoader):
        return False
    order = loader._fleet_runner.order
    if (last := order.uneven_batch) and last.filler and last.position is order.position:
        return last.offset == batch_idx * order.step
    return getattr(loader, "_fleet_only_repeats", False)


def _loader(trainer: Any, index: int) -> Any:
    return internals.loaders_of(internals.running_loop(trainer))[index]


def _logged(trainer: Any) -> list[Any]:
    return [each for each in internals.logged_values(internals.running_loop(trainer)).values() if each.is_tensor]


def _synced_metrics(trainer: Any) -> list[Any]:
    """A logged value that is not reduced across ranks is left alone: without its only batch, it would be NaN."""
    logged = [each for each in _logged(trainer) if each.meta.on_epoch]
    return [*(each for each in logged if each.meta.sync.should), *running_metrics.metrics_of(trainer).values()]


def _roll_back(metric: Any, before: dict[str, Any] | None) -> None:
    for name, default in internals.metric_defaults(metric).items():
        now, old = getattr(metric, name), default if before is None else before[name]
        if isinstance(now, list):  # An empty piece keeps the dtype and shape, which gathering from all ranks needs.
            setattr(metric, name, old or [each[:0] for each in now if getattr(each, "ndim", 0)])
        else:
            setattr(metric, name, old.to(now, copy=True))
