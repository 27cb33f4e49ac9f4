"""Distributed training: trainers for the submitting program, and functions such as `report` for the ranks."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from fleet.client.checkpoint import Checkpoint
from fleet.client.result import Result
from fleet.model.errors import ControllerError, SessionMisuseError, TrainingFailedError, WorkerGroupError
from fleet.train import link, rejoining, session
from fleet.train.callbacks import ControllerCallback, UserCallback, WorkerGroupCallback
from fleet.train.config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from fleet.train.context import TrainContext
from fleet.train.functions import (
    CheckpointUploadMode,
    get_checkpoint,
    get_context,
    get_dataset_shard,
    log,
    report,
    should_checkpoint_and_stop,
)
from fleet.train.local_session import Session
from fleet.train.reports import ReportedCheckpoint, get_all_reported_checkpoints
from fleet.train.trainer import DataParallelTrainer

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointUploadMode",
    "ControllerCallback",
    "ControllerError",
    "DataConfig",
    "DataParallelTrainer",
    "FailureConfig",
    "ReportedCheckpoint",
    "Result",
    "RunConfig",
    "ScalingConfig",
    "Session",
    "SessionMisuseError",
    "TrainContext",
    "TrainingFailedError",
    "UserCallback",
    "WorkerGroupCallback",
    "WorkerGroupError",
    "get_all_reported_checkpoints",
    "get_checkpoint",
    "get_context",
    "get_dataset_shard",
    "log",
    "report",
    "should_checkpoint_and_stop",
]

# Under a wrapper such as a shell script, the first Python process that imports this package is the rank.
# Its child processes inherit the variable, so they know that they are not the rank.
if link.SOCKET_VARIABLE in os.environ:
    os.environ.setdefault(link.OWNER_VARIABLE, str(os.getpid()))
    if rejoining.is_replacement():  # Its set-up has to be changed before the program comes to it.
        session.current()

if TYPE_CHECKING:
    from fleet.train.data_config import DataConfig
else:

    def __getattr__(name: str) -> Any:
        if name in ("torch", "collective"):
            return importlib.import_module(f"{__name__}.{name}")
        if name == "DataConfig":  # It imports pyarrow, which few ranks and no driver need.
            return importlib.import_module(f"{__name__}.data_config").DataConfig
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
