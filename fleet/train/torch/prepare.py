"""Making a model distributed, and a run repeatable."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fleet.system.torch_internals import tree_map_only
from fleet.train import session
from fleet.train.torch import rng, sampling
from fleet.train.torch.accelerator import Accelerator, get_accelerator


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
        model.forward = Autocast(model.forward, device.type, accelerator.mixed_precision)
    if parallel_strategy is None or not is_distributed():
        return model
    options = dict(parallel_strategy_kwargs or {})
    if parallel_strategy == "fsdp":
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, **{"device_id": device, **options})
    if device.type == "cuda" and move_to_device:
        options = {"device_ids": [device], "output_device": device, **options}
    return DistributedDataParallel(model, **options)


def enable_reproducibility(seed: int = 0) -> None:
    """Seed torch, numpy, `random` and shuffling, and make torch deterministic. Use one seed on all ranks."""
    sampling.shared_seed = seed
    rng.seed_all(seed)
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


class Autocast:
    """A model's `forward` under autocast. A class, unlike a closure, survives deepcopy and torch.save."""

    def __init__(self, forward: Callable[..., Any], device_type: str, dtype: torch.dtype) -> None:
        self._forward, self._device_type, self._dtype = forward, device_type, dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self._device_type, self._dtype):
            output = self._forward(*args, **kwargs)
        # The loss is computed outside the autocast, where mixed dtypes are an error.
        return tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype == self._dtype else t, output)
