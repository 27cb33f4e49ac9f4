"""Releases or fails a job when a job that it names in `after` ends."""

from fleet.core import changes, index
from fleet.model.commands import Decision
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.state import State


def record_ending(state: State, out: Decision, job: Job, other: str, ending: str) -> None:
    if other not in job.awaiting or job.outcome:
        return
    job.awaiting = [each for each in job.awaiting if each != other]
    if ending == "succeeded":
        changes.log(out, job, f"job {other}, which it comes after, has succeeded")
    else:
        ending = "was cancelled" if ending == "cancelled" else ending
        job.outcome = "failed"
        job.error = Failure("setup", "DependencyFailed", f"it comes after job {other}, which {ending}")
    changes.mark_dirty(state, out, job)


def notify_dependents(state: State, out: Decision, finished: Job) -> None:
    for entry in list(index.of(state).dependents.get(finished.id, {}).values()):
        record_ending(state, out, entry.job, finished.id, finished.state)
