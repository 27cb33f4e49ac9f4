"""Checkpoints, and choosing among them."""

import abc
import enum
import functools
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from fleet.client import checkpoint as fleet_checkpoint
from fleet.compat.determined import lookup
from fleet.compat.determined.core.results import STEP, STEPS_COMPLETED
from fleet.compat.determined.errors import CheckpointNotFound, ExplainsAbsentNames
from fleet.launch import determined_ids
from fleet.model.metrics import score

if TYPE_CHECKING:
    from fleet.compat.determined.experimental.trials import Trial


class OrderBy(enum.Enum):
    ASC = ASCENDING = "ASC"
    DESC = DESCENDING = "DESC"


class CheckpointSortBy(enum.Enum):
    UUID = "UUID"
    TRIAL_ID = "TRIAL_ID"
    BATCH_NUMBER = "BATCH_NUMBER"
    END_TIME = "END_TIME"
    STATE = "STATE"
    SEARCHER_METRIC = "SEARCHER_METRIC"


class CheckpointState(enum.Enum):
    """Fleet lists a checkpoint only while it is whole."""

    COMPLETED = "COMPLETED"
    DELETED = "DELETED"


class DownloadMode(enum.Enum):
    """Each means the route by which this client reaches the fleet's storage."""

    DIRECT = "direct"
    MASTER = "master"
    AUTO = "auto"


@dataclass(frozen=True)
class CheckpointTrainingMetadata:
    experiment_config: dict[str, Any]
    experiment_id: int
    trial_id: int
    hparams: dict[str, Any]
    validation_metrics: dict[str, Any]


class Checkpoint(ExplainsAbsentNames):
    def __init__(self, trial: "Trial", listed: dict[str, Any]) -> None:
        """`listed` is one of `Job.checkpoints()`."""
        self._trial, self._listed = trial, listed
        self.uuid, self.state = determined_ids.uuid_of(listed), CheckpointState.COMPLETED
        self.task_id, self.allocation_id = listed["job_id"], f"{listed['job_id']}.{listed['attempt']}"
        self.report_time = datetime.fromtimestamp(listed["time"], UTC).isoformat()
        self._step = step_of(listed["metrics"])

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        added = fleet_checkpoint.Checkpoint(self._listed["path"]).get_metadata()
        return {"steps_completed": self._step, **lookup.metadata(self._listed["path"]), **added}

    @property
    def training(self) -> CheckpointTrainingMetadata:
        trial = self._trial
        return CheckpointTrainingMetadata(
            trial.config, trial.experiment_id, trial.id, trial.hparams, {"avgMetrics": self._validation}
        )

    def download(self, path: str | os.PathLike[str] | None = None, mode: DownloadMode = DownloadMode.AUTO) -> str:
        target = os.path.join("checkpoints", self.uuid) if path is None else os.fspath(path)
        fleet_checkpoint.Checkpoint(self._listed["path"]).to_directory(target)
        return target

    def add_metadata(self, metadata: dict[str, Any]) -> None:
        fleet_checkpoint.Checkpoint(self._listed["path"]).update_metadata(metadata)
        self.reload()

    def reload(self) -> None:
        vars(self).pop("metadata", None)

    def __repr__(self) -> str:
        return f"Checkpoint(uuid={self.uuid}, trial_id={self._trial.id})"

    @property
    def _validation(self) -> dict[str, Any]:
        """The validation of the same step, which may have been reported after the checkpoint."""
        return self._trial._validations.get(self._step, {})


def step_of(metrics: dict[str, Any]) -> int:
    """The Core API's reports have a step, and a Trial's count batches."""
    return int(next((metrics[name] for name in (STEPS_COMPLETED, STEP, "batches") if name in metrics), 0))


class HasCheckpoints(ExplainsAbsentNames, abc.ABC):
    """What an experiment and a trial have in common."""

    config: dict[str, Any]

    def list_checkpoints(
        self,
        sort_by: CheckpointSortBy | str | None = None,
        order_by: OrderBy | None = None,
        max_results: int | None = None,
    ) -> list[Checkpoint]:
        """By default, the best come first. By a metric, those that lack it come last."""
        if (sort_by is None) != (order_by is None):
            raise ValueError("give both sort_by and order_by, or neither")
        if isinstance(sort_by, CheckpointSortBy) and sort_by is not CheckpointSortBy.SEARCHER_METRIC:
            found = sorted(self._checkpoints(), key=lambda each: _key(each, sort_by), reverse=order_by is OrderBy.DESC)
        else:
            metric = sort_by if isinstance(sort_by, str) else None
            found = self._by_metric(metric, None if order_by is None else order_by is OrderBy.ASC)
        return found[:max_results]

    def top_checkpoint(self, sort_by: str | None = None, smaller_is_better: bool | None = None) -> Checkpoint:
        return self._best_first(sort_by, smaller_is_better)[0]

    @abc.abstractmethod
    def _checkpoints(self) -> list[Checkpoint]: ...

    @property
    def _searcher(self) -> dict[str, Any]:
        return dict(self.config.get("searcher", {}))

    def _best_first(self, sort_by: str | None, smaller_is_better: bool | None) -> list[Checkpoint]:
        """Only those that have the metric."""
        metric, ordered = sort_by or self._searcher.get("metric"), self._by_metric(sort_by, smaller_is_better)
        if metric and (scored := [each for each in ordered if score(each._validation, metric) is not None]):
            return scored
        raise CheckpointNotFound(f"no checkpoint has a validation with a number for {metric!r}")

    def _by_metric(self, metric: str | None, smaller_is_better: bool | None) -> list[Checkpoint]:
        """The metric and its direction are the searcher's by default."""
        metric = metric or self._searcher.get("metric")
        is_smaller = self._searcher.get("smaller_is_better", True) if smaller_is_better is None else smaller_is_better

        def merit(checkpoint: Checkpoint) -> tuple[bool, float, str]:
            value = score(checkpoint._validation, metric, "min" if is_smaller else "max")
            return value is not None, value or 0, checkpoint.report_time

        return sorted(self._checkpoints(), key=merit, reverse=True)


def _key(checkpoint: Checkpoint, sort_by: CheckpointSortBy) -> Any:
    return {
        CheckpointSortBy.UUID: checkpoint.uuid,
        CheckpointSortBy.TRIAL_ID: checkpoint._trial.id,
        CheckpointSortBy.BATCH_NUMBER: checkpoint._step,
    }.get(sort_by, checkpoint.report_time)
