"""Runs one of the check's jobs, and removes those that nobody needs to look at."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fleet.admin.gc import requests
from fleet.admin.resume_check.history import Attempt, History
from fleet.client import connection
from fleet.client.backend import PackedJob
from fleet.client.display import console
from fleet.client.follow import Update, follow
from fleet.client.job import Job
from fleet.client.submission import submitting
from fleet.model import file_names, layout
from fleet.model.errors import FleetError
from fleet.model.records import JobRecord
from fleet.model.resume_drill import ResumeDrill
from fleet.store.checkpoints import folder_details, selection
from fleet.store.documents import Document
from fleet.store.objects.storage import open_storage

_WAIT_SHOWN_AFTER_S = 3.0
_PROGRESS_EVERY_S = 30.0


@dataclass(frozen=True)
class Run:
    record: JobRecord
    history: History
    checkpoint: Document | None
    """The manifest of its last checkpoint."""

    @property
    def id(self) -> str:
        return self.record["id"]

    @property
    def has_finished(self) -> bool:
        return self.record["state"] == "succeeded" or self.history.stopped_at is not None

    @property
    def faulty_attempt(self) -> Attempt | None:
        """The first attempt that ended in a way that the check did not cause, and that is not the job's end."""
        attempts = self.history.attempts
        return next((each for each in attempts[: -1 if self.has_finished else None] if not each.killed_at), None)

    def has_saved_since_resuming(self) -> bool:
        """A folder's snapshot may be new only in its logs, so its files' times decide."""
        if not self.checkpoint or self.checkpoint["attempt"] == 1:
            return False
        if not layout.is_snapshot(self.checkpoint["id"]):
            return True
        details = folder_details.Details.parse(open_storage(self.checkpoint["path"]).get(folder_details.FILE))
        names = details.times.keys() - details.folders
        saved = (name for name in names if not (file_names.is_log_or_metrics(name) or file_names.is_settings(name)))
        return any(details.times[name] / 1e9 > self.history.attempts[0].killed_at_time for name in saved)

    def was_read(self, attempt: Attempt) -> bool:
        """Whether a rank was seen to read the checkpoint that the attempt was offered."""
        return any(each["resumed"] for each in self.record["attempts"] if each["number"] == attempt.number)


def run(packed: PackedJob, drill: ResumeDrill, label: str) -> Run:
    """Ctrl-C cancels the job, and is raised again."""
    # The death of each rank may be counted as a failure of its own.
    update = {"resume_drill": drill, "max_failures": len(drill.kills) * packed.spec.workers}
    job, history = Job(f"job-{os.urandom(6).hex()}", connection.current()), History()
    progress = _Progress(label, history)
    with console.cancelling(job):
        submitting.submit(replace(packed, spec=packed.spec.model_copy(update=update)), job.id)
        console.say(f"{label}: job {job.id}")
        for news in follow(job._backend, job.id, ["results"]):
            for row in news.rows.get("results", []):
                history.add(row)
                if row["kind"] == "ended" and not (row["last"] or history.attempts[-1].killed_at):
                    job.cancel()  # The check cannot use what follows a fault that it did not cause.
            progress.show(news)
    record = news.record
    return Run(record, history, selection.choose(record, selection.read(record, [record["root"]]), "latest"))


def remove(runs: Sequence[Run]) -> list[str]:
    """Remove the jobs as `fleet rm` would. Returns the ids of those that are left, as all are without the right."""
    try:
        items = requests.send(requests.Cleanup("jobs", [each.id for each in runs])) if runs else []
    except FleetError as error:
        console.say(f"the check's jobs could not be removed: {error}")
        return [each.id for each in runs]
    return [item["job"] for item in items if item["outcome"] != "removed"]


class _Progress:
    """Says why a job is waiting, and now and then how far it has got."""

    def __init__(self, label: str, history: History) -> None:
        self._label, self._history = label, history
        self._shown, self._shown_at = "", time.monotonic()

    def show(self, news: Update) -> None:
        text = news.trouble or (news.record["reason"] if news.record["state"] in ("queued", "paused") else "")
        due_s = _WAIT_SHOWN_AFTER_S if text else _PROGRESS_EVERY_S
        if not text and self._history.attempts:
            last = self._history.attempts[-1]
            steps = last.start.steps + len(last.steps[0])
            text = f"attempt {last.number}; optimizer steps: {steps}; saves: {len(self._history.saves)}"
        if text and text != self._shown and time.monotonic() - self._shown_at >= due_s:
            console.say(f"{self._label}: {text}")
            self._shown, self._shown_at = text, time.monotonic()
