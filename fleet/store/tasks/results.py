"""Builds the result of a job's Celery task. It is stored before anyone is told, so every repeat tells the same."""

import itertools
import json
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

from fleet.model import layout, limits
from fleet.model.errors import FleetError
from fleet.model.failures import Failure
from fleet.model.jobs import Outcome
from fleet.model.records import JobRecord
from fleet.store import documents
from fleet.store.checkpoints import manifests, selection
from fleet.store.documents import Document
from fleet.store.feeds import segments
from fleet.store.feeds.trials import Trials
from fleet.store.jobs.history import History, is_sweep, runs_of
from fleet.store.jobs.outputs import Outputs
from fleet.store.objects.storage import Storage, open_storage

_ENTRIES_SEARCHED = 512
"""Each node adds entries of its own to a job's results, so rank 0's last report may be some way from the end."""


@dataclass(frozen=True)
class Ending:
    state: Outcome
    reason: str = ""
    error: Failure | None = None
    value: Document | None = None
    """What `AsyncResult.get()` returns, if the job succeeded."""


def stored(storage: Storage, job_id: str) -> Ending | None:
    if (found := documents.read_if_intact(storage, layout.task_result(job_id))) is None:
        return None
    return Ending(found["state"], found["reason"], found["error"] and Failure(**found["error"]), found["value"])


def of(redis: Any, storage: Storage, record: Document) -> Ending:
    """The ending of a finished job. Only one that has succeeded needs its own storage for this."""
    if ending := stored(storage, record["id"]):
        return ending
    error = record["error"] and replace(Failure(**record["error"]), pickled=None)
    value = _value(redis, storage, record) if record["state"] == "succeeded" else None
    ending = Ending(record["state"], record["reason"], error, value)
    storage.put(layout.task_result(record["id"]), json.dumps({"version": 1, **asdict(ending)}).encode())
    return ending


def latest_report(redis: Any, job_id: str, after: int = 0) -> tuple[Document | None, int]:
    """Rank 0's last report among the entries after this one that Redis has, and the number of the newest entry."""
    newest = after
    entries = segments.recent(redis, job_id, "results", None)
    for number, data in itertools.islice(entries, _ENTRIES_SEARCHED):
        if number <= after:
            break
        newest = max(newest, number)
        for row in reversed(json.loads(data) if b'"result"' in data else segments.rows_of(data, 0)):
            if row["kind"] == "result" or (row["kind"] == "report" and row["rank"] == 0):
                return row, newest
    return None, newest


def _value(redis: Any, storage: Storage, record: Document) -> Document:
    if record["home"] != storage.url:
        manifests.require_mounted(record.get("anchor"))
    if is_sweep(record):
        return _sweep_value(redis, record)
    kept = selection.read(record, [record["root"]])
    history = History(redis, lambda: storage)
    report = latest_report(redis, record["id"])[0] or history.summary(record["id"], "results")["last"]
    # A restart may have gone back to before the last report, and then had nothing left to report.
    if report and record["attempts"] and report["attempt"] != record["attempts"][-1]["number"]:
        report = None
    metrics = (report or selection.choose(record, kept, "latest") or {}).get("metrics")
    return _described(record, record["id"], metrics, kept)


def _sweep_value(redis: Any, record: Document) -> Document:
    """Describe the best trial. A sweep has none unless a trial has reported its metric."""
    trials, history = Trials(cast(JobRecord, record)), History(redis, lambda: open_storage(record["home"]))
    for run in runs_of(record):
        trials.add(history.rows(run, "results"))
    if not ((best := trials.best()) and best.path):
        return {**_described(record, None, None, []), "config": None, "trial": None}
    kept = selection.read(record, [best.path])
    return {**_described(record, best.job, best.last, kept), "config": best.config, "trial": best.job}


def _described(record: Document, writer: str | None, metrics: Document | None, kept: list[list[Document]]) -> Document:
    """`writer` is the job whose outputs the result lists."""
    latest, best = selection.choose(record, kept, "latest"), _best(record, kept)
    outputs = Outputs(open_storage(record["home"]), writer).urls() if writer else {}
    value = {
        "id": record["id"],
        "state": record["state"],
        "metrics": metrics,
        "checkpoint": latest and latest["path"],
        "best_checkpoint": best and best["path"],
        "outputs": dict(itertools.islice(outputs.items(), limits.RESULT_OUTPUTS)),
        "path": record["root"],
    }
    omitted = len(outputs) - limits.RESULT_OUTPUTS
    return {**value, "outputs_omitted": omitted} if omitted > 0 else value


def _best(record: Document, kept: list[list[Document]]) -> Document | None:
    try:
        return selection.choose(record, kept, "best")
    except FleetError:  # The job ranks no checkpoints.
        return None
