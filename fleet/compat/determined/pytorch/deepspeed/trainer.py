"""Starting a DeepSpeedTrial."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from fleet.compat.determined import core
from fleet.compat.determined.pytorch import trainer as face
from fleet.compat.determined.pytorch.deepspeed.context import DeepSpeedTrialContext
from fleet.compat.determined.pytorch.deepspeed.loop import Loop
from fleet.compat.determined.pytorch.deepspeed.trial import DeepSpeedTrial
from fleet.launch.pytorch import trainer
from fleet.launch.pytorch.loop import Schedule
from fleet.launch.pytorch.saving import Source


@contextlib.contextmanager
def init(
    *,
    hparams: Mapping[str, Any] | None = None,
    exp_conf: Mapping[str, Any] | None = None,
    distributed: core.DistributedContext | None = None,
    enable_tensorboard_logging: bool = True,
) -> Iterator[DeepSpeedTrialContext]:
    if distributed is None and "RANK" in os.environ:
        distributed = core.DistributedContext.from_torch_distributed()
    with (
        trainer.new_context(DeepSpeedTrialContext, hparams, exp_conf, 1, _joined()) as context,
        core.init(distributed=distributed) as core_context,
    ):
        context._core, context.distributed = core_context, core_context.distributed  # type: ignore[assignment]
        context.set_enable_tensorboard_logging(enable_tensorboard_logging)
        yield context


class Trainer(face.Trainer):
    def _run(self, schedule: Schedule, latest_checkpoint: Source | None) -> None:
        if not (isinstance(self._trial, DeepSpeedTrial) and isinstance(self._context, DeepSpeedTrialContext)):
            raise TypeError(
                "this Trainer takes a DeepSpeedTrial, and the context from determined.pytorch.deepspeed.init"
            )
        Loop(self._trial, self._context, schedule).run(latest_checkpoint)


@contextlib.contextmanager
def _joined() -> Iterator[None]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if "RANK" in os.environ and not os.environ.get("DET_MANUAL_INIT_DISTRIBUTED"):
        import deepspeed

        deepspeed.init_distributed(auto_mpi_discovery=False)
    yield
