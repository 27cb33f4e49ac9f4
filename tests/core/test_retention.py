"""Which committed checkpoints are deleted, and which never are."""

import pytest

from fleet.core import retention
from fleet.model import commands, events, layout, limits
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
        ({"keep_checkpoints": 1, "checkpoint_score": "s"}, [2, 5]),
        ({"keep_checkpoints": 2, "checkpoint_score": "s"}, [2, 5]),
        ({"keep_checkpoints": 2, "checkpoint_score": "s", "checkpoint_order": "min"}, [1, 4, 5]),
    ],
)
def test_the_best_and_the_latest_survive(core, spec, survivors):
    job = core.submit(**spec)
    for index, score in enumerate((0.0, 9.0, None, -3.0, 2.0), 1):
        core.save(job, 0, index, score=score if "checkpoint_score" in spec else None)
    assert kept(job) == stored(core) == survivors


def test_a_missing_score_is_pointed_out_once(core):
    job = core.submit(keep_checkpoints=1, checkpoint_score="accuracy")
    core.save(job, 0, 1)
    core.save(job, 0, 2)
    assert ["no number for 'accuracy'" in warning for warning in job.warnings] == [True]


@pytest.mark.parametrize(("scores", "warnings"), [((1.0, None), 0), ((None, 1.0), 1)])
def test_that_warning_is_about_the_first_checkpoint_whichever_storage_answers_for_first(core, scores, warnings):
    job = core.submit(checkpoint_score="s")
    core.storage_answers = False
    ids = [core.save(job, 0, index, score=score) for index, score in enumerate(scores, 1)]
    core.tell(*(events.Published(job.id, each) for each in reversed(ids)))
    assert (kept(job), len(job.warnings)) == ([1, 2], warnings)


def test_only_the_newest_folder_snapshots_are_kept_by_default(core):
    job = core.submit()
    core.save(job, 0, 1)
    for index in range(2, 10):
        core.save(job, 0, index, complete=True, suffix=layout.SNAPSHOT)
    assert stored(core) == [1, *range(10 - limits.SNAPSHOTS_KEPT, 10)]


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
    assert core.seen(commands.Discard) == []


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
    core.save(job, 0, 2, complete=True)
    assert stored(core) == [1, 2]
    core.rank(job, events.RankClaimed, 1, 101)
    core.save(job, 0, 3, complete=True)
    assert stored(core) == [3]


@pytest.mark.parametrize(("then", "survivors"), [("saves", [1, 3]), ("succeeds", [1]), ("fails", [1, 2])])
def test_a_damaged_checkpoint_is_passed_over_and_deleted_once_the_job_has_done_without_it(core, then, survivors):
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
    core.manifests[first] = core.seen(commands.Publish)[0].manifest
    core.tell(events.Published(job.id, first))
    assert stored(core) == [2]


def test_a_job_ends_once_its_deletions_are_answered_even_with_an_error(core):
    job = core.submit(keep_checkpoints=1)
    first = core.save(job, 0, 1)
    core.storage_answers = False
    core.tell(events.Published(job.id, core.save(job, 0, 2)))
    core.exit(job)
    assert job.reason == "deleting old checkpoints"
    core.tell(events.Discarded(job.id, first, "denied"))
    assert (job.state, job.warnings) == ("succeeded", [f"could not delete checkpoint {first}: denied"])
