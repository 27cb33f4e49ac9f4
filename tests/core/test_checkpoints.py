"""When ranks' parts become a checkpoint, and when they never do."""

import pytest

from fleet.model import commands, events, features, layout, limits, rank_files
from fleet.model.checkpoints import Clashes, Contents
from tests.core.harness import kept


@pytest.fixture
def job(core):
    """Rank 0 on node a, rank 1 on node b."""
    core.node("a")
    core.node("b")
    return core.submit(workers=2, placement="SPREAD", max_failures=1)


def contents(manifest):
    return {file.path: file.sha256 for file in manifest.files}


def assert_refused(core, job, why):
    assert why in job.warnings[-1]
    assert "fleet.train.log()" in job.warnings[-1]
    assert job.warnings[-1] in core.notes(job)


def test_a_checkpoint_is_the_union_of_the_ranks_files_with_rank_0s_metrics(core, job):
    core.save(job, 1, 1, {"config": "same", "b": "B"})
    manifest = core.manifests[core.save(job, 0, 1, {"config": "same", "a": "A"})]
    assert contents(manifest) == {"config": "same", "a": "A", "b": "B"}
    assert (manifest.metrics, job.warnings) == ('{"rank": 0}', [])


def test_different_files_of_one_name_are_all_kept_and_the_lowest_ranks_has_the_name(core, job):
    core.save(job, 1, 1, {"model": "B", ".metadata.json": "b"})
    manifest = core.manifests[core.save(job, 0, 1, {"model": "A", ".metadata.json": "a"})]
    assert contents(manifest) == {"model": "A", ".fleet-ranks/1/model": "B", ".metadata.json": "a"}
    assert job.warnings == []


def test_a_snapshot_of_several_nodes_is_committed_only_with_every_nodes_part(core, job):
    part = {"complete": True, "suffix": layout.SNAPSHOT, "parts": 2}
    first = core.save(job, 0, 1, **part)
    assert core.manifests == {}
    core.save(job, 1, 1, **part)
    assert contents(core.manifests[first]) == {"shard0": "x", "shard1": "x"}
    core.save(job, 0, 2, **part)
    for rank in range(2):
        core.rank(job, events.RankExited, rank, 0, 0, True)
    assert list(core.manifests) == [first]
    assert any("a node never handed over its files" in warning for warning in job.warnings)


def test_a_ranks_old_file_in_a_folder_that_is_reported_again_does_not_outlive_its_new_one(core, job):
    core.save(job, 1, 1, {"model": "new"})
    manifest = core.manifests[core.save(job, 0, 1, {"model": "new", ".fleet-ranks/1/model": "old"})]
    assert contents(manifest) == {"model": "new"}


def test_a_checkpoint_waits_until_every_rank_has_passed_its_report(core, job):
    core.rank(job, events.RankPassed, 1, 2)
    core.save(job, 0, 3)
    assert (kept(job), job.attempt.order.watch) == ([], 3)
    core.rank(job, events.RankPassed, 1, 3)
    assert kept(job) == [3]


def test_a_checkpoint_counts_only_once_its_files_and_then_its_manifest_are_stored(core, job):
    core.storage_answers = False
    checkpoint_id = core.report(job, 1, 1)
    core.save(job, 0, 1)
    core.exit(job)
    assert core.seen(commands.WriteManifest) == []
    core.upload(job, 1, checkpoint_id)
    assert (len(core.seen(commands.WriteManifest)), kept(job), job.state) == (1, [], "running")
    core.tell(events.ManifestWritten(job.id, checkpoint_id))
    assert (kept(job), job.state) == ([1], "succeeded")


def test_checkpoints_without_rank_0_are_committed_in_order_once_it_has_passed_them(core, job):
    core.save(job, 1, 1)
    core.save(job, 1, 2)
    core.save(job, 1, 3, complete=True)
    assert kept(job) == [3]
    core.rank(job, events.RankPassed, 0, 2)
    assert (kept(job), job.warnings) == ([1, 2, 3], [])


def test_rank_0_may_report_an_empty_folder_beside_another_ranks_files(core, job):
    core.save(job, 0, 1, {}, empty=True)
    assert contents(core.manifests[core.save(job, 1, 1)]) == {"shard1": "x"}


@pytest.mark.parametrize("storage_answers", [True, False])
def test_an_empty_checkpoint_is_committed_unless_it_would_displace_one_with_files(core, job, storage_answers):
    core.storage_answers = storage_answers
    core.rank(job, events.RankPassed, 1, 4)
    for index in (1, 2, 3, 4):
        core.save(job, 0, index, {"model": "x"} if index == 3 else {}, empty=index != 3)
    assert [publish.manifest.index for publish in core.seen(commands.WriteManifest)] == [1, 2, 3]
    assert "report 4 was not committed: it has no files" in job.warnings[0]


@pytest.mark.parametrize("complete", [False, True])
def test_a_part_whose_upload_was_skipped_does_not_pass_for_an_empty_checkpoint(core, job, complete):
    core.rank(job, events.RankPassed, 1, 1)
    core.save(job, 0, 1, {}, complete=complete)
    assert kept(job) == []
    assert_refused(core, job, "no files from rank 0")


@pytest.mark.parametrize("still_uploading", [False, True])
def test_a_checkpoint_that_lacks_an_earlier_contributor_is_refused(core, job, still_uploading):
    core.save(job, 0, 1)
    (core.report if still_uploading else core.save)(job, 1, 1)
    core.save(job, 0, 2)
    core.rank(job, events.RankPassed, 1, 2)
    assert 2 not in kept(job)
    assert_refused(core, job, "rank 1 contributed to earlier checkpoints but not to this one")


def test_parts_whose_checkpoint_counts_differ_are_refused(core, job):
    core.save(job, 0, 1)
    core.save(job, 0, 2)
    core.save(job, 1, 2)
    assert kept(job) == [1]
    assert_refused(core, job, "rank 0 has reported 2 checkpoints and rank 1 1")


def test_a_checkpoint_that_names_an_absent_shard_is_refused(core, job):
    core.save(job, 0, 1, requires=["shard1", "shard2"])
    core.save(job, 1, 1)
    assert kept(job) == []
    assert_refused(core, job, "it names shard2, which no rank supplied")


def test_a_report_that_another_rank_never_makes_is_refused_at_the_end(core, job):
    core.rank(job, events.RankPassed, 1, 1)
    core.save(job, 0, 2)
    core.exit(job)
    assert (job.state, kept(job)) == ("succeeded", [])
    assert_refused(core, job, "rank 1 never made that report")


def test_the_user_is_told_when_checkpoints_pile_up_behind_a_rank(core, job):
    core.rank(job, events.RankPassed, 1, 1)
    for index in range(2, 110):
        core.save(job, 0, index)
    assert_refused(core, job, "checkpoints are waiting for rank 1 to report")


def test_a_refused_checkpoints_files_stay_until_the_next_checkpoint(core, job):
    core.save(job, 0, 1, requires=["absent"])
    refused = core.save(job, 1, 1)
    assert core.seen(commands.DeleteCheckpoint) == []
    core.save(job, 0, 2)
    core.save(job, 1, 2)
    assert [discard.checkpoint_id for discard in core.seen(commands.DeleteCheckpoint)] == [refused]


def test_a_complete_checkpoint_is_committed_without_the_other_ranks(core, job):
    assert core.manifests[core.save(job, 1, 4, complete=True)].ranks == [1]


def test_rank_0_alone_counts_after_two_checkpoints_and_a_wait(core, job):
    core.save(job, 0, 1)
    core.wait(10 * limits.SOLO_WAIT_S)
    core.save(job, 0, 2)
    core.wait(limits.SOLO_WAIT_S - 1)
    assert kept(job) == []
    core.wait(1)
    core.save(job, 0, 3)
    assert kept(job) == [1, 2, 3]


@pytest.mark.parametrize(("saves", "committed"), [(1, []), (2, [1, 2])])
def test_rank_0_alone_counts_when_its_attempt_fails_only_if_it_has_reported_two(core, job, saves, committed):
    for index in range(saves):
        core.save(job, 0, index + 1)
    core.crash(job)
    assert (kept(job), job.attempt.number) == (committed, 2)


def test_rank_0s_only_checkpoint_counts_when_the_job_succeeds(core, job):
    core.save(job, 0, 1)
    core.exit(job)
    assert (job.state, kept(job)) == ("succeeded", [1])


def test_rank_0_is_not_alone_once_another_rank_has_reported(core, job):
    core.save(job, 0, 2)
    core.save(job, 0, 3)
    core.rank(job, events.RankPassed, 1, 1)
    core.wait(2 * limits.SOLO_WAIT_S)
    core.crash(job)
    assert kept(job) == []


def test_a_new_leader_hears_the_other_ranks_before_it_counts_rank_0_alone(core, job):
    core.save(job, 0, 1)
    core.save(job, 0, 2)
    core.now += 2 * limits.SOLO_WAIT_S
    core.tell(events.TookOver(), drained=False)
    assert core.manifests[core.save(job, 1, 1)].ranks == [0, 1]


def test_a_late_part_cannot_destroy_the_checkpoint_that_rank_0_committed_alone(core, job):
    core.save(job, 0, 1)
    core.save(job, 0, 2)
    core.wait(limits.SOLO_WAIT_S)
    core.save(job, 1, 1)
    core.save(job, 1, 2)
    assert (kept(job), core.seen(commands.DeleteCheckpoint), job.refused) == ([1, 2], [], None)
    assert_refused(core, job, "rank 1 began to report after")


def test_the_latest_checkpoint_is_rank_0s_latest_whichever_node_is_heard_first(core, job):
    core.save(job, 1, 2)
    core.save(job, 0, 1, complete=True)
    core.save(job, 0, 2)
    assert kept(job) == [1, 2]


def test_the_folders_last_snapshot_counts_though_rank_0_exited_before_its_neighbour(core):
    core.node("a")
    job = core.submit(workers=2)
    core.exit(job, 0)
    core.save(job, 0, 0, complete=True, suffix=layout.SNAPSHOT)
    core.exit(job, 1)
    assert (job.state, len(job.checkpoints)) == ("succeeded", 1)


def test_the_next_attempt_waits_for_what_was_handed_over_and_resumes_from_it(core, job):
    checkpoint_id = core.report(job, 0, 1, complete=True)
    core.crash(job)
    assert job.reason == "storing its last checkpoints"
    core.upload(job, 0, checkpoint_id)
    assert job.attempt.resume_from.id == checkpoint_id


def test_an_upload_of_which_nothing_is_heard_never_commits(core, job):
    stale, checkpoint_id = job.attempt, core.report(job, 0, 1, complete=True)
    core.crash(job)
    core.wait(core.state.due[job.id] - core.now)
    core.upload(job, 0, checkpoint_id, attempt=stale)
    assert (job.attempt.number, core.manifests) == (2, {})
    assert "has made no progress for 120 s" in job.warnings[-1]


@pytest.mark.parametrize(
    ("action", "moving", "lands"),
    [("pause", True, True), ("pause", False, True), ("cancel", True, True), ("cancel", False, False)],
)
def test_a_last_save_is_waited_for_while_its_worker_is_at_it_but_a_cancel_sits_out_no_outage(
    core, job, action, moving, lands
):
    attempt, checkpoint_id = job.attempt, core.report(job, 0, 1, complete=True)
    core.ask(job, action)
    core.obey(job)
    for _ in range(60):
        core.wait(60)
        core.rank(job, events.Uploading, 0, moving, attempt=attempt)
    core.upload(job, 0, checkpoint_id, attempt=attempt)
    assert (checkpoint_id in core.manifests, job.attempt) == (lands, None)


def test_a_worker_that_reports_no_progress_is_waited_for_until_it_answers(core):
    core.node("old", features=[])
    job = core.submit()
    checkpoint_id = core.report(job, 0, 1)
    core.ask(job, "pause")
    core.obey(job)
    core.wait(3600)
    core.upload(job, 0, checkpoint_id)
    assert (kept(job), job.state) == ([1], "paused")


def test_a_thawed_node_cannot_complete_the_upload_that_it_was_lost_in(core, job):
    checkpoint_id = core.report(job, 1, 1)
    core.lose("b")
    core.upload(job, 1, checkpoint_id, {})
    core.save(job, 0, 1)
    assert core.seen(commands.WriteManifest) == []


def test_a_failed_upload_is_told_and_leaves_the_previous_checkpoint_good(core, job):
    core.save(job, 0, 1, complete=True)
    core.save(job, 0, 2, complete=True, error="the disk is full")
    assert (kept(job), job.state) == ([1], "running")
    assert "the disk is full" in job.warnings[-1]


@pytest.mark.parametrize(("errors", "state"), [(("denied", None), "succeeded"), ((None, "denied"), "failed")])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_job_fails_only_if_its_last_checkpoint_could_not_be_stored(core, job, errors, state, order):
    core.storage_answers = False
    ids = [core.save(job, 0, index, complete=True) for index in (1, 2)]
    core.storage_answers = True
    core.tell(*(events.ManifestWritten(job.id, ids[position], errors[position]) for position in order))
    core.exit(job)
    assert job.state == state


def test_a_new_leader_repeats_an_unanswered_publish_and_commits_it_once(core, job):
    core.storage_answers = False
    checkpoint_id = core.save(job, 0, 1, complete=True)
    core.storage_answers = True
    core.tell(events.TookOver())
    core.tell(events.ManifestWritten(job.id, checkpoint_id))
    assert (len(core.seen(commands.RememberCheckpoint)), list(core.manifests)) == (1, [checkpoint_id])


def save_listed(core, job, index):
    for rank in (0, 1):
        checkpoint_id = core.report(job, rank, index)
        core.rank(job, events.PartListed, rank, checkpoint_id, 1000)
    return checkpoint_id


def test_listed_parts_are_judged_from_the_publishers_answer(core, job):
    core.storage_answers = False
    core.tell(events.ManifestWritten(job.id, save_listed(core, job, 1), None, Contents(("shard2",), 1)))
    assert (kept(job), job.features) == ([], [])
    assert_refused(core, job, "it names shard2, which no rank supplied")
    core.tell(events.ManifestWritten(job.id, save_listed(core, job, 2), None, Contents(has_rank_files=True)))
    assert (kept(job), job.features) == ([2], [features.RANK_LIBRARY])


def test_an_empty_checkpoint_does_not_displace_a_listed_one_that_is_being_committed(core, job):
    core.storage_answers = False
    save_listed(core, job, 1)
    core.save(job, 0, 2, {}, empty=True, complete=True)
    assert "it has no files" in job.warnings[0]


def test_a_new_leader_is_given_the_listed_parts_and_an_older_one_finds_nothing_to_commit(core, job):
    core.storage_answers = False
    save_listed(core, job, 1)
    core.replace_leader()
    first, second = core.seen(commands.WriteManifest)
    assert (first, [part.listed for part in second.parts]) == (second, [1000, 1000])
    (pending,) = job.attempt.pending
    assert (pending.manifest, [part.files for part in pending.parts.values()]) == (None, [None, None])


def test_names_are_compared_once_every_rank_has_given_them_or_passed(core):
    core.node("a", cpus=3)
    job = core.submit(workers=3)
    for rank in (2, 1):
        checkpoint_id = core.report(job, rank, 1)
        core.rank(job, events.PartNamed, rank, checkpoint_id, ["model"])
    assert core.seen(commands.CompareNames) == []
    core.rank(job, events.RankPassed, 0, 1)
    core.replace_leader()
    first, second = core.seen(commands.CompareNames)
    assert (first, first.blank) == (second, Clashes(1, "checkpoint", absent=(0,)))
    core.tell(events.NamesCompared(job.id, checkpoint_id, first.blank))
    assert job.attempt.order.clashes == (first.blank,)
    for rank in (1, 2):
        core.upload(job, rank, checkpoint_id)
    assert (kept(job), job.attempt.order.clashes) == ([1], ())


def test_no_rank_waits_for_names_that_will_never_come(core, job):
    core.rank(job, events.PartNamed, 1, core.report(job, 1, 1), ["model"])
    core.save(job, 0, 1, error="the disk is full")
    assert job.attempt.order.clashes == (Clashes(1),)


def test_a_gang_with_a_node_of_the_first_release_keeps_to_that_releases_protocol(core):
    core.node("a")
    core.node("old", features=[])
    assert not core.submit(workers=2, placement="SPREAD").attempt.lists_in_storage


def test_no_name_is_given_out_if_one_ranks_file_is_anothers_folder():
    assert rank_files.lowest_owners({2: ["a/b", "c"], 1: ["a/b"], 0: ["a/c"]}) == {"a/b": 1}
    assert rank_files.lowest_owners({0: ["a"], 1: ["a/b/c"]}) is None
