"""Moving batches to a device."""

from collections.abc import Mapping
from typing import Any

import torch


def move(batch: Any, device: torch.device, *, non_blocking: bool = False, pin_memory: bool = False) -> Any:
    """A batch with its tensors, however nested, on `device`. A copy from memory pinned here never blocks."""

    def moved(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            source = item.pin_memory() if pin_memory and item.is_cpu else item
            return source.to(device, non_blocking=non_blocking or pin_memory)
        if hasattr(item, "to"):  # Such as a tokenizer's or a graph library's batch.
            return item.to(device)
        if isinstance(item, Mapping):
            return {key: moved(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return type(item)(*map(moved, item)) if hasattr(item, "_fields") else type(item)(map(moved, item))
        return item

    return moved(batch)
