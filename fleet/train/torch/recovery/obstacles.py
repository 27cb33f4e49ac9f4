"""What keeps a program's ranks from being replaced. Such a program runs as usual, and restarts after a failure."""

import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from fleet.system import torch_internals
from fleet.train import rejoining
from fleet.train.link import Link
from fleet.train.torch import ddp_buckets, host_group, optimizers, parallel_models, shard_files


def find(objects: Mapping[str, Any], link: Link) -> str:
    if os.environ.get("FLEET_LIVE_RECOVERY") == "0":
        return "FLEET_LIVE_RECOVERY=0 is set"
    modules = {name: obj for name, obj in objects.items() if isinstance(obj, torch.nn.Module)}
    for name, obj in objects.items():
        if optimizers.is_partitioned(obj) or (name in modules and _is_sharded(obj)):
            return f"the state of {name!r} is sharded, so no peer has a lost rank's part"
    named = {layer for module in modules.values() for layer in module.modules()}
    for model in parallel_models.outermost():
        if model not in named:
            return "a DDP or FSDP model is not among Recoverable's names; pass the wrapper, not its module"
    for name, module in modules.items():
        for model in torch_internals.ddps_in(module):
            if feature := torch_internals.what_ties_ddp_to_its_group(model):
                return f"{name!r} uses {feature}, which cannot be moved to a new process group"
            if not ddp_buckets.can_restore_order(model):
                return f"{name!r} has gradient hooks or sparse gradients, so its sums would differ in their last bits"
    if not set(torch_internals.all_groups()) <= {dist.group.WORLD, *host_group.made()}:
        return "the program has process groups of its own, which cannot be formed again for it"
    if torch_internals.init_method() not in ("env://", _tcp_address()):
        return "its process group was not made from MASTER_ADDR and MASTER_PORT"
    if rejoining.IMPORTED_LATE:
        return "the program imports fleet.train only after it has made its process group"
    if link.set_up.is_too_long:
        return "the ranks exchange too much before they make their Recoverable"
    return ""


def _is_sharded(module: torch.nn.Module) -> bool:
    wrappers = (layer for layer in module.modules() if torch_internals.FSDP_CHILD in torch_internals.children(layer))
    return any(True for _ in wrappers) or not all(map(shard_files.is_dense, (*module.parameters(), *module.buffers())))


def _tcp_address() -> str:
    host = os.environ.get("MASTER_ADDR", "")
    return f"tcp://{f'[{host}]' if ':' in host else host}:{os.environ.get('MASTER_PORT')}"
