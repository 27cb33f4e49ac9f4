"""The core's one entry point. An event records facts; the tick that ends each batch acts on them."""

from fleet.core import (
    attempts,
    changes,
    checkpoints,
    child_jobs,
    crashes,
    dependencies,
    image_pins,
    index,
    late_scores,
    lifecycle,
    lineage,
    membership,
    memory_snapshots,
    name_clashes,
    recovered_commits,
    relocation,
    replacements,
    retention,
    snapshot_commits,
    stalls,
    sweeps,
)
from fleet.core.scheduler import queue
from fleet.model import events
from fleet.model.attempts import Attempt, RankStatus
from fleet.model.commands import Decision, RememberCheckpoint
from fleet.model.errors import blaming
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.state import State

_ABOUT_PARTS = events.PartReported, events.PartNamed, events.PartStored, events.PartListed


def decide(state: State, event: events.Event, out: Decision) -> None:
    """Apply one event to `state`, and add what changed and what to do to `out`.

    After a `JobFault`, neither `state` nor `out` may be used again.
    """
    if isinstance(event, events.DecisionFailed):
        with blaming(event.job_id):
            crashes.fail_job(state, out, event)
        return
    state.index = state.index or index.Index(state, out.now)
    match event:
        case events.Tick():
            _tick(state, out, event.drained)
        case events.Submitted():
            with blaming(event.job.id):
                _accept(state, out, event.job)
        case events.NodeJoined():
            membership.join(state, out, event.info)
        case events.NodeGone():
            membership.leave(state, out, event)
        case events.Drained():
            membership.drain(state, out, event)
        case events.Undrained():
            membership.undrain(state, out, event.name)
        case events.ClosureFound():
            membership.restore_closure(state, out, event)
        case events.NodeForgotten():
            membership.forget(state, out, event.name)
        case events.ProjectConfigured():
            state.projects[event.project.key], state.replan = event.project, True
            out.projects.append(event.project)
        case events.TookOver():
            for job in state.jobs.values():
                with blaming(job.id):
                    _take_over(state, out, job, event)
        case events.JobEvent() if event.job_id in state.jobs:
            with blaming(event.job_id):
                _record(state, out, state.jobs[event.job_id], event)


def _take_over(state: State, out: Decision, job: Job, event: events.TookOver) -> None:
    checkpoints.take_over(out, job)
    snapshot_commits.take_over(out, job)
    retention.take_over(state, out, job)
    for attempt in job.live:
        attempt.resend_at = out.now
    job.unchecked |= event.server_changed
    # Other jobs only wait for events. Leaving them alone saves storing a long queue again.
    timed = job.not_before or job.driver_not_before or any(dependencies.deadlines(job))
    if job.live or timed or job.condemned or job.snapshots or event.server_changed:
        state.due[job.id] = out.now


def _tick(state: State, out: Decision, drained: bool) -> None:
    _advance_due(state, out)
    if drained and state.replan:
        queue.schedule(state, out)
        _advance_due(state, out)


def _advance_due(state: State, out: Decision) -> None:
    """Repeats until no job is due, since one job's end can make another due."""
    while due := [job_id for job_id, when in state.due.items() if when <= out.now]:
        index.of(state).refresh()
        for job_id in due:
            with blaming(job_id):
                lifecycle.advance(state, out, state.jobs[job_id])


def _accept(state: State, out: Decision, job: Job) -> None:
    if job.id in state.jobs:
        return
    if job.spec is None:
        job.state, job.finished_at = "failed", out.now
        changes.log(out, job, f"job failed: {job.reason}")
        out.jobs[job.id] = job
        return
    state.sequence += 1
    job.sequence = state.sequence
    job.next_checkpoint = max((checkpoint.number + 1 for checkpoint in job.checkpoints), default=0)
    retention.adopt(job)
    out.writes += [RememberCheckpoint(job.id, checkpoint) for checkpoint in job.checkpoints]
    state.jobs[job.id] = job
    if job.spec.trial and (sweep := state.jobs.get(job.spec.trial.sweep)):
        job.anchor = sweep.anchor
    sweeps.adopt(state, out, job)
    child_jobs.adopt(state, out, job)
    changes.reindex(state, out, job)


def _record(state: State, out: Decision, job: Job, event: events.JobEvent) -> None:
    match event:
        case events.Requested():
            lifecycle.request(state, out, job, event.action)
        case events.Prioritized():
            for each in (job, *sweeps.trials_of(state, job)):
                lifecycle.prioritize(state, out, each, event.priority)
        case events.DependencyEnded():
            dependencies.record_ending(state, out, job, event.other, event.state)
        case events.StartChosen():
            dependencies.record_start(state, out, job, event)
        case events.TraceAsked() if job.attempt and job.attempt.number == event.attempt:
            attempts.ask_for_trace(state, out, job.attempt, event.request)
        case events.Halted():
            sweeps.halt(state, out, job, event)
        case events.Unparked():
            sweeps.unpark(out, job)
        case events.Amended():
            sweeps.amend(state, out, job, event)
            index.of(state).sync(job, out.now)
        case events.Lent():
            sweeps.keep_lent(state, out, job, event)
        case events.StorageChecked():
            recovered_commits.record(job, event)
            retention.prune(state, out, job)
        case events.NamesCompared():
            name_clashes.record_answer(job, event)
            snapshot_commits.record_clashes(job, event)
        case events.SnapshotNamed():
            snapshot_commits.record_names(out, job, event)
        case events.ManifestWritten():
            job.storage_trouble = ""
            if not snapshot_commits.record_manifest(state, out, job, event):
                checkpoints.record_commit(state, out, job, event)
        case events.SnapshotCopied():
            memory_snapshots.record_copy(out, job, event)
        case events.SnapshotUploaded():
            snapshot_commits.record_upload(out, job, event)
        case events.MarkedForDeletion():
            retention.confirm(state, out, job, event)
        case events.DeletionEnded() if event.checkpoint_id in job.doomed:
            job.storage_trouble = ""
            retention.record_deletion(state, out, job, event)
        case events.Troubled():
            job.storage_trouble = event.text if event.stuck else job.storage_trouble
            if event.text not in job.warnings[-3:]:
                changes.warn(out, job, event.text)
        case events.RankEvent():
            attempt = next((attempt for attempt in job.live if attempt.token == event.token), None)
            if attempt is None or not 0 <= event.rank < len(attempt.ranks) or attempt.ranks[event.rank].status.is_lost:
                return
            if _counts(attempt, event):
                _record_rank(state, out, job, attempt, event)
    changes.mark_dirty(state, out, job)


def _counts(attempt: Attempt, event: events.RankEvent) -> bool:
    """Of a replaced process, only the parts that it had handed over count, and only while its worker has the rank."""
    if attempt.recovery and isinstance(event, _ABOUT_PARTS):
        return event.generation >= attempt.recovery.moves.get(event.rank, 0)
    return event.generation == attempt.generation_of(event.rank)


def _record_rank(state: State, out: Decision, job: Job, attempt: Attempt, event: events.RankEvent) -> None:
    rank = attempt.ranks[event.rank]
    match event:
        # These may follow the rank's exit. Its worker is still uploading, and once the node's last rank has
        # gone, the worker reports a snapshot of FLEET_CHECKPOINT_DIR as its lowest rank's.
        case events.PartReported():
            checkpoints.add_part(out, job, attempt, event)
        case events.PartNamed():
            name_clashes.record_names(attempt, event)
        case events.PartStored() | events.PartListed():
            checkpoints.store_part(out, attempt, event)
        case events.Uploading():
            checkpoints.record_upload_progress(out, job, attempt, event)
        case events.Transferring(progress=None):
            attempt.transfers.pop(rank.node, None)
        case events.Transferring() if event.progress:
            attempt.transfers[rank.node] = event.progress
        case events.RankResumed():
            lineage.record_read(out, job, attempt, hidden=event.hidden)
            memory_snapshots.record_read(out, job)
        case events.Validated():
            late_scores.record(out, job, attempt, event)
            retention.prune(state, out, job)
        case events.DeletionAsked():
            retention.record_unwanted(state, out, job, attempt, event.folder)
        case events.RankFailed() if rank.status.has_ended and relocation.blames_node(event.failure):
            attempts.record_failure(attempt, event.failure)
        case events.RecoveryOffered() | events.RankRecovered() | events.RecoveryFailed():
            replacements.record(out, job, attempt, event)
        case _ if rank.status.has_ended:
            pass
        case events.ImageResolved():
            image_pins.record(state, out, job, attempt, event.digest)
        case events.RankClaimed():
            rank.move_to(RankStatus.CLAIMED)
            rank.pid = event.pid or rank.pid
        case events.RankPassed():
            rank.reports = max(rank.reports, event.reports)
        case events.RankStalled() | events.RankRevived() | events.RankInspected():
            stalls.record(state, out, job, attempt, event)
        # Ranks that are told to stop take their peers' collectives down with them. That is no failure.
        case events.RankFailed() if attempt.order.stop in (None, "failure") or _is_own_fault(attempt, event.failure):
            replacements.record_failure(out, job, attempt, event.rank, event.failure)
        case events.RankExited():
            # A replacement that ends before it has its state knows nothing of its predecessors' reports.
            rank.reports, rank.exit_code = max(rank.reports, event.reports), event.exit_code
            attempt.nodes_without_outputs += event.left_no_outputs
            attempts.release(state, out, rank, RankStatus.INTERRUPTED if event.interrupted else RankStatus.EXITED)


def _is_own_fault(attempt: Attempt, failure: Failure) -> bool:
    """A trial that is halted in a report is left to end by itself, and can fail at that: in its last save, say."""
    return attempt.order.report > 0 and failure.kind == "process" and not attempts.blames_peer(failure)
