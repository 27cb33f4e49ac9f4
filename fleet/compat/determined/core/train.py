"""Reporting metrics and progress."""

import enum
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fleet.client.job import get_job
from fleet.compat.determined.core.results import TRAINING, VALIDATION, Results
from fleet.launch import determined_ids
from fleet.model.metrics import best, lookup, score

_METADATA = "trial_metadata"

logger = logging.getLogger("determined.core")


class EarlyExitReason(enum.Enum):
    INVALID_HP = "EXITED_REASON_INVALID_HP"
    USER_REQUESTED_STOP = "EXITED_REASON_USER_REQUESTED_STOP"


class TrainContext:
    def __init__(self, results: Results | None, rank: int) -> None:
        """Outside a job there are no `results`, and metrics are only logged."""
        self._results, self._rank = results, rank
        self._in_operation = False
        self._metadata: dict[str, Any] | None = None
        self._best: Mapping[str, Any] | None = None
        self._has_read_history = False

    def report_training_metrics(
        self, steps_completed: int, metrics: Mapping[str, Any], batch_metrics: list[Any] | None = None
    ) -> None:
        """`batch_metrics` are stored as a log for each batch."""
        for step, each in enumerate(batch_metrics or (), steps_completed - len(batch_metrics or ()) + 1):
            self.report_metrics("batch", step, each)
        self.report_metrics(TRAINING, steps_completed, metrics)

    def report_validation_metrics(self, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        self.report_metrics(VALIDATION, steps_completed, metrics)

    def report_metrics(self, group: str, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a dict such as {{'loss': 0.3}}, not {type(metrics).__name__}")
        if self._results is None:
            logger.info("%s metrics at step %s: %s", group, steps_completed, metrics)
            return
        self._results.add(group, int(steps_completed), metrics, interim=self._in_operation)
        if group == VALIDATION:
            self._keep_best([dict(metrics)])

    def report_progress(self, progress: float) -> None:
        if not 0 <= progress <= 1:
            raise ValueError(f"progress must be from 0 to 1 (got {progress})")
        self._log({"progress": progress})

    def set_status(self, status: str) -> None:
        self._log({"status": status})

    def report_early_exit(self, reason: EarlyExitReason) -> None:
        self._log({"early_exit": EarlyExitReason(reason).name})
        print(f"fleet: the trial ends early: {EarlyExitReason(reason).name}", file=sys.stderr)

    def set_metadata(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        self._log({_METADATA: metadata})
        self._metadata = dict(metadata)
        return self._metadata

    def get_metadata(self) -> dict[str, Any] | None:
        if self._metadata is None and self._results:
            rows = [row["metrics"] for row in get_job(os.environ["FLEET_JOB_ID"]).metrics()]
            return next((dict(row[_METADATA]) for row in reversed(rows) if _METADATA in row), None)
        return self._metadata

    def get_experiment_best_validation(self) -> float | None:
        """The best value of the searcher's metric that any of the experiment's trials has reported."""
        if self._results is None or self._results.metric is None:
            return None
        if not self._has_read_history or "FLEET_TRIAL_ID" in os.environ:
            rows = get_job(determined_ids.experiment_of(os.environ)).metrics()
            self._keep_best([row["metrics"] for row in rows if row["kind"] == "report" and not row["superseded"]])
            self._has_read_history = True
        return float(lookup(self._best, self._results.metric)) if self._best else None

    def get_tensorboard_path(self) -> Path:
        """In the working folder, so it is kept with the job's outputs."""
        (path := Path("tensorboard", f"rank{self._rank}").absolute()).mkdir(parents=True, exist_ok=True)
        return path

    def upload_tensorboard_files(self, selector: object = None, mangler: object = None) -> None:
        """There is nothing to do: the worker stores the files, with the job's other outputs."""

    def _log(self, values: Mapping[str, Any]) -> None:
        if self._results:
            self._results.log(values)

    def _keep_best(self, rows: list[Mapping[str, Any]]) -> None:
        assert self._results
        metric, mode = self._results.metric, self._results.mode
        self._best = best([self._best or {}, *rows], lambda row: score(row, metric, mode))
