"""Where `ray.train` differs from `fleet.train`."""

import enum
from typing import Any

from fleet import train
from fleet.compat.ray.constants import TRAIN_DATASET_KEY
from fleet.train import session

__all__ = ["TRAIN_DATASET_KEY", "CheckpointConsistencyMode", "get_all_reported_checkpoints", "get_context", "report"]


class CheckpointConsistencyMode(enum.Enum):
    """The two are the same, since Fleet does not validate checkpoints."""

    COMMITTED = "COMMITTED"
    VALIDATED = "VALIDATED"


def get_all_reported_checkpoints(
    consistency_mode: CheckpointConsistencyMode = CheckpointConsistencyMode.VALIDATED, timeout_s: float | None = None
) -> list[train.ReportedCheckpoint]:
    CheckpointConsistencyMode(consistency_mode)
    return train.get_all_reported_checkpoints(timeout_s=timeout_s)


def get_context() -> train.TrainContext:
    """Earlier releases had one context for trainers and trials."""
    from fleet import tune

    return tune.get_context()


def report(metrics: Any, *args: Any, **options: Any) -> None:
    """In a trial, it may be called from any thread, as `tune.report` may."""
    if current := session.current():
        with current.reporting_for_trial(metrics):
            train.report(metrics, *args, **options)
    else:
        train.report(metrics, *args, **options)
