"""The default process group's key-value store. Unlike a collective, writing to it waits for no other rank."""

import collections
from typing import Any

import torch.distributed as dist

from fleet.system import torch_internals

_uses: collections.Counter[str] = collections.Counter()


def get(prefix: str = "") -> Any:
    return torch_internals.default_store(f"fleet/loaders/{prefix}")


def common_key(kind: str) -> str:
    """A key that is the same on all ranks that are at this point of the program, whatever others did alone before."""
    key = f"{kind}/{torch_internals.collectives_in(dist.group.WORLD)}"
    _uses[key] += 1
    return f"{key}/{_uses[key]}"
