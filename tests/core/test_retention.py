"""Which committed checkpoints are deleted, and which never are."""

from dataclasses import replace

import pytest

from fleet.core import retention
from fleet.model import commands, events, layout, limits
from fleet.model.checkpoints import CommittedCheckpoint, Part
from fleet.model.jobs import Job
from fleet.model.spec import JobSpec
from tests.core.harness import kept


@pytest.fixture(autouse=True)
def _a_node(core):
    core.node("a", 4)


def stored(core):
    return sorted(manifest.index for manifest in core.manifests.values())


@pytest.mark.parametrize(
    ("spec", "survivors"),
    [
        ({}, [1, 2, 3, 4, 5]),
        ({"keep_checkpoints": 2}, [4, 5]),
        ({"keep_checkpoints": 1, "checkpoint_score": "s"}, [2, 3, 5]),
        ({"keep_checkpoints": 2, "checkpoint_score": "s"}, [2, 3, 5]),
        ({"keep_checkpoints": 2, "checkpoint_score": "s", "checkpoint_order": "min"}, [1, 3, 4, 5]),
    ],
)
def test_the_best_the_latest_and_the_unranked_survive(core, spec, survivors):
    job = core.submit(**spec)
    for index, score in enumerate((0.0, 9.0, None, -3.0, 2.0), 1):
        core.save(job, 0, index, score=score if "checkpoint_score" in spec else None)
    assert kept(job) == stored(core) == survivors


def test_a_missing_score_is_pointed_out_once(core):
    job = core.submit(keep_checkpoints=1, checkpoint_score="accuracy")
    core.save(job, 0, 1)
    core.save(job, 0, 2)
    assert ["no number for 'accuracy'" in warning for warning in job.warnings] == [True]


def test_nan_ranks_last_only_once_there_is_a_number_to_prefer_and_interim_saves_always_do(core):
    job = core.submit(keep_checkpoints=1, checkpoint_score="s")
    for index, metrics in enumerate(['{"s": NaN}', '{"interim":true}', '{"s": NaN}', '{"interim":true}'], 1):
        core.save(job, 0, index, metrics=metrics)
    assert stored(core) == [1, 3, 4]
    core.save(job, 0, 5, score=1.0)
    assert (stored(core), job.warnings) == ([5], [])


def resume(core, job, *, reads=True):
    core.crash(job)
    core.wait(30)
    core.rank(job, events.RankClaimed, 0, 100)
    if reads:
        core.rank(job, events.RankResumed, 0)


@pytest.mark.parametrize(
    ("reads", "step", "evidence"), [(False, 31, "no rank was seen to read it"), (True, 1, "that was at step 20")]
)
def test_an_attempt_that_starts_again_deletes_none_of_the_earlier_checkpoints(core, reads, step, evidence):
    job = core.submit(keep_checkpoints=2, max_failures=-1)
    core.save(job, 0, 1, step=10)
    core.save(job, 0, 2, step=20)
    resume(core, job, reads=reads)
    for index in (3, 4, 5):
        core.save(job, 0, index, step=step + index)
    assert [evidence in warning for warning in job.warnings] == [True]
    resume(core, job)
    core.save(job, 0, 6, step=100)
    core.exit(job)
    assert stored(core) == [1, 2, 5, 6]


def test_an_attempt_that_resumes_supersedes_the_earlier_checkpoints(core):
    job = core.submit(keep_checkpoints=1, max_failures=-1)
    core.save(job, 0, 1, step=10)
    resume(core, job)
    core.save(job, 0, 2, step=10)
    assert (stored(core), job.warnings) == ([2], [])


def test_a_job_deletes_nothing_of_its_run_before_it_has_committed(core):
    job = core.submit(keep_checkpoints=1)
    job.checkpoints = [CommittedCheckpoint(f"old.1.00000{n}", n, "old", 1, n, f"/s/{n}") for n in (1, 2)]
    core.crash(job)
    assert (job.state, core.seen(commands.DeleteCheckpoint)) == ("failed", [])


@pytest.mark.parametrize("naming", ["start_from", "command", "env", "params", "needs"])
def test_a_job_accepted_just_before_a_checkpoint_is_condemned_saves_it(core, naming):
    owner = core.submit(keep_checkpoints=1)
    first = core.save(owner, 0, 1)
    path = f"/another/mount/checkpoints/{first}/checkpoint"
    given = {"start_from": path, "command": ["x", f"--from={path}/w.pt"], "env": {"W": path}, "params": {"a": [path]}}
    spec = JobSpec(**{"command": ["x"], **({naming: given[naming]} if naming in given else {})})
    follower = Job("follower", spec, "/s", "/s", "/s/follower", core.now, needs=[first] if naming == "needs" else [])
    core.inbox.append(events.Submitted(follower))
    core.save(owner, 0, 2)
    assert (stored(core), core.seen(commands.ClearDeletionMark)) == (
        [1, 2],
        [commands.ClearDeletionMark(first, deleted=False)],
    )
    core.exit(follower)
    assert stored(core) == [2]


def test_a_checkpoint_is_spared_and_resumed_from_when_its_successor_is_not_whole(core):
    job = core.submit(keep_checkpoints=1, max_failures=1)
    first = core.save(job, 0, 1)
    core.storage_answers = False
    core.tell(events.ManifestWritten(job.id, second := core.save(job, 0, 2)))
    assert core.seen(commands.DeleteCheckpoint)[0].successors == (second,)
    core.tell(events.DeletionEnded(job.id, first, "it is damaged", intact=True, damaged=second))
    core.crash(job)
    assert job.attempt.resume_from.id == first


def test_files_whose_manifest_could_not_be_written_stay_until_a_later_commit(core):
    job = core.submit()
    core.storage_answers = False
    core.tell(events.ManifestWritten(job.id, first := core.save(job, 0, 1), "503"))
    assert core.seen(commands.DeleteCheckpoint) == []
    core.storage_answers = True
    second = core.save(job, 0, 2)
    assert [(each.checkpoint_id, each.successors) for each in core.seen(commands.DeleteCheckpoint)] == [
        (first, (second,))
    ]


def test_nothing_is_deleted_or_started_until_a_job_has_been_checked_after_a_failover(core):
    job = core.submit(keep_checkpoints=1, max_failures=1)
    core.save(job, 0, 1)
    core.tell(events.TookOver(server_changed=True))
    core.save(job, 0, 2)
    core.crash(job)
    assert (stored(core), job.attempt, core.submit().state) == ([1, 2], None, "running")
    core.tell(events.StorageChecked(job.id, [], 1))
    assert (stored(core), job.attempt.number) == ([2], 2)


@pytest.mark.parametrize(("ending", "attempts"), [("exit", [(1,)]), ("crash", [])])
def test_what_a_lost_node_uploaded_unheard_goes_only_once_a_later_attempt_has_superseded_it(core, ending, attempts):
    job = core.submit()
    core.node("b")
    core.lose("a")
    getattr(core, ending)(job)
    assert job.finished_at is not None
    assert [each.attempts for each in core.seen(commands.DeleteStrayUploads)] == attempts


def test_a_job_recovered_in_the_midst_of_a_deletion_starts_it_afresh(core):
    first = CommittedCheckpoint("job.1.000001", 0, "job", 1, 1, "/s/job/checkpoints/job.1.000001/c")
    job = Job("job", JobSpec(command=["x"]), "/s", "/s", "/s/job", core.now, checkpoints=[first], attempts_seen=1)
    job.condemned, job.uncommitted = {first.id: "a mark that Redis has lost"}, [replace(first, path="")]
    core.tell(events.Submitted(job))
    core.rank(job, events.RankResumed, 0)
    core.save(job, 0, 2)
    core.exit(job)
    assert (job.state, kept(job), core.seen(commands.DeleteCheckpoint)) == ("succeeded", [1, 2], [])


def test_deletions_that_fall_behind_the_commits_are_made_up_in_one_batch(core):
    job = core.submit(keep_checkpoints=1)
    first = core.save(job, 0, 1)
    core.storage_answers = False
    for index in range(2, 12):
        core.tell(events.ManifestWritten(job.id, latest := core.save(job, 0, index)))
    assert len(core.seen(commands.DeleteCheckpoint)) == 1
    core.tell(events.DeletionEnded(job.id, first))
    assert [each.successors for each in core.seen(commands.DeleteCheckpoint)[1:]] == [(latest,)] * 9


def test_only_the_newest_folder_snapshots_are_kept_by_default(core):
    job = core.submit()
    core.save(job, 0, 1)
    for index in range(2, 10):
        core.save(job, 0, index, complete=True, suffix=layout.SNAPSHOT)
    assert stored(core) == [1, *range(10 - limits.SNAPSHOTS_KEPT, 10)]


def test_a_snapshot_whose_score_is_unknown_is_kept_since_it_may_be_the_best(core):
    job = core.submit(keep_checkpoints=1, checkpoint_score="accuracy", checkpoint_order="max")
    for index in range(1, 4):
        core.save(job, 0, index, complete=True, suffix=layout.SNAPSHOT)
    assert stored(core) == [1, 2, 3]


def test_a_job_that_keeps_everything_does_not_search_its_checkpoints_at_each_commit(core, monkeypatch):
    searches = []
    monkeypatch.setattr(retention, "prune", lambda *arguments: searches.append(arguments))
    job = core.submit()
    core.save(job, 0, 1)
    assert (kept(job), searches) == ([1], [])


def test_nothing_is_deleted_before_its_successors_manifest_is_stored(core):
    job = core.submit(keep_checkpoints=1)
    core.save(job, 0, 1)
    core.storage_answers = False
    core.save(job, 0, 2)
    assert core.seen(commands.DeleteCheckpoint) == []


def test_a_checkpoint_is_kept_for_just_as_long_as_a_live_job_starts_from_it(core):
    owner = core.submit(keep_checkpoints=1)
    core.save(owner, 0, 1)
    follower = core.submit(start_from=owner.checkpoints[0].path)
    core.save(owner, 0, 2)
    core.ask(owner, "pause")
    core.exit(owner, code=-15)
    assert stored(core) == [1, 2]
    core.exit(follower)
    assert stored(core) == [2]


def test_the_resume_point_is_kept_until_every_rank_has_fetched_it(core):
    job = core.submit(workers=2, keep_checkpoints=1, max_failures=1)
    core.save(job, 0, 1, complete=True)
    core.crash(job)
    core.rank(job, events.RankClaimed, 0, 100)
    core.rank(job, events.RankClaimed, 1, None)
    core.rank(job, events.RankResumed, 0)
    core.save(job, 0, 2, complete=True)
    assert stored(core) == [1, 2]
    core.rank(job, events.RankClaimed, 1, 101)
    core.save(job, 0, 3, complete=True)
    assert stored(core) == [3]


@pytest.mark.parametrize(("then", "survivors"), [("saves", [1, 2, 3]), ("succeeds", [1, 2]), ("fails", [1, 2])])
def test_a_damaged_checkpoint_is_passed_over_and_never_deleted(core, then, survivors):
    job = core.submit(max_failures=1)
    core.save(job, 0, 1)
    core.save(job, 0, 2)
    core.crash(job)
    core.crash(job, kind="checkpoint", message="shard0 does not match its hash")
    assert (job.attempt.resume_from.index, job.failures, stored(core)) == (1, 1, [1, 2])
    assert "shard0 does not match its hash; falling back" in job.warnings[-1]
    {"saves": lambda job: core.save(job, 0, 3), "succeeds": core.exit, "fails": core.crash}[then](job)
    assert stored(core) == survivors


def test_a_manifest_that_a_former_leader_writes_late_is_deleted_again(core):
    job = core.submit(keep_checkpoints=1)
    core.storage_answers = False
    first = core.save(job, 0, 1)
    core.storage_answers = True
    core.tell(events.TookOver())
    core.save(job, 0, 2)
    core.manifests[first] = core.seen(commands.WriteManifest)[0].manifest
    core.tell(events.ManifestWritten(job.id, first))
    assert stored(core) == [2]


def test_a_job_ends_once_its_deletions_are_answered_even_with_an_error(core):
    job = core.submit(keep_checkpoints=1)
    first = core.save(job, 0, 1)
    core.storage_answers = False
    core.tell(events.ManifestWritten(job.id, core.save(job, 0, 2)))
    core.exit(job)
    assert job.reason == "deleting old checkpoints"
    core.tell(events.DeletionEnded(job.id, first, "denied"))
    assert (job.state, job.warnings) == ("succeeded", [f"could not delete checkpoint {first}: denied"])


def ask_to_delete(core, job, index):
    core.rank(job, events.DeletionAsked, 0, f"at{index}")


def save_named(core, job, index, score=None, *, upload=True):
    checkpoint_id = layout.checkpoint_id(job.id, job.attempt.number, index)
    core.rank(job, events.PartReported, 0, checkpoint_id, index, index, True, Part(0, 0, f"at{index}", "{}", score))
    if upload:
        core.upload(job, 0, checkpoint_id)
    return checkpoint_id


def test_a_checkpoint_that_its_program_deletes_goes_once_it_is_neither_the_latest_nor_needed(core):
    job = core.submit()
    for index in (1, 2, 3):
        save_named(core, job, index)
    reader = core.submit(start_from=job.checkpoints[1].path)
    for index in (1, 2, 3, 9):
        ask_to_delete(core, job, index)
    assert kept(job) == stored(core) == [2, 3]
    save_named(core, job, 4)
    assert kept(job) == stored(core) == [2, 4]
    core.exit(reader)
    assert kept(job) == stored(core) == [4]


def test_a_checkpoint_that_is_deleted_while_it_uploads_displaces_no_other(core):
    job = core.submit(keep_checkpoints=1, checkpoint_score="s")
    save_named(core, job, 1, 5.0)
    save_named(core, job, 2, 1.0)
    uploading = save_named(core, job, 3, 9.0, upload=False)
    ask_to_delete(core, job, 3)
    core.upload(job, 0, uploading)
    assert kept(job) == [1, 2, 3]
    save_named(core, job, 4, 2.0)
    assert kept(job) == stored(core) == [1, 4]


def save_before_validating(core, job, step, *, upload=True):
    checkpoint_id = core.report(job, 0, step, complete=True, step=step, metrics='{"interim": "unranked"}')
    if upload:
        core.upload(job, 0, checkpoint_id)
    return checkpoint_id


@pytest.mark.parametrize("committed", [False, True])
def test_a_checkpoint_is_ranked_by_a_validation_that_comes_after_it(core, committed):
    job = core.submit(keep_checkpoints=1, checkpoint_score="s")
    ids = [save_before_validating(core, job, step, upload=committed) for step in (1, 2, 3, 4)]
    core.rank(job, events.Validated, 0, 2, 9.0)
    for checkpoint_id in () if committed else ids:
        core.upload(job, 0, checkpoint_id)
    assert kept(job) == [2, 3, 4]
    core.rank(job, events.Validated, 0, 3, 1.0)
    assert (kept(job), stored(core), job.warnings) == ([2, 4], [2, 4], [])


def test_few_checkpoints_wait_for_validations_that_never_come_and_none_after_their_attempt(core):
    job = core.submit(keep_checkpoints=1, checkpoint_score="s", max_failures=1)
    for step in range(1, 9):
        save_before_validating(core, job, step)
    assert kept(job) == [4, 5, 6, 7, 8]
    core.crash(job)
    assert kept(job) == [8]
    core.rank(job, events.Validated, 0, 8, 9.0)
    assert job.checkpoints[0].score == 9.0
