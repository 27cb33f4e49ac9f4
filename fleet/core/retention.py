"""The one place that decides what Fleet deletes by itself. Whatever it cannot prove to be superseded is kept.

A checkpoint is deleted in three steps:

1. `prune` marks it for deletion. That commit leaves a mark in Redis, which makes new submissions that name it fail.
2. The same commit puts `MarkedForDeletion` in the inbox, behind every job that was accepted before the mark. `confirm`
   then deletes the checkpoint, unless one of those jobs needs it.
3. The deletion names the checkpoints that supersede it (its successors), and happens only if storage has those whole.
"""

import bisect
from urllib.parse import unquote

from fleet.core import changes, index
from fleet.model import layout, limits
from fleet.model.attempts import Attempt
from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.commands import (
    ClearDeletionMark,
    Decision,
    DeleteCheckpoint,
    DeleteStrayUploads,
    ForgetCheckpoint,
    MarkForDeletion,
    RememberCheckpoint,
)
from fleet.model.events import DeletionEnded, MarkedForDeletion
from fleet.model.jobs import Job
from fleet.model.state import State

_UNCOMMITTED_TRACKED = 100
"""Of more than this many, the oldest are left in storage for `fleet gc`."""


def prune(state: State, out: Decision, job: Job) -> None:
    """Mark superseded checkpoints, a batch at a time. A batch's successors are checked once, so deletions keep up."""
    if not (job.condemned or job.deleting) and (ids := [each.id for each in _superseded(state, job)]):
        _mark_for_deletion(out, job, ids)


def record_unwanted(state: State, out: Decision, job: Job, attempt: Attempt, folder: str) -> None:
    """The program has asked for a deletion. The latest checkpoint is its resume point, so it waits for a newer one."""
    folders = {each.id: each.path.rpartition("/")[2] for each in job.checkpoints}
    folders |= {each.id: part.folder for each in attempt.pending for part in each.parts.values()}
    job.unwanted = [each for each, name in folders.items() if name == folder or each in job.unwanted]
    prune(state, out, job)


def confirm(state: State, out: Decision, job: Job, event: MarkedForDeletion) -> None:
    superseded = {each.id: each for each in _superseded(state, job)}
    confirmed = []
    for checkpoint_id in [each for each, mark in job.condemned.items() if mark == event.mark]:
        del job.condemned[checkpoint_id]
        if checkpoint := superseded.get(checkpoint_id):
            _begin_deletion(out, job, checkpoint)
            confirmed.append(checkpoint_id)
        else:
            out.writes.append(ClearDeletionMark(checkpoint_id, deleted=False))
    for checkpoint_id in confirmed:
        _send_deletion(state, out, job, checkpoint_id)
    prune(state, out, job)


def record_deletion(state: State, out: Decision, job: Job, event: DeletionEnded) -> None:
    job.doomed.remove(event.checkpoint_id)
    if checkpoint := next((each for each in job.deleting if each.id == event.checkpoint_id), None):
        job.deleting.remove(checkpoint)
        out.writes.append(ClearDeletionMark(checkpoint.id, deleted=not event.intact))
        if event.intact and checkpoint.path:
            remember(out, job, checkpoint)
    for damaged in [each for each in job.checkpoints if each.id == event.damaged]:
        mark_damaged(out, job, damaged)
    if event.error:
        changes.warn(out, job, f"could not delete checkpoint {event.checkpoint_id}: {event.error}")
    elif checkpoint:
        prune(state, out, job)


def release(state: State, out: Decision, finished: Job) -> None:
    """Prune the jobs whose checkpoints were kept because this finished job named them."""
    makers = sorted({unquote(layout.maker(each) or "") for each in index.needed_by(finished)})
    for job in (*index.of(state).owners(finished.wanted.start_from), *filter(None, map(state.jobs.get, makers))):
        prune(state, out, job)
        changes.mark_dirty(state, out, job)


def remember(out: Decision, job: Job, checkpoint: CommittedCheckpoint) -> None:
    bisect.insort(job.checkpoints, checkpoint, key=lambda each: each.number)
    out.writes.append(RememberCheckpoint(job.id, checkpoint))


def mark_damaged(out: Decision, job: Job, damaged: CommittedCheckpoint) -> None:
    """Stop resuming from a checkpoint. It is kept: most of its files may be good, or its user may have edited it."""
    if any(each.id == damaged.id for each in job.checkpoints):
        job.checkpoints = [each for each in job.checkpoints if each.id != damaged.id]
        job.damaged.append(damaged)
        out.writes.append(ForgetCheckpoint(job.id, damaged.id))


def keep_uncommitted(job: Job, uploaded: CommittedCheckpoint) -> None:
    """Keep an upload that could not be committed until a commit supersedes it, since its files may be of use."""
    job.uncommitted = [*job.uncommitted, uploaded][-_UNCOMMITTED_TRACKED:]


def discard_incomplete(out: Decision, job: Job, checkpoint_id: str) -> None:
    """Delete an unfinished upload, which was never a checkpoint. Its parts may be what has filled a disk."""
    # A Redis that has lost its last writes may have lost the end of this upload, and its commit too.
    if not job.unchecked and all(found.id != checkpoint_id for found in job.found):
        job.doomed.append(checkpoint_id)
        out.sends.append(DeleteCheckpoint(job.id, job.root, checkpoint_id, anchor=job.anchor))


def undo_late_publish(out: Decision, job: Job, checkpoint_id: str) -> None:
    """A former leader's write may have brought back the manifest of a checkpoint that has been deleted."""
    if checkpoint_id in job.republished and checkpoint_id not in {*_known(job), *job.doomed}:
        discard_incomplete(out, job, checkpoint_id)


def discard_strays(state: State, out: Decision, job: Job) -> None:
    """At the job's end, delete what lost nodes went on uploading for attempts that later ones have superseded."""
    if not job.strays_discarded:
        job.strays_discarded = True
        if _outlived_attempts(job):
            job.doomed.append(DeleteStrayUploads.ID)
            _send_deletion(state, out, job, DeleteStrayUploads.ID)


def adopt(job: Job) -> None:
    """A job that is recovered from storage comes with its old record, and with the checkpoints that are there now."""
    stored = {each.id for each in job.checkpoints}
    job.uncommitted = [each for each in job.uncommitted if each.id not in stored]
    job.checkpoints = [each for each in job.checkpoints if all(each.id != other.id for other in job.damaged)]
    job.condemned, job.deleting, job.storage_trouble = {}, [], ""
    job.snapshots = None  # Nodes have freed them, since their orders were lost too.


def take_over(state: State, out: Decision, job: Job) -> None:
    """For a new leader: send unanswered deletions and marks again."""
    for checkpoint_id in job.doomed:
        _send_deletion(state, out, job, checkpoint_id)
    if job.condemned:
        _mark_for_deletion(out, job, list(job.condemned))


def _mark_for_deletion(out: Decision, job: Job, ids: list[str]) -> None:
    job.condemned |= dict.fromkeys(ids, out.seed)
    out.writes.append(MarkForDeletion(job.id, ids, out.seed))


def _begin_deletion(out: Decision, job: Job, checkpoint: CommittedCheckpoint) -> None:
    if checkpoint in job.uncommitted:
        job.uncommitted.remove(checkpoint)
    else:
        job.checkpoints.remove(checkpoint)
        out.writes.append(ForgetCheckpoint(job.id, checkpoint.id))
    job.doomed.append(checkpoint.id)
    job.deleting.append(checkpoint)


def _send_deletion(state: State, out: Decision, job: Job, checkpoint_id: str) -> None:
    if checkpoint_id == DeleteStrayUploads.ID:
        keep = frozenset({*_known(job), *index.of(state).needed})
        out.sends.append(DeleteStrayUploads(job.id, job.root, _outlived_attempts(job), keep, job.anchor))
    else:
        checkpoint = next((each for each in job.deleting if each.id == checkpoint_id), None)
        successors = _successors(job, checkpoint) if checkpoint else ()
        out.sends.append(DeleteCheckpoint(job.id, job.root, checkpoint_id, successors, job.anchor))


def _superseded(state: State, job: Job) -> list[CommittedCheckpoint]:
    """The checkpoints that a newer one of this job's lineage has replaced, and that no unfinished job names."""
    latest = job.checkpoints[-1] if job.checkpoints else None
    if latest is None or latest.job_id != job.id or job.unchecked:
        return []
    older = [each for each in job.uncommitted if each.lineage == latest.lineage and each.number <= latest.number]
    needed, found = index.of(state).needed, {each.id for each in job.found}
    return [each for each in (*_surplus(job, latest.lineage), *older) if not (each.id in needed or each.id in found)]


def _surplus(job: Job, lineage: str) -> list[CommittedCheckpoint]:
    """All but the `keep_checkpoints` best (or newest), the latest, and a resume point that is being fetched.

    Unwanted checkpoints take up no place among the best or the latest, except for the very latest.
    """
    spec, ranked = job.wanted, _ranked(job, lineage)
    count = spec.keep_checkpoints or limits.SNAPSHOTS_KEPT
    unwanted = [each for each in job.checkpoints if each.id in job.unwanted and each.lineage == lineage]
    wanted = [each for each in job.checkpoints if each.id not in job.unwanted]
    keep = {checkpoint.id for checkpoint in (*wanted[-spec.keep_latest_checkpoints :], job.checkpoints[-1])}
    attempt = job.attempt
    # A node that is still downloading the resume point has a rank with no process yet.
    if attempt and attempt.resume_from and any(r.pid is None and not r.status.has_ended for r in attempt.ranks):
        keep.add(attempt.resume_from.id)
    return [checkpoint for checkpoint in (*ranked[:-count], *unwanted) if checkpoint.id not in keep]


def _ranked(job: Job, lineage: str) -> list[CommittedCheckpoint]:
    """The checkpoints that the job's settings allow to be deleted, worst first. A missing score protects one."""
    spec = job.wanted
    sign = 1 if spec.checkpoint_order == "max" else -1
    members = [each for each in job.checkpoints if each.lineage == lineage and each.id not in job.unwanted]
    has_scores = any(each.score is not None for each in members)

    def is_ranked(checkpoint: CommittedCheckpoint) -> bool:
        # Each snapshot of FLEET_CHECKPOINT_DIR is the whole folder, so keeping all would fill any disk.
        # But one whose score its worker could not tell may be the best.
        if layout.is_snapshot(checkpoint.id):
            return checkpoint.unscored != "missing"
        ranks_last = checkpoint.unscored == "interim" or (checkpoint.unscored == "nan" and has_scores)
        comparable = not spec.checkpoint_score or checkpoint.score is not None or ranks_last
        return comparable and spec.keep_checkpoints is not None

    def merit(checkpoint: CommittedCheckpoint) -> tuple[bool, float, int]:
        return checkpoint.score is not None, sign * (checkpoint.score or 0), checkpoint.number

    return sorted(filter(is_ranked, members), key=merit)


def _successors(job: Job, doomed: CommittedCheckpoint) -> tuple[str, ...]:
    """The latest and the best of the lineage. With none newer, a checkpoint is its own successor, and is kept."""
    newer = [each for each in job.checkpoints if each.lineage == doomed.lineage and each.number >= doomed.number]
    if not newer:
        return (doomed.id,)
    return tuple(dict.fromkeys(each.id for each in (newer[-1], *_ranked(job, doomed.lineage)[-1:])))


def _outlived_attempts(job: Job) -> tuple[int, ...]:
    """The attempts that lost a node, and that a later attempt's commit or success has superseded."""
    last = max((each.number for each in job.attempts if each.commits or each.succeeded), default=0)
    return tuple(
        each.number for each in job.attempts if each.number < last and any(f.kind == "node" for f in each.failures)
    )


def _known(job: Job) -> set[str]:
    return {each.id for each in (*job.checkpoints, *job.damaged, *job.uncommitted, *job.found)}
