"""The `Result` of a finished job, and the exceptions that describe a failed one."""

import base64
import functools
import os
from collections.abc import Iterable
from typing import Any, Literal, Self, cast

from fleet.client import metric_rows
from fleet.client.checkpoint import Checkpoint
from fleet.model import layout
from fleet.model.errors import (
    ControllerError,
    JobNotFoundError,
    MissingObjectError,
    TrainingFailedError,
    WorkerGroupError,
)
from fleet.model.metrics import by_name, score
from fleet.model.records import FailureRecord, JobRecord
from fleet.store.checkpoints import selection
from fleet.store.documents import Document
from fleet.store.jobs.history import History, stored_records
from fleet.store.objects.storage import open_storage
from fleet.system import pickles
from fleet.system.settings import absolute


class Result:
    """A run's metrics, checkpoints and outcome.

    Attributes:
        metrics: rank 0's last report, or None if it made none.
        metrics_history: rank 0's reports in order, without those that a restart superseded.
        checkpoint: the latest checkpoint, or None.
        best_checkpoints: each kept checkpoint with its metrics; by score with the best last, else by age.
        error: why the job did not succeed, or None.
        path: where the run's checkpoints are stored.
        reused_from: the id of the earlier job whose result this is, if the job added nothing to a finished run.
    """

    reused_from: str | None = None

    def __init__(self, record: JobRecord, rows: Iterable[Document]) -> None:
        self._record = record
        self.path: str = record["root"]
        self.error = _error_of(record)
        self.reused_from = record.get("result_from")
        self.metrics_history: list[dict[str, Any]] = [
            row["metrics"]
            for row in metric_rows.listed(metric_rows.only_rank(rows, 0))
            if row["kind"] == "report" and not row["superseded"]
        ]
        kept = kept_checkpoints(self.path, record)
        self.checkpoint: Checkpoint | None = kept[-1][0] if kept else None
        # A run that had already reached its end resumes, finds nothing to do, and reports nothing.
        last = self.metrics_history or [metrics for _, metrics in kept]
        self.metrics: dict[str, Any] | None = last[-1] if last else None
        spec = record["spec"] or {}
        self.best_checkpoints = selection.ranked(
            kept, spec.get("checkpoint_score"), spec.get("checkpoint_order", "max")
        )

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        """Read a run from its `path`, with no fleet running. Of several jobs in one run, the latest."""
        root = absolute(path)
        parent, _, leaf = root.rpartition("/jobs/")
        home, history = root, History(None, functools.partial(open_storage, root))
        records = history.records()
        if not records and leaf and "/" not in leaf:
            home, history = parent, History(None, functools.partial(open_storage, parent))
            records = stored_records(open_storage(home), [leaf])
        if not records:
            raise JobNotFoundError(f"there is no run at {root}; pass a Result's path, or STORAGE_PATH/NAME")
        record = cast(JobRecord, {**records[-1], "root": root, "home": home})
        return cls(record, history.rows(record["id"], "results"))

    @functools.cached_property
    def return_value(self) -> Any:
        """What rank 0's training function returned."""
        record = self._record
        if record["outcome"] != "succeeded":
            return None
        key = layout.return_value(record["id"], record["attempts"][-1]["number"])
        try:
            return pickles.loads(open_storage(record["home"]).get(key))
        except MissingObjectError:
            return None

    @property
    def metrics_dataframe(self) -> Any:
        """`metrics_history` as a pandas DataFrame, nested keys joined by `/`. Needs pandas."""
        import pandas

        return pandas.DataFrame(map(by_name, self.metrics_history))

    def get_best_checkpoint(self, metric: str, mode: Literal["min", "max"]) -> Checkpoint:
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {mode!r}")
        scored = [item for item in self.best_checkpoints if score(item[1], metric) is not None]
        if not scored:
            names = sorted({name for _, metrics in self.best_checkpoints for name in by_name(metrics)})
            raise RuntimeError(f"no checkpoint has a number for {metric!r}; their metrics are {names}")
        return selection.ranked(scored, metric, mode)[-1][0]

    def __repr__(self) -> str:
        reused = f", reused_from={self.reused_from!r}" if self.reused_from else ""
        shown = f"metrics={self.metrics}, checkpoint={self.checkpoint}, error={self.error!r}, path={self.path!r}"
        return f"Result({shown}{reused})"


def kept_checkpoints(root: str, record: JobRecord | None = None) -> list[tuple[Checkpoint, dict[str, Any]]]:
    return [(Checkpoint(m["path"]), m["metrics"]) for m in selection.read(record or {}, [root])[0]]


def _error_of(record: JobRecord) -> TrainingFailedError | None:
    if record["outcome"] == "cancelled":
        return TrainingFailedError(f"job {record['id']} was cancelled")
    if record["error"] is None:
        return None
    return training_error(record["error"], record["attempts"][-1]["failures"] if record["attempts"] else [])


def training_error(cause: FailureRecord, failures: list[FailureRecord]) -> TrainingFailedError:
    if cause["kind"] != "process":
        return ControllerError(exception_of(cause), describe(cause))
    return WorkerGroupError(describe(cause), exceptions_of(failures))


def describe(failure: FailureRecord, *, traceback: bool = True) -> str:
    who = " on ".join(filter(None, (None if failure["rank"] is None else f"rank {failure['rank']}", failure["node"])))
    if failure["traceback"] and traceback:
        return f"{who} failed with {failure['type']}:\n{failure['traceback']}" + (
            "" if failure["message"][:200] in failure["traceback"] else f"\n{failure['message']}"
        )
    return f"{who or 'the job'} failed with {failure['type']}: {failure['message']}"


def exceptions_of(failures: Iterable[FailureRecord]) -> dict[int, BaseException]:
    return {failure["rank"]: exception_of(failure) for failure in failures if failure["rank"] is not None}


def exception_of(failure: FailureRecord) -> BaseException:
    """The rank's own exception where it can be rebuilt here, and otherwise one with its text."""
    try:
        error: BaseException = pickles.loads(base64.b64decode(failure["pickled"] or ""))
    except Exception:
        error = RuntimeError(f"{failure['type']}: {failure['message']}")
    return error
