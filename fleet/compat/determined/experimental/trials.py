"""A trial: a job that is alone in its experiment, or one of a sweep's."""

import enum
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from fleet.client.job import Job
from fleet.compat.determined.core.results import STEP, STEPS_COMPLETED, TRAINING, VALIDATION, prefix
from fleet.compat.determined.errors import CheckpointNotFound
from fleet.compat.determined.experimental import checkpoints
from fleet.compat.determined.experimental.checkpoints import Checkpoint, HasCheckpoints
from fleet.launch import determined_ids, info
from fleet.model.metrics import as_number
from fleet.train.trial_progress import INTERIM

_ADDED = (STEP, INTERIM, "done", "training_iteration", "time_this_iter_s", "time_total_s", "timestamp")
"""What Fleet adds to a program's metrics."""


class State(enum.Enum):
    """Of a trial or an experiment."""

    QUEUED = "queued"
    RUNNING = ACTIVE = "running"
    PAUSED = "paused"
    COMPLETED = "succeeded"
    ERROR = "failed"
    CANCELED = "cancelled"


class TrialSortBy(enum.Enum):
    ID = START_TIME = "ID"
    BEST_VALIDATION_METRIC = "BEST_VALIDATION_METRIC"
    LATEST_VALIDATION_METRIC = "LATEST_VALIDATION_METRIC"
    BATCHES_PROCESSED = "BATCHES_PROCESSED"


@dataclass(frozen=True)
class TrialMetrics:
    trial_id: int
    trial_run_id: int
    steps_completed: int
    end_time: datetime
    metrics: dict[str, Any]
    group: str


def config_of(job: Job) -> dict[str, Any]:
    """The experiment file, with its defaults. Empty for a job that has none."""
    spec = job._record()["spec"] or {}
    return dict(json.loads(spec.get("env", {}).get(info.CONFIG_VARIABLE, "{}")))


class Trial(HasCheckpoints):
    def __init__(self, job: Job) -> None:
        self._job = job
        self.reload()

    def reload(self) -> None:
        status = self._job.status()
        own, self.config = status["trial"] or {}, config_of(self._job)
        self.id = determined_ids.number(own.get("id", self._job.id))
        self.experiment_id = determined_ids.number(own.get("sweep", self._job.id))
        self.hparams: dict[str, Any] = own["config"] if own else self._job.trials()[0]["config"]
        self.state = State(status["state"])
        vars(self).pop("_validations", None)

    @property
    def summary_metrics(self) -> dict[str, Any]:
        summary: dict[str, Any] = {}
        for key, group in (("avg_metrics", TRAINING), ("validation_metrics", VALIDATION)):
            columns: dict[str, list[Any]] = {}
            for each in self.iter_metrics(group):
                for name, value in each.metrics.items():
                    columns.setdefault(name, []).append(value)
            summary[key] = {name: _summary(values) for name, values in columns.items()}
        return summary

    def iter_metrics(self, group: str) -> Iterator[TrialMetrics]:
        """One for each step, without those that a restart has done again."""
        by_step: dict[int, TrialMetrics] = {}
        for row in self._job.metrics():
            if not row["superseded"] and (metrics := _of_group(row, group)):
                step, time = checkpoints.step_of(row["metrics"]), datetime.fromtimestamp(row["time"], UTC)
                by_step[step] = TrialMetrics(self.id, row["attempt"], step, time, metrics, group)
        return iter(by_step.values())

    stream_metrics = iter_metrics

    def stream_training_metrics(self) -> Iterator[TrialMetrics]:
        return self.iter_metrics(TRAINING)

    def stream_validation_metrics(self) -> Iterator[TrialMetrics]:
        return self.iter_metrics(VALIDATION)

    def iter_logs(
        self, follow: bool = False, *, tail: int | None = None, search_text: str | None = None
    ) -> Iterator[str]:
        return (f"{line}\n" for line in self._job.logs(follow=follow, tail=tail, grep=search_text))

    logs = iter_logs

    def kill(self) -> None:
        self._job.cancel()

    get_checkpoints = HasCheckpoints.list_checkpoints

    def select_checkpoint(
        self,
        latest: bool = False,
        best: bool = False,
        uuid: str | None = None,
        sort_by: str | None = None,
        smaller_is_better: bool | None = None,
    ) -> Checkpoint:
        if [latest, best, uuid is not None].count(True) != 1:
            raise ValueError("give exactly one of latest, best and uuid")
        if best:
            return self.top_checkpoint(sort_by, smaller_is_better)
        if found := [each for each in self._checkpoints() if uuid in (None, each.uuid)]:
            return found[-1]
        raise CheckpointNotFound(f"trial {self._job.id} has no checkpoint {uuid or 'yet'}")

    def __repr__(self) -> str:
        return f"Trial(id={self.id}, job={self._job.id})"

    @functools.cached_property
    def _validations(self) -> dict[int, dict[str, Any]]:
        return {each.steps_completed: each.metrics for each in self.iter_metrics(VALIDATION)}

    def _checkpoints(self) -> list[Checkpoint]:
        """Oldest first. One that was committed again with its score is listed once."""
        vars(self).pop("_validations", None)
        listed = [Checkpoint(self, each) for each in self._job.checkpoints()]
        return list({each.uuid: each for each in listed}.values())


def _of_group(row: dict[str, Any], group: str) -> dict[str, Any]:
    metrics, start = row["metrics"], prefix(group)
    if group == VALIDATION and row["kind"] == "report":
        own = {name: value for name, value in metrics.items() if not (name in _ADDED or name.startswith("train/"))}
        if STEPS_COMPLETED in own and STEP in metrics and metrics[STEP] != own[STEPS_COMPLETED]:
            own[STEP] = metrics[STEP]  # It is the program's own metric.
            del own[STEPS_COMPLETED]
        # A Trial's result between two validations still has its counters.
        return own if not metrics.get(INTERIM) or own.keys() - {"batches", "epochs", "records"} else {}
    return {name.removeprefix(start): value for name, value in metrics.items() if name.startswith(start)}


def _summary(values: list[Any]) -> dict[str, Any]:
    numbers = [number for value in values if (number := as_number(value)) is not None]
    if len(numbers) < len(values):
        return {"type": "string", "last": values[-1]}
    totals = {"count": len(numbers), "sum": sum(numbers), "min": min(numbers), "max": max(numbers)}
    return {"type": "number", "last": numbers[-1], **totals}
