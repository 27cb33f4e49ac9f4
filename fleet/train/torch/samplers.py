"""Inspecting and copying the sampler and the dataset that a user's DataLoader came with."""

import copy
import random
from typing import Any

import numpy
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Sampler


def has_batch_sampler(loader: DataLoader[Any]) -> bool:
    made = loader.batch_size is not None and isinstance(loader.batch_sampler, BatchSampler)
    return loader.batch_sampler is not None and not made


def independent_copy(thing: Any) -> Any:
    """A copy of a sampler or dataset with its own counters, lists and random generators, and the same data."""
    clone = copy.copy(thing)
    for name, part in getattr(clone, "__dict__", {}).items():
        if isinstance(part, random.Random | numpy.random.Generator | numpy.random.RandomState):
            vars(clone)[name] = copy.deepcopy(part)
        elif isinstance(part, list):
            vars(clone)[name] = part.copy()
        elif isinstance(part, Sampler | IterableDataset):
            vars(clone)[name] = independent_copy(part)
    return clone


def is_sharded(sampler: Any) -> bool:
    """Whether a sampler, or one that it wraps, says that it gives one rank's share, as DistributedSampler does."""
    if sampler is None or isinstance(sampler, DistributedSampler):
        return sampler is not None
    ranks = (getattr(sampler, name, None) for name in ("num_replicas", "world_size", "num_processes", "num_shards"))
    own = (getattr(sampler, name, None) for name in ("rank", "global_rank", "process_index", "shard_id"))
    if any(isinstance(each, int) and each > 1 for each in ranks) and any(isinstance(each, int) for each in own):
        return True
    return any(is_sharded(getattr(sampler, name, None)) for name in ("sampler", "batch_sampler"))


def unwrap_distributed_sampler(loader: DataLoader[Any]) -> None:
    """Replace `batch_sampler=BatchSampler(DistributedSampler(...))` with the equivalent sampler and batch size."""
    batches: Any = loader.batch_sampler
    inner: Any = getattr(batches, "sampler", None)
    if has_batch_sampler(loader) and type(batches) is BatchSampler and type(inner) is DistributedSampler:
        vars(loader).update(sampler=inner, batch_size=batches.batch_size, drop_last=batches.drop_last)


def keeps_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None
