"""Commits a job's newest memory snapshot when the job stops for a while, so that its nodes' memory is not needed.

The holders upload their parts under a `SnapshotOrder`, so this works with no live attempt, and from a peer's copy.
Unless the parts are known to be disjoint, their names are first compared, as `fleet.core.name_clashes` describes.
"""

from collections import defaultdict
from dataclasses import replace

from fleet.core import changes, checkpoints, memory_snapshots
from fleet.model import layout
from fleet.model.checkpoints import Clashes, Manifest, Part
from fleet.model.commands import CompareNames, Decision, WriteManifest
from fleet.model.events import ManifestWritten, NamesCompared, SnapshotNamed, SnapshotUploaded
from fleet.model.jobs import Job
from fleet.model.memory_snapshots import Commit, JobSnapshots, MemorySnapshot
from fleet.model.nodes import Node
from fleet.model.state import State

REASON = "committing its newest snapshot"
_QUEUED_S = 60.0
"""How long a job may wait for its restart with its progress only in memory. It is also the pause between tries."""


def is_busy(state: State, out: Decision, job: Job) -> bool:
    """For a job whose ranks have exited: begin a commit if one is due, and return whether one is under way."""
    if (snapshots := job.snapshots) is None:
        return False
    snapshot = memory_snapshots.resume_point(job)
    commit = snapshots.commit
    if commit and commit.uploading and (job.outcome == "cancelled" or commit.snapshot.point.id not in _ids(snapshots)):
        snapshots.commit, snapshots.changed = None, True
    if snapshot and not snapshots.commit and _is_due(state, out, job, snapshots, snapshot):
        uploading: dict[str, list[int]] = defaultdict(list)
        for share in snapshot.shares:
            uploading[share.holders[0]] += share.ranks
        snapshots.commit, snapshots.changed = Commit(snapshot, dict(uploading)), True
    return snapshots.commit is not None


def deadlines(job: Job) -> list[float | None]:
    if not (job.snapshots and job.snapshots.kept):
        return []
    if job.attempt:
        return [job.snapshots.copy_again_at]
    return [job.snapshots.commit_after, (job.attempts[-1].ended_at or 0) + _QUEUED_S]


def reroute(out: Decision, job: Job, problem: str) -> None:
    """A node could not read the snapshot that its attempt was to resume from. The holders may still reach storage."""
    origin = job.attempts[-1].resume_from
    for snapshot in job.snapshots.kept if job.snapshots else ():
        snapshot.unreadable |= origin is not None and snapshot.point.id == origin.id
    changes.warn(out, job, f"{problem}; the job goes on from storage, with that snapshot if it can be committed")


def record_names(out: Decision, job: Job, event: SnapshotNamed) -> None:
    commit = _commit_of(job, event.snapshot_id)
    if commit and not commit.clashes and not event.names.keys() <= commit.names.keys():
        commit.names |= event.names
        _compare_names(out, job, commit)


def record_clashes(job: Job, event: NamesCompared) -> None:
    if job.snapshots and (commit := _commit_of(job, event.checkpoint_id)) and not commit.clashes:
        commit.clashes, commit.names, job.snapshots.changed = event.clashes, {}, True


def record_upload(out: Decision, job: Job, event: SnapshotUploaded) -> None:
    commit = _commit_of(job, event.snapshot_id)
    if commit is None or commit.uploading.get(event.node) != event.ranks:
        return
    if event.error:
        _give_up(out, job, commit, f"on node {event.node}: {event.error}")
        return
    del commit.uploading[event.node]
    commit.file_counts |= dict(zip(event.ranks, event.file_counts, strict=True))
    if not commit.uploading:
        snapshot, point = commit.snapshot, commit.snapshot.point
        commit.manifest = Manifest(
            point.id, checkpoints.take_number(job), job.id, point.attempt, point.index, snapshot.folder,
            snapshot.metrics, sorted(commit.file_counts), [], out.now, point.lineage,
        )  # fmt: skip
        _send_manifest(out, job, commit, commit.manifest)


def record_manifest(state: State, out: Decision, job: Job, event: ManifestWritten) -> bool:
    """Returns whether the answer was for a snapshot."""
    commit = _commit_of(job, event.checkpoint_id)
    if job.snapshots is None or commit is None or (manifest := commit.manifest) is None:
        return False
    if problem := event.error or checkpoints.lacks_shards(event.contents):
        _give_up(out, job, commit, problem)
        return True
    job.snapshots.commit, job.snapshots.changed = None, True
    path = layout.join(job.root, layout.slot(manifest.id), manifest.folder)
    changes.log(out, job, f"{memory_snapshots.describe(commit.snapshot)} is committed as {path}")
    if commit.snapshot.point.unscored == "missing":
        checkpoints.warn_of_missing_score(out, job, manifest.id)
    checkpoints.add_committed(state, out, job, replace(commit.snapshot.point, number=manifest.number, path=path))
    return True


def take_over(out: Decision, job: Job) -> None:
    commit = job.snapshots.commit if job.snapshots else None
    if commit and commit.manifest:
        _send_manifest(out, job, commit, commit.manifest)
        checkpoints.record_republished(job, commit.manifest.id)
    elif commit:
        _compare_names(out, job, commit)


def _is_due(state: State, out: Decision, job: Job, snapshots: JobSnapshots, snapshot: MemorySnapshot) -> bool:
    last = job.attempts[-1]
    if job.outcome or (out.now < snapshots.commit_after and not snapshot.unreadable):
        return False
    has_waited = last.ended_at is not None and out.now >= last.ended_at + _QUEUED_S
    is_closing = not last.succeeded and any(_is_closing(state.nodes[name]) for name in snapshots.ordered)
    return last.order.stop == "pause" or job.halted or snapshot.unreadable or has_waited or is_closing


def _is_closing(node: Node) -> bool:
    return node.info.leaving or (node.closure is not None and node.closure.kind == "drained")


def _ids(snapshots: JobSnapshots) -> list[str]:
    return [snapshot.point.id for snapshot in snapshots.kept]


def _commit_of(job: Job, snapshot_id: str) -> Commit | None:
    commit = job.snapshots.commit if job.snapshots else None
    return commit if commit and commit.snapshot.point.id == snapshot_id else None


def _compare_names(out: Decision, job: Job, commit: Commit) -> None:
    snapshot = commit.snapshot
    if len(commit.names) == snapshot.part_count:
        blank = Clashes(snapshot.point.index, snapshot.folder)
        out.sends.append(CompareNames(job.id, job.root, snapshot.point.id, dict(commit.names), blank))


def _send_manifest(out: Decision, job: Job, commit: Commit, manifest: Manifest) -> None:
    parts = tuple(Part(rank, 0, manifest.folder, "", listed=commit.file_counts[rank]) for rank in manifest.ranks)
    out.sends.append(WriteManifest(job.id, job.root, manifest, job.anchor, parts))


def _give_up(out: Decision, job: Job, commit: Commit, problem: str) -> None:
    """What was uploaded stays, for the next try or for `fleet gc`."""
    assert job.snapshots
    snapshots, snapshot = job.snapshots, commit.snapshot
    snapshots.commit, snapshots.commit_after, snapshots.changed = None, out.now + _QUEUED_S, True
    if snapshot.unreadable:
        snapshots.kept = [each for each in snapshots.kept if each.point.id != snapshot.point.id]
    held = memory_snapshots.resume_point(job)
    fate = "is still in its nodes' memory" if held and held.point.id == snapshot.point.id else "is lost"
    changes.warn_once(out, job, f"{memory_snapshots.describe(snapshot)} could not be committed, and {fate}: {problem}")
