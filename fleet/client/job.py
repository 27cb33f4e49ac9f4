"""A handle on a job. Any process can get one from the job's id."""

import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from fleet.client import connection, log_lines, metric_rows, traces, views
from fleet.client.backend import Backend
from fleet.client.checkpoint import Checkpoint
from fleet.client.follow import follow, read_rows
from fleet.client.result import Result
from fleet.client.trials import TrialTable
from fleet.model import layout
from fleet.model.errors import FleetError, SpecError
from fleet.model.records import JobRecord
from fleet.profiling import analysis
from fleet.store.checkpoints import selection
from fleet.store.documents import Document
from fleet.store.feeds import summaries
from fleet.store.jobs import outputs
from fleet.store.jobs.history import FINISHED, is_sweep
from fleet.store.objects.storage import open_storage
from fleet.store.objects.transfers import in_parallel
from fleet.system import terminal


class Job:
    def __init__(self, job_id: str, backend: Backend) -> None:
        self.id = job_id
        self._backend = backend

    def status(self) -> dict[str, Any]:
        """What `fleet status --json` prints."""
        record = self._record()
        sweep = self._table(record).summary() if is_sweep(record) else None
        return views.mark_if_stopped({**views.status(record), "sweep": sweep}, self._backend.info().stopped)

    def wait(self, timeout: float | None = None) -> str:
        """Wait for the job to end, and return its state. Raises TimeoutError, leaving the job running."""
        for update in follow(self._backend, self.id, timeout_s=timeout):
            state: str = update.record["state"]
        return state

    def result(self, timeout: float | None = None, *, raise_on_error: bool = True) -> Result:
        """Wait for the job to end. Raises `TrainingFailedError` unless it succeeded or `raise_on_error` is off."""
        self._wait_until_stored(timeout)
        if is_sweep(record := self._record()):
            raise FleetError(f"job {self.id} is a sweep; Tuner.restore({self.id!r}).get_results() has its results")
        result = Result(record, self._rows("results"))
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
        trouble = self._backend.request(Prioritized(self.id, priority))
        warn_if_unstored(f"change the priority of job {self.id}", trouble)

    def why(self) -> dict[str, Any]:
        """What the job waits for, which jobs are ahead, and every decision so far, as `fleet why --json` prints."""
        return views.mark_if_stopped(self._backend.why(self.id), self._backend.info().stopped)

    def logs(
        self,
        rank: int | None = None,
        follow: bool = False,
        *,
        tail: int | None = None,
        grep: str | None = None,
        timestamps: bool = False,
    ) -> Iterator[str]:
        """The log's lines, tagged with their ranks. `tail` starts that many from the end, and `follow` goes on.

        With `follow`, it ends when the job does. `grep` keeps only the lines that have this text, and `tail` then
        counts those. `timestamps` begins each line with its time.
        """
        if tail is not None and tail < 0:
            raise SpecError(f"tail should be 0 or more (got {tail})")
        view = log_lines.LogView(rank, grep or "", timestamps)
        yield from log_lines.read(self._backend, self.id, view, following=follow, tail=tail)

    def diff(self) -> bytes:
        """The changes that were uncommitted when the job was submitted, as a patch for `git apply`."""
        return self._backend.patch(self.id)

    def metrics(self) -> list[dict[str, Any]]:
        """Every rank's reports and logs, as `fleet metrics --json` prints them."""
        return metric_rows.listed(self._rows("results"))

    def checkpoints(self) -> list[dict[str, Any]]:
        """The job's committed checkpoints, oldest first, as `fleet checkpoints --json` prints them; or each trial's."""
        return [views.checkpoint(manifest) for run in self._manifests(self._record()) for manifest in run]

    def checkpoint(self, which: str = "latest") -> Checkpoint:
        """The "latest" or the "best" checkpoint, or the one with this id. Of a sweep, among all of its trials'."""
        if chosen := self._choose(self._record(), which):
            return chosen
        raise FleetError(f"job {self.id} has no checkpoints")

    def trials(self) -> list[dict[str, Any]]:
        """A sweep's trials, as `fleet trials --json` prints them. Any other job is its own only trial."""
        return [trial.view() for trial in self._table(self._record()).trials.values()]

    def profile(self, *, rank: int | None = None, attempt: int | None = None) -> dict[str, Any]:
        """What each rank used and where its time went, as `fleet profile --json` prints it. Of the latest attempt."""
        if is_sweep(record := self._record()) and rank is None and attempt is None:
            return {**analysis.view(record, None, ()), "trials": self._table(record).jobs()}
        self._check_has_rank(record, rank)
        chosen = analysis.choose_attempt(record, attempt)
        summary = self._backend.results_summary(self.id)
        whole = chosen is None or summaries.has_all_usage(dict(summary), chosen["number"])
        totals = summary["usage"] if whole else self._rows("results")
        return analysis.view(record, chosen, itertools.chain(self._rows("profile"), totals), rank)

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
        self._check_has_rank(record := self._record(), rank)
        return traces.fetch(record, traces.take(self._backend, record, steps, rank, timeout), path)

    def traces(self, path: str | os.PathLike[str], *, rank: int | None = None, attempt: int | None = None) -> list[str]:
        """Copy the job's stored traces to `path`, by default those of every attempt. Returns the files."""
        self._check_has_rank(record := self._record(), rank)
        analysis.choose_attempt(record, attempt)
        rows = [row for row in self._rows("profile") if row["kind"] == "trace"]
        wanted = [row for row in rows if rank in (None, row["rank"]) and attempt in (None, row["attempt"])]
        return traces.fetch(record, wanted, path)

    def download(self, path: str | os.PathLike[str], checkpoint: str = "latest") -> list[str]:
        """Copy a checkpoint to `path`/checkpoint and the outputs to `path`/outputs. Returns those that it made.

        `checkpoint` is "latest", "best" or a checkpoint's id. Each trial of a sweep has a folder in outputs.
        """
        record, target, made = self._record(), Path(path), []
        if chosen := self._choose(record, checkpoint):
            made.append(chosen.to_directory(target / "checkpoint"))
        home, folder = open_storage(record["home"]), (target / "outputs").absolute()
        folders = outputs.Outputs(home, self.id).download(folder)
        if is_sweep(record):
            jobs = self._table(record).jobs()
            if any(in_parallel(lambda job: outputs.Outputs(home, job).download(folder / layout.segment(job)), jobs)):
                folders = [folder]
        return made + list(map(str, folders))

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return get_job, (self.id,)

    def _record(self) -> JobRecord:
        return self._backend.get(self.id)

    def _rows(self, feed: layout.Feed) -> Iterator[Document]:
        return read_rows(self._backend, self.id, feed)

    def _check_has_rank(self, record: JobRecord, rank: int | None) -> None:
        if is_sweep(record):
            raise SpecError(f"job {self.id} is a sweep, and has no ranks; `fleet profile {self.id}` lists its trials")
        analysis.check_rank(record, rank)

    def _wait_until_stored(self, timeout: float | None) -> None:
        """Wait until storage has the whole job, so that `Result.from_path` agrees even if the fleet is then lost."""
        self.wait(timeout)
        self._backend.wait_until_stored(self.id)

    def _table(self, record: JobRecord) -> TrialTable:
        if is_sweep(record):
            return TrialTable.read(self._backend, record)
        return TrialTable.of_one(record, self._backend.results_summary(self.id)["last"])

    def _manifests(self, record: JobRecord) -> list[list[Document]]:
        """One list for the job's checkpoints, or one for each trial's."""
        roots = [record["root"]]
        if is_sweep(record):
            roots = [trial.path for trial in self._table(record).trials.values() if trial.path]
        return selection.read(record, roots)

    def _choose(self, record: JobRecord, which: str) -> Checkpoint | None:
        chosen = selection.choose(record, self._manifests(record), which)
        return Checkpoint(chosen["path"]) if chosen else None

    def _request(self, action: Literal["cancel", "pause", "resume"]) -> None:
        from fleet.model.events import Requested

        state = self._record()["state"]
        if state in FINISHED:
            if action != "cancel":
                raise FleetError(f"cannot {action} job {self.id}: it has ended ({state})")
            return
        warn_if_unstored(f"{action} job {self.id}", self._backend.request(Requested(self.id, action)))


def get_job(job_id: str) -> Job:
    """A handle on the job with this id or, failing that, the newest recent job with this name."""
    backend = connection.current()
    return Job(backend.find(job_id), backend)


def warn_if_unstored(action: str, trouble: str | None) -> None:
    if trouble:
        warning = (
            f"warning: the request to {action} takes effect, but is not yet durable: {trouble}. The coordinator stores "
            "it when storage is back; if Redis loses data before then, repeat it"
        )
        print(terminal.plain(warning), file=sys.stderr)
