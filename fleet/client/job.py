"""A handle on a job. Any process can get one from the job's id."""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fleet.client import connection as connections
from fleet.client import pages, traces, views
from fleet.client.checkpoint import Checkpoint
from fleet.client.checkpoint_selection import choose
from fleet.client.connection import Connection
from fleet.client.follow import follow
from fleet.client.result import Result
from fleet.client.trials import Table
from fleet.model import layout
from fleet.model.errors import FleetError, SpecError
from fleet.profiling import analysis
from fleet.store.checkpoints import selection
from fleet.store.documents import Document
from fleet.store.feeds import summaries
from fleet.store.jobs import outputs
from fleet.store.jobs.history import FINISHED, is_sweep
from fleet.store.objects.storage import open_storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import keys
from fleet.system import terminal

if TYPE_CHECKING:
    from fleet.store.jobs.requests import Request

_ARCHIVE_WAIT_S = 10.0


class Job:
    def __init__(self, job_id: str, connection: Connection) -> None:
        self.id = job_id
        self._connection = connection

    def status(self) -> dict[str, Any]:
        """What `fleet status --json` prints."""
        record = self._record()
        sweep = self._table(record).summary() if is_sweep(record) else None
        return views.as_it_stands({**views.status(record), "sweep": sweep}, self._connection.stopped)

    def wait(self, timeout: float | None = None) -> str:
        """Wait for the job to end, and return its state. Raises TimeoutError, leaving the job running."""
        for update in follow(self._connection, self.id, timeout_s=timeout):
            state: str = update.record["state"]
        return state

    def result(self, timeout: float | None = None, *, raise_on_error: bool = True) -> Result:
        """Wait for the job to end. Raises `TrainingFailedError` unless it succeeded or `raise_on_error` is off."""
        self._wait_until_stored(timeout)
        with self._connection.history() as history:
            if is_sweep(record := history.record(self.id)):
                raise FleetError(f"job {self.id} is a sweep; Tuner.restore({self.id!r}).get_results() has its results")
            result = Result(record, history.rows(self.id, "results"))
        if result.error and raise_on_error:
            raise result.error
        return result

    def cancel(self) -> None:
        """Stop the job for good. Returns at once; `wait` sees it end."""
        self._request("cancel")

    def pause(self) -> None:
        """Stop the job's ranks and free their resources, until `resume`."""
        self._request("pause")

    def resume(self) -> None:
        """Queue a paused job again. It starts from its latest checkpoint."""
        self._request("resume")

    def set_priority(self, priority: int) -> None:
        """Higher starts first, and may preempt lower. A sweep's goes for its trials too."""
        from fleet.model.events import Prioritized
        from fleet.model.spec import parse_spec

        priority = parse_spec({"command": ["-"], "priority": priority}).priority
        if (state := self._record()["state"]) in FINISHED:
            raise FleetError(f"cannot change the priority of job {self.id}: it has ended ({state})")
        self._send(Prioritized(self.id, priority), "change the priority of")

    def why(self) -> dict[str, Any]:
        """What it waits for and behind whom, and every decision about it, as `fleet why --json` prints them."""
        from fleet.client import queue

        with self._connection.using(start=False) as redis, self._connection.history() as history:
            found = queue.why(redis, history, self.id)
        return views.as_it_stands(found, self._connection.stopped)

    def logs(self, rank: int | None = None, follow: bool = False, *, tail: int | None = None) -> Iterator[str]:
        """The log's lines, tagged with their ranks. `tail` starts that many from the end, and `follow` goes on.

        With `follow`, it ends when the job does.
        """
        if tail is not None and tail < 0:
            raise SpecError(f"tail should be 0 or more (got {tail})")
        for row in self._log_rows(follow, rank, tail):
            if rank is None or row.get("rank") == rank:
                yield from (f"{terminal.tag(row)} {terminal.plain(line)}" for line in row["lines"])

    def metrics(self) -> list[dict[str, Any]]:
        """Every rank's reports and logs, as `fleet metrics --json` prints them."""
        with self._connection.history() as history:
            return views.metrics(history.rows(self.id, "results"))

    def checkpoints(self) -> list[dict[str, Any]]:
        """The job's committed checkpoints, oldest first, as `fleet checkpoints --json` prints them; or each trial's."""
        runs = selection.read(self._record(), self._roots())
        return [views.checkpoint(manifest) for run in runs for manifest in run]

    def checkpoint(self, which: str = "latest") -> Checkpoint:
        """The "latest" or the "best" checkpoint, or the one with this id. Of a sweep, among all of its trials'."""
        if chosen := choose(self._record(), self._roots(), which):
            return chosen
        raise FleetError(f"job {self.id} has no checkpoints")

    def trials(self) -> list[dict[str, Any]]:
        """A sweep's trials, as `fleet trials --json` prints them. Any other job is its own only trial."""
        return [trial.view() for trial in self._table(self._record()).trials.values()]

    def profile(self, *, rank: int | None = None, attempt: int | None = None) -> dict[str, Any]:
        """What each rank used and where its time went, as `fleet profile --json` prints it. Of the latest attempt."""
        if is_sweep(record := self._record()) and rank is None and attempt is None:
            jobs = [trial.job for trial in self._table(record).trials.values() if trial.job]
            return {**analysis.view(record, None, ()), "trials": jobs}
        self._check_has_rank(record, rank)
        chosen = analysis.choose_attempt(record, attempt)
        with self._connection.history() as history:
            summary = history.summary(self.id, "results")
            whole = chosen is None or summaries.has_all_usage(summary, chosen["number"])
            totals = summary["usage"] if whole else history.rows(self.id, "results")
            rows = itertools.chain(history.rows(self.id, "profile"), totals)
            return analysis.view(record, chosen, rows, rank)

    def trace(
        self,
        steps: int,
        path: str | os.PathLike[str] = "traces",
        *,
        rank: int | None = None,
        timeout: float | None = 60,
    ) -> list[str]:
        """Run torch.profiler over a running job's next steps, and copy each rank's trace to `path`. Returns the files.

        After a TimeoutError the request stands, and `traces` fetches what comes of it.
        """
        traces.check_steps(steps)
        self._check_has_rank(record := self._record(), rank)
        return traces.fetch(record, traces.take(self._connection, record, steps, rank, timeout), path)

    def traces(self, path: str | os.PathLike[str], *, rank: int | None = None, attempt: int | None = None) -> list[str]:
        """Copy the job's stored traces to `path`, by default those of every attempt. Returns the files."""
        self._check_has_rank(record := self._record(), rank)
        analysis.choose_attempt(record, attempt)
        with self._connection.history() as history:
            rows = [row for row in history.rows(self.id, "profile") if row["kind"] == "trace"]
        wanted = [row for row in rows if rank in (None, row["rank"]) and attempt in (None, row["attempt"])]
        return traces.fetch(record, wanted, path)

    def download(self, path: str | os.PathLike[str], checkpoint: str = "latest") -> list[str]:
        """Copy a checkpoint to `path`/checkpoint and the outputs to `path`/outputs. Returns those that it made.

        `checkpoint` is "latest", "best" or a checkpoint's id. Each trial of a sweep has a folder in outputs.
        """
        record, target, made = self._record(), Path(path), []
        if chosen := choose(record, self._roots(), checkpoint):
            made.append(chosen.to_directory(target / "checkpoint"))
        home, folder = open_storage(record["home"]), (target / "outputs").absolute()
        folders = outputs.Outputs(home, self.id).download(folder)
        if is_sweep(record):
            jobs = [trial.job for trial in self._table(record).trials.values() if trial.job]
            if any(in_parallel(lambda job: outputs.Outputs(home, job).download(folder / layout.segment(job)), jobs)):
                folders = [folder]
        return made + list(map(str, folders))

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return get_job, (self.id,)

    def _record(self) -> Document:
        with self._connection.history() as history:
            return history.record(self.id)

    def _check_has_rank(self, record: Document, rank: int | None) -> None:
        if is_sweep(record):
            raise SpecError(f"job {self.id} is a sweep, and has no ranks; `fleet profile {self.id}` lists its trials")
        analysis.check_rank(record, rank)

    def _wait_until_stored(self, timeout: float | None) -> None:
        """So that reading the job from its path gives the same at once, whatever then happens to the fleet."""
        self.wait(timeout)
        with self._connection.using(start=False) as redis:
            deadline = time.monotonic() + _ARCHIVE_WAIT_S
            while redis and redis.hexists(keys.UNARCHIVED, self.id) and time.monotonic() < deadline:
                time.sleep(0.005)

    def _table(self, record: Document) -> Table:
        if not is_sweep(record):
            with self._connection.history() as history:
                return Table.of_one(record, history.summary(self.id, "results")["last"])
        with self._connection.using(start=False) as redis:
            return Table.read(redis, record)

    def _roots(self) -> list[str]:
        """Where the job's checkpoints are, or its trials'."""
        if not is_sweep(record := self._record()):
            return [record["root"]]
        return [trial.path for trial in self._table(record).trials.values() if trial.path]

    def _log_rows(self, following: bool, rank: int | None, tail: int | None) -> Iterator[Document]:
        reached = 0
        if tail is not None:
            with self._connection.history() as history:
                rows, reached = pages.tail(history, self.id, rank, tail)
            yield from rows
        if following:
            for update in follow(self._connection, self.id, ["log"], after=reached):
                yield from update.rows.get("log", [])
        elif tail is None:
            with self._connection.history() as history:
                yield from history.rows(self.id, "log")

    def _request(self, action: Literal["cancel", "pause", "resume"]) -> None:
        from fleet.model.events import Requested

        state = self._record()["state"]
        if state in FINISHED:
            if action != "cancel":
                raise FleetError(f"cannot {action} job {self.id}: it has ended ({state})")
            return
        self._send(Requested(self.id, action), action)

    def _send(self, request: "Request", action: str) -> None:
        from fleet.client import administration
        from fleet.store.jobs import requests

        with self._connection.using() as redis:
            if not redis.exists(keys.record(self.id)):  # The coordinator would drop the request.
                raise FleetError(f"cannot {action} job {self.id}: Redis has lost it; run `fleet recover` first")
            trouble = requests.make(redis, self._connection.storage, request)
        administration.warn_if_unstored(f"{action} job {self.id}", trouble)


def get_job(job_id: str) -> Job:
    """A handle on the job with this id or, failing that, the newest recent job with this name."""
    connection = connections.current()
    with connection.history() as history:
        return Job(history.find(job_id), connection)
