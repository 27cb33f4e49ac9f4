"""Keeping every rank's copy of a model the same."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


class Replica(DistributedDataParallel):
    """DDP that also has its model's attributes, so that code written for one rank runs on several."""

    evaluating = False
    """Ranks have different numbers of batches, so a forward pass must not talk to the others."""
    reducing = False
    """This batch has passed through `forward`, so DDP averages its gradients."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.evaluating:
            return self.module(*args, **kwargs)
        vars(self)["reducing"] = self.reducing or torch.is_grad_enabled()
        return DistributedDataParallel.forward(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def begin_batch(self, *, last_of_group: bool) -> None:
        vars(self).update(reducing=False, require_backward_grad_sync=last_of_group)  # Module.__setattr__ is slow.

    def share_buffers(self) -> None:
        """Broadcast rank 0's buffers, such as BatchNorm's statistics, so that all ranks evaluate the saved model."""
        for buffer in self.module.buffers() if self.broadcast_buffers else ():
            dist.broadcast(buffer, 0)


class UnsyncedParameters:
    """An optimizer's parameters that DDP does not synchronise: those in no model, or in one whose parts were called."""

    def __init__(self, optimizer: torch.optim.Optimizer, replicas: Sequence[Replica]) -> None:
        owners = {id(parameter): replica for replica in replicas for parameter in replica.parameters()}
        self._owned: dict[Replica | None, list[torch.Tensor]] = defaultdict(list)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self._owned[owners.get(id(parameter))].append(parameter)
        self.groups = len(optimizer.param_groups)

    def average(self, *, everything: bool) -> None:
        for owner, parameters in self._owned.items():
            is_unsynced = everything or owner is None or not owner.reducing
            if is_unsynced and (live := [p for p in parameters if p.requires_grad]):
                _average(live)


def _average(parameters: list[torch.Tensor]) -> None:
    present = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32, device=parameters[0].device)
    dist.all_reduce(present)
    by_type = defaultdict(list)
    for parameter, count in zip(parameters, present.tolist(), strict=True):
        if count:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            by_type[parameter.grad.dtype].append(parameter.grad)
    for gradients in by_type.values():
        flat = torch.cat([gradient.flatten() for gradient in gradients]).div_(dist.get_world_size())
        dist.all_reduce(flat)
        for gradient, mean in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(mean.view(gradient.shape))
