"""Starting a PyTorchTrial from a script."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from fleet.compat.determined import lookup
from fleet.compat.determined.cluster_info import offered_label
from fleet.compat.determined.core.distributed import DistributedContext
from fleet.compat.determined.errors import InvalidHP
from fleet.compat.determined.pytorch.context import PyTorchTrialContext
from fleet.launch import determined_ids
from fleet.launch.pytorch import trainer
from fleet.launch.pytorch.loop import Schedule
from fleet.launch.pytorch.saving import Source


@contextlib.contextmanager
def init(
    *,
    hparams: Mapping[str, Any] | None = None,
    exp_conf: Mapping[str, Any] | None = None,
    distributed: DistributedContext | None = None,
    aggregation_frequency: int | None = None,
    enable_tensorboard_logging: bool = True,
) -> Iterator[PyTorchTrialContext]:
    """The ranks are those of torch's process group, which `distributed` must agree with."""
    try:
        with trainer.new_context(
            PyTorchTrialContext, hparams, exp_conf, aggregation_frequency, trainer.joined()
        ) as context:
            if distributed and (size := context.distributed.size) != distributed.size:
                raise ValueError(f"the DistributedContext has {distributed.size} ranks, and the process group {size}")
            context.set_enable_tensorboard_logging(enable_tensorboard_logging)
            yield context
    except InvalidHP as error:
        print(f"fleet: the trial ends early, with invalid hyperparameters: {error}", file=sys.stderr)
        raise SystemExit(0) from None


class Trainer(trainer.Trainer):
    def configure_profiler(self, *args: Any, **kwargs: Any) -> None:
        """Every job has a profile, from start to end."""

    def _run(self, schedule: Schedule, latest_checkpoint: Source | None) -> None:
        """`latest_checkpoint` may be a UUID. The loop finds the one that the job was offered by itself."""
        if (label := offered_label()) and latest_checkpoint == label.uuid:
            latest_checkpoint = None
        elif is_uuid(latest_checkpoint):
            latest_checkpoint = lookup.checkpoint_path(str(latest_checkpoint))
        super()._run(schedule, latest_checkpoint)


def is_uuid(source: Source | None) -> bool:
    return isinstance(source, str) and bool(determined_ids.UUID.fullmatch(source)) and not os.path.isdir(source)
