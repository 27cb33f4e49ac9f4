"""The private names of torch that Fleet uses. `fleet.system.versions` has the range that they are tested in."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.nn import Module
from torch.utils import _pytree
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
never_compiled = _disable_dynamo
"""As `torch.compiler.disable`, but the compiler is not imported until the function is called."""
subclasses_ignored = torch._C.DisableTorchFunctionSubclass

FSDP_CHILD = "_fsdp_wrapped_module"
COMPILED_CHILD = "_orig_mod"
CHECKPOINTED_CHILD = "_checkpoint_wrapped_module"
"""The names under which FSDP, `torch.compile` and activation checkpointing hold the module that they wrap."""

_former_groups: list[Any] = []
"""Gloo's destructor can deadlock on the GIL, so no group is ever destructed."""
_in_former_groups = 0


def hide_from_compiler(function: Any, *, callees: bool) -> None:
    """After a graph break, torch.compile would take each of our frames for a function to compile."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if callees else usual))


# Counters and collectives.


def autograd_operations() -> int:
    """How many operations autograd has recorded in this thread."""
    return torch._C._autograd._get_sequence_nr()


def collectives_in(group: Any) -> int:
    """How many collectives this rank has started in a process group."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # Only gloo, NCCL, UCC and XCCL count them.
        return 0


def collectives() -> int:
    """How many collectives this rank has started in all of its process groups."""
    return _in_former_groups + sum(map(collectives_in, all_groups())) if dist.is_available() else 0


def default_store(prefix: str) -> Any:
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_default_store())


@contextlib.contextmanager
def around_gathers(hook: Callable[[Any, list[torch.Tensor], torch.Tensor, Any], Any]) -> Iterator[None]:
    """Call `hook(group, outputs, input, start)` in place of each gather of tensors, however it was imported.

    `start(input)` starts the gather and gives its `Work`, which the hook must return.
    """

    def wrap(gather: Any, takes_lists: bool) -> Any:
        def hooked(group: Any, *args: Any, **kwargs: Any) -> Any:
            match args:
                case [list() as lists, [tensor], *rest] if takes_lists:
                    outputs = lists[0] if lists else []
                    return hook(group, outputs, tensor, lambda own: gather(group, lists, [own], *rest, **kwargs))
                case [output, tensor, *rest] if not takes_lists:
                    return hook(group, [output], tensor, lambda own: gather(group, output, own, *rest, **kwargs))
            return gather(group, *args, **kwargs)

        hide_from_compiler(hooked, callees=True)
        return hooked

    kind = dist.ProcessGroup
    single = "all_gather_single" if "all_gather_single" in vars(kind) else "_allgather_base"  # Its older name.
    originals = {name: vars(kind)[name] for name in ("allgather", "gather", single)}
    wrappers = {name: wrap(getattr(kind, name), name != single) for name in originals}
    for name, wrapper in wrappers.items():
        setattr(kind, name, wrapper)
    try:
        yield
    finally:
        for name, original in originals.items():
            if vars(kind)[name] is wrappers[name]:  # Another library may have wrapped it since.
                setattr(kind, name, original)


def world_collectives() -> int:
    """How many collectives this rank has started in the default group."""
    return collectives_in(world) if (world := dist.group.WORLD) else 0


# Forming process groups again.


def all_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def init_method() -> str | None:
    """What `init_process_group` was told, or None if it was given a store."""
    return dist.distributed_c10d._default_pg_init_method


def timeout_of(group: Any, device: torch.device) -> timedelta:
    kinds = [each.type for each in group._device_types]
    return cast(
        timedelta, group._get_backend(torch.device(device.type if device.type in kinds else kinds[0])).options._timeout
    )


def destroy_groups() -> None:
    """Leave every group, so that a default one can be formed again."""
    global _in_former_groups
    _in_former_groups = collectives()
    _former_groups.extend(all_groups())
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.distributed_c10d._world.group_count = 0  # It names the groups, and a failed start leaves it raised.


def abort_nccl_groups(device: torch.device) -> None:
    """As torch's `_abort_process_group`, which would also forget the groups under the thread that uses them."""
    on_gpu = [group._get_backend(device) for group in all_groups() if torch.device("cuda") in group._device_types]
    backends = [backend for backend in on_gpu if backend.name() == "nccl"]
    if backends:
        backends[0]._group_start()  # Separate aborts can wait for each other.
        for backend in backends:
            backend.abort()
        backends[0]._group_end()


def nccl_error(group: Any, device: torch.device) -> str:
    error = group._get_backend(device).get_error()
    return "" if error.name == "SUCCESS" else str(error.name)


def broadcast_together(group: Any, tensors: list[torch.Tensor], source: int) -> None:
    """In few messages, and with little memory beside the tensors' own."""
    cast(Any, dist)._broadcast_coalesced(group, tensors, 32 << 20, source)


def skip_set_up_collectives(is_alone: Callable[[], bool]) -> None:
    """For as long as `is_alone()`, have `barrier` and DDP's constructor talk to no other rank."""
    from torch.nn.parallel import distributed as ddp

    def skipped(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def unless_alone(*args: Any, **kwargs: Any) -> Any:
            return None if is_alone() else function(*args, **kwargs)

        return unless_alone

    for module, name in (
        *((dist, "barrier"), (dist.distributed_c10d, "barrier"), (dist, "monitored_barrier")),
        *((ddp, "_verify_param_shape_across_processes"), (ddp, "_sync_module_states")),
    ):
        setattr(module, name, skipped(getattr(module, name)))


# Tensors.

flatten_tensors: Callable[[list[torch.Tensor]], torch.Tensor] = torch._utils._flatten_dense_tensors


def pass_of_loader(loader: object) -> tuple[object, int]:
    """The iterator that torchdata's loader is using, and how many batches that has given."""
    iterator = getattr(loader, "_iterator", None)
    return iterator, getattr(iterator, "_num_yielded", 0)


def with_pass_finished(state: dict[str, Any]) -> dict[str, Any]:
    """A state of torchdata's loader, from which it begins its next pass."""
    return {**state, "_iterator_finished": True} if "_iterator_finished" in state else state


def version_of(tensor: torch.Tensor) -> int:
    """Goes up with each change in place, unless that is made through `data`."""
    return 0 if tensor.is_inference() else tensor._version


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    with torch.no_grad():
        torch._foreach_copy_(targets, sources, non_blocking=True)


def mark_as_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that it is stepped before an optimizer which has stepped in another process."""
    optimizer._opt_called = True


def forget_unfinished_step(obj: object) -> None:
    """A GradScaler refuses to unscale twice before an update, and its state does not say that it has."""
    getattr(obj, "_per_optimizer_states", {}).clear()


def flatten_as_dict(kind: type) -> None:
    """Make `tree_map` and `torch.compile` look inside a subclass of dict."""
    if kind not in _pytree.SUPPORTED_NODES:
        _pytree.SUPPORTED_NODES[kind] = _pytree.SUPPORTED_NODES[dict]._replace(type=kind)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of."""
    with subclasses_ignored():
        return tensor._base


def is_sharded_tensor(value: object) -> bool:
    """Whether it is a ShardedTensor, which FullyShardedDataParallel's states hold."""
    from torch.distributed._shard.sharded_tensor.api import ShardedTensor

    return isinstance(value, ShardedTensor)


def local_piece(dtensor: Any) -> torch.Tensor:
    """As `to_local`, without its cost in autograd."""
    return cast(torch.Tensor, dtensor._local_tensor)


def place_in_file(name: str, offset: int, length: int) -> Any:
    """An entry of torch.distributed.checkpoint's index."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(name, offset, length)


def group_of(sharded_tensor: Any) -> Any:
    return sharded_tensor._process_group


def is_fsdp_flattened(parameter: torch.Tensor) -> bool:
    from torch.distributed.fsdp._common_utils import _is_fsdp_flattened

    return _is_fsdp_flattened(parameter)


# Modules.


def compiled_class() -> Any:
    """The class of what `torch.compile` makes of a module, or None if the program has not loaded the compiler."""
    module = sys.modules.get("torch._dynamo.eval_frame")
    return module and module.OptimizedModule


def fully_sharded_modules() -> list[Module]:
    from torch.distributed import _composable_state

    return list(_composable_state._module_state_mapping)


def children(module: Module) -> dict[str, Module | None]:
    """Unlike `named_children`, this lists a child under each of its names."""
    return module._modules


def own_tensors(module: Module, *, buffers: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """The module's own parameters or buffers, whatever a wrapper's `named_parameters` does to them."""
    members = module._buffers if buffers else module._parameters
    return ((name, tensor) for name, tensor in members.items() if tensor is not None)


def tensor_slots(module: Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold the module's own parameters and buffers."""
    return module._parameters, module._buffers


def has_state_hooks(module: Module) -> bool:
    saving = module._state_dict_hooks or module._state_dict_pre_hooks
    return bool(saving or module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def has_forward_pre_hook(module: Module, hook: object) -> bool:
    return hook in module._forward_pre_hooks.values()


def layer_versions(state: object) -> dict[str, Any]:
    """What a module's `state_dict` records about each layer. A state that a module built itself has none."""
    return getattr(state, "_metadata", {})


def set_layer_versions(state: Any, versions: dict[str, Any]) -> None:
    state._metadata = versions


# DistributedDataParallel.


def is_joined(ddp: Any) -> bool:
    """Whether the model is inside torch's `Join` context."""
    return bool(ddp._join_config.enable)


def broadcast_buffers(ddp: Any) -> None:
    """Do the broadcast, if any, that the model's next forward pass would begin with."""
    if ddp.will_sync_module_buffers():
        ddp._sync_buffers()


def has_gradient_hooks(ddp: Any) -> bool:
    return bool(ddp._comm_hooks) or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in ddp.parameters())


def ddps_in(module: Module) -> list[Any]:
    return [each for each in module.modules() if isinstance(each, torch.nn.parallel.DistributedDataParallel)]


def what_ties_ddp_to_its_group(ddp: Any) -> str:
    has_hook = ddp._comm_hooks or ddp._get_ddp_logging_data().get("comm_hook")
    features = {"a communication hook": has_hook, "static_graph": ddp.static_graph, "Join": is_joined(ddp)}
    features |= {"DDP's mixed_precision": ddp.mixed_precision, "a reducer of its own": bypasses_reducer(ddp)}
    return next((name for name, is_used in features.items() if is_used), "")


def set_ddp_group(ddp: Any, group: Any) -> None:
    ddp.process_group = group
    ddp.reducer._update_process_group(group)


def restart_ddp(ddp: Any, group: Any) -> None:
    """Give the model a new reducer, as unpickling it would. The old one may be in the middle of a backward pass."""
    ddp._remove_autograd_hooks()
    torch.nn.parallel.DistributedDataParallel.__setstate__(ddp, {})
    ddp._has_rebuilt_buckets = False
    set_ddp_group(ddp, group)


def rebuilt_gradient_order(ddp: Any) -> list[torch.Tensor]:
    """The parameters in the order of the model's buckets, or none if it has yet to lay those out anew."""
    buckets = ddp.reducer._get_zeros_like_grad_buckets() if ddp._has_rebuilt_buckets else []
    return [parameter for bucket in buckets for parameter in bucket.parameters()]


def bypasses_reducer(ddp: Any) -> bool:
    return bool(ddp._delay_all_reduce_params or ddp._use_python_reducer)


# DataLoader.


class ExtensibleLoader(DataLoader[Any]):
    """A DataLoader whose subclass can choose the indices, and surround the making of torch's iterator."""

    def _fleet_indices(self) -> Any:
        """What to ask the dataset for, a batch at a time. None leaves that to the loader's own samplers."""
        raise NotImplementedError

    def _fleet_open(self, make_iterator: Callable[[], Any]) -> Any:
        raise NotImplementedError

    @property
    def _index_sampler(self) -> Any:
        return super()._index_sampler if (indices := self._fleet_indices()) is None else indices

    def _get_iterator(self) -> Any:
        return self._fleet_open(super()._get_iterator)


def copy_loader(loader: DataLoader[Any], into: DataLoader[Any], **changes: Any) -> None:
    """Copy a loader's attributes, but not its persistent workers. torch would refuse to assign most of them."""
    vars(into).update(vars(loader), _iterator=None, **changes)


def fetcher_of(iterator: object) -> Any:
    """The object that reads the dataset, or None unless this is torch's own iterator and has no workers."""
    return iterator._dataset_fetcher if isinstance(iterator, _SingleProcessDataLoaderIter) else None
