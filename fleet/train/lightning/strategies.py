"""Strategies that take their ranks and devices from the job. Outside one, they are Lightning's own."""

import functools
from typing import Any, Self

import torch

from fleet.train import session
from fleet.train.context import TrainContext
from fleet.train.lightning.packages import PACKAGES, Environment
from fleet.train.torch import get_device


def job_context() -> TrainContext | None:
    """The job's context. None outside a job, and in a `Session`, whose other ranks do not exist."""
    current = session.current()
    return current.context if current and not current.simulated else None


class FleetLightningEnvironment(Environment):
    """The job's ranks, however many of them each node has."""

    def world_size(self) -> int:
        return context.get_world_size() if (context := job_context()) else int(super().world_size())

    def global_rank(self) -> int:
        return context.get_world_rank() if (context := job_context()) else int(super().global_rank())

    def local_rank(self) -> int:
        return context.get_local_rank() if (context := job_context()) else int(super().local_rank())

    def node_rank(self) -> int:
        return context.get_node_rank() if (context := job_context()) else int(super().node_rank())

    def set_global_rank(self, rank: int) -> None:
        super().set_global_rank(context.get_world_rank() if (context := job_context()) else rank)

    def teardown(self) -> None:
        if not job_context():  # Lightning would remove WORLD_SIZE, which the rest of the script may need.
            super().teardown()


_Strategy: Any = object


class JobStrategy(_Strategy):
    """A mixin that makes one of Lightning's strategies take its ranks and devices from the job."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = object.__new__(cls)
        made._arguments = args, kwargs
        return made

    def _for_package(self, package: Any) -> Any:
        """The same strategy, as that package's Trainer needs it."""
        if isinstance(self, package.strategies.Strategy):
            return self
        kind: type = type(self)
        if kind not in _BASES:
            raise TypeError(
                f"{kind.__name__} derives from a strategy of {PACKAGES[0].__name__}; "
                f"import {package.__name__} before fleet.train.lightning"
            )
        args, kwargs = self._arguments
        return _class_for(kind, package)(*args, **kwargs)

    def set_world_ranks(self) -> None:
        if job_context() and not isinstance(vars(self).get("cluster_environment"), FleetLightningEnvironment):
            self.cluster_environment = FleetLightningEnvironment()
        if inherited := getattr(super(), "set_world_ranks", None):
            inherited()

    @property
    def root_device(self) -> Any:
        if not job_context():
            return super().root_device
        return torch.device("cpu") if self.parallel_devices[0].type == "cpu" else get_device()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}


_strategies = PACKAGES[0].strategies


class FleetDDPStrategy(JobStrategy, _strategies.DDPStrategy):  # type: ignore[name-defined]
    """Takes `DDPStrategy`'s arguments."""


class FleetFSDPStrategy(JobStrategy, _strategies.FSDPStrategy):  # type: ignore[name-defined]
    """Takes `FSDPStrategy`'s arguments."""


class FleetDeepSpeedStrategy(JobStrategy, _strategies.DeepSpeedStrategy):  # type: ignore[name-defined]
    """Takes `DeepSpeedStrategy`'s arguments."""


_BASES: dict[type, str] = {
    FleetDDPStrategy: "DDPStrategy",
    FleetFSDPStrategy: "FSDPStrategy",
    FleetDeepSpeedStrategy: "DeepSpeedStrategy",
}


@functools.cache
def _class_for(kind: type, package: Any) -> type:
    return type(kind.__name__, (JobStrategy, getattr(package.strategies, _BASES[kind])), {})
