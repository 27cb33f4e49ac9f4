"""Puts back committed checkpoints that storage has and Redis has lost.

They wait in `Job.found` until the next attempt starts, since the live attempt's nodes may yet report them again.
"""

from dataclasses import replace

from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.commands import Decision, RememberCheckpoint
from fleet.model.events import StorageChecked
from fleet.model.jobs import Job


def record(job: Job, event: StorageChecked) -> None:
    known = {*job.doomed, *(checkpoint.id for checkpoint in (*job.checkpoints, *job.damaged))}
    job.found = [checkpoint for checkpoint in event.checkpoints if checkpoint.id not in known]
    job.attempts_seen = max(job.attempts_seen, event.attempts_seen)
    job.unchecked = False
    if event.outcome:  # Others may have acted on that result, so the job must not run again.
        job.outcome, job.error, job.driver_done = event.outcome, event.error, True


def adopt(out: Decision, job: Job) -> None:
    """Add the found checkpoints that are newer than all of the job's. Older ones may have been deleted since."""
    found, job.found = job.found, []
    job.uncommitted = [each for each in job.uncommitted if all(each.id != other.id for other in found)]
    newest = max((recency(each) for each in job.checkpoints if each.job_id == job.id), default=(0, 0, ""))
    for checkpoint in found:
        if checkpoint.job_id == job.id and recency(checkpoint) > newest:
            job.checkpoints.append(replace(checkpoint, number=max(checkpoint.number, job.next_checkpoint)))
            job.next_checkpoint = job.checkpoints[-1].number + 1
            out.writes.append(RememberCheckpoint(job.id, job.checkpoints[-1]))


def recency(checkpoint: CommittedCheckpoint) -> tuple[int, int, str]:
    """A script that never reports has the index 0 for all of its snapshots, whose ids count up."""
    return checkpoint.attempt, checkpoint.index, checkpoint.id
