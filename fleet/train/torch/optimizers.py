"""An optimizer's state, by its parameters' names if it has torch's usual form, and otherwise just as it is given.

torch's `get_optimizer_state_dict` is not used, because it gives an optimizer that has no state yet a dummy step, which
changes the training that follows, and cannot load state that only some parameters have.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import empty as empty_dtensor
from torch.optim import Optimizer

from fleet.system import torch_internals
from fleet.train.torch import modules, shards

_OPAQUE = "__fleet_opaque__"
"""In an outline: a state whose form only the optimizer understands."""
_UNNAMED = "__fleet_unnamed__"
"""In an outline: the entries of `state` that belong to no parameter."""
_PARTITION = "__fleet_partition__"
"""In an outline: the parameters whose state ZeRO had given to this rank."""


def save(name: str, objects: Mapping[str, Any], writer: shards.Writer) -> Any:
    optimizer = objects[name]
    with zero_partitions() as partitions:
        state = optimizer.state_dict()
    owner, paths = _flattening_owner(optimizer, objects), _paths(optimizer, objects)
    flattened = any(map(torch_internals.is_fsdp_flattened, parameters_of(optimizer)))
    if not _has_usual_form(state, optimizer) or (flattened and not owner):
        return {_OPAQUE: writer.outline(name, state, lambda *_: "weight")}
    if owner:
        with modules.sharded_states(objects[owner]):
            state = FullyShardedDataParallel.optim_state_dict(objects[owner], optimizer)
        state = _renamed(state, {path: f"{owner}.{path}" for path in _listed_parameters(state)})
    else:
        state = _renamed(state, dict(zip(_listed_parameters(state), paths, strict=True)))
    named = dict(zip(paths, parameters_of(optimizer), strict=True))
    if partitions:
        local = {id(parameter) for partition in partitions for parameter in parameters_of(partition)}
        state[_PARTITION] = {path for path, parameter in named.items() if id(parameter) in local}
    replicated = modules.replicated_parameters(*objects.values())

    def role(key_path: shards.KeyPath, tensor: torch.Tensor) -> shards.Role:
        if key_path[0] != "state":
            return "own" if key_path[0] == "param_groups" else "weight"
        parameter = named.get(key_path[1])
        # State of any other shape may be this rank's slice of it.
        whole = parameter is not None and tensor.size() in (parameter.size(), ())
        return "replica" if whole and id(parameter) in replicated else "weight"

    return writer.outline(name, state, role)


def load(objects: Mapping[str, Any], saved: shards.Saved) -> None:
    optimizer, outline = objects[saved.name], saved.outline
    if _OPAQUE in outline:
        if saved.is_regrouped:
            raise saved.reader.cannot_reshard(saved.name)
        optimizer.load_state_dict(saved.reader.fill(outline[_OPAQUE], shards.laid_out_as(parameters_of(optimizer))))
        return
    paths = _paths(optimizer, objects)
    if owner := _flattening_owner(optimizer, objects):
        like = {f"{owner}.{path}": tensor for path, tensor in modules.state_of(objects[owner]).items()}
    else:
        like = dict(zip(paths, parameters_of(optimizer), strict=True))
    outline = _for_this_rank(optimizer, like, saved)
    listed = set(_listed_parameters(outline))
    if odd := sorted(listed - like.keys() if owner else listed ^ like.keys()):
        raise ValueError(
            f"{saved.name} does not have the parameters that it was saved with ({odd[0]} differs); "
            "build it as before, and pass its model to both save_state and load_state"
        )
    elsewhere = shards.laid_out_as(parameters_of(optimizer))

    def allocate(key_path: shards.KeyPath, wanted: shards.StoredTensor) -> torch.Tensor | None:
        return _allocate_like(like[key_path[1]], wanted) if key_path[0] == "state" else elsewhere(key_path, wanted)

    state = saved.reader.fill(outline, allocate)
    unnamed = state.pop(_UNNAMED, {})
    if owner:
        state = _renamed(state, {path: path.removeprefix(f"{owner}.") for path in listed})
        with modules.sharded_states(objects[owner]):
            state = FullyShardedDataParallel.optim_state_dict_to_load(objects[owner], optimizer, state)
    else:
        state = _by_position(state, paths, saved.name)
    optimizer.load_state_dict({**state, "state": {**state["state"], **unnamed}})


def _for_this_rank(optimizer: Optimizer, like: Mapping[str, torch.Tensor], saved: shards.Saved) -> dict[str, Any]:
    """The outline of what this rank needs, which other ranks may have held when it was saved."""
    outline, needed = dict(saved.outline), set(like)
    if (zero := _zero_class()) and isinstance(optimizer, zero):
        local = set(map(id, parameters_of(optimizer.optim)))
        needed = {path for path, parameter in like.items() if id(parameter) in local}
    partition = outline.pop(_PARTITION, None)
    if saved.is_regrouped or (partition is not None and not needed <= partition):
        all_outlines = [*reversed(saved.outlines()), outline]
        outline["state"] = {path: entry for each in all_outlines for path, entry in each["state"].items()}
        if any(_listed_parameters(each) != _listed_parameters(outline) for each in all_outlines):
            outline["param_groups"] = _merged_groups(all_outlines, like)
    outline["state"] = {path: entry for path, entry in outline["state"].items() if path in needed}
    return outline


def _merged_groups(outlines: list[Any], paths: Mapping[str, object]) -> list[dict[str, Any]]:
    """The groups of ranks that had different parameters, with only those in `paths`."""
    merged: dict[int, dict[str, Any]] = {}
    for outline in outlines:
        for number, group in enumerate(outline["param_groups"]):
            members = [*merged.get(number, {}).get("params", ()), *(path for path in group["params"] if path in paths)]
            merged[number] = {**group, "params": list(dict.fromkeys(members))}
            merged[number].pop("param_names", None)
    return list(merged.values())


def _by_position(state: Mapping[str, Any], paths: list[str], name: str) -> dict[str, Any]:
    """`load_state_dict` pairs parameters by their positions. A tied weight that is listed twice goes by its last."""
    groups, start = [], 0
    for group in state["param_groups"]:
        members = paths[start : start + len(group["params"])]
        if sorted(members) != sorted(group["params"]):
            raise ValueError(f"{name} groups its parameters differently from when it was saved")
        groups.append({**group, "params": members})
        start += len(members)
    return _renamed({**state, "param_groups": groups}, {path: number for number, path in enumerate(paths)})


def _allocate_like(parameter: Any, wanted: shards.StoredTensor) -> torch.Tensor | None:
    """A tensor for some of a parameter's optimizer state."""
    if wanted.size == parameter.size():
        flat = shards.is_sharded(parameter) and not isinstance(parameter, DTensor)  # It has no empty_like.
        return parameter.clone() if flat else torch.empty_like(parameter, dtype=wanted.dtype)
    if isinstance(parameter, DTensor) and wanted.size:  # Such as Adafactor's row and column averages.
        mesh = parameter.device_mesh
        return empty_dtensor(wanted.size, dtype=wanted.dtype, device_mesh=mesh, placements=[Replicate()] * mesh.ndim)
    return None


def _has_usual_form(state: Any, optimizer: Optimizer) -> bool:
    try:
        sizes = [len(group["params"]) for group in state["param_groups"]]
        numbered = isinstance(state["state"], Mapping) and all(type(each) is int for each in _listed_parameters(state))
        return numbered and sizes == [len(group["params"]) for group in optimizer.param_groups]
    except (AttributeError, LookupError, TypeError):
        return False


def _paths(optimizer: Optimizer, objects: Mapping[str, Any]) -> list[str]:
    """The parameters' names in order, such as `model.layer.weight`. One that is in no saved module is numbered."""
    paths: dict[int, str] = {}
    for name in sorted(objects):
        if isinstance(objects[name], torch.nn.Module):
            for path, parameter in modules.parameters(objects[name], f"{name}."):
                paths.setdefault(id(parameter), path)
    return [paths.setdefault(id(parameter), f"#{at}") for at, parameter in enumerate(parameters_of(optimizer))]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def _listed_parameters(state: Mapping[str, Any]) -> list[Any]:
    return [parameter for group in state["param_groups"] for parameter in group["params"]]


def _flattening_owner(optimizer: Optimizer, objects: Mapping[str, Any]) -> str | None:
    """The name of the optimizer's model, if that is under FullyShardedDataParallel, which alone knows the layout."""
    wanted = set(map(id, parameters_of(optimizer)))
    for name in sorted(objects):
        module = objects[name]
        flattened = isinstance(module, torch.nn.Module) and FullyShardedDataParallel.fsdp_modules(module)
        if flattened and wanted <= set(map(id, module.parameters())):
            return name
    return None


def _renamed(state: Mapping[str, Any], names: Mapping[Any, Any]) -> dict[str, Any]:
    renamed = {
        **state,
        "state": {names[key]: value for key, value in state["state"].items() if key in names},
        "param_groups": [
            {**group, "params": [names[key] for key in group["params"]]} for group in state["param_groups"]
        ],
    }
    if unnamed := {key: value for key, value in state["state"].items() if key not in names}:
        renamed[_UNNAMED] = unnamed
    return renamed


def is_partitioned(obj: object) -> bool:
    """Whether it is an optimizer of which each rank has a part of the state."""
    return bool((zero := _zero_class()) and isinstance(obj, zero))


def _zero_class() -> Any:
    """ZeroRedundancyOptimizer, or None if the program has not imported it. Importing it is slow and gives warnings."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module and module.ZeroRedundancyOptimizer


@contextlib.contextmanager
def zero_partitions() -> Iterator[list[Optimizer]]:
    """Have each ZeroRedundancyOptimizer's `state_dict` give this rank's partition. Yields the local optimizers used.

    The original method gives whatever was last gathered on one rank, which takes that rank's memory and may be stale.
    The class is patched, so that wrappers and subclasses get the partition too.
    """
    asked: list[Optimizer] = []

    def state_dict(self: Any) -> dict[str, Any]:
        asked.append(self.optim)
        outer, self.state = self.state, self.optim.state
        try:
            return Optimizer.state_dict(self)
        finally:
            self.state = outer

    if not (zero := _zero_class()):
        yield asked
        return
    original, zero.state_dict = zero.state_dict, state_dict
    try:
        yield asked
    finally:
        zero.state_dict = original
