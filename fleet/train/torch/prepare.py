"""Making a model and its data loader distributed."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from fleet.train import functions, session
from fleet.train.torch import rng
from fleet.train.torch.accelerator import Accelerator, get_accelerator, get_device

_shuffle_seed = 0


def prepare_model(
    model: torch.nn.Module,
    move_to_device: bool | torch.device = True,
    parallel_strategy: Literal["ddp", "fsdp"] | None = "ddp",
    parallel_strategy_kwargs: Mapping[str, Any] | None = None,
) -> torch.nn.Module:
    """Move a model to this rank's device and, if there are several ranks, wrap it in DDP or FSDP."""
    if parallel_strategy not in ("ddp", "fsdp", None):
        raise ValueError(f"parallel_strategy must be 'ddp', 'fsdp' or None, not {parallel_strategy!r}")
    accelerator = get_accelerator() if session.current() else Accelerator()
    device = move_to_device if isinstance(move_to_device, torch.device) else accelerator.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if move_to_device:
        model = model.to(device)
    if accelerator.mixed_precision:
        model.forward = _Autocast(model.forward, device.type, accelerator.mixed_precision)
    if parallel_strategy is None or not is_distributed():
        return model
    options = dict(parallel_strategy_kwargs or {})
    if parallel_strategy == "fsdp":
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, **{"device_id": device, **options})
    if device.type == "cuda" and move_to_device:
        options = {"device_ids": [device], "output_device": device, **options}
    return DistributedDataParallel(model, **options)


def prepare_data_loader(
    data_loader: DataLoader[Any],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> DataLoader[Any]:
    """A loader that gives this rank its share of the data, on its device.

    A loader that shuffled still does, differently in each epoch; `loader.sampler.set_epoch(n)` chooses which.
    With `auto_transfer`, batches are copied to a GPU without waiting for the copy to end.
    """
    loader = data_loader
    context = functions.get_context()
    shard = add_dist_sampler and context.get_world_size() > 1 and not isinstance(loader.sampler, DistributedSampler)
    if shard and isinstance(loader.dataset, IterableDataset):
        warnings.warn("an IterableDataset cannot be sharded by a sampler; every rank gets all of it", stacklevel=2)
    elif shard:
        loader = _sharded(loader, context.get_world_rank(), context.get_world_size())
    elif not hasattr(loader.sampler, "set_epoch"):
        # So that code written for several ranks also runs on one, where the sampler reshuffles by itself.
        with contextlib.suppress(AttributeError):  # A list or a range may serve as a sampler.
            loader.sampler.set_epoch = _ignore_epoch  # type: ignore[attr-defined]
    device = get_device()
    if move_to_device and device.type != "cpu":
        return _OnDevice(loader, device, auto_transfer)  # type: ignore[return-value]
    return loader


def enable_reproducibility(seed: int = 0) -> None:
    """Seed torch, numpy, `random` and shuffling, and make torch deterministic. Use one seed on all ranks."""
    global _shuffle_seed
    _shuffle_seed = seed
    torch.manual_seed(seed)
    rng.seed_host(seed)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False


def is_distributed() -> bool:
    """Whether there are other ranks. Having them without a process group is an error."""
    if dist.is_initialized():
        return dist.get_world_size() > 1
    current = session.current()
    if current and current.context.get_world_size() > 1 and not current.simulated:
        raise RuntimeError("there is no process group: use TorchTrainer, or call init_process_group() first")
    return False


class _Autocast:
    """A model's `forward` under autocast. A class, unlike a closure, survives deepcopy and torch.save."""

    def __init__(self, forward: Callable[..., Any], device_type: str, dtype: torch.dtype) -> None:
        self._forward, self._device_type, self._dtype = forward, device_type, dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self._device_type, self._dtype):
            output = self._forward(*args, **kwargs)
        # The loss is computed outside the autocast, where mixed dtypes are an error.
        return tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype == self._dtype else t, output)


class _Shard(DistributedSampler[int]):
    """This rank's positions. Each pass is a new epoch, so that forgetting `set_epoch` costs nothing."""

    def __iter__(self) -> Iterator[int]:
        positions = super().__iter__()
        self.epoch += 1
        yield from positions


class _ShardOfSampler(_Shard):
    """This rank's share of what a user's own sampler draws, such as a weighted or a subset sampler."""

    def __iter__(self) -> Iterator[int]:
        # Every rank must draw the same sequence, whatever it has done to its own random state.
        with rng.seeded(self.seed + self.epoch):
            getattr(self.dataset, "set_epoch", _ignore_epoch)(self.epoch)
            drawn = list(self.dataset)  # type: ignore[call-overload]
        return (drawn[position] for position in super().__iter__())


def _sharded(loader: DataLoader[Any], rank: int, world_size: int) -> DataLoader[Any]:
    if loader.batch_size is None and loader.batch_sampler is not None:
        raise ValueError("a loader with its own batch_sampler cannot be sharded here; pass add_dist_sampler=False")
    given = loader.sampler
    plain = type(given) is SequentialSampler or (
        type(given) is RandomSampler and not given.replacement and len(given) == len(given.data_source)
    )
    # Not the loader's own seed: that often differs between ranks, whose shares would then overlap.
    seed = _shuffle_seed
    if plain:
        sampler = _Shard(loader.dataset, world_size, rank, shuffle=isinstance(given, RandomSampler), seed=seed)
    else:
        sampler = _ShardOfSampler(given, world_size, rank, shuffle=False, seed=seed)  # type: ignore[arg-type]
    kept = (
        "batch_size", "num_workers", "collate_fn", "pin_memory", "drop_last", "timeout", "worker_init_fn",
        "multiprocessing_context", "generator", "prefetch_factor", "persistent_workers", "in_order",
    )  # fmt: skip
    return DataLoader(loader.dataset, sampler=sampler, **{name: getattr(loader, name) for name in kept})


class _OnDevice:
    """A loader whose batches arrive on a device."""

    def __init__(self, loader: DataLoader[Any], device: torch.device, non_blocking: bool) -> None:
        self._loader, self._device, self._non_blocking = loader, device, non_blocking

    def __iter__(self) -> Iterator[Any]:
        return map(self._move, self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def _move(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.to(self._device, non_blocking=self._non_blocking)
        if hasattr(item, "to"):  # Such as a tokenizer's or a graph library's batch.
            return item.to(self._device)
        if isinstance(item, Mapping):
            return {key: self._move(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            moved = map(self._move, item)
            return type(item)(*moved) if hasattr(item, "_fields") else type(item)(moved)
        return item


def _ignore_epoch(epoch: int) -> None:
    pass
