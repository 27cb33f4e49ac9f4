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


def restore_order(obj: object, order: list[int]) -> None:
    """Teach a new DDP model the saved order, by a backward pass of zeros. All ranks must call this together."""
    model = _model_with_buckets(obj)
    if not (model and order) or any(model.reducer.get_backward_stats()):
        return
    named = model.module.named_parameters()
    parameters = [each for name, each in named if each.requires_grad and name not in model.parameters_to_ignore]
    sparse = any(getattr(layer, "sparse", False) is True for layer in model.modules())
    # A user's hook would take the zeros for real gradients.
    if torch_internals.has_gradient_hooks(model) or sparse or len(order) != len(parameters):
        return
    model.reducer.prepare_for_forward()
    model.reducer.prepare_for_backward([])
    for position in order:
        parameters[position].backward(torch.zeros_like(parameters[position]))
    model.zero_grad()


def _model_with_buckets(obj: object) -> Any:
    model = getattr(obj, torch_internals.COMPILED_CHILD) if type(obj) is torch_internals.compiled_class() else obj
    if not isinstance(model, DistributedDataParallel) or model.process_group.size() < 3:
        return None
    # With find_unused_parameters the layout never changes, and the other options reduce in ways of their own.
    special = model.find_unused_parameters or model.static_graph or model.mixed_precision
    return None if special or torch_internals.bypasses_reducer(model) else model
