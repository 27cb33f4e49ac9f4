"""A rank's place among the others, and the exchange of Python values between them."""

import os
import sys
from typing import Any, Self

from fleet.compat.determined.core.star import Invitation, Star
from fleet.launch.place import Place
from fleet.model.errors import ExperimentError
from fleet.train import collective, session

_USE_A_LAYER = (
    "start the program with `python -m determined.launch.torch_distributed`, and use from_torch_distributed()"
)


class DistributedContext(Place):
    def __init__(
        self,
        *,
        rank: int,
        size: int,
        local_rank: int,
        local_size: int,
        cross_rank: int,
        cross_size: int,
        chief_ip: str | None = None,
        pub_port: int | None = None,
        pull_port: int | None = None,
        port_offset: int = 0,
        force_tcp: bool = False,
    ) -> None:
        """In a job, Fleet knows where rank 0 is, and chooses free ports."""
        self.rank, self.size, self.local_rank, self.local_size = rank, size, local_rank, local_size
        self.cross_rank, self.cross_size = cross_rank, cross_size
        self._chief_ip = os.environ.get("MASTER_ADDR") or chief_ip or "127.0.0.1"
        self._stars: tuple[Star, Star] | None = None

    @classmethod
    def from_torch_distributed(cls, chief_ip: str | None = None) -> Self:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ["LOCAL_SIZE"])
        return cls(
            rank=rank,
            size=size,
            local_rank=int(os.environ["LOCAL_RANK"]),
            local_size=local_size,
            cross_rank=int(os.environ.get("GROUP_RANK", rank // local_size)),
            cross_size=int(os.environ.get("GROUP_WORLD_SIZE", size // local_size)),
            chief_ip=chief_ip,
        )

    @classmethod
    def from_deepspeed(cls, chief_ip: str | None = None) -> Self:
        return cls.from_torch_distributed(chief_ip)

    @classmethod
    def from_horovod(cls, hvd: Any, chief_ip: str | None = None) -> Self:
        names = ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size")
        return cls(**{name: getattr(hvd, name)() for name in names}, chief_ip=chief_ip)

    @classmethod
    def from_tf_config(cls) -> Self:
        raise ExperimentError(f"Fleet has no from_tf_config, since it does not set up TensorFlow; {_USE_A_LAYER}")

    def gather(self, stuff: Any) -> list[Any] | None:
        return self._connect()[0].gather(stuff) if self.size > 1 else [stuff]

    def allgather(self, stuff: Any) -> list[Any]:
        return self._connect()[0].allgather(stuff) if self.size > 1 else [stuff]

    def broadcast(self, stuff: Any) -> Any:
        return self._connect()[0].broadcast(stuff) if self.size > 1 else stuff

    def gather_local(self, stuff: Any) -> list[Any] | None:
        return self._connect()[1].gather(stuff) if self.size > 1 else [stuff]

    def allgather_local(self, stuff: Any) -> list[Any]:
        return self._connect()[1].allgather(stuff) if self.size > 1 else [stuff]

    def broadcast_local(self, stuff: Any = None) -> Any:
        return self._connect()[1].broadcast(stuff) if self.size > 1 else stuff

    def close(self) -> None:
        for star in self._stars or ():
            star.close()
        self._stars = None

    def _start(self) -> None:
        """Every rank calls this, so that later exchanges may be among only one node's ranks."""
        self._check_place()
        if self.size > 1:
            self._connect()

    def _side_channel(self) -> Star:
        """Further connections to rank 0, whose messages do not mix with the program's."""
        return Star(self.rank, self.size, self._chief_ip, self.broadcast)

    def _connect(self) -> tuple[Star, Star]:
        """The connections among all ranks, and among this node's."""
        if self._stars is None:
            self._check_place()
            world = Star(self.rank, self.size, self._chief_ip, _from_rank_zero)

            def from_local_chief(invitation: Invitation | None) -> Invitation:
                offers = world.allgather((self.cross_rank, invitation))
                return next(offer for node, offer in offers if offer and node == self.cross_rank)  # type: ignore[no-any-return]

            self._stars = world, Star(self.local_rank, self.local_size, "127.0.0.1", from_local_chief)
        return self._stars

    def _check_place(self) -> None:
        if (current := session.current()) is None:
            return
        greeting = current.link.greeting
        if (self.rank, self.size) != (greeting["world_rank"], greeting["world_size"]):
            raise ExperimentError(
                f"the DistributedContext is rank {self.rank} of {self.size}, but this is the job's rank "
                f"{greeting['world_rank']} of {greeting['world_size']}. Fleet starts a rank for each slot, so "
                f"{_USE_A_LAYER}"
            )
        if greeting["gpus"] and self.local_rank != greeting["local_rank"]:
            raise ExperimentError(
                f"the DistributedContext's local_rank is {self.local_rank}, but this rank's GPU is number "
                f"{greeting['local_rank']}; {_USE_A_LAYER}"
            )


class DummyDistributedContext(DistributedContext):
    def __init__(self) -> None:
        super().__init__(rank=0, size=1, local_rank=0, local_size=1, cross_rank=0, cross_size=1)


def _from_rank_zero(invitation: Any) -> Any:
    if session.current():
        return collective.broadcast_from_rank_zero(invitation)
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_initialized()):
        raise RuntimeError("outside a job, call torch.distributed.init_process_group before using a DistributedContext")
    dist.broadcast_object_list(box := [invitation], 0)
    return box[0]
