"""The few calls to Horovod that a Trial's own code makes. Trials run on DDP, so these use its process group."""

import os
from typing import NoReturn

import torch
import torch.distributed as dist

__all__ = ["hvd"]


class _Horovod:
    Average, Sum = "average", "sum"

    def rank(self) -> int:
        return int(os.environ.get("RANK", 0))

    def size(self) -> int:
        return int(os.environ.get("WORLD_SIZE", 1))

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    def local_size(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def allreduce(self, tensor: torch.Tensor, *, name: str | None = None, op: str = Average) -> torch.Tensor:
        """A new tensor, through which gradients flow. `name` is not needed, since ranks' calls are matched in order."""
        if op not in (self.Average, self.Sum):
            raise ValueError(f"op must be hvd.Average or hvd.Sum, not {op!r}")
        total: torch.Tensor = _Summed.apply(tensor) if self.size() > 1 else tensor.clone()  # type: ignore[no-untyped-call]
        if op == self.Sum:
            return total
        return total / self.size() if total.is_floating_point() else total // self.size()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"Fleet's hvd has no {name}. Trials run on DDP, so use torch.distributed or context.distributed. A script "
            "that the horovod launch layer starts can import horovod.torch itself."
        )


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> torch.Tensor:
        return _Summed.forward(ctx, gradient)


hvd = _Horovod()
