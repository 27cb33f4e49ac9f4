"""Carrying DDP's layout of gradients across a restart.

After its first backward pass, DDP lays gradients out in the order in which they were produced. With three ranks or
more, a gradient's position decides the order of its sum, and so its last bit. A resumed model would take one step
under the first layout, and from there drift away from an undisturbed run.
"""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fleet.system import torch_internals


def order_of(obj: object) -> list[int]:
    """The order in which a DDP model's gradients were last produced, if that matters."""
    if not (model := _model_with_buckets(obj)):
        return []
    times = model.reducer.get_backward_stats()
    return sorted(range(len(times)), key=times.__getitem__) if any(times) else []


def has_summed(model: Any) -> bool:
    """Whether a DDP model has reduced gradients since it was made."""
    return any(model.reducer.get_backward_stats())


def present_order(model: Any) -> list[int]:
    """As `order_of`, but true also after a backward pass that was cut short. It allocates as much as the gradients."""
    if _model_with_buckets(model) and (laid_out := torch_internals.rebuilt_gradient_order(model)):
        positions = {parameter.data_ptr(): position for position, parameter in enumerate(_reduced_parameters(model))}
        return [positions[parameter.data_ptr()] for parameter in laid_out]
    return order_of(model)


def can_restore_order(obj: object) -> bool:
    """A user's hook would take the zeros of `restore_order` for real gradients."""
    if not (model := _model_with_buckets(obj)):
        return True
    sparse = any(getattr(layer, "sparse", False) is True for layer in model.modules())
    return not (sparse or torch_internals.has_gradient_hooks(model))


def restore_order(obj: object, order: list[int]) -> None:
    """Teach a new DDP model the saved order, by a backward pass of zeros. All ranks must call this together."""
    model = _model_with_buckets(obj)
    if not (model and order) or has_summed(model) or not can_restore_order(model):
        return
    if len(order) != len(parameters := _reduced_parameters(model)):
        return
    model.reducer.prepare_for_forward()
    model.reducer.prepare_for_backward([])
    for position in order:
        parameters[position].backward(torch.zeros_like(parameters[position]))
    model.zero_grad()


def _reduced_parameters(model: Any) -> list[torch.Tensor]:
    named = model.module.named_parameters()
    return [each for name, each in named if each.requires_grad and name not in model.parameters_to_ignore]


def _model_with_buckets(obj: object) -> Any:
    model = getattr(obj, torch_internals.COMPILED_CHILD) if type(obj) is torch_internals.compiled_class() else obj
    if not isinstance(model, DistributedDataParallel) or model.process_group.size() < 3:
        return None
    # With find_unused_parameters the layout never changes, and the other options reduce in ways of their own.
    special = model.find_unused_parameters or model.static_graph or model.mixed_precision
    return None if special or torch_internals.bypasses_reducer(model) else model
