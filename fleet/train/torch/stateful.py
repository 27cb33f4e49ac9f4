"""Taking each kind of object's state, and putting it back, in a form that does not depend on how it is distributed."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import empty as empty_dtensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fleet.train.torch import shards

Kind = Literal["module", "optimizer", "parameter", "generator", "object", "value"]

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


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


def take(name: str, things: Mapping[str, Any], writer: shards.Writer, rank: int) -> Any:
    """The outline of `things[name]`. Parameters and optimizer state are stored once; the rest is each rank's own."""
    thing = things[name]
    match kind_of(name, thing):
        case "module":
            # Buffers differ between ranks. Rank 0's go with the parameters, which makes a whole model for other tools.
            parameters = {path for path, _ in _parameters(thing)}
            return writer.outline(name, _module_state(thing), lambda trail: rank == 0 or trail[0] in parameters)
        case "optimizer":
            return writer.outline(name, _optimizer_state(thing, things), lambda trail: trail[0] == "state")
        case "parameter":
            state = thing.detach()
        case "generator":
            state = thing.get_state()
        case "object":
            state = thing.state_dict()
        case "value":
            state = thing
    return writer.outline(name, state, lambda _: False)


def put(name: str, things: Mapping[str, Any], reader: shards.Reader, outline: Any) -> None:
    thing = things[name]
    match kind_of(name, thing):
        case "module":
            current = _module_state(thing)
            if (state := reader.fill(outline, _within(current))) or current:
                set_model_state_dict(thing, state)
        case "optimizer":
            _restore_optimizer(name, things, reader, outline)
        case "parameter":
            thing.detach().copy_(reader.fill(outline, _within(thing.detach())))
        case "generator":
            thing.set_state(outline)
        case "object":
            # Only if a tensor needs it: some objects, such as a loader, do work to produce a state.
            current_state = functools.cache(thing.state_dict)
            thing.load_state_dict(reader.fill(outline, lambda *wanted: _within(current_state())(*wanted)))


def _within(current: Any) -> shards.Blank:
    """Load straight into the tensors that the object has now."""

    def blank(trail: shards.Trail, size: torch.Size, dtype: torch.dtype) -> torch.Tensor | None:
        try:
            tensor = functools.reduce(operator.getitem, trail, current)
        except (LookupError, TypeError):
            return None
        # A whole tensor of another shape is for the object to judge: lazy layers and some buffers take it.
        fits = type(tensor) is torch.Tensor and tensor.size() == size and not tensor.is_meta
        return tensor if fits or shards.is_sharded(tensor) else None

    return blank


def _module_state(module: torch.nn.Module) -> dict[str, Any]:
    # Strictness would only refuse a module that has no state.
    return get_model_state_dict(module, options=StateDictOptions(strict=False))


def _parameters(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """By the names that they would have without DDP, FSDP, compilation or activation checkpointing."""
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield prefix + name, parameter
    for name, child in module._modules.items():
        if child is not None:
            hidden = name in _WRAPPED or isinstance(module, DistributedDataParallel)
            yield from _parameters(child, prefix if hidden else f"{prefix}{name}.")


# Optimizers. torch's get_optimizer_state_dict() is not used, because it gives an optimizer that has no state yet
# a dummy step, which changes the training that follows, and cannot load state that only some parameters have.


def _optimizer_state(optimizer: Optimizer, things: Mapping[str, Any]) -> dict[str, Any]:
    """Its state_dict, with parameters named as `model.layer.weight`."""
    if owner := _flattening_owner(optimizer, things):
        with _sharded_states(things[owner]):
            state = FullyShardedDataParallel.optim_state_dict(things[owner], optimizer)
        return _renamed(state, lambda path: f"{owner}.{path}")
    return _renamed(optimizer.state_dict(), list(_named(optimizer, things)).__getitem__)


def _restore_optimizer(name: str, things: Mapping[str, Any], reader: shards.Reader, outline: Any) -> None:
    optimizer = things[name]
    if owner := _flattening_owner(optimizer, things):
        like = {f"{owner}.{path}": tensor for path, tensor in _module_state(things[owner]).items()}
    else:
        like = _named(optimizer, things)
    saved = [path for group in outline["param_groups"] for path in group["params"]]
    if odd := sorted(set(saved) - like.keys() if owner else set(saved) ^ like.keys()):
        raise ValueError(
            f"{name} does not have the parameters that it was saved with ({odd[0]} differs); "
            "build it as before, and pass its model to both save_state and load_state"
        )
    state = reader.fill(outline, lambda trail, size, dtype: _beside(like[trail[1]], size, dtype))
    if owner:
        state = _renamed(state, lambda path: path.removeprefix(f"{owner}."))
        with _sharded_states(things[owner]):
            state = FullyShardedDataParallel.optim_state_dict_to_load(things[owner], optimizer, state)
    else:
        # load_state_dict pairs parameters by their positions.
        position = {path: number for number, path in enumerate(like)}
        state = _renamed(state, position.__getitem__)
        for group in state["param_groups"]:
            group["params"].sort()
        if [number for group in state["param_groups"] for number in group["params"]] != [*range(len(like))]:
            raise ValueError(f"{name} groups its parameters differently from when it was saved")
    optimizer.load_state_dict(state)


def _beside(parameter: Any, size: torch.Size, dtype: torch.dtype) -> torch.Tensor | None:
    """A tensor for some of a parameter's optimizer state."""
    if size == parameter.size():
        flat = shards.is_sharded(parameter) and not isinstance(parameter, DTensor)  # It has no empty_like.
        return parameter.clone() if flat else torch.empty_like(parameter, dtype=dtype)
    if isinstance(parameter, DTensor) and size:  # Such as Adafactor's row and column averages.
        mesh = parameter.device_mesh
        return empty_dtensor(size, dtype=dtype, device_mesh=mesh, placements=[Replicate()] * mesh.ndim)
    return None


def _named(optimizer: Optimizer, things: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Its parameters in order. Those of no module that was passed go by their positions."""
    names: dict[int, str] = {}
    for name in sorted(things):
        if isinstance(things[name], torch.nn.Module):
            for path, parameter in _parameters(things[name], f"{name}."):
                names.setdefault(id(parameter), path)
    named = {names.get(id(parameter), f"#{at}"): parameter for at, parameter in enumerate(_optimized(optimizer))}
    if any(getattr(parameter, "_fsdp_flattened", False) for parameter in named.values()):
        raise ValueError("an optimizer of an FSDP model needs that model passed with it, and no other's parameters")
    return named


def _optimized(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _flattening_owner(optimizer: Optimizer, things: Mapping[str, Any]) -> str | None:
    """The name of the optimizer's model, if that is under FullyShardedDataParallel, which alone knows the layout."""
    wanted = set(map(id, _optimized(optimizer)))
    for name in sorted(things):
        module = things[name]
        flattened = isinstance(module, torch.nn.Module) and FullyShardedDataParallel.fsdp_modules(module)
        if flattened and wanted <= set(map(id, module.parameters())):
            return name
    return None


def _renamed(state: Mapping[str, Any], rename: Any) -> dict[str, Any]:
    return {
        **state,
        "state": {rename(key): value for key, value in state["state"].items()},
        "param_groups": [{**group, "params": [*map(rename, group["params"])]} for group in state["param_groups"]],
    }


@contextlib.contextmanager
def _sharded_states(module: torch.nn.Module) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FSDP.state_dict_type", FutureWarning)
        with FullyShardedDataParallel.state_dict_type(module, StateDictType.SHARDED_STATE_DICT):
            yield
