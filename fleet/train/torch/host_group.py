"""The process group in which ranks plan a save. It works in the host's memory, since a GPU may have none to spare."""

import functools
from typing import Any

import torch
import torch.distributed as dist
import xxhash


def get() -> Any:
    """Every rank must call it, since the first call may make a group."""
    return _beside(dist.group.WORLD)


def all_agree(value: object) -> bool:
    """Whether `value` reads the same on all ranks. This is one small collective, however large the value is."""
    digest = xxhash.xxh3_128_intdigest(ascii(value).encode())
    halves = [digest >> 66, digest % 2**62]
    largest = torch.tensor([*halves, *(-half for half in halves)], device="cpu")
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=get())
    most, negated_least = largest.view(2, 2).tolist()
    return bool(most == [-half for half in negated_least])


@functools.lru_cache(maxsize=1)
def _beside(world: Any) -> Any:
    return (
        world if "cpu:" in dist.get_backend_config() or not dist.is_gloo_available() else dist.new_group(backend="gloo")
    )
