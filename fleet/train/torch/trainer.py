"""A trainer whose ranks join a torch.distributed process group before the function starts."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist

from fleet.client.checkpoint import Checkpoint
from fleet.train import session
from fleet.train.config import RunConfig, ScalingConfig
from fleet.train.torch.accelerator import get_devices
from fleet.train.trainer import DataParallelTrainer

if TYPE_CHECKING:
    from fleet.train.data_config import DataConfig


@dataclass
class TorchConfig:
    """`backend` is NCCL for ranks with GPUs and gloo otherwise, unless it is given."""

    backend: str | None = None
    init_method: Literal["env", "tcp"] = "env"
    timeout_s: float = 1800

    def __post_init__(self) -> None:
        if self.init_method not in ("env", "tcp"):
            raise ValueError(f"init_method must be 'env' or 'tcp', not {self.init_method!r}")

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        current = session.current()
        assert current
        device = get_devices()[0]
        if device.type == "cuda":
            torch.cuda.set_device(device)
        host = os.environ["MASTER_ADDR"]
        address = f"tcp://{f'[{host}]' if ':' in host else host}:{os.environ['MASTER_PORT']}"
        # NCCL refuses two ranks of one group on one card.
        nccl = device.type == "cuda" and not current.link.greeting["shared_gpus"]
        backend = self.backend or ("nccl" if nccl else "gloo")
        # Until NCCL knows the rank's card, `barrier` guesses it from the rank's number, and a wrong guess can hang.
        # torch 2.7.0 can hang if it is told the card here, so there a first collective shows it.
        needs_card, can_be_told = nccl and "nccl" in backend.lower(), not torch.__version__.startswith("2.7.0")
        dist.init_process_group(
            backend,
            init_method="env://" if self.init_method == "env" else address,
            rank=current.context.get_world_rank(),
            world_size=current.context.get_world_size(),
            timeout=timedelta(seconds=self.timeout_s),
            device_id=device if needs_card and can_be_told else None,
        )
        if needs_card and not can_be_told:
            dist.all_reduce(torch.zeros(1, device=device))
        yield
        # After an error the group is not destroyed, which could wait for ranks that are waiting for this one.
        if dist.is_initialized():
            dist.destroy_process_group()


class TorchTrainer(DataParallelTrainer):
    """Runs one function on every rank, with torch.distributed ready."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Mapping[str, Any] | None = None,
        torch_config: TorchConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Any] | None = None,
        dataset_config: "DataConfig | None" = None,
        resume_from_checkpoint: Checkpoint | None = None,
    ) -> None:
        super().__init__(
            train_loop_per_worker,
            train_loop_config=train_loop_config,
            backend_config=torch_config or TorchConfig(),
            scaling_config=scaling_config,
            run_config=run_config,
            datasets=datasets,
            dataset_config=dataset_config,
            resume_from_checkpoint=resume_from_checkpoint,
        )
