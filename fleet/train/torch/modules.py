"""A module's state, under the names that it would have without DDP, FSDP, compilation or activation checkpointing.

It is the module's own `state_dict` and `load_state_dict` that are called. torch's `get_model_state_dict` looks each key
up as an attribute, so it fails on a module that renames, adds or omits keys.
"""

import contextlib
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from fleet.system import torch_internals
from fleet.train.torch import shards

_NAMED_IN_KEYS = ("module", torch_internals.COMPILED_CHILD)
_LEFT_OUT_OF_KEYS = (torch_internals.CHECKPOINTED_CHILD, torch_internals.FSDP_CHILD)


def save(name: str, module: Module, writer: shards.Writer) -> Any:
    state = state_of(module)
    buffers = dict(_members(module, "", buffers=True))
    addresses = {buffer.data_ptr() for buffer in buffers.values() if shards.is_dense(buffer)}
    replicated = replicated_parameters(module)
    replicas = {path for path, parameter in parameters(module) if id(parameter) in replicated}

    def role(key_path: shards.KeyPath, tensor: torch.Tensor) -> shards.Role:
        key = str(key_path[0]) if key_path else ""
        if key in buffers or key.endswith("_extra_state") or tensor.data_ptr() in addresses:
            return "buffer"
        return "replica" if key in replicas else "weight"

    return writer.outline(name, state, role)


def load(module: Module, saved: shards.Saved) -> None:
    owner = _owner(module)
    raw = _raw_state(owner)
    current, outline = _renamed(raw, lambda key: _converted_key(owner, key)), saved.outline
    if saved.is_regrouped and _is_flat(current):  # Such as pipeline stages, which are now cut elsewhere.
        held = {key: value for other in reversed(saved.outlines()) for key, value in other.items()} | outline
        outline = {key: held[key] for key in current if key in held}
    state = saved.reader.fill(outline, shards.in_place(current))
    same_keys = _is_flat(state) and _is_flat(current) and state.keys() == current.keys()
    if _is_flat(raw):
        raw_keys = {_converted_key(owner, key): key for key in raw}
        versions = torch_internals.layer_versions(state)
        state = _renamed(state, lambda key: raw_keys.get(key) or _converted_key(owner, key, wrapped=True))
        if isinstance(state, OrderedDict):
            now = torch_internals.layer_versions(raw)
            torch_internals.set_layer_versions(
                state, {key: versions.get(_converted_key(owner, key), now[key]) for key in now}
            )
    with sharded_states(owner):
        if same_keys and "strict" in inspect.signature(owner.load_state_dict).parameters:
            # All that its state_dict gives is here. Any other key is missing because the module leaves it out.
            unexpected = getattr(owner.load_state_dict(state, strict=False), "unexpected_keys", None)
            if unexpected:
                raise RuntimeError(f"{saved.name}'s state_dict has {unexpected[0]}, which its load_state_dict ignores")
        else:
            owner.load_state_dict(state)


def state_of(module: Module) -> Any:
    owner = _owner(module)
    return _renamed(_raw_state(owner), lambda key: _converted_key(owner, key))


def parameters(module: Module, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    return _members(module, prefix, buffers=False)


def replicated_parameters(*objects: object) -> set[int]:
    """The ids of the parameters that DDP copies from rank 0 when it starts, and then keeps the same on every rank."""
    return {
        id(parameter)
        for module in objects
        if isinstance(module, Module)
        for each in module.modules()
        if isinstance(each, DistributedDataParallel) and each.process_group.size() == dist.get_world_size()
        for path, parameter in each.module.named_parameters()
        if path not in each.parameters_to_ignore
    }


@contextlib.contextmanager
def sharded_states(module: Module) -> Iterator[None]:
    """FullyShardedDataParallel would otherwise gather the whole model on each rank."""
    with contextlib.ExitStack() as stack:
        if FullyShardedDataParallel.fsdp_modules(module):
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "FSDP.state_dict_type", FutureWarning)
            stack.enter_context(FullyShardedDataParallel.state_dict_type(module, StateDictType.SHARDED_STATE_DICT))
        yield


def _raw_state(module: Module) -> Any:
    with torch.no_grad(), sharded_states(module):
        return module.state_dict()


def _owner(module: Module) -> Module:
    """The module inside any plain wrappers, which would pass over its own `state_dict` and `load_state_dict`."""
    while type(module) in _named_wrappers() and not torch_internals.has_state_hooks(module):
        inner = _wrapped(module)
        assert inner
        module = inner[1]
    return module


def _named_wrappers() -> tuple[type, ...]:
    """The wrappers that put their child's name in its keys."""
    return tuple(filter(None, (DistributedDataParallel, torch_internals.compiled_class())))


def _wrapped(module: Module) -> tuple[str, Module] | None:
    """For a wrapper, the name of the wrapped child and the child itself."""
    is_named = isinstance(module, _named_wrappers())
    for name in _NAMED_IN_KEYS if is_named else _LEFT_OUT_OF_KEYS:
        if (child := torch_internals.children(module).get(name)) is not None:
            return name, child
    return None


def _members(module: Module, prefix: str, *, buffers: bool) -> Iterator[tuple[str, torch.Tensor]]:
    for name, member in torch_internals.own_tensors(module, buffers=buffers):
        yield prefix + name, member
    inner = _wrapped(module)
    for name, child in torch_internals.children(module).items():
        if child is not None:
            yield from _members(child, prefix if inner and name == inner[0] else f"{prefix}{name}.", buffers=buffers)


def _converted_key(module: Module | None, key: str, *, wrapped: bool = False) -> str:
    """The key without the wrappers' names or, if `wrapped`, a plain key with those that the module's own keys have.

    Any part that does not follow the tree of modules is left as it is.
    """
    kept, rest = [], key.split(".")
    while module is not None and rest:
        if inner := _wrapped(module):
            name, module = inner
            if wrapped and name in _NAMED_IN_KEYS:
                kept.append(name)
            elif not wrapped and rest[0] == name:
                rest.pop(0)
        else:
            kept.append(rest.pop(0))
            module = torch_internals.children(module).get(kept[-1])
    return ".".join(kept + rest)


def _is_flat(state: Any) -> bool:
    """Whether it is a state dict in form, and not something else that a module has chosen to give."""
    return isinstance(state, Mapping) and all(isinstance(key, str) for key in state)


def _renamed(state: Any, rename: Callable[[str], str]) -> Any:
    if not _is_flat(state) or all(rename(key) == key for key in state):
        return state
    renamed: Any = OrderedDict((rename(key), value) for key, value in state.items())
    torch_internals.set_layer_versions(
        renamed, {rename(key): value for key, value in torch_internals.layer_versions(state).items()}
    )
    return renamed
