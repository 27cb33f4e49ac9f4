"""Taking each kind of object's state, and putting it back, in a form that does not depend on how it is distributed."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from fleet.train.torch import modules, optimizers, shards

Kind = Literal["module", "optimizer", "parameter", "generator", "object", "value"]


def kind_of(name: str, thing: object) -> Kind:
    if isinstance(thing, torch.nn.Module):
        return "module"
    if isinstance(thing, Optimizer):
        return "optimizer"
    if isinstance(thing, torch.nn.Parameter):
        return "parameter"
    if isinstance(thing, torch.Generator):
        return "generator"
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return "object"
    members = thing.values() if isinstance(thing, dict) else thing if isinstance(thing, list | tuple) else ()
    if any(hasattr(member, "load_state_dict") for member in members):
        raise TypeError(f"{name} holds objects that would be copied, not restored; pass each under a name of its own")
    return "value"


def take(name: str, things: Mapping[str, Any], writer: shards.Writer) -> Any:
    """The outline of `things[name]`. Equal parameters and optimizer state are stored once; the rest by each rank."""
    thing = things[name]
    match kind_of(name, thing):
        case "module":
            return modules.take(name, thing, writer)
        case "optimizer":
            return optimizers.take(name, things, writer)
        case "parameter":
            state = thing.detach()
        case "generator":
            state = thing.get_state()
        case "object":
            with optimizers.zero_partitions() as partitions:
                state = thing.state_dict()
            if partitions:  # Stored as weights, so that it is known to differ by rank.
                return writer.outline(name, state, lambda *_: "weight")
        case "value":
            state = thing
    return writer.outline(name, state, lambda *_: "own")


def put(things: Mapping[str, Any], saved: shards.Saved) -> None:
    thing = things[saved.name]
    match kind_of(saved.name, thing):
        case "module":
            modules.put(thing, saved)
        case "optimizer":
            optimizers.put(things, saved)
        case "parameter":
            thing.detach().copy_(saved.reader.fill(saved.outline, shards.within(thing.detach())))
        case "generator":
            thing.set_state(saved.outline)
        case "object":
            _put_object(thing, saved)


def _put_object(thing: Any, saved: shards.Saved) -> None:
    if saved.is_regrouped:
        raise saved.reader.cannot_reshard(saved.name)
    # Only if a tensor needs it: some objects, such as a loader, do work to produce a state.
    current_state = functools.cache(thing.state_dict)
    # A wrapper of an optimizer has no state before its first step, and needs it sharded as its parameters are.
    inner = [each for each in (thing, *getattr(thing, "__dict__", {}).values()) if hasattr(each, "param_groups")]
    beside = shards.laid_out_as([parameter for each in inner for parameter in optimizers.parameters_of(each)])

    def blank(trail: shards.Trail, wanted: shards.Wanted) -> torch.Tensor | None:
        with optimizers.zero_partitions():
            held = shards.within(current_state())(trail, wanted)
        return held if shards.is_sharded(held) else beside(trail, wanted)

    thing.load_state_dict(saved.reader.fill(saved.outline, blank))
