"""Determined's DataLoader, and loaders that a Trial has built by hand."""

import copy
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils import data

from fleet.compat.determined.pytorch import samplers
from fleet.launch.info import get_experiment
from fleet.system import devices, torch_internals


class DataLoader(data.DataLoader[Any]):
    """Build it over the whole dataset. A Trial's loop divides it among the ranks, and resumes it."""

    def __init__(self, dataset: Any, *args: Any, **options: Any) -> None:
        if not (options.get("num_workers") or any(args[4:5])):  # Determined lets this through, and torch does not.
            options.pop("prefetch_factor", None)
        super().__init__(dataset, *args, **options)

    def get_data_loader(
        self, repeat: bool = False, skip: int = 0, num_replicas: int = 1, rank: int = 0
    ) -> data.DataLoader[Any]:
        """A loader of this rank's batches, after the first `skip` of them."""
        if self.batch_sampler is None or isinstance(self.dataset, data.IterableDataset):
            raise ValueError("get_data_loader needs a map-style dataset, and a batch_size or a batch_sampler")
        batches: Any = self.batch_sampler
        if isinstance(order := getattr(batches, "sampler", None), data.Sampler) and _is_unseeded(order):
            # All ranks must draw one order, and the same one again after a restart.
            batches = copy.copy(batches)
            batches.sampler = copy.copy(order)
            batches.sampler.generator = torch.Generator().manual_seed(get_experiment().trial_seed)
        return with_batch_sampler(self, adapt_batch_sampler(batches, repeat, skip, num_replicas, rank))


def adapt_batch_sampler(
    batch_sampler: Any, repeat: bool = False, skip: int = 0, num_replicas: int = 1, rank: int = 0
) -> Any:
    if repeat:
        batch_sampler = samplers.RepeatBatchSampler(batch_sampler)
    if num_replicas > 1:
        batch_sampler = samplers.DistributedBatchSampler(batch_sampler, num_replicas, rank)
    return samplers.SkipBatchSampler(batch_sampler, skip) if skip else batch_sampler


def data_length(data: Any) -> int:
    """How many records a batch holds: the length of its first array."""
    leaves = torch_internals.tree_leaves(dict(data) if hasattr(data, "keys") else data)
    for leaf in leaves:
        if getattr(leaf, "ndim", 0):
            return len(leaf)
    raise TypeError(f"cannot tell the length of a {type(data).__name__} that holds no array")


def to_device(data: Any, device: torch.device, warned_types: object = None) -> Any:
    return devices.move(data, device, non_blocking=False)


def stages(loader: Any) -> Iterator[Any]:
    """The samplers that a loader's batches pass through, the last first."""
    stage = getattr(loader, "batch_sampler", None)
    stage = getattr(loader, "sampler", None) if stage is None else stage
    while stage is not None:
        yield stage
        stage = getattr(stage, "sampler", None)


def with_batch_sampler(loader: data.DataLoader[Any], batches: Any) -> data.DataLoader[Any]:
    """A copy, which has a generator of its own, since each pass would otherwise draw from the global one."""
    changed = copy.copy(loader)
    generator = loader.generator or torch.Generator().manual_seed(get_experiment().trial_seed)
    torch_internals.copy_loader(loader, changed, generator=generator)
    vars(changed)["batch_sampler"] = batches
    return changed


def endless(loader: Iterable[Any], skip: int) -> Iterator[Any]:
    """The loader's batches, pass after pass. Those that are skipped are not loaded, if a sampler chooses them."""
    if isinstance(loader, data.DataLoader):
        if loader.batch_sampler is not None and not isinstance(loader.dataset, data.IterableDataset):
            loader, skip = with_batch_sampler(loader, adapt_batch_sampler(loader.batch_sampler, True, skip)), 0
        else:
            loader = with_batch_sampler(loader, loader.batch_sampler)
    yield from islice(samplers.RepeatSampler(loader), skip, None)
    raise ValueError("the training loader has no batches for this rank")


def _is_unseeded(sampler: Any) -> bool:
    return getattr(sampler, "generator", True) is None
