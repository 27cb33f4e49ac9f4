"""The invariants about checkpoints: what may be committed, and what may be deleted."""

from collections import defaultdict
from dataclasses import dataclass, field

from fleet.model import commands, layout, limits
from fleet.model.checkpoints import Part
from tests.core.simulator.scenario import ALIGNED
from tests.core.simulator.uploads import names_of


@dataclass
class Reported:
    """What the ranks really handed over for one checkpoint."""

    token: str
    shared: bool
    parent: str | None
    """The checkpoint that its attempt really went on from."""
    parts: dict[int, Part] = field(default_factory=dict)
    position: int = -1
    """When its leading rank reported it, among all reports of the simulation."""


class CheckpointAudit:
    def __init__(self, world):
        self._world = world
        self.may_linger = set()
        """Manifests that storage would not delete, or that a former leader wrote behind its successor's back."""
        self._reported = {}
        self._count = 0
        self._kept = defaultdict(dict)
        self._published = set()
        self._committed = set()
        self._discarded = set()
        self._condemned = set()
        self.accepted = {}
        """The checkpoint that each accepted job starts from."""
        self.spared = set()
        """Jobs that have had a deletion refused."""

    def kept(self, job_id):
        return sorted(self._kept[job_id].values(), key=lambda checkpoint: checkpoint.number)

    def reported(self, plan, checkpoint_id, part, shared):
        origin = plan.attempt.resume_from if self._world.work[plan.job_id].resumes else None
        reported = self._reported.setdefault(checkpoint_id, Reported(plan.attempt.token, shared, origin and origin.id))
        reported.parts[part.rank] = part
        self._count += 1
        if part.rank == 0 or not shared:
            reported.position = self._count

    def step(self, decision, state):
        for write in decision.writes:
            if isinstance(write, commands.RememberCheckpoint) and write.checkpoint.id in self._condemned:
                self._kept[write.job_id][write.checkpoint.id] = write.checkpoint
            elif isinstance(write, commands.RememberCheckpoint):
                self._commit(decision.jobs[write.job_id], write.checkpoint)
            elif isinstance(write, commands.ForgetCheckpoint) and write.checkpoint_id in self._kept[write.job_id]:
                self._forget(decision.jobs[write.job_id], write.checkpoint_id)
        for send in decision.sends:
            if isinstance(send, commands.WriteManifest):
                self._publish(state.jobs[send.job_id], send)
            elif isinstance(send, commands.DeleteCheckpoint):
                assert send.checkpoint_id not in self._kept[send.job_id], "a committed checkpoint was deleted"
                self._discarded.add(send.checkpoint_id)
            if not isinstance(send, commands.StartRank):
                assert send.job_id in state.jobs, "a job ended with a request to storage unanswered"
        for write in decision.writes:
            if (
                isinstance(write, commands.AppendLog)
                and "has made no progress" in write.text
                and "upload" in write.text
            ):
                assert decision.jobs[write.job_id].outcome == "cancelled", "an upload that was moving was given up"

    def deleting(self, job_id, checkpoint_id):
        """Storage is about to delete it. Whatever was ever a checkpoint needs its proof at this very moment."""
        storage, finished = self._world.storage, self._world.audit.finished
        if checkpoint_id not in self._committed or not storage.files.get(checkpoint_id):
            return
        assert checkpoint_id in self._condemned, "a checkpoint was deleted with no decision of retention's"
        users = [other for other, start in self.accepted.items() if start == checkpoint_id and other not in finished]
        assert not users, "a checkpoint that an accepted job starts from was deleted"
        heirs = [name for name in storage.manifests if self._descends(name, checkpoint_id)]
        assert any(map(storage.looks_whole, heirs)), "no whole checkpoint has gone on from the one that was deleted"

    def _descends(self, name, ancestor):
        one, other = self._reported[name], self._reported[ancestor]
        if one.token == other.token:
            return one.position > other.position
        return one.parent is not None and (one.parent == ancestor or self._descends(one.parent, ancestor))

    def left_by(self, job):
        storage, kept = self._world.storage, self._kept[job.id]
        assert all(storage.is_intact(name) or name in storage.damaged for name in kept), "a checkpoint was lost"
        stored = {name for name, manifest in storage.manifests.items() if manifest.job_id == job.id}
        allowed = self.may_linger | {checkpoint.id for checkpoint in job.damaged}
        assert stored - allowed <= kept.keys(), "a manifest was left behind"
        starts = {other.spec.start_from for other in self._world.audit.finished.values()}
        if job.spec.keep_checkpoints and job.id not in self.spared and not job.damaged:
            newest = [c for c in kept.values() if c.lineage == self.kept(job.id)[-1].lineage and c.path not in starts]
            assert sum(_is_ranked(c, job.spec) for c in newest) <= job.spec.keep_checkpoints + 1, "too much was kept"
        token = job.attempts[-1].token if job.attempts else None
        made = [name for name, reported in self._reported.items() if reported.token == token]
        if made and self._world.work[job.id].style in ALIGNED and job.id not in self.spared:
            last = max(made, key=lambda name: self._reported[name].position)
            if [last] == [checkpoint.id for checkpoint in self.kept(job.id)[-1:]]:
                assert not job.error or job.error.type != "StorageError", "a job failed though its work is safe"
            else:
                assert job.state != "succeeded", "a job succeeded without its last checkpoint"

    def _publish(self, job, command):
        manifest = command.manifest
        reported = self._reported[manifest.id]
        assert job.attempt.token == reported.token, "a stale attempt's checkpoint was published"
        if manifest.id in self._published:
            return
        self._published.add(manifest.id)
        assert manifest.id not in self._discarded
        manifest = self._world.storage.complete(command)
        assert manifest, "a manifest is to be made from lists that were never stored"
        keys = {file.key for file in manifest.files}
        assert keys <= self._world.storage.files[manifest.id], "a manifest names files that were never stored"
        alone = reported.shared and not any(rank.reports for rank in job.attempt.ranks[1:])
        ranks = [0] if alone else sorted(reported.parts)
        union = {}
        for rank in ranks:
            union |= {f".fleet-ranks/{rank}/{path}" if path in union else path: str(rank) for path in names_of(rank)}
        assert {file.path: file.sha256 for file in manifest.files} == union, "not the ranks' union"
        if reported.shared and not alone:
            assert len({part.ordinal for part in reported.parts.values()}) == 1, "parts from different steps"
            for name, other in self._reported.items():
                if other.token == reported.token and other.shared and name < manifest.id:
                    assert other.parts.keys() <= reported.parts.keys(), "a contributor's part is missing"

    def _commit(self, job, checkpoint):
        assert checkpoint.id in self._published - self._committed - self._discarded
        assert checkpoint.id in self._world.storage.manifests, "a checkpoint counts before its manifest is stored"
        self._committed.add(checkpoint.id)
        place = checkpoint.attempt, self._reported[checkpoint.id].position
        for other in self._kept[job.id].values():
            newer = place > (other.attempt, self._reported[other.id].position)
            assert newer == (checkpoint.number > other.number), "checkpoints are numbered out of order"
        self._kept[job.id][checkpoint.id] = checkpoint

    def _forget(self, job, checkpoint_id):
        kept = self.kept(job.id)
        checkpoint = self._kept[job.id].pop(checkpoint_id)
        if any(each.id == checkpoint_id for each in job.damaged):
            assert not self._world.storage.is_intact(checkpoint_id), "an intact checkpoint was called damaged"
            return
        self._condemned.add(checkpoint_id)
        assert checkpoint != kept[-1], "the latest checkpoint was deleted"
        assert _is_ranked(checkpoint, job.spec), "an unranked checkpoint was deleted"
        count = job.spec.keep_checkpoints or (limits.SNAPSHOTS_KEPT if layout.is_snapshot(checkpoint_id) else None)
        assert count, "a job that keeps everything lost a checkpoint"
        rivals = [other for other in kept if other != checkpoint and not _beats(checkpoint, other, job.spec)]
        assert len(rivals) >= count, "one of the best checkpoints was deleted"
        attempt = job.attempt
        if attempt and attempt.resume_from == checkpoint:
            for run in self._world.runs():
                fetching = run.attempt.token == attempt.token and run.attempt.preparing
                assert not fetching or attempt.ranks[run.rank].status.has_ended, "a resume point was deleted in use"


def _is_ranked(checkpoint, spec):
    return checkpoint.score is not None or not spec.checkpoint_score


def _beats(one, other, spec):
    if one.score == other.score:
        return one.number > other.number
    if one.score is None or other.score is None:
        return other.score is None
    return (one.score > other.score) == (spec.checkpoint_order == "max")
