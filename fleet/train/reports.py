"""Reading back what a running job has reported."""

import collections
import contextlib
import functools
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from fleet.client.checkpoint import Checkpoint
from fleet.client.result import kept_checkpoints
from fleet.model.errors import JobNotFoundError
from fleet.store.documents import Document
from fleet.train.callbacks import CallersCallback
from fleet.train.functions import session_or_warn

if TYPE_CHECKING:
    from fleet.client.job import Job

_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.02, 2.0

_relayed_jobs: set[str] = set()
"""The jobs whose reports this process has passed on."""


@dataclass(frozen=True)
class ReportedCheckpoint:
    checkpoint: Checkpoint
    metrics: dict[str, Any]


def get_all_reported_checkpoints(*, timeout_s: float | None = None) -> list[ReportedCheckpoint]:
    """The run's committed checkpoints that are still kept, oldest first, including those of earlier attempts.

    It first waits for the last checkpoint that this rank has reported. It is no barrier, so one rank may call it alone.
    """
    if (current := session_or_warn("get_all_reported_checkpoints")) is None:
        return []
    if current.simulated:
        raise RuntimeError("a Session commits no checkpoints; read them from its results")
    job = _own_job(current.link.greeting["job_id"])
    if slot := current.link.ask("last_checkpoint"):
        _, attempt, index = slot.rsplit(".", 2)
        job.wait_until_settled(int(attempt), int(index.partition("-")[0]), timeout_s)
    return [ReportedCheckpoint(*kept) for kept in kept_checkpoints(job.root)]


class _OwnJob:
    def __init__(self, job_id: str) -> None:
        from fleet.client import connection, driver_backend

        self._id, self._backend, self._persistently = job_id, connection.current(), driver_backend.persistently
        self.root = self._persistently(lambda: self._backend.get(job_id))["root"]
        self._cursor = 0
        self._settled: set[tuple[int, int]] = set()

    def wait_until_settled(self, attempt: int, index: int, timeout_s: float | None) -> None:
        """Wait until the checkpoint has been committed, or has been dropped."""
        began, wait_s = time.monotonic(), _FIRST_WAIT_S
        while (attempt, index) not in self._settled:
            entries = self._persistently(lambda: self._backend.read(self._id, "results", self._cursor))
            for number, data in entries:
                self._settled.update((r["attempt"], r["index"]) for r in json.loads(data) if r["kind"] == "checkpoint")
                self._cursor = number
            if not entries:
                if timeout_s is not None and time.monotonic() - began > timeout_s:
                    raise TimeoutError(f"the checkpoint of report {index} was not committed within {timeout_s} s")
                time.sleep(wait_s)
                wait_s = min(2 * wait_s, _LONGEST_WAIT_S)


_own_job = functools.cache(_OwnJob)


def forget_trial() -> None:
    """The process goes on to another trial, or to another attempt, which has been given no reports yet."""
    _own_job.cache_clear()
    _relayed_jobs.clear()


def relay(job: "Job", hooks: Sequence[CallersCallback]) -> None:
    """Give the hooks each of rank 0's reports, after its checkpoint is committed, until the job ends."""
    from fleet.client.display import console
    from fleet.client.follow import follow

    console.say(f"training runs as job {job.id}; `fleet logs {job.id}` shows its output")
    reports, is_first = _Reports(), True
    _relayed_jobs.add(job.id)
    try:
        for update in follow(job._backend, job.id, ["results"]):
            for row in update.rows.get("results", []):
                if row["kind"] == "started" and is_first:
                    is_first, wanting = False, [hook for hook in hooks if hook.wants_earlier_results()]
                    for report in _leading_to(job, row["resume_from"], update.record["home"]) if wanting else ():
                        report.give_to(wanting)
                for report in reports.add(row):
                    report.give_to(hooks)
    except BaseException:  # A sweep stops its trial with SystemExit.
        job.cancel()
        raise


class _Report(NamedTuple):
    key: tuple[int, int]
    metrics: dict[str, Any]
    path: str | None

    def give_to(self, hooks: Sequence[CallersCallback]) -> None:
        for hook in hooks:
            hook.after_result(self.metrics, Checkpoint(self.path) if self.path else None)


def _leading_to(job: "Job", checkpoint: Document | None, home: str) -> Iterator[_Report]:
    """The reports of the run's earlier jobs, up to the one that made this checkpoint."""
    from fleet.client.follow import read_rows

    lineage: list[Document] = []
    with contextlib.suppress(JobNotFoundError):  # Its record may have been removed.
        while checkpoint and checkpoint["job_id"] not in {*_relayed_jobs, *(each["job_id"] for each in lineage)}:
            rows = read_rows(job._backend, checkpoint["job_id"], "results", home)
            start = next((row for row in rows if row["kind"] == "started"), None)
            lineage.append(checkpoint)
            checkpoint = start and start["resume_from"]
    for last in reversed(lineage):
        reports = _Reports()
        _relayed_jobs.add(last["job_id"])
        for row in read_rows(job._backend, last["job_id"], "results", home):
            yield from (report for report in reports.add(row) if report.key <= _key(last))


class _Reports:
    def __init__(self) -> None:
        self._waiting: collections.deque[Document] = collections.deque()
        self._latest = 0, 0
        self._expected: set[tuple[int, int]] = set()
        self._paths: dict[tuple[int, int], str | None] = {}

    def add(self, row: Document) -> list[_Report]:
        """The reports that this row has made ready."""
        if row["kind"] == "checkpoint":
            self._paths[_key(row)] = self._paths.get(_key(row)) or row["path"]
        elif row["kind"] == "report" and _key(row) > self._latest:
            if row["rank"] == 0:
                self._waiting.append(row)
                self._latest = _key(row)
            if "checkpoint" in row:
                self._expected.add(_key(row))
        ready = []
        while self._waiting:
            key = _key(self._waiting[0])
            if key in self._expected and key not in self._paths and row["kind"] != "ended":
                break
            self._expected.discard(key)
            ready.append(_Report(key, self._waiting.popleft()["metrics"], self._paths.pop(key, None)))
        return ready


def _key(row: Document) -> tuple[int, int]:
    return row["attempt"], row["index"]
