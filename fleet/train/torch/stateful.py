"""Saving and loading the state of each kind of object, in a form that does not depend on how it is distributed."""

import functools
import gc
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from fleet.train.torch import modules, optimizers, shards

Kind = Literal["module", "optimizer", "parameter", "generator", "object", "value"]

_DEEPEST, _WIDEST = 8, 10_000
"""How far to look inside an object for its modules and optimizers. A loader may hold millions of samples."""


def kind_of(name: str, obj: object) -> Kind:
    if isinstance(obj, torch.nn.Module):
        return "module"
    if isinstance(obj, Optimizer):
        return "optimizer"
    if isinstance(obj, torch.nn.Parameter):
        return "parameter"
    if isinstance(obj, torch.Generator):
        return "generator"
    if hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict"):
        return "object"
    members = obj.values() if isinstance(obj, dict) else obj if isinstance(obj, list | tuple) else ()
    if any(hasattr(member, "load_state_dict") for member in members):
        raise TypeError(f"{name} holds objects that would be copied, not restored; pass each under a name of its own")
    return "value"


def save(name: str, objects: Mapping[str, Any], writer: shards.Writer) -> Any:
    """The outline of `objects[name]`. Equal parameters and optimizer state are stored once; the rest by each rank."""
    obj = objects[name]
    match kind_of(name, obj):
        case "module":
            return modules.save(name, obj, writer)
        case "optimizer":
            return optimizers.save(name, objects, writer)
        case "parameter":
            role = _role_of(obj, modules.replicated_parameters(*objects.values()))
            return writer.outline(name, obj.detach(), lambda *_: role)
        case "generator":
            state = obj.get_state()
        case "object":
            with optimizers.zero_partitions() as partitions:
                state = obj.state_dict()
            if partitions:  # Stored as weights, so that it is known to differ by rank.
                return writer.outline(name, state, lambda *_: "weight")
            return writer.outline(name, state, _roles_in(obj, objects))
        case "value":
            state = obj
    return writer.outline(name, state, lambda *_: "own")


def _roles_in(obj: object, objects: Mapping[str, Any]) -> Callable[[shards.KeyPath, torch.Tensor], shards.Role]:
    """Parameters and optimizer state have the roles that they would have if their holders were passed directly."""
    held = list(_held_by(obj))
    replicated = modules.replicated_parameters(*held, *objects.values())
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

    def role_of(key_path: shards.KeyPath, tensor: torch.Tensor) -> shards.Role:
        if role := roles.get(tensor.data_ptr()) or roles.get((*key_path[-1:], tensor.size())):
            return role
        # A parameter that is in no module has no name to know a copy of it by.
        alike = (each for each in bare if each.size() == tensor.size() and tensor.is_floating_point())
        original = next((each for each in alike if torch.equal(each.detach().to(tensor), tensor)), None)
        return "own" if original is None else _role_of(original, replicated)

    return role_of


def _role_of(parameter: torch.Tensor, replicated: set[int]) -> shards.Role:
    return "replica" if id(parameter) in replicated else "weight"


def _held_by(obj: object) -> Iterator[torch.nn.Module | Optimizer | torch.nn.Parameter]:
    level, seen = [obj], {id(obj)}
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


def load(objects: Mapping[str, Any], saved: shards.Saved) -> None:
    obj = objects[saved.name]
    match kind_of(saved.name, obj):
        case "module":
            modules.load(obj, saved)
        case "optimizer":
            optimizers.load(objects, saved)
        case "parameter":
            obj.detach().copy_(saved.reader.fill(saved.outline, shards.in_place(obj.detach())))
        case "generator":
            obj.set_state(saved.outline)
        case "object":
            _load_object(obj, saved)


def _load_object(obj: Any, saved: shards.Saved) -> None:
    if saved.is_regrouped:
        raise saved.reader.cannot_reshard(saved.name)
    # Called only if a tensor needs it, since some objects, such as a loader, do work to produce a state.
    current_state = functools.cache(obj.state_dict)
    # A wrapper of an optimizer has no state before its first step, and needs it sharded as its parameters are.
    inner = [each for each in (obj, *getattr(obj, "__dict__", {}).values()) if hasattr(each, "param_groups")]
    beside = shards.laid_out_as([parameter for each in inner for parameter in optimizers.parameters_of(each)])

    def allocate(key_path: shards.KeyPath, wanted: shards.StoredTensor) -> torch.Tensor | None:
        with optimizers.zero_partitions():
            held = shards.in_place(current_state())(key_path, wanted)
        return held if shards.is_sharded(held) else beside(key_path, wanted)

    obj.load_state_dict(saved.reader.fill(saved.outline, allocate))
