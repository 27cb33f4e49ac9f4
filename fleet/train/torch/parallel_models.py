"""The DDP and FSDP models in this process, and their mode. An evaluation with uneven data must allow for them."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fleet.system import devices, torch_internals

_wrappers: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _note_wrapper(parent: torch.nn.Module, name: str, _child: object) -> None:
    if name == torch_internals.FSDP_CHILD or (name == "module" and isinstance(parent, DistributedDataParallel)):
        _wrappers[next(_numbers)] = parent


# A script may build DDP or FSDP itself, so prepare_model does not see every model.
torch.nn.modules.module.register_module_module_registration_hook(_note_wrapper)


def outermost() -> list[Any]:
    """The outermost modules under DDP, FSDP or `fully_shard`, in an order that is the same on every rank."""
    found = list(dict.fromkeys([*_wrappers.values(), *torch_internals.fully_sharded_modules()]))
    inner = {module for model in found for module in itertools.islice(model.modules(), 1, None)}
    return [model for model in found if model not in inner]


def set_up_to_train() -> bool:
    """Whether gradients are on, and there are parallel models, all in training mode."""
    models = outermost()
    return torch.is_grad_enabled() and bool(models) and all(model.training for model in models)


def set_up_to_evaluate() -> bool:
    """Whether gradients are off, or there are parallel models, all in evaluation mode."""
    models = outermost()
    return not torch.is_grad_enabled() or (bool(models) and not any(model.training for model in models))


def uses_join() -> bool:
    """Whether the script handles uneven inputs itself, with torch's `Join`."""
    return any(map(torch_internals.is_joined, _replicated_models()))


def any_in_training_mode() -> bool:
    return any(getattr(model, "module", model).training for model in outermost())


@contextlib.contextmanager
def ddp_bypassed() -> Iterator[None]:
    """Broadcast rank 0's buffers, and then keep DDP's forward passes local. Every rank must enter this context."""
    models = _replicated_models()
    for model in models:
        torch_internals.broadcast_buffers(model)
    with contextlib.ExitStack() as stack:
        for model in models:
            model.forward = _LocalForward(model)
            stack.callback(delattr, model, "forward")
        yield


def share_buffers_without_a_batch() -> None:
    """DDP broadcasts buffers in the first forward pass after training, which a rank with no batch would miss."""
    models = _replicated_models()
    for model in [model for model in models if not model.training] or models:
        torch_internals.broadcast_buffers(model)
        model.require_forward_param_sync = False


def _replicated_models() -> list[Any]:
    return [model for model in _wrappers.values() if isinstance(model, DistributedDataParallel)]


class _LocalForward:
    def __init__(self, model: Any) -> None:
        self._module, self._device = model.module, model.device if model.device_ids else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._device is not None:
            args, kwargs = devices.move((args, kwargs), self._device)
        return self._module(*args, **kwargs)
