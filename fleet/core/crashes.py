"""Fails a job for which the core has raised an exception, so that the other jobs can go on.

This reads as little as possible of the job's record, since the record may be the cause. Nothing is deleted.
"""

from fleet.core import attempts, changes, child_jobs, dependencies, index, memory_snapshots, sweeps
from fleet.model.attempts import RankStatus
from fleet.model.commands import ClearDeletionMark, Decision
from fleet.model.events import DecisionFailed
from fleet.model.failures import Failure
from fleet.model.state import State


def fail_job(state: State, out: Decision, event: DecisionFailed) -> None:
    job = state.jobs.pop(event.job_id, None)
    state.due.pop(event.job_id, None)
    state.index, state.replan = index.Index(state, out.now), True
    if job is None:
        return
    message = f"the coordinator has hit a bug, and its log has the traceback; the checkpoints are kept. {event.error}"
    job.error = Failure("setup", "InternalError", message)
    for attempt in job.live:
        attempt.failures, attempt.pending, attempt.stall = [job.error], [], None
        for rank in attempt.ranks:
            if rank.node not in state.nodes:
                rank.move_to(rank.status.after_node_loss())
            elif not rank.status.has_ended:
                attempts.release(state, out, rank, RankStatus.EXITED)
        attempts.close(state, out, job, attempt)
    out.writes += [ClearDeletionMark(checkpoint_id, deleted=False) for checkpoint_id in job.condemned]
    memory_snapshots.withdraw(out, job)
    job.snapshots = None
    job.state = job.outcome = "failed"
    job.finished_at, job.reason, job.driver, job.claim = out.now, job.error.headline(), None, None
    changes.log(out, job, f"job failed: {job.reason}")
    out.jobs[job.id] = job
    state.due.pop(job.id, None)
    sweeps.report_state(state, out, job)
    dependencies.notify_dependents(state, out, job)
    child_jobs.notify_parent(state, out, job)
    child_jobs.cancel_all(state, out, job)
    for trial in sweeps.trials_of(state, job):
        trial.outcome, trial.steering.abandoned = trial.outcome or "cancelled", True
        changes.mark_dirty(state, out, trial)
