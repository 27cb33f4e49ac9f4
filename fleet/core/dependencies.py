"""Holds a job back until its predecessors have ended and its time has come, or ends it if that cannot happen."""

from datetime import UTC, datetime

from fleet.core import changes, index, wording
from fleet.model.commands import Decision
from fleet.model.events import StartChosen
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.state import State

_ENDINGS = {"succeeded": "has succeeded", "failed": "has failed", "cancelled": "was cancelled"}


def record_ending(state: State, out: Decision, job: Job, other: str, ending: str) -> None:
    """`ending` is the other job's last state, or says why its record cannot be read."""
    if other not in job.awaiting or job.outcome:
        return
    spec = job.wanted
    job.awaiting = [each for each in job.awaiting if each != other]
    if other in spec.after_failure and ending == "failed":
        job.awaiting = [each for each in job.awaiting if each not in spec.after_failure]
    elif other in spec.after_failure and ending in _ENDINGS:
        if set(spec.after_failure).isdisjoint(job.awaiting):
            _cancel(out, job, f"not needed, since {wording.listed(spec.after_failure)} did not fail")
    elif ending != "succeeded" and other not in spec.after_any:
        ending = "was cancelled" if ending == "cancelled" else ending
        job.outcome = "failed"
        job.error = Failure("setup", "DependencyFailed", f"it comes after job {other}, which {ending}")
    if not job.outcome:
        changes.log(out, job, f"job {other}, which it comes after, {_ENDINGS.get(ending, ending)}")
    changes.mark_dirty(state, out, job)


def notify_dependents(state: State, out: Decision, finished: Job) -> None:
    for entry in list(index.of(state).dependents.get(finished.id, {}).values()):
        record_ending(state, out, entry.job, finished.id, finished.state)


def record_start(state: State, out: Decision, job: Job, event: StartChosen) -> None:
    if not job.choosing_start or job.awaiting or job.outcome:
        return
    if event.path is None:
        job.outcome, job.error = "failed", Failure("setup", "SpecError", event.error)
        return
    job.spec, job.choosing_start = job.wanted.model_copy(update={"start_from": event.path}), False
    changes.log(out, job, f"it starts from {event.path}")
    changes.reindex(state, out, job)  # Retention must know of this before it reads the next event.


def deadlines(job: Job) -> tuple[float | None, float | None]:
    """When the job's task is due, and when it expires. Neither matters once the job has started."""
    if job.task is None or job.attempts or job.drivers or job.attempts_seen:
        return None, None
    return job.task.eta, job.task.expires


def check_times(out: Decision, job: Job) -> None:
    eta, expires = deadlines(job)
    job.early = eta is not None and out.now < eta
    # An unchecked job may have started already, in writes that Redis has lost.
    if expires is not None and out.now >= expires and not (job.outcome or job.unchecked):
        _cancel(out, job, f"its task expired at {_utc(expires)}, before it could start")


def why_held_back(job: Job) -> str:
    spec = job.wanted
    if eta := job.early and deadlines(job)[0]:
        return f"waiting until {_utc(eta)}"
    verbs = {**dict.fromkeys(spec.after_any, "end"), **dict.fromkeys(spec.after_failure, "fail")}
    by_verb: dict[str, list[str]] = {}
    for other in job.awaiting:
        by_verb.setdefault(verbs.get(other, "succeed"), []).append(other)
    waits = ", and ".join(f"for {wording.listed(ids)} to {verb}" for verb, ids in by_verb.items())
    return f"waiting {waits}" if waits else "waiting for the checkpoint to start from"


def _cancel(out: Decision, job: Job, reason: str) -> None:
    job.outcome, job.why_cancelled = "cancelled", reason
    changes.log(out, job, reason)


def _utc(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC"
