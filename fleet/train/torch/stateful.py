"""Taking each kind of object's state, and putting it back, in a form that does not depend on how it is distributed."""

import functools
import gc
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from fleet.train.torch import modules, optimizers, shards

Kind = Literal["module", "optimizer", "parameter", "generator", "object", "value"]

_DEEPEST, _WIDEST = 8, 10_000
"""How far to look inside an object for its modules and optimizers. A loader may hold millions of samples."""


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
            return writer.outline(name, thing.detach(), lambda *_: _role_of(thing, _replicated(things.values())))
        case "generator":
            state = thing.get_state()
        case "object":
            with optimizers.zero_partitions() as partitions:
                state = thing.state_dict()
            if partitions:  # Stored as weights, so that it is known to differ by rank.
                return writer.outline(name, state, lambda *_: "weight")
            return writer.outline(name, state, _roles_in(thing, things))
        case "value":
            state = thing
    return writer.outline(name, state, lambda *_: "own")


def _roles_in(thing: object, things: Mapping[str, Any]) -> Callable[[shards.Trail, torch.Tensor], shards.Role]:
    """Parameters and optimizer state have the roles that they would have if their holders were passed directly."""
    held = list(_held_by(thing))
    replicated = _replicated([*held, *things.values()])
    bare = [each for each in held if isinstance(each, torch.nn.Parameter) and shards.is_dense(each)]
    roles: dict[object, shards.Role] = {}
    for holder in held:
        if isinstance(holder, torch.nn.Module):
            for path, parameter in modules.parameters(holder):
                if shards.is_dense(parameter):
                    roles[parameter.data_ptr()] = _role_of(parameter, replicated)
                    if id(parameter) not in replicated:  # A state may have copies, as on the CPU.
                        roles[path, parameter.size()] = "weight"
        elif isinstance(holder, Optimizer):
            for parameter, state in getattr(holder, "state", {}).items():
                for tensor in filter(shards.is_dense, state.values() if isinstance(state, dict) else ()):
                    same = id(parameter) in replicated and tensor.size() in (parameter.size(), ())
                    roles[tensor.data_ptr()] = "replica" if same else "weight"
    roles.pop(0, None)  # The address of every empty tensor.

    def role_of(trail: shards.Trail, tensor: torch.Tensor) -> shards.Role:
        if role := roles.get(tensor.data_ptr()) or roles.get((*trail[-1:], tensor.size())):
            return role
        # A parameter that is in no module has no name to know a copy of it by.
        alike = (each for each in bare if each.size() == tensor.size() and tensor.is_floating_point())
        original = next((each for each in alike if torch.equal(each.detach().to(tensor), tensor)), None)
        return "own" if original is None else _role_of(original, replicated)

    return role_of


def _replicated(things: Iterable[object]) -> set[int]:
    """The ids of the parameters that DDP keeps the same on all ranks."""
    return set().union(*(modules.replicated_parameters(each) for each in things if isinstance(each, torch.nn.Module)))


def _role_of(parameter: torch.Tensor, replicated: set[int]) -> shards.Role:
    return "replica" if id(parameter) in replicated else "weight"


def _held_by(thing: object) -> Iterator[torch.nn.Module | Optimizer | torch.nn.Parameter]:
    level, seen = [thing], {id(thing)}
    for _ in range(_DEEPEST):
        members, level = gc.get_referents(*level), []
        for member in members:
            kind = type(member)
            if id(member) in seen or issubclass(kind, type | types.ModuleType | types.FunctionType):
                continue
            seen.add(id(member))
            if issubclass(kind, torch.nn.Module | Optimizer | torch.nn.Parameter):
                yield member
            elif len(level) < _WIDEST and not (kind in (list, tuple, dict) and len(member) > _WIDEST):
                level.append(member)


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
