"""A trial's ranks, and how they exchange small Python values."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from fleet.launch.place import Place
from fleet.train import session, upgrades
from fleet.train.torch import host_group

T = TypeVar("T")


class Peers(Place):
    """`context.distributed`. Every rank must make the same exchanges in the same order."""

    def __init__(self, *, alone: bool) -> None:
        def place(name: str, default: int) -> int:
            return default if alone else int(os.environ.get(name, default))

        if not alone:
            upgrades.require_upgraded_peers("a Trial")
        self.rank, self.size = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
        self.local_rank, self.local_size = place("LOCAL_RANK", self.rank), place("LOCAL_WORLD_SIZE", self.size)
        self.cross_rank, self.cross_size = place("GROUP_RANK", 0), place("GROUP_WORLD_SIZE", 1)

    def allgather(self, stuff: T) -> list[T]:
        def exchange() -> list[T]:
            gathered = [stuff] * self.size
            dist.all_gather_object(gathered, stuff, host_group.get())
            return gathered

        return _agreed(exchange) if self.size > 1 else [stuff]

    def gather(self, stuff: T) -> list[T] | None:
        """Every rank's value on rank 0, and None elsewhere."""
        gathered = [stuff] * self.size if self.rank == 0 else None
        if self.size > 1:
            dist.gather_object(stuff, gathered, 0, host_group.get())
        return gathered

    def broadcast(self, stuff: Any) -> Any:
        """Rank 0's value, on every rank."""

        def exchange() -> Any:
            box = [stuff]
            dist.broadcast_object_list(box, 0, host_group.get())
            return box[0]

        return _agreed(exchange) if self.size > 1 else stuff

    def allgather_local(self, stuff: T) -> list[T]:
        """The values of this node's ranks. The ranks of all nodes must call it, as they must the two below."""
        return [value for node, value in self.allgather((self.cross_rank, stuff)) if node == self.cross_rank]

    def gather_local(self, stuff: T) -> list[T] | None:
        gathered = self.allgather_local(stuff)
        return gathered if self.local_rank == 0 else None

    def broadcast_local(self, stuff: Any = None) -> Any:
        return self.allgather_local(stuff if self.local_rank == 0 else None)[0]


def _agreed(exchange: Callable[[], T]) -> T:
    current = session.current()
    return current.link.set_up.agreed(exchange) if current else exchange()
