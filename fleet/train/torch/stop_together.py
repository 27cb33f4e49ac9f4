"""Ending an epoch on every rank when the first one runs out of batches."""

import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist

_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class StopTogether:
    """Compares the ranks' numbers of batches. Every rank must make one, and call its methods in the same order."""

    def __init__(self) -> None:
        # A separate gloo group waits for no GPU, and can be used from any thread.
        if dist.group.WORLD not in _groups:
            _groups[dist.group.WORLD] = dist.new_group(backend="gloo")
        self._warned = False

    def fewest(self, batches: int) -> int:
        least, most = self._range(batches)
        if least < most:
            self._warn(f"their loaders' lengths are from {least} to {most} batches")
        return least

    def all_have(self, batch: bool) -> bool:
        least, most = self._range(batch)
        if least < most:
            self._warn("they compare before each batch, and one had no more")
        return bool(least)

    def _range(self, number: int) -> tuple[int, int]:
        both = torch.tensor([number, -number], device="cpu")
        dist.all_reduce(both, dist.ReduceOp.MIN, _groups[dist.group.WORLD])
        return int(both[0]), -int(both[1])

    def _warn(self, evidence: str) -> None:
        if not self._warned and dist.get_rank() == 0:
            warnings.warn(
                f"ranks hold different numbers of batches ({evidence}); with uneven='stop', all end the epoch "
                "when the first runs out, and the others' remaining batches are left out",
                stacklevel=2,
            )
        self._warned = True
