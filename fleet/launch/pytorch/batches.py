"""Dividing a Trial's loader among the ranks.

A global batch is the same records at any world size, and no record is counted twice. Shares may therefore differ by a
record, and each comes with the weight that makes the ranks' mean gradient equal the global batch's.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from fleet.launch.pytorch.context import PyTorchTrialContext
from fleet.launch.pytorch.lengths import Position
from fleet.launch.pytorch.trial import PyTorchTrial
from fleet.system import torch_internals
from fleet.train.torch.loader import PreparedLoader, detect_sharding, prepare
from fleet.train.torch.samplers import has_batch_sampler, is_sharded, length_of, unwrap_distributed_sampler
from fleet.train.torch.sampling import EpochSampler, SeededIndices

WeightedBatch = tuple[Any, int, float]
"""A batch, how many of its records count, and the weight of its gradient."""


def shard_loader(trial: PyTorchTrial, context: PyTorchTrialContext, *, training: bool) -> "Batches":
    method = "build_training_data_loader" if training else "build_validation_data_loader"
    loader = getattr(trial, method)()
    if after := context._given_batches(loader, training=training):
        return GivenBatches(loader, after, trial, context)
    if not isinstance(loader, DataLoader):
        raise TypeError(f"{method}() must return a DataLoader, not {type(loader).__name__}")
    if isinstance(loader, PreparedLoader):
        raise TypeError(f"{method}() must not call prepare_data_loader; a Trial's loaders are shared out for it")
    loader = copy.copy(loader)
    unwrap_distributed_sampler(loader)
    step, wanted = (loader.batch_size or 1) * context.distributed.size, context.get_hparams().get("global_batch_size")
    if wanted is not None and (loader.batch_size in (None, context.get_per_slot_batch_size())):
        step = context.get_global_batch_size()
    elif wanted is not None and training:
        context._log(
            f"warning: global_batch_size is {wanted}, but the training loader's batch_size of {loader.batch_size} "
            f"makes it {step}; build the loader with context.get_per_slot_batch_size()"
        )
    if isinstance(loader.dataset, IterableDataset) or _has_own_share(loader, context):
        return StreamedBatches(loader, trial, context, step)
    shares = IndexedBatches(loader, context, step, padded=training)
    given = context.get_experiment_config().get("records_per_epoch")
    if training and given and isinstance(loader.dataset, Sized) and given != len(loader.dataset):
        context._log(f"warning: records_per_epoch is {given}, but an epoch is the dataset's {len(loader.dataset)}")
    if not shares.length:
        raise ValueError(f"the loader from {method}() has no batches")
    return shares


def undivided(loader: Any) -> Any:
    """The loader for `evaluate_full_dataset`, which rank 0 reads alone."""
    if not isinstance(loader, DataLoader):
        return loader
    whole = copy.copy(loader)
    unwrap_distributed_sampler(whole)
    sampler: Any = whole.batch_sampler if has_batch_sampler(whole) else whole.sampler
    if not is_sharded(sampler) or getattr(sampler, "num_replicas", None) == 1:
        return loader
    if type(sampler) is not DistributedSampler:
        raise ValueError(
            f"evaluate_full_dataset runs on rank 0 alone, and the validation loader's {type(sampler).__name__} would "
            "give it only that rank's share; build the loader without that sampler"
        )
    sampler = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    batches = None if whole.batch_size is None else BatchSampler(sampler, whole.batch_size, whole.drop_last)
    vars(whole).update(sampler=sampler, batch_sampler=batches)
    return whole


def _has_own_share(loader: DataLoader[Any], context: PyTorchTrialContext) -> bool:
    """Whether the user's sampler divides the data in a way that cannot be undone, as a DistributedSampler's can."""
    order, peers = _GlobalSampler(loader, context.get_trial_seed()), context.distributed
    if peers.size == 1 or order.distributed:
        return False
    if is_sharded(order.source):
        return True
    ask = detect_sharding(order, loader.dataset, peers.rank, peers.size)
    return any(peers.allgather(bool(ask and ask())))


class _GlobalSampler(EpochSampler):
    """The order of all ranks' samples together, even if the user's sampler is a DistributedSampler."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        super().__init__(loader, 0, 1, "keep")
        self.rank, self.shares, self.seeds, self.forwards_epoch = 0, 1, [seed] * 3, True


class IndexedBatches:
    """This rank's batches of a map-style dataset. This object is also the sampler of its own copy of the loader."""

    def __init__(self, loader: DataLoader[Any], context: PyTorchTrialContext, step: int, *, padded: bool) -> None:
        self._rank, self._size = context.distributed.rank, context.distributed.size
        self._seed, self._padded = context.get_trial_seed(), padded
        self._order = _GlobalSampler(loader, self._seed)
        self.step = step
        # A loader that makes its own batches gives one to each rank in turn.
        self._split = loader.batch_size is not None
        self._take = step if self._split else self._size
        self._sized = has_batch_sampler(loader)
        self._drop_last = loader.drop_last
        if not isinstance(self._order.source, Sized):
            raise TypeError(f"the loader's {type(self._order.source).__name__} needs a __len__, which ends an epoch")
        self.length = (math.floor if loader.drop_last else math.ceil)(self._order.samples() / self._take)
        self._first = 0
        self._weights: deque[tuple[int, float]] = deque()
        self._loader = copy.copy(loader)
        # Without a generator of its own, each pass would draw from the global one.
        torch_internals.copy_loader(
            loader, self._loader, generator=torch.Generator().manual_seed(self._seed), in_order=True
        )
        vars(self._loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = self

    def endless(self, position: Position) -> Iterator[WeightedBatch]:
        first = position.in_epoch
        for epoch in count(position.epoch):
            for weighted in self.once(epoch, first):
                first += 1
                yield weighted
            if first < self.length:
                raise ValueError(f"the sampler's length makes an epoch {self.length} batches, but it gave {first}")
            first = 0

    def once(self, epoch: int = 0, first: int = 0) -> Iterator[WeightedBatch]:
        self._order.set_epoch(epoch)
        self._first = first
        self._weights.clear()
        for batch in self._loader:
            yield batch, *self._weights.popleft()

    def __iter__(self) -> Iterator[Any]:
        rank, size, order = self._rank, self._size, self._order.share(self._first * self._take)
        for number in range(self._first, self.length):
            if not (whole := list(islice(order, self._take))):
                return
            if self._split:
                own, total = whole[rank::size] or whole[:1], len(whole)
                records = len(own)
            else:
                own, total = whole[rank % len(whole)], sum(map(len, whole)) if self._sized else len(whole)
                records = len(own) if self._sized else 1
            if rank >= len(whole):
                if not self._padded:
                    return
                records = 0  # The rank must take part in the step, so it repeats a record with weight 0.
            self._weights.append((records, records * size / total))
            place = (self._order.epoch * self.length + number) * size + rank
            yield SeededIndices(own, (self._seed << 31) + place) if self._loader.num_workers else own


class StreamedBatches:
    """The batches of an IterableDataset, or of a sampler that is already sharded. A rank that runs out starts again."""

    def __init__(self, loader: DataLoader[Any], trial: PyTorchTrial, context: PyTorchTrialContext, step: int) -> None:
        self._trial, self.step = trial, step
        if loader.generator is None:
            loader.generator = torch.Generator().manual_seed(context.get_trial_seed() + context.distributed.rank)
        peers, stream = context.distributed, isinstance(loader.dataset, IterableDataset)
        self.loader = prepare(loader, peers.rank, peers.size, divide=stream, uneven="keep")
        if not stream:
            order = self.loader._fleet_runner.order
            order.seeds, order.forwards_epoch = [context.get_trial_seed()] * 3, True
        records = context.get_experiment_config().get("records_per_epoch")
        own = length_of(self.loader)
        self.length: int | None = math.ceil(records / step) if records else context.distributed.broadcast(own)

    def endless(self, position: Position) -> Iterator[WeightedBatch]:
        empty_passes = 0
        while empty_passes < 2:  # The rest of a resumed pass may be nothing.
            empty_passes += 1
            for weighted in self.once():
                empty_passes = 0
                yield weighted
        raise ValueError("the training loader has no batches for this rank")

    def once(self) -> Iterator[WeightedBatch]:
        for batch in self.loader:
            yield batch, self._trial.get_batch_length(batch), 1.0


class GivenBatches:
    """The batches of a loader that the Trial has itself divided among the ranks, and that is not changed in any way."""

    def __init__(
        self, loader: Any, after: Callable[[int], Iterable[Any]], trial: PyTorchTrial, context: PyTorchTrialContext
    ) -> None:
        self._loader, self._after, self._trial = loader, after, trial
        size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", 1)
        self.step: int = context.get_hparams().get("global_batch_size") or size * context.distributed.size
        self.length: int | None = context.distributed.broadcast(length_of(loader))

    def endless(self, position: Position) -> Iterator[WeightedBatch]:
        return map(self._weighted, self._after(position.batches))

    def once(self) -> Iterator[WeightedBatch]:
        return map(self._weighted, self._loader)

    def _weighted(self, batch: Any) -> WeightedBatch:
        return batch, self._trial.get_batch_length(batch), 1.0


Batches = IndexedBatches | StreamedBatches | GivenBatches
