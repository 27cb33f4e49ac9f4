"""Tracks which nodes hold a job's memory snapshots, and decides which are kept and which an attempt resumes from.

`fleet.core.checkpoints` decides that a snapshot is whole, by the rules for any checkpoint, and calls `keep`. Each
node's share is then copied by the next node of the gang. An older snapshot goes only when a newer one is as safe.
"""

import hashlib
from collections import defaultdict

from fleet.core import changes, recovered_commits
from fleet.model import features
from fleet.model.attempts import Attempt
from fleet.model.checkpoints import CommittedCheckpoint, Part
from fleet.model.commands import Decision, SetSnapshotOrder
from fleet.model.events import SnapshotCopied
from fleet.model.jobs import Job
from fleet.model.memory_snapshots import (
    Commit,
    Holder,
    JobSnapshots,
    MemorySnapshot,
    Share,
    ShareLocation,
    SnapshotLocation,
    SnapshotOrder,
    SnapshotUpload,
)
from fleet.model.state import State

_COPY_AGAIN_AFTER_S = 3.0


def judge(out: Decision, job: Job, attempt: Attempt, report: int) -> bool:
    """Let nodes free this report's parts unless `keep` follows. Returns False if they may have done so already."""
    if job.snapshots is None:
        job.snapshots = JobSnapshots(hashlib.sha256(f"{out.seed} {job.id} snapshots".encode()).hexdigest())
    snapshots = job.snapshots
    if snapshots.token != attempt.token:
        snapshots.token, snapshots.judged = attempt.token, 0
    is_new, snapshots.judged, snapshots.changed = report > snapshots.judged, max(report, snapshots.judged), True
    return is_new


def keep(out: Decision, job: Job, attempt: Attempt, point: CommittedCheckpoint, parts: list[Part]) -> None:
    assert job.snapshots
    ring = list(dict.fromkeys(rank.node for rank in attempt.ranks if not rank.status.is_lost))
    following = dict(zip(ring, ring[1:] + ring[:1], strict=True)) if len(ring) > 1 else {}
    ranks_on: dict[str, list[int]] = defaultdict(list)
    for part in parts:
        if not part.empty:
            ranks_on[attempt.ranks[part.rank].node].append(part.rank)
    if not ranks_on.keys() <= set(ring):
        return
    shares = [Share(ranks, [node], following.get(node)) for node, ranks in ranks_on.items()]
    disjoint = len(parts) == 1 or parts[0].parts > 1
    job.snapshots.kept.append(MemorySnapshot(point, parts[0].folder, parts[0].metrics, shares, disjoint))
    if not (attempt.snapshots or following or attempt.exited):
        changes.log(out, job, "it has one node, so its snapshots outlive a rank, but not that node")
    attempt.snapshots, attempt.saved_at = attempt.snapshots + 1, out.now
    job.features = sorted({*job.features, features.MEMORY_SNAPSHOTS})


def record_copy(out: Decision, job: Job, event: SnapshotCopied) -> None:
    for snapshot in job.snapshots.kept if job.snapshots else ():
        for share in snapshot.shares:
            is_answer = (snapshot.point.id, share.copier, share.ranks) == (event.snapshot_id, event.node, event.ranks)
            if job.snapshots and is_answer:
                share.copier = None
                job.snapshots.changed |= not snapshot.is_copying  # Or else each of N answers would rewrite N orders.
                if event.error:
                    changes.warn_once(out, job, f"node {event.node} cannot copy its peer's snapshots: {event.error}")
                else:
                    share.holders.append(event.node)


def record_read(out: Decision, job: Job) -> None:
    """The copying waits a little, so that it does not slow the ranks that are still loading."""
    if job.snapshots and job.snapshots.copy_again_at is None:
        job.snapshots.copy_again_at = out.now + _COPY_AGAIN_AFTER_S


def _copy_again(snapshots: JobSnapshots, attempt: Attempt) -> None:
    gang = [rank.node for rank in attempt.ranks if not rank.status.is_lost]
    for snapshot in snapshots.kept[-1:]:
        for share in snapshot.shares if snapshot.point.attempt < attempt.number or attempt.generation else ():
            if len(share.holders) == 1 and not share.copier:
                nearest_first = gang[share.ranks[0] :] + gang[: share.ranks[0]]
                share.copier = next((name for name in nearest_first if name not in share.holders), None)
                snapshots.changed = True


def forget_node(out: Decision, job: Job, name: str) -> None:
    """The node's worker has gone, and its memory with it."""
    assert job.snapshots
    snapshots, before = job.snapshots, resume_point(job)
    snapshots.ordered.pop(name, None)
    for share in (share for snapshot in snapshots.kept for share in snapshot.shares):
        share.holders = [holder for holder in share.holders if holder != name]
        share.copier = None if share.copier == name else share.copier
    if snapshots.commit and name in snapshots.commit.uploading:
        _reassign_upload(snapshots, snapshots.commit, name)
    _drop_superseded(job)
    if before and not snapshots.kept:
        changes.warn(out, job, f"{describe(before)} is lost: node {name} had the only copy of a part of it")
    snapshots.changed = True


def _reassign_upload(snapshots: JobSnapshots, commit: Commit, gone: str) -> None:
    """Have the other holders upload what a node had yet to. If some part has none, the commit is off."""
    ranks = set(commit.uploading.pop(gone))
    shares = [share for each in snapshots.kept if each.point.id == commit.snapshot.point.id for share in each.shares]
    for share in shares:
        if share.holders and ranks.issuperset(share.ranks):
            commit.uploading.setdefault(share.holders[0], []).extend(share.ranks)
            ranks.difference_update(share.ranks)
    if ranks:
        snapshots.commit = None


def describe(snapshot: MemorySnapshot) -> str:
    return f"the snapshot of attempt {snapshot.point.attempt}, report {snapshot.point.index}"


def resume_point(job: Job) -> MemorySnapshot | None:
    """The newest snapshot, unless a committed checkpoint is as new."""
    _drop_superseded(job)
    return job.snapshots.kept[-1] if job.snapshots and job.snapshots.kept else None


def locate(state: State, job: Job, snapshot: MemorySnapshot) -> SnapshotLocation:
    assert job.snapshots
    shares = tuple(_locate_share(state, snapshot, share) for share in snapshot.shares)
    return SnapshotLocation(job.snapshots.key, snapshot.metrics, shares)


def update_orders(state: State, out: Decision, job: Job) -> None:
    """Drop what has been superseded, and tell the nodes what has changed."""
    if (snapshots := job.snapshots) is None:
        return
    if snapshots.copy_again_at is not None and out.now >= snapshots.copy_again_at:
        snapshots.copy_again_at = None
        if job.attempt:
            _copy_again(snapshots, job.attempt)
    _drop_superseded(job)
    if not snapshots.changed:
        return
    copies: dict[str, list[ShareLocation]] = defaultdict(list)
    names = {rank.node for rank in job.attempt.ranks if not rank.status.is_lost} if job.attempt else set()
    settled = snapshots.judged
    for snapshot in snapshots.kept:
        for share in snapshot.shares:
            names.update(share.holders)
            if share.copier:
                copies[share.copier].append(_locate_share(state, snapshot, share))
        if snapshot.is_copying and job.attempt and snapshot.point.attempt == job.attempt.number:
            settled = min(settled, snapshot.point.index - 1)
    if not (snapshots.kept or (job.attempt and job.attempt.token == snapshots.token)):
        names.clear()
    ids = tuple(snapshot.point.id for snapshot in snapshots.kept)
    ordered = {name: state.nodes[name].info.incarnation for name in sorted({*names, *copies})}
    withdraw(out, job, keeping=ordered)
    for name, incarnation in ordered.items():
        order = SnapshotOrder(snapshots.key, ids, snapshots.token, settled, tuple(copies[name]), _upload(job, name))
        out.writes.append(SetSnapshotOrder(incarnation, job.id, order))
    snapshots.ordered, snapshots.changed = ordered, False


def withdraw(out: Decision, job: Job, keeping: dict[str, str] | None = None) -> None:
    """Have nodes free all of the job's snapshots, unless they are among `keeping`."""
    for name, incarnation in job.snapshots.ordered.items() if job.snapshots else ():
        if name not in (keeping or ()):
            out.writes.append(SetSnapshotOrder(incarnation, job.id, None))


def release(out: Decision, job: Job) -> None:
    """The job is over."""
    if snapshot := resume_point(job):
        tell = changes.log if job.outcome == "cancelled" else changes.warn
        tell(out, job, f"{describe(snapshot)} is newer than any checkpoint, and ends with the job")
    withdraw(out, job)
    job.snapshots = None


def _drop_superseded(job: Job) -> None:
    if (snapshots := job.snapshots) is None:
        return
    latest = job.resume_point
    floor = recovered_commits.recency(latest)[:2] if latest and latest.job_id == job.id else (0, 0)
    kept = [each for each in snapshots.kept if (each.point.attempt, each.point.index) > floor]
    kept = [each for each in kept if each.point.attempt > (job.steering.rebased or 0)]
    # The holders of one that is being committed may leave as soon as they have uploaded their parts.
    committing = snapshots.commit and snapshots.commit.snapshot.point.id
    kept = [each for each in kept if each.point.id == committing or all(share.holders for share in each.shares)]
    # A copy may have failed because its source has just died, so that alone does not replace a snapshot that has one.
    settled = [position for position, each in enumerate(kept) if not each.is_copying]
    replicated = [position for position in settled if kept[position].is_replicated]
    kept = [each for at, each in enumerate(kept) if at >= max(settled, default=0) or at in replicated[-1:]]
    if len(kept) < len(snapshots.kept):
        snapshots.kept, snapshots.changed = kept, True


def _locate_share(state: State, snapshot: MemorySnapshot, share: Share) -> ShareLocation:
    nodes = (state.nodes[name].info for name in share.holders)
    holders = tuple(Holder(info.name, info.address, info.snapshot_port) for info in nodes)
    return ShareLocation(snapshot.point.id, tuple(share.ranks), holders)


def _upload(job: Job, name: str) -> SnapshotUpload | None:
    commit = job.snapshots.commit if job.snapshots else None
    if commit is None or name not in commit.uploading:
        return None
    snapshot, ranks = commit.snapshot, tuple(commit.uploading[name])
    compared = 0 if snapshot.disjoint else snapshot.part_count
    return SnapshotUpload(
        snapshot.point.id, ranks, snapshot.folder, snapshot.disjoint, job.root, job.anchor, compared, commit.clashes
    )
