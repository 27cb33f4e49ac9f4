"""The process group in which ranks plan a save. It works in the host's memory, since a GPU may have none to spare."""

from typing import Any

import torch
import torch.distributed as dist
import xxhash

_made: dict[Any, Any] = {}
"""By default group."""


def get() -> Any:
    """Every rank must call it, since the first call may make a group."""
    world = dist.group.WORLD
    if "cpu:" in dist.get_backend_config() or not dist.is_gloo_available():
        return world
    if world not in _made:
        _made.clear()
        _made[world] = dist.new_group(backend="gloo")
    return _made[world]


def made() -> list[Any]:
    """The groups that `get` has made."""
    return list(_made.values())


def all_agree(value: object, group: Any = None) -> bool:
    """Whether `value` reads the same on all ranks. This is one small collective, however large the value is."""
    digest = xxhash.xxh3_128_intdigest(ascii(value).encode())
    halves = [digest >> 66, digest % 2**62]
    largest = torch.tensor([*halves, *(-half for half in halves)], device="cpu")
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=group or get())
    most, negated_least = largest.view(2, 2).tolist()
    return bool(most == [-half for half in negated_least])
