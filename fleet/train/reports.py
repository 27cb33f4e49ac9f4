"""Reading back what a running job has reported."""

import collections
import functools
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fleet.client.checkpoint import Checkpoint
from fleet.client.result import kept_checkpoints
from fleet.store.documents import Document
from fleet.train.callbacks import CallersCallback
from fleet.train.functions import session_or_warn

if TYPE_CHECKING:
    from fleet.client.job import Job

_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.02, 2.0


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


def relay(job: "Job", hooks: Sequence[CallersCallback]) -> None:
    """Give the hooks each of rank 0's reports, after its checkpoint is committed, until the job ends."""
    from fleet.client.display import console
    from fleet.client.follow import follow

    console.say(f"training runs as job {job.id}; `fleet logs {job.id}` shows its output")
    reports = _Reports()
    try:
        for update in follow(job._backend, job.id, ["results"]):
            for row in update.rows.get("results", []):
                for metrics, path in reports.add(row):
                    for hook in hooks:
                        hook.after_result(metrics, Checkpoint(path) if path else None)
    except BaseException:  # A sweep stops its trial with SystemExit.
        job.cancel()
        raise


class _Reports:
    def __init__(self) -> None:
        self._waiting: collections.deque[Document] = collections.deque()
        self._latest = 0, 0
        self._expected: set[tuple[int, int]] = set()
        self._paths: dict[tuple[int, int], str | None] = {}

    def add(self, row: Document) -> list[tuple[dict[str, Any], str | None]]:
        """The reports that this row has made ready, each with its checkpoint's path."""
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
            ready.append((self._waiting.popleft()["metrics"], self._paths.pop(key, None)))
        return ready


def _key(row: Document) -> tuple[int, int]:
    return row["attempt"], row["index"]
