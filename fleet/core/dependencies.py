"""Jobs that come after others."""

from fleet.core import changes, index
from fleet.model.commands import Decision
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.state import State


def hear(state: State, out: Decision, job: Job, other: str, ending: str) -> None:
    if other not in job.awaiting or job.outcome:
        return
    job.awaiting = [each for each in job.awaiting if each != other]
    if ending == "succeeded":
        changes.note(out, job, f"job {other}, which it comes after, has succeeded")
    else:
        ending = "was cancelled" if ending == "cancelled" else ending
        job.outcome, job.error = (
            "failed",
            Failure("setup", "DependencyFailed", f"it comes after job {other}, which {ending}"),
        )
    changes.touch(state, out, job)


def announce(state: State, out: Decision, finished: Job) -> None:
    for entry in list(index.of(state).dependents.get(finished.id, {}).values()):
        hear(state, out, entry.job, finished.id, finished.state)
