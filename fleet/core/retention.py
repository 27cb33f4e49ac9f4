"""Which committed checkpoints to delete, and when."""

from fleet.core import index, story
from fleet.model import layout, limits
from fleet.model.commands import Decision, Discard, Forget
from fleet.model.state import Committed, Job, State


def prune(state: State, out: Decision, job: Job) -> None:
    """Delete what the job no longer needs, except what a live job starts from."""
    unneeded = [*_surplus(job), *_done_without(job)]
    wanted = index.of(state).starts
    if gone := dict.fromkeys(checkpoint.id for checkpoint in unneeded if checkpoint.path not in wanted):
        job.checkpoints = [checkpoint for checkpoint in job.checkpoints if checkpoint.id not in gone]
        job.damaged = [checkpoint for checkpoint in job.damaged if checkpoint.id not in gone]
        for checkpoint_id in gone:
            out.writes.append(Forget(job.id, checkpoint_id))
            discard(out, job, checkpoint_id)


def release_start(state: State, out: Decision, finished: Job) -> None:
    """The checkpoint that a finished job started from may have been kept only for its sake."""
    for job in index.of(state).owners(finished.wanted.start_from):
        prune(state, out, job)
        story.touch(state, out, job)


def set_aside(out: Decision, job: Job, damaged: Committed) -> None:
    """Resume from it no more. It is not deleted yet: a node that cannot see the storage would condemn them all."""
    if damaged in job.checkpoints:
        job.checkpoints.remove(damaged)
        job.damaged.append(damaged)
        out.writes.append(Forget(job.id, damaged.id))


def discard(out: Decision, job: Job, checkpoint_id: str) -> None:
    job.doomed.append(checkpoint_id)
    out.sends.append(Discard(job.id, job.root, checkpoint_id))


def _surplus(job: Job) -> list[Committed]:
    """All but the `keep_checkpoints` best (or newest), the latest, and a resume point that is being fetched."""
    spec = job.wanted
    candidates, count = job.checkpoints, spec.keep_checkpoints
    if count is None:
        # Each snapshot of FLEET_CHECKPOINT_DIR is the whole folder, so keeping all would fill any disk.
        candidates, count = [c for c in candidates if layout.is_snapshot(c.id)], limits.SNAPSHOTS_KEPT
    if len(candidates) <= count:
        return []
    sign = 1 if spec.checkpoint_order == "max" else -1

    def merit(checkpoint: Committed) -> tuple[bool, float, int]:
        return checkpoint.score is not None, sign * (checkpoint.score or 0), checkpoint.number

    keep = {checkpoint.id for checkpoint in job.checkpoints[-spec.keep_latest_checkpoints :]}
    attempt = job.attempt
    # A node that is still downloading the resume point has a rank with no process yet.
    if attempt and attempt.resume_from and any(r.pid is None and r.state != "exited" for r in attempt.ranks):
        keep.add(attempt.resume_from.id)
    return [checkpoint for checkpoint in sorted(candidates, key=merit)[:-count] if checkpoint.id not in keep]


def _done_without(job: Job) -> list[Committed]:
    latest = job.checkpoints[-1].number if job.checkpoints else -1
    return [checkpoint for checkpoint in job.damaged if checkpoint.number < latest or job.outcome == "succeeded"]
