"""Decides when a checkpoint is committed, and when it never will be.

Each rank reports its part (`add_part`) and uploads it (`store_part`). Once all parts are stored, `commit_ready` checks
that they belong together and sends `WriteManifest`. The checkpoint is committed when storage has that manifest, and
`record_commit` then makes it the job's resume point.

Long lists of files stay in storage. The checks on their names are then made from the answer to `WriteManifest`.

The parts of a memory snapshot are matched by the same rules, and then go to `fleet.core.memory_snapshots`.
"""

import json
from dataclasses import replace

from fleet.core import (
    attempts,
    changes,
    index,
    late_scores,
    lineage,
    memory_snapshots,
    name_clashes,
    quarantine,
    relocation,
    retention,
    sweeps,
    wording,
)
from fleet.model import features, layout, limits, metrics, rank_files
from fleet.model.attempts import Attempt
from fleet.model.checkpoints import CommittedCheckpoint, Contents, Manifest, Part, PendingCheckpoint
from fleet.model.commands import Decision, WriteManifest
from fleet.model.events import ManifestWritten, PartListed, PartReported, PartStored, Uploading
from fleet.model.jobs import Job
from fleet.model.recovery import LOST_PART
from fleet.model.result_rows import CheckpointSettled
from fleet.model.state import State

_SILENCE_S = 120.0
"""How long an ended attempt's uploads are waited for with no report of progress."""

_CATCH_UP_S = 10.0
"""How long a new leader listens before it takes other ranks' silence to mean that they never report."""

_BACKLOG = 100
"""How many checkpoints may wait for a rank before the user is told."""

_REPUBLISHED_KEPT = 64

_ADVICE = (
    "Every rank must call report() the same number of times; use fleet.train.log() for values that only "
    "some ranks have, or report(..., complete=True) for a checkpoint that one rank writes alone."
)


def add_part(out: Decision, job: Job, attempt: Attempt, event: PartReported) -> None:
    rank = attempt.ranks[event.rank]
    if event.serial <= rank.parts:
        return
    rank.parts, rank.reports = event.serial, max(rank.reports, event.index)
    if not event.complete and rank.contributes_from is None:
        rank.contributes_from = event.index
    pending = attempt.find_pending(event.checkpoint_id)
    if pending.decided if pending else not event.complete and event.index <= attempt.judged:
        # The part is late: its checkpoint has a manifest already, or has been settled and is no longer pending.
        # As a new checkpoint, it would be refused, which would delete rank 0's committed files.
        changes.warn_once(
            out,
            job,
            f"rank {event.rank} began to report after rank 0's checkpoints had been committed without it, "
            f"so they lack its files. {_ADVICE}",
        )
        return
    if pending is None:
        pending = PendingCheckpoint(event.checkpoint_id, None, event.index, event.complete)
        attempt.pending.append(pending)
        if len(attempt.pending) == _BACKLOG:
            _warn_of_backlog(out, job, attempt)
    pending.parts[event.rank] = event.part
    # Nodes are heard in any order, so it is rank 0's order that says which shared checkpoint is the latest.
    if event.complete:
        for earlier in attempt.pending:
            if earlier is not pending and earlier.number is None and event.rank in earlier.parts:
                earlier.number = take_number(job)
    if event.complete or event.rank == 0:
        pending.number = take_number(job)
    if event.rank == 0 and event.part.ordinal >= 2 and attempt.solo_at is None:
        attempt.solo_at = out.now + limits.SOLO_WAIT_S


def take_number(job: Job) -> int:
    job.next_checkpoint += 1
    return job.next_checkpoint - 1


def store_part(out: Decision, attempt: Attempt, event: PartStored | PartListed) -> None:
    pending = attempt.find_pending(event.checkpoint_id)
    if pending and (part := pending.parts.get(event.rank)) and not part.is_uploaded:
        if isinstance(event, PartListed):
            part.listed = event.count
        else:
            part.files, part.requires, part.error = event.files, event.requires, event.error
            part.denied = event.denied
        _keep_waiting(out, attempt)


def record_upload_progress(out: Decision, job: Job, attempt: Attempt, event: Uploading) -> None:
    """The worker decides when to give up on storage, except that a cancel does not wait out an outage."""
    if event.moving or job.outcome != "cancelled":
        _keep_waiting(out, attempt)


def _keep_waiting(out: Decision, attempt: Attempt) -> None:
    if attempt.drain_until is not None:
        attempt.drain_until = out.now + _SILENCE_S


def abandon_uploads(attempt: Attempt, node: str) -> bool:
    """Give up on a lost node's uploads. Returns whether it had any."""
    parts = [part for pending in attempt.pending for part in pending.parts.values()]
    lost = [part for part in parts if not part.is_uploaded and attempt.ranks[part.rank].node == node]
    for part in lost:
        part.files, part.error = [], f"node {node} was lost during the upload"
    return bool(lost)


def abandon_parts(attempt: Attempt, rank: int) -> None:
    """Give up on what a rank's node had yet to store or to copy, since the rank has moved to another."""
    if attempt.storage_error:  # That node may be why, so the job is not to fail for it.
        attempt.storage_error = f"rank {rank} {LOST_PART}"
    for pending in attempt.pending:
        part = pending.parts.get(rank)
        if part and (part.in_memory or part.error or not part.is_uploaded):
            part.files, part.error = [], f"rank {rank} {LOST_PART}"


def commit_ready(state: State, out: Decision, job: Job, attempt: Attempt) -> None:
    """Commit each pending checkpoint that is complete, and drop each that can no longer become complete."""
    ended, ranks = attempt.exited, attempt.trainers
    # Ranks that save and exit when asked to have ended as cleanly as ranks that finish.
    clean = ended and not attempt.failures and all(rank.exit_code == 0 for rank in ranks)
    halted = ended and not attempt.failures and attempt.order.report > 0 and ranks[0].exit_code == 0
    if ended and not attempt.succeeded and attempt.drain_until is None:
        attempt.drain_until = out.now + _SILENCE_S
    overdue = attempt.drain_until is not None and out.now >= attempt.drain_until
    overdue = overdue and (job.outcome == "cancelled" or _all_report_progress(state, attempt))
    # If no other rank has reported, and none is expected to any more, rank 0's parts are whole checkpoints.
    solo = not any(rank.reports for rank in ranks[1:]) and (
        clean or halted or (attempt.solo_at is not None and (ended or out.now >= attempt.solo_at))
    )
    if attempt.recovery and attempt.recovery.joining and not ended:  # They may yet tell of reports that were lost.
        solo = False
    passed = min(rank.reports for rank in ranks)  # Every rank has made at least this many reports.
    for pending in sorted(attempt.pending, key=lambda pending: pending.index):
        if pending.decided or not (pending.complete or solo or ended or passed >= pending.index):
            continue
        if all(part.in_memory for part in pending.parts.values()):
            _settle_in_memory(
                state, out, job, attempt, pending, has_all=pending.complete or solo or passed >= pending.index
            )
            continue
        uploaded = all(part.is_uploaded for part in pending.parts.values())
        if attempt.lists_in_storage and not pending.complete and (clean or passed >= pending.index):
            name_clashes.compare(out, job, attempt, pending)
        if any(part.parts > len(pending.parts) for part in pending.parts.values()):
            if ended and (uploaded or overdue):
                _drop(out, job, attempt, pending, "a node never handed over its files")
        elif pending.complete or solo or passed >= pending.index:
            if uploaded:
                relocation.blame_uploads(state, job, attempt, list(pending.parts.values()))
                _commit(out, job, attempt, pending)
            elif overdue:
                _drop(out, job, attempt, pending, f"its upload has made no progress for {_SILENCE_S:g} s")
        elif clean and uploaded:
            behind = [number for number, rank in enumerate(ranks) if rank.reports < pending.index]
            _refuse(out, job, attempt, pending, f"rank {wording.listed(behind)} never made that report")
        elif ended and (overdue or not clean):
            _drop(out, job, attempt, pending, None)
    watch = max([attempt.order.watch, *(p.index for p in attempt.pending if not p.complete)])
    attempts.set_order(state, out, attempt, replace(attempt.order, watch=watch, clashes=name_clashes.awaited(attempt)))


def _settle_in_memory(
    state: State, out: Decision, job: Job, attempt: Attempt, pending: PendingCheckpoint, *, has_all: bool
) -> None:
    """Keep or drop a memory snapshot. Unless it `has_all` the parts that it is going to get, its attempt has ended."""
    parts = [pending.parts[rank] for rank in sorted(pending.parts)]
    attempt.pending.remove(pending)
    if not pending.complete:
        attempt.judged = max(attempt.judged, pending.index)
    is_held = memory_snapshots.judge(out, job, attempt, pending.index) and not any(part.error for part in parts)
    if not (has_all and is_held) or len(parts) < parts[0].parts or all(part.empty for part in parts):
        return
    if problem := _misalignment(attempt, pending):
        if not attempt.warned_of_snapshots:
            changes.warn(out, job, f"the snapshot of report {pending.index} was not kept: {problem}. {_ADVICE}")
        attempt.warned_of_snapshots = True
        return
    lineage.assign(out, job, attempt, parts[0])
    point = replace(_describe(job, attempt, pending), path=layout.IN_MEMORY + pending.id)
    memory_snapshots.keep(out, job, attempt, point, parts)
    _offer_growth(state, job, attempt)


def _offer_growth(state: State, job: Job, attempt: Attempt) -> None:
    """An elastic job that has just saved loses little by a restart."""
    if len(attempt.trainers) < job.wanted.workers:
        index.of(state).pool(job.wanted.pool).growable[job.id], state.replan = None, True


def _all_report_progress(state: State, attempt: Attempt) -> bool:
    """A worker that does not report progress is waited for until it answers, or is lost."""
    parts = (part for pending in attempt.pending for part in pending.parts.values() if not part.is_uploaded)
    nodes = filter(None, map(state.nodes.get, {attempt.ranks[part.rank].node for part in parts}))
    return all(features.UPLOAD_PROGRESS in node.info.features for node in nodes)


def deadlines(attempt: Attempt) -> list[float | None]:
    return [attempt.solo_at, attempt.drain_until] if attempt.pending else []


def record_commit(state: State, out: Decision, job: Job, event: ManifestWritten) -> None:
    """Storage has answered `WriteManifest`. Unless that failed, the checkpoint is now committed."""
    attempt = job.attempt
    pending = attempt.find_pending(event.checkpoint_id) if attempt else None
    if attempt is None or pending is None or (manifest := pending.decided) is None:
        retention.undo_late_publish(out, job, event.checkpoint_id)
        return
    if problem := lacks_shards(event.contents):
        _refuse(out, job, attempt, pending, problem)
        return
    _require_features(job, attempt, event.contents)
    _record_storage_result(attempt, manifest.number, event.error)
    if event.error:
        _drop(out, job, attempt, pending, event.error)
        return
    attempt.pending.remove(pending)
    attempt.commits, attempt.saved_at = attempt.commits + 1, out.now
    if attempt.commits == 1:
        quarantine.record_success(state, out, job, attempt)
    _offer_growth(state, job, attempt)
    path = layout.join(job.root, layout.slot(pending.id), manifest.folder)
    add_committed(state, out, job, replace(_describe(job, attempt, pending), path=path, lineage=manifest.lineage))


def add_committed(state: State, out: Decision, job: Job, checkpoint: CommittedCheckpoint) -> None:
    retention.remember(out, job, checkpoint)
    if checkpoint.awaits_score:
        late_scores.stop_waiting(out, job, but_for=late_scores.MOST_AWAITING)
    job.found = [each for each in job.found if each.id != checkpoint.id]
    changes.add_row(out, job, CheckpointSettled(checkpoint.attempt, checkpoint.index, checkpoint.path))
    sweeps.report_checkpoint(state, out, job, checkpoint)
    # A job that keeps every checkpoint must not pay for looking through them all at each commit.
    if job.wanted.keep_checkpoints or job.uncommitted or job.unwanted or layout.is_snapshot(checkpoint.id):
        retention.prune(state, out, job)


def take_over(out: Decision, job: Job) -> None:
    """For a new leader: send unanswered requests again, and extend deadlines by the time without a leader."""
    attempt = job.attempt
    if attempt is None:
        return
    for pending in attempt.pending:
        pending.comparing = False
        if pending.decided:
            _send_manifest(out, job, pending, pending.decided)
            record_republished(job, pending.id)
    if attempt.solo_at is not None and not attempt.judged:
        attempt.solo_at = max(attempt.solo_at, out.now + _CATCH_UP_S)
    _keep_waiting(out, attempt)


def record_republished(job: Job, checkpoint_id: str) -> None:
    job.republished = [*job.republished, checkpoint_id][-_REPUBLISHED_KEPT:]


def _record_storage_result(attempt: Attempt, number: int, error: str | None) -> None:
    """Answers come in any order, and only the newest checkpoint's says whether the job's work is safe."""
    if number > attempt.newest_stored:
        attempt.newest_stored, attempt.storage_error = number, error


def _warn_of_backlog(out: Decision, job: Job, attempt: Attempt) -> None:
    oldest = min((pending.index for pending in attempt.pending if not pending.complete), default=0)
    behind = [number for number, rank in enumerate(attempt.trainers) if rank.reports < oldest]
    # There is no cause to warn if no rank is behind, none but rank 0 reports, or they have yet to be asked.
    if behind and any(rank.reports for rank in attempt.ranks[1:]) and attempt.order.watch >= oldest:
        changes.warn_once(out, job, f"checkpoints are waiting for rank {wording.listed(behind)} to report. {_ADVICE}")


def _commit(out: Decision, job: Job, attempt: Attempt, pending: PendingCheckpoint) -> None:
    """Send the manifest of a checkpoint whose uploads have ended, unless one failed or its parts do not match."""
    parts = [pending.parts[rank] for rank in sorted(pending.parts)]
    if not pending.complete:
        attempt.judged = max(attempt.judged, pending.index)
    if pending.number is None:  # Rank 0 has no part in it.
        pending.number = take_number(job)
    if error := next((part.error for part in parts if part.error), None):
        _record_storage_result(attempt, pending.number, error)
        _drop(out, job, attempt, pending, error)
        return
    if in_memory := [part.rank for part in parts if part.in_memory]:
        why = f"only rank {wording.listed(in_memory)} gave CheckpointUploadMode.MEMORY; all must give the same mode"
        _drop(out, job, attempt, pending, why)
        return
    listed = any(part.listed for part in parts)
    files, contents = ([], Contents()) if listed else rank_files.union(parts)
    if problem := _misalignment(attempt, pending) or lacks_shards(contents):
        _refuse(out, job, attempt, pending, problem)
        return
    if not (files or listed) and _has_saved_files(job, attempt):
        why = "it has no files, and would replace one that has as the point to resume from; report checkpoint=None"
        _drop(out, job, attempt, pending, why)
        return
    _require_features(job, attempt, contents)
    if _why_unscored(job, parts[0]) == "missing" and not _expects_late_score(job, parts[0]):
        warn_of_missing_score(out, job, pending.id)
    manifest = Manifest(
        id=pending.id,
        number=pending.number,
        job_id=job.id,
        attempt=attempt.number,
        index=pending.index,
        folder=parts[0].folder,
        metrics=parts[0].metrics,
        ranks=[part.rank for part in parts],
        files=files,
        time=out.now,
        lineage=lineage.assign(out, job, attempt, parts[0]),
    )
    pending.manifest, pending.outline = (None, manifest) if listed else (manifest, None)
    _send_manifest(out, job, pending, manifest)


def warn_of_missing_score(out: Decision, job: Job, checkpoint_id: str) -> None:
    name = job.wanted.checkpoint_score
    problem = f"a checkpoint has no number for {name!r} among its metrics; all such are kept"
    if layout.is_snapshot(checkpoint_id):
        problem = (
            f"no reported {name!r} is known to belong to a save in the checkpoint folder; all such saves are kept, "
            "unranked. Save and report one straight after the other"
        )
    changes.warn_once(out, job, problem)


def _send_manifest(out: Decision, job: Job, pending: PendingCheckpoint, manifest: Manifest) -> None:
    parts = tuple(pending.parts[rank] for rank in manifest.ranks) if pending.outline else ()
    out.sends.append(WriteManifest(job.id, job.root, manifest, job.anchor, parts))


def lacks_shards(contents: Contents) -> str | None:
    if not contents.absent:
        return None
    return f"it names {wording.listed(contents.absent, contents.absent_count)}, which no rank supplied"


def _require_features(job: Job, attempt: Attempt, contents: Contents) -> None:
    if attempt.tag and contents.has_rank_files:
        # The first release would give every rank the lowest rank's file.
        job.features = sorted({*job.features, features.RANK_LIBRARY})


def _has_saved_files(job: Job, attempt: Attempt) -> bool:
    committing = any(pending.outline or (pending.manifest and pending.manifest.files) for pending in attempt.pending)
    return committing or bool(job.checkpoints and not job.checkpoints[-1].empty)


def _misalignment(attempt: Attempt, pending: PendingCheckpoint) -> str | None:
    first = pending.parts[min(pending.parts)]
    if not (first.has_files or first.empty):
        return f"it has no files from rank {first.rank}"
    if pending.complete:
        return None
    earlier = [n for n, rank in enumerate(attempt.ranks) if (rank.contributes_from or pending.index) < pending.index]
    if missing := [number for number in earlier if number not in pending.parts]:
        return f"rank {wording.listed(missing)} contributed to earlier checkpoints but not to this one"
    if other := next((part for part in pending.parts.values() if part.ordinal != first.ordinal), None):
        return (
            f"rank {first.rank} has reported {wording.count(first.ordinal, 'checkpoint')} and rank {other.rank} "
            f"{other.ordinal}, so their files may be from different steps"
        )
    return None


def _refuse(out: Decision, job: Job, attempt: Attempt, pending: PendingCheckpoint, why: str) -> None:
    where = layout.join(job.root, layout.slot(pending.id))
    _drop(out, job, attempt, pending, f"{why}. {_ADVICE} Its files stay in {where} until the next checkpoint")
    job.refused = pending.id


def _drop(out: Decision, job: Job, attempt: Attempt, pending: PendingCheckpoint, why: str | None) -> None:
    attempt.pending.remove(pending)
    changes.add_row(out, job, CheckpointSettled(attempt.number, pending.index, path=None))
    if why:
        changes.warn(out, job, f"the checkpoint of report {pending.index} was not committed: {why}")
    if all(part.is_uploaded and not part.error for part in pending.parts.values()):
        retention.keep_uncommitted(job, _describe(job, attempt, pending))
    else:
        retention.discard_incomplete(out, job, pending.id)


def _describe(job: Job, attempt: Attempt, pending: PendingCheckpoint) -> CommittedCheckpoint:
    lead = pending.parts[min(pending.parts)]
    is_late = _expects_late_score(job, lead)
    return CommittedCheckpoint(
        id=pending.id,
        number=job.next_checkpoint if pending.number is None else pending.number,
        job_id=job.id,
        attempt=attempt.number,
        index=pending.index,
        path="",
        score=lead.score,
        unscored="interim" if is_late and pending.validation_passed else _why_unscored(job, lead),
        position=lead.position,
        lineage=lineage.of(job, attempt, lead),
        empty=all(part.empty for part in pending.parts.values()),
        awaits_score=is_late and not pending.validation_passed,
    )


def _expects_late_score(job: Job, lead: Part) -> bool:
    return _why_unscored(job, lead) == "missing" and json.loads(lead.metrics).get("interim") == metrics.AWAITS_SCORE


def _why_unscored(job: Job, lead: Part) -> metrics.Unscored | None:
    if lead.score is not None or not job.wanted.checkpoint_score:
        return None
    # A worker of the first release does not find a nested score.
    return metrics.why_unscored(json.loads(lead.metrics), job.wanted.checkpoint_score) or "missing"
