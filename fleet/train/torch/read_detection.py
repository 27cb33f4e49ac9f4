"""Batches whose tensors call a function when the loop reads them."""

from collections.abc import Callable
from typing import Any

import torch

from fleet.system import torch_internals
from fleet.system.torch_internals import tree_leaves, tree_map_only


def watch_reads(batch: Any, on_read: Callable[[], None]) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: _WatchedTensor.of(tensor, on_read), batch)


class _WatchedTensor(torch.Tensor):
    _on_read: Callable[[], None]

    @classmethod
    def of(cls, tensor: torch.Tensor, on_read: Callable[[], None]) -> torch.Tensor:
        watched = tensor.as_subclass(cls)
        watched._on_read = on_read
        return watched

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        on_read = next(leaf._on_read for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        with torch_internals.subclasses_ignored():
            args, kwargs = tree_map_only(cls, lambda tensor: tensor.as_subclass(torch.Tensor), (args, kwargs or {}))
            result = func(*args, **kwargs)
        if func.__name__ in ("to", "cuda"):  # A loop may move a batch long before it uses it, or skips it.
            return cls.of(result, on_read)
        if func.__name__ not in ("__get__", "__len__", "size"):
            on_read()
        return result
