"""`det.core.init`, and the context that it gives."""

import enum
import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from fleet.compat.determined.cluster_info import get_cluster_info
from fleet.compat.determined.core.checkpoint import CheckpointContext
from fleet.compat.determined.core.distributed import DistributedContext, DummyDistributedContext
from fleet.compat.determined.core.preempt import PreemptContext, PreemptMode
from fleet.compat.determined.core.results import Results
from fleet.compat.determined.core.searcher import SearcherContext
from fleet.compat.determined.core.train import EarlyExitReason, TrainContext
from fleet.compat.determined.errors import InvalidHP
from fleet.model.errors import ExperimentError
from fleet.train import session

Storage = str | Mapping[str, Any] | None


class TensorboardMode(enum.Enum):
    """Either way, what a program writes is kept with the outputs, and `fleet tensorboard` shows its metrics."""

    AUTO = "AUTO"
    MANUAL = "MANUAL"


class ProfilerContext:
    """Every job has a profile, from start to end."""

    def on(self, sampling_interval: int = 1, samples_per_report: int = 10) -> None:
        pass

    def off(self) -> None:
        pass


class Context:
    def __init__(self, distributed: DistributedContext, storage: Storage, preempt_mode: PreemptMode) -> None:
        self.info, self.distributed, self.profiler = get_cluster_info(), distributed, ProfilerContext()
        current, config = session.current(), self.info.trial._config if self.info else {}
        self._results = Results(current, distributed, self.info.trial) if current and self.info else None
        distributed._start()
        self.train = TrainContext(self._results, distributed.rank)
        self.checkpoint = CheckpointContext(self._results, distributed, _folder(None if self.info else storage))
        self.preempt = PreemptContext(self._results, distributed, preempt_mode)
        self.searcher = SearcherContext(self._results, distributed, self.train, config)

    def alert(self, title: str | None = None, description: str | None = None, level: str = "info") -> None:
        """Goes to the job's log. Webhooks are sent only for changes of a job's state."""
        print(f"alert ({level}): {': '.join(filter(None, (title, description)))}", file=sys.stderr)

    def start(self) -> None:
        """The context is ready as soon as it is made."""

    def close(self, *_: object) -> None:
        self.preempt._close()
        self.distributed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InvalidHP):
            self.train.report_early_exit(EarlyExitReason.INVALID_HP)
            raise SystemExit(0)
        if error is None:  # Otherwise the other ranks would fail first, and be taken for the cause.
            self.close()


def init(
    *,
    distributed: DistributedContext | None = None,
    checkpoint_storage: Storage = None,
    preempt_mode: PreemptMode = PreemptMode.WorkersAskChief,
    tensorboard_mode: TensorboardMode = TensorboardMode.AUTO,
) -> Context:
    current = session.current()
    if distributed is None and current and (size := current.context.get_world_size()) > 1:
        raise ExperimentError(
            f"the job has {size} slots, so det.core.init needs distributed=det.core.DistributedContext."
            "from_torch_distributed()"
        )
    if checkpoint_storage and current:
        warnings.warn("a job's checkpoints go to its experiment's checkpoint_storage, not to init's", stacklevel=2)
    return Context(distributed or DummyDistributedContext(), checkpoint_storage, preempt_mode)


def _folder(storage: Storage) -> Path:
    """Where checkpoints are kept outside a job."""
    if storage is None:
        return Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"), "determined")
    path = storage if isinstance(storage, str) else storage.get("container_path")
    if not path or "://" in path:
        raise ExperimentError("outside a job, checkpoint_storage must be a folder; for S3, use `fleet run`")
    return Path(path).expanduser().absolute()
