"""Carrying DDP's layout of gradients across a restart.

After its first backward pass, DDP lays gradients out in the order in which they were produced. With three ranks or
more, a gradient's place decides the order of its sum, and so its last bit. A resumed model would take one step
under the first layout, and from there drift away from an undisturbed run.
"""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def order_of(thing: object) -> list[int]:
    """The order in which a DDP model's gradients were last produced, if that matters."""
    if not (model := _affected(thing)):
        return []
    times = model.reducer.get_backward_stats()
    return sorted(range(len(times)), key=times.__getitem__) if any(times) else []


def rehearse(thing: object, order: list[int]) -> None:
    """Show a new DDP model that order, by a backward pass of zeros. All ranks must do so together."""
    model = _affected(thing)
    if not (model and order) or any(model.reducer.get_backward_stats()):
        return
    named = model.module.named_parameters()
    parameters = [each for name, each in named if each.requires_grad and name not in model.parameters_to_ignore]
    sparse = any(getattr(layer, "sparse", False) is True for layer in model.modules())
    # A user's hook would take the zeros for real gradients.
    watched = model._comm_hooks or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in parameters)
    if watched or sparse or len(order) != len(parameters):
        return
    model.reducer.prepare_for_forward()
    model.reducer.prepare_for_backward([])
    for position in order:
        parameters[position].backward(torch.zeros_like(parameters[position]))
    model.zero_grad()


def _affected(thing: object) -> Any:
    model = getattr(thing, "_orig_mod", thing)
    if not isinstance(model, DistributedDataParallel) or model.process_group.size() < 3:
        return None
    # The first never changes its layout, and the others reduce in ways of their own.
    special = model.find_unused_parameters or model.static_graph or model.mixed_precision
    rerouted = model._delay_all_reduce_params or model._use_python_reducer
    return None if special or rerouted else model
