"""Ends a job with the attempt that waits for it, as a trial waits in its trainer's `fit()`.

The parent's attempt stays open until its children have finished. So its next attempt never runs beside them, and finds
their named runs free.
"""

from fleet.core import changes, index
from fleet.model.commands import Decision
from fleet.model.jobs import Job
from fleet.model.state import State

REASON = "stopping the trainer or the sweep that it has started"


def adopt(state: State, out: Decision, job: Job) -> None:
    """Cancel a new job whose submission has outlasted the attempt that made it."""
    if job.parent is None:
        return
    parent = _parent_of(state, job)
    attempt = parent.attempt if parent else None
    if attempt is None or attempt.number != job.parent.attempt or attempt.exited:
        _cancel(state, out, job)


def cancel_all(state: State, out: Decision, parent: Job) -> bool:
    """Call once the parent's ranks have exited. Returns whether any of its children has yet to finish."""
    entries = index.of(state).children.get(parent.id, {}).values()
    children = [entry.job for entry in entries if entry.job.owner == parent.owner]
    for job in sorted(children, key=lambda each: each.sequence):
        _cancel(state, out, job)
    return bool(children)


def notify_parent(state: State, out: Decision, finished: Job) -> None:
    if parent := _parent_of(state, finished):
        changes.mark_dirty(state, out, parent)


def _parent_of(state: State, job: Job) -> Job | None:
    """A submitter names the parent, and must not be able to hold up another user's job."""
    parent = state.jobs.get(job.parent.job_id) if job.parent else None
    return parent if parent and parent.owner == job.owner else None


def _cancel(state: State, out: Decision, job: Job) -> None:
    assert job.parent
    if job.outcome is None:
        job.outcome, state.replan = "cancelled", True
        job.why_cancelled = f"attempt {job.parent.attempt} of job {job.parent.job_id}, which started it, has ended"
        changes.log(out, job, job.why_cancelled)
        changes.mark_dirty(state, out, job)
